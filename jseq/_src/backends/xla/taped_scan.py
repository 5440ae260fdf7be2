"""The scan as a back end. It records the kernels' tape and reads it, on any device."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jseq._src.backends.ensemble import over_members
from jseq._src.backends.interface import Backend, Job, selected
from jseq._src.backends.xla.matmuls import Products, planes_of, tape_of
from jseq._src.backends.xla.step_scan import STEP_SCAN
from jseq._src.core.cells import GATE_PLANES, State, Sums, Weights, plus_bias
from jseq._src.core.dtypes import cast
from jseq._src.core.operands import Layer, Outputs, Tape
from jseq._src.reference import plan as plans
from jseq._src.reference.built_in_cell import CellScan, recording_scan
from jseq._src.reference.built_in_layer import plan_loops, widened
from jseq._src.reference.directed import (
    carried_steps,
    directed_scan,
    of_direction,
    run_directions,
    transposed_scan,
    without_padding,
)


class Scan(Backend):
    platform = None
    for_traced_steps = STEP_SCAN

    def forward(self, job: Job, layer: Layer) -> Outputs:
        return over_members(functools.partial(_forward, job), job.members)(layer)

    def backward(self, job: Job, layer: Layer, tape: Any, cotangents: Outputs) -> Layer:
        equations, plan, _ = _loops(job)[0]
        # Members would each get totals of their own, but without weights there are none to keep.
        if not (jax.tree.leaves(job.wanted.cells) if job.members else plan.hoist_gradient):
            run = over_members(functools.partial(_backward_in_one_loop, job), job.members)
            return run(layer, tape, cotangents)
        loops = over_members(functools.partial(_sums_backward, job), job.members)
        d_sums, d_states = loops(layer._replace(x=None, state=()), tape, cotangents)
        grads = Products(equations, job.members).gradients(job.wanted, layer, tape, d_sums)
        return grads._replace(**d_states)

    def tangent(self, job: Job, layer: Layer, tape: Any, tangents: Layer) -> Outputs:
        """The transpose of `backward`, which no kernel has."""
        return over_members(functools.partial(_tangent, job), job.members)(layer, tape, tangents)


SCAN = Scan()


def _loops(job: Job) -> list[CellScan]:
    planner = plans.cpu_plan if job.platforms == ("cpu",) else plans.accelerator_plan
    sizes = plans.Sizes(job.steps, job.rows, job.layer.x.shape[-1], job.hidden, job.is_taped)
    return plan_loops(planner(sizes), job.spec.equations, job.spec.reversed, job.layer)


def _forward(job: Job, layer: Layer) -> Outputs:
    loops, tape = _loops(job), []
    cells, x, state, flags, *_ = widened(job.spec.equations, layer)
    record: Any = tape_of if job.is_taped else lambda _: Tape(None, None)

    def run(direction: int, state: State) -> tuple[Array, State]:
        reset_state = of_direction(layer.reset_state, direction)
        (y, rows), state = recording_scan(
            loops[direction], record, cells[direction], x, state, flags, reset_state=reset_state
        )
        tape.append(rows)
        return y, state

    return Outputs(*run_directions(run, len(cells), state), tuple(tape))


def _or_zeros(job: Job, state: tuple[Array | None, ...]) -> State:
    zeros = jnp.zeros((len(job.spec.reversed), *job.batch, job.hidden), np.float32)
    return tuple(zeros if leaf is None else leaf for leaf in state)


def _sums_backward(
    job: Job, layer: Layer, tape: Any, cotangents: Outputs
) -> tuple[tuple[Sums, ...], dict[str, Any]]:
    """The cotangents of every step's sums in each direction, and of the states."""

    def stack(now: Any, d_sums: Sums, real: Array | None, totals: None) -> tuple[Sums, None]:
        return d_sums, None

    d_sums, _, d_states = _walk_back(job, layer, tape, cotangents, lambda _: (stack, None))
    return d_sums, d_states


def _backward_in_one_loop(job: Job, layer: Layer, tape: Any, cotangents: Outputs) -> Layer:
    """Each step adds its share to the weights' gradients, while its sums are still in cache."""
    products = Products(_loops(job)[0].equations, ())

    def gatherer(direction: int) -> tuple[Any, Weights]:
        cell, wanted = layer.cells[direction], job.wanted.cells[direction]

        def add(now: Any, d_sums: Sums, real: Array | None, totals: Weights) -> Any:
            x, row, _ = now
            share, dx = products.of_cell(wanted, job.wanted.x, cell, x, real, row, d_sums)
            return dx, jax.tree.map(jnp.add, totals, share)

        return add, jax.tree.map(lambda a: jnp.zeros(a.shape, np.float32), selected(wanted, cell))

    dx, d_cells, d_states = _walk_back(job, layer, tape, cotangents, gatherer)
    return Layer(d_cells, job.wanted.x and sum(dx[1:], dx[0]), **d_states)


def _walk_back(
    job: Job, layer: Layer, tape: Any, cotangents: Outputs, gatherer: Callable[[int], Any]
) -> tuple[Any, Any, dict[str, Any]]:
    """What each direction stacks and totals, and the cotangents of `state` and `reset_state`.

    `gatherer(direction)` gives `transposed_scan`'s `gather`, and the totals to start from.
    """
    kind, d_final = job.spec.equations.kind, _or_zeros(job, cotangents.state)
    dys = [None] * len(tape) if cotangents.y is None else jnp.split(cotangents.y, len(tape), -1)

    def run(direction: int, loop: CellScan) -> tuple[Any, Any, dict[str, Any]]:
        equations, plan, reverse = loop
        recurrent = equations.operands(cast(layer.cells[direction].recurrent_kernel, np.float32))
        transposed = recurrent.T  # A copy, which does not pay for a single row.

        def step_back(now: Any, d_state: State) -> tuple[tuple[Sums, State], State]:
            (_, row, dy, _), (dh, *rest) = now, d_state
            d_state = dh if dy is None else dh + dy.astype(np.float32), *rest
            d_sums, (dh, *rest) = kind.pull_back(planes_of(row), d_state)
            d_sums = equations.operands(d_sums)
            d_fed = d_sums.from_input if kind.adds_products else d_sums.from_state
            dh += equations.dot(d_fed, transposed if job.rows != 1 else recurrent.T)
            return (d_sums, (dh, *rest)), (dh, *rest)

        def gather(now: Any, result: Any, real: Array | None, sums: Any) -> Any:
            (*inputs, was_reset), (d_sums, d_before), (totals, d_reset) = now, result, sums
            stacked, totals = gather_sums(inputs, d_sums, real, totals)
            d_before = selected(d_reset, without_padding(d_before, was_reset))
            return stacked, (totals, jax.tree.map(jnp.add, d_reset, d_before))

        gather_sums, totals = gatherer(direction)
        d_state = of_direction(d_final, direction)
        d_reset = jax.tree.map(jnp.zeros_like, selected(job.wanted.reset_state, d_state))
        carried = carried_steps(layer.flags, reverse) if jax.tree.leaves(d_reset) else None
        steps = layer.x, tape[direction], dys[direction], None if carried is None else ~carried
        carry = d_state, (totals, d_reset)
        stacked, (d_state, (totals, d_reset)) = transposed_scan(
            step_back, gather, steps, carry, layer.flags, reverse=reverse, plan=plan
        )
        d_reset = jax.tree.map(lambda rows: rows.sum(range(len(job.batch))), d_reset)
        return stacked, totals, {"state": d_state, "reset_state": d_reset}

    stacked, totals, d_states = zip(*map(run, range(len(tape)), _loops(job)), strict=True)
    return stacked, totals, jax.tree.map(lambda *leaves: jnp.stack(leaves), *d_states)


def _tangent(job: Job, layer: Layer, tape: Any, tangents: Layer) -> Outputs:
    kind, loops = job.spec.equations.kind, _loops(job)
    (cells, x), (d_cells, dx) = cast((layer[:2], tangents[:2]), np.float32)

    def run(direction: int, d_state: State) -> tuple[Array, State]:
        (equations, plan, reverse), cell, d = loops[direction], cells[direction], d_cells[direction]
        recurrent = equations.operands(cell.recurrent_kernel)

        def total(bias: Array | None, *pairs: tuple[Any, Any]) -> Array:
            zeros = jnp.zeros((job.steps, *job.batch, kind.gates * job.hidden), np.float32)
            terms = [equations.dot(a, b) for a, b in pairs if a is not None and b is not None]
            return plus_bias(sum(terms, zeros), bias)

        h = planes_of(tape[direction])[GATE_PLANES]
        inputs, fed = [(dx, cell.kernel), (x, d.kernel)], (h, d.recurrent_kernel)
        if kind.adds_products:
            d_sums = Sums(total(d.bias, *inputs, fed), None)
        else:
            bias = d.candidate_bias
            bias = None if bias is None else jnp.pad(bias, (2 * job.hidden, 0))
            d_sums = Sums(total(d.bias, *inputs), total(bias, fed))

        def step(now: tuple[Tape, Sums], d_state: State) -> tuple[Array, State]:
            (row, (d_input, d_fed)), product = now, equations.dot(d_state[0], recurrent)
            d_sums = (
                Sums(d_input + product, None) if d_fed is None else Sums(d_input, d_fed + product)
            )
            pull_back = functools.partial(kind.pull_back, planes_of(row))
            (d_state,) = jax.linear_transpose(pull_back, d_state)((d_sums, d_state))
            return d_state[0], d_state

        steps, d_reset = (tape[direction], d_sums), of_direction(tangents.reset_state, direction)
        options = {"reverse": reverse, "unroll": plan.unroll, "reset_state": d_reset}
        return directed_scan(step, steps, d_state, layer.flags, **options)

    return Outputs(*run_directions(run, len(cells), _or_zeros(job, tangents.state)))
