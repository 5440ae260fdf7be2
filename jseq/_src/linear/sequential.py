"""The linear recurrence one step after another, for the CPU."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jseq._src.backends.interface import overlaid
from jseq._src.jax_utils import onnx_tracing
from jseq._src.linear.chain import Chain, Order, at, decayed, zeroed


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


def solve_by_scan(chain: Chain, order: Order) -> Array:
    """For machine code, whose carry is in registers, and ONNX Runtime, which would copy `b`."""
    decay, b, state = chain
    steps = b.shape[0]
    varying = jax.tree.map(lambda a: a if a.shape[0] == steps else None, decay)
    fixed = jax.tree.map(lambda a: a[0], decay)
    is_first = None if state is not None else jnp.arange(steps) == order.ends(steps)[0]

    def step(carry: Array, now: Any) -> tuple[Array, Array]:
        varying, b, is_first = now
        decay = overlaid(fixed, varying)
        if order.transposed:  # The carry has been decayed already.
            return decayed(decay, h := carry + b, order), h
        h = zeroed(is_first, decayed(decay, carry, order)) + b
        return h, h

    first = jnp.zeros_like(b[0]) if state is None else state[0]
    return onnx_tracing.scan(step, first, (varying, b, is_first), reverse=order.reverse)[1]
