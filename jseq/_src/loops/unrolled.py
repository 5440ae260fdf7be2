"""Picks how a layer of `unroll` runs: straight on the kernel, or as its definition under `fuse`.

The kernel skips masked steps and runs both directions at once. Under `fuse` masks are selects in
the body, but a step may be split into stages, or compiled as one function.
"""

import contextlib
import functools
import math

import jax

from jseq._src.backends import costs
from jseq._src.backends.costs import Way
from jseq._src.backends.interface import are_named
from jseq._src.backends.specs import StepSpec
from jseq._src.backends.xla import one_function
from jseq._src.core.operands import StepLayer
from jseq._src.dispatch.choose import Refusal
from jseq._src.dispatch.notes import AS_ASKED, Note
from jseq._src.dispatch.user_step import ReadLayer, Run, Step, on_cpu_only, read_layer
from jseq._src.jax_utils import trace_cache
from jseq._src.loops import memory, primitive
from jseq._src.reference.directed import Tree
from jseq._src.rowir.obstacles import MIXES_ROWS, Unsupported
from jseq._src.rowir.values import Refused


def run_steps(spec: StepSpec, step: Step, layer: StepLayer, scan: Run) -> tuple[Tree, Tree]:
    """`spec` is as for `read_layer`, and `scan()` is the definition."""
    steps, rows = jax.tree.leaves(layer.x)[0].shape[:2]
    is_named = are_named(spec.backends)
    if not spec.backends:
        with Note(AS_ASKED, is_settled=True).scope():
            return scan()
    if 0 in (steps, rows) or (trace_cache.jit_is_disabled() and not is_named):
        return scan()
    try:
        on_kernel = read_layer(spec._replace(is_chosen=True), step, layer, rank=1)
    except Unsupported as reason:
        if not is_named:
            return _fused(scan, primitive.FASTEST)
        # A step that mixes rows could run only as one wide row, which is no use of the kernel.
        if all(one.problem != MIXES_ROWS for one in reason.obstacles):
            with contextlib.suppress(Refusal):
                return _fused(scan, Way.KERNEL)
        raise Refusal(str(reason)) from None
    has_choice = not is_named and any(backend.platform for backend in spec.backends)
    if has_choice and not _always_wins(on_kernel, steps):
        return _fused(scan, primitive.FASTEST)
    return on_cpu_only(spec, layer, functools.partial(on_kernel, layer), scan)


def _fused(scan: Run, choice: object) -> tuple[Tree, Tree]:
    program, captured = primitive.fused(scan, choice)
    return program(captured)


def _always_wins(layer: ReadLayer, steps: int) -> bool:
    """Whether the kernel, with its tape of every step, is the best for values and for gradients."""
    step = layer.spec.steps[0]
    body, rows = step.program.jaxpr, math.prod(step.batch)
    on_kernel = costs.work_on_kernel(step, steps, rows)
    on_xla = costs.work_on_xla(step)
    can_compile = one_function.is_available() and not any(map(one_function.obstacle_in, body.eqns))
    for training in (False, True):
        times = [costs.MARGIN * costs.nanoseconds(Way.SCAN, on_xla, training)]
        times += [costs.nanoseconds(Way.ONE_FUNCTION, on_xla, training)] * can_compile
        own = costs.nanoseconds(Way.KERNEL, on_kernel, training)
        if own >= min(times) or not costs.is_worth_a_kernel(on_xla, min(times), training):
            return False
    state, x = (layer.forms[n].leaves for n in (2, 1))
    if memory.has_matrix_state(
        [shape for shape, _ in state], [shape for shape, _ in x], steps * rows
    ):
        return False
    if (
        step.pull_back is None
    ):  # Without a rule of the user's, a derivative is all but sure to be read.
        return True
    reading = step.training
    return not (
        reading.obstacles or any(isinstance(a, Refused) for part in reading.gradients for a in part)
    )
