"""One layer of built-in cells on the scan: the definition that every back end is held to."""

import functools
import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jseq._src.core.cells import Equations, State
from jseq._src.core.dtypes import arithmetic_dtype, cast
from jseq._src.core.operands import Layer
from jseq._src.jax_utils import onnx_tracing
from jseq._src.reference import plan as plans
from jseq._src.reference.built_in_cell import CellScan, scan_cell
from jseq._src.reference.directed import of_direction, run_directions, without_padding
from jseq._src.reference.plan import ScanPlan, Sizes

Planner = Callable[[Sizes], ScanPlan]


def scan_layer(
    equations: Equations, reversed: tuple[bool, ...], layer: Layer
) -> tuple[Array, State]:
    """The layer on the scan, arranged for whichever platform the program is lowered for."""
    on_cpu, elsewhere = (
        functools.partial(_planned_scan, planner, equations, reversed)
        for planner in (plans.cpu_plan, plans.accelerator_plan)
    )
    return onnx_tracing.platform_dependent(layer, cpu=on_cpu, default=elsewhere)


def plan_loops(
    plan: ScanPlan, equations: Equations, reversed: tuple[bool, ...], layer: Layer
) -> list[CellScan]:
    """The loop of each direction."""
    if plan.half_operands and arithmetic_dtype(layer.x, layer.state) == jnp.float32:
        equations = equations.in_half(layer.x.dtype)
    return [CellScan(equations, plan, reverse) for reverse in reversed]


def with_state(equations: Equations, layer: Layer) -> Layer:
    """Zeros in place of a state that was left out."""
    dtype, rows = arithmetic_dtype(layer.x, layer.state), (len(layer.cells), *layer.x.shape[1:-1])
    width, units = layer.cells[0].recurrent_kernel.shape
    state = tuple(
        jnp.zeros((*rows, size), dtype) if leaf is None else leaf
        for leaf, size in zip(layer.state, (width, units // equations.kind.gates), strict=False)
    )
    return layer._replace(state=state)


def widened(equations: Equations, layer: Layer) -> Layer:
    """The layer as its loops take it: in the dtype of the arithmetic, with a state, and clean."""
    # Cast before the loop, so that gradients too are summed over time in full precision.
    cells, x = cast((layer.cells, layer.x), arithmetic_dtype(layer.x, layer.state))
    return with_state(
        equations, layer._replace(cells=cells, x=without_padding(x, layer.flags.mask))
    )


def _planned_scan(
    planner: Planner, equations: Equations, reversed: tuple[bool, ...], layer: Layer
) -> tuple[Array, State]:
    steps, *batch, inputs = layer.x.shape
    plan = planner(Sizes(steps, math.prod(batch), inputs, len(layer.cells[0].recurrent_kernel)))
    loops = plan_loops(plan, equations, reversed, layer)
    cells, x, state, flags, *_ = widened(equations, layer)

    def run(direction: int, state: State) -> tuple[Array, State]:
        keep, reset_state = of_direction((layer.keep, layer.reset_state), direction)
        return scan_cell(loops[direction], cells[direction], x, state, flags, keep, reset_state)

    y, final = run_directions(run, len(cells), state)
    return cast(y, layer.x.dtype), final
