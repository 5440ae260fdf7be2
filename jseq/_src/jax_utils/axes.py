"""Which axes of a jaxpr's arrays are one and the same independent dimension, like a batch's.

An equation's *link* is an axis for each of its operands and results, such that slice n of the
results depends only on slice n of the operands. None stands for an operand that all slices share.
"""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from jseq._src.jax_utils import jaxprs, primitives
from jseq._src.jax_utils.primitives import Kind

Link = tuple[int | None, ...]
Axis = tuple[Any, int]  # a variable, and one of its axes


def links_of(equation: Any) -> list[Link]:
    """An unknown primitive has none. A reshape links any axes that start alike."""
    if not primitives.is_listed(equation):
        return []
    name, kind = jaxprs.name_of(equation), primitives.facts_of(equation).kind
    settings = equation.params
    shapes = [getattr(a.aval, "shape", ()) for a in (*equation.invars, *equation.outvars)]
    count = len(equation.invars)

    def in_place(touched: Iterable[int] = (), rank: int | None = None) -> list[Link]:
        kept = sorted(set(range(len(shapes[-1]) if rank is None else rank)) - set(touched))
        return [
            tuple(n if n < len(s) and s[n] == shapes[-1][n] else None for s in shapes) for n in kept
        ]

    def without(gone: Iterable[int]) -> list[Link]:
        kept = [n for n in range(len(shapes[0])) if n not in gone]
        return [(*[old] * count, *[new] * (len(shapes) - count)) for new, old in enumerate(kept)]

    if kind is Kind.ELEMENTWISE or (kind is Kind.IDENTITY and count == 1):
        return in_place()
    if name == "bitcast_convert_type":  # A narrower type has one more axis.
        return in_place(rank=min(map(len, shapes)))
    if kind is Kind.REDUCTION or name in ("squeeze", "unstack"):
        return without(settings.get("axes", settings.get("dimensions", [settings.get("axis")])))
    if kind is Kind.CUMULATIVE or name in ("concatenate", "split", "sort"):
        return in_place([settings.get("axis", settings.get("dimension"))])
    if name in ("slice", "dynamic_slice", "dynamic_update_slice", "tile"):
        ranked = [s for s in shapes if s]
        return in_place(n for n in range(len(shapes[0])) if len({s[n] for s in ranked}) > 1)
    if name == "rev":
        return in_place(settings["dimensions"])
    if name == "pad":
        return in_place(n for n, widths in enumerate(settings["padding_config"]) if any(widths))
    if name == "top_k":
        return in_place([settings.get("axis", -1) % len(shapes[0])])
    if name == "fft":
        return in_place(rank=len(shapes[0]) - len(settings["fft_lengths"]))
    if name == "triangular_solve":  # Each right-hand side is solved alone.
        side = len(shapes[1]) - (1 if settings["left_side"] else 2)
        return [*in_place(rank=len(shapes[0]) - 2), (None, side, side)]
    if name == "custom_linear_solve":
        return _linear_solve(settings["jaxprs"], settings["const_lengths"])
    if kind is Kind.MATRIX:
        return in_place(rank=len(shapes[0]) - 2)
    if name.startswith("reduce_window_") and count == 1:
        windows = zip(settings["window_dimensions"], shapes[0], shapes[1], strict=True)
        return in_place(n for n, (size, old, new) in enumerate(windows) if size > 1 or old != new)
    if name == "stack":
        return [(*[n] * count, n + (n >= settings["axis"])) for n in range(len(shapes[0]))]
    if name == "transpose":
        return [(old, new) for new, old in enumerate(settings["permutation"])]
    if name in _RULES:
        return _RULES[name](settings, *shapes)
    if kind is Kind.WRITE:
        return _scatter(settings, *shapes)
    if kind is Kind.CALL or name in ("cond", "scan"):
        return _through_bodies(equation)
    return []


def _broadcast(settings: Any, old: Any, new: Any) -> list[Link]:
    kept = {to: n for n, to in enumerate(settings["broadcast_dimensions"]) if old[n] == new[to]}
    return [(kept.get(axis), axis) for axis in range(len(new))]


def _reshape(settings: Any, old: Any, new: Any) -> list[Link]:
    def starts(shape: Any) -> dict[Any, int]:
        return {math.prod(shape[:n]): n for n, size in enumerate(shape) if size != 1}

    order = settings["dimensions"] or range(len(old))
    before, after = starts([old[n] for n in order]), starts(new)
    return [(order[before[k]], after[k]) for k in before if k in after]


def _dot_general(settings: Any, left: Any, right: Any, _: Any) -> list[Link]:
    summed, paired = settings["dimension_numbers"]
    pairs: list[Link] = list(zip(*paired, strict=True))
    pairs += [(n, None) for n in range(len(left)) if n not in (*summed[0], *paired[0])]
    pairs += [(None, n) for n in range(len(right)) if n not in (*summed[1], *paired[1])]
    return [(*pair, axis) for axis, pair in enumerate(pairs)]


def _convolution(settings: Any, *_: Any) -> list[Link]:
    given, _, result = settings["dimension_numbers"]
    return [(given[0], None, result[0])] if settings["batch_group_count"] == 1 else []


def _gather(settings: Any, operand: Any, indices: Any, result: Any) -> list[Link]:
    numbers = settings["dimension_numbers"]
    paired = dict(
        zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    )
    of_indices = [n for n in range(len(result)) if n not in numbers.offset_dims]
    gone = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    sliced = zip(
        (n for n in range(len(operand)) if n not in gone), numbers.offset_dims, strict=True
    )
    links: list[Link] = [(paired.get(n), n, axis) for n, axis in enumerate(of_indices)]
    return links + [(old, None, new) for old, new in sliced if operand[old] == result[new]]


def _scatter(settings: Any, operand: Any, indices: Any, updates: Any, _: Any) -> list[Link]:
    numbers = settings["dimension_numbers"]
    of_indices = [n for n in range(len(updates)) if n not in numbers.update_window_dims]
    gone = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    kept = [n for n in range(len(operand)) if n not in gone]
    paired = zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True)
    links: list[Link] = [(axis, n, of_indices[n], axis) for axis, n in paired]
    return links + [
        (axis, None, n, axis)
        for axis, n in zip(kept, numbers.update_window_dims, strict=True)
        if operand[axis] == updates[n] and axis not in numbers.scatter_dims_to_operand_dims
    ]


_RULES: dict[str, Callable[..., list[Link]]] = {
    "broadcast_in_dim": _broadcast,
    "conv_general_dilated": _convolution,
    "dot_general": _dot_general,
    "gather": _gather,
    "reshape": _reshape,
}


class Dimensions:
    """Joins the axes that equations link into dimensions, and notes which of those are mixed."""

    def __init__(self, equations: Iterable[Any] = ()) -> None:
        self._parents: dict[Axis, Axis] = {}
        # For each axis whose slices are combined or made, the equation that does it.
        self._mixers: dict[Axis, Any] = {}
        self._variables: set[Any] = set()
        for equation in equations:
            self.add(equation)

    def of(self, variable: Any, axis: int) -> Axis:
        """The one axis that stands for its dimension."""
        found = variable, axis
        while found in self._parents:
            found = self._parents[found]
        return found

    def join(self, first: Axis, second: Axis) -> None:
        if (first := self.of(*first)) != (second := self.of(*second)):
            self._parents[second] = first

    def add(self, equation: Any, atoms: Sequence[Any] | None = None) -> None:
        """`atoms` may stand in for its operands and results."""
        atoms = atoms or (*equation.invars, *equation.outvars)
        ranks = [0 if jaxprs.is_literal(a) else len(getattr(a.aval, "shape", ())) for a in atoms]
        unlinked = {(n, axis) for n, rank in enumerate(ranks) for axis in range(rank)}
        for link in links_of(equation):
            places = [(n, axis) for n, axis in enumerate(link) if axis is not None and ranks[n]]
            if len({atoms[n].aval.shape[axis] for n, axis in places}) == 1:
                unlinked -= set(places)
                for n, axis in places[:-1]:
                    self.join((atoms[places[-1][0]], places[-1][1]), (atoms[n], axis))
        self._mixers |= {(atoms[n], axis): equation for n, axis in sorted(unlinked)}
        self._variables |= {atom for atom, rank in zip(atoms, ranks, strict=True) if rank > 1}

    def mixed(self) -> dict[Axis, Any]:
        """Each dimension whose slices are not independent, with an equation to blame, or None."""
        found: dict[Axis, Any] = {}
        for variable in self._variables:  # An array may have a dimension only once.
            own = [self.of(variable, axis) for axis in range(variable.aval.ndim)]
            found |= {one: None for one in own if own.count(one) > 1}
        return found | {self.of(*axis): equation for axis, equation in self._mixers.items()}

    def axis_in(self, atom: Any, dimension: Axis) -> int | None:
        rank = 0 if jaxprs.is_literal(atom) else len(getattr(atom.aval, "shape", ()))
        return next((axis for axis in range(rank) if self.of(atom, axis) == dimension), None)

    def join_arrays(self, first: Any, second: Any) -> None:
        """Two names of one array."""
        if not (jaxprs.is_literal(first) or jaxprs.is_literal(second)):
            for axis in range(len(getattr(first.aval, "shape", ()))):
                self.join((first, axis), (second, axis))


def _through_bodies(equation: Any) -> list[Link]:
    name, settings = equation.primitive.name, equation.params
    if name == "cond":
        first, *others = (_links_of_body(jaxprs.opened(b), 0, 0) for b in settings["branches"])
        merged = (functools.reduce(_merged, others, link) for link in first)
        return [(None, *link) for link in merged if link]
    body = jaxprs.opened(jaxprs.body_of(equation))
    if name != "scan":
        return _links_of_body(body, 0, 0)
    constants, carry = jaxprs.scan_counts(settings)
    timeless = [*range(constants + carry), *range(len(body.invars), len(body.invars) + carry)]
    return [
        tuple(axis if axis is None or n in timeless else axis + 1 for n, axis in enumerate(link))
        for link in _links_of_body(body, constants, carry)
    ]


def _linear_solve(bodies: Any, counts: Any) -> list[Link]:
    """Its operands are the constants of each of its bodies, and then the right-hand sides."""
    found = [
        {link[count:]: link[:count] for link in _links_of_body(jaxprs.opened(body), 0, 0)}
        for body, count in zip(bodies, counts, strict=True)
        if body is not None
    ]
    return [
        (*(axis for one in found for axis in one[sides]), *sides)
        for sides in found[0]
        if all(sides in one for one in found)
    ]


def _merged(link: Link, others: list[Link]) -> Link:
    """With another branch's link that ends alike. That branch may not read all the operands."""
    for other in others if link else ():
        pairs = list(zip(link, other, strict=True))
        if link[-1] == other[-1] and all(None in pair or pair[0] == pair[1] for pair in pairs):
            return tuple(b if a is None else a for a, b in pairs)
    return ()


def _links_of_body(body: Any, constants: int, carry: int) -> list[Link]:
    dimensions = Dimensions(body.eqns)
    for old, new in zip(body.invars[constants : constants + carry], body.outvars, strict=False):
        dimensions.join_arrays(old, new)
    results = [a for a in body.outvars if not jaxprs.is_literal(a)]
    found = dict.fromkeys(dimensions.of(a, n) for a in results for n in range(a.aval.ndim))
    mixed = dimensions.mixed()
    atoms = *body.invars, *body.outvars
    return [tuple(dimensions.axis_in(a, one) for a in atoms) for one in found if one not in mixed]


def traced_forward(jaxpr: Any, sources: Mapping[Any, int]) -> dict[Any, int]:
    """Follows an axis of some variables: each one's axis whose slice n is made of their slice n."""
    found = dict(sources)
    for equation in jaxpr.eqns if found else ():
        given = [None if jaxprs.is_literal(a) else found.get(a) for a in equation.invars]
        known = [(n, axis) for n, axis in enumerate(given) if axis is not None]
        links = (*links_of(equation), *_along_time(equation)) if known else ()
        link = next((one for one in links if all(one[n] == axis for n, axis in known)), ())
        made = zip(equation.outvars, link[len(given) :], strict=False)
        found.update((var, axis) for var, axis in made if axis is not None)
    return found


def _along_time(equation: Any) -> list[Link]:
    """The first axis of a scan's xs and ys. In a `lax.map` it is a link like any other."""
    if equation.primitive.name != "scan":
        return []
    constants, carry = jaxprs.scan_counts(equation.params)
    xs, ys = len(equation.invars) - constants - carry, len(equation.outvars) - carry
    return [(*[None] * (constants + carry), *[0] * xs, *[None] * carry, *[0] * ys)]


def traced_back(
    jaxpr: Any, axes: Sequence[int | None], known: Mapping[Any, int] = {}
) -> tuple[dict[Any, Any], list[Link | None]]:
    """Follows an axis of the results back through a jaxpr.

    Returns each variable's axis whose slice n reaches only slice n of the results, or else None,
    and the link by which that happens in each equation, or else None. Variables that are `known`
    have that axis in any case.
    """
    found: dict[Any, int | None] = {}

    def note(atoms: Iterable[Any], axes: Iterable[int | None]) -> None:
        for atom, axis in zip(atoms, axes, strict=False):
            if not jaxprs.is_literal(atom):
                found[atom] = known.get(atom, axis if found.get(atom, axis) == axis else None)

    note(jaxpr.outvars, axes)
    sizes = {a.aval.shape[n] for a, n in zip(jaxpr.outvars, axes, strict=True) if n is not None}
    links: list[Link | None] = []
    for equation in reversed(jaxpr.eqns):
        atoms, count = (*equation.invars, *equation.outvars), len(equation.invars)
        used = [(count + n, found[v]) for n, v in enumerate(equation.outvars) if v in found]
        fitting = (
            link
            for link in (links_of(equation) if used else ())
            if all(axis is not None and link[n] == axis for n, axis in used)
            and all(
                n is None or a.aval.shape[n] % size == 0
                for a, n in zip(atoms, link, strict=True)
                for size in sizes
            )
        )
        links.append(link := next(fitting, None))
        if used:
            stepped = (
                one for one in _along_time(equation) if 0 in map(known.get, equation.outvars)
            )
            note(equation.invars, link or next(stepped, [None] * count))
    return found, links[::-1]
