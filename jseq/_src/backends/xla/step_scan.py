"""The scan as the back end of traced steps."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jseq._src.backends.ensemble import over_members
from jseq._src.backends.interface import Backend, Job
from jseq._src.backends.xla import autodiff
from jseq._src.core.operands import Outputs, StepLayer
from jseq._src.reference.directed import directed_scan, of_direction
from jseq._src.rowir.evaluate import evaluated
from jseq._src.rowir.traced_step import TracedStep


class StepScan(Backend):
    """Its backward pass runs the forward one again.

    It writes the tape only for the kernel's sake, in a loop that XLA drops if nothing reads it.
    """

    platform = None

    def forward(self, job: Job, layer: StepLayer) -> Outputs:
        outputs = autodiff.outputs(job, layer)
        if not job.is_taped:
            return outputs._replace(tape=job.wanted.tape)
        record = over_members(functools.partial(_tapes, job), job.members)
        return outputs._replace(tape=record(layer))

    def backward(self, job: Job, layer: StepLayer, tape: Any, cotangents: Outputs) -> StepLayer:
        return autodiff.gradients(job, layer, cotangents)

    def tangent(self, job: Job, layer: StepLayer, tape: Any, tangents: StepLayer) -> Outputs:
        return autodiff.tangent(job, layer, tangents)


STEP_SCAN = StepScan()


def _tapes(job: Job, layer: StepLayer) -> tuple[Array, ...]:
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
            row = jnp.pad(row, [(0, 0)] * len(job.batch) + [(0, step.tape_width - row.shape[-1])])
            return row, tuple(a.view(old.dtype) for a, old in zip(new, state, strict=True))

        reverse = job.spec.reversed[direction]
        return directed_scan(
            taped_step, layer.x, first, layer.flags, reverse=reverse, reset_state=fresh
        )[0]

    return tuple(map(record, range(len(job.spec.steps)), job.spec.steps))
