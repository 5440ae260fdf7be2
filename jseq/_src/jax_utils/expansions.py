"""Linear algebra on small matrices, written out as elementwise operations and slices.

These stand in for primitives that are already differentiated, and have no derivative of their own
to match: a Cholesky factor's, for one, reads the triangle that the factorisation ignores.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jseq._src.jax_utils import jaxprs

MOST_SIZE = 12  # of a matrix, whose every column adds operations to the program


def _cholesky(a: Array) -> list[Array]:
    columns, is_definite = [], []
    for done in range(a.shape[-1]):
        pivot = a[..., :1, 0]
        root = jnp.sqrt(pivot)
        # An infinite pivot over its root would be NaN.
        is_first = lax.iota(np.int32, a.shape[-1]) == 0
        column = jnp.where(is_first, root, a[..., 0] / root)
        a = a[..., 1:, 1:] - column[..., 1:, None] * column[..., None, 1:]
        columns.append(jnp.pad(column, [(0, 0)] * (column.ndim - 1) + [(done, 0)]))
        is_definite.append(pivot > 0)
    is_valid = functools.reduce(jnp.logical_and, is_definite)[..., None]
    return [jnp.where(is_valid, jnp.stack(columns, -1), np.nan)]


def _triangular_solve(
    a: Array,
    b: Array,
    *,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    unit_diagonal: bool,
    **_: Any,
) -> list[Array]:
    if transpose_a == left_side:  # x a = b is a' x' = b'.
        a, lower = a.mT, not lower
    rest = list(jnp.unstack(b, axis=-2 if left_side else -1))
    order = list(range(len(rest)))[:: 1 if lower else -1]
    for done, n in enumerate(order):
        if not unit_diagonal:
            rest[n] = rest[n] / a[..., n, n, None]
        for later in order[done + 1 :]:
            rest[later] = rest[later] - a[..., later, n, None] * rest[n]
    return [jnp.stack(rest, -2 if left_side else -1)]


def _lu(a: Array) -> list[Array]:
    """With partial pivoting: the factors, the swaps, and the permutation that they make."""
    rows, columns = (lax.broadcasted_iota(np.int32, a.shape, a.ndim - n) for n in (2, 1))
    order, swaps = rows[..., :1], []

    def swapped(array: Array, k: int, chosen: Array) -> Array:
        is_chosen = rows[..., :1] == chosen
        row = jnp.where(is_chosen, array, 0).sum(-2, array.dtype, keepdims=True)
        return jnp.where(
            rows[..., :1] == k, row, jnp.where(is_chosen, array[..., k : k + 1, :], array)
        )

    for k in range(min(a.shape[-2:])):
        swaps.append(k + lax.argmax(abs(a[..., k:, k]), a.ndim - 2, np.int32))
        a, order = (swapped(array, k, swaps[-1][..., None, None]) for array in (a, order))
        pivot = a[..., k : k + 1, k : k + 1]
        factors = a[..., k : k + 1] / jnp.where(pivot == 0, 1, pivot)
        factors = jnp.where(jnp.isinf(pivot), 0, factors)  # as in LAPACK, even below another inf
        below = jnp.where(columns == k, factors, a - factors * a[..., k : k + 1, :])
        a = jnp.where((rows > k) & (columns >= k), below, a)
    return [a, jnp.stack(swaps, -1), order[..., 0]]


def _sort(*operands: Array, dimension: int, **_: Any) -> list[Array]:
    """By the first operand, of integers. That is how a transposed solve inverts a permutation."""
    arrays = [jnp.moveaxis(a, dimension, -1)[..., None] for a in operands]
    keys = arrays[0]
    places = lax.iota(np.int32, keys.shape[-2])
    is_after = (keys > keys.mT) | ((keys == keys.mT) & (places[:, None] > places))
    goes_to = is_after.sum(-1, np.int32, keepdims=True) == places
    return [jnp.moveaxis(jnp.where(goes_to, a, 0).sum(-2, a.dtype), -1, dimension) for a in arrays]


def _linear_solve(*operands: Array, const_lengths: Any, jaxprs_: Any) -> list[Array]:
    *_, constants, _, b = jaxprs.cut(operands, *const_lengths)
    return jaxprs.evaluated(jaxprs_.solve, [*constants, *b])


EXPANSIONS: dict[str, Callable[..., list[Array]]] = {
    "cholesky": _cholesky,
    "triangular_solve": _triangular_solve,
    "lu": _lu,
    "sort": _sort,
    "custom_linear_solve": lambda *a, jaxprs, **more: _linear_solve(*a, jaxprs_=jaxprs, **more),
}


def can_expand(equation: Any) -> bool:
    name = equation.primitive.name
    if name == "custom_linear_solve" or name not in EXPANSIONS:
        return name in EXPANSIONS
    matrix = equation.invars[0].aval
    if name == "sort":
        is_small = 0 < matrix.shape[equation.params["dimension"]] <= MOST_SIZE
        return (
            is_small
            and equation.params["num_keys"] == 1
            and all(a.aval.dtype == np.int32 for a in equation.invars)
        )
    return (
        matrix.dtype in (np.float32, np.float64)
        and min(matrix.shape) > 0
        and max(matrix.shape[-2:]) <= MOST_SIZE
    )


def jaxpr_for(equation: Any) -> Any:
    """The jaxpr that stands in for an equation."""
    types = [jax.ShapeDtypeStruct(a.aval.shape, a.aval.dtype) for a in equation.invars]
    with jax.numpy_rank_promotion("allow"):
        return jax.make_jaxpr(
            functools.partial(EXPANSIONS[equation.primitive.name], **equation.params)
        )(*types)
