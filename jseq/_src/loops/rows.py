"""Finds a loop's rows: the axes along which its state falls apart into independent pieces.

They are found by following axes through the body, and never by their sizes.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np
from jax.extend import core

from jseq._src.jax_utils import axes, jaxprs, primitives
from jseq._src.jax_utils.jaxpr_types import Atom, Equation
from jseq._src.jax_utils.primitives import Kind
from jseq._src.loops import stages
from jseq._src.loops.loop import Loop
from jseq._src.loops.stages import Roles, Stages
from jseq._src.rowir import from_jaxpr
from jseq._src.rowir.obstacles import Obstacle, Unsupported

# What a row must keep after a second axis of rows, and after a first in a step with no product.
_WIDE_ROW, _NARROW_ROW = 256, 16
# For each axis of the batch, where an array has it, if it does.
Rows = tuple[int | None, ...]


class RowLayout(NamedTuple):
    """A loop in stages, whose core is for the kernel."""

    stages: Stages
    batch: tuple[int, ...]
    rows: dict[Atom, tuple[int, ...]]  # where they are in the core's operands and results


def layouts_of(loop: Loop) -> Iterator[RowLayout | Unsupported]:
    """With the most promising rows, and then as a single row."""
    roles = Roles.of(loop)
    dependent = [one for one in loop.body.eqns if not roles.dependent.isdisjoint(one.outvars)]
    # What is the same at every step may be read along another axis each time that it is used.
    dimensions = axes.Dimensions()
    for equation in dependent:
        operands = (
            a if jaxprs.is_literal(a) or a in loop.varying else core.Var(a.aval)
            for a in equation.invars
        )
        dimensions.add(equation, [*operands, *equation.outvars])
    for var in roles.state:
        if jaxprs.variables_in([loop.updates[var]]) & loop.varying:
            dimensions.join_arrays(var, loop.updates[var])
    finder = _Finder(loop, roles, dimensions, dependent)
    for batch in dict.fromkeys([finder.best_batch(), ()]):
        try:
            yield finder.layout(batch)
        except Unsupported as reason:
            yield reason


@dataclasses.dataclass
class _Finder:
    loop: Loop
    roles: Roles
    dimensions: axes.Dimensions
    dependent: list[Equation]  # the equations that depend on the state

    def best_batch(self) -> tuple[axes.Axis, ...]:
        recurrent = [
            one for one in self.dependent if not self.roles.recurrent.isdisjoint(one.outvars)
        ]
        state = [var for var in self.roles.state if var in self.roles.recurrent]
        if not state:
            return ()
        largest = max(state, key=lambda var: var.aval.size)
        long = (n for n, size in enumerate(largest.aval.shape) if size > 1)
        candidates = [
            one
            for one in (self.dimensions.of(largest, n) for n in long)
            if all(self._link(equation, one) for equation in recurrent)
            and all(self._has(v, one) for v in state)
        ]
        flaws = {one: self._flaws(one) for one in candidates}
        batch: list[axes.Axis] = []
        width = largest.aval.size
        has_product = any(one.primitive.name == "dot_general" for one in self.dependent)
        for one in sorted(candidates, key=flaws.__getitem__):
            least = _WIDE_ROW if batch else 1 if has_product else _NARROW_ROW
            if width // _size(one) >= least and not (batch and any(flaws[one])):
                batch.append(one)
                width //= _size(one)
        return tuple(sorted(batch, key=candidates.index))

    def _has(self, atom: Atom, dimension: axes.Axis) -> bool:
        own = [self.dimensions.of(atom, n) for n in range(atom.aval.ndim)]
        return own.count(dimension) == 1

    def _link(self, equation: Equation, dimension: axes.Axis) -> axes.Link | None:
        """How the equation keeps the dimension's slices apart, if it does."""
        atoms = (*equation.invars, *equation.outvars)
        own = [
            n for n, a in enumerate(atoms) if not jaxprs.is_literal(a) and a in self.roles.dependent
        ]
        if not all(self._has(atoms[n], dimension) for n in own):
            return None
        wanted = [self.dimensions.axis_in(atoms[n], dimension) for n in own]
        return next(
            (link for link in axes.links_of(equation) if [link[n] for n in own] == wanted), None
        )

    def _flaws(self, dimension: axes.Axis) -> tuple[int, int, int]:
        """Counts of elements: in matrices for each row, mixing rows, and to be copied."""
        matrices = mixed = copied = 0
        for equation in self.dependent:
            link = self._link(equation, dimension)
            mixed += 0 if link else max(a.aval.size for a in equation.invars)
            for atom, axis in zip(equation.invars, link or (), strict=False):
                is_varying = not jaxprs.is_literal(atom) and atom in self.loop.varying
                if axis is not None and not is_varying and equation.primitive.name == "dot_general":
                    matrices += atom.aval.size
                elif (axis is None) == is_varying and atom.aval.size > 1:
                    copied += atom.aval.size
        return matrices, mixed, copied

    def layout(self, batch: Sequence[axes.Axis]) -> RowLayout:
        loop, roles, sizes = self.loop, self.roles, tuple(map(_size, batch))
        rows: dict[Atom, Rows] = {
            var: tuple(self.dimensions.axis_in(var, one) for one in batch)
            for var in roles.dependent
        }
        drawn = _drawn(loop)
        equations, early, late = [], [], []
        needed_early: set[Atom] = set()
        for equation in reversed(loop.body.eqns):
            made = set(equation.outvars)
            equations.append(equation)
            if made.isdisjoint(loop.varying):
                continue
            if made & roles.dependent:
                links = [link for one in batch if (link := self._link(equation, one))]
                can_stay = len(links) == len(batch) and _is_supported(equation)
                if not can_stay and made.isdisjoint(roles.recurrent):
                    late.append(equation)
                    continue
            else:
                found = _links_to(equation, [rows.get(var) for var in equation.outvars], len(batch))
                links = found or []
                is_shared = any(None in at for _, _, at in _varying_operands(loop, equation, links))
                if (
                    found is None
                    or (is_shared and not _broadcasts(equation))
                    or made & (needed_early | drawn)
                    or not _is_supported(equation)
                ):
                    early.append(equation)
                    needed_early |= jaxprs.variables_in(equation.invars)
                    continue
            equations[-1:] = self._with_rows(equation, links, rows, early, needed_early)[::-1]
        late += [
            one
            for one in self.dependent
            if any(None in rows[v] for v in jaxprs.variables_in(one.invars) & roles.dependent)
        ]
        loop = dataclasses.replace(loop, body=loop.body.replace(eqns=equations[::-1]))
        staged = stages.split(loop, roles, early, late)
        for var, update in staged.core.updates.items():
            if jaxprs.variables_in([update]) & loop.varying:
                rows.setdefault(update, rows[var])
        known = {var: tuple(n for n in at if n is not None) for var, at in rows.items()}
        ends = *staged.core.carry, *staged.core.xs, *staged.core.ys
        if any(len(known.get(var, ())) < len(batch) for var in ends):
            raise Unsupported("a part of the state, or of what it takes in, has no rows")
        return RowLayout(staged, sizes, known)

    def _with_rows(
        self,
        equation: Equation,
        links: Sequence[axes.Link],
        rows: dict[Atom, Rows],
        early: list[Equation],
        needed_early: set[Atom],
    ) -> list[Equation]:
        """Notes where its operands have rows. One that lacks them is first broadcast."""
        added, operands = [], list(equation.invars)
        own = tuple(link[-1] for link in links)
        for n, atom, at in _varying_operands(self.loop, equation, links):
            if None not in at:
                if rows.setdefault(atom, at) != at:
                    problem = "reads the rows of its operand along another axis"
                    raise Unsupported(Obstacle.at(equation, problem))
                continue
            if not _broadcasts(equation):
                problem = "has an operand that changes with time, and that all rows share"
                raise Unsupported(Obstacle.at(equation, problem))
            result = equation.outvars[0].aval
            kept = equation.params.get("broadcast_dimensions", range(atom.aval.ndim))
            sizes = dict(zip(kept, atom.aval.shape, strict=True))
            shape = [result.shape[k] if k in own else sizes.get(k, 1) for k in range(result.ndim)]
            added.append(_broadcast(atom, shape, kept))
            early.append(added[-1])
            rows[added[-1].outvars[0]] = own
            if equation.primitive.name in ("select_n", "clamp"):  # These take no axis of size 1.
                added.append(_broadcast(added[-1].outvars[0], result.shape, range(result.ndim)))
            operands[n] = added[-1].outvars[0]
            needed_early.add(atom)
        if added and equation.primitive.name == "broadcast_in_dim":
            in_place = {"broadcast_dimensions": tuple(range(result.ndim))}
            equation = equation.replace(params=equation.params | in_place)
        return [*added, equation.replace(invars=operands)]


def _broadcast(variable: Atom, shape: Sequence[int], kept: Sequence[int]) -> Equation:
    """A new equation."""
    settings = {"shape": tuple(shape), "broadcast_dimensions": tuple(kept), "sharding": None}
    primitive = core.primitives.broadcast_in_dim_p
    result, effects = primitive.abstract_eval(variable.aval, **settings)
    made = core.new_jaxpr_eqn([variable], [core.Var(result)], primitive, settings, effects)
    return cast(Equation, made)


def _size(dimension: axes.Axis) -> int:
    return dimension[0].aval.shape[dimension[1]]


def _varying_operands(
    loop: Loop, equation: Equation, links: Sequence[axes.Link]
) -> Iterator[tuple[int, Atom, Rows]]:
    """Each with its number, and its axis in each link."""
    for n, atom in enumerate(equation.invars):
        if not jaxprs.is_literal(atom) and atom in loop.varying:
            yield n, atom, tuple(link[n] for link in links)


def _links_to(
    equation: Equation, results: Sequence[Rows | None], rank: int
) -> list[axes.Link] | None:
    """The equation's links that end in the rows of its results, if the core uses any of them."""
    count = len(equation.invars)
    shapes = [a.aval.shape for a in (*equation.invars, *equation.outvars)]
    used = [(count + n, rows) for n, rows in enumerate(results) if rows is not None]
    whole = [
        link
        for link in axes.links_of(equation)
        if len({s[k] for s, k in zip(shapes, link, strict=True) if k is not None}) == 1
    ]
    found = [
        next((link for link in whole if all(link[n] == rows[k] for n, rows in used)), None)
        for k in range(rank)
    ]
    return [link for link in found if link] if used and all(found) else None


def _broadcasts(equation: Equation) -> bool:
    """Whether an operand of size 1 along an axis stands for any size."""
    kind = primitives.facts_of(equation).kind
    is_broadcast = equation.primitive.name == "broadcast_in_dim"
    return is_broadcast or kind in (Kind.ELEMENTWISE, Kind.IDENTITY)


def _is_supported(equation: Equation) -> bool:
    """Whether the row compiler knows all its primitives and dtypes. It knows uint32 in part."""
    name = jaxprs.name_of(equation)
    if name == "custom_vmap_call" or any(
        a.aval.dtype not in from_jaxpr.DTYPES or a.aval.dtype == np.uint32
        for a in jaxprs.variables_in((*equation.invars, *equation.outvars))
    ):
        return False
    inner = (one for body in jaxprs.bodies_of(equation) for one in body.eqns)
    if name in jaxprs.CALLS and not all(map(_is_supported, inner)):
        return False
    return name == "iota" or not from_jaxpr.obstacle_in(equation)


def _drawn(loop: Loop) -> set[Atom]:
    """What is made of random bits and constants alone. XLA computes it, so the draws stay exact."""
    drawn: set[Atom] = set()
    for equation in loop.body.eqns:
        varying = jaxprs.variables_in(equation.invars) & loop.varying
        if equation.primitive.name == "random_bits" or (varying and varying <= drawn):
            drawn.update(equation.outvars)
    return drawn
