"""Products of many factors, with the exponent apart so that they neither overflow nor vanish."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

# Far beyond the range of any float, and the sum of two still fits.
_LARGEST_EXPONENT = 2**29


class Wide(NamedTuple):
    """`fraction * 2**exponent`, real or complex."""

    fraction: Array
    exponent: Array


def widened(value: Array) -> Wide:
    """Exactly `value`, with a fraction of about 1 unless it is zero or not finite."""
    size = jnp.maximum(abs(value.real), abs(value.imag)) if jnp.iscomplexobj(value) else abs(value)
    info = jnp.finfo(size.dtype)
    bits = lax.bitcast_convert_type(size, f"int{info.bits}")
    exponent = (bits >> info.nmant).astype(np.int32) - (info.maxexp - 1)
    exponent = _within_range(exponent, size.dtype)
    return Wide(_scaled(value, -exponent), exponent)


def product(first: Wide, second: Wide) -> Wide:
    fraction, exponent = widened(first.fraction * second.fraction)
    exponent += first.exponent + second.exponent
    return Wide(fraction, jnp.clip(exponent, -_LARGEST_EXPONENT, _LARGEST_EXPONENT))


def times(factor: Wide, value: Array) -> Array:
    """Their product as a plain array, which is out of range only if the true product is."""
    part = _within_range(factor.exponent, value.dtype)
    value = _scaled(factor.fraction, part).astype(value.dtype) * value
    rest = factor.exponent - part
    for _ in range(2):  # Three parts reach from the smallest float to beyond the largest.
        part = _within_range(rest, value.dtype)
        value, rest = _scaled(value, part), rest - part
    return value


def _within_range(exponent: Array, dtype: Any) -> Array:
    limit = jnp.finfo(dtype).maxexp - 32  # Scaled by this, a fraction keeps all its bits.
    return jnp.clip(exponent, -limit, limit)


def _scaled(value: Array, exponent: Array) -> Array:
    """`value * 2**exponent`. The power is built from its bits, since `jnp.ldexp` may round it."""
    info = jnp.finfo(value.dtype)
    bits = (exponent + (info.maxexp - 1)).astype(f"int{info.bits}") << info.nmant
    power = lax.bitcast_convert_type(bits, info.dtype)
    if jnp.iscomplexobj(value):
        return lax.complex(value.real * power, value.imag * power)
    return value * power
