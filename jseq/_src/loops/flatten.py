"""Writes out the control flow in a loop's body, so that it is one list of operations on arrays."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from jseq._src.jax_utils import jaxprs, sharded_types
from jseq._src.loops.loop import Loop
from jseq._src.reference import padding
from jseq._src.rowir.rules import layouts

# An inner loop is written out only while it stays this small.
_MOST_STEPS, _MOST_EQUATIONS = 32, 600
# With these, running a branch that was not taken could change a gradient, or never end.
_BRANCH_HAZARDS = ("custom_vjp_call", "custom_vmap_call", "while")
_LINEAR = layouts.NAMES | {"convert_element_type", "add", "sub", "neg", "pvary"}


def flattened(settings: dict[str, Any], control_flow: bool) -> tuple[Loop, list[Any]]:
    """The loop of a scan with these parameters, and the arrays that go before its operands.

    `jit` calls are always written out. With `control_flow`, so are checkpoints, short inner loops,
    and conditionals whose branches can all be run.
    """
    body, (constants, carried) = settings["jaxpr"], jaxprs.scan_counts(settings)

    def step(*arguments: Any) -> list[Any]:
        if control_flow:
            return _Writer(arguments[constants:]).inlined(body, *arguments)
        return jaxprs.evaluated(body, arguments, jaxprs.inlining(jaxprs.bind))

    program, captured = jaxprs.traced(step, *body.in_avals)
    jaxpr = program.jaxpr
    needed = jaxprs.needed_for(jaxpr, jaxpr.outvars)
    jaxpr = jaxpr.replace(eqns=[one for one in jaxpr.eqns if not needed.isdisjoint(one.outvars)])
    return Loop(
        jaxpr, len(captured) + constants, carried, settings["length"], settings["reverse"]
    ), captured


class _Writer:
    """Evaluates jaxprs, and keeps track of the tracers that differ from step to step."""

    def __init__(self, varying: Sequence[Any]) -> None:
        self._varying = {id(a): a for a in varying}

    def inlined(self, jaxpr: Any, *arguments: Any) -> list[Any]:
        return jaxprs.evaluated(jaxpr, arguments, jaxprs.inlining(self._apply))

    def _apply(self, equation: Any, operands: list[Any]) -> Sequence[Any]:
        name, settings = equation.primitive.name, equation.params
        if name in jaxprs.CHECKPOINTS:
            return self.inlined(settings["jaxpr"], *operands)
        if branch := jaxprs.branch_for("cpu", equation):
            return self.inlined(branch, *operands[1:])
        if (results := _without_empty_arrays(equation, operands)) is not None:
            self._varying.update((id(a), a) for a in results if name == "concatenate")
            return results
        varies = [id(a) in self._varying for a in operands]
        if jaxprs.is_scan(equation) and _is_short(settings):
            return self._traced(_step_by_step, settings, operands)
        if (
            name == "cond"
            and _vary_alike(equation.invars[0], itertools.compress(equation.invars[1:], varies[1:]))
            and all(_can_always_run(one, varies[1:]) for one in settings["branches"])
        ):
            return self._traced(_selected, settings["branches"], operands, varies)
        results = list(jaxprs.bind(equation, operands))
        self._varying.update((id(a), a) for a in results if any(varies))
        return results

    def _traced(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        program, captured = jaxprs.traced(lambda: function(*arguments))
        return self.inlined(program.jaxpr, *captured)


def _without_empty_arrays(equation: Any, operands: list[Any]) -> list[Any] | None:
    """Its results, if it needs no empty array for them. Models pass those for inputs they lack."""
    name, results = equation.primitive.name, [var.aval for var in equation.outvars]
    full = [a for a, atom in zip(operands, equation.invars, strict=True) if atom.aval.size]
    is_zero = name in ("dot_general", "reduce_sum") and len(full) < len(operands)
    if is_zero or not any(aval.size for aval in results):
        return list(map(sharded_types.zeros_of, results))
    if name == "concatenate" and len(full) < len(operands):
        return [lax.concatenate(full, **equation.params)]
    return None


def _is_short(settings: dict[str, Any]) -> bool:
    equations = sum(1 for _ in jaxprs.equations_in(settings["jaxpr"]))
    return 0 < settings["length"] <= min(_MOST_STEPS, _MOST_EQUATIONS // max(equations, 1))


def _step_by_step(settings: dict[str, Any], operands: list[Any]) -> list[Any]:
    count, carried = jaxprs.scan_counts(settings)
    constants, carry, xs = jaxprs.cut(operands, count, carried)
    order, ys = -1 if settings["reverse"] else 1, []
    for time in range(settings["length"])[::order]:
        now = [lax.index_in_dim(x, time, keepdims=False) for x in xs]
        carry, y = jaxprs.cut(
            jaxprs.evaluated(settings["jaxpr"], [*constants, *carry, *now]), carried
        )
        ys.append([lax.expand_dims(jnp.asarray(a), [0]) for a in y])
    return [*carry, *(lax.concatenate(parts[::order], 0) for parts in zip(*ys, strict=True))]


def _vary_alike(index: Any, operands: Iterable[Any]) -> bool:
    """Under `shard_map`, guarding a branch's operands must not change their types."""
    found = {sharded_types.varying_axes(a.aval) for a in operands}
    return len(found) < 2 and all(sharded_types.varying_axes(index.aval) <= own for own in found)


def _can_always_run(branch: Any, varies: list[bool]) -> bool:
    """Whether a branch can be kept out of all gradients at the steps that do not take it.

    What it makes of parameters alone cannot, so that must have a finite slope.
    """
    jaxpr = jaxprs.opened(branch)
    varying = jaxprs.computed_from(jaxpr, itertools.compress(jaxpr.invars, varies))
    fixed = (
        jaxprs.computed_from(jaxpr, (v for v in jaxpr.invars if jaxprs.is_differentiable(v.aval)))
        - varying
    )
    return not jaxprs.has_primitive(branch, *_BRANCH_HAZARDS) and all(
        one.primitive.name in _LINEAR or fixed.isdisjoint(one.outvars) for one in jaxpr.eqns
    )


def _selected(branches: Sequence[Any], operands: list[Any], varies: list[bool]) -> list[Any]:
    """All branches run. One that is not taken is kept out of the gradients, as a masked step is."""
    index, *operands = operands
    own = [a if flag else None for a, flag in zip(operands, varies[1:], strict=True)]

    def run(branch: Any, own: list[Any]) -> list[Any]:
        return jaxprs.evaluated(
            branch, [b if a is None else a for a, b in zip(own, operands, strict=True)]
        )

    results = [
        padding.in_real_rows(functools.partial(run, branch), jnp.asarray(index) == number, own)
        for number, branch in enumerate(branches)
    ]
    return [
        lax.select_n(*sharded_types.vary_together((index, *cases)))
        for cases in zip(*results, strict=True)
    ]
