"""Keys and complex numbers, as two real arrays each."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.random import threefry2x32_p

from jseq._src.backends.machine.rewrites import broadcast_together, cumulative
from jseq._src.rowir.obstacles import Unsupported

_WORD = np.dtype(np.uint32)
_PARTS = {
    **{
        np.dtype(a): (np.dtype(a),)
        for a in ("f4", "f8", "?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8")
    },
    np.dtype("c8"): (np.dtype("f4"),) * 2,
    np.dtype("c16"): (np.dtype("f8"),) * 2,
    jax.dtypes.float0: (),
}


def dtypes_of(aval: ShapedArray) -> Any:
    """Those of its parts, or None for a type that cannot be compiled."""
    if not isinstance(aval, ShapedArray):
        return None
    return (_WORD, _WORD) if _is_key(aval.dtype) else _PARTS.get(aval.dtype)


@functools.cache
def _is_key(dtype: Any) -> bool:
    is_any_key = jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)
    return (
        is_any_key and dtype == jax.eval_shape(lambda: jax.random.key(0, impl="threefry2x32")).dtype
    )


def parts_of(array: Any) -> list[Array]:
    """An array of `float0` has none."""
    if _is_key(array.dtype):
        return _words(jax.random.key_data(array))
    if array.dtype in (np.complex64, np.complex128):
        return [array.real, array.imag]
    return [] if array.dtype == jax.dtypes.float0 else [array]


def whole(aval: ShapedArray, parts: Sequence[Array]) -> Any:
    if _is_key(aval.dtype):
        return jax.random.wrap_key_data(_stacked(*parts), impl="threefry2x32")
    if len(parts) == 2:
        return lax.complex(*parts)
    return parts[0] if parts else np.zeros(aval.shape, aval.dtype)


def _words(data: Array, **_: Any) -> list[Array]:
    return [lax.index_in_dim(data, n, data.ndim - 1, keepdims=False) for n in range(2)]


def _stacked(*words: Array) -> Array:
    return lax.concatenate([lax.expand_dims(a, [a.ndim]) for a in words], words[0].ndim)


def _seed(seed: Array, **_: Any) -> list[Array]:
    high = lax.shift_right_logical(seed, seed.dtype.type(32))
    return [lax.convert_element_type(word, _WORD) for word in (high, seed)]


def _split(*key: Array, shape: tuple[int, ...], **_: Any) -> list[Array]:
    """The hash of each place's number."""
    if math.prod(shape) > 2**32:
        raise Unsupported("makes too many numbers")
    rank, full = key[0].ndim, (*key[0].shape, *shape)
    terms = [
        lax.mul(lax.broadcasted_iota(_WORD, full, rank + n), np.uint32(math.prod(shape[n + 1 :])))
        for n in range(len(shape))
    ]
    count = functools.reduce(lax.add, terms) if terms else np.uint32(0)
    words = (lax.broadcast_in_dim(word, full, range(rank)) for word in key)
    return threefry2x32_p.bind(*words, np.uint32(0), count)


def _bits(*key: Array, bit_width: int, num_streams: int = 1, **settings: Any) -> list[Array]:
    """A hash has two words. For more, the key is split first."""
    count, keys = num_streams * (2 if bit_width == 64 else 1), [key]
    if count > 2:
        keys = [tuple(_fold_in(key[0], key[1], np.uint32(n))) for n in range(count // 2)]
    words = [word for one in keys for word in _split(*one, **settings)]
    if count == 1:
        words = [lax.bitwise_xor(*words)]
    words = [lax.convert_element_type(word, f"uint{bit_width}") for word in words]
    if bit_width < 64:
        return words
    pairs = zip(words[::2], words[1::2], strict=True)
    return [lax.bitwise_or(lax.shift_left(high, np.uint64(32)), low) for high, low in pairs]


def _fold_in(first: Array, second: Array, data: Any) -> list[Array]:
    first, second, data = broadcast_together(first, second, lax.convert_element_type(data, _WORD))
    return threefry2x32_p.bind(first, second, np.uint32(0), data)


# These take a key as its two words.
KEYS: dict[str, Callable[..., Any]] = {
    "random_seed": _seed,
    "random_wrap": _words,
    "random_unwrap": _stacked,
    "random_split": _split,
    "random_bits": _bits,
    "random_fold_in": _fold_in,
}


def _convert(z: Array, *, new_dtype: np.dtype, **_: Any) -> Array:
    if new_dtype.kind != "c":
        return lax.convert_element_type(lax.real(z), new_dtype)
    parts = parts_of(z) if z.dtype.kind == "c" else [z, jnp.zeros_like(z)]
    return lax.complex(*(lax.convert_element_type(a, _PARTS[new_dtype][0]) for a in parts))


def _are_equal(z: Array, w: Array) -> Array:
    (a, b), (c, d) = parts_of(z), parts_of(w)
    return lax.eq(a, c) & lax.eq(b, d)


def _multiply(z: Array, w: Array, times: Callable[..., Array] = lax.mul, **_: Any) -> Array:
    (a, b), (c, d) = parts_of(z), parts_of(w)
    return lax.complex(times(a, c) - times(b, d), times(b, c) + times(a, d))


def _dot(z: Array, w: Array, *, dimension_numbers: Any, **_: Any) -> Array:
    return _multiply(z, w, lambda a, b: lax.dot_general(a, b, dimension_numbers))


def _divide(z: Array, w: Array) -> Array:
    """Smith's method, which squares nothing, and then C's rules for what it leaves as NaN."""
    (a, b), (c, d) = parts_of(z), parts_of(w)
    is_steep = abs(c) < abs(d)
    large, small = jnp.where(is_steep, d, c), jnp.where(is_steep, c, d)
    ratio = small / large
    x, y = jnp.where(is_steep, b, a), jnp.where(is_steep, a, b)
    scale = large + small * ratio
    real, imag = (x + y * ratio) / scale, jnp.where(is_steep, x * ratio - y, y - x * ratio) / scale

    by_zero = (c == 0) & (d == 0)
    # An infinite part counts as 1 and the other as 0, which leaves the quotient's direction.
    is_huge, is_tiny = jnp.isinf(a) | jnp.isinf(b), jnp.isinf(c) | jnp.isinf(d)
    a, b = (jnp.where(is_huge & ~by_zero, _one_if_infinite(part), part) for part in (a, b))
    c, d = (jnp.where(is_tiny & ~is_huge, _one_if_infinite(part), part) for part in (c, d))
    is_lost = jnp.isnan(real) & jnp.isnan(imag) & (by_zero | (is_huge != is_tiny))
    c = jnp.where(by_zero, jnp.copysign(1, c), c)
    size = jnp.where(is_tiny, 0, np.inf).astype(a.dtype)
    return lax.complex(
        jnp.where(is_lost, size * jnp.where(by_zero, a * c, a * c + b * d), real),
        jnp.where(is_lost, size * jnp.where(by_zero, b * c, b * c - a * d), imag),
    )


def _one_if_infinite(a: Array) -> Array:
    return jnp.copysign(jnp.isinf(a).astype(a.dtype), a)


def _exp(z: Array, **_: Any) -> Array:
    # In two factors if need be, since a product with a sine may be finite though exp(a) is not.
    a, b = parts_of(z)
    is_large = a > 80
    size = jnp.exp(jnp.where(is_large, a / 2, a))
    again = jnp.where(is_large, size, 1)
    return lax.complex(size * jnp.cos(b) * again, jnp.where(b == 0, 0, size * jnp.sin(b) * again))


def _log(z: Array, **_: Any) -> Array:
    a, b = parts_of(z)
    large, small = lax.max(abs(a), abs(b)), lax.min(abs(a), abs(b))
    ratio = jnp.where(large == small, 1, small / large)
    return lax.complex(jnp.log(large) + jnp.log1p(ratio * ratio) / 2, lax.atan2(b, a))


def _sqrt(z: Array, **_: Any) -> Array:
    a, b = parts_of(z)
    # Scaled so that the sum neither overflows nor is flushed to zero.
    scale = jnp.where(lax.max(abs(a), abs(b)) > 1, 0.5, 2).astype(a.dtype)
    x, y = a * scale * scale, b * scale * scale
    large = jnp.sqrt((abs(x) + jnp.hypot(x, y)) / 2) / scale
    large = jnp.where(jnp.isnan(a) | jnp.isnan(b), np.nan, large)  # even beside an infinity
    small = jnp.where(jnp.isinf(b) | (large == 0), large, abs(b) / (2 * large))
    imag = jnp.where(a < 0, large, small)
    return lax.complex(jnp.where(a < 0, small, large), jnp.where(b < 0, -imag, imag))


def _power(z: Array, *, y: int) -> Array:
    if y <= 0:
        return jnp.ones_like(z) / _power(z, y=-y) if y else jnp.ones_like(z)
    if y == 1:
        return z
    rest = _power(z * z, y=y // 2)
    return z * rest if y % 2 else rest


def _product(z: Array, *, axes: tuple[int, ...]) -> Array:
    for axis in sorted(axes, reverse=True):
        z = lax.index_in_dim(cumulative("prod", z, axis=axis), -1, axis, keepdims=False)
    return z


def _scatter(add: Callable[..., Array], z: Array, at: Array, w: Array, **settings: Any) -> Array:
    pairs = zip(parts_of(z), parts_of(w), strict=True)
    numbers, mode = settings["dimension_numbers"], settings["mode"]
    return lax.complex(*(add(a, at, b, numbers, mode=mode) for a, b in pairs))


# `real`, `imag` and `complex` cost nothing.
COMPLEX: dict[str, Callable[..., Any]] = {
    "abs": lambda z: jnp.hypot(z.real, z.imag),
    "conj": lambda z, **_: lax.complex(z.real, -z.imag if z.dtype.kind == "c" else z.imag),
    "convert_element_type": _convert,
    "div": _divide,
    "dot_general": _dot,
    "eq": _are_equal,
    "exp": _exp,
    "integer_pow": _power,
    "log": _log,
    "mul": _multiply,
    "ne": lambda z, w: ~_are_equal(z, w),
    "reduce_prod": _product,
    "scatter-add": functools.partial(_scatter, lax.scatter_add),
    "scatter-sub": functools.partial(_scatter, lax.scatter_sub),
    "sqrt": _sqrt,
    "square": lambda z: lax.complex((z.real - z.imag) * (z.real + z.imag), 2 * z.real * z.imag),
}
