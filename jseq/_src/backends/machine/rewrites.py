"""Primitives that the generator does not know, as functions of those that it does."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.random import threefry2x32_p

from jseq._src.jax_utils import expansions, jaxprs, primitives
from jseq._src.jax_utils.jaxpr_types import Equation, Parameters
from jseq._src.rowir.obstacles import Unsupported

UNKNOWN = "is not among the generator's operations"
_MOST_UNROLLED = 16  # steps of a recurrence along an axis

# Equinox 0.13 and Lineax 0.1 lower each of these by tracing its `impl`.
_DEFINED_BY_IMPL = {
    *("linear_solve", "maybe_set", "select_if_vmap", "unvmap_all", "unvmap_any", "unvmap_max"),
    *("nonbatchable", "nondifferentiable_backward", "nontraceable"),
}

Rule = Callable[..., Any]


def called_by(equation: Any) -> tuple[Any, slice] | None:
    """The jaxpr that gives an equation's results, and the operands that it takes."""
    name, settings, every = jaxprs.name_of(equation), equation.params, slice(None)
    if name == jaxprs.SCAN_JVP:
        return settings["jaxpr"], every
    if _is_defined_by_impl(equation.primitive, settings):
        with equation.ctx.manager:
            trace = jax.make_jaxpr(lambda *a: equation.primitive.impl(*a, **settings))
            return trace(*(atom.aval for atom in equation.invars)), every
    if not primitives.is_listed(equation):
        return None
    if name in jaxprs.CALLS:
        return jaxprs.body_of(equation), every
    if name == "cond" and (branch := jaxprs.branch_for("cpu", equation)):
        return branch, slice(1, None)
    if name == "custom_linear_solve":
        return expansions.jaxpr_for(equation), every
    return None


def _is_defined_by_impl(primitive: Any, settings: Parameters) -> bool:
    if not getattr(primitive.impl, "__module__", "").startswith("equinox."):
        return False
    if primitive.name == "vprim":  # `vmap` of another
        return _is_defined_by_impl(settings["prim"], dict(settings["params"]))
    return primitive.name in _DEFINED_BY_IMPL


def broadcast_together(*arrays: Array) -> list[Array]:
    shape = lax.broadcast_shapes(*(a.shape for a in arrays))
    return [lax.broadcast_in_dim(a, shape, range(len(shape) - a.ndim, len(shape))) for a in arrays]


def _squeeze(a: Array, *, dimensions: tuple[int, ...]) -> Array:
    return lax.reshape(a, [size for n, size in enumerate(a.shape) if n not in dimensions])


def _split(a: Array, *, sizes: tuple[int, ...], axis: int) -> list[Array]:
    ends = zip(sizes, np.cumsum(sizes).tolist(), strict=True)
    return [lax.slice_in_dim(a, end - size, end, axis=axis) for size, end in ends]


def _stack(*arrays: Array, axis: int) -> Array:
    return lax.concatenate([lax.expand_dims(a, [axis]) for a in arrays], axis)


def _unstack(a: Array, *, axis: int) -> list[Array]:
    return [lax.index_in_dim(a, n, axis, keepdims=False) for n in range(a.shape[axis])]


def _tile(a: Array, *, reps: tuple[int, ...]) -> Array:
    for axis, count in enumerate(reps):
        a = lax.concatenate([a] * count, axis)
    return a


def _zeros(*, shape: tuple[int, ...] = (), dtype: Any, **_: Any) -> Array:
    if jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(lax.full((*shape, 2), 0, np.uint32), impl="threefry2x32")
    return lax.full(shape, 0, dtype)


def _reshape(a: Array, *, new_sizes: tuple[int, ...], dimensions: Any, **_: Any) -> Array:
    return lax.reshape(lax.transpose(a, dimensions), new_sizes)


def _pad(a: Array, value: Array, *, padding_config: Any) -> Array:
    """Negative widths are sliced off."""
    widths = [(max(low, 0), max(high, 0), inner) for low, high, inner in padding_config]
    a = lax.pad(a, value, widths)
    ends = [size + min(high, 0) for size, (_, high, _) in zip(a.shape, padding_config, strict=True)]
    starts = [max(-low, 0) for low, _, _ in padding_config]
    return lax.slice(a, starts, ends)


def _threefry(*words: Array) -> list[Array]:
    return threefry2x32_p.bind(*broadcast_together(*words))


def _product(a: Array, b: Array, *, out_dtype: Any) -> Array:
    return lax.mul(a.astype(out_dtype), b.astype(out_dtype))


def _dot(a: Array, b: Array, *, dimension_numbers: Any, **settings: Any) -> Array:
    dtype = settings["preferred_element_type"] or jnp.result_type(a, b)
    if jnp.result_type(a, b, dtype) != dtype:
        raise Unsupported("narrows its operands")
    return lax.dot_general(a.astype(dtype), b.astype(dtype), dimension_numbers)


_OPERATIONS: dict[str, Rule] = {
    **dict.fromkeys(("sum", "add"), lax.add),
    **dict.fromkeys(("prod", "mul"), lax.mul),
    **{"sub": lax.sub, "max": lax.max, "min": lax.min, "logsumexp": jnp.logaddexp},
}


def _neutral(operation: str, dtype: Any) -> np.ndarray:
    if operation not in ("min", "max", "logsumexp"):
        return np.array({"prod": 1, "and": -1}.get(operation, 0)).astype(dtype)
    if dtype.kind in "iu":
        return np.array(getattr(np.iinfo(dtype), "max" if operation == "min" else "min"), dtype)
    is_high = operation == "min"
    return np.array(is_high if dtype.kind == "b" else np.inf if is_high else -np.inf, dtype)


def _scanned(step: Rule, carry: Any, xs: Any, axis: int, reverse: bool = False) -> tuple[Any, Any]:
    """A scan along any axis, which is written out if it is short."""
    length = jax.tree.leaves(xs)[0].shape[axis]
    if length > _MOST_UNROLLED:
        xs = jax.tree.map(lambda a: jnp.moveaxis(a, axis, 0), xs)
        carry, ys = lax.scan(step, carry, xs, reverse=reverse)
        return carry, jax.tree.map(lambda a: jnp.moveaxis(a, 0, axis), ys)
    ys = [None] * length
    for n in range(length)[:: -1 if reverse else 1]:
        take = functools.partial(lax.index_in_dim, index=n, axis=axis, keepdims=False)
        carry, ys[n] = step(carry, jax.tree.map(take, xs))
    return carry, jax.tree.map(lambda *a: _stack(*a, axis=axis), *ys)


def cumulative(operation: str, a: Array, *, axis: int, reverse: bool = False) -> Array:
    first = lax.full(a.shape[:axis] + a.shape[axis + 1 :], _neutral(operation, a.dtype))
    return _scanned(lambda *b: (_OPERATIONS[operation](*b),) * 2, first, a, axis, reverse)[1]


def _tridiagonal_solve(below: Array, on: Array, above: Array, b: Array, **_: Any) -> Array:
    """As LAPACK's `gtsv`: of two neighbouring rows, the one that starts larger is the pivot."""
    axis, size = on.ndim - 1, on.shape[-1]
    above = jnp.where(lax.iota(np.int32, size) < size - 1, above, 0)
    rows = [below[..., None], on[..., None], above[..., None], b]

    def eliminate(row: list[Array], following: list[Array]) -> tuple[list[Array], list[Array]]:
        stays = abs(row[0]) >= abs(following[0])
        row = [row[0], row[1], jnp.zeros_like(row[0]), row[2]]
        pivot = [jnp.where(stays, *pair) for pair in zip(row, following, strict=True)]
        other = [jnp.where(stays, *pair) for pair in zip(following, row, strict=True)]
        factor = other[0] / pivot[0]
        return [x - factor * y for x, y in zip(other[1:], pivot[1:], strict=True)], pivot

    def substitute(known: list[Array], row: list[Array]) -> tuple[list[Array], Array]:
        x = (row[3] - row[1] * known[0] - row[2] * known[1]) / row[0]
        return [x, known[0]], x

    first = [lax.index_in_dim(a, 0, axis, keepdims=False) for a in rows[1:]]
    # A row of zeros follows the last.
    shift = [(0, 0, 0)] * axis + [(-1, 1, 0), (0, 0, 0)]
    rest = [lax.pad(a, np.zeros((), a.dtype), shift) for a in rows]
    rows = _scanned(eliminate, first, rest, axis)[1]
    x = _scanned(substitute, [jnp.zeros_like(first[2])] * 2, rows, axis, reverse=True)[1]
    return jnp.where((rows[0] == 0).any(axis, keepdims=True), np.nan, x)


def _permutation(pivots: Array, *, permutation_size: int) -> Array:
    axis = pivots.ndim - 1
    order = places = lax.broadcasted_iota(np.int32, (*pivots.shape[:-1], permutation_size), axis)
    for n in range(pivots.shape[-1]):
        other = pivots[..., n : n + 1]
        other = jnp.where(other < 0, other + permutation_size, other)
        is_read = places == other.clip(0, permutation_size - 1)
        read = jnp.where(is_read, order, 0).sum(axis, np.int32, keepdims=True)
        order = jnp.where(
            places == other, order[..., n : n + 1], jnp.where(places == n, read, order)
        )
    return order


def _sort(*arrays: Array, dimension: int, num_keys: int, **_: Any) -> list[Array]:
    """Each element goes after as many as are before it. Nothing is after a NaN but another."""
    columns = [jnp.moveaxis(a, dimension, -1)[..., None] for a in arrays]
    places = lax.iota(np.int32, arrays[0].shape[dimension])
    is_after = places[:, None] > places
    for a in reversed(columns[:num_keys]):
        is_greater = (a > a.mT) | (jnp.isnan(a) & ~jnp.isnan(a.mT))
        is_after = is_greater | (is_after & ~is_greater.mT)
    goes_to = is_after.sum(-1, np.int32, keepdims=True) == places

    def moved(a: Array) -> Array:
        if a.dtype.kind == "f":  # Arithmetic would flush a subnormal number to zero.
            bits = moved(lax.bitcast_convert_type(a, f"i{a.dtype.itemsize}"))
            return lax.bitcast_convert_type(bits, a.dtype)
        return jnp.where(goes_to, a, _neutral("max", a.dtype)).max(-2)

    return [jnp.moveaxis(moved(a), -1, dimension) for a in columns]


def _top_k(a: Array, *, k: int, axis: int, **_: Any) -> list[Array]:
    key = a
    if a.dtype.kind == "f":  # XLA orders them by their bits, so that -0 is less than 0.
        key = lax.bitcast_convert_type(a, f"i{a.dtype.itemsize}")
        key = jnp.where(key < 0, key ^ np.iinfo(key.dtype).max, key)
    places = lax.broadcasted_iota(np.int32, a.shape, axis)
    results = _sort(~key, a, places, dimension=axis, num_keys=1)[1:]
    return [lax.slice_in_dim(one, 0, k, axis=axis) for one in results]


_ALWAYS: dict[str, Rule] = {
    "squeeze": _squeeze,
    "split": _split,
    "stack": _stack,
    "unstack": _unstack,
    "tile": _tile,
    **dict.fromkeys(("empty", "empty2"), _zeros),
    **{
        name: functools.partial(cumulative, name.removeprefix("cum"))
        for name in primitives.names_of(primitives.Kind.CUMULATIVE)
    },
}


def rule_for(equation: Equation) -> Rule | None:
    """A function of its operands and parameters, unless the equation is to stay or be refused."""
    name, settings = equation.primitive.name, equation.params
    takes, gives = [atom.aval for atom in equation.invars], equation.outvars[0].aval
    if name in _ALWAYS:
        return _ALWAYS[name]
    if not all(aval.size for aval in takes):
        return lambda *operands, **settings: _with_empty(name, gives, *operands, **settings)
    match name:
        case "reshape" if settings["dimensions"] is not None:
            return _reshape
        case "pad" if min(map(min, settings["padding_config"]), default=0) < 0:
            return _pad
        case "threefry2x32" if len({aval.shape for aval in takes} - {()}) > 1:
            return _threefry
        case "bitcast_convert_type" if takes[0].shape != gives.shape:
            raise Unsupported("changes the width")
        case "mul" | "dot_general" if any(aval.dtype != gives.dtype for aval in takes):
            return _product if name == "mul" else _dot
        case "tridiagonal_solve" if gives.dtype.kind == "f":
            return _tridiagonal_solve
        case "lu_pivots_to_permutation" if gives.shape[-1] <= _MOST_UNROLLED:
            return _permutation
        case "sort" | "top_k":
            size = takes[0].shape[settings["dimension" if name == "sort" else "axis"]]
            is_real = all(getattr(aval.dtype, "kind", "c") != "c" for aval in takes)
            if size <= _MOST_UNROLLED and is_real:
                return _sort if name == "sort" else _top_k
    return expansions.EXPANSIONS[name] if expansions.can_expand(equation) else None


def _with_empty(name: str, result: ShapedArray, *operands: Array, **settings: Any) -> Array:
    """An equation that has an empty operand, though its result is not empty."""
    first, last = operands[0], operands[-1]
    if name == "concatenate":
        return lax.concatenate([a for a in operands if a.size], settings["dimension"])
    if name == "pad":
        return lax.broadcast(last, result.shape)
    if name == "dot_general" or name.startswith("reduce_"):
        return lax.full(result.shape, _neutral(name.removeprefix("reduce_"), result.dtype))
    if (
        name.startswith(("scatter", "dynamic_update"))
        and not operands[1 + ("scatter" in name)].size
    ):
        return first
    # An index with no coordinates, as in `a.at[:]`, is the array's start.
    if name == "gather" and last.shape == (0,) and first.size:
        return lax.slice(first, [0] * first.ndim, settings["slice_sizes"]).reshape(result.shape)
    if name.startswith("scatter") and operands[1].shape == (0,) and last.size == first.size:
        last = last.reshape(first.shape)
        return (
            last if name == "scatter" else _OPERATIONS[name.removeprefix("scatter-")](first, last)
        )
    raise Unsupported("reads an empty array")
