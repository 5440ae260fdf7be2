"""Imported layers survive copying and pickling, and pickles from jseq 0.1.0 still open."""

import copy
import functools
import math
import pickle

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from harness import TESTS, assert_close, assert_same, normal, problem, run_python

from jseq import convert
from jseq.convert.keras.layer import Version

OLD = TESTS / "convert/old_pickles"
X = 3 * normal(np.random.default_rng(0), 4, 2, 2)
# Every activation that jseq 0.1.0 could pickle.
OLD_ACTIVATIONS = {
    "linear": lambda x: x,
    "keras2_hard_sigmoid": lambda x: np.clip(0.2 * x + 0.5, 0, 1),
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "leaky_relu": lambda x: np.maximum(x, 0.2 * x),
    "Affine": lambda x: 0.5 * x + 0.1,
    "Elu": lambda x: np.where(x > 0, x, 0.5 * np.expm1(x)),
    "HardSigmoid": lambda x: np.clip(0.4 * x + 0.3, 0, 1),
    "ScaledTanh": lambda x: 1.5 * np.tanh(0.6 * x),
    "ThresholdedRelu": lambda x: x * (x > 0.2),
}


COPIERS = {
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda layer: pickle.loads(pickle.dumps(layer)),
    "cloudpickle": lambda layer: pickle.loads(cloudpickle.dumps(layer)),
}


@pytest.mark.parametrize("copier", COPIERS.values(), ids=COPIERS)
def test_every_activation_that_an_importer_gives_survives(copier):
    params, _, _ = problem("rnn")
    for activation in (*Version("3.0").activations().values(), jax.nn.leaky_relu):
        copied = copier(copier(convert.Imported("rnn", params, {"activation": activation})))
        assert copied.options == {"activation": activation}
        assert_same(copied.params, params)


@pytest.mark.parametrize("copier", COPIERS.values(), ids=COPIERS)
def test_a_copy_runs_and_exports(copier):
    params, x, _ = problem("gru")
    leaky = functools.partial(jax.nn.leaky_relu, negative_slope=0.25)
    options = {"activation": copy.deepcopy(jnp.tanh), "gate_activation": leaky}
    copied = copier(convert.Imported("gru", params, options))
    wanted = oracle.run("gru", params, x, gate_activation=lambda v: np.maximum(v, v / 4))
    assert_close(copied(x), wanted)
    assert convert.to_onnx(params, **copied.options) == convert.to_onnx(params, **options)


@pytest.mark.parametrize("name", OLD_ACTIVATIONS)
def test_old_layer(name):
    weights, layers = pickle.loads((OLD / "layers.pickle").read_bytes())
    assert layers.keys() == OLD_ACTIVATIONS.keys()
    layer = layers[name]
    params = {"l0": dict(zip(("kernel", "recurrent_kernel", "bias"), weights, strict=True))}
    assert type(layer) is convert.Imported
    wanted = oracle.run("rnn", params, X, activation=OLD_ACTIVATIONS[name])
    assert_close(oracle.run(layer.kind, layer.params, X, **layer.options), wanted)


def test_old_pickles_open_before_jseq_is_imported():
    code = "import pickle, sys; print(pickle.load(open(sys.argv[1], 'rb'))[1]['linear'])"
    assert "<Imported rnn 2 -> 3" in run_python("-c", code, OLD / "layers.pickle")
