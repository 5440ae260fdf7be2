"""The elementary functions, inline and within 4 ulp, for code that flushes subnormals to zero.

Each reduces its argument to a short interval, on which a Taylor series is economised.
"""

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction

import jax
import numpy as np

from jseq._src.backends.machine import ir
from jseq._src.backends.machine.ir import F32, F64, Operand, Value, fma, intrinsic, where

_LN2 = sum((Fraction(1, n << n) for n in range(1, 120)), Fraction())
_HALF_PI = Fraction("1.57079632679489661923132169163975144209858469968755291")
_LOG2_E = 1 / math.log(2)
_HUGE = 2.0**60  # 1 is nothing beside it, and its square is finite.

# For each series: its nth coefficient, its interval, and how many terms float32 and float64 need.
_SERIES: dict[str, tuple[Callable[[int], float], float, float, int, int]] = {
    "exp": (lambda n: 1 / math.factorial(n + 2), -0.347, 0.347, 5, 10),
    "log": (lambda n: -((-1) ** n) / (n + 2), -0.293, 0.415, 9, 0),  # float64 uses "atanh"
    "sin": (lambda n: -((-1) ** n) / math.factorial(2 * n + 3), 0, 0.63, 3, 6),
    "cos": (lambda n: -((-1) ** n) / math.factorial(2 * n + 2), 0, 0.63, 4, 7),
    "atan": (lambda n: -((-1) ** n) / (2 * n + 3), 0, 0.25, 5, 12),
    "atanh": (lambda n: 1 / (2 * n + 5), 0, 0.0295, 3, 7),
}


@functools.cache
def _coefficients(name: str, dtype: np.dtype) -> list[float]:
    """Of the polynomial that meets the series at Chebyshev's nodes, which is nearly minimax."""
    term, low, high, *counts = _SERIES[name]
    nodes = low + (high - low) * (np.polynomial.chebyshev.chebpts1(counts[dtype == F64]) + 1) / 2
    return list(
        np.polynomial.polynomial.polydiv(
            list(map(term, range(50))), np.polynomial.polynomial.polyfromroots(nodes)
        )[1]
    )


def _polynomial(x: Value, terms: Sequence[Operand]) -> Value:
    """With the lowest coefficient first. Estrin's scheme has a chain of logarithmic length."""
    if ir.code().hides_latency:  # Horner's rule needs fewer products and registers.
        return functools.reduce(lambda a, b: fma(a, x, b), terms[-3::-1], fma(x, *terms[:-3:-1]))
    pairs = [fma(x, odd, even) for even, odd in zip(terms[::2], terms[1::2], strict=False)]
    return pairs[0] if len(terms) == 2 else _polynomial(x * x, [*pairs, *terms[2 * len(pairs) :]])


def _fitted(x: Value, terms: Sequence[float]) -> Value:
    """The same, with one rounding at the size of the result, where the first term is most of it."""
    return fma(x, _polynomial(x, terms[1:]), terms[0])


def _series(name: str, x: Value) -> Value:
    return _polynomial(x, _coefficients(name, x.dtype))


def _pieces(number: Fraction, dtype: np.dtype, count: int, spare_bits: int = 0) -> list[float]:
    """Positive floats that sum to it. The first ends in `spare_bits` zeros."""
    unit = Fraction(2) ** (math.frexp(number)[1] - np.finfo(dtype).nmant - 1 + spare_bits)
    first = number // unit * unit
    return [float(first), *(_pieces(number - first, dtype, count - 1) if count > 1 else ())]


def _format(x: Value) -> tuple[int, int]:
    """The width of its fraction, and the bias of its exponent."""
    return np.finfo(x.dtype).nmant, np.finfo(x.dtype).maxexp - 1


def bits_of(x: Value, kind: str = "u") -> Value:
    return x.view(np.dtype(f"{kind}{x.dtype.itemsize}"))


def _either(flag: Value, yes: float, no: float, like: Value) -> Value:
    return where(flag, ir.constant(yes, like.dtype), no)


def copysign(magnitude: Operand, sign: Value) -> Value:
    return intrinsic("copysign", magnitude, sign)


def _at_most(x: Value, limit: float) -> Value:
    """It keeps NaN, and is one instruction on x86, as is `_at_least`."""
    return where(x > limit, limit, x)


def _at_least(x: Value, limit: float) -> Value:
    return where(x < limit, limit, x)


def _nearest(x: Value, factor: float, offset: int = 0) -> tuple[Value, Value]:
    """The whole number nearest to a product, and an integer whose low bits are that + `offset`."""
    shifter = 1.5 * 2.0 ** _format(x)[0] + offset
    shifted = fma(x, factor, shifter)
    return shifted - shifter, bits_of(shifted)


def _exp_parts(x: Value, is_binary: bool = False, tail: Value | None = None) -> tuple[Value, Value]:
    """`q` and a power of two `s`, with `exp(x + tail) = q * s + s`. `s` must be in range."""
    width, bias = _format(x)
    n, exponent = _nearest(x, 1 if is_binary else _LOG2_E, bias)
    high, low = _pieces(_LN2, x.dtype, 2)
    if tail is None:
        r = (x - n) * math.log(2) if is_binary else fma(n, -low, fma(n, -high, x))
        q = fma(r * r, _series("exp", r), r)
    else:  # One rounding fewer, so that a power which can be exact is.
        head, tail = fma(n, -high, x), fma(n, -low, tail)
        r = head + tail
        q = head + fma(r * r, _series("exp", r), tail)
    return q, (exponent << width).view(x.dtype)


def _wide_exp_parts(
    x: Value, is_binary: bool = False, tail: Value | None = None
) -> tuple[Value, Value, Value]:
    """For any `x`. A third part multiplies the result, so that only that overflows."""
    (width, bias), unit = _format(x), 1 if is_binary else math.log(2)
    q, s = _exp_parts(_at_most(_at_least(x, -bias * unit), (bias + 2.25) * unit), is_binary, tail)
    s = where(x > 64, bits_of(s) - (2 << width), bits_of(s)).view(x.dtype)
    return q, s, _either(x > 64, 4, 1, x)


def exp(x: Value, is_binary: bool = False, tail: Value | None = None) -> Value:
    q, s, factor = _wide_exp_parts(x, is_binary, tail)
    return fma(q, s, s) * factor


def expm1(x: Value) -> Value:
    q, s, factor = _wide_exp_parts(x)
    return copysign(fma(q, s, s - 1) * factor, x)


def logistic(x: Value) -> Value:
    limit = _format(x)[1] * math.log(2)
    q, s = _exp_parts(-_at_most(_at_least(x, -limit), limit))
    return 1 / fma(q, s, s + 1)


def tanh(x: Value) -> Value:
    q, s = _exp_parts(_at_most(abs(x), 40) * 2)
    return copysign(fma(q, s, s - 1) / fma(q, s, s + 1), x)


def sinh(x: Value) -> Value:
    q, s, factor = _wide_exp_parts(abs(x))
    less_one = fma(q, s, s - 1)
    return copysign((less_one + less_one / fma(q, s, s)) * (factor * 0.5), x)


def cosh(x: Value) -> Value:
    q, s, factor = _wide_exp_parts(abs(x))
    return (fma(q, s, s) + 1 / fma(q, s, s)) * (factor * 0.5)


def _log_parts(x: Value) -> tuple[Value, Value, Value]:
    """`k`, `m` and `2 ** -k`, with `x = 2 ** k * m` and `m` within a factor of root 2 of 1.

    Where the logarithm is not finite, `k` is the logarithm.
    """
    width, bias = _format(x)
    root_half = (bias - 1 << width) + int((math.sqrt(2) - 1) * 2**width)
    shifted = bits_of(x) + ((bias << width) - root_half)
    m = ((shifted & (1 << width) - 1) + root_half).view(x.dtype)
    # By way of a float's low bits, as AVX2 cannot convert integers of 64 bits.
    k = (shifted >> width | bias + width << width).view(x.dtype) - (2.0**width + bias)
    k = where(x > 0, where(x < math.inf, k, x), _either(x == 0, -math.inf, math.nan, x))
    return k, m, (bits_of(m) - bits_of(x) + (bias << width)).view(x.dtype)


def _small_log1p(f: Value) -> Value:
    if f.dtype == F32:
        return fma(f * f, _series("log", f), f)
    square = (s := f / (f + 2)) * s  # It is `2 atanh(s)`, whose series is a third as long.
    return fma(-s, fma(square * -2, fma(square, _series("atanh", square), 1 / 3), f), f)


def log(x: Value) -> Value:
    if ir.code().calls_library and x.dtype != F32:
        return ir.from_library("log", x, work=25)
    k, m, _ = _log_parts(x)
    return fma(k, math.log(2), _small_log1p(m - 1))


def log2(x: Value) -> Value:
    k, m, _ = _log_parts(x)
    return fma(_small_log1p(m - 1), _LOG2_E, k)


def log1p(x: Value) -> Value:
    k, m, scale = _log_parts(x + 1)
    f = where(x < _HUGE, fma(x, scale, scale - 1), m - 1)  # with the bits that `x + 1` lost
    return copysign(fma(k, math.log(2), _small_log1p(f)), x)


def _long_log(m: Value) -> tuple[Value, Value]:
    """Half the logarithm and its rounding error, from `log(m) = 2 atanh((m - 1) / (m + 1))`."""
    f, inverse = m - 1, 1 / (m + 1)
    s = f * inverse
    s_error = fma(-s, f, fma(s, -2, f)) * inverse
    square = s * s
    cube = square * s
    cube_error = fma(fma(s, s, -square), s, fma(square, s, -cube))
    third, third_error = _pieces(Fraction(1, 3), m.dtype, 2)
    head = fma(cube, third, s)
    tail = fma(s_error, _polynomial(square, [1, 1, 1]), fma(cube, third, s - head))
    tail = fma(
        cube, fma(square, _series("atanh", square), third_error), fma(cube_error, third, tail)
    )
    return head, tail


def power(x: Value, y: Value) -> Value:
    if ir.code().calls_library:
        return ir.from_library("pow", x, y)
    (k, m, _), (high, low) = _log_parts(abs(x)), _pieces(_LN2, x.dtype, 2, spare_bits=11)
    if y.number is not None and abs(y.number) < 1:  # A root shrinks the logarithm's error.
        rest, error = _small_log1p(m - 1), k * low
    else:
        half, error = _long_log(m)
        rest, error = half * 2, fma(error, 2, k * low)
    total = fma(k, high, rest)
    error = error + (fma(k, high, -total) + rest)
    head, error = where(abs(k) < math.inf, total + error, k), total - (total + error) + error
    product = y * head
    tail = where(abs(product) < 1000, fma(y, error, fma(y, head, -product)), 0)
    size = where((y == 0) | (abs(x) == 1), 1, exp(product, tail=tail))
    is_whole = intrinsic("floor", y) == y
    is_odd = is_whole & (intrinsic("floor", y * 0.5) != y * 0.5)
    result = where(is_odd, copysign(size, x), where(y == 2, x * x, size))
    return where((x < 0) & (x > -math.inf) & ~is_whole, math.nan, result)


def cbrt(x: Value) -> Value:
    guess = exp(log2(size := abs(x)) * (1 / 3), is_binary=True)
    root = fma(size / (guess * guess) - guess, 1 / 3, guess)  # Newton's step
    return copysign(where((size > 0) & (size < math.inf), root, guess), x)


def asinh(x: Value) -> Value:
    size = abs(x)
    usual = size + x * x / (1 + intrinsic("sqrt", fma(x, x, 1)))
    result = log1p(where(size > _HUGE, size, usual)) + _either(size > _HUGE, math.log(2), 0, x)
    return copysign(result, x)


def acosh(x: Value) -> Value:
    usual = x - 1 + intrinsic("sqrt", fma(x, x, -1))
    result = log1p(where(x > _HUGE, x, usual)) + _either(x > _HUGE, math.log(2), 0, x)
    return where(x < 1, math.nan, result)


def atanh(x: Value) -> Value:
    return copysign(log1p(abs(x) * 2 / (1 - abs(x))) * 0.5, x)


def circular(name: str, x: Value) -> Value:
    """The sine, cosine or tangent. Those of one argument share all but the last steps."""
    n, quadrant = _nearest(x, 2 / math.pi)
    r = functools.reduce(lambda r, piece: fma(n, -piece, r), _pieces(_HALF_PI, x.dtype, 3), x)
    sine = fma(fma(r, r * r, 0), _series("sin", r * r), r)  # Adding 0 keeps the sign of sin(-0).
    cosine = fma(r * r, _series("cos", r * r), 1)
    is_odd = (quadrant & 1) != 0
    if name == "tan":
        result = where(is_odd, -cosine, sine) / where(is_odd, sine, cosine)
    else:
        size = where(is_odd, cosine, sine) if name == "sin" else where(is_odd, sine, cosine)
        sign = quadrant + (name == "cos") >> 1 << 8 * x.dtype.itemsize - 1
        result = (bits_of(size) ^ sign).view(x.dtype)
    is_far = abs(x) > (2.0**17 if x.dtype == F32 else 2.0**40)  # for three pieces of pi
    return ir.rarely(is_far, lambda: ir.from_library(name, x), result)


def of_half_turns(name: str, x: Value) -> Value:
    """The sine or cosine of `pi * x`."""
    rest = x - (whole := intrinsic("roundeven", x))
    size = circular("sin", (rest if name == "sin" else 0.5 - abs(rest)) * math.pi)
    result = where(intrinsic("floor", whole * 0.5) == whole * 0.5, size, -size)
    return where(size == 0, copysign(0, x) if name == "sin" else abs(size), result)


def atan2(y: Value, x: Value) -> Value:
    is_steep = abs(y) > abs(x)
    ratio = where(is_steep, abs(x), abs(y)) / where(is_steep, abs(y), abs(x))
    ratio = where(abs(x) == abs(y), _either(x == 0, 0, 1, x), ratio)
    r = where(ratio > 0.5, (ratio - 1) / (ratio + 1), ratio)
    angle = fma(r * r * r, _series("atan", r * r), r) + _either(ratio > 0.5, math.pi / 4, 0, x)
    angle = where(is_steep, math.pi / 2 - angle, angle)
    return copysign(where(bits_of(x, "i") < 0, math.pi - angle, angle), y)


def remainder(x: Value, y: Value) -> Value:
    (width, bias), size = _format(x), abs(y)
    quotient = intrinsic("floor", abs(x) / size)
    rest = fma(-quotient, size, abs(x))
    rest = where(rest < 0, rest + size, rest)  # if the division rounded up to a whole number
    is_hard = (quotient > 2.0**width) | (size == math.inf) | (size < 2.0 ** (width + 1 - bias))
    return ir.rarely(is_hard, lambda: ir.from_library("fmod", x, y), copysign(rest, x))


@functools.cache
def _erfc_fits() -> tuple[list[float], list[float]]:
    """For float32: of `log(erfc(a)) / a`, and of `excess / u`, with `u = a / (a + 2)`."""
    nodes, erfc = (np.polynomial.chebyshev.chebpts1(64) + 1) / 2, np.vectorize(math.erfc)
    a, u = 4 * nodes, nodes * 5 / 6
    near = np.polynomial.polynomial.polyfit(
        a, np.log(erfc(a)) / a, 7, w=a * erfc(a) / (1 - erfc(a))
    )
    a = 2 * u / (1 - u)
    excess = erfc(a) * np.exp(a * a) * (1 + 2 * a) - 1
    return list(near), list(np.polynomial.polynomial.polyfit(u - 0.5, excess / u, 9))


def erf(x: Value) -> Value:
    if x.dtype == F64:
        return ir.from_library("erf", x)
    size, (first, *rest) = _at_most(abs(x), 4), _erfc_fits()[0]
    q, s = _exp_parts(fma(size, first, size * size * _polynomial(size, rest)))
    return copysign(fma(q, s, s - 1), x)


def erfc(x: Value) -> Value:
    if x.dtype == F64:
        return ir.from_library("erfc", x)
    size = _at_most(abs(x), 9.3)
    excess = (u := size / (size + 2)) * _fitted(u - 0.5, _erfc_fits()[1])
    q, s = _exp_parts(-(size * size), tail=fma(-size, size, size * size))
    result = fma(fma(q, s, s), excess, fma(q, s, s)) / fma(size, 2, 1)
    return where(x < 0, 2 - result, result)


def digamma(x: Value) -> Value:
    """Near its zeros the error is small only beside the terms that cancel, as in XLA."""
    z, steps = where(x < 0, 1 - x, x), 4 if x.dtype == F32 else 12
    far = z + steps
    bernoulli = [1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760, 1 / 12]  # B(2n) / 2n
    rest = fma(inverse := 1 / far, _polynomial(inverse * inverse, bernoulli), 0.5) * inverse
    result = log(far) - (sum((1 / (z + n) for n in range(steps - 1, 0, -1)), rest) + 1 / z)
    turn = x - intrinsic("roundeven", x)
    result = ir.rarely(x < 0, lambda: result - math.pi / circular("tan", turn * math.pi), result)
    return where((x < 0) & (turn == 0), math.nan, result)


# Giles's approximations, which XLA uses, and so JAX's normal draws. For each range of
# `w = -log(1 - x x)`: its start, the centre of its polynomial, and the coefficients, highest first.
# fmt: off
_ERF_INV: dict[np.dtype, list[tuple[float, float, list[float]]]] = {
    F32: [
        (0, 2.5, [2.81022636e-08, 3.43273939e-07, -3.5233877e-06, -4.39150654e-06, 0.00021858087,
            -0.00125372503, -0.00417768164, 0.246640727, 1.50140941]),
        (5, 3, [-0.000200214257, 0.000100950558, 0.00134934322, -0.00367342844, 0.00573950773,
            -0.0076224613, 0.00943887047, 1.00167406, 2.83297682]),
    ],
    F64: [
        (0, 3.125, [-3.64441206401782e-21, -1.6850591381820166e-19, 1.28584807152564e-18,
            1.1157877678025181e-17, -1.333171662854621e-16, 2.0972767875968562e-17,
            6.637638134358324e-15, -4.054566272975207e-14, -8.151934197605472e-14,
            2.6335093153082323e-12, -1.2975133253453532e-11, -5.415412054294628e-11,
            1.0512122733215323e-09, -4.112633980346984e-09, -2.9070369957882005e-08,
            4.2347877827932404e-07, -1.3654692000834679e-06, -1.3882523362786469e-05,
            0.00018673420803405714, -0.000740702534166267, -0.006033670871430149,
            0.24015818242558962, 1.6536545626831027]),
        (6.25, 3.25, [2.2137376921775787e-09, 9.075656193888539e-08, -2.7517406297064545e-07,
            1.8239629214389228e-08, 1.5027403968909828e-06, -4.013867526981546e-06,
            2.9234449089955446e-06, 1.2475304481671779e-05, -4.7318229009055734e-05,
            6.828485145957318e-05, 2.4031110387097894e-05, -0.0003550375203628475,
            0.0009532893797373805, -0.0016882755560235047, 0.002491442096107851,
            -0.003751208507569241, 0.005370914553590064, 1.0052589676941592, 3.0838856104922208]),
        (16, 5, [-2.7109920616438573e-11, -2.555641816996525e-10, 1.5076572693500548e-09,
            -3.789465440126737e-09, 7.61570120807834e-09, -1.496002662714924e-08,
            2.914795345090108e-08, -6.771199775845234e-08, 2.2900482228026655e-07,
            -9.9298272942317e-07, 4.526062597223154e-06, -1.968177810553167e-05,
            7.599527703001776e-05, -0.00021503011930044477, -0.00013871931833623122,
            1.0103004648645344, 4.849906401408584]),
    ],
}
# fmt: on


def erf_inv(x: Value) -> Value:
    # Older JAX rounds the square, which moves the tails by many ulp. Draws follow the JAX in use.
    is_accurate = getattr(jax.config, "jax_accurate_erf_inv", False)
    w = -log(fma(-x, x, 1) if is_accurate else 1 - x * x)
    (_, centre, terms), *tails = _ERF_INV[x.dtype]

    def in_tails() -> Value:
        ratio = w
        for start, centre, terms in tails:
            ratio = where(w >= start, _fitted(intrinsic("sqrt", w) - centre, terms[::-1]), ratio)
        return where(abs(x) == 1, math.inf, ratio)

    return ir.rarely(w >= tails[0][0], in_tails, _fitted(w - centre, terms[::-1])) * x
