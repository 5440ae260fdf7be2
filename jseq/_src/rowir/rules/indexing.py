"""Gathers, scatters and slices whose indices are computed, as positions within a flat operand."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jseq._src.core.checks import Shape
from jseq._src.rowir.graph import Graph, Ids, ids_of
from jseq._src.rowir.nodes import Ref
from jseq._src.rowir.obstacles import Unsupported
from jseq._src.rowir.operations import Op
from jseq._src.rowir.rules import elementwise
from jseq._src.rowir.values import dense_strides

READS, WRITES = ("gather", "dynamic_slice"), ("scatter", "scatter-add", "dynamic_update_slice")
NAMES = frozenset(READS + WRITES)


class Window(NamedTuple):
    """Where each element that is read or written lies in the operand."""

    positions: Ids
    inside: Ids | None  # unless they have been clamped, whether each is within bounds


def operands_of(equation: Any, operands: Sequence[Any]) -> tuple[Any, Any, list[Any]]:
    """The array, the updates or None, and the indices."""
    name, (array, *rest) = equation.primitive.name, operands
    if name in READS:
        return array, None, rest
    return (
        (array, rest[0], rest[1:]) if name == "dynamic_update_slice" else (array, rest[1], rest[:1])
    )


def window(graph: Graph, equation: Any, whole: Shape, part: Shape, indices: list[Ids]) -> Window:
    """`whole` and `part` are a row's shapes of the operand and of what is read or written."""
    atoms = operands_of(equation, equation.invars)[2]
    indices = [
        elementwise.as_index(graph, ids, atom.aval.dtype)
        for ids, atom in zip(indices, atoms, strict=True)
    ]
    if equation.primitive.name.startswith("dynamic"):
        spans = {axis: axis for axis in range(len(whole))}
        return _window(graph, whole, part, spans, {}, dict(enumerate(indices)), clamps=True)
    numbers, mode = equation.params["dimension_numbers"], equation.params["mode"]
    # The two kinds of dimension numbers have the same fields, under other names.
    window_axes, collapsed, indexed, paired, partners = numbers
    if mode.name not in ("CLIP", "FILL_OR_DROP", "PROMISE_IN_BOUNDS"):
        raise Unsupported(f"has the mode {mode.name}")
    is_read = equation.primitive.name in READS
    clamps = mode.name == "CLIP" or (is_read and mode.name != "FILL_OR_DROP")
    spanned = [axis for axis in range(len(whole)) if axis not in (*collapsed, *paired)]
    of_indices = [axis for axis in range(len(part)) if axis not in window_axes]
    batched = {axis: of_indices[n] for axis, n in zip(paired, partners, strict=True)}
    starts = {
        axis: np.expand_dims(indices[0][..., n], window_axes) for n, axis in enumerate(indexed)
    }
    return _window(
        graph, whole, part, dict(zip(spanned, window_axes, strict=True)), batched, starts, clamps
    )


def _window(
    graph: Graph,
    whole: Shape,
    part: Shape,
    spanned: Mapping[int, int],
    batched: Mapping[int, int],
    starts: Mapping[int, Ids],
    clamps: bool,
) -> Window:
    """`spanned` and `batched` map axes of the operand to those of the part that run along them."""
    strides, grid, each = dense_strides(whole), np.indices(part, sparse=True), graph.each
    along = {**spanned, **batched}
    base = sum((grid[n] * strides[axis] for axis, n in along.items()), np.zeros(part, int))
    offsets, checks = [], []
    for axis, start in starts.items():
        last = whole[axis] - (part[spanned[axis]] if axis in spanned else 1)
        if last or not clamps:
            clamped = each(Op.int_min, each(Op.int_max, start, 0), last)
            offsets.append(each(Op.int_mul, clamped, strides[axis]))
            checks.append(each(Op.int_eq, clamped, start))
    positions = graph.folded(Op.int_add, [*offsets, graph.integers(base)])
    return Window(positions, graph.folded(Op.mul, checks) if checks and not clamps else None)


def read(graph: Graph, equation: Any, array: Ref, at: Window) -> Ids:
    taken = graph.node(Op.take, at.positions.size, [array, graph.joined(at.positions)])
    ids = ids_of(taken.whole).reshape(at.positions.shape)
    if at.inside is None:
        return ids
    dtype = equation.outvars[0].aval.dtype
    filler = elementwise.constant(graph, float(dtype.type(equation.params["fill_value"])), dtype)
    return graph.each(Op.select, at.inside, filler, ids)


def positions_to_write(graph: Graph, at: Window) -> Ref:
    return graph.joined(
        at.positions if at.inside is None else graph.each(Op.select, at.inside, -1, at.positions)
    )


def written(graph: Graph, equation: Any, array: Ids, at: Window, updates: Ids) -> Ids:
    op = Op.put_add if equation.primitive.name == "scatter-add" else Op.put
    if op is Op.put_add and equation.outvars[0].aval.dtype != np.float32:
        raise Unsupported(f"computes in {equation.outvars[0].aval.dtype}")
    operands = [graph.joined(array), positions_to_write(graph, at), graph.joined(updates)]
    return ids_of(graph.node(op, array.size, operands).whole).reshape(array.shape)
