"""Layouts, batch axes, cell options and the step functions, against the oracle."""

from functools import partial
from types import MappingProxyType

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
    normal,
    problem,
    random_flags,
    random_like,
    sequence_function,
    with_gradients,
)
from implementations import MAIN_IMPLEMENTATIONS

import jseq

every_implementation = pytest.mark.parametrize("implementation", MAIN_IMPLEMENTATIONS)


@every_implementation
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize(
    "kind, batch", [("gru", ()), ("lstm", ()), ("gru", (4,)), ("lstm", (2, 3))]
)
def test_layouts_and_batch_axes(kind, batch, batch_first, implementation):
    # T equals B in one case, where a swap of the two would raise no error.
    params, x, state = problem(kind, 4, batch, bidirectional=True)
    x = np.moveaxis(x, 0, -2) if batch_first else x
    lengths = np.random.default_rng(0).integers(1, 5, batch)
    options = random_flags(x) | {"lengths": lengths, "batch_first": batch_first}
    outputs = sequence_function(kind, implementation)(params, x, state, **options)
    assert_close(outputs, oracle.run(kind, params, x, state, **options))


@pytest.mark.parametrize("kind", KINDS)
def test_defaults_with_plain_lists_for_lengths(kind):
    params, x, _ = problem(kind, layers=2)
    y, state = getattr(jseq, kind)(params, x, lengths=[5, 0, 2])
    assert type(state) is tuple if kind == "lstm" else isinstance(state, jax.Array)
    assert_close((y, state), oracle.run(kind, params, x, lengths=[5, 0, 2]))


def test_a_list_of_lengths_may_be_traced():
    params, x, _ = problem("lstm")
    outputs = jax.jit(jseq.lstm)(params, x, lengths=[5, 0, 2])
    assert_close(outputs, oracle.run("lstm", params, x, lengths=[5, 0, 2]))


@every_implementation
@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_narrow_lengths_on_a_long_sequence(dtype, implementation):
    args, lengths = problem("gru", 300, 3, 2, 2, bidirectional=True), np.array([127, 0, 50], dtype)
    outputs = jax.jit(sequence_function("gru", implementation))(*args, lengths=lengths)
    assert_close(outputs, oracle.run("gru", *args, lengths=lengths))


def test_traced_unsigned_lengths_clamp_without_wrapping():
    args = problem("gru")
    outputs = jax.jit(jseq.gru)(*args, lengths=np.array([2**32 - 1, 2**31, 2], np.uint32))
    assert_close(outputs, oracle.run("gru", *args, lengths=[5, 5, 2]))


def test_any_mapping_holds_parameters():
    params, x, state = problem("lstm", layers=2)
    frozen = MappingProxyType({n: MappingProxyType(params[n]) for n in reversed(params)})
    assert_close(jseq.lstm(frozen, x, state), oracle.run("lstm", params, x, state))


def test_layer_10_runs_after_layer_2():
    args = problem("gru", 2, 1, 3, 3, layers=12)
    assert_close(jax.jit(jseq.gru)(*args), oracle.run("gru", *args))


def numpy_options(options):
    twins = {
        jax.nn.relu: lambda a: a * (a.real > 0),
        jnp.sin: np.sin,
        jnp.tanh: np.tanh,
        jax.nn.sigmoid: oracle.sigmoid,
    }
    return {name: twins.get(value, value) for name, value in options.items()}


VARIANTS = {
    "lstm-projection": ("lstm", {"projection": 2}, {}),
    "lstm-peepholes": ("lstm", {"peepholes": True, "bias": False}, {}),
    "lstm-activation": ("lstm", {}, {"activation": jax.nn.relu}),
    "lstm-gate-activation": ("lstm", {}, {"gate_activation": jnp.tanh}),
    "gru-activation": ("gru", {}, {"activation": jnp.sin}),
    "gru-gate-activation": ("gru", {}, {"gate_activation": jnp.tanh}),
    "gru-reset-before": ("gru", {}, {"reset_after": False}),
    "gru-reset-before-no-bias": ("gru", {"bias": False}, {"reset_after": False}),
    "rnn-activation": ("rnn", {"bias": False}, {"activation": jax.nn.relu}),
}
every_variant = pytest.mark.parametrize("kind, structure, options", VARIANTS.values(), ids=VARIANTS)


@every_variant
@pytest.mark.quick(4)
def test_the_default_serves_every_variant(kind, structure, options):
    args = problem(kind, **structure)
    flags = random_flags(args[1])
    expected = partial(oracle.run, kind, **flags, **numpy_options(options))
    cotangents = cotangents_for(expected(*args))
    outputs, gradients = with_gradients(sequence_function(kind, **options))(
        args, cotangents, **flags
    )
    assert_close(outputs, expected(*args))

    leaves, structure = jax.tree.flatten(args)
    for index, gradient in enumerate(jax.tree.leaves(gradients)):
        tangents = [np.zeros_like(leaf) for leaf in leaves]
        tangents[index] = random_like(np.random.default_rng(index), gradient)
        pushed = oracle.derivative(expected, args, structure.unflatten(tangents))
        slope = pytest.approx(
            oracle.dot(pushed, cotangents), abs=2e-5 * float(np.linalg.norm(gradient))
        )
        assert np.vdot(oracle.widen(gradient), tangents[index]) == slope


def one_step(kind, batch=3, **structure):
    params, x, state = problem(kind, 1, batch, **structure)
    return params["l0"], x[0], jax.tree.map(lambda leaf: leaf[0], state)


@every_variant
def test_steps_take_the_same_options(kind, structure, options):
    args = one_step(kind, **structure)
    step = partial(getattr(jseq, f"{kind}_step"), precision="highest", **options)
    expected = oracle.STEPS[kind](*oracle.widen(args), **numpy_options(options))
    assert_close(jax.jit(step)(*args), expected)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("batch, bias_rows", [((), ()), ((2, 3), ()), ((3,), (1,)), ((3,), (3,))])
def test_steps_take_any_batch_and_broadcast_their_bias(kind, batch, bias_rows):
    cell, x, state = one_step(kind, batch)
    cell["bias"] = normal(np.random.default_rng(1), *bias_rows, len(cell["bias"]))
    expected = oracle.STEPS[kind](*oracle.widen((cell, x, state)))
    assert_close(getattr(jseq, f"{kind}_step")(cell, x, state), expected)


@pytest.mark.parametrize("batch", [(), (3,), (2, 3)])
def test_lstm_gates_are_the_pre_activations(batch):
    cell, x, (h, _) = one_step("lstm", batch, projection=2)
    expected = np.stack(oracle.lstm_gates(*oracle.widen((cell, x, h))))
    assert_close(jseq.lstm_gates(cell, x, h), expected)


@pytest.mark.parametrize("kind", FUSED_KINDS)
def test_streaming_one_step_at_a_time_inside_a_scan(kind):
    params, x, state = problem(kind, layers=2)
    resets = random_flags(x)["resets"]

    def act(state, now):
        y, state = getattr(jseq, kind)(params, now[0][None], state, resets=now[1][None])
        return state, y[0]

    final, y = jax.lax.scan(act, state, (x, resets))
    assert_close((y, final), oracle.run(kind, params, x, state, resets=resets))


@every_implementation
def test_arguments_are_left_as_they_were(implementation):
    args = problem("lstm")
    on_device = jax.tree.map(jnp.array, args)
    function = sequence_function("lstm", implementation)
    jax.block_until_ready(with_gradients(function)(on_device, function(*on_device)))
    assert_same(on_device, args)


@pytest.mark.parametrize("dtype", ["u1", "i8", "f4", jnp.bfloat16, ">i4", ">f8", list])
def test_flags_may_be_zeros_and_ones(dtype):
    args = problem("gru")
    flags, lengths = random_flags(args[1]), np.array([5, 2, 4])
    numbers = {
        k: a.astype(int).tolist() if dtype is list else a.astype(dtype) for k, a in flags.items()
    }
    expected = oracle.run("gru", *args, lengths=lengths, **flags)
    for given in (lengths.astype("i4"), lengths.astype(">i4"), lengths.astype(">u2")):
        assert_close(jseq.gru(*args, lengths=given, **numbers), expected)


def test_any_positive_traced_flag_is_true():
    args = problem("gru")
    flags = random_flags(args[1])
    numbers = {"mask": flags["mask"] * 7, "resets": flags["resets"] * np.float32(0.5)}
    assert_close(jax.jit(jseq.gru)(*args, **numbers), oracle.run("gru", *args, **flags))
