"""Splits a loop into its core and the work that can be done before or after it, for all steps.

    counters and keys -> other work without state -> the core -> other results -> running totals
         (a scan)                (a vmap)                          (a vmap)         (a scan)

Each stage is a loop of its own, and hands its values on stacked over time.
"""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jseq._src.core import checks, dtypes
from jseq._src.jax_utils import jaxprs, primitives
from jseq._src.jax_utils.jaxpr_types import Atom, Equation
from jseq._src.loops.loop import Loop
from jseq._src.rowir.obstacles import Obstacle, Unsupported

Runner = Callable[[Loop, Sequence[Array]], Sequence[Array]]


class Roles(NamedTuple):
    """A loop's variables, by what they depend on and what depends on them."""

    counters: list[Atom]  # the parts of the carry that go on whatever the state does
    state: list[Atom]  # the rest of it
    dependent: set[Atom]  # on the state
    recurrent: set[Atom]  # what the largest part of the state depends on

    @classmethod
    def of(cls, loop: Loop) -> "Roles":
        floats = [var for var in loop.carry if jaxprs.is_differentiable(var.aval)]
        keys = [var for var in loop.carry if checks.is_key(var.aval)]
        numbers = floats or [var for var in loop.carry if var not in keys]
        largest = max(numbers, key=lambda var: var.aval.size, default=None)
        is_wide = largest is not None and largest.aval.size > 1
        small = {
            v for v in loop.carry if v not in numbers or (floats and is_wide and v.aval.size == 1)
        }
        counters = [
            v for v in loop.carry if v in small and loop.cone_of([v]) & {*loop.carry} <= small
        ]
        state = [var for var in loop.carry if var not in counters]
        recurrent = loop.cone_of([] if largest is None else [largest])
        return cls(counters, state, jaxprs.computed_from(loop.body, state), recurrent)


class Stages(NamedTuple):
    whole: Loop
    before: list[Loop]
    core: Loop
    after: list[Loop]

    @property
    def others(self) -> list[Loop]:
        return self.before + self.after

    def run(
        self, operands: Sequence[Array], length: int, core: Runner, scan: Runner
    ) -> list[Array]:
        """The whole loop's results over `length` steps. `scan` runs the other loops among them."""
        whole = self.whole
        values = dict(zip(whole.body.invars, operands, strict=True))
        stacks = {var: values[var] for var in whole.xs}
        last: dict[Atom, Array] = {}
        for loop in (*self.before, self.core, *self.after):
            others: Runner = scan if loop.carry or not _can_map(loop) else Loop.mapped
            runner = core if loop is self.core else others
            arrays = [
                *(values[var] for var in (*loop.constants, *loop.carry)),
                *(stacks[var] for var in loop.xs),
            ]
            results = runner(dataclasses.replace(loop, length=length), arrays)
            last.update(zip(loop.carry, results, strict=False))
            stacks.update(zip(loop.ys, results[loop.carry_count :], strict=True))

        def stacked(atom: Atom) -> Array:
            if jaxprs.is_literal(atom):
                return jnp.full(length, atom.val, atom.aval.dtype)
            return stacks[atom]

        return [*(last[var] for var in whole.carry), *map(stacked, whole.ys)]


def split(loop: Loop, roles: Roles, early: Iterable[Equation], late: Iterable[Equation]) -> Stages:
    """Moves out of the core `early` equations and what they need, `late` ones and their users.

    The first must not depend on the state, and the others must not be recurrent.
    """
    body, updates = loop.body, loop.updates
    counted = loop.cone_of(roles.counters)
    before = jaxprs.needed_for(body, (var for one in early for var in one.outvars)) | counted
    after = jaxprs.computed_from(body, (var for one in late for var in one.outvars))
    totals: list[Atom] = []
    while more := [
        v for v in roles.state if v not in totals and jaxprs.variables_in([updates[v]]) & after
    ]:
        totals += more
        after = jaxprs.computed_from(body, [*after, *totals])
    totalled = jaxprs.computed_from(body, totals)
    groups: list[list[Equation]] = [[], [], [], [], []]
    for equation in body.eqns:
        made = set(equation.outvars)
        if made & loop.varying:
            early_ones = 0 if made & counted else 1 if made & before else 2
            groups[4 if made & totalled else 3 if made & after else early_ones].append(equation)
    state = [var for var in roles.state if var not in totals]
    carries: list[list[Atom]] = [roles.counters, [], state, [], totals]
    wanted = dict.fromkeys(y for y in loop.ys if not jaxprs.is_literal(y))
    loops = []
    for number in reversed(range(5)):
        own = {*carries[number], *(var for one in groups[number] for var in one.outvars)}
        # A result that is the same at every step is repeated by the stage after the core.
        ys = [var for var in wanted if var in own or (number == 3 and var not in loop.varying)]
        loops.append(_part(loop, groups[number], carries[number], ys))
        wanted |= dict.fromkeys(loops[-1].xs)
    *after_core, core, second, first = loops
    stages = Stages(
        loop,
        [one for one in (first, second) if one.body.outvars],
        core,
        [one for one in after_core[::-1] if one.body.outvars],
    )
    for equation in body.eqns if stages.others else ():
        is_fixed = loop.varying.isdisjoint(equation.outvars)
        if is_fixed and jaxprs.name_of(equation) == "custom_vjp_call":
            problem = "must see the sum of all that a step gives its result"
            raise Unsupported(Obstacle.at(equation, problem))
    return stages


def _part(loop: Loop, equations: list[Equation], carry: list[Atom], ys: list[Atom]) -> Loop:
    """With its own copy of what it needs of the work that is the same at every step."""
    results = [*(loop.updates[var] for var in carry), *ys]
    atoms = *(a for one in equations for a in one.invars), *results
    read = [atom for atom in atoms if not jaxprs.is_literal(atom)]
    fixed = jaxprs.needed_for(loop.body, (var for var in read if var not in loop.varying))
    own = {*carry, *(var for one in equations for var in one.outvars)}
    xs = dict.fromkeys(var for var in read if var in loop.varying and var not in own)
    constants = [var for var in loop.constants if var in fixed]
    equations = [*(one for one in loop.body.eqns if not fixed.isdisjoint(one.outvars)), *equations]
    body = jaxprs.assembled(loop.body, [*constants, *carry, *xs], equations, results)
    return Loop(body, len(constants), len(carry), loop.length, loop.reverse)


def _can_map(loop: Loop) -> bool:
    """Whether `vmap` gives what a scan does, in no more memory for each step."""
    for equation in jaxprs.equations_with_rules(loop.body):
        atoms = *equation.invars, *equation.outvars
        if not primitives.facts_of(equation).maps:
            return False
        # Only threefry keys draw the same under `vmap`.
        if any(checks.is_key(a.aval) and str(a.aval.dtype) != "key<fry>" for a in atoms):
            return False
    # A constant's gradient would be summed over all steps in half precision.
    used = jaxprs.variables_in(a for one in loop.body.eqns for a in (*one.invars, *one.outvars))
    return not any(var.aval.dtype in dtypes.HALF for var in used - loop.varying)
