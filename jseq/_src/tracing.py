"""Types under sharding and export."""

from collections.abc import Iterable
from typing import Any

import jax
from jax import lax


def varying_axes(aval: Any) -> frozenset[Any]:
    """The axes of an enclosing `shard_map` along which a value differs."""
    return aval.manual_axis_type.varying


def vary(array: jax.Array, axes: frozenset[Any]) -> jax.Array:
    missing = axes - varying_axes(jax.typeof(array))
    return lax.pcast(array, tuple(sorted(missing)), to="varying") if missing else array


def vary_together(tree: Any) -> Any:
    """Under `shard_map`, marks every leaf as varying along all axes that any leaf varies along.

    The transpose of this cast is what sums a replicated parameter's gradient over the shards.
    """
    axes = frozenset().union(*(varying_axes(jax.typeof(leaf)) for leaf in jax.tree.leaves(tree)))
    return jax.tree.map(lambda leaf: vary(leaf, axes), tree)


def sharded_like(array: jax.Array, aval: Any) -> jax.Array:
    """`array`, varying and explicitly sharded as `aval` is. Itself if it already is."""
    if any(aval.sharding.spec) and jax.typeof(array).sharding.spec != aval.sharding.spec:
        array = jax.sharding.reshard(array, aval.sharding)
    return vary(array, varying_axes(aval))


def sharded_alike(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Two arrays of one rank, both sharded if either is, as joining them requires."""
    a = sharded_like(a, jax.typeof(b))
    return a, sharded_like(b, jax.typeof(a))


def is_symbolic(shape: Iterable[Any]) -> bool:
    return any(map(jax.export.is_symbolic_dim, shape))
