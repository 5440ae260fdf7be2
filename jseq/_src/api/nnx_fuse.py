"""`jseq.nnx.fuse`. Only `jseq.nnx` imports it, since it imports Flax."""

import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from jseq._src.api import fuse as fuse_api
from jseq._src.dispatch.choose import Implementation
from jseq._src.jax_utils.jaxprs import merged

_TAG = "jseq.fuse"


def fuse(f: Callable[..., Any], *, implementation: Implementation = None) -> Callable[..., Any]:
    """`jseq.fuse` for a function that takes NNX modules and may change them.

    RNG streams and batch statistics advance as they do without it. `f` may be a module itself.

    >>> import jax.numpy as jnp, jseq
    >>> from flax import nnx
    >>> model = nnx.RNN(nnx.GRUCell(3, 8, rngs=nnx.Rngs(0)))
    >>> jseq.nnx.fuse(lambda model, x: model(x))(model, jnp.ones((4, 5, 3))).shape
    (4, 5, 8)
    """
    fuse_api.fuse(f, implementation=implementation)  # which checks the arguments now
    is_method = inspect.ismethod(f) and isinstance(f.__self__, nnx.Module)

    @functools.wraps(f, updated=())
    def fused(*args: Any, **kwargs: Any) -> Any:
        given = (f.__func__, f.__self__) if is_method else (f,), args, kwargs  # type: ignore[attr-defined]
        leaves, structure = jax.tree.flatten(given, is_leaf=_is_stateful)
        flags = list(map(_is_stateful, leaves))

        def call(*objects: Any) -> Any:
            (function, *owner), args, kwargs = jax.tree.unflatten(
                structure, merged(flags, objects, leaves)
            )
            return function(*owner, *args, **kwargs)

        # As Flax's own transforms do: the objects are rebuilt inside, and updated afterwards.
        with nnx.update_context(_TAG):
            with nnx.split_context(_TAG) as outer:
                parts = outer.split(list(itertools.compress(leaves, flags)))

            def pure(parts: Any) -> Any:
                with nnx.merge_context(_TAG, True) as inner:
                    objects = inner.merge(*parts)
                results, tree = jax.tree.flatten(call(*objects), is_leaf=_is_stateful)
                with nnx.split_context(_TAG) as inner:
                    changed = inner.split([objects, list(filter(_is_stateful, results))])
                found[:] = tree, list(map(_is_stateful, results))
                return changed, [0 if _is_stateful(a) else a for a in results]

            found: list[Any] = []
            changed, results = fuse_api.fuse(pure, implementation=implementation)(parts)
            with nnx.merge_context(_TAG, False) as outer:
                _, returned = outer.merge(*changed)
        return found[0].unflatten(merged(found[1], returned, results))

    return fused


def _is_stateful(value: Any) -> bool:
    return isinstance(value, nnx.Pytree | nnx.Variable)
