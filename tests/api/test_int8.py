"""`prepare(params, dtype="int8")`. tests/peers holds its error to ONNX Runtime's."""

import functools
import itertools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from harness import (
    FUSED_KINDS,
    VARIANTS,
    assert_close,
    assert_same,
    cotangents_for,
    kernels_called,
    problem,
    random_flags,
    sequence_function,
    stack,
)

import jseq
from jseq._src.backends.cpu.compiler.printer import bytecode_in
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
@pytest.mark.quick(4)
@pytest.mark.parametrize("hidden", [38, 48])
@pytest.mark.parametrize("kind, structure, options", VARIANTS)
def test_a_variant_is_near_the_oracle_and_its_rows_are_apart(kind, structure, options, hidden):
    params, x, state = problem(kind, 6, 7, 21, hidden, layers=2, bidirectional=True, **structure)
    prepared, flags = int8(params), random_flags(x)
    run = jax.jit(sequence_function(kind, "native", **options))
    program = run.lower(prepared, x, state, **flags)
    assert all(" of uint8" in code for code in bytecode_in(program))
    outputs = program.compile()(prepared, x, state, **flags)
    expected = oracle.run(kind, params, x, state, **flags, **options)
    assert max(jax.tree.leaves(jax.tree.map(relative_error, outputs, expected))) < 0.02

    def third_row(tree):
        return jax.tree.map(lambda a: a[:, 2:3], tree)

    assert_same(run(prepared, *third_row((x, state)), **third_row(flags)), third_row(outputs))


@pytest.mark.cpu
@pytest.mark.parametrize("structure", [{"projection": 64}, {"peepholes": True}])
def test_a_variant_has_the_error_of_the_standard_cell(structure):
    def error(**structure):
        params, x, state = problem("lstm", 20, 8, 64, 128, **structure)
        y, _ = jseq.lstm(int8(params), x, state, implementation="native")
        return relative_error(y, oracle.run("lstm", params, x, state)[0])

    assert error(**structure) < 1.15 * error()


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


BOTH_PATHS = pytest.mark.parametrize(
    "implementation", ["xla", pytest.param("native", marks=pytest.mark.cpu)]
)


def offset_problem(kind, offset, **structure):
    """The usual problem, with `offset` added to `x` and taken out again by the biases."""
    params, x, state = usual_problem(kind, **structure)
    offset = np.broadcast_to(np.float32(offset), x.shape[-1])
    for name in params.keys() & {"l0", "l0_reverse"}:
        params[name]["bias"] -= offset @ params[name]["kernel"]
    return params, x + offset, state


@BOTH_PATHS
@pytest.mark.parametrize("kind", FUSED_KINDS)
def test_an_offset_that_the_bias_cancels_costs_no_accuracy(kind, implementation):
    by_feature = np.random.default_rng(0).standard_normal(21)
    for offset in (5, 100, -1000, 10 * by_feature, 1000 * by_feature, 1000 * np.eye(21)[20]):
        params, x, state = offset_problem(kind, offset, layers=2, bidirectional=True)
        y, _ = sequence_function(kind, implementation)(int8(params), x, state)
        assert relative_error(y, oracle.run(kind, params, x, state)[0]) < 0.015


@BOTH_PATHS
def test_an_offset_that_the_weights_cancel_or_that_meets_pruned_ones(implementation):
    centred, x, state = usual_problem()
    centred["l0"]["kernel"] -= centred["l0"]["kernel"].mean(0)
    pruned, _, _ = usual_problem()
    pruned["l0"]["kernel"] *= np.random.default_rng(0).random((21, 152)) < 0.5
    pruned["l0"]["bias"] -= 100 * pruned["l0"]["kernel"].sum(0)
    for params in (centred, pruned):
        y, _ = sequence_function("lstm", implementation)(int8(params), x + 100, state)
        assert relative_error(y, oracle.run("lstm", params, x + 100, state)[0]) < 0.015


@BOTH_PATHS
@pytest.mark.parametrize("kind", FUSED_KINDS)
def test_an_offset_in_the_state(kind, implementation):
    for offset in (np.full(38, -100), 100 * np.random.default_rng(0).standard_normal(38)):
        params, x, state = usual_problem(kind)
        cell, x = params["l0"], x[:1]
        jax.tree.leaves(state)[0] += np.float32(offset)
        product = np.float32(offset @ cell["recurrent_kernel"])
        if kind == "gru":
            cell["candidate_bias"] -= product[-38:]
            product[-38:] = 0
        cell["bias"] -= product
        y, _ = sequence_function(kind, implementation)(int8(params), x, state)
        assert relative_error(y, oracle.run(kind, params, x, state)[0]) < 0.015


@BOTH_PATHS
def test_gradients_with_an_offset(implementation):
    params, x, state = offset_problem("lstm", 100 * np.random.default_rng(0).standard_normal(21))
    run = functools.partial(sequence_function("lstm", implementation), int8(params))
    outputs, pull_back = jax.vjp(run, x, state)
    cotangents = cotangents_for(outputs)
    _, *expected = oracle.gradients("lstm", params, x, state, cotangents)
    assert_close(list(pull_back(cotangents)), expected, ROUNDING)


@pytest.mark.kernel
def test_with_an_offset_too_a_row_does_not_depend_on_the_others():
    params, x, _ = offset_problem("gru", 100)
    x[:, ::2] -= 100
    prepared, run = int8(params), sequence_function("gru", "native")
    assert_same(run(prepared, x[:, 1:2])[0], run(prepared, x)[0][:, 1:2])


def test_an_offset_that_a_wide_matrix_hides_is_refused():
    params, _, _ = problem("gru", 1, 1, 100, 8)
    params["l0"]["bias"][:8] = 10  # as training may leave it
    int8(params)
    offset = 100 * np.random.default_rng(0).standard_normal(100)
    params["l0"]["bias"] -= offset @ params["l0"]["kernel"]
    with pytest.raises(ValueError, match=r"params\['l0'\]\['kernel'\]: its bias cancels"):
        int8(params)


OUTLIERS = {
    "one": np.s_[3, 5],
    "several": np.s_[[1, 7, 8, 20], [0, 50, 99, 151]],
    "a column": np.s_[:, 5],
    "part of a row": np.s_[3, :38],
    "everywhere": np.random.default_rng(0).random((21, 152)) < 0.03,
}


@pytest.mark.cpu
@pytest.mark.parametrize("key", ["kernel", "recurrent_kernel"])
@pytest.mark.parametrize("name", ["l0", "l0_reverse", "l1"])
def test_outliers_are_held_or_refused_by_name(name, key):
    for where, factor in itertools.product(OUTLIERS.values(), (3, 30, 1e3, 1e4, 1e30)):
        params, x, state = usual_problem(layers=2, bidirectional=True)
        matrix = params[name][key][:21]
        matrix[where] = factor * matrix.std() * np.sign(matrix[where])
        try:
            prepared = int8(params)
        except ValueError as refusal:
            assert factor > 3 and f"params[{name!r}][{key!r}]: a few of its" in str(refusal)
            continue
        for implementation in ("xla", "native"):
            y, _ = sequence_function("lstm", implementation)(prepared, x, state)
            assert relative_error(y, oracle.run("lstm", params, x, state)[0]) < 0.06


def test_matrices_that_int8_holds_are_not_refused():
    rng = np.random.default_rng(0)
    shape = 38, 152
    for change in (
        lambda a: 20 * a,
        lambda a: 0 * a,
        lambda a: a * np.where(rng.random(shape) < 0.1, 3, 0),  # pruned
        lambda a: a * np.where(rng.random(shape) < 0.1, 3, 1e-12),  # by weight decay
        lambda a: a * np.where(rng.random((38, 1)) < 0.4, 1, 1e-20),  # dead units
        lambda a: 1e-3 * a + np.tile(np.eye(38), 4),
        lambda a: 0.2 * rng.standard_t(3, shape),
    ):
        params, _, _ = problem("lstm", 1, 1, 38, 38)
        for key in ("kernel", "recurrent_kernel"):
            params["l0"][key] = np.float32(change(params["l0"][key]))
        weights = dequantised(int8(params))
        assert_close(weights, params, 1e-2)


@pytest.mark.kernel
@pytest.mark.parametrize("value", [np.inf, -np.inf, -1e4])
def test_a_bias_may_hold_a_gate_open_or_shut(value):
    params, x, state = usual_problem()
    params["l0"]["bias"][38:76] = value
    y, _ = sequence_function("lstm", "native")(int8(params), x, state)
    assert relative_error(y, oracle.run("lstm", params, x, state)[0]) < 0.015


@BOTH_PATHS
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_recurrent_weight_that_is_not_finite_gives_nan(value, implementation):
    params, x, state = usual_problem()
    params["l0"]["recurrent_kernel"][3, 5] = value
    assert np.isnan(sequence_function("lstm", implementation)(int8(params), x, state)[0][-1]).all()


def test_traced_parameters_are_prepared_and_refused_alike():
    params, x, state = offset_problem("lstm", 100)
    traced = jax.jit(int8)
    y, _ = jseq.lstm(traced(params), x, state)
    assert relative_error(y, oracle.run("lstm", params, x, state)[0]) < 0.015
    jax.block_until_ready(jax.vmap(int8)(stack([params, params])))

    params["l0"]["recurrent_kernel"][3, 5] = 1e4
    named = r"cannot hold params\['l0'\]\['recurrent_kernel'\]"
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match=named):
        jax.block_until_ready(traced(params))
    with pytest.raises(ValueError, match=named):
        jax.jit(lambda x: jseq.lstm(int8(params), x)).trace(x)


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


def test_a_matrix_whose_sums_could_overflow_is_refused():
    params, _, _ = problem("gru", 1, 1, inputs=65537, hidden=1)
    with pytest.raises(ValueError, match="at most 65536 rows"):
        int8(params)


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
