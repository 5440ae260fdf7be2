"""Keeps a masked step out of every gradient, whatever the cell computes there.

Its results are thrown away, but that is not enough: a zero cotangent times NaN would still poison a
gradient, and a `custom_vjp` may make anything of a zero. Within a row that does no harm, since the
row's inputs are selected away too. So the step is traced, and wherever a row's value meets an array
that all rows share, the masked rows are selected away on both sides of the operation.

Where the rows cannot be followed that far, as through `h[arange(B), i]` or a `lax.map` over them,
each masked row becomes a copy of a real one, on which the cell is finite.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array

from jseq._src.jax_utils import jaxprs, onnx_tracing, sharded_types, trace_cache
from jseq._src.reference.copied_rows import CopiedRows
from jseq._src.reference.guard import Guard, Tree, copying_a_real_row


def in_real_rows(function: Callable[..., Tree], real: Array, *arguments: Tree) -> Tree:
    """`function(*arguments)`, of arrays `[*batch, ...]`, with no gradient from the other rows.

    What the results hold in those rows is arbitrary.
    """
    takes_no_gradient = trace_cache.jit_is_disabled() and not _is_traced(arguments)
    if takes_no_gradient or real.size == 0 or onnx_tracing.is_active():
        return function(*arguments)
    arguments, real = sharded_types.vary_together((arguments, real))
    program, captured = jaxprs.traced_flat(function, *arguments)
    jaxpr, leaves, guard = program.jaxpr, jax.tree.leaves(arguments), Guard(real)

    def run(leaves: list[Array], **options: Any) -> Tree:
        varying = [False] * len(captured) + [True] * len(leaves)
        results = guard.run(jaxpr, captured + leaves, guard.leading(jaxpr), varying, **options)
        return program.results.unflatten(results)

    if not guard.loses_rows(jaxpr, sources := jaxpr.invars[len(captured) :]):
        return run(leaves)
    # There may be no real row to copy, so the batch as a whole is guarded too, as one row.
    copied = [copying_a_real_row(real, a) if guard.can_select(jax.typeof(a)) else a for a in leaves]
    on_copies = functools.partial(run, around=CopiedRows(guard, jaxpr, sources).around)
    return in_real_rows(on_copies, real.any(), copied)


def without_unused(real: Array, program: jaxprs.Traced, arrays: Sequence[Any]) -> list[Any]:
    """A step's first operands, with ones in the rows that have no real step, if they have rows."""
    guard = Guard(real)
    rows, _ = guard.traced_back(program.jaxpr, guard.leading(program.jaxpr))
    return [
        guard.select(a, rows(var)) if guard.batch and None not in rows(var) else a
        for var, a in zip(program.jaxpr.invars, arrays, strict=False)
    ]


def _is_traced(tree: Tree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))
