"""Runs a layer of `unroll`: straight on the kernel, or as a scan that is fused.

The kernel skips masked steps and runs both directions at once. In a fused scan masks are selects
in the body, but the back end is decided late, and the step may be split into stages.
"""

import contextlib
import functools
import math

import jax

from jseq._src.backends import costs
from jseq._src.backends.interface import are_named
from jseq._src.backends.machine import linker
from jseq._src.backends.specs import StepSpec
from jseq._src.core import requests
from jseq._src.core.operands import StepLayer
from jseq._src.core.requests import Ask, Request, Way
from jseq._src.dispatch.choose import Refusal
from jseq._src.dispatch.notes import AS_ASKED, Note
from jseq._src.dispatch.user_step import ReadLayer, Run, Step, on_cpu_only, read_layer
from jseq._src.jax_utils import jaxprs, sharded_types, trace_cache
from jseq._src.loops import hooks, memory
from jseq._src.reference.directed import Tree
from jseq._src.rowir.obstacles import MIXES_ROWS, Unsupported
from jseq._src.rowir.values import Refused


def run_steps(spec: StepSpec, step: Step, layer: StepLayer, scan: Run) -> tuple[Tree, Tree]:
    """`spec` is as for `read_layer`, and `scan()` is the definition."""
    steps, rows = jax.tree.leaves(layer.x)[0].shape[:2]
    is_named = are_named(spec.backends)
    if not spec.backends:
        with Note(AS_ASKED).scope():
            return scan()
    if 0 in (steps, rows) or (trace_cache.jit_is_disabled() and not is_named):
        return scan()
    try:
        on_kernel = read_layer(spec._replace(is_chosen=True), step, layer, rank=1)
    except Unsupported as reason:
        if not is_named:
            return _fused(scan, Ask.FASTEST)
        # A step that mixes rows could run only as one wide row, which is no use of the kernel.
        if all(one.problem != MIXES_ROWS for one in reason.obstacles):
            with contextlib.suppress(Refusal):
                return _fused(scan, Way.KERNEL)
        raise Refusal(str(reason)) from None
    has_choice = not is_named and any(backend.platform for backend in spec.backends)
    if has_choice and not _always_wins(on_kernel, steps) and _can_scan(layer, scan):
        return _fused(scan, Ask.FASTEST)
    return on_cpu_only(spec, layer, functools.partial(on_kernel, layer), scan)


def _fused(scan: Run, request: Request) -> tuple[Tree, Tree]:
    hooks.install()
    with requests.asking(request):
        return scan()


def _can_scan(layer: StepLayer, scan: Run) -> bool:
    """JAX refuses some explicit shardings in a product or a carry. The kernel gathers them."""
    if sharded_types.explicit_mesh_of(map(jax.typeof, jax.tree.leaves(layer))):
        try:
            jaxprs.traced(scan)
        except Exception:
            return False
    return True


def _always_wins(layer: ReadLayer, steps: int) -> bool:
    """Whether the kernel, with its tape of every step, is the best for values and for gradients."""
    step = layer.spec.steps[0]
    rows = math.prod(step.batch)
    on_xla, on_kernel = costs.work_on_xla(step), costs.work_on_kernel(step, steps, rows)
    for training in (False, True):
        # Machine code reaches about half of its best.
        rival = 1 if linker.missing() else costs.best_gain_on_machine(on_xla, steps, training) / 2
        if not costs.pays(Way.KERNEL, costs.gain(Way.KERNEL, on_kernel, on_xla, training), rival):
            return False
    state, x = ([shape for shape, _ in layer.forms[n].leaves] for n in (2, 1))
    if memory.has_matrix_state(state, x, steps * rows):
        return False
    # Without a rule of the user's, a derivative is all but sure to be read.
    if step.pull_back is None:
        return True
    reading = step.training
    return not (
        reading.obstacles or any(isinstance(a, Refused) for part in reading.gradients for a in part)
    )
