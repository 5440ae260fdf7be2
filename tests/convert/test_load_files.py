"""`load` and the command line: telling formats apart, picking layers, and bad files."""

import contextlib
import io
import pickle
import re
import shutil
import sys
import zipfile

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from harness import assert_same, problem, run_python
from onnx import helper
from saved_models import (
    VECTORS,
    Vector,
    field,
    mindspore_checkpoint,
    mindspore_entry,
    onnx_model,
    torch_weights,
    write_keras2,
    zipped,
)

from jseq import convert
from jseq.convert.__main__ import main

FILES = [
    "mindspore/ckpt_lstm.ckpt",
    "mindspore/ckpt_lstm_crc_extras.ckpt",
    "mindspore/ckpt_lstm.safetensors",
    "mindspore/ckpt_lstm.npz",
    "torch/lstm_bi.onnx",
    "keras/stack.keras",
    "torch/lstm_bi.pt",
    "torch/lstm_bi_old.pt",
]
MIXED = torch_weights("z.") | torch_weights("plain.", gates=1) | torch_weights("a.", gates=3)


@pytest.fixture
def save(tmp_path):
    """Writes bytes, or named arrays as npz, to a file with no suffix."""

    def write(content):
        path = tmp_path / "model"
        with path.open("wb") as file:
            file.write(content) if isinstance(content, bytes) else np.savez(file, **content)
        return path

    return write


@pytest.mark.parametrize("name", FILES[:4])
def test_mindspore_model(name):
    (layer,) = convert.load(VECTORS / name).values()
    Vector("mindspore/ckpt_lstm").check(layer)


@pytest.mark.parametrize("name", FILES)
def test_suffix_is_ignored(name, tmp_path):
    renamed = shutil.copy(VECTORS / name, tmp_path / "model.pt")
    assert repr(convert.load(renamed)) == repr(convert.load(str(VECTORS / name)))


def test_safetensors_header_of_any_length(save):
    # The length's first byte comes to equal the one that opens ONNX, a pickle and so on.
    for padding in range(0, 256, 8):
        content = safetensors.numpy.save(torch_weights(), {"pad": "x" * padding})
        assert convert.load(save(content))[""].kind == "lstm"


def test_mindspore_entry_of_any_length(save):
    for size in range(300):
        content = mindspore_entry("n", [size], bytes(size), "Int8")
        assert list(convert.load(save(content + mindspore_checkpoint(torch_weights("a."))))) == [
            "a"
        ]


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16, np.float64])
def test_other_float_types(save, dtype):
    weights = {key: array.astype(dtype) for key, array in torch_weights().items()}
    name = np.dtype(dtype).name.title().replace("Bf", "BF")
    entries = [mindspore_entry(k, a.shape, a.tobytes(), name) for k, a in weights.items()]
    for content in (safetensors.numpy.save(weights), b"".join(entries)):
        assert_same(convert.load(save(content))[""].params, convert.from_torch(weights).params)


def test_mindspore_tensor_split_over_entries(save):
    entries = [
        mindspore_entry(key, array.shape, part.tobytes())
        for key, array in torch_weights().items()
        for part in np.split(array, 3)
    ]
    wanted = convert.from_torch(torch_weights()).params
    assert_same(convert.load(save(b"".join(entries)))[""].params, wanted)


def test_mindspore_optimiser_state_is_no_layer(save):
    weights = torch_weights("net.") | torch_weights("moment1.net.") | torch_weights("moment2.net.")
    assert list(convert.load(save(mindspore_checkpoint(weights)))) == ["net"]


@pytest.mark.parametrize(
    "name",
    [
        *("keras/lstm_bi", "keras/gru_reset_after", "keras/gru_reset_before", "equinox/gru"),
        *("flax_linen/GRUCell", "flax_nnx/LSTMCell", "haiku/gru", "haiku/lstm", "haiku/rnn"),
    ],
)
def test_arrays_under_other_frameworks_names(name, recwarn):
    vector = Vector(name)
    (layer,) = convert.load(vector.path).values()
    vector.check(layer)


def test_jseqs_own_tree_is_not_mistaken_for_keras(save):
    params, _, _ = problem("gru", layers=2, bidirectional=True, bias=False)
    arrays = {f"net/{name}/{k}": v for name, cell in params.items() for k, v in cell.items()}
    with pytest.warns(UserWarning, match="reset_after=True"):
        (layer,) = convert.load(save(arrays)).values()
    assert_same(layer.params, params)


def test_short_names_state_the_assumed_layout(save):
    weights = torch_weights(gates=3)
    arrays = {re.sub(r"(.)[a-z]+(_..)_l0", r"enc_\1\2", key): v for key, v in weights.items()}
    with pytest.warns(UserWarning, match="assumed PyTorch's layout and gate order for enc_w_ih"):
        layer = convert.load(save(arrays))["enc"]
    assert_same(layer.params, convert.from_torch(weights).params)
    assert_same(convert.from_torch(arrays, prefix="enc").params, layer.params)


def test_megengines_unused_cells_are_no_layer(save):
    arrays = {"rnn._flatten_weights": np.ones((12, 12))} | torch_weights("rnn.cells.0.0.")
    with pytest.raises(ValueError, match=r"(?s)1 of 1 .*from_megengine"):
        convert.load(save(arrays))


def test_ambiguous_layer_lists_the_others(save):
    with pytest.raises(ValueError, match=r"(?s)'plain': .*nonlinearity.*others are \['z', 'a'\]"):
        convert.load(save(MIXED))


def test_names_and_options(save):
    assert list(convert.load(save(MIXED), names=["a", "z"])) == ["z", "a"]
    layers = convert.load(save(MIXED), options={"plain": {"nonlinearity": "tanh"}})
    assert [layer.kind for layer in layers.values()] == ["lstm", "rnn", "gru"]


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ({"names": ["b"]}, ValueError, r"names has \['b'\]"),
        ({"options": {"b": {}}}, ValueError, r"options has \['b'\]"),
        ({"options": {"activation": "relu"}}, TypeError, "each layer's name"),
        ({"options": {"z": {"batch_first": True}}}, ValueError, "'batch_first' is not an option"),
        ({"options": {"a": {"reset_after": "no"}}}, ValueError, "True or False"),
    ],
)
def test_bad_names_and_options(save, arguments, error, cause):
    with pytest.raises(error, match=cause):
        convert.load(save(MIXED), **arguments)


def npy_header(shape):
    stream = io.BytesIO()
    header = {"descr": "<f4", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(stream, header)
    return stream.getvalue()


def with_declared_size(archive, size):
    """Sets the size that a zip's directory declares for its last member."""
    at = archive.rindex(b"PK\x01\x02") + 24
    return archive[:at] + size.to_bytes(4, "little") + archive[at + 4 :]


LEGACY_HEAD = b"".join(pickle.dumps(value, 2) for value in (0x1950A86A20F9469CFC6C, 1001, {}))
CHECKSUMMED = mindspore_checkpoint(torch_weights(), checksum=True)
BAD_FILES = {
    "is empty": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
    "web page": b"\n<!DOCTYPE html><html>Not found</html>",
    "is not a safetensors, npz": b"\n\nJust some words.\n",
    "Python pickle": pickle.dumps(torch_weights()),
    "compressed by an unsupported method": b"7z\xbc\xaf",
    "single .npy": npy_header((0,)),
    "zip archive .* holds \\['notes.txt'\\]": zipped({"notes.txt": "hello"}),
    "no recurrent layer in the zip": {"fc.weight": np.ones((2, 2))},
    "no recurrent layer in the safetensors": safetensors.numpy.save({"fc.weight": np.ones(2)}),
    "no recurrent layer in the MindSpore": (VECTORS / "mindspore/dtypes.ckpt").read_bytes(),
    "no recurrent layer in the ONNX": onnx_model(
        [helper.make_node("Relu", ["x"], ["y"])]
    ).SerializeToString(),
    "lost their names": zipped(
        {"m/data.pkl": "N.", "m/constants.pkl": "", "m/code/__torch__.py": "torch.lstm(x)"}
    ),
    "not a storage": LEGACY_HEAD + b"\x80\x02(J\xff\xff\xff\x7ftQ.",
    "torch.export": zipped({"m/archive_format": "pt2"}),
    "data.pkl declares": with_declared_size(zipped({"m/data.pkl": "."}), 2**31),
    "model.weights.h5 declares": with_declared_size(zipped({"model.weights.h5": ""}), 2**31),
    "holds \\['config.json', 'metadata.json'\\]": zipped(
        {"config.json": "{}", "metadata.json": "{}"}
    ),
    "other than deflate": zipped({"a.npy": npy_header((0,))}, zipfile.ZIP_BZIP2),
    "weight_ih.npy declares": zipped({"weight_ih.npy": npy_header((2**20, 2**20))}),
    "pickled objects": torch_weights() | {"weight_ih_l0": np.array([{}])},
    "dtype I8": safetensors.numpy.save({"weight_ih": np.ones((12, 7), np.int8)}),
    "safetensors file .* damaged": (2**31).to_bytes(8, "little") + b"{}",
    "checksum does not match": CHECKSUMMED[:99] + b"?" + CHECKSUMMED[100:],
    "but holds 4 bytes": mindspore_entry("weight_ih", [2**40, 2**20], bytes(4)),
    "limit of 32 axes": mindspore_entry("weight_ih", [1] * 99, bytes(4)),
    "before 2021": mindspore_checkpoint({"lstm.weight": np.ones((192, 1, 1), "f4")}),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_bad_file(save, cause):
    with pytest.raises(ValueError, match=cause):
        convert.load(save(BAD_FILES[cause]))


def test_pickle_of_countless_containers(save, monkeypatch):
    monkeypatch.setattr("jseq.convert.common.guards.FREE_BYTES", 2**20)
    with pytest.raises(ValueError, match=r"the pickle declares .* over the limit"):
        convert.load(save(zipped({"m/data.pkl": b"]" * 2**16})))


def named_node(name, *rest):
    return field(1, field(1, name) + b"".join(rest))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        *((start + b"<html>", "web page") for start in (b"\n \n", b"\n\r\n", b"\xef\xbb\xbf\n")),
        (b"\n\t\n<!-- sign in -->\n<head>", "web page"),
        ("<html>".encode("utf-16"), "web page"),
        (b'\n \n{"error": "Unauthorised"}', "is JSON"),
        (b"\n#\n# A note, of some length, that a download left behind\n", "is not a safetensors"),
        (b"\x08\x01" + field(2, field(1, field(4, b"serve"))), "TensorFlow SavedModel"),
        (b"\x08\x01" + field(2, field(1, bytes(20_000))), "TensorFlow SavedModel"),
        (named_node(b"x", field(2, b"Placeholder")), "frozen TensorFlow graph"),
        (b'model_checkpoint_path: "ckpt-1"\n', "TensorFlow checkpoint"),
        (b"\x08\x04" + field(2, field(1, b"input")), "Core ML"),
        (named_node(b"<unk>", b"\x15\0\0\0\0"), "is not a safetensors"),  # SentencePiece.
        (b"\x14\0\0\0ORTM", "ONNX Runtime's own format"),
        (b"\x89PNG\r\n\x1a\n", "is not a safetensors"),
    ],
)
def test_a_sound_file_of_another_kind_is_not_called_damaged(save, content, cause):
    with pytest.raises(ValueError, match=cause):
        convert.load(save(content))


@pytest.mark.parametrize("name", ["saved_model.pb", "variables.data-00000-of-00001"])
def test_tensorflow_folder(tmp_path, name):
    (tmp_path / name).write_bytes(b"\x08\x01\x12\x02\x0a\x00")
    for path in (tmp_path, tmp_path / name):
        with pytest.raises(ValueError, match=r"a TensorFlow (SavedModel|checkpoint)"):
            convert.load(path)


def test_mindspore_checkpoint_cut_between_any_two_tensors(save):
    content = (VECTORS / FILES[0]).read_bytes()
    cuts = [match.start() for match in re.finditer(rb"(?s)\n..?\n.lstm\.", content)][1:]
    assert len(cuts) == 15
    for cut in cuts:
        if content[cut:].index(b"lstm.") == content[cut:].find(b"lstm.bias_ih_l0\x12"):
            with pytest.warns(UserWarning, match=r"no biases.*may have been cut short"):
                convert.load(save(content[:cut]))
        else:
            with pytest.raises(ValueError, match="truncated or damaged: it ends within the layer"):
                convert.load(save(content[:cut]))


def test_mindspore_layer_that_is_known_to_have_no_bias(save):
    weights = {key: array for key, array in torch_weights().items() if "weight" in key}
    followed = mindspore_checkpoint(weights | {"head.bias": np.float32(1)})
    for content in (followed, mindspore_checkpoint(weights, checksum=True)):
        assert "bias" not in convert.load(save(content))[""].params["l0"]


def test_other_signs_of_a_cut_mindspore_checkpoint(save):
    first = mindspore_checkpoint(torch_weights("a."))
    for content, cause in (
        (first + mindspore_entry("embedding", [4], bytes(8)), "but holds 8 bytes"),
        (mindspore_checkpoint(torch_weights("moment1.b.")) + first, "state for b.weight_ih_l0"),
    ):
        with pytest.raises(ValueError, match=f"truncated or damaged: .*{cause}"):
            convert.load(save(content))


def test_safetensors_that_cannot_tell_the_order(save, monkeypatch):
    class Before06:
        def __init__(self, file):
            self.keys, self.get_slice, self.get_tensor = file.keys, file.get_slice, file.get_tensor

    real = safetensors.safe_open
    monkeypatch.setattr(
        safetensors, "safe_open", lambda *a, **k: contextlib.nullcontext(Before06(real(*a, **k)))
    )
    Vector("mindspore/ckpt_lstm").check(*convert.load(VECTORS / FILES[2]).values())


def test_safetensors_type_that_the_library_does_not_know(save):
    content = safetensors.numpy.save(torch_weights() | {"scale": np.ones(2, "f8")})
    with pytest.raises(ValueError, match=r"^safetensors \S+ cannot read the header.*newer"):
        convert.load(save(content.replace(b'"F64"', b'"X64"')))


def test_library_that_is_too_old(monkeypatch):
    monkeypatch.setattr(safetensors, "__version__", "0.3.0")
    with pytest.raises(ImportError, match=r"pip install 'safetensors>=0\.4\.1'"):
        convert.load(VECTORS / FILES[2])


@pytest.mark.parametrize("name", [*FILES, "HDF5"])
def test_truncated_file(save, tmp_path, name):
    path = write_keras2(tmp_path / "h5", {"dense": {}}) if name == "HDF5" else VECTORS / name
    content = path.read_bytes()
    for size in (21, len(content) // 2, len(content) - 1):
        with pytest.raises(ValueError, match="truncated or damaged"):
            convert.load(save(content[:size]))


def test_not_a_file(tmp_path):
    with pytest.raises(FileNotFoundError):
        convert.load(tmp_path / "absent")
    with pytest.raises(ValueError, match="a folder"):
        convert.load(tmp_path)
    with pytest.raises(TypeError, match="got dict"):
        convert.load(torch_weights())


@pytest.mark.parametrize(
    ("library", "name"),
    [("safetensors", FILES[2]), ("onnx", FILES[4]), ("h5py", FILES[5])],
)
def test_missing_library_says_what_to_install(monkeypatch, library, name):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(ImportError, match=f"pip install {library}"):
        convert.load(VECTORS / name)


def test_command_lists_every_layer(save):
    lines = run_python("-m", "jseq.convert", save(MIXED)).splitlines()
    assert lines[0] == "'z': lstm 7 -> 3"
    assert re.match("'plain': not imported: .*nonlinearity", lines[1])
    assert lines[2:] == ["'a': gru 7 -> 3, reset_after=True"]


def test_command_shows_assumptions(capsys):
    main([str(VECTORS / "keras/lstm.npz")])
    assert "\n    assumed activation=tanh" in capsys.readouterr().out


def test_command_fails_in_one_line(save, tmp_path):
    for path, cause in ((save(b""), "is empty"), (tmp_path / "absent", "No such file")):
        with pytest.raises(SystemExit, match=f"^error: .*{cause}"):
            main([str(path)])
