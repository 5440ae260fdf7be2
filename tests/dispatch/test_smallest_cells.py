"""The smallest built-in cells run as machine code by default, and nothing else changes."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from harness import (
    FUSED_KINDS,
    assert_close,
    assert_conforms,
    gradient_of,
    kernels_in,
    problem,
    random_flags,
    random_like,
    sequence_function,
    stack,
)

import jseq
from jseq._src.backends.machine import linker
from jseq._src.dispatch import machine_code

pytestmark = [pytest.mark.cpu, pytest.mark.filterwarnings("error:A back end of jseq failed")]


def small(kind, steps=120, batch=37, hidden=3, **structure):
    return problem(kind, steps, batch, 2, hidden, **structure)


def runs_on(function, *args):
    text = jax.jit(function).lower(*args).as_text()
    return kernels_in(text) | ({"machine"} if "@jseq_machine" in text else set())


def assert_slope_conforms(function, reference, args):
    """Values, and the gradient along a random direction."""
    assert runs_on(function, *args) == runs_on(gradient_of(function), *args) == {"machine"}
    assert_close(jax.jit(function)(*args), reference(*args))
    direction = random_like(np.random.default_rng(1), args)
    slope = oracle.derivative(lambda *a: (reference(*a)[0] ** 2).sum(), args, direction)
    gradients = oracle.widen(jax.jit(gradient_of(function))(*args))
    assert_close(oracle.dot(gradients, direction), slope, 1e-4)


@pytest.mark.quick(2)
@pytest.mark.parametrize("kind", FUSED_KINDS)
@pytest.mark.parametrize(
    "shape, structure, reverse",
    [
        ((4100, 1), {}, True),
        ((120, 37, 2), {"layers": 2, "bidirectional": True}, False),
        pytest.param((700, 6), {"bias": False}, False, marks=pytest.mark.full),
    ],
)
def test_values_and_gradients_are_the_oracles(kind, shape, structure, reverse):
    args = small(kind, *shape, **structure)
    function = sequence_function(kind, reverse=reverse)
    assert runs_on(function, *args) == runs_on(gradient_of(function), *args) == {"machine"}
    assert_conforms(kind, None, args, reverse=reverse, resets=random_flags(args[1])["resets"])


@pytest.mark.parametrize(
    "kind, structure, options",
    [
        ("lstm", {"projection": 2, "peepholes": True}, {}),
        ("gru", {}, {"reset_after": False}),
        ("rnn", {"bidirectional": True}, {}),
    ],
)
def test_variants(kind, structure, options):
    args = small(kind, **structure)
    options = options | {"resets": random_flags(args[1])["resets"]}
    assert_slope_conforms(
        sequence_function(kind, **options), lambda *a: oracle.run(kind, *a, **options), args
    )


@pytest.mark.parametrize("kind", ["gru", "rnn"])
def test_an_ensemble(kind):
    members = [small(kind, batch=1, seed=seed) for seed in range(35)]

    def reference(*args):
        each = (jax.tree.map(lambda a, n=n: a[n], args) for n in range(35))
        return stack([oracle.run(kind, *one) for one in each])

    assert_slope_conforms(jax.vmap(sequence_function(kind)), reference, stack(members))


@pytest.mark.parametrize("kind", ["lstm", "rnn"])
@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_sharded_batch(kind, axis_type):
    params, *rows = small(kind, batch=36)
    mesh = jax.make_mesh((jax.device_count(),), ("rows",), (axis_type,))
    params = jax.device_put(params, jax.NamedSharding(mesh, jax.P()))
    args = params, *jax.device_put(rows, jax.NamedSharding(mesh, jax.P(None, "rows")))
    with jax.set_mesh(mesh):
        assert_slope_conforms(
            sequence_function(kind), lambda *a: oracle.run(kind, *oracle.widen(a)), args
        )


@pytest.mark.parametrize("kind", ["gru", "rnn"])
def test_forward_mode_and_second_derivatives(kind):
    args = small(kind)
    direction = random_like(np.random.default_rng(1), args)

    def derivatives(implementation):
        function = sequence_function(kind, implementation)
        both = function, gradient_of(function)
        return jax.jit(lambda *a: [jax.jvp(f, *a)[1] for f in both])(args, direction)

    first, second = derivatives(None)
    assert_close(first, oracle.derivative(lambda *a: oracle.run(kind, *a), args, direction))
    assert_close(second, derivatives("xla")[1], 1e-4)


def test_named_implementations_and_exports_keep_their_meanings():
    args = small("lstm")
    assert runs_on(sequence_function("lstm", "native"), *args) == {"forward"}
    assert not runs_on(sequence_function("lstm", "xla"), *args)
    exported = jax.export.export(jax.jit(jseq.lstm))(*args)
    assert "custom_call @jseq_" not in exported.mlir_module()
    assert_close(exported.call(*args), oracle.run("lstm", *args))


def test_the_kernel_keeps_what_it_does_better_or_alone():
    params, x, _ = small("lstm")
    calls = [
        (jseq.lstm, params, x[:10]),
        (jseq.lstm, small("lstm", hidden=16)[0], x),
        (jseq.lstm, *jax.tree.map(jnp.bfloat16, (params, x))),
        (jseq.lstm, jseq.prepare(params, dtype="int8"), x),
        (sequence_function("lstm", lengths=np.arange(37)), params, x),
        (sequence_function("lstm", precision="F32_F32_F32"), params, x),
    ]
    for call in calls:
        assert runs_on(*call) == {"forward"}


def test_constant_and_prepared_weights():
    params, x, state = small("gru", 64, 64)
    expected = oracle.run("gru", params, x, state)
    assert runs_on(lambda x: jseq.gru(params, x), x) == {"machine"}
    assert_close(jax.jit(lambda x: jseq.gru(params, x, state))(x), expected)
    assert_close(jax.jit(jseq.gru)(jseq.prepare(params), x, state), expected)


def test_without_llvmlite_the_kernel_runs(monkeypatch):
    monkeypatch.setattr(linker, "missing", lambda: "llvmlite is not installed")
    assert runs_on(jseq.lstm, *small("lstm", 121)) == {"forward"}


def test_a_failure_of_the_generator_is_a_warning(monkeypatch):
    monkeypatch.setattr(machine_code, "MachineLoop", lambda *_: 1 / 0)
    args = small("lstm", 122)
    with pytest.warns(match="A back end of jseq failed.*ZeroDivisionError"):
        assert_close(jseq.lstm(*args), oracle.run("lstm", *args))


def test_explain_names_it():
    (row,) = jseq.explain(gradient_of(jseq.gru), *small("gru"))
    assert row.forward.runs_on == row.backward.runs_on == "machine code"
