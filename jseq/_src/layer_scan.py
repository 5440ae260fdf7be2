"""One layer of built-in cells on the scan: the definition that the kernel is held to."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jseq._src import scan_plan
from jseq._src.cell_scan import scan_cell
from jseq._src.cells import Equations, State
from jseq._src.params import Cell, arithmetic_dtype
from jseq._src.scan import Flags
from jseq._src.scan_plan import Plan, Sizes
from jseq._src.stack import run_directions


class Layer(NamedTuple):
    """A layer's arrays."""

    cells: tuple[Cell, ...]
    x: Array  # [T, *batch, I]
    state: State | None  # leaves [D, *batch, H]; None means zeros
    flags: Flags
    keep: Array | None = None  # [D, *batch, H], the scaled masks of recurrent dropout
    packed: tuple[Cell, ...] | None = None  # `cells` as `prepare` packed them, for the kernel


def scan_layer(
    equations: Equations, reversed: tuple[bool, ...], layer: Layer
) -> tuple[Array, State]:
    """The layer on the scan, arranged for whichever platform the program is lowered for."""
    on_cpu, elsewhere = (
        functools.partial(planned_scan, planner, equations, reversed)
        for planner in (scan_plan.cpu_plan, scan_plan.accelerator_plan)
    )
    return lax.platform_dependent(layer, cpu=on_cpu, default=elsewhere)


def planned_scan(
    planner: Callable[[Sizes], Plan], equations: Equations, reversed: tuple[bool, ...], layer: Layer
) -> tuple[Array, State]:
    cells, x, state, flags, keep, _ = layer
    (steps, *batch, inputs), (width, units) = x.shape, cells[0]["recurrent_kernel"].shape
    plan = planner(Sizes(steps, math.prod(batch), inputs, width))
    if state is None:
        widths = (width, units // 4) if equations.kind == "lstm" else (width,)
        dtype = arithmetic_dtype(cells, x)
        state = tuple(jnp.zeros((len(cells), *batch, size), dtype) for size in widths)

    def run(direction: int, state: State) -> tuple[Array, State]:
        mask = None if keep is None else keep[direction]
        return scan_cell(
            equations, plan, cells[direction], x, state, flags, mask, reversed[direction]
        )

    return run_directions(run, len(cells), state)
