"""The rules of dtypes, which do not depend on JAX's promotion settings."""

import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

HALF = (np.dtype(jnp.bfloat16), np.dtype(np.float16))


def common_dtype(*trees: Any) -> np.dtype:
    """What the arrays in `trees` promote to."""
    return _promote(leaf.dtype for leaf in jax.tree.leaves(trees))


def arithmetic_dtype(*trees: Any) -> np.dtype:
    """The dtype of gates and carried state: at least float32, since a bfloat16 `c` stalls."""
    return _promote([np.dtype(np.float32), common_dtype(*trees)])


def _promote(dtypes: Iterable[np.dtype]) -> np.dtype:
    def wider(a: np.dtype, b: np.dtype) -> np.dtype:
        if a != b and a.itemsize == b.itemsize:  # bfloat16 and float16: neither holds the other
            return np.dtype(np.float32)
        return a if a.itemsize >= b.itemsize else b

    return functools.reduce(wider, map(jax.dtypes.canonicalize_dtype, set(dtypes)))


def cast(tree: Any, dtype: Any) -> Any:
    return jax.tree.map(lambda leaf: jax.lax.convert_element_type(leaf, dtype), tree)


def on_device(tree: Any) -> Any:
    """JAX arrays that share no memory with NumPy's, which their owner may yet change."""
    return jax.tree.map(lambda a: jnp.asarray(a.copy() if isinstance(a, np.ndarray) else a), tree)


def cast_like(tree: Any, model: Any) -> Any:
    return jax.tree.map(
        lambda a, like: a if a.dtype == like.dtype else cast(a, like.dtype), tree, model
    )
