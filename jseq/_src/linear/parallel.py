"""The linear recurrence in a number of rounds that grows with log T, for accelerators."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jseq._src.jax_utils import sharded_types
from jseq._src.linear import wide
from jseq._src.linear.chain import Chain, Order, decayed, delayed, zeroed


class Span(NamedTuple):
    """Consecutive steps as one: `h = a*h + b`, or just `b` if one of them is cleared."""

    a: wide.Wide
    b: Array
    cleared: Any


def solve(chain: Chain, order: Order) -> Array:
    decay, b, state = chain
    steps = b.shape[0]
    if not order.transposed:
        # The steps that start from a known state take it in here: the first, and the cleared ones.
        time = lax.broadcasted_iota(np.int32, (steps, *[1] * (b.ndim - 1)), 0)
        if state is not None:
            b = jnp.where(time == order.ends(steps)[0], decayed(decay, state, order) + b, b)
        if decay.cleared is not None:
            b = jnp.where(decay.cleared, decayed(decay, jnp.zeros_like(b), order) + b, b)

    a = decay.a.astype(jnp.finfo(b.dtype).dtype if jnp.isrealobj(decay.a) else b.dtype)
    if decay.held is not None:
        a = jnp.where(decay.held, 1, a)
    a, cleared = jnp.broadcast_to(a, (steps, *a.shape[1:])), decay.cleared
    if order.transposed:
        a, cleared = jax.tree.map(lambda x: delayed(x, None, order.reverse), (a, cleared))
    # Or XLA moves a constant `a`'s broadcast through every round, and runs out of passes.
    spans = Span(lax.optimization_barrier(wide.widened(a)), b, cleared)
    if sharded_types.is_symbolic([steps]):
        return _by_doubling(spans, order.reverse).b
    return lax.associative_scan(_joined, spans, reverse=order.reverse).b


def _joined(first: Span, then: Span) -> Span:
    return Span(
        wide.product(first.a, then.a),
        zeroed(then.cleared, wide.times(then.a, first.b)) + then.b,
        None if first.cleared is None else first.cleared | then.cleared,
    )


def _by_doubling(spans: Span, reverse: bool) -> Span:
    """More work than `associative_scan`, but the shapes are the same in every round."""
    steps = spans.b.shape[0]
    time = lax.iota(np.int32, steps)

    def double(carry: tuple[Array, Span]) -> tuple[Array, Span]:
        reach, spans = carry
        source = time + reach if reverse else time - reach
        exists = lax.expand_dims((source >= 0) & (source < steps), range(1, spans.b.ndim))
        longer = _joined(jax.tree.map(lambda x: x.take(source, 0, mode="clip"), spans), spans)
        return 2 * reach, jax.tree.map(lambda new, old: jnp.where(exists, new, old), longer, spans)

    return lax.while_loop(lambda carry: carry[0] < steps, double, (jnp.int32(1), spans))[1]
