"""JAX's elementwise primitives, where they are not just one operation of the table."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jseq._src.core import dtypes
from jseq._src.rowir.graph import Graph, Ids
from jseq._src.rowir.obstacles import Unsupported
from jseq._src.rowir.operations import FLOAT, INT, OF_PRIMITIVE, Op, held_as

UNSIGNED, _SIGN_BIT = np.dtype(np.uint32), -(2**31)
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


def _polynomial(each: Each, x: Ids, *coefficients: Ids) -> Ids:
    """By Horner's rule. The coefficients start with the constant."""
    return functools.reduce(
        lambda total, term: each(Op.add, each(Op.mul, total, x), term), coefficients[::-1]
    )


def _rank(each: Each, x: Ids) -> Ids:
    """An integer that orders floats as a sort does, with -0 before +0, and NaN by its sign."""
    bits = each(Op.as_int, x)
    return each(Op.int_xor, bits, each(Op.int_and, each(Op.shift_right, bits, 31), ~_SIGN_BIT))


def _shifted_in_zeros(each: Each, x: Ids, count: Ids | int) -> Ids:
    """The arithmetic shift, less its copies of the sign bit."""
    kept = each(Op.int_sub, each(Op.shift_left, 1, each(Op.int_sub, 32, count)), 1)
    is_whole = each(Op.int_ne, each(Op.int_and, count, -32), 0)
    return each(Op.select, is_whole, each(Op.int_and, each(Op.shift_right, x, count), kept), 0)


# Of floats and booleans, and then of integers.
_RULES: dict[tuple[str, np.dtype], Callable[..., Ids]] = {
    ("add_any", FLOAT): lambda e, a, b: e(Op.add, a, b),
    ("and", FLOAT): lambda e, a, b: e(Op.mul, a, b),
    ("ceil", FLOAT): lambda e, x: e(Op.mul, _floor(e, e(Op.mul, x, -1)), -1),  # -0 keeps its sign
    ("clamp", FLOAT): lambda e, low, x, high: e(Op.min, e(Op.max, x, low), high),
    ("eq_to", FLOAT): lambda e, a, b: e(Op.int_eq, _rank(e, a), _rank(e, b)),
    ("floor", FLOAT): _floor,
    ("fmuladd", FLOAT): lambda e, a, b, c: e(Op.add, e(Op.mul, a, b), c),
    ("ge", FLOAT): lambda e, a, b: e(Op.le, b, a),
    ("gt", FLOAT): lambda e, a, b: e(Op.lt, b, a),
    ("is_finite", FLOAT): lambda e, x: e(Op.lt, e(Op.abs, x), math.inf),
    ("le_to", FLOAT): lambda e, a, b: e(Op.int_le, _rank(e, a), _rank(e, b)),
    ("lt_to", FLOAT): lambda e, a, b: e(Op.int_lt, _rank(e, a), _rank(e, b)),
    ("neg", FLOAT): lambda e, x: e(Op.mul, x, -1),
    ("not", FLOAT): lambda e, x: e(Op.sub, 1, x),
    ("one_minus_square", FLOAT): lambda e, x: e(Op.mul, e(Op.add, 1, x), e(Op.sub, 1, x)),
    ("or", FLOAT): lambda e, a, b: e(Op.max, a, b),
    ("polynomial", FLOAT): _polynomial,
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
    ("le_to", INT): lambda e, a, b: e(Op.int_le, a, b),
    ("lt_to", INT): lambda e, a, b: e(Op.int_lt, a, b),
    ("neg", INT): lambda e, x: e(Op.int_sub, 0, x),
    ("not", INT): lambda e, x: e(Op.int_xor, x, -1),
    ("shift_right_logical", INT): _shifted_in_zeros,
    ("sign", INT): lambda e, x: e(Op.int_min, e(Op.int_max, x, -1), 1),
    ("square", INT): lambda e, x: e(Op.int_mul, x, x),
}
_SPECIAL = ("bitcast_convert_type", "convert_element_type", "integer_pow", "round", "select_n")
NAMES = frozenset(name for name, _ in (*_RULES, *OF_PRIMITIVE)).union(_SPECIAL)
# Their results are among their operands, so they need no rounding.
_EXACT = ("clamp", "max", "min", "select_n")
# A uint32 is held as the int32 with its bits. These do not mind that, and the next only compare.
_SIGNLESS = ("add", "and", "eq", "mul", "ne", "neg", "not", "or", "shift_left", "sub", "xor")
_BY_ORDER = ("clamp", "ge", "gt", "le", "le_to", "lt", "lt_to", "max", "min")


def applied(graph: Graph, equation: Any, operands: list[Ids]) -> Ids:
    name, settings, dtype = equation.primitive.name, equation.params, equation.outvars[0].aval.dtype
    each, types = graph.each, [atom.aval.dtype for atom in equation.invars]
    if name == "convert_element_type":
        return converted(graph, operands[0], types[0], dtype)
    if name == "bitcast_convert_type":
        return _reinterpreted(graph, operands[0], types[0], dtype)
    if name == "mul" and settings.get("out_dtype") is not None:
        operands = [converted(graph, a, t, dtype) for a, t in zip(operands, types, strict=True)]
        types = [dtype, dtype]
    if name == "pow" and held_as(types[1]) == INT:
        operands[1] = converted(graph, operands[1], types[1], FLOAT)
    given, held = types[0], held_as(types[0])
    if given == UNSIGNED and name not in (*_SIGNLESS, "shift_right_logical"):
        return _unsigned(graph, name, operands)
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
    elif name.startswith("shift") and given.itemsize != 4:
        raise Unsupported(f"computes in {given}")
    else:
        result = _by_rule(each, name, given, operands)
    is_exact = name in _EXACT or (name in ("abs", "neg") and held == FLOAT)
    return result if is_exact else rounded(graph, result, dtype)


def _by_rule(each: Each, name: str, dtype: np.dtype, operands: list[Ids]) -> Ids:
    if rule := _RULES.get((name, held_as(dtype))):
        return rule(each, *operands)
    if op := OF_PRIMITIVE.get((name, held_as(dtype))):
        return each(op, *operands)
    raise Unsupported(f"computes in {dtype}")


def _unsigned(graph: Graph, name: str, operands: list[Ids]) -> Ids:
    """What else a binary search does with uint32."""
    if name in _BY_ORDER:  # With the top bit flipped, the signed order is the unsigned one.
        flipped = [graph.each(Op.int_xor, a, _SIGN_BIT) for a in operands]
        result = _by_rule(graph.each, name, INT, flipped)
        return graph.each(Op.int_xor, result, _SIGN_BIT) if name in _EXACT else result
    divisor = int(graph.number_in(operands[-1]) or 0)
    if name == "div" and divisor > 0 and divisor.bit_count() == 1:
        return _shifted_in_zeros(graph.each, operands[0], divisor.bit_length() - 1)
    raise Unsupported(f"computes in {UNSIGNED}")


def as_index(graph: Graph, ids: Ids, dtype: np.dtype) -> Ids:
    """A uint32 that int32 cannot hold is past the end of any array."""
    if dtype != UNSIGNED:
        return ids
    return graph.each(Op.select, graph.each(Op.int_lt, ids, 0), ids, ~_SIGN_BIT)


def _reinterpreted(graph: Graph, ids: Ids, old: np.dtype, new: np.dtype) -> Ids:
    if other := next((t for t in (old, new) if t.itemsize != 4), None):
        raise Unsupported(f"computes in {other}")
    if held_as(old) == held_as(new):
        return ids
    return graph.each(Op.as_int if old == FLOAT else Op.as_float, ids)


def converted(graph: Graph, ids: Ids, old: np.dtype, new: np.dtype) -> Ids:
    held = held_as(old)
    if new == np.bool_:
        return ids if old == new else graph.each(OF_PRIMITIVE["ne", held], ids, 0)
    if old == UNSIGNED and held_as(new) == FLOAT:  # Each half is exact, so only their sum rounds.
        high, low = _shifted_in_zeros(graph.each, ids, 16), graph.each(Op.int_and, ids, 0xFFFF)
        high, low = (graph.each(Op.to_float, half) for half in (high, low))
        ids, held = graph.each(Op.add, graph.each(Op.mul, high, 1 << 16), low), FLOAT
    elif old == UNSIGNED and new.itemsize > 4:
        raise Unsupported(f"computes in {new}")
    if held != held_as(new):
        if held == FLOAT and new.itemsize < 4:  # A float saturates, where an integer would wrap.
            ids = graph.each(
                Op.min, graph.each(Op.max, ids, jnp.iinfo(new).min), jnp.iinfo(new).max
            )
        if held == FLOAT and (new.itemsize > 4 or new == UNSIGNED) and old != np.bool_:
            raise Unsupported(f"computes in {new}")
        ids = graph.each(Op.to_int if held == FLOAT else Op.to_float, ids)
    if old in (np.bool_, new) or new.itemsize > 4:
        return ids
    return graph.each(Op.bfloat16, ids) if new == jnp.bfloat16 else rounded(graph, ids, new)


def constant(graph: Graph, value: float, dtype: np.dtype) -> Ids:
    """A number that `dtype` holds."""
    wraps = dtype == UNSIGNED and value > ~_SIGN_BIT
    return graph.number(value - 2**32 if wraps else value, held_as(dtype))


def rounded(graph: Graph, ids: Ids, dtype: np.dtype) -> Ids:
    """A result that was computed in 32 bits, as `dtype` would hold it."""
    if dtype in dtypes.HALF:
        return graph.each(Op.held_as_bfloat16 if dtype == jnp.bfloat16 else Op.float16, ids)
    if held_as(dtype) == FLOAT or dtype in (INT, UNSIGNED):
        return ids
    if (spare := 32 - 8 * dtype.itemsize) <= 0:
        raise Unsupported(f"computes in {dtype}")
    if jnp.issubdtype(dtype, jnp.unsignedinteger):
        return graph.each(Op.int_and, ids, jnp.iinfo(dtype).max)
    return graph.each(Op.shift_right, graph.each(Op.shift_left, ids, spare), spare)
