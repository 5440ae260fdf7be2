"""The compiler's passes in order, and those that decide when and where each node is computed."""

import collections
import itertools
from dataclasses import replace

from jseq._src.backends.cpu.compiler import rewrite
from jseq._src.backends.cpu.compiler.program import (
    BAND,
    SLOT,
    STEP,
    Phase,
    Place,
    Program,
    in_order,
    room_for,
)
from jseq._src.rowir.nodes import Node, Ref
from jseq._src.rowir.operations import Form, Op


def scheduled(program: Program) -> Program:
    for one_pass in (
        copy_swapped_state,
        rewrite.mark_carried,
        rewrite.fold_sums_into_products,
        rewrite.fuse_slopes,
        rewrite.fuse_pairs,
        assemble_in_place,
        store_in_place,
        gather_outer_factors,
        rewrite.mark_carried,
        assign_phases,
        assign_stages,
        update_state_in_place,
        allocate,
    ):
        program = one_pass(program)
    return program


def copy_swapped_state(program: Program) -> Program:
    """One part of the state may take another's old value, which must be read in time."""
    plain = (node for node in program.updates if not node.reads[0].operands)
    return program.edited({a: replace(a, operands=(_copy(*a.operands).whole,)) for a in plain})


def assemble_in_place(program: Program) -> Program:
    """A join's parts are made or copied within it, and a product's addend within the product."""
    homes, edits = dict(program.homes), {}
    for node in in_order(program.roots):
        if node.op is Op.join:
            parts, start = [], 0
            for ref in node.operands:
                parts.append(part := _maker_of(written(Op.copy, ref), homes))
                homes[part], start = Ref(node, start, ref.width), start + ref.width
            edits[node] = replace(node, operands=tuple(part.whole for part in parts))
        elif node.op is Op.product and node.operands[-1].node.operands:
            homes.update((addend.node, node.whole) for addend in node.operands[1:])
    return program._replace(homes=homes).edited(edits)


def store_in_place(program: Program) -> Program:
    """What is stored is made in its stream, if it can be."""
    homes, stores = dict(program.homes), []
    for copy in program.stores:
        stores.append(maker := _maker_of(copy, homes))
        homes[maker] = homes.pop(copy)
    return program._replace(stores=stores, homes=homes)


def gather_outer_factors(program: Program) -> Program:
    """An outer product reads its right factor as one matrix, which a stream need not be."""
    edits = {}
    for outer in program.outers:
        left, right = outer.operands
        if isinstance(program.within(right)[0], Place):
            edits[outer] = replace(outer, operands=(left, _copy(right).whole))
    return program.edited(edits)


def assign_phases(program: Program) -> Program:
    """Only the products between one state and the next run step by step.

    Other operations stay with the steps, whose values are in cache, unless a product moves them.
    In a small step they leave if they can, to be decoded once for many steps.
    """
    nodes, updates, small = in_order(program.roots), program.updates, program.is_small
    recurrent = set(in_order(updates))
    early = set(in_order(n for n in nodes if n.op is Op.product and not n.carried))
    phases: dict[Node, Phase] = {}
    edits = {}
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
            kept = {ref: _copy(ref).whole for ref in node.operands if _is_state(ref)}
            if kept:
                edits[node] = replace(node, operands=tuple(kept.get(a, a) for a in node.operands))
            phases.update((ref.node, Phase.EACH_STEP) for ref in kept.values())
    return program._replace(phases=phases).edited(edits)


def assign_stages(program: Program) -> Program:
    """Products have the odd stages, each as early as it can be."""
    nodes, phases = _in_good_order(program), program.phases
    numbers: dict[Node, int] = {}
    opened = set()  # the phases in which a product waits for stage 0
    for node in nodes:
        before = [numbers[a] if phases[a] == phases[node] else -1 for a in node.reads]
        if node.op is Op.product:
            numbers[node] = max(before[0] + 1, *before[1:], 0) | 1
            opened |= {phases[node]} if 0 in before else set()
        elif node.op is Op.join or not node.operands:
            numbers[node] = max(before, default=-1)
        else:
            numbers[node] = (max(before) + 1) // 2 * 2
    stages: dict[Phase, dict[int, list[Node]]] = {phase: {} for phase in Phase}
    for node in nodes:
        if node.operands and node.op not in (Op.join, Op.outer) and node not in program.updates:
            number = numbers[node] or (0 if phases[node] in opened else 2)
            stages[phases[node]].setdefault(number, []).append(node)
    in_turn = {phase: [some[n] for n in sorted(some)] for phase, some in stages.items()}
    return program._replace(stages=in_turn)


def update_state_in_place(program: Program) -> Program:
    """A new value is made in the old one's place if that is free, or else copied at the end."""
    times, homes, copies = _times(program), dict(program.homes), []
    users = _users(program, times)
    for update in program.updates:
        old, (new,) = homes[update], update.operands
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
        stays = using and all(program.phases[node] == Phase.EACH_STEP for node in using)
        if free and stays and _maker_of(update, homes) is new.node:
            homes[new.node] = homes.pop(update)
        else:
            copies.append(update)
    stages = list(program.stages[Phase.EACH_STEP])
    if copies and (not stages or stages[-1][0].op is Op.product):
        stages.append([])
    stages[-1:] = [stage + copies for stage in stages[-1:]]
    return program._replace(homes=homes, stages={**program.stages, Phase.EACH_STEP: stages})


def allocate(program: Program) -> Program:
    """Each node without a home gets the first place that is free for as long as it is used."""
    times, homes, widths = _times(program), dict(program.homes), [0, program.state_width, 0]
    taken: list[list[tuple[int, int, int]]] = [[], [], []]  # begin, end, and until when
    for node, users in _users(program, times).items():
        (first_stage, first), (last_stage, last) = times[users[0]], times[users[-1]]
        if first_stage == last_stage and users[0].op is not Op.product:
            space = BAND
        else:
            space = STEP if all(program.phases[user] == Phase.EACH_STEP for user in users) else SLOT
        taken[space] = sorted(block for block in taken[space] if block[2] >= first)
        offset, room = program.state_width * (space == STEP), room_for(node.width)
        for begin, end, _ in taken[space]:
            if offset + room > begin:
                offset = end
        taken[space].append((offset, offset + room, last))
        widths[space] = max(widths[space], offset + room)
        homes[node] = Place(space, offset)
    return program._replace(homes=homes, widths=widths)


def written(op: Op, ref: Ref) -> Node:
    """The instruction that copies or adds a range to its home."""
    return Node(op, ref.width, (ref,), index=ref.node.index, linear=ref.node.linear)


def _copy(ref: Ref) -> Node:
    return Node(Op.copy, ref.width, (ref,), index=ref.node.index)


def _maker_of(copy: Node, homes: dict[Node, Place | Ref]) -> Node:
    """The copy's operand, if that can be made where the copy would go, or else the copy."""
    (ref,) = copy.operands
    is_movable = ref.is_whole and ref.node.operands and not ref.node.uniform
    return ref.node if is_movable and ref.node not in homes else copy


def _times(program: Program) -> dict[Node, tuple[int, int]]:
    """Each instruction's stage and turn. The products of a stage run at once."""
    times, turn = {}, 0
    for number, stage in enumerate([*itertools.chain(*program.stages.values()), program.outers]):
        for node in stage:
            turn += node is stage[0] or node.op not in (Op.product, Op.outer)
            times[node] = number, turn
    return times


def _users(program: Program, nodes: dict[Node, tuple[int, int]]) -> dict[Node, list[Node]]:
    """For each node that needs a place, the instructions that write or read it, in order."""
    users = collections.defaultdict(list)
    for node in nodes:
        for ref in (*node.operands, node.whole)[: 2 if node.op is Op.outer else None]:
            if isinstance(root := program.within(ref)[0], Node):
                users[root].append(node)
    return users


def _may_overwrite(node: Node, operand: Ref) -> bool:
    """Whether it reads each element of the operand only to make the same one of its result."""
    if node.op is Op.contract_add:
        return all(ref.node is not operand.node for ref in node.operands[:2])
    return node.op.form is Form.EACH


def _is_state(ref: Ref) -> bool:
    return ref.node.carried and not ref.node.operands


def _in_good_order(program: Program) -> list[Node]:
    """As the step was written, but what a derivative repeats waits until it is needed.

    So few values are alive at once. The new state comes last, when the old has been read.
    """
    nodes = in_order(program.roots)
    unwinds = any(node.linear for node in nodes)
    last = {*program.updates, *(update.reads[0] for update in program.updates)}
    prompt = [node for node in nodes if node.linear == unwinds and node not in last]
    return in_order([*sorted(prompt, key=lambda node: node.index), *program.roots])
