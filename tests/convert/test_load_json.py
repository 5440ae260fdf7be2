"""Weights saved as JSON, as guitar amplifier models are."""

import gzip
import json

import jax
import numpy as np
import pytest
from harness import assert_same
from saved_models import FLAX_DEFAULTS, Vector, torch_weights

from jseq import convert

TORCH = Vector("torch/lstm_bi")
SETTINGS = {"model": "SimpleRNN", "skip": 1, "bias_fl": True, "author": "Zoë", "tags": ["clean"]}


def listed(weights, prefix=""):
    return {prefix + name: array.tolist() for name, array in weights.items()}


@pytest.fixture
def load(tmp_path):
    def load(tree, encoding="utf-8", indent=None, **arguments):
        text = json.dumps(tree, indent=indent, ensure_ascii=False)
        (tmp_path / "amp.json").write_text(text, encoding)
        return convert.load(tmp_path / "amp.json", **arguments)

    return load


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("vector", ["torch/lstm_bi", "torch/gru_bi_lengths"])
@pytest.mark.parametrize(
    ("name", "wrap"),
    [
        ("", lambda w: w),
        ("", lambda w: SETTINGS | w),
        ("rec", lambda w: {"rec": w | {"hidden_size": 3}}),
        ("0.rec", lambda w: [{"rec": w}]),
        (
            "state_dict.rec",
            lambda w: {
                "model_data": SETTINGS,
                "state_dict": {f"rec.{k}": v for k, v in w.items()} | {"lin.weight": [[0.5, 1]]},
            },
        ),
    ],
)
def test_state_dict(load, vector, name, wrap):
    vector = Vector(vector)
    layers = load(wrap(listed(vector.weights)))
    assert list(layers) == [name]
    vector.check(layers[name])
    assert_same(layers[name].params, convert.from_torch(vector.weights).params)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_as_an_editor_saves_it(load, encoding):
    TORCH.check(load(SETTINGS | listed(TORCH.weights), encoding, indent=4)[""])


@pytest.mark.parametrize("name", ["lstm", "gru_reset_after"])
def test_rtneural_model(load, name):
    vector, kind = Vector(f"keras/{name}"), name.partition("_")[0]
    weights = [array.tolist() for array in vector.keras_weights()]
    layers = [
        {"type": kind, "activation": "", "shape": [None, None, 3], "weights": weights},
        {"type": "dense", "activation": "", "shape": [None, None, 1], "weights": [[[1.0]], [0.0]]},
    ]
    name = f"layers.0.{kind}"
    model = {"in_shape": [None, None, 1], "layers": layers}
    vector.check(load(model, options={name: FLAX_DEFAULTS})[name])


def test_whole_and_special_numbers(load):
    weights = listed(torch_weights())
    weights["weight_hh_l0"][0] = [1, float("nan"), float("-inf")]
    first_column = load(weights)[""].params["l0"]["recurrent_kernel"][:, 0]
    np.testing.assert_array_equal(first_column, [1, np.nan, -np.inf])


def test_float64_only_where_float32_would_round(load):
    weights = listed(torch_weights())
    with jax.enable_x64():
        assert load(weights)[""].params["l0"]["kernel"].dtype == np.float32
        weights["weight_ih_l0"][0][0] = 0.1
        assert load(weights)[""].params["l0"]["kernel"][0, 0].item() == 0.1


@pytest.mark.parametrize("index", [0, 5])
@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ([0.5, 0.5], "weight_hh_l0 is ragged"),
        ([], "weight_hh_l0 is ragged"),
        ([0.5, None, 0.5], "weight_hh_l0 must hold only numbers, got null"),
        ([True, 0.5, 0.5], "only numbers, got true"),
        (["0.5", 0.5, 0.5], 'only numbers, got "0.5"'),
        ([0.5, [0.5], 0.5], r"only numbers, got \[0.5\]"),
        ([10**400, 0, 0], "too large"),
    ],
)
def test_bad_row(load, index, row, cause):
    weights = listed(torch_weights())
    weights["weight_hh_l0"][index] = row
    with pytest.raises(ValueError, match=cause):
        load(weights)


def test_scalar_within_the_cell_is_refused(load):
    with pytest.raises(ValueError, match=r"holds \['rec.gain'\]"):
        load(listed(torch_weights(), "rec.") | {"rec.gain": 1.5})


def test_truncated_file(tmp_path):
    (tmp_path / "amp.json").write_text(json.dumps(listed(TORCH.weights))[:-99])
    with pytest.raises(ValueError, match=r"amp\.json is truncated or damaged"):
        convert.load(tmp_path / "amp.json")


@pytest.mark.filterwarnings("error")
def test_other_json_in_a_folder_is_passed_over(tmp_path):
    (tmp_path / "amp.json.gz").write_bytes(
        gzip.compress(json.dumps(listed(TORCH.weights)).encode())
    )
    (tmp_path / "log.json").write_text('{"confusion": [[1, 0]]}\n{"confusion": [[2, 0]]}')
    (tmp_path / "norms.json").write_text('{"weight_ih_l0": [0.1, 0.2], "weight_hh_l0": [0.3]}')
    TORCH.check(convert.load(tmp_path)[""])


def test_limits(load, monkeypatch):
    monkeypatch.setattr("jseq.convert.common.guards.FREE_BYTES", 2**16)
    with pytest.raises(ValueError, match=r"a name declares .* over the limit"):
        load({"n" * 10_000: dict.fromkeys(range(1000), 0), "weight_hh": [[0.5]]})
    monkeypatch.setattr("jseq.convert.json_file._MAX_MIB", 0)
    with pytest.raises(ValueError, match="MiB for JSON"):
        load(listed(TORCH.weights))
