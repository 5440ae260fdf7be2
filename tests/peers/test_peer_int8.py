"""int8's error against float32, beside that of ONNX Runtime's `quantize_dynamic`.

Run with `-s` for the figures.
"""

import jax
import numpy as np
import onnx
import pytest
from harness import normal, problem
from onnxruntime.quantization import quantize_dynamic
from peer_runs import run_onnx
from test_peer_real_models import SILERO, inputs_for, package_file

import jseq
from jseq import convert

pytestmark = [pytest.mark.cpu, pytest.mark.filterwarnings("ignore:.*assumed")]


def error(y, expected):
    return float(np.linalg.norm(y - expected) / np.linalg.norm(expected))


@pytest.fixture
def compare(tmp_path, request):
    """Asserts that jseq's error is no greater than the runtime's, and returns it."""

    def run(params, x, steps=slice(None)):
        quantize_dynamic(convert.to_onnx(params), tmp_path / "int8.onnx")
        model = onnx.load(tmp_path / "int8.onnx")
        assert "DynamicQuantizeLSTM" in {node.op_type for node in model.graph.node}
        expected = np.asarray(jseq.lstm(params, x, implementation="xla")[0])[steps]
        y, _ = jseq.lstm(jseq.prepare(params, dtype="int8"), x, implementation="native")
        ours, theirs = error(y[steps], expected), error(run_onnx(model, x=x)[0][steps], expected)
        print(f"{request.node.name}: jseq {ours:.2%}, ONNX Runtime {theirs:.2%}")
        assert ours <= theirs
        return ours

    return run


@pytest.mark.parametrize("sizes", [(50, 8, 128, 128), (20, 1, 256, 512), (30, 7, 50, 100)])
def test_normal_weights(compare, sizes):
    compare(*problem("lstm", *sizes, layers=2, bidirectional=True)[:2])


def test_initial_weights_and_inputs_of_one_sign(compare):
    x = np.random.default_rng(0).random((50, 8, 128), np.float32)
    compare(jseq.init_lstm(jax.random.key(0), 128, 128), x)


def test_the_error_does_not_grow_over_10000_steps(compare):
    params, x, _ = problem("lstm", 10_000, 2, 64, 128)
    assert compare(params, x, slice(-500, None)) < 1.2 * compare(params, x, slice(500))


@pytest.mark.parametrize("weights", [1, 1e-2])
def test_one_feature_a_hundred_times_the_rest(compare, weights):
    params, x, _ = problem("lstm", 50, 8, 128, 128)
    x[..., 0] *= 100
    params["l0"]["kernel"][0] *= weights
    compare(params, x)


def test_silero(compare):
    (layer,) = convert.load(package_file(SILERO, "silero_vad_16k.safetensors")).values()
    compare(layer.params, inputs_for(layer, 50, 4))


def test_resemblyzer(compare):
    (layer,) = convert.load(package_file("Resemblyzer==0.1.4", "pretrained.pt")).values()
    compare(layer.params, 0.1 * np.abs(inputs_for(layer, 50, 4)))  # It takes a power spectrum.


def test_textgenrnn(compare):
    path = package_file("textgenrnn==2.0.0", "textgenrnn_weights.hdf5")
    first, second = convert.load(path).values()
    x = 0.5 * normal(np.random.default_rng(0), 40, 16, 100)
    compare(first.params, x)
    compare(second.params, np.asarray(first(x)[0]))


def test_g2p_en():
    """The runtime has no int8 GRU."""
    path = package_file("g2p-en==2.1.0", "checkpoint20.npz")
    for name, layer in convert.load(path).items():
        x = np.load(path)[f"{name}_emb"][np.arange(24).reshape(12, 2)]
        y, _ = jseq.gru(jseq.prepare(layer.params, dtype="int8"), x, implementation="native")
        print(f"g2p-en's {name}: jseq {(ours := error(y, layer(x)[0])):.2%}")
        assert ours < 0.02
