"""What a step needs beyond the guard, where its masked rows run as copies of a real one.

A copy gets a zero cotangent. That keeps it out of the gradients only if its own constants are
copied too, and if no `custom_vjp` makes something of the zero.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jseq._src.jax_utils import jaxprs, primitives
from jseq._src.jax_utils.primitives import Kind
from jseq._src.jax_utils.source_lines import place_of
from jseq._src.reference.guard import Guard, Rows, with_masked_sums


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
        rules = [] if self._data.isdisjoint(equation.outvars) else _nonlinear_rules(equation)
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
    zeros = set(jaxpr.invars[-len(cotangents) :])

    def is_zero(atom: Any) -> bool:
        return not np.any(atom.val) if jaxprs.is_literal(atom) else atom in zeros

    for equation in jaxpr.eqns:
        name, facts = equation.primitive.name, primitives.facts_of(equation)
        floats = [is_zero(a) for a in equation.invars if jaxprs.is_differentiable(a.aval)]
        if name == "mul" or facts.kind is Kind.PRODUCT:
            stays = any(floats)
        elif name == "div" or facts.kind is Kind.READ:
            stays = floats[:1] == [True]
        else:
            is_linear = facts.is_linear or name in ("scatter-add", "select_n", "cumsum")
            stays = is_linear and bool(floats) and all(floats)
        zeros.update(equation.outvars if stays else ())
    return all(is_zero(a) for a in jaxpr.outvars if jaxprs.is_differentiable(a.aval))
