"""JAX's elementwise primitives in terms of a graph's operations. True is 1, and False is 0."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jseq._src.core import dtypes
from jseq._src.rowir.graph import Graph, Ids, Unsupported


class _Writer:
    """`write("add", a, 1)` adds to the graph, and takes numbers too."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def __call__(self, operation: str, *operands: Ids | float) -> Ids:
        ids = [a if isinstance(a, np.ndarray) else self.graph.number(a) for a in operands]
        return self.graph.each(operation, *ids)


def _integer_power(w: _Writer, x: Ids, exponent: int) -> Ids:
    if exponent < 0:
        return w("div", 1, _integer_power(w, x, -exponent))
    if exponent == 0:
        return w.graph.number(1)
    half = _integer_power(w, x, exponent // 2)
    return w("mul", w("mul", half, half), x if exponent % 2 else 1)


def _select(w: _Writer, which: Ids, *cases: Ids) -> Ids:
    if len(cases) != 2:
        raise Unsupported("chooses among more than two")
    return w("select", which, *cases)


_RULES: dict[str, Callable[..., Ids]] = {
    "add_any": lambda w, a, b: w("add", a, b),
    "and": lambda w, a, b: w("mul", a, b),
    "ceil": lambda w, x: w("add", w("round", x), w("lt", w("round", x), x)),
    "clamp": lambda w, low, x, high: w("min", w("max", x, low), high),
    "convert_element_type": lambda w, x: x,
    "exp2": lambda w, x: w("exp", w("mul", x, math.log(2))),
    "floor": lambda w, x: w("sub", w("round", x), w("lt", x, w("round", x))),
    "ge": lambda w, a, b: w("le", b, a),
    "gt": lambda w, a, b: w("lt", b, a),
    "is_finite": lambda w, x: w("lt", w("abs", x), math.inf),
    "neg": lambda w, x: w("mul", x, -1),
    "not": lambda w, x: w("sub", 1, x),
    "one_minus_square": lambda w, x: w("mul", w("add", 1, x), w("sub", 1, x)),
    "or": lambda w, a, b: w("max", a, b),
    "rsqrt": lambda w, x: w("div", 1, w("sqrt", x)),
    "select_n": _select,
    "sign": lambda w, x: w("select", w("lt", 0, x), w("select", w("lt", x, 0), x, -1), 1),
    "square": lambda w, x: w("mul", x, x),
    "xor": lambda w, a, b: w("ne", a, b),
}
_SAME_NAME = (
    *("abs", "add", "cos", "div", "eq", "erf", "erfc", "exp", "expm1", "le", "log", "log1p"),
    *("logistic", "lt", "max", "min", "mul", "ne", "pow", "round", "sin", "sqrt", "sub", "tanh"),
)
NAMES = frozenset((*_RULES, *_SAME_NAME, "integer_pow"))
# Their results are among their operands, or 0 or 1, so they need no rounding.
_EXACT = ("abs", "clamp", "max", "min", "neg", "select_n")


def applied(graph: Graph, equation: Any, operands: list[Ids]) -> Ids:
    name, settings, dtype = equation.primitive.name, equation.params, equation.outvars[0].aval.dtype
    given = [atom.aval.dtype for atom in equation.invars]
    write = _Writer(graph)
    if name == "convert_element_type" and dtype == np.bool_:
        return write("ne", operands[0], 0)
    # Integers are held as floats, which serves only for `where(c, 1, 0)` and its like.
    integers = [jnp.issubdtype(one, jnp.integer) for one in (*given, dtype)]
    if any(integers) and not (
        (name == "select_n" and not integers[0])
        or (name == "pow" and not integers[0])
        or (name == "convert_element_type" and (given[0] in (bool, dtype) or not integers[-1]))
    ):
        raise Unsupported("computes with integers")
    if name == "round" and settings["rounding_method"].name != "TO_NEAREST_EVEN":
        raise Unsupported("rounds ties away from zero")
    if name == "integer_pow":
        result = _integer_power(write, operands[0], settings["y"])
    else:
        result = _RULES[name](write, *operands) if name in _RULES else write(name, *operands)
    exact = name in _EXACT or (name == "convert_element_type" and given[0] in (bool, dtype))
    return result if exact else rounded(graph, result, dtype)


def rounded(graph: Graph, ids: Ids, dtype: np.dtype) -> Ids:
    return graph.each(dtype.name, ids) if dtype in dtypes.HALF else ids
