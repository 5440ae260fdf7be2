"""Help with JAX's tracing: when a compiled function may be reused, and types under sharding."""

import functools
import inspect
import types
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax import lax

_IMMUTABLE = (type(None), bool, int, float, str, type, np.dtype, np.generic, types.ModuleType)
_LIBRARIES = ("jax", "jseq", "numpy")


def captured_constants(value: Any, depth: int = 8) -> Hashable | None:
    """The values that a user's function reads from outside, or None unless all are constants.

    Arrays, tracers and mutable objects, such as a model, are not constants.
    """
    if isinstance(value, (*_IMMUTABLE, lax.Precision, jax.numpy.ufunc)):
        return type(value), value
    parts = _parts_of(value) if depth else None
    if parts is None:
        return None
    constants = tuple(captured_constants(part, depth - 1) for part in parts)
    return None if any(constant is None for constant in constants) else constants


def _parts_of(value: Any) -> Iterable[Any] | None:
    if isinstance(value, tuple):
        return value
    if isinstance(value, functools.partial):
        return value.func, *value.args, *value.keywords.values()
    if not inspect.isfunction(value):
        wrapper = callable(value) and not inspect.ismethod(value) and hasattr(value, "__wrapped__")
        return (value.__wrapped__,) if wrapper else None  # such as jax.jit's
    try:
        parts = [cell.cell_contents for cell in value.__closure__ or ()]
    except ValueError:  # a variable that is not assigned yet
        return None
    scope = value.__globals__
    if scope.get("__name__", "").partition(".")[0] not in _LIBRARIES:
        parts += [scope[name] for name in _names_in(value.__code__) if name in scope]
    return *parts, *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _names_in(inner)


def jit_on_options(function: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.jit` for `function(options, *arrays)`, where `options` may hold a user's functions.

    A program is reused only while the constants that those functions read stay the same. One that
    reads anything else is traced afresh on each call, or it would compute with stale weights.
    """

    def keyed(constants: Hashable, options: Any, *arrays: Any) -> Any:
        return function(options, *arrays)

    keyed.__name__ = function.__name__
    cached = jax.jit(keyed, static_argnums=(0, 1))

    @functools.wraps(function)
    def call(options: Any, *arrays: Any) -> Any:
        functions = tuple(filter(callable, jax.tree.leaves(options, is_leaf=callable)))
        if (constants := captured_constants(functions)) is None:
            return jax.jit(functools.partial(function, options))(*arrays)
        return cached(constants, options, *arrays)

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
