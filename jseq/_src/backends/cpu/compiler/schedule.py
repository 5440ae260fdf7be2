"""Decides when each node of a step is computed, and where it is kept, in vm/bytecode.h's terms."""

import collections
import enum
import itertools
from typing import NamedTuple

from jseq._src.backends.cpu.compiler import rewrite
from jseq._src.core.packing import STRIP
from jseq._src.rowir.nodes import Node, Ref
from jseq._src.rowir.operations import Form, Op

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


class Body(NamedTuple):
    """What a step has to do. A node without operands has its `Place` as its detail."""

    stores: list[tuple[Ref, Place]]
    totals: list[tuple[Ref, Place]]
    carries: list[tuple[Ref, Ref]]  # a new value, and the part of the state that it replaces
    outers: list[Node]
    scatters: list[tuple[Node, Place]]  # additions to the totals, at computed positions


def room_for(width: int) -> int:
    return -(-width // STRIP) * STRIP


class Schedule:
    """`stages` are those of each phase. Each is a list of products, or of other operations."""

    def __init__(self, body: Body, state_width: int, one: Node, rows: int) -> None:
        """`one` is the node of that number."""
        # Where a node is written, if that is not a place of its own: perhaps within another node.
        self._homes: dict[Node, Place | Ref] = {}
        stores = [self._written(Op.copy, *store) for store in body.stores]
        totals = [self._written(Op.total, *total) for total in body.totals]
        self._homes.update(body.scatters)
        totals += [node for node, _ in body.scatters]
        # One part of the state may take another's old value, which must be read in time.
        updates = [
            self._written(Op.copy, new if new.node.operands else _copy(new).whole, old)
            for new, old in body.carries
            if new != old
        ]
        roots = [*stores, *totals, *body.outers, *updates]
        small = rows * state_width <= _SMALL_STATE
        rewrite.mark_carried(roots)
        rewrite.fold_sums_into_products(roots)
        rewrite.fuse_slopes(roots, one)
        rewrite.fuse_pairs(roots, apart=small)
        self._assemble_in_place(rewrite.in_order(roots))
        roots[: len(stores)] = [self._without_copy(store) for store in stores]
        for outer in body.outers:  # The product reads its right factor as one matrix.
            if isinstance(self._root(outer.operands[1])[0], Place):
                outer.operands = outer.operands[0], _copy(outer.operands[1]).whole
        self._phases = _phases(roots, updates, small)
        self.stages = self._staged(_in_good_order(roots, updates), updates)
        self._update_state(updates, body.outers)
        self.widths = self._allocate(body.outers, state_width)

    def place_of(self, ref: Ref) -> Place:
        place, offset = self._root(ref)
        assert isinstance(place, Place)
        return place.plus(offset)

    def _written(self, op: Op, ref: Ref, home: Place | Ref) -> Node:
        node = Node(op, ref.width, (ref,), index=ref.node.index, linear=ref.node.linear)
        self._homes[node] = home
        return node

    def _root(self, ref: Ref) -> tuple[Node | Place, int]:
        """The place, or the node that still needs one, within which a range lies."""
        node, offset = ref.node, ref.offset
        while isinstance(home := self._homes.get(node), Ref):
            node, offset = home.node, offset + home.offset
        return home or (node if node.operands else node.detail), offset

    def _without_copy(self, copy: Node) -> Node:
        """The copy's operand, made where the copy would go, if it can be."""
        (ref,) = copy.operands
        if ref.node in self._homes or ref.node.uniform or not (ref.is_whole and ref.node.operands):
            return copy
        self._homes[ref.node] = self._homes.pop(copy)
        return ref.node

    def _assemble_in_place(self, nodes: list[Node]) -> None:
        for node in nodes:
            if node.op is Op.join:
                starts = itertools.accumulate((ref.width for ref in node.operands), initial=0)
                node.operands = tuple(
                    self._without_copy(
                        self._written(Op.copy, ref, Ref(node, start, ref.width))
                    ).whole
                    for ref, start in zip(node.operands, starts, strict=False)
                )
            elif node.op is Op.product and node.operands[-1].node.operands:
                self._homes.update((addend.node, node.whole) for addend in node.operands[1:])

    def _staged(self, nodes: list[Node], updates: list[Node]) -> dict[Phase, list[list[Node]]]:
        """Products have the odd stages, each as early as it can be."""
        numbers: dict[Node, int] = {}
        opened = set()  # the phases in which a product waits for stage 0
        for node in nodes:
            phase = self._phases[node]
            before = [
                numbers[ref.node] if self._phases[ref.node] == phase else -1
                for ref in node.operands
            ]
            if node.op is Op.product:
                numbers[node] = max(before[0] + 1, *before[1:], 0) | 1
                opened |= {phase} if 0 in before else set()
            elif node.op is Op.join or not node.operands:
                numbers[node] = max(before, default=-1)
            else:
                numbers[node] = (max(before) + 1) // 2 * 2
        stages: dict[Phase, dict[int, list[Node]]] = {phase: {} for phase in Phase}
        for node in nodes:
            if node.operands and node.op not in (Op.join, Op.outer) and node not in updates:
                phase = self._phases[node]
                number = numbers[node] or (0 if phase in opened else 2)
                stages[phase].setdefault(number, []).append(node)
        return {phase: [some[n] for n in sorted(some)] for phase, some in stages.items()}

    def _times(self, outers: list[Node]) -> dict[Node, tuple[int, int]]:
        """Each instruction's stage and turn. The products of a stage run at once."""
        times, turn = {}, 0
        for number, stage in enumerate([*itertools.chain(*self.stages.values()), outers]):
            for node in stage:
                turn += node is stage[0] or node.op not in (Op.product, Op.outer)
                times[node] = number, turn
        return times

    def _users(self, nodes: dict[Node, tuple[int, int]]) -> dict[Node, list[Node]]:
        """For each node that needs a place, the instructions that write or read it, in order."""
        users = collections.defaultdict(list)
        for node in nodes:
            for ref in (*node.operands, node.whole)[: 2 if node.op is Op.outer else None]:
                if isinstance(root := self._root(ref)[0], Node):
                    users[root].append(node)
        return users

    def _update_state(self, updates: list[Node], outers: list[Node]) -> None:
        """A new value is made in the old one's place if that is free, or else copied at the end."""
        times = self._times(outers)
        users, copies = self._users(times), []
        for update in updates:
            old, (new,) = self._homes[update], update.operands
            assert isinstance(old, Ref)
            using = users.get(new.node, [])
            late = [
                (node, ref)
                for node in times
                for ref in node.operands
                if using and ref.node is old.node and times[node] >= times[using[0]]
            ]
            free = all(
                (node, ref) == (new.node, old) and _may_overwrite(node, ref) for node, ref in late
            )
            stays = using and all(self._phases[node] == Phase.EACH_STEP for node in using)
            if not (free and stays) or self._without_copy(update) is update:
                copies.append(update)
        stages = self.stages[Phase.EACH_STEP]
        if copies and (not stages or stages[-1][0].op is Op.product):
            stages.append([])
        stages[-1:] = [stage + copies for stage in stages[-1:]]

    def _allocate(self, outers: list[Node], state_width: int) -> list[int]:
        times = self._times(outers)
        widths = [0, state_width, 0]
        taken: list[list[tuple[int, int, int]]] = [[], [], []]  # begin, end, and until when
        for node, users in self._users(times).items():
            (first_stage, first), (last_stage, last) = times[users[0]], times[users[-1]]
            if first_stage == last_stage and users[0].op is not Op.product:
                space = BAND
            else:
                in_step = all(self._phases[user] == Phase.EACH_STEP for user in users)
                space = STEP if in_step else SLOT
            taken[space] = sorted(block for block in taken[space] if block[2] >= first)
            offset, room = state_width * (space == STEP), room_for(node.width)
            for begin, end, _ in taken[space]:
                if offset + room > begin:
                    offset = end
            taken[space].append((offset, offset + room, last))
            widths[space] = max(widths[space], offset + room)
            self._homes[node] = Place(space, offset)
        return widths


def _may_overwrite(node: Node, operand: Ref) -> bool:
    """Whether it reads each element of the operand only to make the same one of its result."""
    if node.op is Op.contract_add:
        return all(ref.node is not operand.node for ref in node.operands[:2])
    return node.op.form is Form.EACH


def _is_state(ref: Ref) -> bool:
    return ref.node.carried and not ref.node.operands


def _copy(ref: Ref) -> Node:
    return Node(Op.copy, ref.width, (ref,), index=ref.node.index)


def _phases(roots: list[Node], updates: list[Node], small: bool) -> dict[Node, Phase]:
    """Only the products between one state and the next run step by step.

    Other operations stay with the steps, whose values are in cache, unless a product moves them.
    In a `small` step they leave if they can, to be decoded once for many steps.
    """
    nodes, recurrent = rewrite.in_order(roots), set(rewrite.in_order(updates))
    rewrite.mark_carried(roots)
    early = set(rewrite.in_order(n for n in nodes if n.op is Op.product and not n.carried))
    phases: dict[Node, Phase] = {}
    for node in nodes:
        latest = max((phases[ref.node] for ref in node.operands), default=Phase.BEFORE)
        if (
            node in early
            or not node.operands
            or (small and not node.carried and node not in updates and node.op is not Op.outer)
        ):
            phases[node] = Phase.BEFORE
        elif node.op is Op.join:
            phases[node] = latest
        elif node not in recurrent and (
            node.op in (Op.product, Op.outer) or (small and not any(map(_is_state, node.operands)))
        ):
            phases[node] = Phase.AFTER
        else:
            phases[node] = max(latest, Phase.EACH_STEP)
        if phases[node] == Phase.AFTER:  # By then the state has moved on.
            kept = {ref: _copy(ref) for ref in node.operands if _is_state(ref)}
            node.operands = tuple(kept[ref].whole if ref in kept else ref for ref in node.operands)
            phases.update(dict.fromkeys(kept.values(), Phase.EACH_STEP))
    return phases


def _in_good_order(roots: list[Node], updates: list[Node]) -> list[Node]:
    """As the step was written, but what a derivative repeats waits until it is needed.

    So few values are alive at once. The new state comes last, when the old has been read.
    """
    nodes = rewrite.in_order(roots)
    unwinds = any(node.linear for node in nodes)
    last = {*updates, *(update.operands[0].node for update in updates)}
    prompt = [node for node in nodes if node.linear == unwinds and node not in last]
    return rewrite.in_order([*sorted(prompt, key=lambda node: node.index), *roots])
