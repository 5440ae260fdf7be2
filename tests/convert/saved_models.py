"""Reference vectors, and small models in each framework's file format."""

import io
import json
import zipfile
import zlib

import h5py
import numpy as np
import oracle
from harness import TESTS, assert_close, normal
from onnx import helper, numpy_helper

VECTORS = TESTS / "vectors"

FLAX_DEFAULTS = {"activation": "tanh", "gate_activation": "sigmoid", "reverse": False}


class Vector:
    def __init__(self, name):
        self.path = VECTORS / f"{name}.npz"
        self.arrays = dict(np.load(self.path))
        self.meta = json.loads(str(self.arrays.pop("meta")))
        self.weights = {k[2:]: v for k, v in self.arrays.items() if k.startswith("w/")}

    def state(self, suffix):
        h, c = (self.arrays.get(name + suffix) for name in "hc")
        return h if c is None else (h, c)

    def keras_weights(self):
        return [self.weights[name] for name in self.meta["weight_order"]]

    def check(self, layer):
        """An unmasked case's results, by the oracle from the imported weights, which is quick."""
        y, final = oracle.run(
            layer.kind,
            layer.params,
            self.arrays["x"],
            self.state("0"),
            lengths=self.arrays.get("lengths"),
            batch_first=self.meta.get("batch_first", False),
            **layer.options,
        )
        wanted = self.arrays["y"]
        assert_close((y, final), (join_directions(wanted), self.state("n")))


def join_directions(y):
    """ONNX's [T, D, B, H] as [T, B, D*H]."""
    return y if y.ndim == 3 else np.concatenate(list(y.swapaxes(0, 1)), -1)


def torch_weights(prefix="", gates=4, seed=0):
    rng = np.random.default_rng(seed)
    shapes = {"weight_ih": (7,), "weight_hh": (3,), "bias_ih": (), "bias_hh": ()}
    return {f"{prefix}{k}_l0": normal(rng, 3 * gates, *shape) for k, shape in shapes.items()}


def zipped(members, compression=zipfile.ZIP_DEFLATED):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return stream.getvalue()


def repacked(path, changed):
    """A zip archive's bytes, with some members changed and their checksums made anew."""
    stream = io.BytesIO()
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(stream, "w") as target:
        for name in source.namelist():
            target.writestr(name, changed[name] if name in changed else source.read(name))
    return stream.getvalue()


def tensors(**arrays):
    return [numpy_helper.from_array(np.asarray(array), name) for name, array in arrays.items()]


def onnx_graph(nodes, initializers=(), inputs=("x",)):
    inputs = [helper.make_tensor_value_info(name, 1, None) for name in inputs]
    return helper.make_graph(nodes, "graph", inputs, [], initializers)


def onnx_model(nodes, initializers=(), inputs=("x",), opset=14, **fields):
    opsets = [helper.make_opsetid("", opset)]
    return helper.make_model(
        onnx_graph(nodes, initializers, inputs), opset_imports=opsets, **fields
    )


def lstm_node(inputs=("x", "W", "R", "B"), name="rnn", **attributes):
    return helper.make_node("LSTM", inputs, [f"{name}_y"], name, **{"hidden_size": 3} | attributes)


def onnx_of(vector, **more):
    """The one-node model that produced an ONNX vector."""
    described = {"framework", "version", "engine", "opset", "cell"}
    attributes = {k: v for k, v in vector.meta.items() if k not in described} | more
    inputs = ["x", "W", "R", "B" * ("B" in vector.weights)]
    inputs += ["", "", "", "P"] * ("P" in vector.weights)
    node = helper.make_node(vector.meta["cell"].upper(), inputs, ["y"], "rnn", **attributes)
    return onnx_model([node], tensors(**vector.weights))


def keras_spec(class_name, name, **config):
    if class_name in ("LSTM", "GRU", "SimpleRNN", "CuDNNLSTM", "CuDNNGRU", "LSTMCell", "GRUCell"):
        config = {"units": 3} | config
    return {"class_name": class_name, "config": {"name": name, **config}}


def keras2_weights(scope, arrays):
    names = ("kernel", "recurrent_kernel", "bias")
    return {f"{scope}/{name}:0": array for name, array in zip(names, arrays, strict=False)}


def write_keras2(path, layers, version="2.10.0", specs=None):
    """`layers` maps each layer's name to its named weights. With `specs`, it is a whole model."""
    with h5py.File(path, "w") as file:
        root = file.create_group("model_weights") if specs else file
        if specs:
            file.attrs["model_config"] = json.dumps(keras_spec("Model", "model", layers=specs))
        if version:
            root.attrs["keras_version"] = version
        root.attrs["layer_names"] = np.array(list(layers), "S")
        for name, weights in layers.items():
            group = root.create_group(name)
            group.attrs["weight_names"] = np.array(list(weights), "S")
            for key, array in weights.items():
                group[key] = array
    return path


def write_keras3(path, cells, specs=None, version="3.0.0"):
    """`cells` maps a group to its variables. With `specs`, it is a `.keras` archive."""
    weights = path.with_suffix(".weights.h5")
    with h5py.File(weights, "w") as file:
        for group, arrays in cells.items():
            for index, array in enumerate(arrays):
                file[f"{group}/vars/{index}"] = array
    if specs is None:
        return weights
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("metadata.json", json.dumps({"keras_version": version}))
        archive.writestr("config.json", json.dumps(keras_spec("Sequential", "m", layers=specs)))
        archive.write(weights, "model.weights.h5")
    return path


def varint(value):
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def field(number, content):
    return varint(number << 3 | 2) + varint(len(content)) + content


def mindspore_entry(name, shape, data, dtype="Float32"):
    tensor = b"".join(b"\x08" + varint(size) for size in shape)
    tensor += field(2, dtype.encode()) + field(3, data)
    return field(1, field(1, name.encode()) + field(2, tensor))


def mindspore_checkpoint(arrays, checksum=False):
    body = b"".join(mindspore_entry(k, a.shape, a.tobytes()) for k, a in arrays.items())
    return body + (b"crc_num" + zlib.crc32(body).to_bytes(10, "big")) * checksum
