"""What a step needs beyond the guard, where its masked rows run as copies of a real one.

A copy gets a zero cotangent. That keeps it out of the gradients only if its own constants are
copied too, and if no `custom_vjp` makes something of the zero.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jseq._src.jax_utils import jaxprs, primitives
from jseq._src.jax_utils.primitives import Kind
from jseq._src.jax_utils.source_lines import place_of
from jseq._src.reference.guard import Guard, Rows, with_masked_sums

# What a rule needs to clip a cotangent, by value or by norm.
_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(
        ("broadcast_in_dim", "convert_element_type", "pvary", "reduce_max"), np.asarray
    ),
    **{name: getattr(np, name) for name in ("abs", "add", "sqrt", "square")},
    **{"div": np.divide, "max": np.maximum, "min": np.minimum, "mul": np.multiply},
    "clamp": lambda low, a, high: np.clip(a, low, high),
    "neg": np.negative,
}


class CopiedRows:
    """`sources` are the variables of the step's input and state."""

    def __init__(self, guard: Guard, jaxpr: Any, sources: Sequence[Any]) -> None:
        self._guard, self._data = guard, jaxprs.computed_from(jaxpr, sources)
        self._guarded = guard.traced_back(jaxpr, guard.leading(jaxpr))[1]
        self._rows, self._links = guard.traced_back(jaxpr, guard.leading(jaxpr), sources)

    def around(self, guarded: jaxprs.Apply) -> jaxprs.Apply:
        return functools.partial(self._apply, guarded)

    def _apply(self, guarded: jaxprs.Apply, equation: Any, operands: list[Any]) -> Sequence[Any]:
        is_linked = None not in self._links[id(equation)]
        if None not in self._guarded[id(equation)] and is_linked:
            return guarded(equation, operands)
        given = list(map(self._rows, equation.invars))
        is_constant = [not (jaxprs.is_literal(a) or a in self._data) for a in equation.invars]
        operands = [
            self._copied(a, rows) if flag else a
            for a, rows, flag in zip(operands, given, is_constant, strict=True)
        ]
        has_rows = is_linked or not self._data.isdisjoint(equation.outvars)
        rules = _nonlinear_rules(equation) if has_rows else []
        if rules == [equation] and is_linked and all(map(self._has_whole_rows, equation.outvars)):
            counted = functools.partial(_counted, list(map(self._rows, equation.outvars)))
            return with_masked_sums(equation, given, counted, self._guard.real, operands)
        results = guarded(
            equation, _refusing_a_derivative(rules[0], operands) if rules else operands
        )
        looks_up = primitives.facts_of(equation).kind is Kind.READ
        if (is_linked and not looks_up) or not any(is_constant):
            return results
        # It may have looked up the masked rows' constants.
        return list(map(self._copied, results, map(self._rows, equation.outvars)))

    def _copied(self, a: Any, rows: Rows) -> Any:
        return self._guard.select(a, rows, None) if jaxprs.is_differentiable(a) else a

    def _has_whole_rows(self, var: Any) -> bool:
        rows = self._rows(var)
        sizes = tuple(None if axis is None else var.aval.shape[axis] for axis in rows)
        return not jaxprs.is_differentiable(var.aval) or sizes == self._guard.real.shape


def _counted(made: list[Rows], real: Array, cotangents: list[Any]) -> Array:
    """The real rows, and the copies that a step which mixes rows has used."""
    for cotangent, rows in zip(cotangents, made, strict=True):
        if jaxprs.is_differentiable(cotangent):
            first = jnp.moveaxis(cotangent, rows, range(real.ndim))  # type: ignore[arg-type]
            real |= (first != 0).any(range(real.ndim, first.ndim))
    return real


def _refusing_a_derivative(rule: Any, operands: list[Any]) -> list[Any]:
    @jax.custom_jvp
    def unchanged(a: Any) -> Any:
        return a

    @unchanged.defjvp
    def refuse(*_: Any) -> Any:
        name = jaxprs.opened(jaxprs.body_of(rule)).debug_info.func_name
        raise ValueError(
            f"The custom_vjp of {name}, at {place_of([rule])}, may give masked steps a gradient, "
            "and the rows of the batch cannot be followed to it. Apply it outside any lax.map, "
            "checkpoint or cond, to an array that has the batch's axis, and let it keep rows apart."
        )

    return [unchanged(a) if jaxprs.is_differentiable(a) else a for a in operands]


def _nonlinear_rules(equation: Any) -> list[Any]:
    """The `custom_vjp` calls in an equation that may make something of a zero cotangent."""
    inner = (one for body in jaxprs.bodies_of(equation) for one in jaxprs.equations_in(body))
    calls = [equation] if jaxprs.name_of(equation) == "custom_vjp_call" else inner
    return [
        one for one in calls if jaxprs.name_of(one) == "custom_vjp_call" and not _keeps_zero(one)
    ]


def _keeps_zero(call: Any) -> bool:
    def pull_back(operands: list[Any], cotangents: list[Any]) -> Any:
        return jax.vjp(lambda a: list(jaxprs.bind(call, a)), operands)[1](cotangents)

    cotangents = [var.aval.to_tangent_aval() for var in call.outvars]
    try:
        jaxpr = jaxprs.traced_flat(pull_back, [a.aval for a in call.invars], cotangents)[0].jaxpr
    except Exception:  # A rule may raise anything. It will again if a gradient is taken.
        return True
    given = jaxpr.invars[-len(cotangents) :]
    # The one value of all of an array's elements, where it is known.
    numbers: dict[Any, Any] = dict.fromkeys(given, np.float32(0))
    of_cotangents = jaxprs.computed_from(jaxpr, given)

    def number_in(atom: Any) -> Any:
        return atom.val if jaxprs.is_literal(atom) else numbers.get(atom)

    def is_zero(atom: Any) -> bool:
        return bool(np.all(number_in(atom) == 0))

    def is_finite(atom: Any) -> bool:
        """The rest is as in a real row. One over the norm of a cotangent is not."""
        known = number_in(atom)
        return atom not in of_cotangents if known is None else bool(np.isfinite(known).all())

    for equation in jaxpr.eqns:
        name, facts = equation.primitive.name, primitives.facts_of(equation)
        known = list(map(number_in, equation.invars))
        floats = [a for a in equation.invars if jaxprs.is_differentiable(a.aval)]
        zeros = list(map(is_zero, floats))
        if name in _ON_NUMBERS and all(a is not None for a in known):
            if jaxprs.is_differentiable(equation.outvars[0].aval):
                with np.errstate(all="ignore"):
                    numbers[equation.outvars[0]] = _ON_NUMBERS[name](*known)
            continue
        if name == "mul" or facts.kind is Kind.PRODUCT:
            stays = any(zeros) and all(map(is_finite, floats))
        elif name == "div" or facts.kind is Kind.READ:
            stays = zeros[:1] == [True] and all(map(is_finite, floats))
        else:
            is_linear = facts.is_linear or name in ("scatter-add", "select_n", "cumsum")
            stays = is_linear and bool(zeros) and all(zeros)
        numbers.update(dict.fromkeys(equation.outvars if stays else (), np.float32(0)))
    return all(is_zero(a) for a in jaxpr.outvars if jaxprs.is_differentiable(a.aval))
