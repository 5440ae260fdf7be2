"""The parameter tree (format 1), its default distributions and `zero_state`."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from flax import serialization, traverse_util
from harness import KINDS, assert_close, assert_same, normal, problem

import jseq

every_kind = pytest.mark.parametrize("kind", KINDS)


def init(kind, *sizes, seed=0, **options):
    return getattr(jseq, f"init_{kind}")(jax.random.key(seed), *sizes, **options)


def layout(arrays):
    return jax.tree.map(lambda a: f"{a.dtype}{a.shape}", arrays)


@every_kind
@pytest.mark.parametrize("layers, bidirectional, bias", [(1, False, True), (2, True, False)])
def test_tree(kind, layers, bidirectional, bias):
    params = init(kind, 4, 6, num_layers=layers, bidirectional=bidirectional, use_bias=bias)
    expected, _, _ = problem(kind, layers=layers, bidirectional=bidirectional, bias=bias)
    assert layout(params) == layout(expected)
    assert {type(params), *map(type, params.values())} == {dict}


def test_tree_with_projection_and_peepholes():
    params = init("lstm", 4, 6, num_layers=2, bidirectional=True, proj_size=2, use_peepholes=True)
    expected, _, _ = problem("lstm", layers=2, bidirectional=True, projection=2, peepholes=True)
    assert layout(params) == layout(expected)
    for gate in np.split(np.asarray(params["l0"]["recurrent_kernel"]), 4, 1):
        assert_close(gate @ gate.T, np.eye(2))
    assert np.linalg.matrix_rank(params["l0"]["projection"]) == 2


@every_kind
def test_default_distributions(kind):
    cell, gates = jax.tree.map(np.asarray, init(kind, 100, 60)["l0"]), oracle.GATES[kind]
    assert cell["kernel"].var() == pytest.approx(2 / (100 + gates * 60), rel=0.1)
    assert cell["kernel"].mean() == pytest.approx(0, abs=0.01)
    blocks = np.split(cell["recurrent_kernel"], gates, 1)
    assert_close([block.T @ block for block in blocks], [np.eye(60)] * gates)
    assert len({block.tobytes() for block in blocks}) == gates
    assert_close(cell["bias"], np.repeat([0, 1, 0, 0] if kind == "lstm" else [0] * gates, 60), 0)
    assert not np.any(cell.get("candidate_bias", 0))


def test_the_forget_bias_is_in_the_weights():
    assert_close(init("lstm", 4, 6, forget_bias=2.5)["l0"]["bias"], np.repeat([0, 2.5, 0, 0], 6), 0)


def test_bias_init_draws_both_of_a_grus_biases_and_leaves_the_matrices_alone():
    cell, usual = init("gru", 4, 6, bias_init=jax.random.normal)["l0"], init("gru", 4, 6)["l0"]
    assert len({0, *cell.pop("bias").tolist(), *cell.pop("candidate_bias").tolist()}) == 1 + 18 + 6
    assert_same(cell, {name: usual[name] for name in cell})


def test_a_key_fixes_the_values_and_no_two_matrices_are_alike():
    first, again, other = (init("gru", 6, 6, seed=seed, num_layers=2) for seed in (0, 0, 1))
    assert_same(first, again)
    matrices = [np.asarray(a).tobytes() for a in jax.tree.leaves((first, other)) if a.ndim == 2]
    assert len(set(matrices)) == 8


@every_kind
def test_initialisers_see_the_fused_shape(kind):
    def ramp(key, shape, dtype):
        return jnp.arange(np.prod(shape), dtype=dtype).reshape(shape)

    cell = init(kind, 4, 6, kernel_init=ramp, recurrent_kernel_init=jax.nn.initializers.ones)["l0"]
    units = oracle.GATES[kind] * 6
    assert_close(cell["kernel"], np.arange(4 * units).reshape(4, units), 0)
    assert_close(cell["recurrent_kernel"], np.ones((6, units)), 0)


@pytest.mark.parametrize(
    "kind, dtype", [("lstm", "bfloat16"), ("gru", "float16"), ("rnn", "float64")]
)
def test_dtype(kind, dtype):
    with jax.enable_x64(dtype == "float64"):
        params = init(kind, 4, 6, dtype=jnp.dtype(dtype))
        assert {leaf.dtype.name for leaf in jax.tree.leaves(params)} == {dtype}
        state = jseq.zero_state(params, (3,))
        assert {s.dtype for s in jax.tree.leaves(state)} == {jnp.promote_types(dtype, "float32")}
    block = oracle.widen(params)["l0"]["recurrent_kernel"][:, :6]
    assert_close(block.T @ block, np.eye(6), 20 * float(jnp.finfo(dtype).eps))


def test_an_ensemble_initialises_under_vmap():
    keys = jax.random.split(jax.random.key(0))
    ensemble = jax.jit(jax.vmap(lambda key: jseq.init_lstm(key, 4, 6)))(keys)
    assert_close(jax.tree.map(lambda a: a[1], ensemble), jseq.init_lstm(keys[1], 4, 6))


@pytest.mark.parametrize("batch", [(), (3,), (2, 3)])
@pytest.mark.parametrize(
    "kind, structure", [(k, {}) for k in KINDS] + [("lstm", {"projection": 2})]
)
def test_zero_state(kind, structure, batch):
    params, _, state = problem(kind, batch=batch, layers=3, bidirectional=True, **structure)
    zeros = jseq.zero_state(params, batch) if batch else jseq.zero_state(params)
    assert_same(zeros, jax.tree.map(np.zeros_like, state))


def test_parameters_survive_msgpack_and_flattening():
    params, x = init("lstm", 4, 6, num_layers=2), normal(np.random.default_rng(0), 5, 3, 4)
    flat = traverse_util.flatten_dict(params, sep="/")
    restored = serialization.msgpack_restore(serialization.msgpack_serialize(flat))
    restored = traverse_util.unflatten_dict(restored, sep="/")
    assert_same(restored, params)
    assert_close(jseq.lstm(restored, x), oracle.run("lstm", params, x))
