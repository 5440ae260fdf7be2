"""PyTorch's files, read without PyTorch. tests/peers has PyTorch write many more."""

import pickle
import sys
import zipfile

import numpy as np
import pytest
from saved_models import VECTORS, Vector, repacked

from jseq import convert

VECTOR, ZIP = Vector("torch/lstm_bi"), VECTORS / "torch/lstm_bi.pt"


@pytest.fixture
def load(tmp_path):
    def write_and_load(content):
        (tmp_path / "model").write_bytes(content)
        return convert.load(tmp_path / "model")

    return write_and_load


@pytest.mark.parametrize("name", ["lstm_bi.pt", "lstm_bi_old.pt"])
def test_checkpoint_with_bookkeeping(name, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    VECTOR.check(convert.load(VECTORS / "torch" / name)["model"])


def test_checkpoint_from_a_big_endian_machine(load):
    with zipfile.ZipFile(ZIP) as archive:
        storages = [name for name in archive.namelist() if "/data/" in name]
        swapped = {n: np.frombuffer(archive.read(n), "u4").byteswap().tobytes() for n in storages}
    VECTOR.check(load(repacked(ZIP, swapped | {"lstm_bi/byteorder": "big"}))["model"])


def test_a_changed_weight_fails_its_checksum(load):
    bias = VECTOR.weights["bias_ih_l1"].tobytes()
    with pytest.raises(ValueError, match=r"damaged.*CRC"):
        load(ZIP.read_bytes().replace(bias, bias[::-1]))


def test_a_tensor_that_reaches_beyond_its_storage(load):
    with pytest.raises(ValueError, match=r"damaged: model.weight_ih_l0 \[12, 7\] reaches beyond"):
        load(repacked(ZIP, {"lstm_bi/data/0": bytes(2 * 12 * 7 * 4 - 1)}))


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("dtype", ["<f4", ">f4", ">f8"])
def test_numpy_arrays(load, protocol, dtype):
    arrays = {key: array.astype(dtype) for key, array in VECTOR.weights.items()}
    arrays["weight_hh_l1"] = np.asfortranarray(arrays["weight_hh_l1"])
    VECTOR.check(load(repacked(ZIP, {"lstm_bi/data.pkl": pickle.dumps(arrays, protocol)}))[""])


@pytest.mark.parametrize("protocol", [2, 5])
def test_nothing_that_the_pickle_names_is_called(load, tmp_path, protocol):
    class MakesAFile:
        def __reduce__(self):
            return open, (str(tmp_path / "marker"), "w")

    deep = []
    for _ in range(100):
        deep = [deep, deep]
    checkpoint = {"model": VECTOR.weights, "extra": MakesAFile(), (1, frozenset([2])): deep}
    content = repacked(ZIP, {"lstm_bi/data.pkl": pickle.dumps(checkpoint, protocol)})
    VECTOR.check(load(content)["model"])
    assert not (tmp_path / "marker").exists()


def test_what_is_kept_under_each_weights_name_is_no_layer(load):
    checkpoint = {
        "model": VECTOR.weights,
        "gradient_norms": {key: np.ones(5) for key in VECTOR.weights},
        "optimizer": {"state": {key: {"m": array} for key, array in VECTOR.weights.items()}},
    }
    assert list(load(repacked(ZIP, {"lstm_bi/data.pkl": pickle.dumps(checkpoint)}))) == ["model"]
