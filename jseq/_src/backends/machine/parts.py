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

from jseq._src.rowir.obstacles import Unsupported

_WORD = np.dtype(np.uint32)
_PARTS = {
    **{np.dtype(a): (np.dtype(a),) for a in "? i1 i2 i4 i8 u1 u2 u4 u8 f4 f8".split()},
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
        keys = [_fold_in(*key, np.uint32(n)) for n in range(count // 2)]
    words = [word for one in keys for word in _split(*one, **settings)]
    if count == 1:
        words = [lax.bitwise_xor(*words)]
    words = [lax.convert_element_type(word, f"uint{bit_width}") for word in words]
    if bit_width < 64:
        return words
    pairs = zip(words[::2], words[1::2], strict=True)
    return [lax.bitwise_or(lax.shift_left(high, np.uint64(32)), low) for high, low in pairs]


def _fold_in(first: Array, second: Array, data: Any) -> list[Array]:
    return threefry2x32_p.bind(first, second, np.uint32(0), lax.convert_element_type(data, _WORD))


# These take a key as its two words.
KEYS: dict[str, Callable[..., Any]] = {
    "random_seed": _seed,
    "random_wrap": _words,
    "random_unwrap": _stacked,
    "random_split": _split,
    "random_bits": _bits,
    "random_fold_in": _fold_in,
}

COMPLEX: dict[str, Callable[..., Any]] = {}
