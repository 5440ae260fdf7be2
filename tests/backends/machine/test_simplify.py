"""A simplified loop gives what the loop gave, and holds only what the generator knows."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random
from jax.extend import core

from jseq._src.backends.machine.parts import dtypes_of
from jseq._src.backends.machine.simplify import LEFT, parts_of, simplified, whole
from jseq._src.jax_utils import jaxprs
from jseq._src.rowir.obstacles import Unsupported

pytestmark = pytest.mark.cpu

CONTROL = ("scan", "while", "cond")


@pytest.fixture(autouse=True)
def _wide_types():
    with (
        jax.enable_x64(True),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        yield


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def assert_simple(jaxpr, seen):
    assert not jaxpr.constvars and not getattr(jaxpr, "consts", ())
    results = [variable for equation in jaxpr.eqns for variable in equation.outvars]
    for one in (jaxpr, *jaxpr.invars, *results):
        assert one not in seen
        seen.add(one)
    needed = jaxprs.needed_for(jaxpr, jaxpr.outvars)
    for equation in jaxpr.eqns:
        name, settings = equation.primitive.name, equation.params
        takes, gives = ([a.aval for a in atoms] for atoms in (equation.invars, equation.outvars))
        assert name in LEFT and not needed.isdisjoint(equation.outvars)
        assert all(dtypes_of(a) == (a.dtype,) and a.sharding.mesh.empty for a in takes + gives)
        assert name in CONTROL or all(a.size for a in takes)
        assert name in (*CONTROL, "broadcast_in_dim") or all(a.size for a in gives)
        assert name != "reshape" or settings["dimensions"] is None
        assert name != "pad" or np.min(settings["padding_config"]) >= 0
        assert name != "dot_general" or len({a.dtype for a in takes + gives}) == 1
        for inner in jaxprs.bodies_of(equation):
            assert_simple(inner, seen)


def with_simple_loops(function, *arguments):
    """Its results, with each of its loops simplified."""
    loops = []

    def apply(equation, operands):
        if jaxprs.name_of(equation) in jaxprs.CALLS:
            return jaxprs.evaluated(jaxprs.body_of(equation), operands, apply)
        if equation.primitive.name not in ("scan", "while"):
            return jaxprs.bind(equation, operands)
        program, captured = simplified(equation.params)
        assert [one.primitive for one in program.jaxpr.eqns] == [equation.primitive]
        core.check_jaxpr(program.jaxpr)
        assert_simple(program.jaxpr, set())
        loops.append(program)
        parts = iter(program(captured, [parts_of(jnp.asarray(a)) for a in operands]))
        return [whole(a.aval, [next(parts) for _ in dtypes_of(a.aval)]) for a in equation.outvars]

    program, captured = jaxprs.traced(function, *arguments)
    results = jax.jit(lambda *a: program(captured, *a, apply=apply))(*arguments)
    assert loops
    return results


def check(function, *arguments, tolerance=1e-12):
    found, expected = with_simple_loops(function, *arguments), jax.jit(function)(*arguments)
    for ours, theirs in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        for a, b in zip(parts_of(ours), parts_of(theirs), strict=True):
            if a.dtype.kind == "f":
                np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)
            else:
                np.testing.assert_array_equal(a, b)


def looped(step):
    """A loop that calls it once."""

    def loop(*arguments):
        return lax.scan(lambda *_: (None, step(*arguments)), None, length=1)[1]

    return loop


@jax.custom_vjp
def with_a_rule(x):
    return x * np.arange(4)


with_a_rule.defvjp(lambda x: (with_a_rule(x), None), lambda _, g: (g * np.arange(4),))


def with_constants(x):
    """Each level closes over arrays of its own."""
    scaled = jax.jit(lambda a: a * normal(4))
    x = lax.switch(x.argmax(), [scaled, jax.jit(lambda a: a + normal(3, 4)[0]), scaled], x)
    x = lax.while_loop(
        jax.jit(lambda a: a @ np.ones(4) < 9), jax.jit(lambda a: abs(a) + np.arange(4)), x
    )
    return lax.scan(lambda a, b: (scaled(a) + b, a), x, x, reverse=True)


def with_dead_code(x):
    jnp.fft.fft(x)
    return lax.scan(lambda a, _: (a * 2, jnp.fft.fft(a)), x, length=2)[0]


def with_empty_arrays(x):
    none = x[:0] * 2
    reduced = none.sum(), none.prod(), (none > 0).all(), (none > 0).any(), none @ none
    carried = lax.fori_loop(0, 2, lambda _, a: (a[0] + 1, a[1] * 2), (none, x))
    written = lax.dynamic_update_slice(x, none, [1]), x.at[none.astype(int)].add(none)
    whole_array = x.at[:].add(x), x.at[...].set(-x), x[None].at[:, :].max(0.0)
    moved = lax.concatenate([none, x], 0), lax.pad(none, x[0], [(1, 2, 0)]), jnp.split(x, [0, 2])
    return reduced, carried, written, whole_array, moved


STEPS = {
    "calls": lambda x: jax.checkpoint(with_a_rule)(jax.nn.relu(lax.stop_gradient(x))),
    "hijax": lambda x: (
        jnp.einsum("i,j->ji", x, x),
        jnp.frexp(x),
        jnp.searchsorted(abs(x).cumsum(), x),
    ),
    "platforms": lambda x: lax.platform_dependent(
        x, cpu=jnp.sin, default=lambda a: jnp.fft.fft(a).real
    ),
    "constants": with_constants,
    "dead code": with_dead_code,
    "empty arrays": with_empty_arrays,
    "stacks": lambda x: (jnp.stack(jnp.unstack(x)[::-1]), jnp.tile(x, (2, 3)), jnp.split(x, [1])),
    "reshape": lambda x: lax.reshape(x.reshape(2, 2), (4,), (1, 0)),
    "pads": lambda x: [lax.pad(x, 7.0, [a]) for a in [(-1, 2, 0), (1, -2, 1), (-5, 3, 0)]],
    "products": lambda x: lax.dot(
        (9 * x).astype("i1"), (50 * x).astype("i1"), preferred_element_type="i4"
    ),
    "indices": lambda x: (x.at[x.argsort()].mul(x), x.at[x.argmax() + 3].get(mode="fill")),
    "batched while": jax.vmap(lambda x: lax.while_loop(lambda a: a < 9, lambda a: a * a + 1, x)),
}


@pytest.mark.parametrize("name", STEPS)
def test_steps(name):
    check(looped(STEPS[name]), normal(4))


def test_gradient_with_integers_and_keys_in_the_carry():
    def step(state, x):
        y, count, key = state
        key, now = random.split(key)
        y = lax.cond(count > 1, lambda: with_a_rule(y), lambda: y * random.normal(now, (4,)))
        return (jnp.tanh(y + x), count + 1, key), None

    def loss(xs, count, key):
        return lax.scan(jax.checkpoint(step), (xs[0], count, key), xs)[0][0].sum()

    check(jax.grad(loss), normal(3, 4), 0, random.key(0))


def test_float0_has_no_parts():
    def loop(x):
        nothing = np.zeros(4, jax.dtypes.float0)
        return lax.scan(lambda a, _: ((a[0] * 2, a[1][::-1]), None), (x, nothing), length=2)[0][0]

    equation = jax.make_jaxpr(loop)(normal(4)).eqns[-1]
    program, _ = simplified(equation.params)
    assert_simple(program.jaxpr, set())
    np.testing.assert_array_equal(program([], normal(4)), [4 * normal(4)])


@pytest.mark.quick(2)
@pytest.mark.parametrize("size", [1, 3, 17])
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("dtype", ["f8", "i4", "u1"])
def test_cumulative(size, reverse, dtype):
    functions = [lax.cumsum, lax.cumprod, lax.cummax, lax.cummin, lax.cumlogsumexp]
    functions = functions[: None if dtype == "f8" else -1]
    x = abs(3 * normal(2, size, 3)).astype(dtype) - np.array(2, dtype)
    check(looped(lambda a: [f(a, 1, reverse) for f in functions]), x)


DRAWS = {
    **{f"u{n}": lambda key, n=n: random.bits(key, (2, 3), f"u{n}") for n in (1, 2, 4, 8)},
    "split": lambda key: (random.split(key, (2, 3)), random.bits(random.clone(key))),
    "fold_in": lambda key: jax.vmap(random.fold_in, (None, 0))(key, jnp.array([0, -1, 2**31])),
    "seeds": lambda key: [
        random.key(random.bits(key, (), "u8").astype(a)) for a in ("i8", "i4", "u4")
    ],
    "raw": lambda key: random.split(random.key_data(key)),
    "moved": lambda key: (
        random.split(key, 3).at[random.randint(key, (2,), 0, 6)].get(mode="fill")[::-1]
    ),
    "chosen": lambda key: jnp.where(random.bernoulli(key), key, random.split(key).at[0].set(key)),
    "equal": lambda key: key == jnp.stack([key, random.fold_in(key, 1)]),
    "permutation": lambda key: random.permutation(key, 5),
}
if "num_streams" in random.bits.__code__.co_varnames:
    DRAWS["streams"] = lambda key: [
        random.bits(key, (3,), dtype, num_streams=n) for dtype in ("u2", "u8") for n in (2, 4)
    ]


@pytest.mark.quick(6)
@pytest.mark.parametrize("name", DRAWS)
@pytest.mark.parametrize("is_mapped", [False, True])
def test_draws(name, is_mapped):
    loop, key = looped(DRAWS[name]), random.key(2**40 + 5)
    check(*((jax.vmap(loop), random.split(key)) if is_mapped else (loop, key)))


ON_COMPLEX = {
    "arithmetic": lambda z: (z * z[::-1] - 2j, -z / (z[0] + 1), z.conj(), jnp.square(z), z == z[1]),
    "functions": lambda z: (abs(z), jnp.exp(z), jnp.log(z), jnp.sqrt(z), z**5, z**-2, z**0),
    "sums": lambda z: (z.sum(), z.prod(), z.cumsum(), z.cumprod(), z @ z, z.real @ z),
    "moves": lambda z: (
        jnp.where(z.real > 0, z, 1j),
        jnp.pad(z, 1),
        jnp.stack([z, z]).T,
        z[:0].prod(),
    ),
    "indices": lambda z: (
        z.at[jnp.array([1, 1, 9])].add(z[:3]),
        z.at[jnp.array([0, 9])].get(mode="fill", fill_value=2 + 3j),
        z.at[jnp.array([0, 9])].get(mode="fill"),
    ),
    "types": lambda z: (z.astype("c8"), (z - z.real).astype(bool), z.real.astype("i4") + z, z != 0),
    "parts": lambda z: (lax.complex(z.real, 1.0), lax.conj(z.real), z > z[0]),
}


@pytest.mark.parametrize("name", ON_COMPLEX)
def test_complex_numbers(name):
    check(looped(ON_COMPLEX[name]), normal(4, 2) @ [1, 1j])


@pytest.mark.quick(3)
@pytest.mark.parametrize("function", [lax.abs, lax.exp, lax.log, lax.sqrt, lax.div, lax.mul])
def test_special_complex_numbers(function):
    # What an overflowing product gives depends on whether the compiler fuses it with the sum.
    values = [
        0.0,
        -0.0,
        1,
        -2.5,
        1e100 if function is lax.mul else 1e200,
        -1e-200,
        np.inf,
        -np.inf,
        np.nan,
    ]
    z = np.array([complex(*pair) for pair in itertools.product(values, repeat=2)])
    operands = np.meshgrid(z, z) if function in (lax.div, lax.mul) else [z]
    if function is lax.abs:  # For inf + NaN i, only the newer XLA gives infinity as C does.
        np.testing.assert_allclose(with_simple_loops(looped(function), z)[0], abs(z), rtol=1e-12)
    else:
        check(looped(function), *operands)


@pytest.mark.quick(2)
@pytest.mark.parametrize("size", [1, 2, 5])
def test_solves_and_their_gradients(size):
    def step(a, b):
        factor = jnp.linalg.cholesky(a @ a.T + jnp.eye(size))
        return jnp.linalg.solve(a, jax.scipy.linalg.cho_solve((factor, True), b)).sum()

    total = jax.value_and_grad(lambda *a: looped(step)(*a)[0], (0, 1))
    check(total, normal(size, size), normal(size), tolerance=1e-9)


def test_pivots():
    pivots = np.int32([[2, 1, 3], [3, 3, 3], [0, 1, 2], [9, -1, 2]])
    check(looped(lambda a: lax.linalg.lu_pivots_to_permutation(a, 4)), pivots)


@pytest.mark.quick(2)
@pytest.mark.parametrize("size", [1, 2, 5, 40])
def test_tridiagonal_solve(size):
    diagonals = normal(3, 4, size)
    diagonals[0, :, 0] = diagonals[2, :, -1] = np.nan  # outside the matrix
    diagonals[1, 1, 0] = 0  # It needs a swap.
    diagonals[:, 2, -1] = 0  # It is singular.
    check(looped(lax.linalg.tridiagonal_solve), *diagonals, normal(4, size, 2), tolerance=1e-9)


@pytest.mark.quick(2)
@pytest.mark.parametrize("dtype", ["f4", "f8", "i4", "u1", "?"])
def test_sorting(dtype):
    x = np.array([[2, np.nan, 0, -0.0, np.inf, 2, -np.inf, np.nan, -1]] * 2)
    x = (x if dtype[0] == "f" else np.nan_to_num(x, posinf=3, neginf=-3).astype(int)).astype(dtype)

    def step(a):
        by_two = lax.sort((a.T, a.T[::-1]), 0, num_keys=2)
        return a.sort(), a.argsort(), by_two, lax.top_k(a, 7)

    check(looped(step), x)


@pytest.mark.quick(3)
@pytest.mark.parametrize(
    "step",
    [
        lambda x, key: random.normal(random.split(key)[1], (2, 4)) * x,
        lambda x, key: jnp.tile(x, 2).cumsum() + jnp.tile(x, 9).cumsum().sum(),
        lambda x, key: jnp.linalg.solve(jnp.linalg.cholesky(jnp.diag(x)), x.sort()),
        lambda x, key: lax.linalg.tridiagonal_solve(x, x, x, x[:, None]),
        lambda x, key: abs((x + 1j).prod()),
    ],
)
def test_the_axis_of_a_vmap_stays_whole(step):
    rows = 7  # No other size has this factor.
    keys = random.split(random.key(0), rows)
    equation = jax.make_jaxpr(jax.vmap(looped(step)))(normal(rows, 4), keys).eqns
    equation = next(one for one in equation if one.primitive.name == "scan")
    program, _ = simplified(equation.params)
    for one in jaxprs.equations_in(program.jaxpr):
        if any(rows in atom.aval.shape for atom in one.invars):
            assert all(atom.aval.shape.count(rows) == 1 for atom in one.outvars), one


def in_the_old_layout(x):
    with jax.threefry_partitionable(False):
        return random.normal(random.key(0), x.shape)


REFUSED = {
    "works on float16": lambda x: x.astype("f2") * 2,
    "works on key<rbg>": lambda x: random.normal(random.key(0, impl="rbg")),
    "jax_threefry_partitionable": in_the_old_layout,
    "random_gamma": lambda x: random.gamma(random.key(0), x),
    "debug_": lambda x: (jax.debug.print("{}", x), x)[1],
    "sets precision": lambda x: lax.dot(x, x, precision=lax.DotAlgorithmPreset.F64_F64_F64),
    "sets update_jaxpr": lambda x: x.at[1].apply(jnp.sin),
    "changes the width": lambda x: lax.bitcast_convert_type(x, np.uint32),
    "tan works on complex": lambda x: jnp.tan(x * 1j),
    "sort is not": lambda x: jnp.tile(x, 9).sort(),
    "(get|swap|ref) ": lambda x: jax.new_ref(x)[0],
    "igamma .*test_simplify.py.*; fft .*test_simplify.py": lambda x: jnp.fft.fft(lax.igamma(x, x)),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals(message):
    with pytest.raises(Unsupported, match=message):
        with_simple_loops(looped(REFUSED[message]), normal(4))


def test_types_lose_their_mesh():
    mesh = jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Explicit,))

    def loop(x):
        return lax.scan(lambda a, _: (a[::-1] * jnp.arange(2) + x.sum(), a), x, length=2)

    with jax.set_mesh(mesh):
        rows = jax.P("rows")
        mapped = jax.shard_map(loop, in_specs=rows, out_specs=rows)
        jaxpr = jax.make_jaxpr(mapped)(jax.device_put(normal(4), rows))
        equation = next(one for one in jaxprs.equations_in(jaxpr) if one.primitive.name == "scan")
        program, _ = simplified(equation.params)
    assert_simple(program.jaxpr, set())
    core.check_jaxpr(program.jaxpr)


@pytest.mark.full
@pytest.mark.parametrize("solver", ["Tsit5", "Kvaerno5"])
@pytest.mark.parametrize("transform", ["value", "vmap", "gradient"])
def test_diffrax(solver, transform, monkeypatch):
    diffrax = pytest.importorskip("diffrax")

    def solve(k):
        term = diffrax.ODETerm(lambda t, y, _: jnp.stack([y[1], -k * y[0] - y[1] ** 3]))
        steps, saved = diffrax.PIDController(1e-6, 1e-6), diffrax.SaveAt(ts=[0.3, 0.6, 1.0])
        problem = term, getattr(diffrax, solver)(), 0.0, 1.0, 0.01, jnp.ones(2)
        return diffrax.diffeqsolve(*problem, saveat=saved, stepsize_controller=steps).ys.sum()

    if (solver, transform) == ("Kvaerno5", "gradient"):
        # Lineax raises from a callback if a transposed solve fails, unless it is told otherwise.
        with pytest.raises(Unsupported, match=r"^pure_callback [^;]*$"):
            with_simple_loops(jax.grad(solve), 2.0)
        monkeypatch.setattr("equinox._errors.EQX_ON_ERROR", "nan")
        jax.clear_caches()
    function = {"value": solve, "vmap": jax.vmap(solve), "gradient": jax.grad(solve)}[transform]
    check(function, np.array([2.0, 9.0]) if transform == "vmap" else 2.0, tolerance=1e-9)
