"""Copied and pickled layers compute the same, on the same back end."""

import copy
import pickle

import cloudpickle
import jax
import oracle
import pytest
from harness import assert_close, kernels_called, problem

import jseq

COPIERS = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda value: pickle.loads(pickle.dumps(value)),
    "cloudpickle": lambda value: pickle.loads(cloudpickle.dumps(value)),
    "pickled deepcopy": lambda value: pickle.loads(pickle.dumps(copy.deepcopy(value))),
}


@pytest.mark.cpu
@pytest.mark.parametrize("copier", COPIERS.values(), ids=COPIERS)
@pytest.mark.parametrize("framework", ["nnx", "linen"])
@pytest.mark.parametrize(
    "kind, kernels", [("lstm", {"forward"}), ("gru", {"forward"}), ("rnn", {"interpret"})]
)
def test_a_copy_keeps_its_values_and_its_kernel(kind, kernels, framework, copier):
    params, x, _ = problem(kind)
    options = {"batch_first": False, "implementation": "native"}
    options |= {"activation": jax.nn.relu} if kind == "rnn" else {}
    layer_class = getattr(getattr(jseq, framework), kind.upper())
    if framework == "nnx":
        run = copier(layer_class.from_params(params, **options))
    else:
        layer = copier(layer_class(6, **options))

        def run(x):
            return layer.apply({"params": params}, x)

    activation = {"activation": lambda a: a * (a > 0)} if kind == "rnn" else {}
    assert_close(run(x), oracle.run(kind, params, x, **activation))
    assert kernels_called(lambda x: run(x), x) == kernels
