"""Big-endian arrays, in memory or in a file, give the right values or an error."""

import h5py
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import assert_same, problem
from saved_models import Vector, torch_weights, write_keras3

from jseq import convert

KERAS = Vector("keras/lstm")
DEFAULTS = {"activation": "tanh", "gate_activation": "sigmoid", "reverse": False}


def swapped(tree, dtype=">f4"):
    return jax.tree.map(lambda a: a.astype(dtype), tree)


@pytest.mark.parametrize("dtype", [">f4", ">f8"])
@pytest.mark.parametrize(
    ("importer", "name"),
    [
        (convert.from_torch, "torch/gru_bi_lengths"),
        (convert.from_mindspore, "mindspore/gru_uni"),
        (lambda weights: convert.from_flax(weights, **DEFAULTS), "flax_linen/GRUCell"),
        (convert.from_haiku, "haiku/gru"),
        (convert.from_equinox, "equinox/gru"),
        (lambda weights: convert.from_keras(weights, **DEFAULTS), "keras/lstm"),
    ],
)
def test_importer(importer, name, dtype):
    vector = Vector(name)
    vector.check(importer(swapped(vector.weights, dtype)))


def test_megengine():
    vector = Vector("megengine/lstm_l3_bias_bi")
    sizes = ("input_size", "hidden_size", "num_layers", "bidirectional")
    flat = swapped(vector.weights["_flatten_weights"])
    vector.check(convert.from_megengine(flat, **{key: vector.meta[key] for key in sizes}))


@pytest.mark.parametrize("export", [convert.to_torch, convert.to_onnx])
def test_exporter(export):
    params, _, _ = problem("gru", layers=2)
    compare = assert_same if export is convert.to_torch else np.testing.assert_equal
    compare(export(swapped(params)), export(params))


def test_files(tmp_path):
    np.savez(tmp_path / "model.npz", **swapped(KERAS.weights))
    hdf5 = write_keras3(tmp_path / "model", {"layers/lstm/cell": swapped(KERAS.keras_weights())})
    for path in (tmp_path / "model.npz", hdf5):
        with pytest.warns(UserWarning, match="assumed"):
            KERAS.check(*convert.load(path).values())


def test_bfloat16(tmp_path):
    narrow = [array.astype(jnp.bfloat16) for array in KERAS.keras_weights()]
    bits = [array.view("u2").astype(">u2") for array in narrow]
    path = write_keras3(tmp_path / "model", {"layers/lstm/cell": bits})
    with h5py.File(path, "a") as store:
        for dataset in store["layers/lstm/cell/vars"].values():
            dataset.attrs["dtype"] = "bfloat16"
    layer = convert.load(path, options={"lstm": DEFAULTS})["lstm"]
    assert_same(layer.params["l0"]["kernel"], np.float32(narrow[0]))
    bias = bits[2].view(np.dtype(jnp.bfloat16).newbyteorder(">"))
    with pytest.raises(ValueError, match="big-endian bfloat16"):
        convert.from_torch(torch_weights() | {"bias_ih_l0": bias})
