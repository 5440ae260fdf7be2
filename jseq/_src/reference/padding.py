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

from jseq._src.core import checks
from jseq._src.core.operands import Flags
from jseq._src.jax_utils import sharded_types
from jseq._src.reference.directed import Tree, carried_steps, cleared, where


def with_a_real_step(
    x: Tree, state: Tree, flags: Flags, reverse: bool, reset_state: Tree = None
) -> tuple[Tree, Tree]:
    """`x` with its padding overwritten, and the state to give a masked step.

    Masked steps repeat their row's first real step, and a row with none repeats another row's. If
    there is none at all, they get ones and the state as it is. Any PRNG key will do, so those stay.
    """
    mask = flags.mask
    if mask is None or 0 in mask.shape:
        return x, None
    first, found = _first(mask, 0, reverse), mask.any(0)
    carried = (first & jnp.asarray(carried_steps(flags, reverse))).any(0) | ~found
    spare_x = _but_keys(lambda a: where(found, _picked(a, first, 0)[0], jnp.ones_like(a[0])), x)
    spare = _but_keys(lax.stop_gradient, (spare_x, cleared(state, carried, reset_state)))
    for axis in range(found.ndim):
        spare = _but_keys(functools.partial(_lent, found, axis), spare)
        found = found | found.any(axis, keepdims=True)
    spare_x, spare_state = _but_keys(functools.partial(_lent_under_vmap, mask.any()), spare)
    return _but_keys(lambda a, b: where(mask, a, b[None]), x, spare_x), spare_state


def _but_keys(function: Callable[..., Array], *trees: Tree) -> Tree:
    return jax.tree.map(lambda a, *rest: a if checks.is_key(a) else function(a, *rest), *trees)


def _lent(found: Array, axis: int, a: Array) -> Array:
    """Rows that have nothing get that of the first row along the axis that has, if one does."""
    lent = _picked(a, _first(found, axis, reverse=False), axis)
    return where(found | ~found.any(axis, keepdims=True), a, lent)


@jax.custom_batching.custom_vmap
def _lent_under_vmap(found: Array, a: Array) -> Array:
    """A mapped axis holds rows too, whose shared parameters get one gradient."""
    return a


@_lent_under_vmap.def_vmap
def _lend_to_members(size: int, mapped: list[bool], found: Array, a: Array) -> tuple[Array, bool]:
    if mapped[0] and size:
        a = _lent(found, 0, a if mapped[1] else lax.broadcast(a, (size,)))
    return _lent_under_vmap(found.any(), a), mapped[1] or bool(mapped[0] and size)


def unless_all_masked(tree: Tree, mask: Array | None) -> Tree:
    """`tree`, which gets no gradient if there is no real step to repeat.

    Under `shard_map` this holds only for the leaves that vary as the mask does.
    """
    if mask is None:
        return tree

    def gate(a: Any) -> Any:
        aval = jax.typeof(a)
        if not (isinstance(aval, jax.core.ShapedArray) and jnp.issubdtype(a.dtype, jnp.inexact)):
            return a
        if not (axes := sharded_types.varying_axes(aval)) >= sharded_types.varying_axes(
            jax.typeof(mask)
        ):
            return a
        return _gated(
            a, _for_all_who_share(lax.stop_gradient(a), sharded_types.vary(mask.any(), axes))
        )

    return jax.tree.map(gate, tree)


@jax.custom_batching.custom_vmap
def _for_all_who_share(value: Array, flag: Array) -> Array:
    """`flag`, or whether any member of a `vmap` that shares `value` has it."""
    return flag


@_for_all_who_share.def_vmap
def _any_member(size: int, mapped: list[bool], value: Array, flag: Array) -> tuple[Array, bool]:
    if mapped[1] and not mapped[0]:
        # Inner members that have values of their own come after this axis.
        return _for_all_who_share(value, flag.any(0)), False
    return _for_all_who_share(value, flag), mapped[1]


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
    wide = a.astype(np.float32) if a.dtype.itemsize == 1 else a  # The narrowest have no sum.
    return where(chosen, wide, jnp.zeros_like(wide)).sum(axis, keepdims=True).astype(a.dtype)
