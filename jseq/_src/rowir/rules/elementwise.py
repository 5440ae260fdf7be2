"""JAX's elementwise primitives, where they are not just one operation of the table."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jseq._src.core import dtypes
from jseq._src.rowir.graph import Graph, Ids
from jseq._src.rowir.obstacles import Unsupported
from jseq._src.rowir.operations import FLOAT, INT, OF_PRIMITIVE, Op, held_as

Each = Callable[..., Ids]  # `Graph.each`


def _floor(each: Each, x: Ids) -> Ids:
    return each(Op.sub, each(Op.round, x), each(Op.lt, x, each(Op.round, x)))


def _integer_power(each: Each, mul: Op, x: Ids, exponent: int) -> Ids | int:
    if exponent < 0:
        return each(Op.div, 1, _integer_power(each, mul, x, -exponent))
    if exponent == 0:
        return 1
    half = _integer_power(each, mul, x, exponent // 2)
    return each(mul, each(mul, half, half), x if exponent % 2 else 1)


# Of floats and booleans, and then of integers.
_RULES: dict[tuple[str, np.dtype], Callable[..., Ids]] = {
    ("add_any", FLOAT): lambda e, a, b: e(Op.add, a, b),
    ("and", FLOAT): lambda e, a, b: e(Op.mul, a, b),
    ("ceil", FLOAT): lambda e, x: e(Op.mul, _floor(e, e(Op.mul, x, -1)), -1),  # -0 keeps its sign
    ("clamp", FLOAT): lambda e, low, x, high: e(Op.min, e(Op.max, x, low), high),
    ("exp2", FLOAT): lambda e, x: e(Op.exp, e(Op.mul, x, math.log(2))),
    ("floor", FLOAT): _floor,
    ("ge", FLOAT): lambda e, a, b: e(Op.le, b, a),
    ("gt", FLOAT): lambda e, a, b: e(Op.lt, b, a),
    ("is_finite", FLOAT): lambda e, x: e(Op.lt, e(Op.abs, x), math.inf),
    ("neg", FLOAT): lambda e, x: e(Op.mul, x, -1),
    ("not", FLOAT): lambda e, x: e(Op.sub, 1, x),
    ("one_minus_square", FLOAT): lambda e, x: e(Op.mul, e(Op.add, 1, x), e(Op.sub, 1, x)),
    ("or", FLOAT): lambda e, a, b: e(Op.max, a, b),
    ("rsqrt", FLOAT): lambda e, x: e(Op.div, 1, e(Op.sqrt, x)),
    ("sign", FLOAT): lambda e, x: e(
        Op.select, e(Op.lt, 0, x), e(Op.select, e(Op.lt, x, 0), x, -1), 1
    ),
    ("square", FLOAT): lambda e, x: e(Op.mul, x, x),
    ("xor", FLOAT): lambda e, a, b: e(Op.ne, a, b),
    ("abs", INT): lambda e, x: e(Op.int_max, x, e(Op.int_sub, 0, x)),
    ("clamp", INT): lambda e, low, x, high: e(Op.int_min, e(Op.int_max, x, low), high),
    ("ge", INT): lambda e, a, b: e(Op.int_le, b, a),
    ("gt", INT): lambda e, a, b: e(Op.int_lt, b, a),
    ("neg", INT): lambda e, x: e(Op.int_sub, 0, x),
    ("not", INT): lambda e, x: e(Op.int_xor, x, -1),
    ("sign", INT): lambda e, x: e(Op.int_min, e(Op.int_max, x, -1), 1),
    ("square", INT): lambda e, x: e(Op.int_mul, x, x),
}
_SPECIAL = ("convert_element_type", "integer_pow", "round", "select_n")
NAMES = frozenset(name for name, _ in (*_RULES, *OF_PRIMITIVE)).union(_SPECIAL)
# Their results are among their operands, so they need no rounding.
_EXACT = ("clamp", "max", "min", "select_n")


def applied(graph: Graph, equation: Any, operands: list[Ids]) -> Ids:
    name, settings, dtype = equation.primitive.name, equation.params, equation.outvars[0].aval.dtype
    each, given, held = graph.each, equation.invars[0].aval.dtype, graph.dtype_of(operands[0])
    if name == "convert_element_type":
        return converted(graph, operands[0], given, dtype)
    if name == "pow" and graph.dtype_of(operands[1]) == INT:
        operands[1] = each(Op.to_float, operands[1])
    if name == "select_n":
        which, result, *cases = operands
        for n, case in enumerate(cases):
            result = each(
                Op.select, each(Op.int_lt, n, which) if held == INT else which, result, case
            )
    elif name == "integer_pow":
        mul = OF_PRIMITIVE["mul", held]
        result = each(mul, _integer_power(each, mul, operands[0], settings["y"]), 1)
    elif name == "round":
        is_even = settings["rounding_method"].name == "TO_NEAREST_EVEN"
        result = each(Op.round if is_even else Op.round_away, *operands)
    elif (name, held) in _RULES:
        result = _RULES[name, held](each, *operands)
    elif (name, held) in OF_PRIMITIVE and not (name.startswith("shift") and given != INT):
        result = each(OF_PRIMITIVE[name, held], *operands)
    else:
        raise Unsupported(f"computes in {given}")
    return (
        result
        if name in _EXACT or (name in ("abs", "neg") and held == FLOAT)
        else rounded(graph, result, dtype)
    )


def converted(graph: Graph, ids: Ids, old: np.dtype, new: np.dtype) -> Ids:
    held = held_as(old)
    if new == np.bool_:
        return ids if old == new else graph.each(OF_PRIMITIVE["ne", held], ids, 0)
    if held != held_as(new):
        if held == FLOAT and new.itemsize < 4:  # A float saturates, where an integer would wrap.
            ids = graph.each(
                Op.min, graph.each(Op.max, ids, jnp.iinfo(new).min), jnp.iinfo(new).max
            )
        if held == FLOAT and new.itemsize > 4 and old != np.bool_:
            raise Unsupported(f"computes in {new}")
        ids = graph.each(Op.to_int if held == FLOAT else Op.to_float, ids)
    return ids if old in (np.bool_, new) or new.itemsize > 4 else rounded(graph, ids, new)


def rounded(graph: Graph, ids: Ids, dtype: np.dtype) -> Ids:
    """A result that was computed in 32 bits, as `dtype` would hold it."""
    if dtype in dtypes.HALF:
        return graph.each(Op[dtype.name], ids)
    if held_as(dtype) == FLOAT or dtype == INT:
        return ids
    if (spare := 32 - 8 * dtype.itemsize) <= 0:
        raise Unsupported(f"computes in {dtype}")
    if jnp.issubdtype(dtype, jnp.unsignedinteger):
        return graph.each(Op.int_and, ids, jnp.iinfo(dtype).max)
    return graph.each(Op.shift_right, graph.each(Op.shift_left, ids, spare), spare)
