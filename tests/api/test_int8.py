"""`prepare(params, dtype="int8")`. tests/peers holds its error to ONNX Runtime's."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from harness import (
    FUSED_KINDS,
    assert_close,
    assert_same,
    cotangents_for,
    kernels_called,
    problem,
    random_flags,
    sequence_function,
)

import jseq
from jseq._src.core.matrix_forms import plain_and_packed

ROUNDING = 3e-2  # of the largest value, on these random problems


def int8(params):
    return jseq.prepare(params, dtype="int8")


def dequantised(prepared):
    cells = {name: plain_and_packed(cell)[0]._asdict() for name, cell in prepared.cells.items()}
    return {
        name: {key: np.asarray(leaf) for key, leaf in cell.items() if leaf is not None}
        for name, cell in cells.items()
    }


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def usual_problem(kind="lstm", **structure):
    """Neither I nor H is a multiple of four. The tests share its compiled programs."""
    return problem(kind, 6, 7, 21, 38, **structure)


@pytest.mark.kernel
@pytest.mark.parametrize("kind", FUSED_KINDS)
def test_stacks_directions_and_flags_are_near_the_oracle(kind):
    params, x, state = usual_problem(kind, layers=2, bidirectional=True)
    flags = random_flags(x) | {"lengths": np.int32([6, 0, 3, 6, 1, 5, 6])}
    flags["reset_state"] = jax.tree.map(lambda leaf: leaf[:, 0], state)
    x[~flags["mask"]] = np.nan
    outputs = sequence_function(kind, "native")(int8(params), x, state, **flags)
    assert_close(outputs, oracle.run(kind, params, x, state, **flags), ROUNDING)


@pytest.mark.kernel
def test_threads_share_out_the_units():
    params, x, _ = problem("gru", 12, 2, 130, 300, bias=False)
    y, _ = jseq.gru(int8(params), x, reverse=True, implementation="native")
    assert relative_error(y, oracle.run("gru", params, x, reverse=True)[0]) < 0.02


@pytest.mark.kernel
@pytest.mark.parametrize("kind", FUSED_KINDS)
def test_a_row_depends_neither_on_other_rows_nor_on_chunks(kind):
    params, x, state = usual_problem(kind)
    x[:, 1] *= 100
    x[::2, 2, 0] = 1000  # These steps get a second term.
    prepared, run = int8(params), sequence_function(kind, "native")
    y, _ = run(prepared, x, state)
    for row in (0, 2):
        alone = jax.tree.map(lambda leaf, row=row: leaf[:, row : row + 1], state)
        for time in range(len(x)):
            y_t, alone = run(prepared, x[time : time + 1, row : row + 1], alone)
            assert_same(y_t[0, 0], y[time, row])


@pytest.mark.kernel
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_reaches_its_own_row_only(value):
    params, x, (h, c) = usual_problem()
    run = sequence_function("lstm", "native")
    clean, _ = run(int8(params), x, (h, c))
    x[2, 1, 20], h[0, 3, 37] = value, value
    y = np.asarray(run(int8(params), x, (h, c))[0])
    spoilt = np.zeros((6, 7), bool)
    spoilt[2:, 1] = spoilt[:, 3] = True
    assert np.isnan(y[spoilt]).all()
    assert_same(y[~spoilt], np.asarray(clean)[~spoilt])
    params["l0"]["kernel"][3, 5] = value
    assert np.isnan(run(int8(params), x, (h, c))[0][-1]).all()


@pytest.mark.kernel
@pytest.mark.parametrize("size, weights", [(1e3, 1e-3), (1e6, 1e-6), (1e6, 0), (1e-6, 1e6)])
def test_the_units_of_a_feature_do_not_matter(size, weights):
    params, x, state = usual_problem()
    x[..., 4] *= size
    params["l0"]["kernel"][4] *= weights
    y, _ = sequence_function("lstm", "native")(int8(params), x, state)
    assert relative_error(y, oracle.run("lstm", params, x, state)[0]) < 0.015


@pytest.mark.kernel
def test_one_large_feature_does_not_ruin_the_units_that_ignore_it():
    params, x, state = usual_problem()
    x[..., 4] *= 300
    params["l0"]["kernel"][4].reshape(4, -1)[:, 10:] = 0
    prepared = int8(params)
    y, _ = sequence_function("lstm", "native")(prepared, x, state)
    assert relative_error(y, oracle.run("lstm", dequantised(prepared), x, state)[0]) < 0.015


def test_one_large_column_does_not_cost_the_others_their_bits():
    params, _, _ = usual_problem()
    params["l0"]["kernel"][:, 0] *= 100
    rounded = dequantised(int8(params))["l0"]["kernel"]
    assert relative_error(rounded[:, 1:], params["l0"]["kernel"][:, 1:]) < 0.01


@pytest.mark.kernel
def test_zeros_and_tiny_values_are_harmless():
    params, x, state = usual_problem()
    params["l0"]["kernel"][:, 3] = params["l0"]["recurrent_kernel"][5] = 0
    x[1], x[2] = 0, 1e-37 * x[2]
    outputs = sequence_function("lstm", "native")(int8(params), x, state)
    assert_close(outputs, oracle.run("lstm", params, x, state), ROUNDING)


def test_off_the_kernel_it_runs_on_dequantised_weights():
    params, x, state = usual_problem()
    prepared = int8(params)
    weights = dequantised(prepared)
    assert_close(weights, params, 5e-3)
    expected = oracle.run("lstm", weights, x, state)
    assert_close(jseq.lstm(prepared, x, state, implementation="xla"), expected)
    assert_close(
        jax.export.export(jax.jit(lambda x: jseq.lstm(prepared, x, state)))(x).call(x), expected
    )
    relu = {"activation": jax.nn.relu}
    assert_close(
        jseq.lstm(prepared, x, state, **relu), oracle.run("lstm", weights, x, state, **relu)
    )


@pytest.mark.parametrize(
    "implementation, tolerance",
    [("xla", 1e-5), pytest.param("native", ROUNDING, marks=pytest.mark.cpu)],
)
def test_gradients_are_in_x_and_the_state_only(implementation, tolerance):
    params, x, state = usual_problem("gru")
    prepared, run = int8(params), sequence_function("gru", implementation)
    cotangents = cotangents_for(plain := run(prepared, x, state))

    @jax.jit
    def with_gradients(*args):
        outputs, pull_back = jax.vjp(run, *args)
        return outputs, pull_back(cotangents)

    outputs, (d_params, *gradients) = with_gradients(prepared, x, state)
    assert_close(outputs, plain)
    _, *expected = oracle.gradients("gru", dequantised(prepared), x, state, cotangents)
    assert_close(gradients, expected, tolerance)
    assert not any(a.any() for a in jax.tree.leaves(d_params) if a.dtype == np.float32)


@pytest.mark.cpu
def test_an_ensemble_is_mapped():
    members = [usual_problem(seed=seed) for seed in range(2)]
    _, x, state = members[0]
    prepared, run = [int8(params) for params, _, _ in members], sequence_function("lstm", "native")
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *prepared)
    y, _ = jax.vmap(run, (0, None, None))(stacked, x, state)
    assert_same(y, np.stack([run(one, x, state)[0] for one in prepared]))


@pytest.mark.cpu
def test_the_weights_take_a_quarter_of_the_memory_and_are_never_widened():
    params, x, _ = problem("lstm", 1, 1, 256, 256)
    shapes = jax.eval_shape(int8, params)
    sizes = [sum(a.size * a.dtype.itemsize for a in jax.tree.leaves(t)) for t in (shapes, params)]
    assert sizes[0] < 0.27 * sizes[1]
    assert kernels_called(jseq.lstm, shapes, x) == {"forward"}
    assert "f32[256,1024]" not in jax.jit(jseq.lstm).lower(shapes, x).compile().as_text()


def test_other_spellings_layers_and_pickles():
    params, x, _ = usual_problem()
    prepared = int8(params)
    layer = jseq.nnx.LSTM.from_params(params, batch_first=False, dtype=jnp.bfloat16)
    for source in (jseq.prepare(params), prepared, layer):
        assert_same(jseq.prepare(source, dtype=jnp.int8).cells, prepared.cells)
    assert_same(pickle.loads(pickle.dumps(prepared)), prepared)
    outputs = jax.eval_shape(jseq.lstm, prepared, x.astype(jnp.bfloat16))
    dtypes = {a.dtype for a in jax.tree.leaves((outputs, jseq.zero_state(prepared)))}
    assert dtypes == {np.dtype(np.float32)}


@pytest.mark.parametrize(
    "kind, structure, options, cause",
    [
        ("rnn", {}, {}, "is a plain RNN"),
        ("lstm", {"projection": 3}, {}, "has a projection"),
        ("lstm", {"peepholes": True}, {}, "has peepholes"),
        ("lstm", {}, {"activation": jax.nn.relu}, "an activation other than tanh"),
        ("gru", {}, {"gate_activation": jax.nn.hard_sigmoid}, "gate_activation other than"),
        ("gru", {}, {"reset_after": False}, "has reset_after=False"),
        ("gru", {"inputs": 65537, "hidden": 1}, {}, "at most 65536 rows"),
    ],
)
def test_a_cell_that_cannot_be_prepared_says_why(kind, structure, options, cause):
    params, _, _ = problem(kind, 1, 1, **structure)
    layer = getattr(jseq.nnx, kind.upper()).from_params(params, batch_first=False, **options)
    with pytest.raises(ValueError, match=cause):
        int8(layer)


def test_mistakes_are_named():
    params, x, _ = usual_problem()
    for dtype, error in [("uint8", ValueError), (jnp.int4, ValueError), ("int 8", TypeError)]:
        with pytest.raises(error, match="dtype must be one of int8, bfloat16"):
            jseq.prepare(params, dtype=dtype)
    with pytest.raises(ValueError, match="already rounded to int8"):
        jseq.prepare(int8(params), dtype="float32")
    with pytest.raises(
        ValueError, match=r"\['kernel'\] was prepared in int8 as uint8.* now float16"
    ):
        jseq.lstm(jax.tree.map(lambda a: np.asarray(a, np.float16), int8(params)), x)
