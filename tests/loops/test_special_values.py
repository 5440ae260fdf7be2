"""Every operation of each back end, in each dtype, on the values where implementations differ.

The oracle is XLA's plain scan. Each result is a part of the next state, so none can be moved out of
the loop, and they are carried as bits, so that the sign of a zero counts.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import linalg
from loops.small_loops import each_way, run_on

import jseq
from jseq._src.backends.costs import Way

pytestmark = pytest.mark.cpu

TINY = float(np.finfo(np.float32).tiny)
SIZES = 0, 4 * TINY, 1e-20, 0.25, 0.5, 1, 1.5, 2, 2.5, 9, 86.9, 87.3, 88.7, 126, 1e9, 3e38, np.inf
FLOATS = [*SIZES, *(-float(size) for size in SIZES), np.nan]


def named(names):
    return {name: getattr(lax, name) for name in names.split() if hasattr(lax, name)}


def of_one(functions):
    return {name: lambda a, _, f=f: f(a) for name, f in functions.items()}


def along_pairs(functions):
    return {
        name: lambda a, b, f=f: f(jnp.stack([a, b, a], -1)).reshape(*a.shape, -1)[..., -1]
        for name, f in functions.items()
    }


def casts(*dtypes):
    return {f"to {np.dtype(t)}": lambda a, _, t=t: a.astype(t) for t in dtypes}


ORDERED = named("eq ne lt le gt ge max min") | {
    "clamp": lambda a, b: lax.clamp(b, a, lax.max(b, jnp.ones_like(b))),
    "where": lambda a, b: jnp.where(a < b, a, b),
}
EXTREMES = along_pairs({"greatest": lambda a: a.max(-1), "least": lambda a: a.min(-1)})
OF_FLOATS = (
    of_one(
        named("abs neg sign floor ceil round is_finite square sqrt rsqrt cbrt logistic erf erfc")
    )
    | of_one(
        named("exp expm1 log log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh")
    )
    | of_one(
        {"rint": jnp.rint, "log2": jnp.log2, "cube": lambda a: a**3, "inverse": lambda a: a**-1}
    )
    | named("add sub mul div rem pow atan2")
    | ORDERED
    | EXTREMES
    | along_pairs({"argmax": lambda a: a.argmax(-1), "argmin": lambda a: a.argmin(-1)})
    | along_pairs({"cummax": lambda a: lax.cummax(a, a.ndim - 1)})
    | casts(bool, np.int8, np.uint8, np.int32, np.float16, jnp.bfloat16, np.float32)
)
BITWISE = named("bitwise_and bitwise_or bitwise_xor") | of_one(named("bitwise_not"))
SHIFTS = named("shift_left shift_right_logical")
OF_INTEGERS = (
    named("add sub mul")
    | of_one(named("neg"))
    | BITWISE
    | ORDERED
    | casts(bool, np.int8, np.uint16, np.int32, np.uint32, np.float32)
    | {"look-up": lambda a, _: jnp.arange(5.0).at[a].get(mode="clip")}
    | {"filled": lambda a, _: jnp.arange(5, dtype=a.dtype).at[a].get(mode="fill")}
)
NARROW = OF_INTEGERS | EXTREMES | named("div rem") | of_one(named("sign square"))
NARROW |= {"widened": lambda a, b: lax.mul(a, b, out_dtype=np.float32)}
OPERATIONS = {
    "float32": OF_FLOATS
    | of_one({"signbit": lambda a: jnp.signbit(a) & (a == a)})
    | {"searched": lambda a, _: jnp.searchsorted(np.float32([-np.inf, -1, 0, 0, 2, np.nan]), a)},
    "bfloat16": OF_FLOATS,
    "float16": OF_FLOATS,
    "int32": NARROW | SHIFTS | named("shift_right_arithmetic") | of_one(named("abs")),
    "uint32": OF_INTEGERS | SHIFTS | {"halved": lambda a, _: a // 2},
    "int8": NARROW | of_one(named("abs")),
    "uint8": NARROW,
    "int16": NARROW,
    "bool": BITWISE | named("eq ne lt le max min") | casts(np.int8, np.uint32, np.float32),
}


def values_of(dtype):
    if dtype == np.bool_:
        return np.array([False, True])
    if jnp.issubdtype(dtype, jnp.floating):
        with np.errstate(over="ignore"):
            return np.array(FLOATS).astype(dtype)
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    values = least, least + 1, -7, -1, 0, 1, 2, 3, 7, 31, 32, 33, most // 2 + 1, most - 1, most
    return np.array(values).astype(dtype)


def as_bits(a):
    if jnp.issubdtype(a.dtype, jnp.floating):
        return lax.bitcast_convert_type(a.astype(np.float32), np.int32)
    return a.astype(np.int32)


def from_bits(bits, dtype):
    is_float = jnp.issubdtype(dtype, jnp.floating)
    return (lax.bitcast_convert_type(bits, np.float32) if is_float else bits).astype(dtype)


def differences(got, expected, dtype):
    """Floats may differ by rounding, but not in being NaN, infinite, zero or negative."""
    if not jnp.issubdtype(dtype, jnp.floating):
        return got != expected
    got, expected = got.view(np.float32), expected.view(np.float32)
    with np.errstate(all="ignore"):
        close = abs(got - expected) <= max(1e-5, 2 * jnp.finfo(dtype).eps) * abs(expected)
    same = (got == expected) | (close & np.isfinite(expected))
    return ~(
        same & (np.signbit(got) == np.signbit(expected)) | (np.isnan(got) & np.isnan(expected))
    )


@each_way
@pytest.mark.kernel
@pytest.mark.parametrize("name", OPERATIONS)
def test_each_operation_gives_xlas_result(way, name):
    dtype, operations = jnp.dtype(name), OPERATIONS[name]
    pairs = np.array(list(itertools.product(values_of(dtype), repeat=2)), dtype)
    if way is Way.MACHINE_CODE:  # which takes no large reduction, and no half precision
        if dtype.itemsize == 2 and jnp.issubdtype(dtype, jnp.floating):
            pytest.skip("machine code has no half precision")
        operations = {key: f for key, f in operations.items() if "float16" not in key}
    first, second = (np.asarray(as_bits(a)).reshape(-1, len(values_of(dtype))) for a in pairs.T)

    def f(state, xs):
        def step(state, x):
            a, b = jnp.unstack(from_bits(state, dtype), axis=1), from_bits(x, dtype)
            return jnp.stack(
                [as_bits(g(u, b)) for g, u in zip(operations.values(), a, strict=True)], 1
            ), None

        return lax.scan(step, state, xs)[0]

    args = np.stack([first] * len(operations), 1), second[None]
    got, expected = (
        np.asarray(run_on(way, jseq.fuse(f, implementation=way), *args)),
        np.asarray(jax.jit(f)(*args)),
    )
    wrong = {}
    for n, (key, g) in enumerate(operations.items()):
        ours, xlas = got[:, n].ravel(), expected[:, n].ravel()
        result = jax.eval_shape(g, *pairs.T).dtype
        if (at := np.flatnonzero(differences(ours, xlas, result))).size:
            wrong[key] = [
                (
                    *pairs[k].tolist(),
                    from_bits(ours[k], result).item(),
                    from_bits(xlas[k], result).item(),
                )
                for k in at[:: -(-at.size // 4)]
            ]
    assert not wrong, "\n".join(map(str, wrong.items()))


def run_once(way, function, h):
    return run_on(
        way,
        lambda h: jseq.scan(lambda h, _: (function(h), None), h, length=1, implementation=way)[0],
        h,
    )


@pytest.mark.kernel
def test_powers_of_two_are_exact():
    exponents = np.arange(-126, 128, dtype=np.float32).reshape(2, -1)
    powers = np.ldexp(np.float32(1), np.int32(exponents))
    np.testing.assert_array_equal(run_once(Way.KERNEL, jnp.exp2, exponents), powers)
    if hasattr(lax, "log2"):  # Before that, JAX divides by log(2).
        np.testing.assert_array_equal(run_once(Way.KERNEL, jnp.log2, powers), exponents)


@pytest.mark.kernel
@pytest.mark.parametrize("name", ["exp", "logistic"])
def test_nothing_underflows_before_float32_does(name):
    x = np.linspace(-87.33, -85, 512, dtype=np.float32).reshape(2, -1)
    np.testing.assert_allclose(
        run_once(Way.KERNEL, getattr(lax, name), x), np.exp(np.float64(x)), 1e-5
    )


@pytest.mark.kernel
@pytest.mark.parametrize("width", [2, 40])
def test_a_sum_of_negative_zeros_is_xlas(width):
    def f(h):
        return h + 1 / h.sum(-1, keepdims=True)

    h = np.full((4, width), -0.0, np.float32)
    np.testing.assert_array_equal(run_once(Way.KERNEL, f, h), jax.jit(f)(h))


SOLVERS = {
    "cholesky": lambda a: jnp.linalg.cholesky(a),
    "positive solve": lambda a: linalg.cho_solve((jnp.linalg.cholesky(a), True), jnp.ones_like(a)),
    "solve": lambda a: jnp.linalg.solve(a, jnp.ones_like(a)),
}


@each_way
@pytest.mark.parametrize("name", SOLVERS)
def test_an_infinite_variance_leaves_the_rest_finite(way, name):
    factors = np.random.default_rng(0).standard_normal((4, 3, 3))
    matrices = np.float32(factors @ factors.mT + np.eye(3))
    matrices[range(3), range(3), range(3)] = np.inf
    expected, got = jax.jit(SOLVERS[name])(matrices), run_once(way, SOLVERS[name], matrices)
    known = ~np.isnan(expected)  # Pivoting may multiply an infinity by zero.
    assert known[0].all()
    np.testing.assert_allclose(got[known], expected[known], atol=1e-5)
