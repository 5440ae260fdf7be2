"""Every elementwise rule on every dtype: equal to XLA's result, or within 4 ulp of the truth."""

import functools
import itertools
from typing import NamedTuple

import emulated
import jax
import numpy as np
import pytest
from jax import lax
from jax.extend import random
from jax.extend.core import primitives
from scipy import special

from jseq._src.backends.machine import call, elementwise, ir, linker
from jseq._src.backends.machine.ir import BOOL, F32, F64, I32, U8, U32
from jseq._src.jax_utils.primitives import Kind, names_of

pytestmark = [pytest.mark.cpu, pytest.mark.skipif(bool(linker.missing()), reason="no machine code")]

DTYPES = list(map(np.dtype, "f4 f8 ? i1 i2 i4 i8 u1 u2 u4 u8".split()))  # noqa: SIM905
ROWS = 48 * 500
# Its XLA cannot clamp bools, and reduces NaN to infinity when no bit of the mantissa is kept.
IS_OLD = jax.__version_info__ < (0, 12)


def sine_of_half_turns(x, rest):
    return np.sin(rest * np.arccos(x.dtype.type(-1))) * (1 - 2 * (np.round(x) % 2))


ORACLES = {
    **{name: getattr(np, name) for name in "exp exp2 expm1 log log1p log2 cbrt".split()},  # noqa: SIM905
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{f"a{n}": getattr(np, f"arc{n}") for n in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "atan2": np.arctan2,
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "pow": np.power,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sinpi": lambda x: np.where(x % 1 == 0, 0 * x, sine_of_half_turns(x, x - np.round(x))),
    "cospi": lambda x: sine_of_half_turns(x, 0.5 - abs(x - np.round(x))) + 0.0,
}
# SciPy has no more than float64, in which its own error is many ulp.
SCIPY_ORACLES = {
    # Its own reflection loses digits beside the poles.
    "digamma": lambda x: np.where(
        x < 0,
        special.digamma(1 - x) - np.pi / np.tan(np.pi * (x - np.round(x))),
        special.digamma(x),
    ),
    "erf": special.erf,
    "erfc": special.erfc,
    "lgamma": special.gammaln,
}
# For each count of operands and kinds of dtype.
EXACT = {
    (1, "f"): "ceil floor is_finite sqrt",
    (1, "fi"): "abs",
    (1, "fiu"): "neg one_minus_square sign square",
    (1, "iu"): "clz population_count",
    (1, "biu"): "not",
    (2, "f"): "nextafter",
    (2, "fiu"): "add add_any div mul rem sub",
    (2, "bfiu"): "eq eq_to ge gt le le_to lt lt_to max min ne",
    (2, "biu"): "and or xor",
    (2, "iu"): "shift_left shift_right_arithmetic shift_right_logical",
    (3, "f"): "fma fmuladd",
    (3, "fiu"): "clamp polynomial",
    (3, "b"): "" if IS_OLD else "clamp",
}


class Case(NamedTuple):
    name: str
    operands: tuple  # A dtype stands for a column of inputs, and a NumPy scalar for a constant.
    parameters: dict = {}  # noqa: RUF012


def exact_cases(dtype):
    for (count, kinds), names in EXACT.items():
        yield from (Case(name, (dtype,) * count) for name in names.split() if dtype.kind in kinds)
    for new in DTYPES:
        more = {"weak_type": False, "sharding": None}
        yield Case("convert_element_type", (dtype,), {"new_dtype": new, **more})
        if new.itemsize == dtype.itemsize and BOOL not in (new, dtype):
            yield Case("bitcast_convert_type", (dtype,), {"new_dtype": new})
    yield Case("select_n", (BOOL, dtype, dtype))
    yield from (Case("select_n", (index, dtype, dtype, dtype)) for index in (I32, U8))
    if dtype == BOOL:
        return
    yield Case("mul", (dtype, dtype), {"out_dtype": np.dtype(f"{dtype.kind}8")})
    for y in (0, 1, 2, 3, 6, *((-1, -2, -5) if dtype.kind == "f" else ())):
        yield Case("integer_pow", (dtype,), {"y": y})
    for number in np.array([0, 1, 3, -1]).astype(dtype):
        if dtype.kind != "f":
            for name in ("div", "rem", "shift_left", "shift_right_arithmetic", "mul", "lt"):
                yield from (Case(name, (dtype, number)), Case(name, (number, dtype)))
    if dtype.kind == "f":
        yield from (Case("round", (dtype,), {"rounding_method": m}) for m in lax.RoundingMethod)
        for exponent, mantissa in (5, 10), (8, 7), (8, 23), (2, int(IS_OLD)), (1, 3), (11, 52):
            bits = {"exponent_bits": exponent, "mantissa_bits": mantissa}
            yield Case("reduce_precision", (dtype,), bits)
    if dtype == U32:
        yield Case("threefry2x32", (dtype,) * 4)


def function_cases(dtype):
    for name in (*ORACLES, *SCIPY_ORACLES, "erf_inv"):
        yield Case(name, (dtype,) * (2 if name in ("atan2", "pow") else 1))
    yield from (Case("pow", (dtype, dtype.type(y))) for y in (-1, -0.2, 0, 0.5, 0.99, 1, 1.5, 2, 3))
    yield from (Case("pow", (dtype.type(10), dtype)), Case("pow", (dtype, I32)))


def special_values(dtype):
    if dtype == BOOL:
        return np.array([False, True])
    if dtype.kind != "f":
        top = np.iinfo(dtype).max
        small = np.array([0, 1, 2, 3, 7, 8, 15, 16, 31, 32, 33, 63, 64, top - 1, top], dtype)
        return np.concatenate([small, ~small])
    own = np.finfo(dtype)
    edges = [0, np.inf, np.nan, 1, own.max, own.tiny, 0.5, 1.5, 2, 2.5, 3, 10, np.pi / 2, np.pi]
    edges += [1 - own.epsneg, 1 + own.eps, 0.5 - own.epsneg / 2, 1 / own.eps + 1, 65520]
    edges += [2.0**n for n in (7, 8, 15, 16, 31, 32, 63, 64)]
    edges += [own.maxexp, own.minexp, np.log(own.max), np.log(own.tiny), np.arccosh(own.max)]
    return np.concatenate([np.array(edges, dtype), -np.array(edges, dtype)])


@functools.cache
def column(dtype, place, rows=ROWS):
    """The first two places start with every pair of special values."""
    rng, edges = np.random.default_rng(place), special_values(dtype)
    values = rng.integers(0, 256, rows * dtype.itemsize, U8).view(dtype)
    if dtype == BOOL:
        values = rng.random(rows) < 0.5
    elif dtype.kind == "f":
        signs, limit = rng.choice([-1, 1], rows), np.log(np.finfo(dtype).max)
        kinds = [
            np.where(np.isfinite(values), values, 0).astype(F64),
            rng.uniform(-1, 1, rows),
            rng.uniform(-10, 10, rows),
            rng.uniform(-1.5, 1.5, rows) * limit,
            rng.integers(-40, 40, rows),
            signs * 2 ** rng.uniform(-30, 45, rows),
            signs + rng.normal(size=rows) * 2 ** rng.uniform(-40, 0, rows),
            np.round(2 ** rng.uniform(0, 42, rows)) * (np.pi / 2),
        ]
        values = flushed(np.choose(rng.integers(len(kinds), size=rows), kinds).astype(dtype))
    else:
        values >>= rng.integers(0, 8 * dtype.itemsize, rows).astype(dtype)
    pairs = np.repeat(edges, len(edges)), np.tile(edges, len(edges))
    values[: len(edges) ** 2] = pairs[place] if place < 2 else rng.choice(edges, len(edges) ** 2)
    return values


def flushed(x):
    return np.where(abs(x) < np.finfo(x.dtype).tiny, np.copysign(0, x), x)


def inputs_of(case, lanes=1, shared=None, rows=ROWS):
    """The operand at place `shared` is the same in all of a vector's lanes."""
    columns = [column(a, n, rows) if is_column(a) else a for n, a in enumerate(case.operands)]
    return [
        np.repeat(a[::lanes], lanes) if n == shared and a.ndim else a for n, a in enumerate(columns)
    ]


def is_column(operand):
    return isinstance(operand, np.dtype)


def written(cases, lanes, shared, rows):
    """One function for all the cases, its operands, and the dtypes of each case's results."""
    arrays = {
        (dtype, n): array
        for case in cases
        for n, (dtype, array) in enumerate(
            zip(case.operands, inputs_of(case, lanes, shared, rows), strict=True)
        )
        if is_column(dtype)
    }
    buffers, dtypes = itertools.count(), []

    def next_place(dtype):
        kind = ir.type_of(dtype)
        return ir.instruction(f"getelementptr {kind}, ptr %buffer{next(buffers)}, {row}")

    with ir.Code(vector_bytes=32) as code, ir.counted(rows // lanes) as block:
        code.hides_latency, code.calls_library = lanes > 4, lanes == 1
        row, loaded = block * lanes, {}
        for dtype, n in arrays:
            stored, count = U8 if dtype == BOOL else dtype, 1 if n == shared else lanes
            text = f"load {ir.type_of(stored, count)}, ptr {next_place(stored)}, align 1"
            loaded[dtype, n] = ir.Value(ir.instruction(text), stored, count).astype(dtype)
        for name, operands, parameters in cases:
            values = [
                loaded[a, n] if is_column(a) else ir.constant(a, a.dtype)
                for n, a in enumerate(operands)
            ]
            with code.scope():  # A product that two cases share would be fused in neither.
                results = elementwise.RULES[name](*values, **parameters)
            results = results if isinstance(results, tuple) else (results,)
            dtypes.append([result.dtype for result in results])
            for result in results:
                result = (result.astype(U8) if result.dtype == BOOL else result).spread(lanes)
                code.lines.append(f"store {result}, ptr {next_place(result.dtype)}, align 1")
    return code, list(arrays.values()), dtypes


def launched(code, arrays, dtypes):
    types = [jax.ShapeDtypeStruct(arrays[0].shape, dtype) for dtype in dtypes]
    run = functools.partial(call.run, code, tasks=1, threads=1, scratch_bytes=0)
    return map(np.asarray, jax.jit(lambda *operands: run(operands, types))(*arrays))


def by_machine_code(cases, lanes, shared=None, rows=ROWS):
    code, arrays, dtypes = written(cases, lanes, shared, rows)
    results = launched(code, arrays, itertools.chain(*dtypes))
    return [[next(results) for _ in some] for some in dtypes]


def primitive_of(name):
    """None if this JAX is older than it."""
    name = {"add_any": "add_jaxvals"}.get(name, name)
    found = (getattr(module, f"{name}_p", None) for module in (lax, random, primitives))
    if primitive := next(filter(None, found), None):
        return primitive
    if function := getattr(lax, name, None):
        operands = {"polynomial": (1.0, [1.0, 1.0]), "fma": (1.0,) * 3, "fmuladd": (1.0,) * 3}
        return jax.make_jaxpr(function)(*operands.get(name, (1.0,))).eqns[-1].primitive
    return None


def by_xla(cases, inputs):
    def one(case, columns):
        operands = [
            np.full(ROWS, a) if c is None else c
            for a, c in zip(case.operands, columns, strict=True)
        ]
        has_accuracy = "accuracy" in getattr(getattr(lax, case.name, one), "__annotations__", ())
        parameters = {"accuracy": None} if has_accuracy else case.parameters
        return jax.tree.leaves(primitive_of(case.name).bind(*operands, **parameters))

    columns = [[a if a.ndim else None for a in some] for some in inputs]
    # Without its optimisations XLA does not contract a product and a sum.
    options = {"xla_backend_optimization_level": 2}
    results = jax.jit(lambda every: list(map(one, cases, every)), compiler_options=options)(columns)
    return jax.tree.map(np.asarray, results)


def is_same(a, b):
    """In every bit, but for which NaN it is."""
    if a.dtype.kind != "f":
        return a == b
    return (a == b) & (np.signbit(a) == np.signbit(b)) | np.isnan(a) & np.isnan(b)


def is_plain(x):
    return ~np.isfinite(x) | (x == 0) | (abs(x) == 1)


def ulps(got, truth):
    """Zero is right for a subnormal, and is as wrong as the smallest float for anything larger."""
    own = np.finfo(got.dtype)
    rounded = truth.astype(got.dtype)
    size = np.clip(abs(rounded), own.tiny, np.nextafter(own.max, 0))
    error = abs(got - truth) / np.spacing(size).astype(truth.dtype)
    error = np.where(got == 0, np.maximum(abs(truth) / own.tiny - 1, 0) / own.eps, error)
    error = np.where(np.signbit(got) == np.signbit(truth), error, np.inf)
    return np.where(is_same(got, rounded) & ~np.isfinite(got), 0, np.nan_to_num(error, nan=np.inf))


def errors_of(name, inputs, got, xla):
    """In ulp, or in a wider unit where there is no oracle as fine as that."""
    if name == "erf_inv":  # It may depart from XLA only towards the truth.
        truth = special.erfinv(inputs[0].astype(F64))
        return np.minimum(*(ulps(got, a.astype(np.longdouble)) for a in (xla, truth)))
    if name in ORACLES:
        wide = F64 if got.dtype == F32 else np.longdouble
        return ulps(got, ORACLES[name](*(a.astype(got.dtype).astype(wide) for a in inputs)))
    x = inputs[0].astype(F64)
    truth = SCIPY_ORACLES[name](x)
    if name == "lgamma":
        truth = np.where(np.isinf(x), np.inf, truth)
    if name == "digamma":  # Terms as large as a logarithm cancel at its zeros.
        scale = np.maximum(abs(truth), 2 + np.log1p(abs(x))) * np.finfo(got.dtype).eps
        return np.where(np.isfinite(xla), abs(got - truth) / scale, ~is_same(got, xla) * 1e9)
    if got.dtype == F64:
        is_near = np.isclose(got, flushed(truth), 1e-12, 1e-14 * (name == "lgamma"), equal_nan=True)
        return np.where(is_near, 0, np.inf)
    return ulps(got, truth)


def complaints(case, is_right, inputs, got, expected):
    wrong = np.flatnonzero(~is_right)
    rows = [[a[n] if a.ndim else a for a in (*inputs, got, expected)] for n in wrong[:3]]
    examples = "; ".join(" ".join(map(str, row)) for row in rows)
    return [f"{case}: {len(wrong)} wrong. Inputs, result, XLA's: {examples}"] if rows else []


@pytest.fixture(autouse=True)
def _in_64_bits_without_warnings():
    with jax.enable_x64(), np.errstate(all="ignore"):
        yield


# The lanes, and the place of an operand that is a scalar among vectors.
FORMS = [(1, None), (3, None), (16, None), (8, 0), (8, 1)]


def forms(dtypes):
    """The quick run has floats as scalars and as vectors, and every other dtype in one form."""
    for n, dtype in enumerate(dtypes):
        quick = (FORMS[0], FORMS[2]) if dtype.kind == "f" else (FORMS[n % len(FORMS)],)
        for form in FORMS:
            yield pytest.param(dtype.name, *form, marks=() if form in quick else pytest.mark.full)


@pytest.mark.parametrize(("dtype", "lanes", "shared"), list(forms(DTYPES)))
def test_exact_operations_equal_xlas(dtype, lanes, shared):
    cases = [case for case in exact_cases(np.dtype(dtype)) if primitive_of(case.name)]
    inputs, faults = [inputs_of(case, lanes, shared) for case in cases], []
    results = by_machine_code(cases, lanes, shared), by_xla(cases, inputs)
    for case, operands, *both in zip(cases, inputs, *results, strict=True):
        for got, expected in zip(*both, strict=True):
            assert got.dtype == expected.dtype, case
            if case.name == "rem" and got.dtype.kind == "f":  # XLA leaves libm's subnormals.
                got, expected = flushed(got), flushed(expected)
            faults += complaints(case, is_same(got, expected), operands, got, expected)
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize(("dtype", "lanes", "shared"), list(forms([F32, F64])))
def test_functions_are_within_4_ulp_and_have_xlas_special_values(dtype, lanes, shared):
    cases = [case for case in function_cases(np.dtype(dtype)) if primitive_of(case.name)]
    inputs, faults = [inputs_of(case, lanes, shared) for case in cases], []
    results = by_machine_code(cases, lanes, shared), by_xla(cases, inputs)
    for case, operands, (got,), (xla,) in zip(cases, inputs, *results, strict=True):
        if case.name == "digamma":  # Older JAX has NaN for this pole.
            xla = np.where((operands[0] == 0) & np.isnan(xla), -1 / operands[0], xla)
        is_right = errors_of(case.name, operands, got, xla) <= 4
        is_special = is_plain(xla) & (
            is_plain(operands[0]) | ~np.isfinite(y := operands[-1]) | (y == 0)
        )
        is_right = np.where(is_special, is_same(got, xla), is_right)
        faults += complaints(case, is_right, operands, got, xla)
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_powers_that_can_be_exact_are(dtype):
    own = np.finfo(dtype)
    cases = [Case("exp2", (dtype,)), Case("log2", (dtype,)), Case("pow", (dtype, dtype))]
    exponents = np.arange(own.minexp, own.maxexp)
    triples = [(2, n, 2.0**n) for n in exponents] + [(2.0**n, 1, 2.0**n) for n in exponents]
    for x, y in itertools.product(range(2, 1000), range(1, 40)):
        if x**y < 2 ** (own.nmant + 1):
            triples += [(x, y, x**y), (-x, y, (-x) ** y), (x * x, y / 2, x**y)]
    x, y, expected = np.array(triples, dtype).T

    def run(case, *operands):
        code, _, _ = written([case], 1, None, ROWS)
        padded = [np.resize(a, ROWS).astype(dtype) for a in operands]
        return next(launched(code, padded, [dtype]))[: len(operands[0])]

    np.testing.assert_array_equal(run(cases[0], exponents), 2.0**exponents)
    np.testing.assert_array_equal(run(cases[1], 2.0**exponents), exponents)
    np.testing.assert_array_equal(run(cases[2], x, y), expected)


@pytest.mark.full
@emulated.needed
@pytest.mark.parametrize("lanes", [1, 3, 4])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_on_arm(dtype, lanes):
    with emulated.on_arm():
        test_exact_operations_equal_xlas(dtype, lanes, None)
        if dtype.kind == "f":
            test_functions_are_within_4_ulp_and_have_xlas_special_values(dtype, lanes, None)


def every_case(dtype):
    return [*exact_cases(dtype), *(function_cases(dtype) if dtype.kind == "f" else ())]


@pytest.mark.full
@pytest.mark.parametrize("isa", ["avx2", "avx512", "neon"])
@pytest.mark.parametrize("lanes", [1, 3, 8])
def test_no_rule_needs_a_symbol(isa, lanes):
    for dtype in DTYPES:
        code, arrays, dtypes = written(every_case(dtype), lanes, None, ROWS)
        assert linker.compiled(linker.module_text(code, len(arrays) + sum(map(len, dtypes))), isa)


def test_every_real_primitive_has_a_rule_and_every_rule_a_case():
    left_out = """bessel_i0e bessel_i1e complex conj igamma igammac imag polygamma pvary real
    regularized_incomplete_beta reshard sharding_constraint zeta"""
    assert names_of(Kind.ELEMENTWISE) - set(elementwise.RULES) == set(left_out.split())
    assert {case.name for dtype in DTYPES for case in every_case(dtype)} == set(elementwise.RULES)
    assert IS_OLD or all(map(primitive_of, elementwise.RULES))
    assert set(elementwise.COSTS) <= set(elementwise.RULES)
