"""Choices for the CPU kernel that change only its speed: the scan or it, packed weights or not."""

import math

import jax

from jseq._src.backends import costs
from jseq._src.backends.costs import Way
from jseq._src.backends.interface import Job
from jseq._src.core import packing
from jseq._src.core.quantization import Quantized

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
    if job.is_taped:  # A gradient on the scan would repeat the forward pass.
        return True
    step, members = job.spec.steps[0], math.prod(job.members)
    if job.spec.is_chosen and members == 1:
        return True
    on_scan = costs.work_on_xla(step)
    # XLA does all the members' work, and all that `vmap` has added, in the same operations.
    copies = members * job.rows / math.prod(step.batch)
    matrices = max(jax.tree.leaves(job.layer.cells[0]), key=lambda a: a.size, default=None)
    owners = 1 if matrices is None else math.prod(matrices.shape[: len(job.members)])
    on_scan = costs.with_more_rows(on_scan, copies, owners)
    on_kernel = costs.work_on_kernel(step, job.steps, job.rows)
    on_kernel = on_kernel._replace(calls=on_kernel.calls / members)
    return members * costs.nanoseconds(Way.KERNEL, on_kernel, False) < costs.nanoseconds(
        Way.SCAN, on_scan, False
    )
