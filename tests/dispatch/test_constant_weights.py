"""Weights that a jitted function closes over are packed once, and nothing else changes."""

import gc
import re
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from harness import FUSED_KINDS, assert_close, compilations, cotangents_for, problem, random_flags

import jseq

pytestmark = pytest.mark.cpu
PLAIN, PACKED = ["46x184", "5x184"], ["4x3x46x16", "4x3x5x16"]


def usual_problem(kind="lstm", **structure):
    return problem(kind, 4, 3, 5, 46, **structure)


def matrices_in(text):
    """The shapes of a lowered program's constants, but for vectors."""
    return sorted(re.findall(r'constant dense<"\w+"> : tensor<(\d+(?:x\d+)+)x', text))


def lowered(function, *args):
    return jax.jit(function).lower(*args).as_text()


@pytest.mark.parametrize("kind", FUSED_KINDS)
def test_values_are_the_oracles(kind):
    params, x, state = usual_problem(kind, layers=2, bidirectional=True)
    flags = random_flags(x)

    def run(x, state, **flags):
        return getattr(jseq, kind)(params, x, state, implementation="native", **flags)

    program = jax.jit(run).lower(x, state, **flags)
    assert program.as_text().count("packed = true") == 2
    expected = oracle.run(kind, params, x, state, **flags)
    assert_close(program.compile()(x, state, **flags), expected)


def test_a_program_holds_one_copy_however_often_it_calls():
    params, x, _ = usual_problem()
    program = jax.jit(lambda x: jseq.lstm(params, x[:2], jseq.lstm(params, x)[1])).lower(x)
    assert matrices_in(program.as_text()) == PACKED
    compiled = program.compile().as_text()
    assert len(re.findall(r"f32\[4,3,\d+,16\]\S* constant", compiled)) == 2
    assert not re.search(r"f32\[\d+,184\]", compiled)


@pytest.mark.parametrize("dtype", [None, jnp.bfloat16])
def test_layers_are_packed(dtype):
    params, x, _ = usual_problem()
    layer = jseq.nnx.LSTM.from_params(params, batch_first=False, dtype=dtype)
    linen = jseq.linen.LSTM(46, batch_first=False, dtype=dtype)
    assert matrices_in(lowered(lambda x: layer(x), x)) == PACKED
    assert matrices_in(lowered(lambda x: linen.apply({"params": params}, x), x)) == PACKED


def test_gradients_read_the_plain_weights():
    params, x, state = usual_problem()
    lengths = np.int32([4, 0, 2])
    cotangents = cotangents_for(oracle.run("lstm", params, x, state))
    _, *expected = oracle.gradients("lstm", params, x, state, cotangents, lengths=lengths)

    def gradients(x, state, lengths):
        inner = jax.jit(lambda x, state: jseq.lstm(params, x, state, lengths=lengths))
        return list(jax.vjp(inner, x, state)[1](cotangents))

    program = jax.jit(gradients).lower(x, state, lengths)
    assert "packed = true" not in program.as_text()
    assert_close(program.compile()(x, state, lengths), expected)


def test_exports_and_other_platforms_hold_the_plain_weights():
    params, x, _ = usual_problem()
    run = jax.jit(lambda x: jseq.lstm(params, x))
    exported = jax.export.export(run)(x)
    assert matrices_in(exported.mlir_module()) == PLAIN
    assert_close(exported.call(x), oracle.run("lstm", params, x))
    assert matrices_in(run.trace(x).lower(lowering_platforms=("tpu",)).as_text()) == PLAIN


def test_under_vmap_and_in_a_loop_and_as_a_jaxpr():
    params, x, state = usual_problem("gru")
    y, h = oracle.run("gru", params, x, state)

    def step(h, x_t):
        y_t, h = jax.vmap(lambda *row: jseq.gru(params, *row), 1, 1)(jnp.stack([x_t[0], x_t[1]]), h)
        return h, y_t

    final, pieces = jax.lax.scan(step, state, x.reshape(2, 2, 3, 5))
    assert_close((pieces.reshape(y.shape), final), (y, h))
    closed = jax.make_jaxpr(lambda x: jseq.gru(params, x, state))(x)
    assert_close(jax.core.eval_jaxpr(closed.jaxpr, closed.consts, x), [y, h])


@pytest.mark.parametrize(
    "steps, options",
    [
        (4, {"implementation": "xla"}),
        (4, {"activation": jax.nn.relu}),
        (4, {"recurrent_dropout": 0.5, "key": jax.random.key(0)}),
        (100, {}),  # The padding would cost more than packing does.
    ],
)
def test_a_call_that_would_unpack_is_left_alone(steps, options):
    params, x, _ = problem("lstm", steps, 3, 5, 17)
    traced = jax.make_jaxpr(lambda x: jseq.lstm(params, x, **options))(x)
    assert "jseq_constant_matrix" not in str(traced)


def test_numpy_weights_in_float64_are_packed_as_jax_reads_them():
    params, x, _ = usual_problem()
    wide = jax.tree.map(np.float64, params)
    program = jax.jit(lambda x: jseq.lstm(wide, x)).lower(x)
    assert matrices_in(program.as_text()) == PACKED
    assert_close(program.compile()(x), oracle.run("lstm", params, x))


def test_the_weights_are_freed_with_their_program():
    def served_once():
        params, x, _ = usual_problem()
        params = jax.tree.map(jnp.array, params)
        jax.block_until_ready(jax.jit(lambda x: jseq.lstm(params, x))(x))
        return weakref.ref(params["l0"]["kernel"])

    kernel = served_once()
    gc.collect()
    assert kernel() is None


def test_new_weights_do_not_compile_an_eager_fuse_again():
    run = jseq.fuse(lambda params, x: jseq.lstm(params, jnp.tanh(x)))
    run(*usual_problem()[:2])
    params, x, _ = usual_problem(seed=1)
    with compilations() as compiled:
        outputs = run(params, x)
    assert not compiled
    assert_close(outputs, oracle.run("lstm", params, np.tanh(x)))
