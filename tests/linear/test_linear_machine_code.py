"""A long linear recurrence with a small state runs as machine code, on one CPU."""

import functools

import jax
import jax.numpy as jnp
import linear_problems as problems
import numpy as np
import pytest
from linear_problems import assert_near, problem, recurrence

import jseq
from jseq._src.backends.machine import linker

pytestmark = [pytest.mark.cpu, pytest.mark.filterwarnings("error:A back end of jseq failed")]


def compiled_loops(function, *args):
    return jax.jit(function).lower(*args).compile().as_text().count('target="jseq_machine')


def assert_conforms(args, flags, reverse=False, tolerance=1e-5):
    with np.errstate(invalid="ignore"):
        outputs = problems.run(*args, **flags, reverse=reverse)
        cotangents = problems.cotangents_for(outputs, args[1].dtype)
        expected = outputs, problems.gradients(args, cotangents, **flags, reverse=reverse)
    training = functools.partial(problems.training, reverse=reverse)
    program = jax.jit(training).lower(args, cotangents, flags).compile()
    assert program.as_text().count('target="jseq_machine') == 2
    assert_near(program(args, cotangents, flags), expected, tolerance)


@pytest.mark.quick(4)
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("constant", [False, True])
@pytest.mark.parametrize("batch, width", [((), 1), ((7,), 3), ((2, 4), 32)])
def test_values_and_gradients_are_the_oracles(batch, width, constant, reverse):
    a, b, state, reset_state = problem(70, batch, width, constant=constant)
    a, rng = a / 1.2, np.random.default_rng(0)
    flags = {"mask": rng.random((70, *batch)) < 0.8, "resets": rng.random((70, *batch)) < 0.1}
    assert_conforms((a, b, None, None), {}, reverse)
    assert_conforms((a, b, state, reset_state), flags, reverse)


@pytest.mark.parametrize("reverse", [False, True])
def test_nan_in_padding_reaches_nothing(reverse):
    a, b, state, _ = problem(70)
    lengths = np.array([70, 0, 33, 1])
    for array in (a, b):
        array[np.arange(70)[:, None] >= lengths] = np.nan
    assert_conforms((a, b, state, None), {"lengths": lengths}, reverse)


def test_float64():
    with jax.enable_x64():
        assert_conforms(problem(70, dtype=np.float64), {}, tolerance=1e-12)


def test_vmap_and_a_second_derivative():
    a, b, state, _ = problem(70)

    def by_scan(a, b, state):
        return jax.lax.scan(lambda h, now: (now[0] * h + now[1],) * 2, state, (a, b))[1]

    def curvature(f, a, b, state):
        gradient = jax.grad(lambda a: (jax.vmap(f, (1, 1, 0))(a, b, state) ** 2).sum())
        return jax.grad(lambda a: (gradient(a) * b).sum())(a)

    ours = functools.partial(curvature, lambda *args: jseq.linear_recurrence(*args)[0])
    assert compiled_loops(ours, a, b, state) == 4
    assert_near(jax.jit(ours)(a, b, state), curvature(by_scan, a, b, state))


@pytest.mark.parametrize(
    "shape, dtype",
    [
        ((20, 4, 3), np.float32),
        ((70, 7, 100), np.float32),
        ((100_000, 4, 32), np.float32),
        ((70, 4, 3), np.complex64),
    ],
)
def test_xla_keeps_what_would_not_gain(shape, dtype):
    array = jax.ShapeDtypeStruct(shape, dtype)
    assert not compiled_loops(jseq.linear_recurrence, array, array)
    assert jseq.explain(jseq.linear_recurrence, array, array)[0].forward.runs_on == "scan"


def test_exports_and_shards_and_a_missing_llvmlite_have_xlas_loop(monkeypatch):
    a, b, state, reset_state = args = problem(71)
    expected = problems.run(*args)
    assert jseq.explain(recurrence, *args)[0].forward.runs_on == "machine code"
    assert_near(problems.in_form("sequential", recurrence)(*args), expected)
    mesh = jax.make_mesh((jax.device_count(),), ("rows",), (jax.sharding.AxisType.Auto,))
    a, b = jax.device_put((a, b), jax.NamedSharding(mesh, jax.P(None, "rows")))
    assert_near(jax.jit(recurrence)(a, b, state, reset_state), expected)
    monkeypatch.setattr(linker, "missing", lambda: "llvmlite is not installed")
    assert not compiled_loops(jseq.linear_recurrence, *[jnp.ones((72, 4, 3))] * 2)
