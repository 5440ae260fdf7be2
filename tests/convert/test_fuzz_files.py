"""Seeded damage to the files that our own code interprets: a layer or a ValueError, never else."""

import collections
import io
import json
import pickle
import random
import warnings
import zipfile

import pytest
from harness import assert_same
from saved_models import VECTORS, mindspore_checkpoint, torch_weights

from jseq import convert
from jseq.convert.common.guards import Budget
from jseq.convert.mindspore.file import read_checkpoint
from jseq.convert.torch.file import read_legacy

ODD_VALUES = [None, True, -1, 2**70, "", "LSTM", "Bidirectional", "RNN", [], [[]], {}, 0.5]


def mutations(content, count):
    rng = random.Random(0)
    for _ in range(count):
        data = bytearray(content)
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data))
            patch = rng.choice([rng.randbytes(1), b"\x00", b"\xff" * 9 + b"\x01", b"\x80"])
            data[at : at + rng.choice([len(patch), len(patch), 0, 8])] = patch
        yield bytes(data[: rng.choice([None, None, None, rng.randrange(len(data))])])


def outcome(path):
    with warnings.catch_warnings(action="ignore"):
        try:
            return "loaded" if convert.load(path) else "nothing"
        except ValueError:
            return "refused"


def test_mindspore_parser_raises_only_its_own_error():
    causes = set()
    for content in mutations((VECTORS / "mindspore/dtypes.ckpt").read_bytes(), 5000):
        try:
            for stored in read_checkpoint(content).values():
                assert stored.read().shape == stored.shape
        except ValueError as error:
            assert "MindSpore checkpoint" in str(error) or "unsupported type" in str(error)
            causes.add(str(error).rpartition(": ")[2][:12])
    assert len(causes) > 4


def test_checksum_lets_no_damage_through(tmp_path):
    path, wanted = tmp_path / "model", convert.from_torch(torch_weights()).params
    original = mindspore_checkpoint(torch_weights(), checksum=True)
    for at in range(len(original)):
        path.write_bytes(original[:at] + bytes([original[at] ^ 1]) + original[at + 1 :])
        assert outcome(path) == "refused"
    path.write_bytes(original)
    assert_same(convert.load(path)[""].params, wanted)


@pytest.mark.parametrize(
    "name",
    [
        "mindspore/ckpt_lstm.ckpt",
        "mindspore/ckpt_lstm.safetensors",
        "mindspore/ckpt_lstm.npz",
        "torch/lstm_bi.onnx",
    ],
)
def test_damaged_bytes(name, tmp_path):
    path, seen = tmp_path / "model", collections.Counter()
    for content in mutations((VECTORS / name).read_bytes(), 400):
        path.write_bytes(content)
        seen[outcome(path)] += 1
    assert seen.keys() == {"loaded", "refused"}


def test_pickle_inspection(monkeypatch):
    monkeypatch.setattr("jseq.convert.torch.file._unpickle", lambda *_: "passed")
    parts = (
        0x1950A86A20F9469CFC6C,
        1001,
        {},
        collections.OrderedDict(a=[1, 2**40], b=bytearray(3)),
    )
    seen = set()
    for content in mutations(b"".join(pickle.dumps(part, 2) for part in parts), 2000):
        with warnings.catch_warnings(action="ignore"):
            try:
                seen.add(read_legacy(io.BytesIO(content), len(content), Budget()))
            except ValueError:
                seen.add("refused")
    assert seen == {"passed", "refused"}


def test_damaged_keras_configuration(tmp_path):
    def slots(node):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield node, key
            if isinstance(node[key], dict | list) and not str(key).endswith(("izer", "dtype")):
                yield from slots(node[key])

    source = zipfile.ZipFile(VECTORS / "keras/stack.keras")
    rng, path, seen = random.Random(0), tmp_path / "model", set()
    for _ in range(80):
        config = json.loads(source.read("config.json"))
        for node, key in rng.sample(list(slots(config)), 3):
            node[key] = rng.choice(ODD_VALUES)
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("config.json", json.dumps(config))
            for member in ("metadata.json", "model.weights.h5"):
                archive.writestr(member, source.read(member))
        seen.add(outcome(path))
    assert seen == {"loaded", "refused"}
