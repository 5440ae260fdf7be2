"""Reads a step's jaxpr into a graph. What it cannot prove to keep rows apart, it refuses."""

import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jseq._src.core import dtypes
from jseq._src.core.checks import Shape
from jseq._src.rowir.graph import MOST_WIDTH, Graph, Ids, Ref, Unsupported, check_width, ids_of
from jseq._src.rowir.rules import dot_general, elementwise, layouts
from jseq._src.rowir.rules.layouts import MIXES_ROWS, of_one_row
from jseq._src.rowir.values import Axes, Outside, Refused, Rowwise, Total, Value, constant

_CALLS = ("jit", "pjit", "closed_call", "core_call", "checkpoint", "remat2")
_CALLS_WITH_RULES = ("custom_jvp_call", "custom_vjp_call", "custom_vmap_call")
_REDUCTIONS = {
    "reduce_sum": ("sum", "add"),
    "reduce_max": ("greatest", "max"),
    "reduce_min": ("least", "min"),
    "reduce_or": ("greatest", "max"),
    "reduce_and": ("least", "min"),
}
_ON_ROWS = {
    *elementwise.NAMES,
    *layouts.NAMES,
    *_REDUCTIONS,
    "dot_general",
    "dynamic_slice",
    "dynamic_update_slice",
}
# What may as well round a float64 before as after. With x64, `where(c, 1.0, 0.1)` is of those.
_ONLY_MOVE = layouts.NAMES | {"convert_element_type", "select_n"}
# What gives the same on a sum over time as it does summed over time, whatever the operands.
_LINEAR = (layouts.NAMES - {"pad"}) | {"add_any", "convert_element_type", "neg", "reduce_sum"}


class Reader:
    """Every float input or result has the axes of `batch`, and then one more.

    With `linear_rules`, cotangents are known to be used only linearly, as they are unless a
    `custom_vjp` makes them.
    """

    def __init__(self, batch: Shape, linear_rules: bool = True) -> None:
        self.graph = Graph()
        self.batch, self.linear_rules = batch, linear_rules
        self._axes = tuple(axis for axis, size in enumerate(batch) if size > 1)
        self._rows = tuple(batch[axis] for axis in self._axes)
        self._products = dot_general.Products(self.graph)

    def as_array(self, ref: Ref) -> Rowwise:
        return Rowwise(ids_of(ref).reshape(*(1 for _ in self.batch), ref.width), self._axes)

    def as_pieces(self, value: Value) -> tuple[Ref, ...] | Refused:
        """A result that each row has."""
        if isinstance(value, Outside) and value.mixes:
            return Refused(value.mixes)
        if isinstance(value, Refused):
            return value
        try:
            return tuple(self.graph.pieces(self._ids(value, self._axes)))
        except Unsupported as error:
            return Refused(f"a result {error}")

    def as_total(self, value: Value, shape: Shape) -> Outside | Refused:
        """A parameter's gradient."""
        if isinstance(value, Outside) and not (
            value.mixes or self.linear_rules or value.number == 0
        ):
            return Refused("a rule gives a parameter a gradient that depends on no cotangent")
        try:
            return self._total(value, shape, "") if isinstance(value, Rowwise) else value
        except Unsupported as error:
            return Refused(f"a result {error}")

    def call(self, jaxpr: Any, arguments: list[Value], of_rows: Sequence[bool]) -> list[Value]:
        """`of_rows` says of each result whether each row has its own, and not only their sum."""
        constants = [Outside(a.shape, lambda a=a: a) for a in getattr(jaxpr, "consts", ())]
        jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
        values = dict(zip((*jaxpr.constvars, *jaxpr.invars), constants + arguments, strict=True))

        def read(atom: Any) -> Value:
            if hasattr(atom, "val"):  # a literal
                return constant(np.asarray(atom.val, atom.aval.dtype))
            return values[atom]

        needed = _needed_for(jaxpr, of_rows)
        for equation in jaxpr.eqns:
            operands = list(map(read, equation.invars))
            results = self._results(equation, operands, [var in needed for var in equation.outvars])
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _results(self, equation: Any, operands: list[Any], of_rows: list[bool]) -> list[Any]:
        name, settings, count = equation.primitive.name, equation.params, len(equation.outvars)
        if name in _CALLS or name in _CALLS_WITH_RULES:
            (called,) = (settings[k] for k in ("jaxpr", "call_jaxpr", "call") if k in settings)
            return self.call(called, operands, of_rows)
        if name == "cond" and (platforms := settings.get("branches_platforms")):
            # A branch that names no platform comes last.
            for names, branch in zip(platforms, settings["branches"], strict=True):
                if names is None or "cpu" in names:
                    return self.call(branch, operands[1:], of_rows)
        if name in layouts.IDENTITIES:
            return operands
        if refused := [value for value in operands if isinstance(value, Refused)]:
            return refused[:1] * count
        reason = next((a.mixes for a in operands if isinstance(a, Outside) and a.mixes), None)
        if not reason:
            if not any(isinstance(value, Rowwise) for value in operands):
                return _outside(equation, operands, None)
            try:
                return self._on_rows(equation, operands, any(of_rows))
            except Unsupported as error:
                reason = f"{name} {error}"
        # Only a parameter's gradient can go on from here, and only if it is a sum of the steps'.
        if not self._commutes_with_sums(equation, operands):
            return [Refused(reason)] * count
        try:
            totals = [
                self._total(a, atom.aval.shape, reason) if isinstance(a, Rowwise) else a
                for a, atom in zip(operands, equation.invars, strict=True)
            ]
        except Unsupported:
            return [Refused(reason)] * count
        return _outside(equation, totals, reason)

    def _commutes_with_sums(self, equation: Any, operands: list[Any]) -> bool:
        if not all(self._is_linear(value) for value in operands if isinstance(value, Rowwise)):
            return False
        fixed = [value for value in operands if isinstance(value, Outside) and not value.mixes]
        name = equation.primitive.name
        if self.linear_rules or (name in ("mul", "dot_general") and fixed):
            return True
        if name == "div":
            return any(operands[1] is value for value in fixed)
        return (name in _LINEAR or name == "pad") and all(value.number == 0 for value in fixed)

    def _is_linear(self, value: Rowwise) -> bool:
        return any(self.graph.nodes[n].linear for n in np.unique(value.ids // MOST_WIDTH))

    def _total(self, value: Rowwise, shape: Shape, reason: str, by_row: bool = True) -> Outside:
        """The sum over time. Unless `by_row`, also over the rows, whose axes get size 1."""
        pieces, width = tuple(self.graph.pieces(value.ids)), value.ids.size
        if not (by_row and self._rows):
            total = Outside((width,), total=Total(pieces, False), mixes=reason)
            return total.then(lambda a: a.reshape(value.ids.shape), value.ids.shape)
        total = Outside((*self.batch, width), total=Total(pieces, True), mixes=reason)
        features = [size for axis, size in enumerate(shape) if axis not in value.axes]
        leading = range(len(self._rows))
        return total.then(
            lambda a: jnp.moveaxis(a.reshape(*self._rows, *features), leading, value.axes), shape
        )

    def _ids(self, value: Rowwise | Outside, axes: Axes) -> Ids:
        """Those of an operand that is to have the batch on `axes`, or to be a scalar."""
        if isinstance(value, Rowwise):
            if value.axes != axes:
                raise Unsupported(MIXES_ROWS)
            return value.ids
        shape = value.shape
        axes = axes if shape else ()
        if value.number is not None:
            return np.broadcast_to(self.graph.number(value.number), of_one_row(shape, axes))
        kept = tuple(1 if axis in value.level else size for axis, size in enumerate(shape))
        features = of_one_row(kept, axes)
        width = math.prod(features)

        def distinct(a: Any) -> Any:
            return lax.slice(jnp.asarray(a), [0] * len(kept), kept).astype(np.float32)

        def for_each_row(a: Any) -> Any:
            a = jnp.moveaxis(distinct(a), axes, range(len(axes)))
            return jnp.broadcast_to(a, (*self._rows, *a.shape[len(axes) :])).reshape(wide)

        if kept == features:
            vector = value.then(lambda a: distinct(a).ravel(), (width,))
            node = self.graph.node(
                "vector", width, detail=_Made(value, (), vector), uniform=width == 1
            )
        else:
            wide = (*self.batch, width)
            node = self.graph.node(
                "table", width, detail=_Made(value, axes, value.then(for_each_row, wide))
            )
        return np.broadcast_to(ids_of(node.whole).reshape(features), of_one_row(shape, axes))

    def _on_rows(self, equation: Any, operands: list[Any], of_rows: bool) -> list[Any]:
        name, settings = equation.primitive.name, equation.params
        first = next(value for value in operands if isinstance(value, Rowwise))
        if name not in _ON_ROWS:
            raise Unsupported("is not among the kernel's operations")
        for atom in (*equation.invars, *equation.outvars):
            _check_dtype(atom.aval.dtype, name)
        check_width(max(var.aval.size for var in equation.outvars) // math.prod(self.batch))
        if name == "dot_general":
            return [self._product(equation, operands, of_rows)]
        if name == "dynamic_slice":
            return [layouts.dynamic_slice(equation, operands[0], operands[1:])]
        if name in _REDUCTIONS:
            return [self._reduction(equation, first, tuple(settings["axes"]))]
        axes = first.axes
        if name == "dynamic_update_slice":
            whole, part = (self._ids(value, axes) for value in operands[:2])
            return [layouts.updated(equation, whole, part, operands[2:], axes)]
        ids = [self._ids(value, axes) for value in operands]
        if name in layouts.NAMES:
            return layouts.moved(equation, ids, axes)
        shape = of_one_row(equation.outvars[0].aval.shape, axes)
        return [
            Rowwise(np.broadcast_to(elementwise.applied(self.graph, equation, ids), shape), axes)
        ]

    def _reduction(self, equation: Any, operand: Rowwise, reduced: Axes) -> Value:
        name, aval = equation.primitive.name, equation.outvars[0].aval
        if jnp.issubdtype(aval.dtype, jnp.integer):
            raise Unsupported("computes with integers")
        if set(reduced) & set(operand.axes):
            if (
                name != "reduce_sum"
                or set(operand.axes) - set(reduced)
                or not self._is_linear(operand)
            ):
                raise Unsupported(MIXES_ROWS)
            total = self._total(operand, (), f"{name} {MIXES_ROWS}", by_row=False)
            return total.then(lambda a: a.sum(reduced).astype(aval.dtype), aval.shape)
        kept = [axis for axis in range(operand.ids.ndim) if axis not in reduced]
        axes = tuple(map(kept.index, operand.axes))
        shape = of_one_row(aval.shape, axes)
        if not operand.ids.size:
            raise Unsupported("has an empty operand")
        ids = operand.ids.transpose(*kept, *sorted(reduced)).reshape(math.prod(shape), -1)
        ids = self.graph.reduced(*_REDUCTIONS[name], ids).reshape(shape)
        return Rowwise(elementwise.rounded(self.graph, ids, aval.dtype), axes)

    def _product(self, equation: Any, operands: list[Any], of_rows: bool) -> Value:
        aval, sides = equation.outvars[0].aval, dot_general.sides_of(equation)
        avals = [atom.aval for atom in equation.invars]
        if not all(jnp.issubdtype(a.dtype, jnp.floating) and a.size for a in (*avals, aval)):
            raise Unsupported("has an operand that is empty, or not of floats")
        if not isinstance(equation.params["precision"], tuple | None):
            raise Unsupported("names an algorithm")
        n = isinstance(operands[0], Outside)
        rows, other, own, others = operands[n], operands[1 - n], sides[n], sides[1 - n]
        if isinstance(other, Rowwise) and self._is_over_rows(sides, *operands, of_rows=of_rows):
            reason = f"dot_general {MIXES_ROWS}"
            order = tuple(range(aval.ndim))
            return self._products.over_rows(equation, rows.ids, other.ids, order, reason)
        axes = dot_general.result_axes(sides, n, rows.axes)
        if isinstance(other, Outside) and not set(rows.axes) & set(own.paired):
            ids = self._products.by_matrix(sides, n, rows, other)
        elif set(rows.axes) <= set(own.paired):
            partners = tuple(others.paired[own.paired.index(axis)] for axis in rows.axes)
            both = rows.ids, self._ids(other, partners)
            ids = self._products.within_rows(sides, both[n], both[1 - n])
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
        # A single row has no axis to go by, so it is any outer product that no row needs.
        summed = [left.ids.shape[axis] for axis in sides[0].summed]
        return not of_rows and (1 in summed or not (summed or sides[0].paired))


class _Made:
    """The `detail` of a node that `array` supplies. It is equal for one value used in one way."""

    def __init__(self, source: Outside, axes: Axes, array: Outside) -> None:
        self.key, self.array = (source, axes), array

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Made) and self.key == other.key


def _needed_for(jaxpr: Any, chosen: Sequence[bool]) -> set[Any]:
    """The variables that the chosen results are computed from."""

    def variables(atoms: Iterable[Any]) -> set[Any]:
        return {atom for atom in atoms if not hasattr(atom, "val")}

    needed = variables(itertools.compress(jaxpr.outvars, chosen))
    for equation in reversed(jaxpr.eqns):
        if not needed.isdisjoint(equation.outvars):
            needed |= variables(equation.invars)
    return needed


def _check_dtype(dtype: Any, name: str) -> None:
    if dtype == np.float64 and name in _ONLY_MOVE:
        return
    if not (dtype in (np.float32, bool, *dtypes.HALF) or jnp.issubdtype(dtype, jnp.integer)):
        raise Unsupported(f"computes in {dtype}")


def _outside(equation: Any, operands: list[Outside], mixes: str | None) -> list[Outside]:
    """The results of an equation that XLA is to run, with what is known of them."""
    name, settings, first = equation.primitive.name, equation.params, next(iter(operands), None)
    if name == "transpose" and first and first.permuted:
        return [first.permuted(settings["permutation"])]
    dtypes = [atom.aval.dtype for atom in equation.invars]
    if name == "convert_element_type" and dtypes[0] == settings["new_dtype"]:
        return operands

    def bind(*arrays: Any) -> Any:
        if mixes:  # Totals are made in float32.
            arrays = tuple(
                a if a.dtype == t else a.astype(t) for a, t in zip(arrays, dtypes, strict=True)
            )
        with equation.ctx.manager:
            results = equation.primitive.bind(*arrays, **settings)
        return results if equation.primitive.multiple_results else [results]

    together = Outside((), bind, tuple(operands), mixes=mixes)
    results = [
        together.then(operator.itemgetter(n), getattr(var.aval, "shape", ()))
        for n, var in enumerate(equation.outvars)
    ]
    if mixes or not first:
        return results
    for result, view in zip(results, layouts.views(equation, first), strict=True):
        result.view = view
    result, every = results[0], frozenset(range(len(results[0].shape)))
    if name == "broadcast_in_dim":
        kept = enumerate(settings["broadcast_dimensions"])
        result.level = every - {new for old, new in kept if old not in _level(first)}
        result.number = first.number
    elif name in elementwise.NAMES:
        result.level = every.intersection(*(_level(a) for a in operands if a.shape))
        if name == "convert_element_type" and first.number is not None:
            result.number = _converted(first.number, settings["new_dtype"])
    return results


def _level(value: Outside) -> frozenset[int]:
    return value.level | {axis for axis, size in enumerate(value.shape) if size == 1}


def _converted(number: float, dtype: Any) -> float | None:
    """None where the two kinds of conversion might differ."""
    if jnp.issubdtype(dtype, jnp.floating) or (
        jnp.issubdtype(dtype, jnp.integer) and number in range(128)
    ):
        with np.errstate(over="ignore"):
            return float(np.asarray(number).astype(dtype))
    return None
