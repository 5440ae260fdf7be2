"""A step on its way to bytecode, in vm/bytecode.h's terms."""

import dataclasses
import enum
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from jseq._src.core.packing import STRIP
from jseq._src.rowir.nodes import Node, Ref, operands_first

BAND, STEP, SLOT, FIXED, TOTALS, FIRST_STREAM = range(6)
# Up to this many floats of state, over all rows, an instruction costs more to decode than to run.
_SMALL_STATE = 256


class Phase(enum.IntEnum):
    START, BEFORE, EACH_STEP, RESET, AFTER, FINISH = range(6)


class Place(NamedTuple):
    space: int
    offset: int

    def plus(self, offset: int) -> "Place":
        return Place(self.space, self.offset + offset)


# Where a node is written, if that is not a place of its own: perhaps within another node.
Homes = Mapping[Node, Place | Ref]


class Program(NamedTuple):
    """What a step has to do. A node without operands has its `Place` as its detail."""

    stores: Sequence[Node]  # Their homes are in the streams,
    totals: Sequence[Node]  # theirs in the totals,
    updates: Sequence[Node]  # and theirs in the state.
    outers: Sequence[Node]
    homes: Homes
    one: Node  # that number
    rows: int
    state_width: int
    # The rest is filled in by the passes.
    phases: Mapping[Node, Phase] = {}
    stages: Mapping[Phase, list[list[Node]]] = {}  # Each has only products, or none.
    widths: Sequence[int] = ()  # of BAND, STEP and SLOT

    @property
    def roots(self) -> list[Node]:
        return [*self.stores, *self.totals, *self.outers, *self.updates]

    @property
    def is_small(self) -> bool:
        return self.rows * self.state_width <= _SMALL_STATE

    def within(self, ref: Ref) -> tuple[Node | Place, int]:
        """The place, or the node that still needs one, within which a range lies."""
        node, offset = ref.node, ref.offset
        while isinstance(home := self.homes.get(node), Ref):
            node, offset = home.node, offset + home.offset
        return home or (node if node.operands else node.detail), offset

    def place_of(self, ref: Ref) -> Place:
        place, offset = self.within(ref)
        assert isinstance(place, Place)
        return place.plus(offset)

    def edited(self, edits: Mapping[Node, Node]) -> "Program":
        """With some nodes in place of others. The operands of the new ones are edited too."""
        if all(old is node for old, node in edits.items()):
            return self
        new: dict[Node, Node] = {}

        def moved(ref: Ref) -> Ref:
            return Ref(new.get(ref.node, ref.node), ref.offset, ref.width)

        for old in operands_first(self.roots, lambda node: edits.get(node, node).reads):
            node = edits.get(old, old)
            if (operands := tuple(map(moved, node.operands))) != node.operands:
                node = dataclasses.replace(node, operands=operands)
            new[old] = node
        return self._replace(
            stores=[new[node] for node in self.stores],
            totals=[new[node] for node in self.totals],
            updates=[new[node] for node in self.updates],
            outers=[new[node] for node in self.outers],
            homes={new[n]: moved(a) if isinstance(a, Ref) else a for n, a in self.homes.items()},
            phases={new[node]: phase for node, phase in self.phases.items()},
        )


def in_order(roots: Iterable[Node]) -> list[Node]:
    return operands_first(roots, lambda node: node.reads)


def room_for(width: int) -> int:
    return -(-width // STRIP) * STRIP
