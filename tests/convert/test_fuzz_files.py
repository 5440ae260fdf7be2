"""Seeded damage to files gives a layer or a refusal that was meant, and never a stray error."""

import collections
import dis
import itertools
import json
import random
import warnings
import zipfile

import numpy as np
import onnx
import pytest
from flax import serialization
from harness import assert_same
from saved_models import (
    VECTORS,
    Vector,
    keras_spec,
    mindspore_checkpoint,
    repacked,
    torch_weights,
    write_keras3,
)

from jseq import convert
from jseq.convert.loading import open_layers
from jseq.convert.mindspore.file import read_checkpoint

ODD_VALUES = [None, True, -1, 2**70, "", "LSTM", "Bidirectional", "RNN", [], [[]], {}, 0.5]
FILES = [
    *("mindspore/ckpt_lstm.ckpt", "mindspore/ckpt_lstm.safetensors", "mindspore/ckpt_lstm.npz"),
    *("torch/lstm_bi.onnx", "torch/lstm_bi.pt", "torch/lstm_bi_old.pt"),
]


def mutations(content, count):
    # Most bytes are weights, so go through those that describe the first of them.
    for at, bit in itertools.product(range(64), (1, 8)):
        yield content[:at] + bytes([content[at] ^ bit]) + content[at + 1 :]
    rng = random.Random(0)
    for _ in range(count):
        data = bytearray(content)
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data))
            patch = rng.choice([rng.randbytes(1), b"\x00", b"\xff" * 9 + b"\x01", b"\x80"])
            data[at : at + rng.choice([len(patch), len(patch), 0, 8])] = patch
        yield bytes(data[: rng.choice([None, None, None, rng.randrange(len(data))])])


def was_meant(error):
    """Whether a `raise` of jseq's made it. NumPy's ValueErrors, say, are bugs that look alike."""
    trace = error.__traceback__
    while trace.tb_next:
        trace = trace.tb_next
    frame = trace.tb_frame
    opcode = dis.opname[frame.f_code.co_code[trace.tb_lasti]]
    return frame.f_globals["__name__"].startswith("jseq.") and opcode == "RAISE_VARARGS"


def outcome(path):
    """Layer by layer, since `load` would gather their errors into one."""
    with warnings.catch_warnings(action="ignore"):
        try:
            with open_layers(path) as found:
                results = [attempt(lambda read=read: read().settle({})) for read in found.values()]
        except ValueError as error:
            if not was_meant(error):
                raise
            return "refused"
    return "loaded" if all(results) else "refused"


def attempt(function):
    try:
        return function()
    except ValueError as error:
        if not was_meant(error):
            raise
        return None


def assert_both_outcomes(contents, path):
    seen = collections.Counter()
    for content in contents:
        path.write_bytes(content)
        seen[outcome(path)] += 1
    assert seen.keys() == {"loaded", "refused"}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model"


@pytest.fixture(params=[1, pytest.param(10, marks=pytest.mark.full)], ids=["sample", "many"])
def effort(request):
    return request.param


@pytest.mark.parametrize("error", [KeyError, TypeError, ValueError])
@pytest.mark.parametrize(
    ("name", "function"),
    [
        *((name, "common.arrays.reorder") for name in (*FILES, "keras/stack.keras")),
        ("mindspore/ckpt_lstm.safetensors", "array_files.find_torch"),
        ("mindspore/ckpt_lstm.ckpt", "mindspore.file._tensor"),
        ("torch/lstm_bi.onnx", "onnx.graph.check_depth"),
        ("torch/lstm_bi.pt", "torch.pickles._result"),
        ("keras/stack.keras", "keras.hdf5.check_depth"),
        ("keras/stack.keras", "keras.file._by_folder"),
    ],
)
def test_a_bug_of_ours_is_not_blamed_on_the_file(monkeypatch, name, function, error):
    def bug(*_):
        raise error("a bug")

    monkeypatch.setattr(f"jseq.convert.{function}", bug)
    with pytest.raises(error, match="a bug") as caught:
        convert.load(VECTORS / name)
    assert "damaged" not in str(caught.value).replace(str(VECTORS), "")
    with pytest.raises(error, match="a bug"):
        outcome(VECTORS / name)


def test_mindspore_parser_raises_only_its_own_error():
    causes = set()
    for content in mutations((VECTORS / "mindspore/dtypes.ckpt").read_bytes(), 5000):
        try:
            for stored in read_checkpoint(content).values():
                assert stored.read().shape == stored.shape
        except ValueError as error:
            assert was_meant(error)
            causes.add(str(error).rpartition(": ")[2][:12])
    assert len(causes) > 4


def test_checksum_lets_no_damage_through(path):
    wanted = convert.from_torch(torch_weights()).params
    original = mindspore_checkpoint(torch_weights(), checksum=True)
    for at in range(len(original)):
        path.write_bytes(original[:at] + bytes([original[at] ^ 1]) + original[at + 1 :])
        assert outcome(path) == "refused"
    path.write_bytes(original)
    assert_same(convert.load(path)[""].params, wanted)


@pytest.mark.parametrize("name", FILES)
def test_damaged_bytes(name, path, effort):
    assert_both_outcomes(mutations((VECTORS / name).read_bytes(), 200 * effort), path)


def test_damaged_json(path, effort):
    weights = {name: array.tolist() for name, array in Vector("torch/lstm_bi").weights.items()}
    assert_both_outcomes(mutations(json.dumps(weights).encode(), 200 * effort), path)


def test_damaged_msgpack(path, effort):
    content = serialization.to_bytes(Vector("flax_linen/GRUCell").weights)
    assert_both_outcomes(mutations(content, 200 * effort), path)


@pytest.mark.parametrize(
    ("name", "member"),
    [("torch/lstm_bi.pt", "lstm_bi/data.pkl"), ("haiku/gru.npz", "w/gru/w_h.npy")],
)
def test_damage_under_a_sound_checksum(name, member, path, effort):
    contents = mutations(zipfile.ZipFile(VECTORS / name).read(member), 200 * effort)
    assert_both_outcomes((repacked(VECTORS / name, {member: c}) for c in contents), path)


def test_damaged_onnx_graph(path, effort):
    """Damage to the bytes seldom gets past protobuf."""

    def damaged():
        rng = random.Random(0)
        original = onnx.load(VECTORS / "torch/lstm_bi.onnx")
        names = ["", *(name for node in original.graph.node for name in node.input)]
        operators = ["Constant", "ConstantOfShape", "Expand", "Gather", "Tile", "Mul", "Split"]
        operators += ["DequantizeLinear", "ConstantFill", "GRU", "Loop"]
        values = [-1, 2**40, 0.5, "", [0], [0.5], ["Tanh"], onnx.numpy_helper.from_array(np.eye(2))]
        keys = ["axis", "value", "value_ints", "direction", "activations", "hidden_size"]
        for _ in range(200 * effort):
            model = onnx.ModelProto.FromString(original.SerializeToString())
            for node in rng.sample(list(model.graph.node), 3):
                change = rng.randrange(4)
                if change == 0:
                    node.op_type = rng.choice(operators)
                elif change == 1:
                    node.input[:] = rng.sample(names, rng.randrange(4))
                elif change == 2:
                    key, value = rng.choice(keys), rng.choice(values)
                    node.attribute.append(onnx.helper.make_attribute(key, value))
                else:
                    tensor = rng.choice(model.graph.initializer)
                    tensor.data_type = rng.choice([tensor.data_type, rng.randrange(30)])
            yield model.SerializeToString()

    assert_both_outcomes(damaged(), path)


def slots(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from slots(node[key])


def test_damaged_keras_configuration(path, effort):
    """Every value that the reader looks at, in turn."""
    lstm, gru = (Vector(f"keras/{name}").keras_weights() for name in ("lstm", "gru_reset_after"))
    cells = {f"layers/bidirectional/{side}_layer/cell": lstm for side in ("forward", "backward")}
    cells |= {"layers/rnn/cell/cells/lstm_cell": lstm, "layers/rnn/cell/cells/gru_cell": gru}
    stack = [keras_spec("LSTMCell", "a"), keras_spec("GRUCell", "b", reset_after=True)]
    specs = [
        keras_spec("Bidirectional", "bi", layer=keras_spec("LSTM", "c", activation="relu")),
        keras_spec("RNN", "deep", cell=keras_spec("StackedRNNCells", "d", cells=stack)),
    ]
    source = write_keras3(path.with_name("source"), cells, specs)

    def damaged():
        rng, config = random.Random(0), json.loads(zipfile.ZipFile(source).read("config.json"))
        for node, key in list(slots(config)):
            original = node[key]
            for node[key] in [None, *rng.sample(ODD_VALUES, min(3 * effort, len(ODD_VALUES)))]:
                yield repacked(source, {"config.json": json.dumps(config)})
            if isinstance(node, dict):
                del node[key]
                yield repacked(source, {"config.json": json.dumps(config)})
            node[key] = original
        for member in ("config.json", "metadata.json"):
            for text in ("{", "[]", '{"keras_version": 3}', "[" * 100_000):
                yield repacked(source, {member: text})

    assert_both_outcomes(damaged(), path)
