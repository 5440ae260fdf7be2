"""Exports, against the vectors and ONNX's reference evaluator. tests/peers runs them for real."""

import copy
import functools

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import oracle
import pytest
from harness import KINDS, assert_close, assert_same, problem
from onnx.reference import ReferenceEvaluator
from saved_models import Vector, onnx_of

from jseq import convert


@pytest.mark.parametrize(
    "name", ["lstm_proj_bi_lengths", "gru_bi_lengths", "lstm_nobias_batch_first"]
)
def test_state_dict_has_pytorchs_names_and_matrices(name):
    vector = Vector(f"torch/{name}")
    layer = convert.from_torch(vector.weights)
    state_dict = convert.to_torch(layer.params, **layer.options)
    assert list(state_dict) == list(vector.weights)
    for key, array in state_dict.items():
        assert type(array) is np.ndarray
        if key.startswith("weight"):
            assert_same(array, vector.weights[key])
    vector.check(convert.from_torch(state_dict))


@pytest.mark.parametrize(
    "name",
    [
        *("lstm_peephole_bi", "lstm_reverse_lengths", "lstm_nobias", "rnn_relu"),
        *("gru_reset_before_bi_lengths", "lstm_hard_sigmoid_defaults"),
    ],
)
def test_onnx_node_has_the_matrices_and_options_that_were_imported(name):
    vector = Vector(f"onnx/{name}")
    layer = convert.from_onnx(onnx_of(vector))["rnn"]
    model = convert.to_onnx(layer.params, **layer.options)
    stored = {t.name: onnx.numpy_helper.to_array(t) for t in model.graph.initializer}
    for role in vector.weights.keys() - {"B"}:
        assert_same(stored[f"l0/{role}"], vector.weights[role])
    vector.check(convert.from_onnx(model)["l0"])


@pytest.mark.parametrize("kind", KINDS)
def test_onnx_model_runs(kind):
    params, x, state = problem(kind, layers=2)
    model = convert.to_onnx(params, state=True)
    feeds = dict(zip(("x", "h0", "c0"), jax.tree.leaves((x, state)), strict=False))
    results = ReferenceEvaluator(model).run(None, feeds)
    assert_close(results, jax.tree.leaves(oracle.run(kind, params, x, state)))


@pytest.mark.parametrize("inputs", [{}, {"lengths": True}, {"lengths": True, "state": True}])
def test_onnx_model_is_valid(inputs):
    params, _, _ = problem("lstm", layers=2, bidirectional=True, peepholes=True)
    model = convert.to_onnx(jax.tree.map(jnp.bfloat16, params), **inputs)
    onnx.checker.check_model(model, full_check=True)
    names = [value.name for value in model.graph.input]
    assert names == ["x", "lengths", "h0", "c0"][: (1, 2, 4)[len(inputs)]]
    assert [value.name for value in model.graph.output] == ["y", "h", "c"]


@pytest.mark.parametrize(
    ("activation", "name", "arguments"),
    [
        (copy.deepcopy(jnp.tanh), "Tanh", []),
        (lambda v: jnp.tanh(v), "Tanh", []),
        (jax.lax.tanh, "Tanh", []),
        (jax.jit(jax.nn.sigmoid), "Sigmoid", []),
        (lambda v: 1 / (1 + jnp.exp(-v)), "Sigmoid", []),
        (copy.deepcopy(jax.nn.relu), "Relu", []),
        (lambda v: jnp.maximum(0.0, v), "Relu", []),
        (jax.nn.identity, "Affine", [1, 0]),
        (functools.partial(jax.nn.leaky_relu, negative_slope=0.3), "LeakyRelu", [0.3]),
        (lambda v: jax.nn.elu(v, 0.5), "Elu", [0.5]),
        (lambda v: jnp.clip(v * 0.25 + 0.4, 0, 1), "HardSigmoid", [0.25, 0.4]),
        (lambda v: 1.7 * jnp.tanh(0.6 * v), "ScaledTanh", [1.7, 0.6]),
    ],
)
def test_activation_is_recognised_by_what_it_computes(activation, name, arguments):
    params, _, _ = problem("rnn")
    node = convert.to_onnx(params, activation=activation).graph.node[0]
    values = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
    assert values["activations"] == [name.encode()]
    given = values.get("activation_alpha", []) + values.get("activation_beta", [])
    assert given == pytest.approx(arguments)
    if name in ("Tanh", "Relu"):
        assert_same(convert.to_torch(params, activation=activation), convert.to_torch(params))


@pytest.mark.parametrize("export", [convert.to_torch, convert.to_onnx])
@pytest.mark.parametrize(
    "activation",
    [
        lambda v: jnp.tanh(jnp.clip(v, -100, 100)),
        lambda v: jnp.minimum(jax.nn.relu(v), 1e6),
        lambda v: jnp.tanh(v) if v.shape[-1] != 6 else v * v,
    ],
)
def test_activation_that_agrees_only_in_part_is_refused(export, activation):
    with pytest.raises(ValueError, match="cannot export activation"):
        export(problem("rnn")[0], activation=activation)


@pytest.mark.parametrize(
    ("export", "kind", "structure", "options", "cause"),
    [
        (convert.to_torch, "lstm", {"peepholes": True}, {}, "peephole"),
        (convert.to_torch, "gru", {}, {"reset_after": False}, "reset_after=False"),
        (convert.to_torch, "lstm", {}, {"reverse": True}, "reverse=True"),
        (convert.to_torch, "lstm", {}, {"activation": jax.nn.relu}, "activation=relu"),
        (convert.to_torch, "gru", {}, {"gate_activation": jax.nn.hard_sigmoid}, "gate_activation"),
        (convert.to_torch, "rnn", {}, {"activation": jax.nn.elu}, "activation=elu"),
        (convert.to_onnx, "lstm", {"projection": 2}, {}, "projection"),
        (convert.to_onnx, "rnn", {}, {"activation": jnp.sin}, "activation=sin"),
        (convert.to_onnx, "lstm", {}, {"batch_first": True}, "batch_first"),
        (convert.to_onnx, "lstm", {}, {"reset_after": True}, "reset_after"),
        (convert.to_onnx, "gru", {"bidirectional": True}, {"reverse": True}, "bidirectional"),
    ],
)
def test_refusal_names_what_the_target_cannot_hold(export, kind, structure, options, cause):
    with pytest.raises(ValueError, match=cause):
        export(problem(kind, **structure)[0], **options)


@pytest.mark.parametrize("options", [{"lengths": [2, 3]}, {"activation": "relu"}, {"reverse": 1}])
def test_option_of_the_wrong_type(options):
    with pytest.raises(TypeError, match=next(iter(options))):
        convert.to_onnx(problem("rnn")[0], **options)
