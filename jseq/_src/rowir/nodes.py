"""The nodes of a row graph."""

import dataclasses
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from jseq._src.rowir.operations import FLOAT, Op

Item = TypeVar("Item")


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Node:
    """A vector that each row has."""

    op: Op
    width: int
    operands: tuple["Ref", ...] = ()
    detail: Any = None  # where a source comes from, a product's `Matrix`, or a nest of loops
    uniform: bool = False  # It is one number, which stands for any width.
    index: int = 0  # greater than those of its operands
    carried: bool = False  # It depends on the state.
    linear: bool = False  # It depends on a cotangent.
    dtype: np.dtype = FLOAT

    @property
    def whole(self) -> "Ref":
        return Ref(self, 0, self.width)

    @property
    def reads(self) -> list["Node"]:
        return [ref.node for ref in self.operands]

    @property
    def number(self) -> float | None:
        """Its value, if it is a constant."""
        return np.frombuffer(self.detail, self.dtype).item() if self.op is Op.number else None


class Ref(NamedTuple):
    """A range of a node's elements."""

    node: Node
    offset: int
    width: int

    @property
    def is_whole(self) -> bool:
        return self.width == self.node.width

    @property
    def span(self) -> slice:
        return slice(self.offset, self.offset + (1 if self.node.uniform else self.width))


class Matrix(NamedTuple):
    """The `detail` of a product: element (k, j) is `array[offset + k * down + j * along]`."""

    array: Any
    offset: int
    down: int
    along: int
    rounds: bool = False  # Both operands are bfloat16, so the vector may be rounded to that.


def operands_first(roots: Iterable[Item], needs: Callable[[Item], Sequence[Item]]) -> list[Item]:
    """The roots in their order, each after whatever it needs that has not yet come.

    `graphlib` goes breadth first, which would keep many more values alive at once.
    """
    done: dict[Item, None] = {}
    waiting = list(roots)[::-1]
    while waiting:
        if missing := [item for item in needs(waiting[-1]) if item not in done]:
            waiting += missing[::-1]
        else:
            done[waiting.pop()] = None
    return list(done)


def ancestors(refs: Iterable[Ref], known: Container[Node] = ()) -> list[Node]:
    """The nodes of `refs` and all that they are made of, short of those `known`, operands first."""
    found = operands_first((ref.node for ref in refs), lambda a: () if a in known else a.reads)
    return sorted((node for node in found if node not in known), key=lambda node: node.index)
