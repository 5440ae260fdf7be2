"""What a masked step is given in place of its input and its state.

Its results are thrown away, but a zero cotangent times NaN would still poison a gradient. So it
must be given something at which the cell is finite, and for a cell that jseq does not know, only a
real step is sure to be that.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jseq._src import checks, tracing
from jseq._src.layer import Flags
from jseq._src.scan.directed import Tree, carried_steps, cleared, where


def with_a_real_step(x: Tree, state: Tree, flags: Flags, reverse: bool) -> tuple[Tree, Tree]:
    """`x` with its padding overwritten, and the state to give a masked step.

    Masked steps repeat their row's first real step, and a row with none repeats another row's.
    Any PRNG key will do, so those stay.
    """
    mask = flags.mask
    if mask is None or 0 in mask.shape:
        return x, None
    first = _first(mask, 0, reverse)
    carried = (first & jnp.asarray(carried_steps(flags, reverse))).any(0)
    spare = _but_keys(lambda a: _picked(a, first, 0)[0], x), cleared(state, carried)
    found = mask.any(0)
    for axis in range(found.ndim):
        spare = _but_keys(functools.partial(_lent, found, axis), spare)
        found = found | found.any(axis, keepdims=True)
    spare_x, spare_state = _but_keys(lax.stop_gradient, spare)
    return _but_keys(lambda a, b: where(mask, a, b[None]), x, spare_x), spare_state


def _but_keys(function: Callable[..., Array], *trees: Tree) -> Tree:
    return jax.tree.map(lambda a, *rest: a if checks.is_key(a) else function(a, *rest), *trees)


def _lent(found: Array, axis: int, a: Array) -> Array:
    """Rows that have nothing get that of the first row along the axis that has."""
    return where(found, a, _picked(a, _first(found, axis, reverse=False), axis))


def unless_all_masked(tree: Tree, mask: Array | None) -> Tree:
    """`tree`, which gets no gradient if there is no real step to repeat.

    Under `shard_map` this holds only for the leaves that vary as the mask does.
    """
    if mask is None:
        return tree

    def gate(a: Any) -> Any:
        axes = tracing.varying_axes(jax.typeof(a))
        if jnp.issubdtype(a.dtype, jnp.inexact) and axes >= tracing.varying_axes(jax.typeof(mask)):
            return _gated(a, tracing.vary(mask.any(), axes))
        return a

    return jax.tree.map(gate, tree)


@jax.custom_jvp
def _gated(value: Array, is_open: Array) -> Array:
    return value


@_gated.defjvp
def _gated_jvp(primals: Any, tangents: Any) -> Any:
    return primals[0], jnp.where(primals[1], tangents[0], jnp.zeros_like(tangents[0]))


def _first(flags: Array, axis: int, reverse: bool) -> Array:
    """Keeps only the first True along an axis, or with `reverse` the last."""
    places = lax.broadcasted_iota(np.int32, flags.shape, axis) * (1 if reverse else -1)
    ranks = jnp.where(flags, places, np.iinfo(np.int32).min)
    return flags & (ranks == ranks.max(axis, keepdims=True))


def _picked(a: Array, chosen: Array, axis: int) -> Array:
    """The one chosen entry along an axis. A sum needs no gathering of a sharded batch."""
    return where(chosen, a, jnp.zeros_like(a)).sum(axis, keepdims=True).astype(a.dtype)
