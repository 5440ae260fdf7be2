"""The values that MindSpore, MegEngine and PyTorch computed. The oracle is held to them too."""

import json
from functools import partial

import jax
import numpy as np
import oracle
import pytest
from harness import (
    TESTS,
    assert_close,
    sequence_function,
    with_gradients,
)
from implementations import MAIN_IMPLEMENTATIONS, on_every_isa

import jseq

VECTORS = TESTS / "vectors"
PUBLISHED = json.loads((VECTORS / "published.json").read_text())


def names(*patterns):
    found = [sorted(VECTORS.glob(f"{pattern}.npz")) for pattern in patterns]
    assert all(found), patterns
    return [f"{path.parent.name}/{path.stem}" for paths in found for path in paths]


GRADIENT_CASES = names("mindspore/grad_*")
FUSED_CASES = names(
    "mindspore/lstm*", "mindspore/lengths_*", "mindspore/gru_*", "megengine/lstm_*",
    "torch/lstm_bi*", "torch/lstm_nobias*", "torch/gru_*",
)  # fmt: skip
SCAN_CASES = names("*/rnn_relu_*lengths", "*/rnn_tanh*", "megengine/rnn_relu", "torch/lstm_proj*")


def cell_from(weights, kind, suffix=""):
    """One cell from weights with PyTorch's names."""
    cell = {
        "kernel": weights[f"weight_ih{suffix}"].T,
        "recurrent_kernel": weights[f"weight_hh{suffix}"].T,
    }
    if f"bias_ih{suffix}" in weights:
        recurrent_bias = weights[f"bias_hh{suffix}"].copy()
        if kind == "gru":
            candidate = recurrent_bias.reshape(3, -1)[2]
            cell["candidate_bias"] = candidate.copy()
            candidate[:] = 0
        cell["bias"] = weights[f"bias_ih{suffix}"] + recurrent_bias
    if f"weight_hr{suffix}" in weights:
        cell["projection"] = weights[f"weight_hr{suffix}"].T
    return cell


class Vector(dict):
    """The arrays of one `.npz`, read without `jseq.convert`."""

    def __init__(self, name):
        with np.load(VECTORS / f"{name}.npz") as arrays:
            super().__init__(arrays)
        self.meta = json.loads(str(self["meta"]))
        self.kind = self.meta["cell"]

    def under(self, prefix):
        return {key.removeprefix(prefix): a for key, a in self.items() if key.startswith(prefix)}

    def state(self, pattern):
        h = self[pattern.format("h")]
        return (h, self[pattern.format("c")]) if self.kind == "lstm" else h

    def cell_names(self):
        suffixes = ("", "_reverse") if self.meta["bidirectional"] else ("",)
        return [f"l{layer}{s}" for layer in range(self.meta["num_layers"]) for s in suffixes]

    def unflatten(self, flat):
        """MegEngine's one buffer, under PyTorch's names."""
        hidden, weights = self.meta["hidden_size"], {}
        units = oracle.GATES[self.kind] * hidden
        for name in self.cell_names():
            inputs = self["x" if name.startswith("l0") else "y"].shape[-1]
            shapes = {"weight_ih": (units, inputs), "weight_hh": (units, hidden)}
            if self.meta["bias"]:
                shapes |= {"bias_ih": (units,), "bias_hh": (units,)}
            for leaf, shape in shapes.items():
                values, flat = np.split(flat, [np.prod(shape)])
                weights[f"{leaf}_{name}"] = values.reshape(shape)
        assert flat.size == 0
        return weights

    def params(self, weights):
        if "_flatten_weights" in weights:
            weights = self.unflatten(weights["_flatten_weights"].ravel())
        return {name: cell_from(weights, self.kind, f"_{name}") for name in self.cell_names()}

    def arguments(self):
        return self.params(self.under("w/")), self["x"], self.state("{}0")

    def outputs(self):
        return self["y"], self.state("{}n")

    def cotangents(self):
        return self["dy"], self.state("d{}n")

    def gradients(self):
        # Each of the two biases has the gradient of their sum.
        weights = {k: 0 * a if "bias_hh" in k else a for k, a in self.under("grad/w/").items()}
        return self.params(weights), self["grad/x"], self.state("grad/{}0")


def check_vector(name, function_for, relu):
    vector = Vector(name)
    options = {"batch_first": vector.meta["batch_first"], "lengths": vector.get("lengths")}
    if vector.meta.get("nonlinearity") == "relu":
        options["activation"] = relu
    outputs = function_for(vector.kind)(*vector.arguments(), **options)
    assert_close(outputs, vector.outputs(), 1e-4 if name == "mindspore/rnn_tanh_bi" else 5e-6)


@pytest.mark.parametrize("implementation", on_every_isa(MAIN_IMPLEMENTATIONS))
@pytest.mark.parametrize("name", FUSED_CASES)
@pytest.mark.quick(30)
def test_lstm_and_gru(name, implementation):
    check_vector(name, partial(sequence_function, implementation=implementation), jax.nn.relu)


@pytest.mark.parametrize("name", SCAN_CASES)
def test_rnn_and_projection(name):
    check_vector(name, sequence_function, jax.nn.relu)


@pytest.mark.parametrize("name", FUSED_CASES + SCAN_CASES)
def test_the_oracle(name):
    check_vector(name, lambda kind: partial(oracle.run, kind), lambda x: np.maximum(x, 0))


@pytest.mark.parametrize("implementation", on_every_isa(MAIN_IMPLEMENTATIONS))
@pytest.mark.parametrize("name", GRADIENT_CASES)
@pytest.mark.quick(2)
def test_gradients(name, implementation):
    vector = Vector(name)
    run = with_gradients(sequence_function("lstm", implementation))
    results = run(vector.arguments(), vector.cotangents(), lengths=vector.get("lengths"))
    assert_close(results, (vector.outputs(), vector.gradients()), 5e-6)


@pytest.mark.parametrize("name", GRADIENT_CASES)
def test_the_oracles_gradients(name):
    vector = Vector(name)
    gradients = oracle.gradients(
        "lstm", *vector.arguments(), vector.cotangents(), lengths=vector.get("lengths")
    )
    assert_close(gradients, vector.gradients(), 5e-6)


@pytest.mark.parametrize("name", names("megengine/cell_*"))
def test_megengine_cells(name):
    vector = Vector(name)
    cell, state = cell_from(vector.under("w/"), "lstm"), vector.state("{}0")
    assert_close(jseq.lstm_step(cell, vector["x"], state), vector.outputs(), 5e-6)
    # MegEngine labels its gates [B, 4H] but stores them [4, B, H].
    gates = vector["gates"].reshape(4, *state[0].shape)
    assert_close(jseq.lstm_gates(cell, vector["x"], state[0]), gates, 5e-6)


eagerly_and_compiled = pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])


@eagerly_and_compiled
@pytest.mark.parametrize("case", PUBLISHED["reverse_sequence"])
def test_published_reverse_sequence(case, wrap):
    axes = {"seq_axis": case["seq_axis"], "batch_axis": case["batch_axis"]}
    x, lengths = (
        np.array(case["x"], case["dtype"]),
        np.array(case["lengths"], case["lengths_dtype"]),
    )
    result = wrap(partial(jseq.reverse_sequence, **axes))(x, lengths)
    np.testing.assert_array_equal(result, np.array(case["expected"], case["dtype"]), strict=True)


@eagerly_and_compiled
@pytest.mark.parametrize("case", PUBLISHED["sequence_mask"])
def test_published_sequence_mask(case, wrap):
    lengths = np.array(case["lengths"])
    if case["maxlen"] is None:  # That needs concrete lengths, so they are closed over.
        result = wrap(lambda: jseq.sequence_mask(lengths))()
    else:
        result = wrap(partial(jseq.sequence_mask, maxlen=case["maxlen"]))(lengths)
    np.testing.assert_array_equal(result, np.array(case["expected"], bool), strict=True)


def published_cell(case):
    x, h, c = (np.array(case[name], np.float32) for name in "xhc")
    units, full = 4 * h.shape[1], partial(np.full, dtype=np.float32)
    cell = {
        "kernel": full((x.shape[1], units), case["every_weight"]),
        "recurrent_kernel": full((h.shape[1], units), case["every_weight"]),
        "bias": full(units, case["every_bias_ih"] + case["every_bias_hh"]),
    }
    return cell, x, h, c


@eagerly_and_compiled
@pytest.mark.parametrize("case", PUBLISHED["lstm_cell"])
def test_published_cell(case, wrap):
    cell, x, h, c = published_cell(case)
    y, state = wrap(jseq.lstm_step)(cell, x, (h, c))
    np.testing.assert_allclose([y, *state], [case["new_h"]] * 2 + [case["new_c"]], rtol=1e-3)
    np.testing.assert_allclose(wrap(jseq.lstm_gates)(cell, x, h), case["gates"], rtol=1e-3)


@eagerly_and_compiled
@pytest.mark.parametrize("implementation", MAIN_IMPLEMENTATIONS)
@pytest.mark.parametrize("case", PUBLISHED["lstm_cell"])
def test_published_cell_as_a_sequence_of_one(case, implementation, wrap):
    cell, x, h, c = published_cell(case)
    lstm = wrap(sequence_function("lstm", implementation))
    y, (h, c) = lstm({"l0": cell}, x[None], (h[None], c[None]))
    np.testing.assert_allclose([y[0], h[0], c[0]], [case["new_h"]] * 2 + [case["new_c"]], rtol=1e-3)
