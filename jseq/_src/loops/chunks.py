"""Runs a loop some steps at a time, to bound what its stages stack and what its gradient keeps."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jseq._src.jax_utils import jaxprs, sharded_types
from jseq._src.loops.loop import Loop

# (the loop's operands, a number of steps) -> its results
Run = Callable[[Sequence[Array], int], list[Array]]
# The carry, and the ys that inference writes in place.
_State = tuple[list[Array], list[Array]]


class Chunks(NamedTuple):
    most: int  # steps in each
    replays: bool = False  # A gradient keeps only the carry between them, and runs each again.

    def size_for(self, length: int) -> int:
        """One that leaves no steps over, if there is such near the most."""
        sizes = range(min(self.most, length), min(self.most, length) // 2, -1)
        return next((n for n in sizes if length % n == 0), self.most)


def in_chunks(
    loop: Loop, run: Run, operands: Sequence[Array], chunks: Chunks, moving: Sequence[bool] | None
) -> list[Array]:
    """`moving` says of each operand whether it is differentiated. None is inference."""
    if chunks.most >= loop.length:
        return run(operands, loop.length)
    size = chunks.size_for(loop.length)
    (count, rest), (constants, carry, xs) = divmod(loop.length, size), loop.cut(operands)
    # The gradient of a slice is as large as the whole, so such xs are cut up in advance.
    is_cut = loop.cut(moving)[2] if moving else [False] * len(xs)

    def chunk(length: int, carry: list[Array], start: Array, cut: list[Array]) -> list[list[Array]]:
        parts = [
            None if flag else lax.dynamic_slice_in_dim(a, start, length)
            for a, flag in zip(xs, is_cut, strict=True)
        ]
        results = run([*constants, *carry, *jaxprs.merged(is_cut, cut, parts)], length)
        return jaxprs.cut(results, loop.carry_count)

    def some_chunks(first: int, count: int, size: int, state: _State) -> tuple[_State, list[Array]]:
        """Inference writes ys in place. A gradient would copy them whole for each chunk."""
        one: Callable[..., list[list[Array]]] = functools.partial(chunk, size)
        one = jax.checkpoint(one, prevent_cse=False) if chunks.replays else one

        def step(state: _State, given: tuple[Array, list[Array]]) -> tuple[_State, list[Array]]:
            start, cut = given
            carry, ys = one(state[0], start, cut)
            update = functools.partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
            return (carry, list(map(update, state[1], ys))), ys if moving else []

        cut = [
            a[first : first + count * size].reshape(count, size, *a.shape[1:])
            for a in itertools.compress(xs, is_cut)
        ]
        starts = first + size * lax.iota(np.int32, count)
        state, ys = lax.scan(step, state, (starts, cut), reverse=loop.reverse)
        return state, [a.reshape(count * size, *a.shape[2:]) for a in ys]

    types = [] if moving else jaxprs.stacked([a.aval for a in loop.ys], 0, loop.length)
    state, order = (carry, list(map(sharded_types.zeros_of, types))), -1 if loop.reverse else 1
    stacks = []
    for part in [(0, count, size), *[(count * size, 1, rest)] * bool(rest)][::order]:
        state, ys = some_chunks(*part, state)
        stacks.append(ys)
    joined = (jnp.concatenate(parts) for parts in zip(*stacks[::order], strict=True))
    return [*state[0], *state[1], *joined]
