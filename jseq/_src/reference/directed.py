"""One step function run in one direction. The laws of masks and resets live here."""

import functools
import operator
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jseq._src.core import checks
from jseq._src.core.dtypes import cast_like
from jseq._src.core.operands import Flags
from jseq._src.jax_utils import onnx_tracing, sharded_types, trace_cache
from jseq._src.reference import padding
from jseq._src.reference.plan import ScanPlan

Tree = Any
Step = Callable[[Tree, Tree], tuple[Tree, Tree]]


def without_padding(x: Tree, mask: Array | None) -> Tree:
    """Zeros at the steps, or in the rows, where `mask` is False."""
    return x if mask is None else jax.tree.map(lambda a: where(mask, a, jnp.zeros_like(a)), x)


def cleared(state: Tree, carried: Array | None, reset_state: Tree = None) -> Tree:
    """What a step starts from: `reset_state` unless it is carried.

    In place of None, or of a leaf that is None, PRNG keys go on as they are and the rest is zeros.
    """

    def leaf(a: Array, reset: Array | None = None) -> Array:
        if reset is None or carried is None:
            return a if checks.is_key(a) else without_padding(a, carried)
        return where(carried, a, lax.broadcast_to_rank(reset, a.ndim))

    return jax.tree.map(leaf, state, *(() if reset_state is None else (reset_state,)))


def carried_steps(flags: Flags, reverse: bool) -> Array | None:
    """Which steps are real and take over the state from the real step before. None means all."""
    real, clear = flags
    if clear is None:
        return real
    if reverse:
        # Seen backwards, a flag marks an episode's last step: the next real step is cleared.
        if real is not None:  # A masked step hands on the flag of the nearest later real step.
            dtype = np.float32 if onnx_tracing.is_active() else np.uint32  # ONNX pools only floats.
            time = lax.broadcasted_iota(dtype, real.shape, 0)
            ranks = jnp.where(real, 2 * time + clear.astype(dtype), dtype(2**32 - 2))
            clear = lax.cummin(ranks, reverse=True) % 2 == 1
        clear = jnp.concatenate([clear[1:], jnp.zeros_like(clear[:1])])
    return ~clear if real is None else real & ~clear


def directed_scan(
    step: Step,
    x: Tree,
    state: Tree,
    flags: Flags,
    *,
    reverse: bool,
    unroll: int = 1,
    guarded: bool = False,
    reset_state: Tree = None,
) -> tuple[Tree, Tree]:
    """Runs `step(x_t, state) -> (y_t, state)` over `x`.

    Unless it is `guarded`, a masked step must be finite on what `x` holds there and a zero state.
    `reset_state` is as in `cleared`: the state's tree and dtypes, without the batch axes.
    """

    def checked(x_t: Tree, state: Tree) -> tuple[Tree, Tree]:
        return checked_result(step(x_t, state), state)

    def body(carry: Tree, x_t: Tree, real: Array | None, carried: Array | None) -> Any:
        before, fresh = carry
        if guarded and real is not None:
            seen = before if flags.resets is None else cleared(before, carried, fresh)
            y_t, after = padding.in_real_rows(checked, real, x_t, seen)
        else:
            seen = cleared(before, carried, fresh)
            y_t, after = checked(x_t, seen if fresh is None else cleared(seen, real))
        after = _held(real, after, before)
        return (after, _for_each_row(fresh, after)), without_padding(y_t, real)

    # Carried, so that it comes to be sharded as the state is. Its gradient is then summed over
    # rows and shards once, after the loop.
    carry = state, None if flags.resets is None else _for_each_row(reset_state, state)
    steps = x, flags.mask, carried_steps(flags, reverse)
    y, (final, _) = _loop(body, carry, steps, reverse, unroll)
    return y, final


def _for_each_row(reset_state: Tree, state: Tree) -> Tree:
    def leaf(a: Array, reset: Array | None) -> Array | None:
        return None if reset is None else sharded_types.broadcast_like(reset, jax.typeof(a))

    return None if reset_state is None else jax.tree.map(leaf, state, reset_state)


def transposed_scan(
    step_back: Step,
    gather: Callable[[Tree, Tree, Array | None, Tree], tuple[Tree, Tree]],
    x: Tree,
    carry: tuple[Tree, Tree],
    flags: Flags,
    *,
    reverse: bool,
    plan: ScanPlan,
) -> tuple[Tree, tuple[Tree, Tree]]:
    """Takes the final state's cotangent back through `directed_scan`, to the first state's.

    The carry is that cotangent and some totals. `step_back(x_t, cotangent)` gives a result and the
    cotangent before the step, and `gather(x_t, result, real, totals)` gives what to stack and the
    new totals. At a masked step `x_t` may hold anything, and the result is zeros.
    """

    def body(carry: Tree, x_t: Tree, real: Array | None, carried: Array | None) -> Any:
        after, totals = carry
        result, before = step_back(x_t, after)
        stacked, totals = gather(x_t, without_padding(result, real), real, totals)
        return (_held(real, without_padding(before, carried), after), totals), stacked

    steps = x, flags.mask, carried_steps(flags, reverse)
    loop = _loop_reading_ahead if plan.read_ahead else _loop
    return loop(body, carry, steps, not reverse, plan.unroll)


def run_directions(
    run: Callable[[int, Tree], tuple[Tree, Tree]], directions: int, state: Tree
) -> tuple[Tree, Tree]:
    """A layer out of `run(direction, state) -> (y, state)`."""
    ys, finals = zip(*(run(d, of_direction(state, d)) for d in range(directions)), strict=True)
    final = jax.tree.map(lambda *leaves: jnp.stack(leaves), *finals)
    y = ys[0] if directions == 1 else jax.tree.map(lambda *parts: jnp.concatenate(parts, -1), *ys)
    return y, final


def of_direction(tree: Tree, direction: int) -> Tree:
    return jax.tree.map(operator.itemgetter(direction), tree)


def _loop(body: Callable[..., Any], state: Tree, xs: Tree, reverse: bool, unroll: int) -> Any:
    step = trace_cache.inlined(lambda state, now: body(state, *now))
    state = _with_final_types(step, state, jax.tree.map(first_step, xs))
    # Without jit, `lax.scan` is a Python loop, which cannot type the results of no steps.
    with jax.disable_jit(False) if jax.tree.leaves(xs)[0].shape[0] == 0 else nullcontext():
        state, ys = onnx_tracing.scan(step, state, xs, reverse=reverse, unroll=unroll)
    return ys, state


def _loop_reading_ahead(
    body: Callable[..., Any], state: Tree, xs: Tree, reverse: bool, unroll: int
) -> Any:
    """`_loop`, with each step's inputs copied into the carry a step before they are used."""
    last = jax.tree.leaves(xs)[0].shape[0] - 1

    def at(time: Any) -> Tree:
        take = functools.partial(lax.dynamic_index_in_dim, allow_negative_indices=False)
        return jax.tree.map(lambda a: take(a, time, keepdims=False), xs)

    def step(carry: Tree, time: Array) -> Any:
        state, y = body(carry[0], *carry[1])
        return (state, at(time - 1 if reverse else time + 1)), y  # Indices are clamped.

    times = lax.iota(np.int32, last + 1)
    ys, (state, _) = _loop(step, (state, at(last if reverse else 0)), (times,), reverse, unroll)
    return ys, state


def _held(real: Array | None, new: Tree, old: Tree) -> Tree:
    return new if real is None else jax.tree.map(lambda a, b: where(real, a, b), new, old)


def where(condition: Array, a: Array, b: Array) -> Array:
    return jnp.where(lax.expand_dims(condition, range(condition.ndim, a.ndim)), a, b)


def first_step(a: Array) -> Array:
    return jnp.zeros_like(a, shape=a.shape[1:]) if a.shape[0] == 0 else a[0]


def _with_final_types(body: Step, carry: Tree, now: Tree) -> Tree:
    """A scan's carry must start out sharded, and varying, as the steps will leave it."""
    while True:
        leaves, structure = jax.tree.flatten(carry)
        results = jax.make_jaxpr(body)(carry, now).out_avals
        retyped = list(map(sharded_types.sharded_like, leaves, results))
        if all(new is old for new, old in zip(retyped, leaves, strict=True)):
            return carry
        carry = jax.tree.unflatten(structure, retyped)


def checked_result(result: Any, state: Tree) -> tuple[Tree, Tree]:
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
