"""Equations that XLA runs outside the loop: before it on parameters, or after it on totals."""

import itertools
import operator
from typing import Any

import jax.numpy as jnp
import numpy as np

from jseq._src.core import dtypes
from jseq._src.jax_utils import jaxprs, primitives
from jseq._src.rowir.obstacles import Obstacle
from jseq._src.rowir.rules import elementwise, layouts
from jseq._src.rowir.values import Outside

_SUMMABLE = np.float32, np.float64, np.complex64, np.complex128, *dtypes.HALF


def commutes_with_sums(
    equation: Any, summed: list[bool], operands: list[Any], by_jax: bool
) -> bool:
    """Whether it gives the same on sums over time as it does when it is summed over time.

    `summed` says which operands are such sums. `by_jax` means that no `custom_vjp` has touched the
    cotangents, so that JAX has used them only linearly, and rounds them only as a change of type.
    """
    name, types = equation.primitive.name, [a.aval.dtype for a in equation.outvars]
    given = [a.aval.dtype for a, flag in zip(equation.invars, summed, strict=True) if flag]
    if name == "reduce_precision" or any(t not in _SUMMABLE for t in types):
        return False
    if any(t in dtypes.HALF for t in given + types) and jaxprs.bodies_of(equation):
        return False  # Its body could not be widened.
    if by_jax:
        return True
    fixed = [value for value, flag in zip(operands, summed, strict=True) if not flag]
    if any(t in dtypes.HALF and t not in given for t in types):
        return False  # A rule may round on purpose.
    if name in ("mul", "dot_general", "div"):
        return bool(fixed) and not (name == "div" and summed[1])
    return primitives.facts_of(equation).is_linear and all(value.number == 0 for value in fixed)


def results_of(equation: Any, operands: list[Outside], mixes: Obstacle | None) -> list[Outside]:
    """With what is known of them. `mixes` is as in `Outside`."""
    name, settings, first = equation.primitive.name, equation.params, next(iter(operands), None)
    name = "" if primitives.unread_parameter(equation) else name  # Then nothing is known of them.
    if name == "transpose" and first and first.permuted:
        return [first.permuted(settings["permutation"])]
    if name == "split" and first and first.columns and settings["axis"] and all(settings["sizes"]):
        sizes = list(map(int, settings["sizes"]))
        return list(map(first.columns, itertools.accumulate(sizes, initial=0), sizes))
    types = [atom.aval.dtype for atom in equation.invars]
    if mixes:  # A sum over all steps may not fit the half precision that one step's share has.
        types = list(map(_widened, types))
        equation = equation.replace(params={key: _widened(a) for key, a in settings.items()})
    if name == "convert_element_type" and types[0] == equation.params["new_dtype"]:
        return operands

    def bind(*arrays: Any) -> Any:
        if mixes:
            arrays = tuple(
                a if a.dtype == t else a.astype(t) for a, t in zip(arrays, types, strict=True)
            )
        with equation.ctx.manager:
            return jaxprs.bind(equation, list(arrays))

    together = Outside((), bind, tuple(operands), mixes=mixes)
    results = [
        together.then(operator.itemgetter(n), getattr(var.aval, "shape", ()))
        for n, var in enumerate(equation.outvars)
    ]
    if mixes or not (first and name):
        return results
    for result, view in zip(results, layouts.views(equation, first), strict=True):
        result.view = view
    result, every = results[0], frozenset(range(len(results[0].shape)))
    if name == "convert_element_type" and types[0] in dtypes.HALF:
        # The kernel widens a matrix as it reads it.
        result.view = first.in_memory() if settings["new_dtype"] == np.float32 else None
    if name == "broadcast_in_dim":
        kept = enumerate(settings["broadcast_dimensions"])
        result.level = every - {new for old, new in kept if old not in _level(first)}
        result.number = first.number
    elif name in elementwise.NAMES:
        result.level = every.intersection(*(_level(a) for a in operands if a.shape))
        if name == "convert_element_type" and first.number is not None:
            result.number = _converted(first.number, settings["new_dtype"])
    return results


def _widened(setting: Any) -> Any:
    is_half = isinstance(setting, np.dtype) and setting in dtypes.HALF
    return np.dtype(np.float32) if is_half else setting


def _level(value: Outside) -> frozenset[int]:
    return value.level | {axis for axis, size in enumerate(value.shape) if size == 1}


def _converted(number: float, dtype: Any) -> float | None:
    """None where NumPy's conversion and XLA's might differ."""
    if jnp.issubdtype(dtype, jnp.floating) or (
        jnp.issubdtype(dtype, jnp.integer) and number in range(128)
    ):
        with np.errstate(over="ignore"):
            return float(np.asarray(number).astype(dtype))
    return None
