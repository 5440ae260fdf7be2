"""Exports and activations, run in ONNX Runtime."""

import jax
import numpy as np
import onnx
import oracle
import pytest
from harness import KINDS, assert_close, problem
from peer_runs import run_onnx

from jseq import convert


@pytest.mark.parametrize(
    ("kind", "structure", "options"),
    [
        *((kind, {"layers": 3, "bidirectional": True}, {}) for kind in KINDS),
        *((kind, {"layers": 2, "bias": False}, {"reverse": True}) for kind in KINDS),
        ("lstm", {"bidirectional": True, "peepholes": True}, {}),
        ("lstm", {}, {"activation": jax.nn.soft_sign, "gate_activation": jax.nn.hard_sigmoid}),
        ("gru", {"bidirectional": True}, {"reset_after": False}),
        ("gru", {"bidirectional": True}, {"activation": jax.nn.elu}),
        ("rnn", {"bidirectional": True}, {"activation": jax.nn.leaky_relu}),
        ("rnn", {}, {"activation": jax.nn.relu}),
    ],
)
def test_export_runs_in_onnx_runtime(kind, structure, options):
    params, x, state = problem(kind, **structure)
    plain = convert.to_onnx(params, **options)
    for part in (x, x[:2, :1]):
        wanted = oracle.run(kind, params, part, **options)
        assert_close(run_onnx(plain, x=part), jax.tree.leaves(wanted))

    lengths = np.int32([5, 0, 3])
    full = convert.to_onnx(params, lengths=True, state=True, **options)
    feeds = dict(zip(("h0", "c0"), jax.tree.leaves(state), strict=False))
    wanted = oracle.run(kind, params, x, state, lengths=lengths, **options)
    assert_close(run_onnx(full, x=x, lengths=lengths, **feeds), jax.tree.leaves(wanted))


@pytest.mark.parametrize("kind", ["lstm", "gru"])
@pytest.mark.parametrize(
    ("name", "alpha", "beta"),
    [
        *((name, None, None) for name in ("Softplus", "Softsign", "Elu", "LeakyRelu")),
        ("Affine", 0.5, 0.1),
        ("Elu", 0.5, None),
        ("HardSigmoid", 0.4, 0.3),
        ("LeakyRelu", 0.3, None),
        ("ScaledTanh", 1.5, 0.6),
        ("ThresholdedRelu", 0.2, None),
    ],
)
def test_every_activation_imports_and_exports(kind, name, alpha, beta):
    params, x, _ = problem(kind, bidirectional=True)
    model, count = convert.to_onnx(params), 2 if kind == "lstm" else 1
    (node,) = (node for node in model.graph.node if node.name == "l0")
    (activations,) = (a for a in node.attribute if a.name == "activations")
    activations.strings[:] = [b"Sigmoid", *[name.encode()] * count] * 2
    for key, value in (("activation_alpha", alpha), ("activation_beta", beta)):
        if value is not None:
            node.attribute.append(onnx.helper.make_attribute(key, [value] * count * 2))
    wanted = run_onnx(model, x=x)
    layer = convert.from_onnx(model)["l0"]
    assert_close(jax.tree.leaves(layer(x)), wanted)
    assert_close(run_onnx(convert.to_onnx(layer.params, **layer.options), x=x), wanted)
