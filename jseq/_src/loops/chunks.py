"""Runs a loop some steps at a time, to bound what its stages stack and what its gradient keeps."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jseq._src.jax_utils import jaxprs
from jseq._src.loops.loop import Loop


def in_chunks(
    loop: Loop,
    run: Callable[[Sequence[Any], int], list[Any]],
    operands: Sequence[Any],
    most: int,
    replay: bool,
) -> list[Any]:
    """`run(operands, length)` is the loop over any number of steps.

    With `replay`, a gradient keeps only the carry between chunks, and runs each chunk again.
    """
    if most >= loop.length:
        return run(operands, loop.length)
    size = next((n for n in range(most, most // 2, -1) if loop.length % n == 0), most)
    (count, rest), (constants, carry, xs) = divmod(loop.length, size), loop.cut(operands)

    def chunk(length: int, carry: list[Any], xs: list[Any]) -> Any:
        new, ys = jaxprs.cut(run([*constants, *carry, *xs], length), loop.carry_count)
        return new, ys

    def whole_chunks(carry: list[Any], xs: list[Any]) -> Any:
        step: Any = functools.partial(chunk, size)
        xs = [a.reshape(count, size, *a.shape[1:]) for a in xs]
        step = jax.checkpoint(step, prevent_cse=False) if replay else step
        carry, ys = lax.scan(step, carry, xs, length=count, reverse=loop.reverse)
        return carry, [a.reshape(count * size, *a.shape[2:]) for a in ys]

    if not rest:
        carry, ys = whole_chunks(carry, xs)
        return [*carry, *ys]
    order, stacks = -1 if loop.reverse else 1, []
    parts = (whole_chunks, slice(None, -rest)), (functools.partial(chunk, rest), slice(-rest, None))
    for function, times in parts[::order]:
        carry, ys = function(carry, [a[times] for a in xs])
        stacks.append(ys)
    return [*carry, *(jnp.concatenate(pair) for pair in zip(*stacks[::order], strict=True))]
