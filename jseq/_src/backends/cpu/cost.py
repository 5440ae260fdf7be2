"""Choices for the CPU kernel that change only its speed: the scan or it, packed weights or not."""

import math

import jax
import numpy as np

from jseq._src.backends.interface import Job
from jseq._src.core import dtypes
from jseq._src.core.packing import STRIP
from jseq._src.rowir.graph import ancestors

# Up to this many weights, one step of one row is faster as XLA's own code than as a call.
_INLINED_WEIGHTS, _INLINED_STEP_WEIGHTS = 600_000, 100_000
# The kernel runs an ensemble's members in turn. With fewer rows each, one product by the matrices
# that they share is faster.
_FEW_ROWS = 4
# Up to this many steps of single rows, unpacking would cost more than any filling does.
_SHORT_CALL = 256
# XLA compiles a loop with no products, and no more floats of state than this, as one function.
_TINY_STATE = 32
_GATHER_COST = 32  # of an element, in multiply-adds
# A state this wide is a matrix, unless the weights are far more. XLA fuses its update better.
_MATRIX_STATE = 2048


def beats_the_scan(job: Job) -> bool:
    if job.spec.steps:
        # A gradient on the scan would repeat the forward pass.
        return job.is_taped or _interpreting_pays(job)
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


def uses_packed(job: Job) -> bool:
    """The kernel also multiplies by the zeros that fill up each gate's last strip."""
    matrices = jax.tree.leaves(job.layer.packed)
    if not matrices or any(a.dtype not in (np.float32, *dtypes.HALF) for a in matrices):
        return False
    return 16 * (-job.hidden % STRIP) <= job.hidden or job.steps * job.rows <= _SHORT_CALL


def _interpreting_pays(job: Job) -> bool:
    reading, rank = job.spec.steps[0].inference, len(job.members)
    nodes = ancestors(ref for pieces in (*reading.y, *reading.state) for ref in pieces)
    weights = sum(n.width * n.operands[0].width for n in nodes if n.operation == "product")
    gathered = sum(node.width for node in nodes if node.operation == "gather")
    state = sum(ref.width for ref in reading.inputs["state"])
    if not weights:
        return job.rows * state > _TINY_STATE and not gathered
    if gathered * _GATHER_COST > weights or state >= max(_MATRIX_STATE, weights / 8):
        return False
    if math.prod(job.members) == 1:
        return job.steps * job.rows > 1 or weights > _INLINED_STEP_WEIGHTS
    largest = max(jax.tree.leaves(job.layer.cells[0]), key=lambda a: math.prod(a.shape[rank:]))
    return job.rows >= _FEW_ROWS or largest.shape[:rank] == job.members
