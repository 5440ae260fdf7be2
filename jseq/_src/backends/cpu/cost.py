"""Choices for the CPU kernel that change only its speed: the scan or it, packed weights or not."""

import math
import operator

import jax

from jseq._src.backends import costs
from jseq._src.backends.interface import Job
from jseq._src.backends.specs import StepSpec
from jseq._src.core import packing
from jseq._src.core.quantization import Quantized
from jseq._src.core.requests import Way

# Up to this many weights, one step of one row is faster as XLA's own code than as a call.
_INLINED_WEIGHTS = 600_000
# The kernel runs an ensemble's members in turn. With fewer rows each, one product by the matrices
# that they share is faster.
_FEW_ROWS = 4


def beats_the_scan(job: Job) -> bool:
    if is_quantized(job):  # The scan rounds differently, and a row's result must not depend on B.
        return True
    layer, members = job.layer, math.prod(job.members)
    if math.prod(layer.cells[0].recurrent_kernel.shape[:-2]) < members:
        wants = jax.tree.leaves(job.wanted.cells) if job.is_backward else []
        # The kernel makes a gradient for each member, even if only their sum is wanted.
        if any(want.members != job.members for want in wants):
            return job.steps * job.rows >= layer.x.shape[-1] + job.hidden
        return job.rows >= _FEW_ROWS or bool(wants)
    if job.is_taped or uses_packed(job) or members * job.steps * job.rows > 1:
        return True
    return sum(a.size for a in jax.tree.leaves(layer.cells)) > _INLINED_WEIGHTS


def is_quantized(job: Job) -> bool:
    return bool(job.layer.packed and isinstance(job.layer.packed[0].kernel, Quantized))


def uses_packed(job: Job) -> bool:
    matrices = jax.tree.leaves(job.layer.packed)
    if not matrices or any(a.dtype not in packing.DTYPES for a in matrices):
        return False
    return packing.pays(job.hidden, job.steps * job.rows)


def interpreting_pays(job: Job) -> bool:
    """A gradient on the scan would repeat the forward pass, so it always does for that."""
    if job.is_taped or is_quantized(job) or (job.spec.is_chosen and math.prod(job.members) == 1):
        return True
    return operator.gt(*nanoseconds_of(job))


def nanoseconds_of(job: Job) -> tuple[float, float]:
    """For a step of all its members, on the scan and on the kernel."""
    members = math.prod(job.members)
    matrices = max(jax.tree.leaves(job.layer.cells[0]), key=lambda a: a.size, default=None)
    owners = 1 if matrices is None else math.prod(matrices.shape[: len(job.members)])
    if isinstance(job.spec, StepSpec):
        step = job.spec.steps[0]
        on_scan, traced_rows = costs.work_on_xla(step), math.prod(step.batch)
        on_kernel = costs.work_on_kernel(step, job.steps, job.rows)
    else:
        sizes = job.layer.x.shape[-1], job.hidden, job.spec.equations.kind.gates
        on_scan, on_kernel = costs.work_of_cell(job.steps, job.rows, *sizes)
        traced_rows = job.rows
    # XLA does all the members' work, and all that `vmap` has added, in the same operations.
    on_scan = costs.with_more_rows(on_scan, members * job.rows / max(traced_rows, 1), owners)
    on_kernel = on_kernel._replace(calls=on_kernel.calls / max(members, 1))
    return (
        costs.nanoseconds(Way.SCAN, on_scan, job.is_taped),
        members * costs.nanoseconds(Way.KERNEL, on_kernel, job.is_taped),
    )
