"""Which steps the CPU kernel interprets, which it leaves to the scan, and that none is misread."""

import functools
import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from harness import (
    assert_close,
    assert_same,
    cotangents_for,
    gradient_of,
    kernels_called,
    normal,
    problem,
    random_flags,
    random_like,
    sampled,
    sequence_function,
    with_gradients,
)
from jax import lax

import jseq
from jseq._src.backends.cpu.backend import INTERPRETER
from jseq._src.backends.interface import Backend
from jseq._src.backends.xla.step_scan import STEP_SCAN

pytestmark = pytest.mark.cpu
T, B, INPUTS, H = 5, 3, 4, 6
RNG = np.random.default_rng(0)
FOR_EACH_ROW, MEMORY = normal(RNG, B, H), normal(RNG, B, 4, H)


def unrolled(step, implementation, **options):
    return functools.partial(jseq.unroll, step, implementation=implementation, **options)


def rnn_with(function):
    """A plain RNN's step, whose sums go through `function(sums, cell, h)`."""

    def step(cell, x, h):
        h = jnp.tanh(function(x @ cell["kernel"] + h @ cell["recurrent_kernel"], cell, h))
        return h, h

    return step


def assert_as_on_the_scan(step, args, implementation="native", tolerance=2e-5, **flags):
    cotangents = cotangents_for(jax.eval_shape(unrolled(step, "xla"), *args))
    got, expected = (
        with_gradients(unrolled(step, one))(args, cotangents, **flags)
        for one in (implementation, "xla")
    )
    assert_close(got, expected, tolerance)


VARIANTS = [
    ("rnn", {}, {}),
    ("rnn", {"bias": False}, {"activation": jax.nn.relu}),
    ("gru", {}, {"reset_after": False}),
    ("gru", {}, {"gate_activation": jax.nn.hard_sigmoid}),
    ("lstm", {"projection": 5}, {}),
    ("lstm", {"peepholes": True}, {}),
    ("lstm", {"peepholes": True, "projection": 19}, {"activation": jax.nn.soft_sign}),
]
AS_IN_NUMPY = {
    jax.nn.relu: lambda a: np.where(a.real > 0, a, 0),
    jax.nn.hard_sigmoid: lambda a: np.where(abs(a.real) < 3, a / 6 + 0.5, a.real > 0),
    jax.nn.soft_sign: lambda a: a / (1 + a * np.sign(a.real)),
}


@pytest.mark.parametrize(
    "variant, batch",
    sampled(
        list(itertools.product(range(len(VARIANTS)), [(), (7,), (2, 3)])), 5, pytest.mark.kernel
    ),
)
def test_variants_are_the_oracles(variant, batch):
    kind, structure, options = VARIANTS[variant]
    args = problem(kind, 6, batch, 5, 21, bidirectional=True, **structure)
    flags, function = random_flags(args[1]), sequence_function(kind, "native", **options)
    options = {name: AS_IN_NUMPY.get(value, value) for name, value in options.items()}
    expected = functools.partial(oracle.run, kind, **flags, **options)
    cotangents = cotangents_for(expected(*args))
    outputs, gradients = with_gradients(function)(args, cotangents, **flags)
    assert_close(outputs, expected(*args))
    direction = random_like(np.random.default_rng(1), args)
    slope = oracle.dot(cotangents, oracle.derivative(expected, args, direction))
    assert_close(oracle.dot(gradients, direction), slope, 1e-4)


@pytest.mark.parametrize("kind, structure, options", VARIANTS)
@pytest.mark.quick(4)
def test_variants_run_on_the_kernel_by_default(kind, structure, options):
    function = gradient_of(sequence_function(kind, **options))
    text = jax.jit(function).lower(*problem(kind, **structure)).as_text()
    assert text.count("custom_call @jseq_interpret") == 2
    assert "stablehlo.while" not in text


def test_recurrent_dropout_has_the_scans_masks_and_gradients():
    args = problem("lstm", bidirectional=True)

    def results(implementation):
        def run(params, x, state, rate):
            options = {"key": jax.random.key(1), "implementation": implementation}
            return jseq.lstm(params, x, state, recurrent_dropout=rate, **options)

        return with_gradients(run)((*args, 0.4), cotangents_for(oracle.run("lstm", *args)))

    assert_close(results("native"), results("xla"))


@pytest.mark.parametrize("cell", [nn.GRUCell(H), nn.LSTMCell(H), nn.OptimizedLSTMCell(H)])
@pytest.mark.quick(1)
def test_flax_cells(cell):
    x, carry = normal(RNG, T, B, INPUTS), cell.initialize_carry(jax.random.key(0), (B, INPUTS))
    params = jax.eval_shape(cell.init, jax.random.key(0), carry, x[0])
    state = jax.tree.map(lambda a: normal(RNG, 1, *a.shape), carry)
    args = {"l0": jax.tree.map(lambda a: 0.4 * a, random_like(RNG, params))}, x, state
    assert_as_on_the_scan(lambda p, x, carry: cell.apply(p, carry, x)[::-1], args)


@jax.custom_vjp
def clipped_gradient(a):
    return a


clipped_gradient.defvjp(lambda a: (a, None), lambda _, d: (jnp.clip(d, -0.1, 0.1),))


@jax.custom_vjp
def normalised_gradient(a):
    return a


normalised_gradient.defvjp(lambda a: (a, None), lambda _, d: (d / (1 + jnp.linalg.norm(d)),))


@jax.custom_jvp
def spike(a):
    return (a > 0).astype(a.dtype)


spike.defjvp(lambda p, t: (spike(*p), t[0] / (1 + 5 * p[0] ** 2)))


@jax.custom_jvp
def scaled_by_the_batch(a, gain):
    return a * gain


scaled_by_the_batch.defjvp(lambda p, t: (p[0] * p[1], t[0] * p[1] + t[1] * p[0].mean(0)))

SUPPORTED = {
    "surrogate gradient": lambda a, cell, h: spike(a) + 0.1 * a,
    "straight through": lambda a, cell, h: a + lax.stop_gradient(jnp.round(3 * a) / 3 - a),
    "clipped gradient": lambda a, cell, h: clipped_gradient(a + cell["bias"]),
    "a mask for each row": lambda a, cell, h: a * (FOR_EACH_ROW > 0),
    "parameters for each row": lambda a, cell, h: a * (FOR_EACH_ROW * cell["bias"]),
    "tied weights": lambda a, cell, h: jnp.tanh(a) @ cell["recurrent_kernel"].T,
    "attention": lambda a, cell, h: jnp.einsum(
        "bs,bsh->bh", jax.nn.softmax(jnp.einsum("bsh,bh->bs", MEMORY * cell["bias"], a)), MEMORY
    ),
    "an outer product": lambda a, cell, h: (a[:, :, None] * h[:, None]).mean(1) + a,
    "rows last": lambda a, cell, h: (cell["recurrent_kernel"] @ a.T).T,
    "sorted parameters": lambda a, cell, h: a + jnp.sort(cell["bias"]),
    "a running sum": lambda a, cell, h: jnp.cumsum(a, -1) / H,
    "integers": lambda a, cell, h: a + ((30 * a).astype(np.int8) * 9 // 7 % 3).astype(np.float32),
    "booleans by a matrix": lambda a, cell, h: a + (h > 0) @ cell["recurrent_kernel"],
    "an index that is computed": lambda a, cell, h: a + cell["recurrent_kernel"][h.argmax(-1)],
    "a scatter": lambda a, cell, h: jax.vmap(lambda a, n: a.at[n].add(1).at[n - 2].set(a[n]))(
        a, h.argmin(-1)
    ),
    "a depthwise product": lambda a, cell, h: jnp.einsum(
        "bkf,kf->bf", jnp.stack([a, h, a * h, a], 1), cell["kernel"]
    ),
    "interleaved": lambda a, cell, h: jnp.stack([a[:, ::2], h[:, 1::2]], -1).reshape(B, H),
}


@pytest.mark.parametrize("name", SUPPORTED)
@pytest.mark.quick(6)
def test_a_step_that_the_kernel_runs(name):
    args = problem("rnn", T, B, INPUTS, H)
    assert_as_on_the_scan(rnn_with(SUPPORTED[name]), args, **random_flags(args[1]))


# T, B, I and H at which the default takes the kernel for a step that can run on it.
LARGE = 20, 32, 16, 64
SQUARE = normal(RNG, 32, 32) / 6
UNSUPPORTED = {
    "reduce_sum mixes the rows": lambda a, cell, h: a - a.mean(0),
    "reduce_max mixes the rows": lambda a, cell, h: a / jnp.abs(a).max(),
    "dot_general mixes the rows": lambda a, cell, h: SQUARE @ a,
    "rev mixes the rows": lambda a, cell, h: a[::-1],
    "slice mixes the rows": lambda a, cell, h: a + a[:1],
    "reshape mixes the rows": lambda a, cell, h: a.reshape(a.shape[::-1]).T,
    "add mixes the rows": lambda a, cell, h: jnp.tile(a[:, :32] + a[:, :32].T, 2),
    "sort is not among": lambda a, cell, h: jnp.sort(a),
    "computes in uint32": lambda a, cell, h: a + (3 * a * a).astype(np.uint32),
    "side effect": lambda a, cell, h: (jax.debug.callback(lambda _: None, a), a)[1],
}


def test_the_default_takes_the_kernel_at_the_large_sizes():
    run, args = unrolled(rnn_with(lambda a, cell, h: a), None), problem("rnn", *LARGE)
    assert kernels_called(run, *args) == kernels_called(gradient_of(run), *args) == {"interpret"}


@pytest.mark.parametrize("reason", UNSUPPORTED)
def test_any_other_step_runs_on_the_scan(reason):
    step, args = rnn_with(UNSUPPORTED[reason]), problem("rnn", *LARGE)
    with pytest.raises(NotImplementedError, match=reason):
        unrolled(step, "native")(*args)
    assert_close(*(jax.jit(unrolled(step, one))(*args) for one in (None, "xla")))


@pytest.mark.parametrize(
    "function, reason",
    [
        (lambda a, cell, h: normalised_gradient(a), "reduce_sum mixes the rows"),
        (lambda a, cell, h: a + clipped_gradient(cell["bias"]), "reduce_sum mixes the rows"),
        (lambda a, cell, h: scaled_by_the_batch(a, cell["bias"]), "reduce_sum mixes the rows"),
    ],
)
def test_a_derivative_rule_that_mixes_rows_or_steps_runs_on_the_scan(function, reason):
    step, args = rnn_with(function), problem("rnn", *LARGE)
    for implementation in ("native", None):
        assert kernels_called(unrolled(step, implementation), *args) == {"interpret"}
    with pytest.raises(NotImplementedError, match=f"derivative, {reason}"):
        kernels_called(gradient_of(unrolled(step, "native")), *args)
    assert_as_on_the_scan(step, args, None)


def test_an_unused_result_with_no_finite_slope_spoils_no_gradient():
    def step(cell, x, state):
        h = jax.nn.relu(x @ cell["kernel"] + state[0] @ cell["recurrent_kernel"])
        return (h, jnp.sqrt(h * h)), (h, state[1] + jnp.sqrt(h * h))

    params, x, h = problem("rnn", T, B, INPUTS, H)
    got = jax.grad(lambda p: unrolled(step, "native")(p, x, (h, h))[0][0].sum())(params)
    plain = jax.grad(lambda p: unrolled(step, "xla")(p, x, (h, h))[0][0].sum())
    assert_close(got, jax.jit(plain)(params))


def test_the_kernel_reads_a_tape_that_the_scan_wrote():
    class Mixed(Backend):
        platform, for_traced_steps = "cpu", property(lambda self: self)
        forward, backward = STEP_SCAN.forward, INTERPRETER.backward

        def refuses(self, job):
            return None

    def function(a, cell, h):
        return jax.nn.standardize(a * cell["bias"]) + jax.nn.softmax(h[:, ::-1])

    args = problem("rnn", T, B, INPUTS, H, bidirectional=True)
    assert_as_on_the_scan(rnn_with(function), args, Mixed(), **random_flags(args[1]))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_is_rounded_where_the_step_says(dtype):
    def step(cell, x, state):
        return x.astype(dtype).astype(np.float32), state

    bits = np.random.default_rng(1).integers(0, 2**32, (1, 2, 3000), np.uint32)
    x = np.concatenate(
        [bits.view(np.float32), normal(RNG, 1, 2, 3000) * np.float32([[1e-5], [4e4]])], -1
    )
    x[np.isnan(x) | (abs(x) < 2e-38)] = 0
    with np.errstate(over="ignore"):
        assert_same(
            unrolled(step, "native")({"l0": {}}, x, ())[0], x.astype(dtype).astype(np.float32)
        )


FUNCTIONS = [
    *(jnp.exp, jnp.expm1, jnp.log, jnp.log1p, jnp.tanh, lax.logistic, jnp.sqrt, lax.rsqrt),
    *(lax.erf, lax.erfc, jnp.sin, jnp.cos, jnp.floor, jnp.ceil, jnp.round, jnp.sign, jnp.abs),
    *(
        jnp.arctan,
        lambda a: 1 / jnp.ceil(a),
        lambda a: 1 / jnp.floor(a),
        lambda a: 1 / jnp.round(a),
        lambda a: 1 / jnp.tanh(a),
        lambda a: 1 / jnp.sin(a),
    ),
    *(jnp.isfinite, jax.nn.softplus, lambda a: jnp.maximum(a, 0.5), lambda a: jnp.minimum(0.5, a)),
]


@pytest.mark.kernel
def test_functions_are_accurate_over_all_floats():
    sizes = np.concatenate([np.geomspace(1e-30, 1e30, 1500), np.linspace(0, 90, 1441), [np.inf]])
    x = np.concatenate([sizes, -sizes, [np.nan]]).astype(np.float32)[None, None]

    def step(cell, x, state):
        return [function(x) for function in FUNCTIONS], state

    got, _ = unrolled(step, "native")({"l0": {}}, x, ())
    with jax.enable_x64(), np.errstate(over="ignore"):
        expected = [np.float32(a) for a in jax.jit(step)(None, x.astype(np.float64), ())[0]]
    for function, a, b in zip(FUNCTIONS, got, expected, strict=True):
        # These two round a large exponent once.
        tolerance = 1e-5 if function in (lax.erfc, lax.logistic) else 5e-7
        np.testing.assert_allclose(np.float32(a), b, tolerance, 1e-37, err_msg=str(function))


def test_a_gradient_needs_less_memory_than_on_a_plain_scan():
    step = rnn_with(lambda a, cell, h: jax.nn.standardize(a) * cell["bias"])
    params, x, h = problem("rnn", 200, 8, 16, 32)

    def plain(params, x, h):
        return lax.scan(lambda h, x: step(params["l0"], x, h), h[0], x)[::-1]

    ours, theirs = (
        jax.jit(gradient_of(f)).lower(params, x, h).compile().memory_analysis().temp_size_in_bytes
        for f in (unrolled(step, None), plain)
    )
    assert ours < theirs
