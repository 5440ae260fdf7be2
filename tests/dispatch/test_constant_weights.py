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


@pytest.mark.parametrize("dtype, tolerance", [(None, 1e-5), ("int8", 3e-2)])
def test_a_prepared_tree_that_is_closed_over_is_no_argument(dtype, tolerance):
    params, x, _ = usual_problem()
    prepared = jseq.prepare(params, dtype=dtype)
    program = jax.jit(lambda x: jseq.lstm(prepared, x)).lower(x)
    assert "%arg1" not in re.search(r"@main\(.*", program.as_text())[0]
    assert_close(program.compile()(x), oracle.run("lstm", params, x), tolerance)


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
        (4, {"recurrent_dropout": 0.5, "key": jax.random.key(0)}),
        (100, {}),  # The padding would cost more than packing does.
    ],
)
def test_a_call_that_would_unpack_is_left_alone(steps, options):
    params, x, _ = problem("lstm", steps, 3, 5, 17)
    traced = jax.make_jaxpr(lambda x: jseq.lstm(params, x, **options))(x)
    assert "jseq_constant_matrix" not in str(traced)


@pytest.mark.parametrize("kind", FUSED_KINDS)
@pytest.mark.parametrize("inputs, hidden", [(2, 4), (4, 8), (8, 8), (13, 24), (40, 64)])
def test_a_streamed_frame_is_cheap_enough_for_jax_to_run_on_the_callers_thread(
    kind, inputs, hidden
):
    params, frames, state = problem(kind, 5, 1, inputs, hidden)
    expected, pieces = oracle.run(kind, params, frames, state), []
    run = jax.jit(lambda frame, state: getattr(jseq, kind)(params, frame, state))
    assert run.lower(frames[:1], state).compile().cost_analysis()["flops"] < 1000
    for frame in frames:
        piece, state = run(frame[None], state)
        pieces.append(np.asarray(piece))
    assert_close((np.concatenate(pieces), state), expected)


LOOPS = {
    "scan": lambda step, h: jax.lax.scan(lambda h, _: (step(h), None), h, length=3)[0],
    "fori_loop": lambda step, h: jax.lax.fori_loop(0, 3, lambda _, h: step(h), h),
    "while_loop": lambda step, h: jax.lax.while_loop(lambda h: h.sum() < 1, step, h),
    "jit in a loop": lambda step, h: LOOPS["scan"](jax.jit(step), h),
}


@pytest.mark.parametrize("loop", LOOPS)
def test_in_a_loop_one_small_step_is_left_to_xla(loop):
    params, x, state = problem("gru", 1, 1, 40, 64)

    def step(h):
        return jseq.gru(params, h[..., :40] + x, h)[1]

    assert "packed = true" in lowered(step, state)
    assert "custom_call" not in lowered(lambda h: LOOPS[loop](lambda h: step(h), h), state)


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


def in_a_scan(run):
    def step(_, x):
        return None, run(x)

    return lambda x: jax.lax.scan(step, None, x[None])[1][0]


def in_a_while_loop(run):
    def is_first(carry):
        return carry[0] == 0

    def step(carry):
        return 1, carry[1], run(carry[1])

    return lambda x: jax.lax.while_loop(is_first, step, (0, x, jnp.zeros((4, 3, 46))))[2]


def lowered_again(run):
    jitted = jax.jit(run)
    return lambda x: jitted(x) + jax.jit(lambda x: jax.vmap(jitted)(x[None])[0])(x)


CALLERS = {
    "scan": in_a_scan,
    "while_loop": in_a_while_loop,
    "cond": lambda run: lambda x: jax.lax.cond(x.sum() > 0, run, run, x),
    "checkpoint": jax.checkpoint,
    "jit": jax.jit,
    "jit, lowered again": lowered_again,
    "jit in a scan": lambda run: in_a_scan(jax.jit(run)),
    "inlined jit in a scan": lambda run: in_a_scan(jax.jit(run, inline=True)),
    "scan in jit": lambda run: jax.jit(in_a_scan(run)),
}


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.float64, marks=pytest.mark.full)])
@pytest.mark.parametrize("caller", CALLERS)
def test_numpy_weights_that_change_in_place_are_as_old_as_on_the_scan(caller, dtype):
    (old, x, _), (new, _, _) = usual_problem(), usual_problem(seed=1)

    def after_a_change(implementation):
        params = jax.tree.map(lambda a: a.astype(dtype), old)
        run = CALLERS[caller](lambda x: jseq.lstm(params, x, implementation=implementation)[0])
        jax.block_until_ready(run(x))
        jax.tree.map(np.copyto, params, new)
        return run(x)

    y = after_a_change(None)
    assert_close(y, after_a_change("xla"))
    if dtype == np.float32 and caller != "jit, lowered again":
        assert_close(y, oracle.run("lstm", old if "jit" in caller else new, x)[0])


def test_a_jaxpr_reads_its_biases_when_it_reads_its_matrices():
    (params, x, _), (new, _, _) = usual_problem(), usual_problem(seed=1)
    expected = oracle.run("lstm", params, x)[0]
    closed = jax.make_jaxpr(lambda x: jseq.lstm(params, x)[0])(x)
    run = jax.jit(lambda consts, x: jax.core.eval_jaxpr(closed.jaxpr, consts, x))
    jax.block_until_ready(run(closed.consts, x))
    jax.tree.map(np.copyto, params, new)
    assert_close(run(closed.consts, x), [expected])


def test_a_new_trace_reads_numpy_weights_as_they_are_now():
    (params, x, _), (new, _, _) = usual_problem(), usual_problem(seed=1)
    first = jax.jit(lambda x: jseq.lstm(params, x))
    jax.block_until_ready(first(x))
    jax.tree.map(np.copyto, params, new)
    assert_close(jax.jit(lambda x: jseq.lstm(params, x))(x), oracle.run("lstm", new, x))


def test_a_loop_within_jit_holds_one_copy_of_numpy_weights():
    params, x, _ = usual_problem()

    def twice(x, **options):
        return sum(jseq.lstm(params, a, **options)[0] for a in (x, -x))

    assert matrices_in(lowered(in_a_scan(twice), x)) == PACKED
    assert len(jax.make_jaxpr(lambda x: twice(x, implementation="xla"))(x).consts) == 3
