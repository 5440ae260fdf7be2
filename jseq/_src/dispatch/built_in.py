"""A layer of a built-in cell: the kernels' tuned code if it is standard, or else a traced step."""

import functools
from typing import Any

import jax
import numpy as np
from jax import Array

from jseq._src.backends.interface import are_named
from jseq._src.backends.specs import CellSpec, StepSpec
from jseq._src.core.cells import State, Weights
from jseq._src.core.dtypes import cast
from jseq._src.core.operands import Layer, StepLayer
from jseq._src.dispatch.choose import Refusal
from jseq._src.dispatch.notes import Note
from jseq._src.dispatch.primitives import run_layer
from jseq._src.dispatch.user_step import on_cpu_only, read_layer, typed_alike
from jseq._src.jax_utils import trace_cache
from jseq._src.reference.built_in_layer import scan_layer, with_state
from jseq._src.rowir.obstacles import Unsupported


def run_built_in(spec: CellSpec, layer: Layer) -> tuple[Array, State]:
    is_variant = layer.keep is not None or spec.equations.nonstandard(layer.cells[0]._asdict())
    if spec.backends and is_variant:
        return _run_variant(spec, layer)
    run = functools.partial(run_layer, spec, layer)
    if spec.backends and _has_sharded_units(layer):
        run, _ = typed_alike(run, functools.partial(run_layer, spec._replace(backends=()), layer))
    return run()


def _has_sharded_units(layer: Layer) -> bool:
    """If so the scan's results have too, and a caller's loop may depend on those types."""
    arrays = jax.tree.leaves((layer.cells, layer.state, layer.reset_state))
    return any(jax.typeof(a).sharding.spec[-1] for a in arrays)


# Compiled apart, so that layers of one shape are traced only once.
@trace_cache.jit_on_options
def _run_variant(spec: CellSpec, layer: Layer) -> tuple[Array, State]:
    equations = spec.equations

    def step(_: int, cell: Weights, keep: Any, x: Array, state: State) -> tuple[Array, State]:
        cell, x = cast((cell, x), np.float32)
        state = equations.step(cell, x, state, keep)
        return state[0], state

    def scan() -> tuple[Array, State]:
        y, final = scan_layer(equations, spec.reversed, layer)
        return cast(y, np.float32), final

    # A user's activation may read anything, so only its trace can stand for it.
    is_known = all(map(trace_cache.is_fixed, (equations.activation, equations.gate_activation)))
    steps = StepSpec((), spec.reversed, spec.backends, equations=equations if is_known else None)
    cells, x, state, flags, keep, packed, reset_state = with_state(equations, layer)
    operands = StepLayer(cells, x, state, flags, keep, reset_state, packed)
    try:
        on_kernel = None if 0 in x.shape else read_layer(steps, step, operands, x.ndim - 2)
    except Unsupported as reason:
        if are_named(spec.backends):
            raise Refusal(str(reason)) from None
        with Note(obstacles=reason.obstacles).scope():
            y, final = scan()
    else:
        run = on_kernel and functools.partial(on_kernel, operands)
        y, final = on_cpu_only(steps, operands, run, scan) if run else scan()
    return cast(y, layer.x.dtype), final
