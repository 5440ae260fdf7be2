"""Writes out the control flow in a loop's body, so that it is one list of operations on arrays."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jseq._src.jax_utils import jaxprs, primitives, sharded_types
from jseq._src.jax_utils.jaxpr_types import Body, Equation, OpenOrClosed, Parameters
from jseq._src.jax_utils.primitives import Kind
from jseq._src.loops.loop import Loop
from jseq._src.reference import padding

# An inner loop is written out only while it stays this small.
MOST_STEPS, _MOST_EQUATIONS = 32, 600
# The slope of each in one operand is made of the others, and never of that operand.
_MULTILINEAR = primitives.names_of(Kind.PRODUCT) | {
    *("dynamic_update_slice", "max", "min", "mul", "scatter", "scatter-add", "select_n")
}


def flattened(settings: Parameters) -> tuple[Loop, list[Array]]:
    """The loop of a scan with these parameters, and the arrays that go before its operands.

    Calls, checkpoints, short inner loops and conditionals whose branches can all be run are written
    out.
    """
    body, (constants, carried) = settings["jaxpr"], jaxprs.scan_counts(settings)

    def step(*arguments: Array) -> list[Array]:
        return _Writer(arguments[constants:]).inlined(body, *arguments)

    program, captured = jaxprs.traced(step, *body.in_avals)
    jaxpr = program.jaxpr
    needed = jaxprs.needed_for(jaxpr, jaxpr.outvars)
    jaxpr = jaxpr.replace(eqns=[one for one in jaxpr.eqns if not needed.isdisjoint(one.outvars)])
    count = len(captured) + constants
    return Loop(jaxpr, count, carried, settings["length"], settings["reverse"]), captured


class _Writer:
    """Evaluates jaxprs, and keeps track of the tracers that differ from step to step."""

    def __init__(self, varying: Sequence[Array]) -> None:
        self._varying = {id(a): a for a in varying}

    def inlined(self, jaxpr: OpenOrClosed, *arguments: Array) -> list[Array]:
        return jaxprs.evaluated(jaxpr, arguments, jaxprs.inlining(self._apply))

    def _apply(self, equation: Equation, operands: list[Array]) -> Sequence[Array]:
        varies = any(id(a) in self._varying for a in operands)
        results = None if primitives.unread_parameter(equation) else self._parts(equation, operands)
        if results is None:
            results = list(jaxprs.bind(equation, operands))
            self._varying.update((id(a), a) for a in results if varies)
        return results

    def _parts(self, equation: Equation, operands: list[Array]) -> list[Array] | None:
        """Its results by way of simpler equations, if there are such."""
        name, settings = jaxprs.name_of(equation), equation.params
        has_slope = any(jaxprs.is_differentiable(var.aval) for var in equation.outvars)
        if name in jaxprs.CHECKPOINTS or (name == "custom_jvp_call" and not has_slope):
            return self.inlined(jaxprs.body_of(equation), *operands)
        if branch := jaxprs.branch_for("cpu", equation):
            return self.inlined(branch, *operands[1:])
        if (results := _without_empty_arrays(equation, operands)) is not None:
            self._varying.update((id(a), a) for a in results if name == "concatenate")
            return results
        if name == "scan" and _is_short(settings):
            return self._traced(_step_by_step, settings, operands)
        return self._selected(settings["branches"], *operands) if name == "cond" else None

    def _selected(
        self, branches: Sequence[OpenOrClosed], index: Array, *operands: Array
    ) -> list[Array] | None:
        """Runs all the branches of a `cond`, if those that are not taken can have no effect."""
        sides = []
        for branch in branches:
            program, reads = jaxprs.traced(functools.partial(self.inlined, branch, *operands))
            equations = jaxprs.equations_with_rules(program.jaxpr)
            if not all(primitives.facts_of(one).is_harmless for one in equations):
                return None
            guarded = _to_guard(program.jaxpr, [id(a) in self._varying for a in reads])
            if not _vary_alike(index, itertools.compress(reads, guarded)):
                return None
            sides.append(_Side(program, reads, guarded))
        return self._traced(_one_of, sides, index)

    def _traced(self, function: Callable[..., list[Array]], *arguments: object) -> list[Array]:
        program, captured = jaxprs.traced(lambda: function(*arguments))
        return self.inlined(program.jaxpr, *captured)


def _without_empty_arrays(equation: Equation, operands: list[Array]) -> list[Array] | None:
    """Its results, if it needs no empty array for them. Models pass those for inputs they lack."""
    name, results = equation.primitive.name, [var.aval for var in equation.outvars]
    full = [a for a, atom in zip(operands, equation.invars, strict=True) if atom.aval.size]
    is_zero = name in ("dot_general", "reduce_sum") and len(full) < len(operands)
    if is_zero or not any(aval.size for aval in results):
        return list(map(sharded_types.zeros_of, results))
    if name == "concatenate" and len(full) < len(operands):
        return [lax.concatenate(full, **equation.params)]
    return None


def _is_short(settings: Parameters) -> bool:
    equations = sum(1 for _ in jaxprs.equations_in(settings["jaxpr"]))
    return 0 < settings["length"] <= min(MOST_STEPS, _MOST_EQUATIONS // max(equations, 1))


def _step_by_step(settings: Parameters, operands: list[Array]) -> list[Array]:
    count, carried = jaxprs.scan_counts(settings)
    constants, carry, xs = jaxprs.cut(operands, count, carried)
    order, ys = -1 if settings["reverse"] else 1, []
    for time in range(settings["length"])[::order]:
        now = [lax.index_in_dim(x, time, keepdims=False) for x in xs]
        results = jaxprs.evaluated(settings["jaxpr"], [*constants, *carry, *now])
        carry, y = jaxprs.cut(results, carried)
        ys.append([lax.expand_dims(jnp.asarray(a), [0]) for a in y])
    return [*carry, *(lax.concatenate(parts[::order], 0) for parts in zip(*ys, strict=True))]


def _vary_alike(index: Array, operands: Iterable[Array]) -> bool:
    """Under `shard_map`, guarding a branch's operands must not change their types."""
    own, *found = (sharded_types.varying_axes(jax.typeof(a)) for a in (index, *operands))
    return len(set(found)) < 2 and all(own <= axes for axes in found)


def _to_guard(branch: Body, varies: list[bool]) -> list[bool]:
    """Which operands of a branch must be selected away at the steps that do not take it.

    A parameter need not be, and can stay the same at all steps, if no slope on the way to it is
    made of its own value. That of `h / p` is, and may be infinite when the branch is not taken.
    """
    varying = jaxprs.computed_from(branch, itertools.compress(branch.invars, varies))

    def is_safe(equation: Equation) -> bool:
        facts = primitives.facts_of(equation)
        return (
            facts.is_linear
            or facts.kind in (Kind.IDENTITY, Kind.READ)
            or not any(jaxprs.is_differentiable(var.aval) for var in equation.outvars)
            or (equation.primitive.name in _MULTILINEAR and equation.outvars[0] in varying)
        )

    risky = (a for one in branch.eqns if not is_safe(one) for a in one.invars)
    exposed = jaxprs.needed_for(branch, jaxprs.variables_in(risky) - varying)
    return [
        var in varying or (var in exposed and jaxprs.is_differentiable(var.aval))
        for var in branch.invars
    ]


class _Side(NamedTuple):
    """A branch of a `cond`, written out."""

    program: jaxprs.Traced
    reads: list[Array]
    guarded: list[bool]

    def __call__(self, is_taken: Array) -> list[Array]:
        """When it is not taken, it is kept out of the gradients, as a masked step is."""
        return padding.in_real_rows(
            lambda own: self.program(jaxprs.merged(self.guarded, own, self.reads)),
            is_taken,
            list(itertools.compress(self.reads, self.guarded)),
        )


def _one_of(sides: Sequence[_Side], index: Array) -> list[Array]:
    results = [side(jnp.asarray(index) == number) for number, side in enumerate(sides)]
    return [
        lax.select_n(*sharded_types.vary_together((index, *cases)))
        for cases in zip(*results, strict=True)
    ]
