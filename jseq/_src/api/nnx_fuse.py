"""`jseq.nnx.fuse`. Only `jseq.nnx` imports it, since it imports Flax."""

import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Any

import jax
from flax import errors, nnx

from jseq._src.api import explain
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
        # Flax empties a module before it finds that it may not update it. So one that an enclosing
        # transform has closed over runs as a copy.
        closed = [flag and not _may_change(a) for a, flag in zip(leaves, flags, strict=True)]
        originals = list(itertools.compress(leaves, closed))
        leaves = merged(closed, copies := nnx.clone(originals), leaves)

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
        if not (_are_unchanged(originals, copies) or explain.IS_TRACING.get()):
            nnx.update(originals, nnx.state(copies))  # which raises Flax's own error
        original_of = dict(zip(map(id, copies), originals, strict=True))
        returned = [original_of.get(id(a), a) for a in returned]
        return found[0].unflatten(merged(found[1], returned, results))

    return fused


def _may_change(value: Any) -> bool:
    try:
        nnx.update([value], nnx.state([value]))
    except errors.TraceContextError:
        return False
    return True


def _are_unchanged(originals: list[Any], copies: list[Any]) -> bool:
    old, new = (list(map(id, jax.tree.leaves(nnx.state(one)))) for one in (originals, copies))
    return old == new


def _is_stateful(value: Any) -> bool:
    return isinstance(value, nnx.Pytree | nnx.Variable)
