"""Reductions and running totals along the axes of one row."""

import math
from typing import Any

import numpy as np

from jseq._src.rowir.graph import Graph, Ids
from jseq._src.rowir.obstacles import MIXES_ROWS, Unsupported
from jseq._src.rowir.operations import FLOAT, OF_PRIMITIVE, Op
from jseq._src.rowir.rules.elementwise import UNSIGNED, rounded
from jseq._src.rowir.values import Rowwise

# The elementwise primitive that each repeats.
_REDUCTIONS = {"reduce_sum": "add", "reduce_prod": "mul", "reduce_max": "max", "reduce_min": "min"}
_OF_BOOLEANS = {"reduce_or": "max", "reduce_and": "min"}
_RUNNING = {"cumsum": "add", "cumprod": "mul", "cummax": "max", "cummin": "min"}
NAMES = frozenset((*_REDUCTIONS, *_OF_BOOLEANS, *_RUNNING, "argmax", "argmin"))


def applied(graph: Graph, equation: Any, operand: Rowwise) -> Rowwise:
    name, settings, dtype = equation.primitive.name, equation.params, equation.outvars[0].aval.dtype
    reduced = sorted(settings["axes"]) if "axes" in settings else [settings["axis"]]
    if set(reduced) & set(operand.axes):
        raise Unsupported(MIXES_ROWS)
    ids, held = operand.ids, graph.dtype_of(operand.ids)
    if held != FLOAT and (name in _OF_BOOLEANS or name.startswith("arg")):
        raise Unsupported("has an operand of integers")
    if equation.invars[0].aval.dtype == UNSIGNED and name.endswith(("max", "min")):
        raise Unsupported(f"computes in {UNSIGNED}")
    if name.startswith("arg") and ids.shape[reduced[0]] - 1 > np.iinfo(dtype).max:
        raise Unsupported(f"has more places than {dtype} can number")
    is_exact = name.endswith(("max", "min"))  # Its result is one of its operands.
    if name in _RUNNING:
        ids = np.moveaxis(ids, reduced[0], -1)
        ids = _running(graph, OF_PRIMITIVE[_RUNNING[name], held], ids, settings["reverse"])
        ids = np.moveaxis(ids, -1, reduced[0])
        return Rowwise(ids if is_exact else rounded(graph, ids, dtype), operand.axes)
    kept = [axis for axis in range(ids.ndim) if axis not in reduced]
    shape = [ids.shape[axis] for axis in kept]
    ids = ids.transpose(*kept, *reduced).reshape(math.prod(shape), -1)
    if name.startswith("arg"):
        ids = graph.strided(
            Op.fold_argmax, graph.each(Op.mul, ids, -1) if name == "argmin" else ids
        )
    else:
        op = OF_PRIMITIVE[(_REDUCTIONS | _OF_BOOLEANS)[name], held]
        ids = graph.reduced(op, ids)
        ids = ids if is_exact else rounded(graph, ids, dtype)
    return Rowwise(ids.reshape(shape), tuple(map(kept.index, operand.axes)))


def _running(graph: Graph, op: Op, ids: Ids, reverse: bool) -> Ids:
    """Along the last axis, by doubling: each round takes in what lies twice as far back."""
    reach = 1
    while reach < ids.shape[-1]:
        joined = graph.each(op, ids[..., :-reach], ids[..., reach:])
        parts = [joined, ids[..., -reach:]] if reverse else [ids[..., :reach], joined]
        ids = np.concatenate(parts, -1)
        ids, reach = graph.dense(ids), 2 * reach
    return ids
