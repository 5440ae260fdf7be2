"""Checks of single arguments. Each returns the argument in the form that the rest relies on."""

import numbers
import operator
import sys
import typing
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jseq._src.jax_utils.source_lines import PASSED_OVER

Shape = tuple[int, ...]
_Precision = lax.Precision | lax.DotAlgorithm | lax.DotAlgorithmPreset


def warn(message: str) -> None:
    """Warns at the line of the user's code that called jseq, or had JAX compile a call."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(PASSED_OVER):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def describe(value: Any) -> str:
    """What came, for an error message."""
    if is_array(value):
        return f"an array of {value.dtype} with shape {value.shape}"
    if value is None or isinstance(value, str | numbers.Number):
        return repr(value)
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of {len(value)}"
    return f"a {type(value).__name__}"


def is_array(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)


def is_float(value: Any) -> bool:
    return jnp.issubdtype(value.dtype, jnp.floating)


def is_key(value: Any) -> bool:
    return jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def static(name: str, value: Any) -> Any:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{name} must be static, but it is traced. Close over it, or name it in "
            f"jax.jit(..., static_argnames={name!r})."
        )
    return value.item() if is_array(value) and value.shape == () else value


def boolean(name: str, value: Any) -> bool:
    value = static(name, value)
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {describe(value)}.")
    return value


def integer(name: str, value: Any, minimum: int | None = None) -> int:
    """An integer, or a symbolic dimension of `jax.export`."""
    value = static(name, value)
    if jax.export.is_symbolic_dim(value):
        return typing.cast(int, value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {describe(value)}.")
    if minimum is not None and value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}.")
    return operator.index(value)


def dropout_rate(name: str, value: Any) -> float | jax.Array:
    """A float, unless it is traced."""
    if isinstance(value, jax.core.Tracer):
        if value.shape or not (is_float(value) or jnp.issubdtype(value.dtype, jnp.integer)):
            raise TypeError(f"{name} must be one probability such as 0.1, got {describe(value)}.")
        return typing.cast(jax.Array, value)
    value = static(name, value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a probability such as 0.1, got {describe(value)}.")
    if not 0 <= float(value) < 1:
        raise ValueError(f"{name} must be at least 0 and below 1, got {value}.")
    return float(value)


def function(name: str, value: Any) -> Callable[..., Any]:
    if not callable(static(name, value)):
        raise TypeError(f"{name} must be a function, got {describe(value)}.")
    return value


def precision(value: Any) -> lax.PrecisionLike:
    value = static("precision", value)
    try:
        hash(value)
        if isinstance(value, str) and value not in lax.DotAlgorithmPreset.__members__:
            return lax.Precision(value)
        if isinstance(value, tuple) and len(value) == 2:
            return lax.Precision(value[0]), lax.Precision(value[1])
        if isinstance(value, str | _Precision | None):
            return value
    except (TypeError, ValueError):
        pass
    raise ValueError(
        "precision must be None, 'default', 'high', 'highest' or a jax.lax.Precision, "
        f"got {describe(value)}."
    )


def float_dtype(name: str, value: Any) -> np.dtype:
    try:
        dtype = jax.dtypes.canonicalize_dtype(static(name, value))
    except TypeError:
        raise TypeError(f"{name} must be a floating-point dtype, got {describe(value)}.") from None
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"{name} must be a floating-point dtype, got {dtype}.")
    # As in JAX, Python's `float` means the default.
    if value is not float and value is not None and np.dtype(value) != dtype:
        warn(
            f"{name}={np.dtype(value)} is taken for {dtype}, since JAX's x64 mode is off. Turn it "
            "on with jax.config.update('jax_enable_x64', True)."
        )
    return dtype


def random_key(value: Any) -> jax.Array:
    if is_array(value):
        if is_key(value):
            if value.shape == ():
                return value
        elif value.dtype == np.uint32 and value.shape in ((2,), (4,)):
            return value
    raise TypeError(f"key must be one JAX key, such as jax.random.key(0), got {describe(value)}.")


def array(name: str, value: Any) -> jax.Array:
    if not is_array(value):
        raise TypeError(f"{name} must be a JAX or NumPy array, got {describe(value)}.")
    # JAX may read such bytes without swapping them.
    if isinstance(value, np.ndarray) and not value.dtype.isnative:
        raise TypeError(
            f"{name} must be in this machine's byte order, got {describe(value)}. Convert it "
            f"with .astype({value.dtype.name!r})."
        )
    return value


def float_array(name: str, value: Any) -> jax.Array:
    if not is_float(array(name, value)):
        raise TypeError(f"{name} must be floating-point, got {describe(value)}.")
    return value


def features(x: Any, width: int, axes: str, min_rank: int) -> jax.Array:
    """The input of a built-in cell."""
    if jnp.issubdtype(array("x", x).dtype, jnp.integer):
        raise TypeError(
            f"x must hold floating-point features, got {describe(x)}. Token ids need an "
            "embedding first, and other integers a cast."
        )
    if float_array("x", x).ndim < min_rank or x.shape[-1] != width:
        raise ValueError(
            f"x must be {axes} with I = {width}, the input width of the parameters, "
            f"got shape {x.shape}."
        )
    return x


def shaped(name: str, value: jax.Array, shape: Shape, axes: str, hint: str = "") -> jax.Array:
    if value.shape != shape:
        raise ValueError(f"{name} must be {axes} = {shape}, got shape {value.shape}.{hint}")
    return value


def state_leaves(
    state: Any, names: tuple[str, ...], argument: str = "state"
) -> tuple[jax.Array, ...]:
    """A built-in cell's state as a tuple, also when it is `h` alone."""
    if len(names) == 1:
        return (float_array(f"{argument} h", state),)
    if not isinstance(state, tuple | list) or len(state) != len(names):
        raise TypeError(f"An LSTM's {argument} must be the pair (h, c), got {describe(state)}.")
    return tuple(float_array(f"{argument} {n}", leaf) for n, leaf in zip(names, state, strict=True))


def _array_or_list(name: str, value: Any, empty_dtype: type) -> Any:
    if is_array(value):
        return value
    try:
        traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))
        result = jnp.asarray(value) if traced else np.asarray(value)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be an array, got {describe(value)}.") from None
    return result if result.size else result.astype(empty_dtype)


def lengths(value: Any) -> Any:
    """Integer lengths. Concrete ones keep their dtype, so that int64 does not wrap."""
    value = _array_or_list("lengths", value, np.int32)
    if not jnp.issubdtype(value.dtype, jnp.integer):
        raise TypeError(f"lengths must be integers, got {describe(value)}.")
    return value


def known_values(value: Any) -> np.ndarray | None:
    """The values of an array, unless it is traced or partly on other processes."""
    if isinstance(value, jax.core.Tracer) or not getattr(value, "is_fully_addressable", True):
        return None
    return np.asarray(value)


def lengths_within(value: Any, batch: Shape, steps: int) -> Any:
    """One length for each row, in 0..T as far as can be known before running."""
    value = shaped("lengths", lengths(value), batch, "one for each row of x, [*batch]")
    known = known_values(value)
    if known is not None:
        too_long = False if jax.export.is_symbolic_dim(steps) else known > steps
        for row in np.argwhere((known < 0) | too_long)[:1].tolist():
            where = f"row {', '.join(map(str, row))}" if row else "the row"
            raise ValueError(
                f"lengths must be in 0..T = {steps}, but {where} has length {known[tuple(row)]}."
            )
    return value


def step_flags(name: str, value: Any, steps: int, batch: Shape, batch_first: bool) -> jax.Array:
    """`mask` or `resets`: booleans, or traced numbers, whose values cannot be checked yet."""
    value = _array_or_list(name, value, bool)
    if value.dtype != bool:
        value = _zeros_and_ones(name, value)
    time_major, batch_major = ((steps, *batch), "[T, *batch]"), ((*batch, steps), "[*batch, T]")
    expected, other = (batch_major, time_major) if batch_first else (time_major, batch_major)
    hint = (
        f" That is {other[1]}, but with batch_first={batch_first} its axes follow those of x."
        if value.shape == other[0]
        else ""
    )
    return shaped(name, value, *expected, hint)


def _zeros_and_ones(name: str, value: Any) -> Any:
    if not (jnp.issubdtype(value.dtype, jnp.integer) or is_float(value)):
        raise TypeError(f"{name} must be boolean, or 0s and 1s, got {describe(value)}.")
    known = known_values(value)
    if known is None:
        return value
    if (others := known[(known != 0) & (known != 1)]).size:
        raise ValueError(f"{name} must be boolean, or 0s and 1s, but it holds {others[0]}.")
    return value != 0
