"""Finds a loop's rows: an axis whose slices never meet, unless it is in a sum that only piles up.

Such a sum, like the gradient of a shared parameter, is left as a *share* in each lane. The shares
are added when the loop has ended, which is right as long as all that is done to them is linear.
"""

import collections
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from jseq._src.backends.machine import elementwise
from jseq._src.jax_utils import axes, jaxprs, primitives
from jseq._src.jax_utils.axes import Axis
from jseq._src.jax_utils.jaxpr_types import Atom, Body, Equation

CONTROL_FLOW = "cond", "scan", "while"
# For each primitive, the operands in which it is linear together.
_ALL = slice(None)
_ADDITIVE = {
    **dict.fromkeys(("add", "add_any", "sub", "neg", "reduce_sum"), _ALL),
    **dict.fromkeys(primitives.names_of(primitives.Kind.LAYOUT), _ALL),
    **dict.fromkeys(("scatter", "scatter-add", "scatter-sub"), slice(0, 3, 2)),
    "dynamic_slice": slice(1),
    "dynamic_update_slice": slice(2),
    "select_n": slice(1, None),
}


class Rows(NamedTuple):
    size: int = 1
    axes: dict[Atom, int] = {}  # noqa: RUF012
    shares: frozenset[Atom] = frozenset()

    def holds_shares(self, atom: Atom) -> bool:
        return not jaxprs.is_literal(atom) and atom in self.shares


def additive_operands(equation: Equation) -> range:
    """If one of them holds shares, all must."""
    return range(len(equation.invars))[_ADDITIVE.get(equation.primitive.name, slice(0))]


def rows_of(program: Body, is_derivative: bool) -> Iterator[Rows]:
    """The axes that would serve, the longest first."""
    finder = _Finder(program)
    mixed, by_size = finder.mixed(), collections.defaultdict(list)
    for dimension in finder.variables:
        if dimension not in mixed and (size := dimension[0].aval.shape[dimension[1]]) > 1:
            by_size[size].append(dimension)
    for size in sorted(by_size, reverse=True):
        # Parts of a loop that never meet have a dimension each, and may all have the rows.
        rows = Rows(size)
        for dimension in sorted(by_size[size], key=lambda one: -len(finder.variables[one])):
            if rows.axes.keys().isdisjoint(own := finder.variables[dimension]):
                rows = (
                    finder.with_shares(rows._replace(axes=rows.axes | own), is_derivative) or rows
                )
        if not rows.axes.keys().isdisjoint(jaxprs.variables_in(program.outvars)) or rows.shares:
            yield rows


def _flows(equation: Equation) -> Iterator[tuple[Atom, Atom, int, int]]:
    """Where control flow hands on an array: from, to, and on each side any axis of time."""
    name = equation.primitive.name
    settings = equation.params
    given = equation.invars
    made = equation.outvars

    def pairs(
        sources: Iterable[Atom], targets: Iterable[Atom], *times: int
    ) -> Iterator[tuple[Atom, Atom, int, int]]:
        return ((a, b, *(times or (0, 0))) for a, b in zip(sources, targets, strict=False))  # type: ignore[misc]

    if name == "cond":
        for branch in jaxprs.bodies_of(equation):
            yield from (*pairs(given[1:], branch.invars), *pairs(branch.outvars, made))
        return
    if name == "while":
        test, body = (jaxprs.opened(settings[key]) for key in ("cond_jaxpr", "body_jaxpr"))
        for_test, given = jaxprs.cut(given, settings["cond_nconsts"])
        fixed, carried = settings["body_nconsts"], len(made)
        yield from pairs([*for_test, *body.invars[fixed:]], test.invars)
    else:
        body, (fixed, carried) = jaxprs.opened(settings["jaxpr"]), jaxprs.scan_counts(settings)
    carry, end = body.invars[fixed : fixed + carried], fixed + carried
    yield from (*pairs(given[:end], body.invars), *pairs(body.outvars, carry), *pairs(carry, made))
    yield from pairs(given[end:], body.invars[end:], 1, 0)
    yield from pairs(body.outvars[carried:], made[carried:], 0, 1)


class _Finder(axes.Dimensions):
    def __init__(self, program: Body) -> None:
        super().__init__()
        self._equations = list(jaxprs.equations_in(program))
        self._flows: list[tuple[Atom, Atom]] = []
        self._steering: list[Atom] = []  # what control flow depends on
        self._sums: list[tuple[Axis, Equation]] = []
        for equation in self._equations:
            if equation.primitive.name in CONTROL_FLOW:
                self._add_control_flow(equation)
            else:
                self._add_operation(equation)
        self.variables: dict[Axis, dict[Atom, int]] = collections.defaultdict(dict)
        inner = (
            var for one in self._equations for body in jaxprs.bodies_of(one) for var in body.invars
        )
        for var in (
            *program.invars,
            *inner,
            *(var for one in self._equations for var in one.outvars),
        ):
            self._variables.add(var)
            for axis in range(var.aval.ndim):
                self.variables[self.of(var, axis)][var] = axis

    def _add_control_flow(self, equation: Equation) -> None:
        for source, target, *times in _flows(equation):
            if not jaxprs.is_literal(source):
                self._flows.append((source, target))
                for axis in range(source.aval.ndim - times[0]):
                    self.join((source, axis + times[0]), (target, axis + times[1]))
            self._mixers |= {
                (a, 0): equation for a, time in zip((source, target), times, strict=True) if time
            }
        if equation.primitive.name == "while":
            (flag,) = jaxprs.opened(equation.params["cond_jaxpr"]).outvars
            self._steering.append(flag)
            for var in equation.outvars:  # Under `vmap`, its axes lead those of the carry.
                for axis in range(flag.aval.ndim):
                    self.join((flag, axis), (var, axis))
        elif equation.primitive.name == "cond":
            self._steering.append(equation.invars[0])

    def _add_operation(self, equation: Equation) -> None:
        name, given = equation.primitive.name, equation.invars
        if name in elementwise.RULES:
            first, *others = equation.outvars
            for atom in (*given, *others):
                for axis, size in enumerate(atom.aval.shape):
                    if size == first.aval.shape[axis]:
                        self.join((first, axis), (atom, axis))
        elif name != "iota":
            earlier, self._mixers = self._mixers, {}
            self.add(equation)
            for group in _summed_axes(equation):
                if all(axis in self._mixers for axis in group):
                    self._sums.append((group[0], equation))
                    for one in group:
                        self.join(group[0], one)
                        self._mixers.pop(one, None)
            earlier.update(self._mixers)
            self._mixers = earlier

    def with_shares(self, rows: Rows, is_derivative: bool) -> Rows | None:
        """With the variables that hold shares, unless one of them is needed whole."""
        sums = {id(one): one for (var, axis), one in self._sums if rows.axes.get(var) == axis}
        shares = {one.outvars[0] for one in sums.values()}
        count = 0
        while count < (count := len(shares)):
            shares.update(target for source, target in self._flows if source in shares)
            for equation in self._equations:
                held = [
                    n
                    for n, a in enumerate(equation.invars)
                    if not jaxprs.is_literal(a) and a in shares
                ]
                if held and equation.primitive.name not in CONTROL_FLOW:
                    if not _is_linear(equation, held, rows, id(equation) in sums):
                        return None
                    if not (is_derivative or id(equation) in sums) and _may_blow_up(equation):
                        return None
                    shares.update(equation.outvars)
        if shares & (rows.axes.keys() | jaxprs.variables_in(self._steering)):
            return None
        return rows._replace(shares=frozenset(shares))


def _summed_axes(equation: Equation) -> list[Sequence[Axis]]:
    name, settings, given = equation.primitive.name, equation.params, equation.invars
    if name == "reduce_sum":
        return [[(given[0], axis)] for axis in settings["axes"]]
    if name == "dot_general" and given[0].aval.dtype != bool:
        return [
            list(zip(given, pair, strict=True))
            for pair in zip(*settings["dimension_numbers"][0], strict=True)
        ]
    # An array that is added into itself is needed whole.
    if name == "scatter-add" and given[0] not in given[1:] and given[0].aval.dtype != bool:
        windows = settings["dimension_numbers"].update_window_dims
        scattered = (axis for axis in range(given[2].aval.ndim) if axis not in windows)
        return [[(given[2], axis), (given[1], n)] for n, axis in enumerate(scattered)]
    return []


def _may_blow_up(equation: Equation) -> bool:
    """Times infinity, shares of both signs add up to NaN. A derivative is lost in either case."""
    is_scaled = equation.primitive.name in ("mul", "div", "dot_general")
    is_known = any(jaxprs.is_literal(a) and 0 < abs(a.val) < math.inf for a in equation.invars)
    return is_scaled and not is_known and jaxprs.is_differentiable(equation.outvars[0].aval)


def _is_linear(equation: Equation, held: list[int], rows: Rows, sums_rows: bool) -> bool:
    """In the operands that hold shares, with the same coefficients in all lanes."""
    name, first = equation.primitive.name, equation.invars[held[0]]
    if sums_rows:
        return name == "scatter-add" and held == [0]
    if not rows.axes.keys().isdisjoint(jaxprs.variables_in(equation.invars)):
        return False
    if name in ("div", "convert_element_type"):
        return held == [0] and all(
            jaxprs.is_differentiable(a.aval) for a in (first, *equation.outvars)
        )
    is_product = (
        name in ("mul", "dot_general") and first.aval.dtype == equation.outvars[0].aval.dtype
    )
    return len(held) == 1 if is_product else set(held) <= set(additive_operands(equation))
