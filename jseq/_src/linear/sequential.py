"""The linear recurrence one step after another, for the CPU."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jseq._src.jax_utils import onnx_tracing
from jseq._src.linear.chain import Chain, Order, at, decayed


def solve(chain: Chain, order: Order) -> Array:
    """Turns `b` into `h` in place. A carry would cost a copy of each step, and a new array."""
    decay, b, state = chain
    first, _ = order.ends(b.shape[0])

    def add(h: Array, time: Any, term: Array) -> Array:
        new = at(time, h) + term
        return lax.dynamic_update_index_in_dim(h, new, time, 0, allow_negative_indices=False)

    def step(count: Any, h: Array) -> Array:
        time = first - count if order.reverse else count
        before = time + 1 if order.reverse else time - 1
        now = at(before if order.transposed else time, decay)
        return add(h, time, decayed(now, at(before, h), order))

    if state is not None:
        b = add(b, first, decayed(at(first, decay), state, order))
    return lax.fori_loop(1, b.shape[0], step, b)


def solve_by_scan(chain: Chain, reverse: bool) -> Array:
    """For ONNX Runtime, where updating `b` in place would copy it at every step."""
    decay, b, state = chain

    def step(h: Array, now: Any) -> tuple[Array, Array]:
        h = decayed(now[0], h, Order(reverse)) + now[1]
        return h, h

    steps = jax.tree.map(lambda a: jnp.broadcast_to(a, (b.shape[0], *a.shape[1:])), decay), b
    return onnx_tracing.scan(step, state[0], steps, reverse=reverse)[1]
