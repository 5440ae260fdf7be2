"""A layer's `zero_state`, and the functions that take a layer where parameters are expected."""

import copy
import pickle

import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from flax import nnx
from flax_layers import bound, every_framework
from harness import assert_close, assert_same, kernels_called, problem

import jseq


@every_framework
@pytest.mark.parametrize(
    "kind, structure, options",
    [
        ("lstm", {"layers": 2, "projection": 2}, {"num_layers": 2, "proj_size": 2}),
        ("gru", {"bidirectional": True}, {"bidirectional": True}),
        ("rnn", {}, {}),
    ],
)
def test_zero_state(framework, kind, structure, options):
    params, _, state = problem(kind, batch=(2, 3), **structure)
    layer = bound(framework, kind, params, {"hidden_size": 6, **options}, dtype=jnp.bfloat16)
    layer = layer.clone() if framework == "linen" else layer  # A clone has no variables.
    expected = jax.tree.map(np.zeros_like, state)
    assert_same((layer.zero_state((2, 3)), jseq.zero_state(layer, (2, 3))), (expected, expected))
    assert jax.tree.leaves(layer.zero_state())[0].ndim == 2
    with pytest.raises(ValueError, match="batch_shape"):
        layer.zero_state(-1)


def test_zero_state_has_the_dtype_of_the_arithmetic():
    with jax.enable_x64():
        wide = jseq.linen.GRU(6, batch_first=True, param_dtype=jnp.float64)
        assert wide.zero_state(3).dtype == np.float64
        assert wide.clone(dtype=jnp.float32).zero_state(3).dtype == np.float32


def test_a_prepared_layer_keeps_its_options_unless_the_call_gives_others():
    params, x, _ = problem("gru", hidden=16)
    options = {"reset_after": False, "reverse": True}
    layer = jseq.nnx.GRU.from_params(
        params, batch_first=False, activation=jax.nn.relu, recurrent_dropout=0.5, **options
    )
    served, run = jseq.prepare(layer), jax.jit(jseq.gru)
    expected = oracle.run("gru", params, x, activation=lambda a: a * (a > 0), **options)
    for one in (served, copy.copy(served), pickle.loads(pickle.dumps(served))):
        assert_close(run(one, x), expected)
    expected = oracle.run("gru", params, x, activation=np.sin, **options)
    assert_close(jseq.gru(served, x, activation=jnp.sin), expected)


@pytest.mark.cpu
def test_a_prepared_layer_runs_on_the_kernel_in_its_dtype():
    params, x, _ = problem("lstm", hidden=16)
    served = jseq.prepare(jseq.nnx.LSTM.from_params(params, batch_first=False))
    assert_same(served.cells, jseq.prepare(params).cells)
    assert kernels_called(jseq.lstm, served, x) == {"forward"}
    half = jseq.prepare(jseq.nnx.LSTM.from_params(params, batch_first=False, dtype=jnp.bfloat16))
    assert {leaf.dtype.name for leaf in jax.tree.leaves(half)} == {"bfloat16"}


def test_exporters_take_a_layer_with_its_options():
    params, _, _ = problem("gru")
    options = {"reset_after": False, "reverse": True, "activation": jax.nn.relu}
    layer = jseq.nnx.GRU.from_params(params, batch_first=True, **options)
    to_onnx, to_torch = jseq.convert.to_onnx, jseq.convert.to_torch
    assert to_onnx(layer, lengths=True) == to_onnx(params, lengths=True, **options)
    with pytest.raises(ValueError, match="activation"):
        to_torch(layer)
    overridden = to_torch(layer, reset_after=True, reverse=False, activation=jnp.tanh)
    assert_same(overridden, to_torch(params))


def test_a_layer_in_the_wrong_place_is_named():
    params, x, _ = problem("gru")
    with pytest.raises(TypeError, match="Call the layer"):
        jseq.gru(jseq.nnx.GRU.from_params(params, batch_first=False), x)
    for function in (jseq.prepare, jseq.convert.to_torch):
        with pytest.raises(TypeError, match=r"linen.*variables\['params'\]"):
            function(jseq.linen.GRU(6, batch_first=False))


@pytest.mark.parametrize(
    "kind, dtype", [("lstm", None), ("gru", None), ("rnn", None), ("lstm", "int8")]
)
def test_a_batch_first_layer_asks_each_call_for_batch_first(kind, dtype):
    params, x, _ = problem(kind)
    layer = getattr(jseq.nnx, kind.upper()).from_params(params, batch_first=True)
    run, served = getattr(jseq, kind), jseq.prepare(jseq.prepare(layer), dtype=dtype)
    for given in (layer, served, pickle.loads(pickle.dumps(served))):
        for function in (run, jax.jit(run)):
            with pytest.raises((TypeError, ValueError), match="batch_first"):
                function(given, x)
    with pytest.raises(TypeError, match="batch_first"):
        jseq.unroll(getattr(jseq, f"{kind}_step"), layer, x, layer.zero_state(3))

    expected, tolerance = oracle.run(kind, params, x)[0], 3e-2 if dtype else 1e-5
    y, _ = run(served, x.swapaxes(0, 1), batch_first=True)
    assert_close(y.swapaxes(0, 1), expected, tolerance)
    assert_close(run(served, x, batch_first=False)[0], expected, tolerance)


@pytest.mark.filterwarnings("ignore:.*assumed")
def test_the_advice_for_flaxs_own_models_works():
    x = problem("lstm")[1]
    rnn = flax.linen.RNN(flax.linen.OptimizedLSTMCell(6))
    variables = rnn.init(jax.random.key(0), x)
    in_nnx = nnx.RNN(nnx.GRUCell(4, 6, activation_fn=jnp.sin, rngs=nnx.Rngs(0)), reverse=True)
    in_nnx.keep_order = True
    of_linen, of_nnx = rnn.apply(variables, x), in_nnx(x)
    for given, advice, source, expected in [
        (variables, "variables", variables, of_linen),
        (variables["params"], "variables", variables["params"], of_linen),
        (rnn, "model.bind(variables)", rnn.bind(variables), of_linen),
        (in_nnx, "model", in_nnx, of_nnx),
    ]:
        with pytest.raises((TypeError, ValueError)) as error:
            jseq.prepare(given)
        assert f"layer = jseq.convert.from_flax({advice}), pass layer.params" in str(error.value)
        layer = jseq.convert.from_flax(source)
        served = jseq.prepare(layer.params)
        y, _ = getattr(jseq, layer.kind)(served, x, batch_first=True, **layer.options)
        assert_close(y, expected)
    with pytest.raises(TypeError, match=r"Pass layer\.params"):
        jseq.prepare(layer)


@pytest.mark.filterwarnings("ignore:.*assumed")
def test_variables_params_is_advised_only_where_it_works():
    x = problem("gru")[1]
    variables = jseq.linen.GRU(6, batch_first=False).init(jax.random.key(0), x)
    with pytest.raises(ValueError, match=r"pass variables\['params'\]"):
        jseq.prepare({"batch_stats": {}, **variables})
    jseq.prepare(variables["params"])
    nested = {"params": {"GRU_0": variables["params"]}}
    with pytest.raises(ValueError, match="from_flax"):
        jseq.prepare(nested)
    jseq.prepare(jseq.convert.from_flax(nested).params)
