"""The linear recurrence as a JAX primitive, whose derivatives of every order are itself."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jseq._src.core import requests
from jseq._src.dispatch import notes
from jseq._src.dispatch.sharding import partition
from jseq._src.jax_utils import onnx_tracing, sharded_types
from jseq._src.linear import machine, parallel, sequential
from jseq._src.linear.chain import Chain, Decay, Order, at, decayed, delayed, zeroed

_primitive = Primitive("jseq_linear_recurrence")


def solve(chain: Chain, order: Order) -> Array:
    """`h` at every step, of which there must be at least one."""
    if onnx_tracing.is_active():
        return sequential.solve_by_scan(chain, order)
    # XLA's CPU code for the sum over time, in a constant `a`'s gradient, is slower across these.
    if single := [axis for axis, size in enumerate(chain.b.shape) if axis and size == 1]:
        return lax.expand_dims(
            solve(jax.tree.map(lambda a: a.squeeze(single), chain), order), single
        )
    leaves, structure = jax.tree.flatten(_sharded_together(chain))
    return _primitive.bind(*leaves, structure=structure, order=order)


def recomputed(function: Callable[..., Any]) -> Callable[..., Any]:
    """For cheap elementwise work, so that a gradient saves its arguments and nothing new."""
    return jax.checkpoint(function, prevent_cse=False)


def _sharded_together(chain: Chain) -> Chain:
    """`b` and `state` sharded as `h` will be: along every axis that any operand is, but time."""
    chain = sharded_types.vary_together(chain)
    shardings = [jax.typeof(leaf).sharding for leaf in jax.tree.leaves(chain)]
    if not (split := [sharding for sharding in shardings if any(sharding.spec)]):
        return chain
    axes = zip(*(sharding.spec for sharding in split), strict=True)
    _, *spec = (next(filter(None, names), None) for names in axes)

    def place(array: Array) -> Array:
        own = (
            name if size != 1 else None for name, size in zip(spec, array.shape[1:], strict=True)
        )
        return jax.sharding.reshard(array, split[0].update(spec=jax.P(None, *own)))

    return jax.tree.map(place, chain)


@functools.partial(jax.jit, static_argnames=("structure", "order"))
def _compiled(*leaves: Array, structure: Any, order: Order) -> Array:
    return _primitive.bind(*leaves, structure=structure, order=order)


def _run_eagerly(*leaves: Array, **options: Any) -> Array:
    with jax.disable_jit(False):
        return _compiled(*leaves, **options)


def _abstract_result(*avals: Any, structure: Any, order: Order) -> Any:
    return structure.unflatten(avals).b.update(weak_type=False)


def _lower(form: Any, context: Any, *leaves: Any, structure: Any, order: Order) -> Any:
    def run(form: Any, *leaves: Array) -> list[Array]:
        return [form.solve(structure.unflatten(leaves), order)]

    notes.record(_primitive, target := notes.Target.of(context))
    with jax.disable_jit(False), requests.plain():
        if machine.runs(structure.unflatten(context.avals_in), target):
            return partition.lower_whole(context, functools.partial(run, machine), *leaves)
        return mlir.lower_fun(functools.partial(run, form))(context, *leaves)


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, structure: Any, order: Order) -> Any:
    chain = structure.unflatten(primals)
    moving = structure.unflatten(None if isinstance(t, ad.Zero) else t for t in tangents)
    h, b = solve(chain, order), moving.b
    if moving.decay.a is not None:
        change = chain.decay._replace(a=moving.decay.a)
        term = recomputed(functools.partial(_effect_of, order))(change, h, chain.state)
        b = term if b is None else b + term
    return h, solve(Chain(chain.decay, jnp.zeros_like(h) if b is None else b, moving.state), order)


def _effect_of(order: Order, change: Decay, h: Array, state: Array | None) -> Array:
    """What a change in `a` adds to each step."""

    def where_carried(value: Array) -> Array:  # On both factors, as either may be NaN elsewhere.
        return zeroed(change.held, zeroed(change.cleared, value))

    factor = where_carried(change.a.astype(h.dtype))
    if order.transposed:
        return delayed(factor * where_carried(h), None, order.reverse)
    return factor * where_carried(delayed(h, state, order.reverse))


def _transpose(cotangent: Any, *leaves: Any, structure: Any, order: Order) -> list[Any]:
    if isinstance(cotangent, ad.Zero):
        return [None] * len(leaves)
    decay, _, state = structure.unflatten(leaves)
    b = solve(Chain(decay, cotangent), order.transpose())
    if state is not None:
        first, gradient = at(order.ends(b.shape[0])[0], (decay, b))
        first = first._replace(a=zeroed(first.held, first.a))  # for the derivatives of this
        state = decayed(first, gradient, order.transpose())
    grads = jax.tree.leaves(Chain(decay, b, state))
    return [
        g if ad.is_undefined_primal(leaf) else None for g, leaf in zip(grads, leaves, strict=True)
    ]


def _batch(leaves: Sequence[Array], axes: Sequence[Any], *, structure: Any, order: Order) -> Any:
    """The mapped axis becomes the first batch axis. A shared `a` is not copied."""
    moved = [
        jnp.expand_dims(leaf, 1) if axis is None else jnp.moveaxis(leaf, axis, 1)
        for leaf, axis in zip(leaves, axes, strict=True)
    ]
    size = next(a.shape[axis] for a, axis in zip(leaves, axes, strict=True) if axis is not None)
    decay, *linear = structure.unflatten(moved)
    linear = jax.tree.map(lambda a: jnp.broadcast_to(a, (a.shape[0], size, *a.shape[2:])), linear)
    return solve(Chain(decay, *linear), order), 1


_primitive.def_impl(_run_eagerly)
_primitive.def_abstract_eval(_abstract_result)
# By the platform that a program is lowered for. One for several platforms gets a branch for each.
mlir.register_lowering(_primitive, functools.partial(_lower, sequential), "cpu")
mlir.register_lowering(_primitive, functools.partial(_lower, parallel))
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batch
