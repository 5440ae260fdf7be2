"""Help with JAX's tracing: when a compiled function may be reused, and types under sharding."""

import functools
import inspect
import types
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from jax import lax

_IMMUTABLE = (type(None), bool, int, float, str, type, np.dtype, np.generic, types.ModuleType)


def is_self_contained(value: Any, depth: int = 6) -> bool:
    """Whether a user's function holds no array, tracer or mutable object of its own."""
    if isinstance(value, _IMMUTABLE):
        return True
    parts: Iterable[Any]
    if isinstance(value, tuple):
        parts = value
    elif isinstance(value, functools.partial):
        parts = (value.func, *value.args, *value.keywords.values())
    elif inspect.ismethod(value) or not callable(value):
        return False
    elif hasattr(value, "__wrapped__") and not inspect.isfunction(value):  # such as jax.jit's
        parts = (value.__wrapped__,)
    elif inspect.isfunction(value):
        try:
            closure = [cell.cell_contents for cell in value.__closure__ or ()]
        except ValueError:  # a variable that is not assigned yet
            return False
        parts = (*closure, *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
    else:
        return isinstance(value, jax.numpy.ufunc | lax.Precision)
    return depth > 0 and all(is_self_contained(part, depth - 1) for part in parts)


def jit_on_options(function: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.jit` for `function(options, *arrays)`, where `options` may hold a user's functions.

    A function that closes over a model or a tracer is traced afresh on each call: reusing its
    program would compute with stale weights.
    """
    cached = jax.jit(function, static_argnums=0)

    @functools.wraps(function)
    def call(options: Any, *arrays: Any) -> Any:
        functions = [leaf for leaf in jax.tree.leaves(options, is_leaf=callable) if callable(leaf)]
        if all(map(is_self_contained, functions)):
            return cached(options, *arrays)
        return jax.jit(functools.partial(function, options))(*arrays)

    return call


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
