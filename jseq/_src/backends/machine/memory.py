"""Arrays in memory: a call's buffers, and each thread's scratch."""

import contextlib
import dataclasses
import functools
import math
import operator
from collections.abc import Iterator, Sequence

import numpy as np

from jseq._src.backends.machine import ir
from jseq._src.backends.machine.ir import BOOL, I64, U8, Value
from jseq._src.core.checks import Shape

# An entry for each axis. One that is a vector gives each lane an element of its own.
Index = tuple[int | Value, ...]
_ALIGNMENT = 64
_LEAST_SQUARE = 4


def vector_axis(shape: Shape, long_axis: int | None = None) -> int | None:
    """The last axis of that size, by default the code's, or else the last that is longer than 1."""
    long_axis = ir.code().long_axis if long_axis is None else long_axis
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    return max(reversed(axes), key=lambda axis: shape[axis] == long_axis, default=None)


def strides_of(shape: Shape, order: Sequence[int], pitch: int = 1) -> Shape:
    """Of a dense array. `order` has its axes, from the slowest to the fastest."""
    strides = {axis: math.prod(shape[n] for n in order[k + 1 :]) for k, axis in enumerate(order)}
    return tuple(pitch * strides[axis] * (size > 1) for axis, size in enumerate(shape))


def order_with_last(shape: Shape, axis: int | None) -> list[int]:
    return sorted(range(len(shape)), key=lambda n: n == axis)


@contextlib.contextmanager
def _squares(size: int, side: int) -> Iterator[Value]:
    """A loop over their starts. The last overlaps the one before it."""
    with ir.counted(-(-size // side)) as n:
        yield ir.intrinsic("smin", n * side, size - side)


@dataclasses.dataclass(frozen=True)
class Memory:
    """No index is checked here: whoever computes one clamps it."""

    pointer: str
    shape: Shape
    dtype: np.dtype
    lanes: int  # of each element
    strides: Shape  # in numbers, and 0 for an axis of size 1
    is_constant: bool = False
    apart: int = 1  # the distance between lanes
    is_pinned: bool = False  # However small, its array is not moved into registers.
    # The offset and the value of the last store, which a load would have to wait for. With or
    # without them it is the same memory.
    last: tuple[ir.Variable, ir.Variable] | None = dataclasses.field(default=None, compare=False)

    @classmethod
    def in_scratch(
        cls, shape: Shape, dtype: np.dtype, lanes: int, is_row_major: bool = False
    ) -> "Memory":
        code = ir.code()
        code.start.append(
            f"%{(name := code.name())} = getelementptr i8, ptr %scratch, i64 {code.scratch}"
        )
        code.scratch += (
            -(-max(math.prod(shape), 1) * lanes * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
        )
        fastest = None if is_row_major else vector_axis(shape)
        strides = strides_of(shape, order_with_last(shape, fastest), lanes)
        return cls("%" + name, shape, dtype, lanes, strides)

    def reshaped(self, shape: Shape) -> "Memory | None":
        """None if its elements would have to move."""
        old = {n: size for n, size in enumerate(self.shape) if size > 1}
        steps = [self.strides[n] for n in old]
        if list(old.values()) == [size for size in shape if size > 1]:
            strides = tuple(steps.pop(0) if size > 1 else 0 for size in shape)
        elif self.strides == strides_of(self.shape, range(len(self.shape)), steps[-1]):
            strides = strides_of(shape, range(len(shape)), steps[-1])
        else:
            return None
        return dataclasses.replace(self, shape=shape, strides=strides)

    def remembering(self) -> "Memory":
        """From here on, all stores must go through the result."""
        if self.last or self.lanes > 1:
            return self
        last = ir.Variable(ir.constant(-1, I64)), ir.Variable(ir.constant(0, self.dtype))
        return dataclasses.replace(self, last=last)

    def exchange(self, packed: "Memory") -> None:
        """Copies a constant to `packed`, or else that to a result, transposing the rows.

        This must be a block's view of a dense array `[T, rows, ...]` or `[rows, T, ...]`.
        """
        size, lanes = self.apart, self.lanes
        count = math.prod(self.shape) // size
        own = Memory(self.pointer, (count, lanes, size), self._held, 1, (self.strides[0], size, 1))
        shape = count, size, lanes
        other = Memory(packed.pointer, shape, self._held, 1, strides_of(shape, range(3)))
        source, target = (own, other) if self.is_constant else (other, own)
        most = min(size, lanes, ir.code().vector_bytes // max(self.dtype.itemsize, 4))
        side = 1 << most.bit_length() - 1
        _, height, width = source.shape
        with ir.code().counted_as("free"), ir.counted(count) as t:
            if size < _LEAST_SQUARE:  # One shuffle of all the rows is faster.
                whole = t, 0, ir.counting(ir.constant(0, I64), size * lanes)
                order = np.arange(size * lanes).reshape(height, width).T.ravel().tolist()
                source, target = (
                    dataclasses.replace(a, strides=(a.strides[0], 0, 1)) for a in (source, target)
                )
                target.store(whole, source.load(whole).picked(order))
                return
            with _squares(width, side) as k, _squares(height, side) as n:
                square = [source.load((t, n + i, ir.counting(k, side))) for i in range(side)]
                for i, vector in enumerate(ir.transposed(square)):
                    target.store((t, k + i, ir.counting(n, side)), vector)

    @property
    def _held(self) -> np.dtype:
        return U8 if self.dtype == BOOL else self.dtype

    def moved_by(self, offset: int | Value) -> "Memory":
        return dataclasses.replace(self, pointer=self._place(offset))

    def load(self, index: Index) -> Value:
        if self.last and (offset := self._offset(index)).lanes == 1:
            result = ir.Variable(self.last[1].get())
            with ir.when(offset != self.last[0].get()):  # Unlike a select, a branch need not wait.
                result.set(dataclasses.replace(self, last=None).load(index))
            return result.get()
        place, lanes, is_whole = self._find(index)
        kind, align = ir.type_of(self._held, lanes), self._held.itemsize
        if is_whole:
            text = f"load {kind}, ptr {place}, align {align}"
        else:
            text = self._indexed(
                "gather", kind, lanes, [f"<{lanes} x ptr> {place}"], [f"{kind} poison"]
            )
        return Value(ir.instruction(text, self.is_constant), self._held, lanes).astype(self.dtype)

    def store(self, index: Index, value: Value) -> None:
        place, lanes, is_whole = self._find(index)
        assert value.dtype == self.dtype and value.lanes in (1, lanes), "another type"
        if self.last:
            self.last[0].set(self._offset(index) if lanes == 1 else ir.constant(-1, I64))
            self.last[1].set(value.lane(0))
        value = value.astype(self._held).spread(lanes)
        if is_whole:
            ir.statement(f"store {value}, ptr {place}, align {self._held.itemsize}")
        else:
            ir.statement(
                self._indexed("scatter", "void", lanes, [str(value), f"<{lanes} x ptr> {place}"])
            )

    def _offset(self, index: Index) -> Value:
        terms = (i * n for i, n in zip(index, self.strides, strict=True) if n)
        return ir.constant(0, I64) + sum(terms)

    def _find(self, index: Index) -> tuple[str, int, bool]:
        """An element's address and lanes, and whether those lie side by side."""
        terms = [i if n == 1 else i * n for i, n in zip(index, self.strides, strict=True) if n]
        # The constant goes last, so that neighbours share all of an address but its displacement.
        fixed = sum(int(term) for term in terms if not isinstance(term, Value))
        moving = [term for term in terms if isinstance(term, Value)]
        offset = functools.reduce(operator.add, moving) if moving else ir.constant(0, I64)
        first = offset if offset.lanes == 1 else offset.first if self.lanes == 1 else None
        if first is not None and self.apart == 1:
            return self.moved_by(first)._place(fixed), max(offset.lanes, self.lanes), True
        offset = offset + fixed + ir.counting(ir.constant(0, I64), self.lanes) * self.apart
        return self._place(offset), offset.lanes, False

    def _place(self, offset: int | Value) -> str:
        if (offset if isinstance(offset, int) else offset.number) == 0:
            return self.pointer
        given = f"i64 {offset}" if isinstance(offset, int) else offset
        text = f"getelementptr inbounds {ir.type_of(self._held)}, ptr {self.pointer}, {given}"
        return ir.instruction(text, work=0)

    def _indexed(
        self, name: str, result: str, lanes: int, before: Sequence[str], after: Sequence[str] = ()
    ) -> str:
        ir.code().add_work(2 * lanes)
        suffix = f"{ir.suffix_of(Value('', self._held, lanes))}.v{lanes}p0"
        mask = str(ir.constant(True, BOOL).spread(lanes))
        return ir.call(
            f"masked.{name}.{suffix}", result, [*before, f"i32 {self._held.itemsize}", mask, *after]
        )
