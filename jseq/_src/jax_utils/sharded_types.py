"""Types under sharding and export."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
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


def zeros_of(aval: Any) -> jax.Array:
    return sharded_like(lax.full(aval.shape, 0, aval.dtype), aval)


def broadcast_like(array: jax.Array, aval: Any) -> jax.Array:
    """`array`, with the leading axes that `aval` has more, and varying and sharded as that is."""
    if extra := aval.ndim - array.ndim:
        sharding = aval.sharding if any(aval.sharding.spec) else None
        array = lax.broadcast(array, aval.shape[:extra], out_sharding=sharding)
    return sharded_like(array, aval)


def with_rows_of(x: jax.Array, batch_rank: int, array: jax.Array) -> jax.Array:
    """`array [n, ...]` repeated as `[n, *batch, ...]`, sharded as the rows of `x [T, *batch]`."""
    axes, sharding = slice(1, 1 + batch_rank), jax.typeof(x).sharding
    shape = (array.shape[0], *x.shape[axes], *array.shape[1:])
    rows = sharding.update(spec=jax.P(None, *sharding.spec[axes]))
    kept = (0, *range(1 + batch_rank, len(shape)))
    return lax.broadcast_in_dim(array, shape, kept, out_sharding=rows if any(rows.spec) else None)


def sharded_alike(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Two arrays of one rank, both sharded if either is, as joining them requires."""
    a = sharded_like(a, jax.typeof(b))
    return a, sharded_like(b, jax.typeof(a))


def resharded(array: jax.Array, sharding: Any) -> jax.Array:
    """`array`, with just this sharding in its type."""
    old = jax.typeof(array).sharding.spec
    if old == sharding.spec or not (any(old) or any(sharding.spec)):
        return array
    mesh = jax.typeof(array).sharding.mesh if sharding.mesh.empty else sharding.mesh
    return jax.sharding.reshard(array, sharding.update(mesh=mesh))


def gathered_over(entries: Iterable[Any], array: jax.Array) -> jax.Array:
    """`array`, no longer split over the explicit axes in these entries of a `PartitionSpec`."""
    sharding, taken = jax.typeof(array).sharding, {name for a in entries for name in names_in(a)}
    if not (taken and any(entries_of(array))):
        return array
    spec = (tuple(name for name in names_in(a) if name not in taken) or None for a in sharding.spec)
    return resharded(array, sharding.update(spec=jax.P(*spec)))


def is_sharded(aval: Any) -> bool:
    """Whether its type says anything of a mesh."""
    return bool(varying_axes(aval) or aval.sharding.mesh.explicit_axes)


def is_array(aval: Any) -> bool:
    """Whether it is the type of one array, and not one that JAX lowers to others."""
    return isinstance(aval, jax.core.ShapedArray) and not getattr(aval, "is_high", False)


def has_pending_sums(array: jax.Array) -> bool:
    spec = jax.typeof(array).sharding.spec
    return bool(spec.reduced or spec.unreduced)


def entries_of(array: jax.Array) -> tuple[Any, ...]:
    """The entries of an array's explicit sharding. One with pending sums counts as unsharded."""
    aval = jax.typeof(array)
    return (None,) * aval.ndim if has_pending_sums(array) else tuple(aval.sharding.spec)


def names_in(entry: Any) -> tuple[Any, ...]:
    """The mesh's axes in one entry of a `PartitionSpec`."""
    return entry if isinstance(entry, tuple) else () if entry is None else (entry,)


def explicit_mesh_of(avals: Iterable[Any]) -> Any:
    """The mesh in any of these types that has explicit axes, or None."""
    return next((a.sharding.mesh for a in avals if a.sharding.mesh.explicit_axes), None)


def no_explicit_mesh() -> contextlib.AbstractContextManager[Any]:
    """Under an explicit mesh, a type without a sharding would mean a copy on every device."""
    if not jax.sharding.get_abstract_mesh().explicit_axes:
        return contextlib.nullcontext()
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))


def within_shard_map_of(avals: Sequence[Any], function: Callable[[], Any]) -> Any:
    """`function()`, which may trace with these types though their `shard_map` has been left."""
    mesh = next((a.sharding.mesh for a in avals if a.sharding.mesh.manual_axes), None)
    if mesh is None or mesh == jax.sharding.get_abstract_mesh():
        return function()
    manual, found = frozenset(mesh.manual_axes), []
    outer = mesh.update_axis_types(dict.fromkeys(manual, jax.sharding.AxisType.Explicit))
    with jax.sharding.use_abstract_mesh(outer):
        inside = jax.shard_map(
            lambda: found.append(function()),
            in_specs=(),
            out_specs=None,
            axis_names=manual,
            check_vma=any(map(varying_axes, avals)),
        )
        jax.make_jaxpr(inside)()
    return found[0]


def is_symbolic(shape: Iterable[Any]) -> bool:
    return any(map(jax.export.is_symbolic_dim, shape))
