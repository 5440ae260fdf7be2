"""Reads a step's jaxpr into a graph. What it cannot prove to keep rows apart, it refuses."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jseq._src.core import dtypes
from jseq._src.core.checks import Shape
from jseq._src.jax_utils import axes as jaxpr_axes
from jseq._src.jax_utils import expansions, fingerprints, jaxprs, primitives
from jseq._src.jax_utils.primitives import Kind
from jseq._src.rowir import outside
from jseq._src.rowir.graph import MOST_WIDTH, Graph, Ids, check_width, ids_of
from jseq._src.rowir.nodes import Ref
from jseq._src.rowir.obstacles import MIXES_ROWS, UNKNOWN, Obstacle, Unsupported
from jseq._src.rowir.operations import INT, Op, held_as
from jseq._src.rowir.rules import dot_general, elementwise, indexing, layouts, reductions
from jseq._src.rowir.rules.layouts import of_one_row
from jseq._src.rowir.values import (
    Axes,
    Outside,
    Refused,
    Rowwise,
    Scattered,
    Supplied,
    Total,
    Value,
    constant,
)

_WITH_RULES = (
    elementwise.NAMES | layouts.NAMES | reductions.NAMES | indexing.NAMES | {"dot_general"}
)
DTYPES = tuple(map(np.dtype, ("f4", "?", "i4", "i2", "i1", "u4", "u2", "u1"))) + dtypes.HALF
# These only move or cast values, so a float64 operand may be rounded to float32 first. Under x64,
# `where(c, 1.0, 0.1)` has such operands.
_ONLY_MOVE = layouts.NAMES | {"convert_element_type", "select_n"}


def obstacle_in(equation: Any) -> Obstacle | None:
    """What the reader lacks for an equation, whatever its operands, apart from a call's body."""
    has_rule = (
        equation.primitive.name in _WITH_RULES
        or primitives.facts_of(equation).kind in (Kind.IDENTITY, Kind.CALL)
        or expansions.can_expand(equation)
    )
    return Obstacle.in_parameters(equation) or (
        None if has_rule else Obstacle.at(equation, UNKNOWN)
    )


class Reader:
    """Every input or result has the axes of `batch`, and then one more.

    With `linear_rules`, cotangents are known to be used only linearly, as they are unless a
    `custom_vjp` makes them.
    """

    def __init__(self, batch: Shape, linear_rules: bool = True) -> None:
        self.graph = Graph()
        self.batch, self.linear_rules = batch, linear_rules
        self._axes = tuple(axis for axis, size in enumerate(batch) if size > 1)
        self._rows = tuple(batch[axis] for axis in self._axes)
        self._products = dot_general.ProductReader(self.graph)

    def as_array(self, ref: Ref) -> Rowwise:
        return Rowwise(ids_of(ref).reshape(*(1 for _ in self.batch), ref.width), self._axes)

    def as_pieces(self, value: Value, dtype: Any) -> tuple[Ref, ...] | Refused:
        """A result that each row has."""
        if isinstance(value, Outside) and value.mixes:
            return Refused((value.mixes,))
        if isinstance(value, Refused):
            return value
        try:
            return tuple(self.graph.pieces(self._ids(value, self._axes, dtype)))
        except Unsupported as error:
            return Refused.because(f"a result {error}")

    def as_total(self, value: Value, shape: Shape) -> Outside | Refused:
        """A parameter's gradient."""
        if isinstance(value, Outside) and not (
            value.mixes or self.linear_rules or value.number == 0
        ):
            return Refused.because(
                "a rule gives a parameter a gradient that depends on no cotangent"
            )
        try:
            return self._total(value, shape, None) if isinstance(value, Rowwise) else value
        except Unsupported as error:
            return Refused.because(f"a result {error}")

    def call(self, jaxpr: Any, arguments: list[Value], of_rows: Sequence[bool]) -> list[Value]:
        """`of_rows` says of each result whether each row has its own, and not only their sum."""
        constants = [Outside(a.shape, lambda a=a: a) for a in getattr(jaxpr, "consts", ())]
        jaxpr = jaxprs.opened(jaxpr)
        values = dict(zip((*jaxpr.constvars, *jaxpr.invars), constants + arguments, strict=True))

        def read(atom: Any) -> Value:
            if jaxprs.is_literal(atom):
                return constant(np.asarray(atom.val, atom.aval.dtype))
            return values[atom]

        needed = jaxprs.needed_for(jaxpr, itertools.compress(jaxpr.outvars, of_rows))
        for equation in jaxpr.eqns:
            operands = list(map(read, equation.invars))
            results = self._results(equation, operands, [var in needed for var in equation.outvars])
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _results(self, equation: Any, operands: list[Any], of_rows: list[bool]) -> list[Any]:
        name, count = jaxprs.name_of(equation), len(equation.outvars)
        kind, lacking = primitives.facts_of(equation).kind, obstacle_in(equation)
        own = [Refused((lacking,))] if lacking else []
        if name == "custom_vmap_call" and not fingerprints.is_jseqs_call(equation):
            lost = Obstacle.at(equation, "has a rule for vmap, which the kernel would lose")
            return [Refused((lost,))] * count
        if kind is Kind.CALL and not lacking:
            return self.call(jaxprs.body_of(equation), operands, of_rows)
        if branch := jaxprs.branch_for("cpu", equation):
            return self.call(branch, operands[1:], of_rows)
        if kind is Kind.IDENTITY:
            return operands
        if count == 1 and not (aval := equation.outvars[0].aval).size and aval.dtype in DTYPES:
            return [Outside(aval.shape, lambda: np.zeros(aval.shape, aval.dtype), number=0)]
        if refused := [value for value in operands if isinstance(value, Refused)]:
            return [Refused.merged(refused + own)] * count
        obstacle = next((a.mixes for a in operands if isinstance(a, Outside) and a.mixes), None)
        if not obstacle:
            if not any(isinstance(value, Rowwise) for value in operands):
                return outside.results_of(equation, operands, None)
            try:
                return self._on_rows(equation, operands, of_rows)
            except Unsupported as error:
                obstacle = Obstacle.at(equation, str(error))
        # Only a parameter's gradient can go on from here, and only if it is a sum of the steps'.
        summed = [isinstance(a, Rowwise) or bool(a.mixes) for a in operands]
        if all(self._is_linear(a) for a in operands if isinstance(a, Rowwise)) and (
            outside.commutes_with_sums(equation, summed, operands, self.linear_rules)
        ):
            try:
                totals = [
                    self._total(a, atom.aval.shape, obstacle) if isinstance(a, Rowwise) else a
                    for a, atom in zip(operands, equation.invars, strict=True)
                ]
                return outside.results_of(equation, totals, obstacle)
            except Unsupported:
                pass
        return [Refused.merged([Refused((obstacle,)), *own])] * count

    def _is_linear(self, value: Rowwise) -> bool:
        return any(self.graph.nodes[n].linear for n in np.unique(value.ids // MOST_WIDTH))

    def _total(
        self, value: Rowwise, shape: Shape, mixes: Obstacle | None, by_row: bool = True
    ) -> Outside:
        """The sum over time. Unless `by_row`, also over the rows, whose axes get size 1."""
        pieces, width = tuple(self.graph.pieces(value.ids)), value.ids.size
        if not (by_row and self._rows):
            total = Outside((width,), total=Total(pieces, False), mixes=mixes)
            return total.then(lambda a: a.reshape(value.ids.shape), value.ids.shape)
        total = Outside((*self.batch, width), total=Total(pieces, True), mixes=mixes)
        features = [size for axis, size in enumerate(shape) if axis not in value.axes]
        leading = range(len(self._rows))
        return total.then(
            lambda a: jnp.moveaxis(a.reshape(*self._rows, *features), leading, value.axes), shape
        )

    def _ids(self, value: Rowwise | Outside, axes: Axes, dtype: Any) -> Ids:
        """The ids of an operand that is to have the batch on `axes`, or to be a scalar."""
        if isinstance(value, Rowwise):
            if value.axes != axes:
                raise Unsupported(MIXES_ROWS)
            return value.ids
        shape, held = value.shape, held_as(dtype)
        axes = axes if shape else ()
        if value.number is not None:
            number = elementwise.constant(self.graph, value.number, dtype)
            return np.broadcast_to(number, of_one_row(shape, axes))
        if jnp.issubdtype(dtype, jnp.integer) and dtype not in DTYPES:
            raise Unsupported(f"computes in {dtype}")
        kept = tuple(1 if axis in value.level else size for axis, size in enumerate(shape))
        features = of_one_row(kept, axes)
        width = math.prod(features)

        def distinct(a: Any) -> Any:
            return lax.slice(jnp.asarray(a), [0] * len(kept), kept).astype(held)

        def for_each_row(a: Any) -> Any:
            a = jnp.moveaxis(distinct(a), axes, range(len(axes)))
            return jnp.broadcast_to(a, (*self._rows, *a.shape[len(axes) :])).reshape(wide)

        if kept == features:
            vector = Supplied((value, ()), value.then(lambda a: distinct(a).ravel(), (width,)))
            node = self.graph.node(Op.vector, width, (), vector, uniform=width == 1, dtype=held)
        else:
            wide = (*self.batch, width)
            table = Supplied((value, axes), value.then(for_each_row, wide))
            node = self.graph.node(Op.table, width, (), table, dtype=held)
        return np.broadcast_to(ids_of(node.whole).reshape(features), of_one_row(shape, axes))

    def _on_rows(self, equation: Any, operands: list[Any], of_rows: list[bool]) -> list[Any]:
        name, aval = equation.primitive.name, equation.outvars[0].aval
        first = next(value for value in operands if isinstance(value, Rowwise))
        if lacking := obstacle_in(equation):
            raise Unsupported(lacking.problem)
        for atom in (*equation.invars, *equation.outvars):
            _check_dtype(atom.aval.dtype, name in _ONLY_MOVE and jaxprs.is_differentiable(aval))
        if name not in _WITH_RULES:
            return self.call(expansions.jaxpr_for(equation), operands, of_rows)
        check_width(max(var.aval.size for var in equation.outvars) // math.prod(self.batch))
        if name == "dot_general":
            return [self._product(equation, operands, any(of_rows))]
        sums_rows = name == "reduce_sum" and set(first.axes) <= set(equation.params["axes"])
        if sums_rows and first.axes and self._is_linear(first):
            total = self._total(first, (), Obstacle.at(equation, MIXES_ROWS), by_row=False)
            return [total.then(lambda a: a.sum(equation.params["axes"]), aval.shape)]
        if name in reductions.NAMES:
            return [reductions.applied(self.graph, equation, first)]
        if name in indexing.NAMES:
            return [self._indexed(equation, operands, any(of_rows))]
        ids = [
            self._ids(a, first.axes, atom.aval.dtype)
            for a, atom in zip(operands, equation.invars, strict=True)
        ]
        if name in layouts.NAMES:
            return layouts.moved(equation, ids, first.axes)
        result = elementwise.applied(self.graph, equation, ids)
        return [Rowwise(np.broadcast_to(result, of_one_row(aval.shape, first.axes)), first.axes)]

    def _indexed(self, equation: Any, operands: list[Any], of_rows: bool) -> Value:
        array, updates, indices = indexing.operands_of(equation, operands)
        aval, whole = equation.outvars[0].aval, equation.invars[0].aval.shape
        is_gradient = (
            isinstance(updates, Rowwise) and isinstance(array, Outside) and array.number == 0
        )
        adds = equation.primitive.name != "scatter" and is_gradient and self._is_linear(updates)
        places = _linked_axes(equation, operands)
        is_static = equation.primitive.name.startswith("dynamic") and all(
            isinstance(a, Outside) and a.number is not None for a in indices
        )
        if adds and not is_static and (places is None if self._rows else not of_rows):
            # The gradient of a look-up in a table that the rows share.
            if self._rows and not (
                equation.primitive.name == "scatter-add" and isinstance(indices[0], Rowwise)
            ):
                raise Unsupported(MIXES_ROWS)
            atoms = indexing.operands_of(equation, equation.invars)[2]
            ids = [
                self._ids(a, getattr(a, "axes", ()), atom.aval.dtype)
                for a, atom in zip(indices, atoms, strict=True)
            ]
            at = indexing.window(self.graph, equation, whole, updates.ids.shape, ids)
            made = Scattered(
                self.graph.joined(updates.ids), indexing.positions_to_write(self.graph, at)
            )
            total = Outside((aval.size,), total=made, mixes=Obstacle.at(equation, MIXES_ROWS))
            return total.then(lambda a: a.reshape(whole), whole)
        if places is None:
            raise Unsupported(MIXES_ROWS)
        rows = [
            self._ids(a, axes, atom.aval.dtype)
            for a, axes, atom in zip(operands, places, equation.invars, strict=False)
        ]
        ids, written, index_ids = indexing.operands_of(equation, rows)
        part = of_one_row(aval.shape, places[-1]) if written is None else written.shape
        if is_static:
            result = layouts.at_constant_starts(ids, part, [a.number for a in indices], written)
        else:
            at = indexing.window(self.graph, equation, ids.shape, part, index_ids)
            if written is None:
                result = indexing.read(self.graph, equation, self.graph.joined(ids), at)
            else:
                result = indexing.written(self.graph, equation, ids, at, written)
        return Rowwise(result, places[-1])

    def _product(self, equation: Any, operands: list[Any], of_rows: bool) -> Value:
        aval, sides = equation.outvars[0].aval, dot_general.sides_of(equation)
        if not (
            jnp.issubdtype(aval.dtype, jnp.floating) and all(a.aval.size for a in equation.invars)
        ):
            raise Unsupported("has an operand that is empty, or a result that is not of floats")

        def floats(n: int, axes: Axes) -> Ids:
            dtype = equation.invars[n].aval.dtype
            ids = self._ids(operands[n], axes, dtype)
            if jnp.issubdtype(dtype, jnp.floating):
                return ids
            return elementwise.converted(self.graph, ids, dtype, aval.dtype)

        def within_rows(partners: Axes) -> Ids:
            factors = (floats(k, rows.axes if k == n else partners) for k in (0, 1))
            return self._products.within_rows(sides, *factors)

        n = int(isinstance(operands[0], Outside))
        rows, other, own, others = operands[n], operands[1 - n], sides[n], sides[1 - n]
        if isinstance(other, Rowwise) and self._is_over_rows(sides, *operands, of_rows=of_rows):
            factors = floats(0, rows.axes), floats(1, other.axes)
            mixes = Obstacle.at(equation, MIXES_ROWS)
            if dot_general.suits_outer_products(sides, *factors):
                return self._products.over_rows(equation, *factors, tuple(range(aval.ndim)), mixes)
            each_row = self._products.within_rows(sides, *factors).reshape(aval.shape)
            return self._total(Rowwise(each_row, ()), (), mixes, by_row=False)
        axes = dot_general.result_axes(sides, n, rows.axes)
        if isinstance(other, Outside) and not set(rows.axes) & set(own.paired):
            if dot_general.suits_gemm(sides, n, rows.ids, other.shape):
                if held_as(equation.invars[1 - n].aval.dtype) == INT:  # It is read as floats.
                    other = other.then(lambda a: dtypes.cast(a, aval.dtype), other.shape)
                ids = self._products.by_matrix(equation, n, floats(n, rows.axes), other)
            else:
                ids = within_rows(())
        elif set(rows.axes) <= set(own.paired):
            ids = within_rows(tuple(others.paired[own.paired.index(axis)] for axis in rows.axes))
        else:
            raise Unsupported(MIXES_ROWS)
        ids = ids.reshape(of_one_row(aval.shape, axes))
        return Rowwise(elementwise.rounded(self.graph, ids, aval.dtype), axes)

    def _is_over_rows(self, sides: Any, left: Rowwise, right: Rowwise, *, of_rows: bool) -> bool:
        if self._is_linear(left) == self._is_linear(right):
            return False
        pairs = set(zip(sides[0].summed, sides[1].summed, strict=True))
        if self._rows:
            return set(zip(left.axes, right.axes, strict=True)) <= pairs
        # A single row has no axis to go by, so it is any product that no row needs.
        return not of_rows


def _linked_axes(equation: Any, operands: list[Any]) -> list[Axes] | None:
    """Where the batch is in each operand and in the result, unless the equation mixes rows."""
    n, first = next((n, a) for n, a in enumerate(operands) if isinstance(a, Rowwise))
    links = {link[n]: link for link in jaxpr_axes.links_of(equation)}
    if not links.keys() >= set(first.axes):
        return None
    places = [[links[axis][k] for axis in first.axes] for k in range(len(operands) + 1)]
    if any(None in axes and set(axes) != {None} for axes in places):
        return None
    return [tuple(axis for axis in axes if axis is not None) for axes in places]


def _check_dtype(dtype: Any, only_moves: bool) -> None:
    """An int64 is held in 32 bits until some arithmetic could overflow them, which is refused."""
    if dtype not in (*DTYPES, np.int64) and not (dtype == np.float64 and only_moves):
        raise Unsupported(f"computes in {dtype}")
