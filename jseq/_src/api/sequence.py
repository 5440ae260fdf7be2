"""`reverse_sequence` and `sequence_mask`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jseq._src.core import checks
from jseq._src.jax_utils import onnx_tracing


def saturated(lengths: Any) -> Any:
    """Lengths as int32, in which neither a wide one wraps nor a narrow one overflows."""
    if lengths.dtype == np.int32:
        return lengths
    xp: Any = jnp if isinstance(lengths, jax.Array) else np
    largest = min(jnp.iinfo(lengths.dtype).max, np.iinfo(np.int32).max)
    return xp.clip(lengths, 0, largest).astype(np.int32)


def sequence_mask(lengths: Any, maxlen: int | None = None, *, dtype: DTypeLike = bool) -> Array:
    """Marks the first `length` positions of each row.

    Args:
        lengths: integers of any shape. Those above `maxlen` saturate; negative ones mark nothing.
        maxlen: the size of the new last axis. None means `max(lengths)`, which must be concrete.
        dtype: of the result.

    Returns:
        An array of shape `lengths.shape + (maxlen,)`.

    Example:
        >>> import jseq
        >>> jseq.sequence_mask([1, 3], dtype=int).tolist()
        [[1, 0, 0], [1, 1, 1]]
    """
    lengths = checks.lengths(lengths)
    if maxlen is None:
        if (known := checks.known_values(lengths)) is None:
            raise TypeError(
                "sequence_mask cannot find the longest of lengths that are traced: pass maxlen."
            )
        maxlen = int(known.max(initial=0))
    maxlen = checks.integer("maxlen", maxlen, minimum=0)
    if not jax.export.is_symbolic_dim(maxlen) and maxlen > np.iinfo(np.int32).max:
        raise ValueError(f"maxlen, which defaults to max(lengths), must fit int32, got {maxlen}.")
    return _mask(saturated(lengths), maxlen, jax.dtypes.canonicalize_dtype(dtype))


@functools.partial(onnx_tracing.jit, static_argnums=(1, 2))
def _mask(lengths: Array, maxlen: int, dtype: np.dtype) -> Array:
    positions = lax.broadcast_to_rank(lax.iota(np.int32, maxlen), lengths.ndim + 1)
    return (positions < lengths[..., None]).astype(dtype)


def reverse_sequence(x: ArrayLike, lengths: Any, *, seq_axis: int, batch_axis: int = 0) -> Array:
    """Reverses the first `length` items of each row, and leaves the padding where it is.

    Args:
        x: an array of any dtype, with at least a sequence axis and a batch axis.
        lengths: `[B]` integers. Outside 0..T they raise if concrete and are clamped if traced.
        seq_axis: the axis of size T.
        batch_axis: the axis of size B.

    Returns:
        An array like `x`.

    Example:
        >>> import jax.numpy as jnp, jseq
        >>> x = jnp.array([[1, 2, 3, 0], [4, 5, 0, 0]])
        >>> jseq.reverse_sequence(x, [3, 2], seq_axis=1).tolist()
        [[3, 2, 1, 0], [5, 4, 0, 0]]
    """
    x = checks.array("x", x)
    time, batch = _axis("seq_axis", seq_axis, x), _axis("batch_axis", batch_axis, x)
    if time == batch:
        raise ValueError(
            f"seq_axis={seq_axis} and batch_axis={batch_axis} are the same axis of x {x.shape}."
        )
    lengths = checks.lengths_within(lengths, (x.shape[batch],), x.shape[time])
    return _reverse(x, saturated(lengths), time, batch)


def _axis(name: str, axis: Any, x: Array) -> int:
    axis = checks.integer(name, axis)
    if not -x.ndim <= axis < x.ndim:
        raise ValueError(f"{name}={axis} is out of range for x of shape {x.shape}.")
    return axis % x.ndim


@functools.partial(onnx_tracing.jit, static_argnums=(2, 3))
def _reverse(x: Array, lengths: Array, seq_axis: int, batch_axis: int) -> Array:
    if 0 in x.shape:
        return x
    steps = x.shape[seq_axis]

    def along(axis: int, vector: Array) -> Array:
        return lax.expand_dims(vector, [other for other in range(x.ndim) if other != axis])

    time = along(seq_axis, lax.iota(np.int32, steps))
    ends = along(batch_axis, jnp.clip(lengths, 0, steps).astype(np.int32))
    sources = jnp.where(time < ends, ends - 1 - time, time)
    return jnp.take_along_axis(x, sources, seq_axis, mode="promise_in_bounds")
