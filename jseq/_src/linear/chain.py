"""The operands of a linear recurrence, and the step that they define."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax


class Decay(NamedTuple):
    """What each step does to the state before it. The flags are None if they are all False.

    Each array has the rank of `b`, and size 1 along the axes on which it does not vary.
    """

    a: Any  # in its own dtype
    held: Any = None  # the steps that leave the state as it is
    cleared: Any = None  # the steps that start from zeros; none of them is held


class Chain(NamedTuple):
    """`h = a*h + b`, which is linear in `b` and `state` together."""

    decay: Decay
    b: Any  # [T, *batch, H], in the dtype of the arithmetic
    state: Any = None  # [1, *batch, H], likewise. With None, the first h is the first b.


class Order(NamedTuple):
    reverse: bool
    # Whether each step has the decay of the one that ran before it, as the gradient's steps do.
    transposed: bool = False

    def ends(self, steps: int) -> tuple[int, int]:
        """The times that run first and last."""
        return (steps - 1, 0) if self.reverse else (0, steps - 1)

    def transpose(self) -> "Order":
        return Order(not self.reverse, not self.transposed)


def decayed(decay: Decay, h: Array, order: Order) -> Array:
    a = decay.a.astype(h.dtype)
    new = zeroed(decay.cleared, a * h) if order.transposed else a * zeroed(decay.cleared, h)
    return new if decay.held is None else jnp.where(decay.held, h, new)


def zeroed(flags: Array | None, value: Array) -> Array:
    """Selects, since multiplying by 0 would let a NaN through."""
    return value if flags is None else jnp.where(flags, jnp.zeros((), value.dtype), value)


def at(time: Any, sequences: Any) -> Any:
    """One step of each array, which keeps its axis of time."""

    def step(array: Array) -> Array:
        if array.shape[0] == 1:
            return array
        return lax.dynamic_index_in_dim(array, time, allow_negative_indices=False)

    return jax.tree.map(step, sequences)


def delayed(values: Array, first: Array | None, reverse: bool) -> Array:
    """At each step, the value of the step that ran before it. The first gets `first`, or zeros."""
    first = jnp.zeros_like(values[:1]) if first is None else first
    return jnp.concatenate([values[1:], first] if reverse else [first, values[:-1]])
