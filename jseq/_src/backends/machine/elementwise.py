"""JAX's elementwise primitives on values, with the results of XLA's CPU back end on every input."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from jseq._src.backends.machine import functions, ir
from jseq._src.backends.machine.functions import bits_of, copysign
from jseq._src.backends.machine.ir import BOOL, Value, constant, fma, intrinsic, where


def _arithmetic(name: str, on_bools: str, a: Value, b: Value) -> Value:
    return ir.binary(on_bools if a.dtype == BOOL else name, a, b, may_fuse=True)


_add = functools.partial(_arithmetic, "add", "or")
_subtract = functools.partial(_arithmetic, "sub", "xor")


def _add_cotangents(a: Value, b: Value) -> Value:
    """Those of slices are mostly zeros. Skipping them can change only the sign of a zero."""
    return b if a.number == 0 else a if b.number == 0 else _add(a, b)


def _multiply(a: Value, b: Value, out_dtype: np.dtype | None = None) -> Value:
    dtype = a.dtype if out_dtype is None else out_dtype
    return _arithmetic("mul", "and", _convert(a, dtype), _convert(b, dtype))


def _divide(name: str, a: Value, b: Value) -> Value:
    if a.dtype.kind == "f":
        if name == "div" and b.number is not None and 1e-30 < abs(b.number) < 1e30:
            # As XLA does, LLVM multiplies by the reciprocal, unless it can work the quotient out.
            a, b = ir.alike(a, b)
            return a.like(f"fdiv arcp contract {a}, {b.name}")
        return a / b if name == "div" else functions.remainder(a, b)
    traps = b == 0
    if a.dtype.kind == "i":
        traps |= (a == np.iinfo(a.dtype).min) & (b == -1)
    return where(b == 0, -1 if name == "div" else a, ir.binary(name, a, where(traps, 1, b)))


def _extreme(name: str, a: Value, b: Value) -> Value:
    return intrinsic({"f": f"{name}imum", "i": f"s{name}"}.get(a.dtype.kind, f"u{name}"), a, b)


def _sign(x: Value) -> Value:
    if x.dtype.kind == "f":
        return where(abs(x) > 0, copysign(1, x), x)
    return where(x < 0, -1, (x != 0).astype(x.dtype))


def _round(x: Value, rounding_method: Any, **_: Any) -> Value:
    if rounding_method.name == "TO_NEAREST_EVEN":
        return intrinsic("roundeven", x)
    return intrinsic("trunc", x + copysign(0.5 - float(np.finfo(x.dtype).eps) / 4, x))


def _shift(name: str, kind: str, x: Value, count: Value) -> Value:
    last, count = 8 * x.dtype.itemsize - 1, bits_of(count)
    limited = where(count > last, last, count)
    shifted = ir.binary(name, bits_of(x, kind), bits_of(limited, kind))
    return (shifted if kind == "i" else where(count > last, 0, shifted)).view(x.dtype)


def _count_leading_zeros(x: Value) -> Value:
    kind = ir.type_of(x.dtype, x.lanes)
    return x.like(ir.call(f"ctlz.{ir.suffix_of(x)}", kind, [str(x), "i1 false"]))


def _convert(x: Value, new_dtype: np.dtype, **_: Any) -> Value:
    if x.dtype.kind != "f" or new_dtype.kind not in "iu":
        return x.astype(new_dtype)
    # LLVM's own saturating conversion takes x86's lanes one at a time.
    limits = np.iinfo(new_dtype)
    safe = where(x < float(limits.max + 1), where(x > float(limits.min), x, float(limits.min)), 0)
    return where(x >= float(limits.max + 1), limits.max, safe.astype(new_dtype))


def _in_total_order(name: str, *operands: Value) -> Value:
    def rank(x: Value) -> Value:
        bits = bits_of(x, "i")
        return where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)

    a, b = (rank(x) if x.dtype.kind == "f" else x for x in operands)
    return ir.binary(name, a, b)


def _select(which: Value, *cases: Value, **_: Any) -> Value:
    """An index out of range takes the nearest case."""
    result = cases[0]
    for n, case in enumerate(cases[1:], 1):
        result = where(which if which.dtype == BOOL else which >= n, case, result)
    return result


def _integer_power(x: Value, y: int, **_: Any) -> Value:
    """Its products are JAX's, in JAX's order."""
    if y < 0:
        return _divide("div", constant(1, x.dtype), _integer_power(x, -y))
    factors = []
    for place in range(y.bit_length()):
        x = _multiply(x, x) if place else x
        factors += [x] * (y >> place & 1)
    return functools.reduce(_multiply, factors) if factors else constant(1, x.dtype)


def _power(x: Value, y: Value) -> Value:
    y = y.astype(x.dtype)
    if y.number in (-1, 0, 1, 2, 3):
        return _integer_power(x, int(y.number))
    if y.number == 0.5:
        return where(x == -math.inf, math.inf, abs(intrinsic("sqrt", x)))
    return functions.power(x, y)


def _jaxs_polynomial(x: Value, *terms: Value, **_: Any) -> Value:
    step = fma if x.dtype.kind == "f" else lambda a, b, c: a * b + c
    return functools.reduce(lambda total, term: step(total, x, term), reversed(terms))


def _next_after(x: Value, target: Value) -> Value:
    step = where((target > x) ^ (bits_of(x, "i") < 0), bits_of(x) + 1, bits_of(x) - 1)
    step = where(x == 0, bits_of(copysign(0, target)) + 1, step).view(x.dtype)
    return where(x == target, target, where((x != x) | (target != target), math.nan, step))


def _reduce_precision(x: Value, exponent_bits: int, mantissa_bits: int, **_: Any) -> Value:
    own, bits = np.finfo(x.dtype), bits_of(x)
    if (lost := own.nmant - mantissa_bits) > 0:  # to nearest, and ties to even
        bits = bits + (bits >> lost & 1) + ((1 << lost - 1) - 1) >> lost << lost
    result = bits.view(x.dtype)
    if exponent_bits < own.nexp:
        limit = 2.0**2 ** (exponent_bits - 1)
        result = where(abs(result) < 4 / limit, copysign(0, x), result)
        result = where(abs(result) >= limit, copysign(math.inf, x), result)
    return where(x != x, x, result)


def _threefry(key0: Value, key1: Value, a: Value, b: Value, **_: Any) -> tuple[Value, Value]:
    keys = key0, key1, key0 ^ key1 ^ 0x1BD11BDA
    a, b = a + key0, b + key1
    for n in range(1, 6):
        for rotation in (13, 15, 26, 6) if n % 2 else (17, 29, 16, 24):
            a += b
            b = intrinsic("fshl", b, b, rotation) ^ a
        a, b = a + keys[n % 3], b + (keys[(n + 1) % 3] + n)
    return a, b


def _other_leg(x: Value) -> Value:
    """Of a right triangle with a hypotenuse of 1."""
    return intrinsic("sqrt", fma(-x, x, 1))


def _each(names: str, rule: Callable[..., Value]) -> dict[str, Callable[..., Value]]:
    return {name: functools.partial(rule, name) for name in names.split()}


_WITHOUT_PARAMETERS: dict[str, Callable[..., Value]] = {
    **_each("and or xor eq ne lt le gt ge", ir.binary),
    **_each("ceil floor sqrt", intrinsic),
    **_each("div rem", _divide),
    **_each("max min", _extreme),
    **_each("sin cos tan", functions.circular),
    **_each("lgamma", ir.from_library),
    **{f"{name}_to": functools.partial(_in_total_order, name) for name in ("eq", "lt", "le")},
    **{name: getattr(functions, name) for name in ("exp", "expm1", "log", "log1p", "log2", "cbrt")},
    **{name: getattr(functions, name) for name in ("sinh", "cosh", "tanh", "logistic", "atan2")},
    **{name: getattr(functions, name) for name in ("asinh", "acosh", "atanh", "digamma")},
    **{name: getattr(functions, name) for name in ("erf", "erfc", "erf_inv")},
    "abs": abs,
    "acos": lambda x: functions.atan2(_other_leg(x), x),
    "add": _add,
    "add_any": _add_cotangents,
    "asin": lambda x: functions.atan2(x, _other_leg(x)),
    "atan": lambda x: functions.atan2(x, constant(1, x.dtype)),
    "clamp": lambda low, x, high: _extreme("min", _extreme("max", low, x), high),
    "clz": _count_leading_zeros,
    "exp2": lambda x: functions.exp(x, is_binary=True),
    "fma": fma,
    "fmuladd": fma,
    "is_finite": lambda x: abs(x) < math.inf,
    "neg": operator.neg,
    "nextafter": _next_after,
    "not": operator.invert,
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "population_count": functools.partial(intrinsic, "ctpop"),
    "pow": _power,
    "sinpi": functools.partial(functions.of_half_turns, "sin"),
    "cospi": functools.partial(functions.of_half_turns, "cos"),
    "rsqrt": lambda x: 1 / intrinsic("sqrt", x),
    "shift_left": functools.partial(_shift, "shl", "u"),
    "shift_right_arithmetic": functools.partial(_shift, "shr", "i"),
    "shift_right_logical": functools.partial(_shift, "shr", "u"),
    "sign": _sign,
    "square": lambda x: _multiply(x, x),
    "sub": _subtract,
}


def _ignoring_parameters(rule: Callable[..., Value]) -> Callable[..., Value]:
    return lambda *operands, **_: rule(*operands)


# Each takes an equation's operands and parameters. A result may be a scalar if no lane differs.
RULES: dict[str, Callable[..., Any]] = {
    **{name: _ignoring_parameters(rule) for name, rule in _WITHOUT_PARAMETERS.items()},
    "bitcast_convert_type": lambda x, new_dtype, **_: x.view(new_dtype),
    "convert_element_type": _convert,
    "integer_pow": _integer_power,
    "mul": lambda a, b, out_dtype=None, **_: _multiply(a, b, out_dtype),
    "polynomial": _jaxs_polynomial,
    "reduce_precision": _reduce_precision,
    "round": _round,
    "select_n": _select,
    "threefry2x32": _threefry,
}

# About how many vector instructions each takes in float32, where that is not 1.
COSTS: dict[str, float] = {
    name: cost
    for cost, names in {
        3: "integer_pow max min one_minus_square round sign",
        5: "clamp div eq_to le_to lt_to polynomial population_count sqrt",
        10: "clz nextafter reduce_precision rsqrt",
        20: "exp exp2 expm1 logistic rem tanh",
        25: "cos erf log log2 sin",
        30: "cosh cospi log1p sinh sinpi tan",
        40: "atan atan2 atanh erfc",
        50: "acos acosh asin asinh cbrt erf_inv",
        80: "digamma pow threefry2x32",
        500: "lgamma",
    }.items()
    for name in names.split()
}
