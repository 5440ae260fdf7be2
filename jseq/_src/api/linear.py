"""`linear_recurrence`: check the arguments, then turn the laws into flags for the primitive."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jseq._src.api.stack import Timing, checked_timing
from jseq._src.core import checks
from jseq._src.core.dtypes import cast, common_dtype
from jseq._src.core.operands import Flags
from jseq._src.jax_utils import onnx_tracing, sharded_types
from jseq._src.linear.chain import Chain, Decay, Order, zeroed
from jseq._src.linear.primitive import recomputed, solve
from jseq._src.reference.directed import carried_steps


def linear_recurrence(
    a: ArrayLike,
    b: ArrayLike,
    state: ArrayLike | None = None,
    *,
    lengths: Any = None,
    mask: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    reset_state: ArrayLike | None = None,
    batch_first: bool = False,
    reverse: bool = False,
) -> tuple[Array, Array]:
    """Runs `h = a*h + b` over time, elementwise: the core of LRU, minGRU, S5 and RG-LRU.

    The arrays may be real or complex, and `a` may be zero, negative or above 1. It is a loop on
    the CPU and parallel in time on accelerators. A gradient saves only `a` and `h`.

    Args:
        a: `[H]` for every step and row, or of the rank of `b`, to which it broadcasts.
        b: `[T, *batch, H]`, or `[*batch, T, H]` with `batch_first`. `batch` is any number of axes.
        state: `[*batch, H]`, the `h` before the first step. None means `reset_state`.
        reset_state: `[H]`, the `h` that an episode starts from. None means zeros.
        lengths, mask, resets, batch_first, reverse: as in `jseq.lstm`.

    Returns:
        `(y, h)`. `y` is laid out like `b`, and holds `h` at every real step and zeros at the
        others. `h` is the state after each row's last real step.

    Example:
        >>> import jax.numpy as jnp, jseq
        >>> a, b = jnp.array([0.5]), jnp.ones((4, 1))
        >>> y, h = jseq.linear_recurrence(a, b, resets=[False, False, False, True])
        >>> y.ravel().tolist()
        [1.0, 1.5, 1.75, 1.0]
    """
    batch_first = checks.boolean("batch_first", batch_first)
    reverse = checks.boolean("reverse", reverse)
    a, b = _numbers("a", a), _numbers("b", b)
    axes = "[*batch, T, H]" if batch_first else "[T, *batch, H]"
    if b.ndim < 2:
        raise ValueError(f"b must be {axes}, got shape {b.shape}. For one unit, pass b[:, None].")
    *batch, width = b.shape
    steps = batch.pop(-1 if batch_first else 0)
    sizes = zip(a.shape[::-1], b.shape[::-1], strict=False)
    if a.ndim not in (0, 1, b.ndim) or any(size not in (1, full) for size, full in sizes):
        raise ValueError(
            f"a must be [H] = {(width,)}, or have the rank of b and broadcast to it, {axes} = "
            f"{b.shape}, got shape {a.shape}."
        )
    if state is not None:
        state = _state("state", state, (*batch, width), "[*batch, H]")
    if reset_state is not None:
        reset_state = _state("reset_state", reset_state, (width,), "[H]")
    timing = checked_timing(Timing(lengths, mask, resets), steps, tuple(batch), batch_first)
    return _run(a, b, state, reset_state, timing, b.ndim - 2 if batch_first else 0, reverse)


def _numbers(name: str, value: Any) -> Array:
    if not jnp.issubdtype(checks.array(name, value).dtype, jnp.inexact):
        raise TypeError(f"{name} must be floating-point or complex, got {checks.describe(value)}.")
    return value


def _state(name: str, value: Any, shape: checks.Shape, axes: str) -> Array:
    layered = _numbers(name, value).shape == (1, *shape)
    hint = " Unlike an LSTM's, it has no axis of layers." if layered else ""
    return checks.shaped(name, value, shape, axes, hint)


def _dtype_of(*arrays: Any, among: Any) -> np.dtype:
    """The precision that `arrays` promote to, and complex if any array of `among` is."""
    real = common_dtype([np.zeros((), jnp.finfo(a.dtype).dtype) for a in jax.tree.leaves(arrays)])
    if any(map(jnp.iscomplexobj, jax.tree.leaves(among))):
        return np.dtype(np.complex128 if real == np.float64 else np.complex64)
    return real


@functools.partial(onnx_tracing.jit, static_argnums=(5, 6))
def _run(
    a: Array,
    b: Array,
    state: Array | None,
    reset_state: Array | None,
    timing: Timing,
    time_axis: int,
    reverse: bool,
) -> tuple[Array, Array]:
    dtype_of = functools.partial(_dtype_of, among=(a, b, state, reset_state))
    y_dtype, dtype = dtype_of(a, b), dtype_of(a, b, state, reset_state, np.float32(0))
    final_dtype = dtype if state is None else dtype_of(state)

    # A parameter may be stored split over an axis that splits the rows.
    rows = sharded_types.entries_of(b)[:-1]
    if a.shape != b.shape:
        a = sharded_types.gathered_over(rows, a)
    if reset_state is not None:
        reset_state = sharded_types.gathered_over(rows, reset_state)
    a, b = (jnp.moveaxis(array, time_axis, 0) for array in (lax.broadcast_to_rank(a, b.ndim), b))
    b, state, reset_state = cast((b, state, reset_state), dtype)
    if state is None:
        state = jnp.zeros_like(b.sum(0))  # Sharded as a step is. The sum itself is never made.
        if reset_state is not None:
            state += lax.broadcast_to_rank(reset_state, state.ndim)

    if b.shape[0] == 0:
        y, final = b, state
    else:
        decay = _decay(a, timing.flags(b.shape[0], time_axis), reverse)
        h = solve(Chain(decay, _inputs(decay, b, reset_state), state[None]), Order(reverse))
        y, final = recomputed(zeroed)(decay.held, h), h[0 if reverse else -1]
    y, final = timing.spoiling_bad_rows((y, final[None]), time_axis)
    return cast(jnp.moveaxis(y, 0, time_axis), y_dtype), cast(final[0], final_dtype)


def _decay(a: Array, flags: Flags, reverse: bool) -> Decay:
    held = None if flags.mask is None else ~flags.mask[..., None]
    if flags.resets is None or (carried := carried_steps(flags, reverse)) is None:
        return Decay(a, held)
    return Decay(a, held, zeroed(held, ~carried[..., None]))


@recomputed
def _inputs(decay: Decay, b: Array, reset_state: Array | None) -> Array:
    """`b` without its padding, and with what `reset_state` gives to each cleared step."""
    if reset_state is not None and decay.cleared is not None:
        others, start = ~decay.cleared, lax.broadcast_to_rank(reset_state, b.ndim)
        b = b + zeroed(others, decay.a.astype(b.dtype)) * zeroed(others, start)
    return zeroed(decay.held, b)
