"""One step function run in one direction. The laws of masks and resets live here."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jseq._src import checks, tracing
from jseq._src.params import cast_like

Tree = Any
Step = Callable[[Tree, Tree], tuple[Tree, Tree]]


class Flags(NamedTuple):
    """Booleans `[T, *batch]`. None means that every step is real, or that none opens an episode."""

    mask: Array | None = None
    resets: Array | None = None


def hide_padding(x: Tree, mask: Array | None) -> Tree:
    """Overwrites masked inputs, since a zero cotangent times NaN would still poison a gradient.

    Floats become ones, at which fewer functions are singular than at zero.
    """
    return _select(mask, x, lambda a: jnp.ones_like(a) if checks.is_float(a) else jnp.zeros_like(a))


def directed_scan(
    step: Step, x: Tree, state: Tree, flags: Flags, *, reverse: bool, unroll: int = 1
) -> tuple[Tree, Tree]:
    """Runs `step(x_t, state) -> (y_t, state)` over `x`, which `hide_padding` has cleaned."""

    @jax.jit
    def body(carry: tuple[Tree, Array | None], now: tuple[Tree, Flags]) -> tuple[Tree, Tree]:
        (before, pending), (x_t, (real, opens)) = carry, now
        clear = opens
        if reverse and opens is not None:
            # Seen backwards, a flag marks an episode's last step: the next real step is cleared.
            clear, pending = pending, _select(real, opens, lambda _: pending)
        # A masked step is given a zero state, so that what is held there reaches no gradient.
        carried = real if clear is None else ~clear if real is None else real & ~clear
        y_t, after = _checked(step(x_t, _select(carried, before, jnp.zeros_like)), before)
        if real is not None:
            after = jax.tree.map(lambda a, b: _where(real, a, b), after, before)
        return (after, pending), _select(real, y_t, jnp.zeros_like)

    first = jax.tree.map(_first_step, (x, flags))
    pending = jnp.zeros_like(first[1].resets) if reverse and flags.resets is not None else None
    carry = _with_final_types(body, (state, pending), first)
    (state, _), y = lax.scan(body, carry, (x, flags), reverse=reverse, unroll=unroll)
    return y, state


def _where(condition: Array, a: Array, b: Array) -> Array:
    return jnp.where(lax.expand_dims(condition, range(condition.ndim, a.ndim)), a, b)


def _select(condition: Array | None, tree: Tree, otherwise: Callable[[Array], Any]) -> Tree:
    if condition is None:
        return tree
    return jax.tree.map(lambda a: _where(condition, a, otherwise(a)), tree)


def _first_step(a: Array) -> Array:
    return jnp.zeros_like(a, shape=a.shape[1:]) if a.shape[0] == 0 else a[0]


def _with_final_types(body: Step, carry: Tree, now: Tree) -> Tree:
    """A scan's carry must start out sharded, and varying, as the steps will leave it."""
    while True:
        leaves, structure = jax.tree.flatten(carry)
        results = jax.make_jaxpr(body)(carry, now).out_avals
        retyped = list(map(tracing.sharded_like, leaves, results))
        if all(new is old for new, old in zip(retyped, leaves, strict=True)):
            return carry
        carry = jax.tree.unflatten(structure, retyped)


def _checked(result: Any, state: Tree) -> tuple[Tree, Tree]:
    """A step's result, with the new state in the dtypes of the old."""
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(f"step must return (y, state), got {checks.describe(result)}.")
    y, new = jax.tree.map(jnp.asarray, tuple(result))

    def outline(tree: Tree) -> Tree:
        return jax.tree.map(
            lambda a: f"{'float' if checks.is_float(a) else a.dtype}{a.shape}", tree
        )

    if jax.tree.flatten(outline(new)) != jax.tree.flatten(outline(state)):
        raise TypeError(
            f"step must return a state like the one it was given, {outline(state)}, "
            f"got {outline(new)}."
        )
    return y, cast_like(new, state)
