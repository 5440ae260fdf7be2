"""Primitives that the generator does not know, as functions of those that it does."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.random import threefry2x32_p

from jseq._src.jax_utils import expansions, jaxprs, primitives
from jseq._src.jax_utils.jaxpr_types import Equation
from jseq._src.rowir.obstacles import Unsupported

UNKNOWN = "is not among the generator's operations"
_MOST_UNROLLED = 16  # steps of a recurrence along an axis

Rule = Callable[..., Any]


def called_by(equation: Any) -> tuple[Any, slice] | None:
    """The jaxpr that gives an equation's results, and the operands that it takes."""
    name, settings, every = jaxprs.name_of(equation), equation.params, slice(None)
    if name == jaxprs.SCAN_JVP:
        return settings["jaxpr"], every
    if not primitives.is_listed(equation):
        return None
    if name in jaxprs.CALLS:
        return jaxprs.body_of(equation), every
    if name == "cond" and (branch := jaxprs.branch_for("cpu", equation)):
        return branch, slice(1, None)
    if name == "custom_linear_solve":
        return expansions.jaxpr_for(equation), every
    return None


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


def _expansion(*operands: Array, name: str, **settings: Any) -> list[Array]:
    return expansions._EXPANSIONS[name](*operands, **settings)


_ALWAYS: dict[str, Rule] = {
    "squeeze": _squeeze,
    "split": _split,
    "stack": _stack,
    "unstack": _unstack,
    "tile": _tile,
    "empty": _zeros,
    "empty2": _zeros,
}


def _threefry(*words: Array) -> list[Array]:
    return threefry2x32_p.bind(*broadcast_together(*words))


def rule_for(equation: Equation) -> Rule | None:
    """A function of its operands and parameters, unless the equation may stay as it is."""
    name, settings = equation.primitive.name, equation.params
    takes = [atom.aval for atom in equation.invars]
    if name in _ALWAYS:
        return _ALWAYS[name]
    if not all(aval.size for aval in takes):
        raise Unsupported("reads an empty array")
    if name == "reshape" and settings["dimensions"] is not None:
        return _reshape
    if name == "pad" and min(map(min, settings["padding_config"]), default=0) < 0:
        return _pad
    if name == "threefry2x32" and len({aval.shape for aval in takes} - {()}) > 1:
        return _threefry
    if name == "bitcast_convert_type" and takes[0].shape != equation.outvars[0].aval.shape:
        raise Unsupported("changes the width")
    if name in ("dot_general", "mul") and {a.dtype for a in takes} != {
        equation.outvars[0].aval.dtype
    }:
        raise Unsupported("mixes types")
    return expansions._EXPANSIONS[name] if expansions.can_expand(equation) else None
