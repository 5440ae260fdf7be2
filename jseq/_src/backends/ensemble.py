"""Arrays with leading axes for an ensemble's members, of size 1 where they share the array."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jseq._src.core.checks import Shape


def over_members(function: Callable[..., Any], members: Shape) -> Callable[..., Any]:
    """`function` of one member's arrays as one of the ensemble's. Nothing shared is copied."""
    if not members:
        return function

    def mapped(*trees: Any) -> Any:
        leaves, structure = jax.tree.flatten(trees)
        axes = [None if a.shape[0] == 1 else 0 for a in leaves]
        leaves = [a[0] if axis is None else a for a, axis in zip(leaves, axes, strict=True)]
        inner = over_members(function, members[1:])
        each = jax.vmap(
            lambda *a: inner(*jax.tree.unflatten(structure, a)), axes, axis_size=members[0]
        )
        return each(*leaves)

    return mapped


def spread(array: Array, members: Shape) -> Array:
    return jnp.broadcast_to(array, (*members, *array.shape[len(members) :]))


def summed_to(array: Array, members: Shape) -> Array:
    """The transpose of `spread`."""
    axes = [axis for axis, size in enumerate(members) if array.shape[axis] != size]
    return array.sum(axes, keepdims=True) if axes else array
