"""The dtype rules, and arithmetic at the ends of float32's range."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from harness import (
    FUSED_KINDS,
    KINDS,
    assert_close,
    assert_same,
    cotangents_for,
    problem,
    random_flags,
    sequence_function,
    with_gradients,
)
from implementations import MAIN_IMPLEMENTATIONS, on_every_isa

import jseq

BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32
both_kinds = pytest.mark.parametrize("kind", FUSED_KINDS)
every_implementation = pytest.mark.parametrize("implementation", MAIN_IMPLEMENTATIONS)
every_instruction_set = pytest.mark.parametrize(
    "implementation", on_every_isa(MAIN_IMPLEMENTATIONS)
)


def cast(arrays, dtype):
    return jax.tree.map(lambda a: np.asarray(a).astype(dtype), arrays)


@cache
def compiled_gradients(kind, implementation):
    return with_gradients(sequence_function(kind, implementation))


def dtypes(arrays):
    return {leaf.dtype for leaf in jax.tree.leaves(arrays)}


@pytest.mark.parametrize("implementation", [None, *MAIN_IMPLEMENTATIONS])
@both_kinds
@pytest.mark.parametrize(
    "of_params, of_x, of_state",
    [(BF16, BF16, None), (F16, F16, F16), (BF16, F32, BF16), (F32, BF16, None), (BF16, F16, F32),
     (BF16, BF16, F32), (F32, F32, F16)],
)  # fmt: skip
def test_result_dtypes(of_params, of_x, of_state, kind, implementation):
    params, x, state = problem(kind, layers=2)
    args = cast(params, of_params), cast(x, of_x), of_state and cast(state, of_state)
    y, final = jax.eval_shape(sequence_function(kind, implementation), *args)
    assert y.dtype == jnp.promote_types(of_params, of_x)
    assert dtypes(final) == {np.dtype(of_state or F32)}


@every_implementation
@pytest.mark.parametrize(
    "kind, of_params, of_x, of_state",
    [("lstm", BF16, BF16, F32), ("gru", F16, F16, F16), ("lstm", F32, BF16, BF16),
     ("gru", BF16, F32, F32)],
)  # fmt: skip
@pytest.mark.quick(4)
def test_values_and_gradients_in_low_precision(kind, of_params, of_x, of_state, implementation):
    args = tuple(map(cast, problem(kind, 9, 3, 5, 19, layers=2), (of_params, of_x, of_state)))
    flags = random_flags(args[1])
    expected = oracle.run(kind, *args, **flags)
    dy, dstate = cotangents_for(expected)
    cotangents = cast(dy, jnp.promote_types(of_params, of_x)), cast(dstate, of_state)
    run = with_gradients(sequence_function(kind, implementation))
    outputs, gradients = run(args, cotangents, **flags)

    epsilon = max(float(jnp.finfo(dtype).eps) for dtype in (of_params, of_x, of_state))
    assert_close(outputs, expected, epsilon)
    assert_close(gradients, oracle.gradients(kind, *args, cotangents, **flags), 2 * epsilon)
    assert list(map(dtypes, gradients)) == list(map(dtypes, args))


@pytest.mark.kernel
@pytest.mark.parametrize(
    "kind, batch, dtype", [("lstm", 9, BF16), ("gru", 3, BF16), ("lstm", 2, F16)]
)
def test_half_precision_at_the_even_sizes_that_dot_products_take(kind, batch, dtype):
    params, x, state = problem(kind, 15, batch, 34, 50, bidirectional=True)
    args, flags = (*cast((params, x), dtype), state), random_flags(x)
    args[1][~flags["mask"]] = np.nan
    expected = oracle.run(kind, *args, **flags)
    dy, dstate = cotangents_for(expected)
    cotangents, epsilon = (cast(dy, dtype), dstate), float(jnp.finfo(dtype).eps)
    outputs, gradients = compiled_gradients(kind, "native")(args, cotangents, **flags)
    assert_close(outputs, expected, epsilon)
    assert_close(gradients, oracle.gradients(kind, *args, cotangents, **flags), 2 * epsilon)


@every_implementation
@pytest.mark.parametrize("passed", [False, True], ids=["default state", "bfloat16 state"])
def test_long_memory_does_not_stall_in_bfloat16(passed, implementation):
    """With its gates open, `c` counts the steps. Carried in bfloat16 it would stop at 256."""
    cell = {
        "kernel": np.zeros((1, 4)),
        "recurrent_kernel": np.zeros((1, 4)),
        "bias": np.full(4, 30),
    }
    params, x, state = cast(({"l0": cell}, np.ones((1000, 1, 1)), (np.zeros((1, 1, 1)),) * 2), BF16)
    _, (_, c) = jseq.lstm(params, x, state if passed else None, implementation=implementation)
    assert c.dtype == (BF16 if passed else F32)
    assert c.item() == pytest.approx(1000, rel=1e-3)


@every_implementation
def test_long_sums_of_gradients_do_not_stall_in_bfloat16(implementation):
    params, x, state = problem("lstm", 2000, 1, 2, 3)
    args = cast(params, BF16), np.ones_like(x, BF16), state
    cotangents = np.ones((2000, 1, 3), BF16), jax.tree.map(np.zeros_like, state)
    _, gradients = with_gradients(sequence_function("lstm", implementation))(args, cotangents)
    assert_close(gradients[0], oracle.gradients("lstm", *args, cotangents)[0], 0.02)


@every_implementation
def test_a_passed_state_is_rounded_once(implementation):
    params, x, state = problem("lstm", 20)
    run, state = sequence_function("lstm", implementation), cast(state, BF16)
    y, final = run(params, x, cast(state, F32))
    assert_same(run(params, x, state), (y, cast(final, BF16)))


@every_implementation
def test_bfloat16_chunks_with_a_float32_state_equal_the_whole(implementation):
    params, x, _ = cast(problem("lstm", 8, layers=2), BF16)
    run = sequence_function("lstm", implementation)
    first, state = run(params, x[:4], jseq.zero_state(params, (3,)))
    second, state = run(params, x[4:], state)
    y, final = run(params, x)
    assert_close(np.concatenate([first, second]), y, 2**-8)
    assert_close(state, final)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("of_state", [BF16, F32])
def test_steps_follow_the_dtype_rules(kind, of_state):
    params, x, state = problem(kind)
    state = jax.tree.map(lambda leaf: leaf[0], state)
    args = cast(params["l0"], BF16), cast(x[0], BF16), cast(state, of_state)
    y, new = getattr(jseq, f"{kind}_step")(*args)
    assert (y.dtype, dtypes(new)) == (BF16, {np.dtype(of_state)})
    assert_close((y, new), oracle.STEPS[kind](*oracle.widen(args)), 2**-7)


def test_unroll_of_lstm_step_equals_lstm_in_bfloat16():
    args = cast(problem("lstm", 40), BF16)
    unrolled, fused = jseq.unroll(jseq.lstm_step, *args), jseq.lstm(*args, implementation="xla")
    assert dtypes(unrolled) == dtypes(fused)
    assert_close(unrolled, fused, 2**-10)


@pytest.mark.parametrize("kind", KINDS)
def test_float64(kind):
    params, x, _ = jax.tree.map(lambda a: a / 3, oracle.widen(problem(kind, bidirectional=True)))
    with jax.enable_x64():
        outputs = getattr(jseq, kind)(params, x, lengths=[5, 0, 2])
    assert dtypes(outputs) == {np.dtype("float64")}
    assert_close(outputs, oracle.run(kind, params, x, lengths=[5, 0, 2]), 1e-13)


@every_implementation
def test_float32_stays_float32_when_float64_is_enabled(implementation):
    args, lengths = problem("lstm"), np.array([5, 0, 2])
    with jax.enable_x64():
        outputs = jax.jit(sequence_function("lstm", implementation))(*args, lengths=lengths)
    assert dtypes(outputs) == {np.dtype("float32")}
    assert_close(outputs, oracle.run("lstm", *args, lengths=lengths))


@every_implementation
def test_numpy_float64_is_float32_when_float64_is_off(implementation):
    args = oracle.widen(problem("lstm"))
    outputs = jseq.lstm(*args, implementation=implementation)
    assert dtypes(outputs) == {np.dtype("float32")}
    assert_close(outputs, oracle.run("lstm", *args))


@every_implementation
@both_kinds
def test_strict_promotion_settings_are_respected(kind, implementation):
    params, x, state = problem(kind)
    args, flags = (cast(params, BF16), cast(x, BF16), state), random_flags(x)
    cotangents = cast(cotangents_for(oracle.run(kind, *args))[0], BF16), state
    run = with_gradients(sequence_function(kind, implementation))
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        _, gradients = run.eval_shape(args, cotangents, lengths=np.array([5, 0, 2]), **flags)
    assert list(map(dtypes, gradients)) == list(map(dtypes, args))


def single_unit(kind, kernel, bias):
    """A cell with one input and one hidden unit, and no recurrence."""
    cell = {"kernel": [kernel], "recurrent_kernel": [np.zeros(len(kernel))], "bias": bias}
    cell |= {"candidate_bias": [0]} if kind == "gru" else {}
    return {"l0": {name: np.array(value, np.float32) for name, value in cell.items()}}


def both_signs(values):
    return np.concatenate([values, -values]).astype(np.float32).reshape(1, -1, 1)


@every_instruction_set
@both_kinds
def test_tanh_keeps_its_relative_accuracy_near_zero(kind, implementation):
    # With the gates saturated, y is tanh(tanh(x)) for the LSTM and tanh(x) for the GRU.
    weights = {"lstm": ([0, 0, 1, 0], [40, 0, 0, 40]), "gru": ([0, 0, 1], [0, -40, 0])}[kind]
    params, x = single_unit(kind, *weights), both_signs(np.geomspace(1e-30, 20, 1500))
    y, _ = sequence_function(kind, implementation)(params, x)
    np.testing.assert_allclose(y, oracle.run(kind, params, x)[0], rtol=2e-6)


@every_instruction_set
def test_the_sigmoid_over_its_whole_range(implementation):
    # The input gate is shut and c starts at 1, so it ends as the forget gate.
    params = single_unit("lstm", [0, 1, 0, 0], [-40, 0, 0, 0])
    x = both_signs(np.concatenate([np.linspace(0, 110, 1400), np.geomspace(110, 3e38, 100)]))
    _, (_, c) = jseq.lstm(params, x, (np.ones_like(x),) * 2, implementation=implementation)
    assert_close(c, oracle.sigmoid(oracle.widen(x)), 4e-7)
    assert np.min(c) >= 0 and np.max(c) <= 1


@every_instruction_set
@both_kinds
@pytest.mark.parametrize("value", [1e4, -1e10, 1e30, np.inf, -np.inf, np.nan])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_huge_inputs_saturate_and_nan_stays_in_its_row(value, kind, implementation):
    _, x, _ = args = problem(kind, 4, 3, 5, 19)
    x[1, 2, 3] = value
    expected = oracle.run(kind, *args)
    assert np.isfinite(expected[0]).all() != np.isnan(value)
    assert_close(sequence_function(kind, implementation)(*args), expected, equal_nan=True)


@every_instruction_set
@both_kinds
@pytest.mark.parametrize("value", [1e30, np.nan])
def test_gradients_under_huge_inputs_and_nan(value, kind, implementation):
    _, x, _ = args = problem(kind, 4, 3, 5, 19)
    x[1, 2, 3] = value
    cotangents = cotangents_for(oracle.run(kind, *args))
    _, gradients = compiled_gradients(kind, implementation)(args, cotangents)
    assert_close(gradients, oracle.gradients(kind, *args, cotangents), equal_nan=True)


@every_instruction_set
@both_kinds
def test_nan_in_one_weight_reaches_only_what_it_feeds(kind, implementation):
    params, _, _ = args = problem(kind, 4, 3, 5, 19)
    params["l0"]["kernel"][0, 18] = np.nan
    outputs = sequence_function(kind, implementation)(*args)
    assert np.isnan(outputs[0][0]).sum() == 3
    assert_close(outputs, oracle.run(kind, *args), equal_nan=True)
