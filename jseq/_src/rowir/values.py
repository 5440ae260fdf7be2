"""What a value of a step can be: different for each row, or else computed outside the loop."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from jax.dtypes import float0

from jseq._src.rowir.nodes import Ref, operands_first
from jseq._src.rowir.obstacles import Obstacle

Axes = tuple[int, ...]


class Rowwise(NamedTuple):
    """An array in which each row has numbers of its own."""

    ids: np.ndarray  # shaped like the array, with size 1 on the axes of the batch
    axes: Axes  # where those are. One of size 1 cannot mix rows, so it does not count.


class View(NamedTuple):
    """Where an array lies within another, so that a product can read it there."""

    base: "Outside"
    offset: int
    strides: tuple[int, ...]


@dataclasses.dataclass(eq=False)
class Outside:
    """An array that XLA computes: before the loop from the parameters, or after it from totals."""

    shape: tuple[int, ...]
    # Of the operands' values. Without one it is given: a parameter, or a total that the loop makes.
    function: Callable[..., Any] | None = None
    operands: tuple["Outside", ...] = ()
    total: "Total | Outer | Scattered | None" = None
    # Why it is not `Rowwise` if it depends on the rows, which it does only through totals.
    mixes: Obstacle | None = None
    # What is known of its elements: the axes along which they are equal, or their one value.
    level: frozenset[int] = frozenset()
    number: float | None = None
    view: View | None = None
    # For a sum of outer products: itself with the axes in another order, made without a transpose.
    permuted: Callable[[Axes], "Outside"] | None = None
    # And a range of its last axis, made without a copy.
    columns: Callable[[int, int], "Outside"] | None = None

    def then(self, function: Callable[..., Any], shape: tuple[int, ...]) -> "Outside":
        return Outside(shape, function, (self,), mixes=self.mixes)

    def in_memory(self) -> View:
        return self.view or View(self, 0, dense_strides(self.shape))


@dataclasses.dataclass(frozen=True)
class Supplied:
    """The `detail` of a node whose values XLA supplies."""

    key: Hashable  # equal for one value that is used in one way
    array: Outside = dataclasses.field(compare=False)


class Total(NamedTuple):
    """A vector's sum over the real steps: `[width]` for all rows, or `[*batch, width]`."""

    pieces: tuple[Ref, ...]
    by_row: bool


class Outer(NamedTuple):
    """The sum of two vectors' outer product over all real steps of all rows."""

    left: tuple[Ref, ...]
    right: Ref
    rounds: bool  # as in a `Matrix`

    @property
    def pieces(self) -> tuple[Ref, ...]:
        return *self.left, self.right


class Scattered(NamedTuple):
    """A vector of zeros, to which each real step of each row adds its updates at its positions."""

    updates: Ref
    positions: Ref

    @property
    def pieces(self) -> tuple[Ref, ...]:
        return tuple(self)


class Refused(NamedTuple):
    """A value that cannot be computed. It does no harm until a result needs it."""

    obstacles: tuple[Obstacle, ...]

    @classmethod
    def because(cls, problem: str) -> "Refused":
        return cls((Obstacle(problem),))

    @classmethod
    def merged(cls, values: Iterable["Refused"]) -> "Refused":
        return cls(tuple(dict.fromkeys(one for value in values for one in value.obstacles)))


Value = Rowwise | Outside | Refused


def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def constant(value: Any) -> Outside:
    value = np.asarray(value)
    is_number = not value.ndim and value.dtype.kind != "c" and value.dtype != float0
    return Outside(value.shape, lambda: value, number=float(value) if is_number else None)


def given_in(values: Iterable[Outside]) -> list[Outside]:
    """The parameters and totals that they are computed from."""
    return [value for value in _operands_first(values) if value.function is None]


def computed(values: list[Outside], given: Mapping[Outside, Any]) -> list[Any]:
    arrays = dict(given)
    for value in _operands_first(values):
        if value.function is not None:
            arrays[value] = value.function(*(arrays[operand] for operand in value.operands))
    return [arrays[value] for value in values]


def _operands_first(values: Iterable[Outside]) -> list[Outside]:
    return operands_first(list(values)[::-1], lambda value: value.operands[::-1])
