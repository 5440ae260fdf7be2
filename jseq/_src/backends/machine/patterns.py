"""Finds what a step can do faster than its equations say."""

import collections
import itertools
import operator
from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from jseq._src.jax_utils import jaxprs, primitives
from jseq._src.jax_utils.jaxpr_types import Atom, Equation, Parameters
from jseq._src.jax_utils.primitives import Kind

_FURTHEST = 100  # equations that may be put off while a group is gathered
_ORDERED = primitives.names_of(Kind.WRITE, Kind.CONTROL)  # Earlier, they might not go in place.


def read_back(settings: Parameters) -> list[bool]:
    """For each array of a carry, whether a step reads the one element that the last one wrote.

    A wrong guess costs only time.
    """
    body = jaxprs.opened(jaxprs.loop_body(settings))
    carry = jaxprs.cut(body.invars, *jaxprs.loop_counts(settings))[1]
    # What each index is when the counter is 0 and 1.
    known = {a: np.array([0.0, 1.0]) for a in carry if _is_index(a)}
    updates = [b for a, b in zip(carry, body.outvars, strict=False) if a in known]
    places = collections.defaultdict(list)
    for one in body.eqns:
        name, kind = one.primitive.name, primitives.facts_of(one).kind
        given: list[Any] = [a.val if jaxprs.is_literal(a) else known.get(a) for a in one.invars]
        if not (found := [known[a] for a in one.invars if not jaxprs.is_literal(a) and a in known]):
            continue
        if kind in (Kind.READ, Kind.WRITE) and not jaxprs.is_literal(one.invars[0]):
            places[one.invars[0], kind].append(found[0])
        elif name in ("add", "sub") and _is_index(one.outvars[0]):
            if not any(a is None for a in given):
                known[one.outvars[0]] = getattr(operator, name)(*map(np.ravel, given))
        elif name in ("select_n", "broadcast_in_dim", "convert_element_type"):
            known[one.outvars[0]] = found[0]
    strides = [known[a][0] for a in jaxprs.variables_in(updates) & known.keys()]

    def is_read_back(a: Atom) -> bool:
        cases = itertools.product(places[a, Kind.READ], places[a, Kind.WRITE], strides)
        return any(read[0] + n * (read[1] - read[0]) == write[0] for read, write, n in cases)

    return [is_read_back(a) and a.aval.ndim == 1 for a in carry]


def rings(settings: Parameters, by_row: Container[Atom]) -> list[bool]:
    """For each array of a carry, whether a scan's step writes it once, at a moving place.

    All rows must share that place, as they do in a ring buffer.
    """
    body = jaxprs.opened(jaxprs.loop_body(settings))
    _, carry, xs = jaxprs.cut(body.invars, *jaxprs.loop_counts(settings))
    if "length" not in settings:
        return [False] * len(carry)
    varying, writes = jaxprs.computed_from(body, carry + xs), {}
    for one in body.eqns:
        if primitives.facts_of(one).kind is Kind.WRITE:
            is_slice = one.primitive.name == "dynamic_update_slice"
            place = jaxprs.variables_in(one.invars[2:] if is_slice else one.invars[1:2])
            if not place.isdisjoint(varying) and not any(a in by_row for a in place):
                writes[one.outvars[0]] = one.invars[0]
    pairs = zip(carry, body.outvars, strict=False)
    return [not jaxprs.is_literal(new) and writes.get(new) is old for old, new in pairs]


def _is_index(atom: Atom) -> bool:
    return str(getattr(atom.aval, "dtype", "")).startswith("int") and atom.aval.shape in ((), (1,))


def in_groups(
    equations: Sequence[Equation], sort_of: Callable[[Equation], tuple[Hashable, int] | None]
) -> Iterator[list[Equation]]:
    """Brings together independent equations of one sort, up to the number that comes with it."""
    waiting = collections.deque(equations)
    while waiting:
        group, later = [waiting.popleft()], list[Equation]()
        sort, unknown = sort_of(group[0]), set(group[0].outvars)
        while sort and waiting and len(group) < sort[1] and len(later) < _FURTHEST:
            if waiting[0].primitive.name in _ORDERED:
                break
            own = sort_of(one := waiting.popleft())
            is_ready = unknown.isdisjoint(jaxprs.variables_in(one.invars))
            if is_ready and not own:
                yield [one]
            else:
                (group if is_ready and own == sort else later).append(one)
                unknown.update(one.outvars)
        waiting.extendleft(reversed(later))
        yield group
