"""The forward and the backward pass of traced steps, each as one call of the interpreter."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jseq._src.backends.cpu.compiler.assemble import Block, dealt
from jseq._src.backends.cpu.compiler.call import TAPE, Call, Direction
from jseq._src.backends.cpu.compiler.program import Phase
from jseq._src.backends.ensemble import spread
from jseq._src.backends.interface import Job
from jseq._src.core.operands import Outputs, StepLayer
from jseq._src.rowir.nodes import Node, Ref, ancestors
from jseq._src.rowir.obstacles import Obstacle
from jseq._src.rowir.operations import Op
from jseq._src.rowir.traced_step import Arguments, Reading, refs_in
from jseq._src.rowir.values import Outer, Outside, Refused, Scattered, Total, given_in


def obstacles(job: Job) -> tuple[Obstacle, ...]:
    """What keeps a backward pass off the kernel, in the gradients that it wants."""
    refused = []
    for direction, step in enumerate(job.spec.steps if job.is_backward else ()):
        gradients = (
            () if step.training.obstacles else itertools.chain(*_wanted_gradients(job, direction))
        )
        refused += [
            Refused(step.training.obstacles),
            *(a for a in gradients if isinstance(a, Refused)),
        ]
    return Refused.merged(refused).obstacles


def forward(job: Job, layer: StepLayer) -> Outputs:
    call, steps = Call(job, layer), job.spec.steps
    first, fresh = (
        list(map(call.operand, part or ())) for part in (layer.state, layer.reset_state)
    )
    final = [call.result(*a.shape[call.rank :], dtype=a.dtype) for a in layer.state]
    ys = [
        want and call.for_each_step(len(steps) * y.shape[-1], y.dtype)
        for want, y in zip(job.wanted.y, steps[0].y_types, strict=True)
    ]
    tapes = [
        call.for_each_step(step.tape_width, TAPE) if want and step.tape_width else None
        for want, step in zip(job.wanted.tape or [None] * len(steps), steps, strict=True)
    ]
    for d, (step, tape) in enumerate(zip(steps, tapes, strict=True)):
        reading = step.training if tape else step.inference
        code, states = Direction(call, d, reading), []
        for n, ref in enumerate(reading.inputs["state"]):
            states.append(state := code.state(ref.width, code.rows_of(first[n])))
            code.supply(ref, state)
            code.copy(Phase.FINISH, state, code.rows_of(final[n], "written"))
            row = fresh[n].then(lambda a, d=d: a[d], (ref.width,)) if fresh else None
            code.copy(Phase.RESET, code.fixed(row) if row else code.zeros(ref.width), state)
        if tape:
            rows = code.stream(Block(tape), step.tape_width, role="written")
            code.store(code.compute(reading.tape), rows)
        for y, pieces in zip(ys, reading.y, strict=True):
            if y:
                code.store(code.compute(pieces), code.steps_of(y, "zeroed"))
        for state, pieces in zip(states, reading.state, strict=True):
            code.carry(code.compute(pieces), state)
        code.finish()
    call.run()
    empty = jnp.zeros((*job.members, job.steps, *job.batch, 0), TAPE)
    return Outputs(
        tuple(y and call.arrays[y] for y in ys),
        tuple(call.arrays[leaf] for leaf in final),
        tuple(call.arrays[tape] if tape else empty for tape in tapes),
    )


class _Shared(NamedTuple):
    """The arrays of a backward pass that hold both directions. None is absent, or not wanted."""

    dy: list[Any]
    d_final: list[Any]
    d_first: list[Any]
    d_keep: list[Any]


def backward(job: Job, layer: StepLayer, tape: Any, cotangents: Outputs) -> StepLayer:
    call = Call(job, layer)

    def operands(arrays: Sequence[Any]) -> list[Any]:
        return [None if a is None else call.operand(a) for a in arrays]

    def results(wants: Sequence[Any], like: Sequence[Array]) -> list[Any]:
        shapes = (a.shape[call.rank :] for a in like)
        return [want and call.result(*shape) for want, shape in zip(wants, shapes, strict=True)]

    shared = _Shared(
        operands(cotangents.y),
        operands(cotangents.state),
        results(job.wanted.state, layer.state),
        results(job.wanted.keep, layer.keep),
    )
    directions = [_Unwinding(call, d, step.training) for d, step in enumerate(job.spec.steps)]
    for one, its_tape in zip(directions, tape, strict=True):
        one.add_program(call.operand(its_tape), shared)
    call.run()
    dx = zip(*([a and call.arrays[a] for a in one.dx] for one in directions), strict=True)
    d_fresh = zip(*(one.reset_gradients() for one in directions), strict=True)
    return StepLayer(
        tuple(one.parameter_gradients() for one in directions),
        tuple(None if first is None else sum(rest, first) for first, *rest in dx),
        tuple(a and call.arrays[a] for a in shared.d_first),
        keep=tuple(a and call.arrays[a] for a in shared.d_keep),
        reset_state=layer.reset_state
        and tuple(None if rows[0] is None else jnp.stack(rows, call.rank) for rows in d_fresh),
    )


def _wanted_gradients(job: Job, direction: int) -> Arguments:
    """With None for those that nobody uses. The state's are all needed."""
    fixed, keep, x, state = job.spec.steps[direction].training.gradients
    structure: Any = jax.tree.structure(job.layer.cells[direction])

    def kept(wants: Sequence[Any], gradients: Sequence[Any]) -> list[Any]:
        return [want and one for want, one in zip(wants, gradients, strict=True)]

    cell = structure.flatten_up_to(job.wanted.cells[direction])
    return Arguments(kept(cell, fixed), kept(job.wanted.keep, keep), kept(job.wanted.x, x), state)


class _Unwinding(Direction):
    """One direction of a backward pass."""

    def add_program(self, tape: Outside, shared: _Shared) -> None:
        reading = self.call.job.spec.steps[self.number].training
        self._gradients = gradients = _wanted_gradients(self.call.job, self.number)
        if reading.tape:
            for ref, source in dealt(reading.tape, self.stream(Block(tape), tape.shape[-1])):
                self.supply(ref, source)
        for node in _known_zeros(reading, shared.dy + shared.d_final):
            self.supply(node.whole, self.zeros(node.width))
        for ref, dy in zip(reading.inputs["dy"], shared.dy, strict=True):
            if dy:
                self.supply(ref, self.steps_of(dy))
        self._reset_totals: list[Ref | None] = []
        states = [self._state(n, ref, shared) for n, ref in enumerate(reading.inputs["d_state"])]
        for state, pieces in zip(states, gradients.state, strict=True):
            if pieces:  # An integer has no gradient.
                self.carry(self.compute(pieces), state)
        self.dx = [pieces and self._for_each_step(pieces) for pieces in gradients.x]
        for pieces, result in zip(gradients.keep, shared.d_keep, strict=True):
            if result:
                self._sum_for_each_row(pieces, self.rows_of(result, "written"))
        totals = [a for a in given_in(filter(None, gradients.fixed)) if a.total]
        self._sums = {value: self._sum(value) for value in totals}
        self._small_totals = self.finish()

    def _state(self, n: int, ref: Ref, shared: _Shared) -> Ref:
        last, first, wants = shared.d_final[n], shared.d_first[n], self.call.job.wanted.reset_state
        state = self.state(ref.width, last and self.rows_of(last))
        self.supply(ref, state)
        if first:
            self.copy(Phase.FINISH, state, self.rows_of(first, "written"))
        self._reset_totals.append(total := self.total(ref.width) if wants and wants[n] else None)
        if total:
            self.copy(Phase.RESET, state, total, Op.total)
        self.copy(Phase.RESET, self.zeros(ref.width), state)
        return state

    def _for_each_step(self, pieces: Sequence[Ref]) -> Outside:
        width = sum(ref.width for ref in pieces)
        result = self.call.for_each_step(width)
        self.store(self.compute(pieces), self.stream(Block(result), width, role="zeroed"))
        return result

    def _sum_for_each_row(self, pieces: Sequence[Ref], target: Ref) -> None:
        state = self.state(target.width, None)
        self.carry_sum(self.compute(pieces), state)
        self.copy(Phase.FINISH, state, target)

    def _sum(self, value: Outside) -> Outside | Ref:
        """Has the loop make a total. Returns its array, or its place among the small ones."""
        total, width = value.total, value.shape[-1]
        if isinstance(total, Outer):
            result = self.call.result(*value.shape)
            *left, right = self.compute(total.pieces)
            self.add_outer_products(left, right, result, total.rounds or self.all_round)
            return result
        if isinstance(total, Scattered):
            updates, positions = self.compute(total.pieces)
            self.add_at(updates, positions, place := self.total(width))
            return place
        assert isinstance(total, Total)
        if total.by_row:
            result = self.call.result(*self.call.job.batch, width)
            rows = self.stream(Block(result), width, by_row=True, role="written")
            self._sum_for_each_row(total.pieces, rows)
            return result
        self.add_up(self.compute(total.pieces), place := self.total(width))
        return place

    def _array(self, made: Outside | Ref, rank: int) -> Array:
        if isinstance(made, Ref):
            assert self._small_totals
            start = made.node.detail.offset
            return self.call.arrays[self._small_totals][..., start : start + made.width]
        # The rows that `vmap` has added share the parameters.
        added = tuple(self.call.rank + axis for axis in range(len(made.shape) - rank))
        return self.call.arrays[made].sum(added) if added else self.call.arrays[made]

    def parameter_gradients(self) -> Any:
        totals = {a: self._array(made, len(a.shape)) for a, made in self._sums.items()}
        given = self.parameters | totals
        leaves = [
            one and spread(self.call.value(one, given), self.call.job.members)
            for one in self._gradients.fixed
        ]
        return jax.tree.unflatten(jax.tree.structure(self.call.layer.cells[self.number]), leaves)

    def reset_gradients(self) -> list[Array | None]:
        return [self._array(place, 1) if place else None for place in self._reset_totals]


def _known_zeros(reading: Reading, cotangents: list[Any]) -> list[Node]:
    """What is zero because cotangents are absent. Computed, it might be 0 times infinity."""
    nodes = ancestors(ref for part in reading.gradients for one in part for ref in refs_in(one))
    given = zip(reading.inputs["dy"] + reading.inputs["d_state"], cotangents, strict=True)
    states = zip(reading.inputs["d_state"], reading.gradients.state, strict=True)
    sources = {ref.node: pieces or () for ref, pieces in states}
    alive = {ref.node for ref, cotangent in given if cotangent}
    alive |= {node for node in nodes if not node.linear and node.number != 0}

    def comes_alive(node: Node) -> bool:
        operands = [ref.node in alive for ref in sources.get(node, node.operands)]
        zero_if = node.op.value.zero_if
        if zero_if == "any":
            return all(operands)
        return not zero_if or any(
            {"first": operands[:1], "cases": operands[1:]}.get(zero_if, operands)
        )

    known = -1
    while len(alive) > known:  # With each step, a cotangent may reach one more part of the state.
        known = len(alive)
        alive.update(node for node in nodes if comes_alive(node))
    return [node for node in nodes if node.linear and node not in alive]
