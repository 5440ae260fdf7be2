"""Arrays as the generator holds them: in registers, in memory, or as a function of an index.

The axis of the rows has size 1, and its elements are vectors. An array that has no rows is
vectorised along its last axis instead, or along the code's long axis if it has that.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jseq._src.backends.machine import ir
from jseq._src.backends.machine.ir import I64, Value
from jseq._src.backends.machine.memory import Index, Memory, vector_axis
from jseq._src.core.checks import Shape
from jseq._src.jax_utils.jaxprs import Item

SMALL = 32  # An array of up to this many elements is unrolled into registers.
UNROLLED_WORK = 400  # and an operation, if it takes no more instructions than this
_MOST_SELECTS = 4  # for a look-up in registers
_LEAST_VECTOR = 4
LONG_CHAIN = 20  # instructions, whose latency a second vector hides


@dataclasses.dataclass(frozen=True, eq=False)
class Tensor:
    shape: Shape
    dtype: np.dtype
    lanes: int  # 1 if all rows share it
    at: Callable[[Index], Value]
    work: float = 0  # the instructions that each call of `at` writes, apart from loads
    # The memory that it reads and that can change, and whether it does so only at the same index.
    reads: Mapping[str, bool] = dataclasses.field(default_factory=dict)
    memory: Memory | None = None  # if it is all of that
    elements: Any = None  # a NumPy array of values, if it is in registers

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def suits_registers(self) -> bool:
        return self.size <= SMALL and not (self.memory and self.memory.is_pinned)

    @property
    def width(self) -> int:
        """How many elements of its vector axis make a vector."""
        return 1 if self.lanes > 1 else ir.code().vector_bytes // max(self.dtype.itemsize, 4)

    def viewed(self, shape: Shape, place: Callable[[Index], Index]) -> "Tensor":
        reads = dict.fromkeys(self.reads, False)
        return Tensor(shape, self.dtype, self.lanes, lambda i: self.at(place(i)), self.work, reads)

    def settled(self) -> "Tensor":
        """The same, computed now, so that its elements can be read many times."""
        if self.elements is not None:
            return self
        is_costly = self.size * self.work > UNROLLED_WORK * min(self.width, self.size)
        if is_costly or not self.suits_registers:
            return self.copied() if self.work else self
        elements, width = np.empty(self.shape, object), self.width if self.work else 1
        axis = vector_axis(self.shape)
        if width == 1 or axis is None or self.shape[axis] < _LEAST_VECTOR:
            for index in np.ndindex(self.shape):
                elements[index] = self.at(index)
            return in_registers(elements, self.dtype, self.lanes)
        for index in np.ndindex(*self.shape[:axis], 1, *self.shape[axis + 1 :]):
            for start in range(0, self.shape[axis], width):
                lanes = min(width, self.shape[axis] - start)
                vector = self.at(replaced(index, axis, ir.counting(ir.constant(start, I64), lanes)))
                for n in range(lanes):
                    elements[replaced(index, axis, start + n)] = vector.lane(n)  # type: ignore[index]
        return in_registers(elements, self.dtype, self.lanes)

    def copied(self, lanes: int | None = None, is_row_major: bool = False) -> "Tensor":
        memory = Memory.in_scratch(self.shape, self.dtype, lanes or self.lanes, is_row_major)
        self.write(memory.store, memory.lanes)
        return in_memory(memory)

    def write(self, store: Callable[[Index, Value], None], lanes: int) -> None:
        """Calls `store` on all its elements. `lanes` are those of the place where they go."""
        if self.elements is not None:
            for index in np.ndindex(self.shape):
                store(index, self.elements[index])
        else:
            width = self.width * (2 if self.work >= LONG_CHAIN else 1)
            for (index,) in tiles(self.shape, width if lanes == 1 else 1):
                store(index, self.at(index))


Store = Callable[[Index, Value], None]


def computed(
    like: "Kind",
    at: Callable[[Index], Value],
    work: float,
    operands: Sequence[Tensor],
    is_aligned: bool = False,
) -> Tensor:
    """With `is_aligned`, `at` reads each operand of the same shape at the same index."""
    reads: dict[str, bool] = {}
    for one in operands:
        for pointer, flag in one.reads.items():
            reads[pointer] = reads.get(pointer, is_aligned) and flag and one.shape == like.shape
    return Tensor(*like, at, work + sum(one.work for one in operands), reads)


class Kind(NamedTuple):
    """The type of a `Tensor`."""

    shape: Shape
    dtype: np.dtype
    lanes: int


def in_memory(memory: Memory) -> Tensor:
    reads = {} if memory.is_constant else {memory.pointer: True}
    return Tensor(memory.shape, memory.dtype, memory.lanes, memory.load, 0, reads, memory)


def in_registers(elements: Any, dtype: np.dtype, lanes: int) -> Tensor:
    later = ir.code().placeholder()

    @functools.cache
    def spilled() -> Memory:
        memory = Memory.in_scratch(elements.shape, dtype, lanes)
        with (
            later()
        ):  # Here the values exist for every use, and no loop of a user repeats the stores.
            for index in np.ndindex(elements.shape):
                memory.store(index, elements[index])
        return memory

    def at(index: Index) -> Value:
        if any(isinstance(i, Value) for i in index):
            return looked_up(index)
        return elements[index]

    def looked_up(index: Index) -> Value:
        index = tuple(
            0 if size == 1 else known(i) for i, size in zip(index, elements.shape, strict=True)
        )
        moving = [(axis, i) for axis, i in enumerate(index) if isinstance(i, Value)]
        if not moving:
            return at(index)
        axis, i = moving[0]
        if len(moving) == 1 and i.first is not None and i.first.number is not None:
            return ir.packed(
                [at(replaced(index, axis, int(i.first.number) + n)) for n in range(i.lanes)]
            )
        if math.prod(elements.shape[axis] for axis, _ in moving) > _MOST_SELECTS:
            return spilled().load(index)
        options = (at(replaced(index, axis, n)) for n in range(elements.shape[axis]))
        return functools.reduce(
            lambda no, yes: (yes[0], ir.where(i == yes[0], yes[1], no[1])), enumerate(options)
        )[1]

    return Tensor(elements.shape, dtype, lanes, at, elements=elements)


def of_values(values: Sequence[Value], like: Kind) -> Tensor:
    elements = np.empty(len(values), object)
    elements[:] = values
    return in_registers(elements.reshape(like.shape), like.dtype, like.lanes)


def known(i: int | Value) -> int | Value:
    return int(i.number) if isinstance(i, Value) and i.number is not None else i


def as_value(i: int | Value) -> Value:
    return i if isinstance(i, Value) else ir.constant(i, I64)


def replaced(index: tuple[Item, ...], axis: int, entry: Item) -> tuple[Item, ...]:
    return *index[:axis], entry, *index[axis + 1 :]


def tiles(shape: Shape, width: int = 1, count: int = 1) -> Iterator[list[Index]]:
    """Writes loops over an array. Their bodies get `count` indices, of `width` elements each."""
    # One at a time, they go in row-major order, in which XLA applies a scatter's updates.
    if (axis := vector_axis(shape, None if width > 1 else 0)) is None or 0 in shape:
        if 0 not in shape:
            yield [(0,) * len(shape)]
        return
    with contextlib.ExitStack() as loops:
        outer = tuple(
            0 if n == axis or size == 1 else known(loops.enter_context(ir.counted(size)))
            for n, size in enumerate(shape)
        )

        def tile(start: int | Value, size: int) -> list[Index]:
            starts = range(0, size, width)
            entries = (ir.counting(as_value(start + n), min(width, size - n)) for n in starts)
            return [replaced(outer, axis, known(entry)) for entry in entries]

        whole, rest = divmod(shape[axis], width * count)
        if whole:
            with ir.counted(whole) as n:
                yield tile(n * (width * count), width * count)
        if rest:
            yield tile(shape[axis] - rest, rest)
