"""What the primitives compute, by the scan: for any order of derivative, and on any device."""

import functools
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jseq._src.backends.ensemble import over_members, spread, summed_to
from jseq._src.backends.interface import Backend, Job, Spec, Wanted, overlaid, selected
from jseq._src.core.checks import Shape
from jseq._src.core.dtypes import cast
from jseq._src.core.operands import Layer, Outputs
from jseq._src.jax_utils import sharded_types
from jseq._src.reference.built_in_layer import scan_layer
from jseq._src.reference.directed import directed_scan, of_direction, run_directions
from jseq._src.reference.own_step import scan_step
from jseq._src.rowir.evaluate import evaluated
from jseq._src.rowir.traced_step import TracedStep


class Asked(Protocol):
    @property
    def spec(self) -> Spec: ...
    @property
    def members(self) -> Shape: ...
    @property
    def wanted(self) -> Any: ...


def outputs(asked: Asked, layer: Layer) -> Outputs:
    spec = asked.spec
    run = _scan_steps if spec.steps else lambda _, layer: scan_layer(*spec[:2], layer)
    return Outputs(*over_members(functools.partial(run, spec), asked.members)(layer))


def tangent(asked: Asked, layer: Layer, tangents: Layer) -> Outputs:
    def function(part: Layer) -> Outputs:
        return outputs(asked, overlaid(layer, part))

    def spread_to(a: Array, other: Array) -> Array:
        return jnp.broadcast_to(a, jnp.broadcast_shapes(a.shape, other.shape))

    primals = jax.tree.map(spread_to, selected(tangents, layer), tangents)
    return jax.jvp(function, (primals,), (jax.tree.map(spread_to, tangents, primals),))[1]


def gradients(asked: Asked, layer: Layer, cotangents: Outputs) -> Layer:
    def function(part: Layer) -> Outputs:
        return selected(cotangents, outputs(asked, overlaid(layer, part)))

    def fit(want: Wanted, a: Array) -> Array:
        return spread(a, jnp.broadcast_shapes(want.members, a.shape[: len(want.members)]))

    part = jax.tree.map(fit, asked.wanted, selected(asked.wanted, layer))
    (grads,) = jax.vjp(function, part)[1](
        jax.tree.map(lambda a: spread(a, asked.members), cotangents)
    )
    return jax.tree.map(lambda want, a: summed_to(a, want.members), asked.wanted, grads)


class ScanOfSteps(Backend):
    """The scan as the back end of traced steps. Its backward pass runs the forward one again.

    It writes the tape only for the kernel's sake, in a loop that XLA drops if nothing reads it.
    """

    platform = None

    def refuses(self, job: Job) -> None:
        return None

    def forward(self, job: Job, layer: Layer) -> Outputs:
        if not job.is_taped:
            return outputs(job, layer)
        record = over_members(functools.partial(_tapes, job), job.members)
        return outputs(job, layer)._replace(tape=record(layer))

    def backward(self, job: Job, layer: Layer, tape: Any, cotangents: Outputs) -> Layer:
        return gradients(job, layer, cotangents)


SCAN_OF_STEPS = ScanOfSteps()


def _scan_steps(spec: Spec, layer: Layer) -> tuple[Any, Any]:
    if spec.equations:  # A built-in cell has a faster scan than any step.
        cells, keep = tuple(cell for _, cell in layer.cells), next(iter(layer.keep), None)
        y, state = scan_layer(*spec[:2], layer._replace(cells=cells, x=layer.x[0], keep=keep))
        return (cast(y, np.float32),), state
    varies = sharded_types.varying_axes(jax.typeof(layer.x[0]))
    steps = spec.varying_steps if varies else spec.steps

    def run(direction: int, state: Any) -> tuple[Any, Any]:
        traced, fixed = steps[direction], jax.tree.leaves(layer.cells[direction])
        keep, reset_state = of_direction((layer.keep, layer.reset_state), direction)
        function = functools.partial(traced.program, [], fixed)
        for _ in range(layer.x[0].ndim - 2 - len(traced.batch)):  # the axes that `vmap` has added
            function = jax.vmap(function)

        def step(x_t: Any, state: Any) -> Any:
            return tuple(map(tuple, function(keep, x_t, state)))

        x, reverse = cast(layer.x, np.float32), spec.reversed[direction]
        return scan_step(step, x, state, layer.flags, reverse, reset_state)

    return run_directions(run, len(steps), layer.state)


def _tapes(job: Job, layer: Layer) -> tuple[Array, ...]:
    def record(direction: int, step: TracedStep) -> Array:
        if not (step.tape_width and job.steps * job.rows):
            return jnp.zeros((job.steps, *job.batch, step.tape_width), np.uint32)
        reading = step.training
        given = dict(zip(reading.parameters, jax.tree.leaves(layer.cells[direction]), strict=True))
        keep, first, fresh = of_direction((layer.keep, layer.state, layer.reset_state), direction)

        def taped_step(x_t: Any, state: Any) -> Any:
            named = {"keep": keep, "x": x_t, "state": state}
            inputs = {(name, n): a for name in named for n, a in enumerate(named[name])}
            row, *new = evaluated([reading.tape, *reading.state], inputs, given, job.batch)
            return jnp.pad(
                row, [(0, 0)] * len(job.batch) + [(0, step.tape_width - row.shape[-1])]
            ), tuple(new)

        reverse = job.spec.reversed[direction]
        rows, _ = directed_scan(
            taped_step, layer.x, first, layer.flags, reverse=reverse, reset_state=fresh
        )
        return lax.bitcast_convert_type(rows, np.uint32)

    return tuple(map(record, range(len(job.spec.steps)), job.spec.steps))
