"""Models within folders and archives, cut into shards, or flattened with any separator."""

import bz2
import gzip
import io
import json
import lzma
import tarfile
import tempfile
import zipfile

import h5py
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
import safetensors.numpy
from flax import serialization, traverse_util
from harness import assert_same, problem
from saved_models import FLAX_DEFAULTS, VECTORS, Vector, keras_spec, onnx_of, write_keras3, zipped

from jseq import convert

TORCH, FLAX, KERAS = map(Vector, ("torch/lstm_bi", "flax_linen/GRUCell", "keras/lstm"))
CHECKPOINT = (VECTORS / "torch/lstm_bi.pt").read_bytes()
AGENT = {"data": b"{}", "version": b"2.0", "run/policy.pth": CHECKPOINT, "run/log.txt": b"done"}
assuming = pytest.mark.usefixtures("recwarn")


def tarred(members):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return stream.getvalue()


def write(folder, members):
    for name, content in members.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


@pytest.fixture
def load(tmp_path):
    return lambda content: convert.load(write(tmp_path, {"model": content}) / "model")


@pytest.mark.parametrize(
    "pack",
    [
        zipped,
        tarred,
        lambda members: gzip.compress(tarred(members)),
        lambda members: bz2.compress(tarred(members)),
        lambda members: tarred({"./inner.zip": zipped(members)}),
        lambda members: lzma.compress(CHECKPOINT, preset=0),
    ],
)
def test_archive(load, pack, tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    TORCH.check(load(pack(AGENT))["model"])
    assert not any(scratch.iterdir())


def test_layers_of_several_files_bear_their_names(tmp_path):
    write(tmp_path, AGENT | {"best.safetensors": safetensors.numpy.save(TORCH.weights)})
    layers = convert.load(tmp_path)
    assert list(layers) == ["best.safetensors", "run/model"]
    for layer in layers.values():
        TORCH.check(layer)


def test_file_that_cannot_be_read_is_mentioned(load):
    with pytest.warns(UserWarning, match=r"skipped .*model/critic.pth is truncated"):
        TORCH.check(load(zipped(AGENT | {"critic.pth": CHECKPOINT[:999]}))["model"])
    with pytest.raises(ValueError, match=r"model/critic.pth is a Git LFS pointer"):
        load(zipped({"critic.pth": b"version https://git-lfs.github.com"}))


def test_onnx_keeps_its_external_data_within_an_archive(load, tmp_path):
    vector = Vector("onnx/lstm")
    onnx.save(onnx_of(vector), tmp_path / "a.onnx", save_as_external_data=True, size_threshold=0)
    vector.check(load(tarred({p.name: p.read_bytes() for p in tmp_path.iterdir()}))["rnn"])


def test_archive_stays_within_its_folder_and_its_budget(load, monkeypatch):
    with pytest.raises(ValueError, match="lies outside it"):
        load(tarred({"../policy.pth": CHECKPOINT}))
    with pytest.raises(ValueError, match="truncated or damaged"):
        load(gzip.compress(tarred(AGENT))[:-99])
    monkeypatch.setattr("jseq.convert.common.guards.FREE_BYTES", 2**16)
    with pytest.raises(ValueError, match="over the limit"):
        load(gzip.compress(bytes(2**21)))


@pytest.mark.parametrize("name", ["keras/stack.keras", "torch/lstm_bi.pt"])
def test_unzipped_file(tmp_path, name):
    with zipfile.ZipFile(VECTORS / name) as archive:
        archive.extractall(tmp_path)
    ours, wanted = convert.load(tmp_path), convert.load(VECTORS / name)
    assert repr(ours) == repr(wanted)
    assert_same(*([layer.params for layer in layers.values()] for layers in (ours, wanted)))


def test_keras_weights_take_the_configuration_beside_them(tmp_path):
    model = keras_spec("Sequential", "m", layers=[keras_spec("LSTM", "a", activation="relu")])
    (tmp_path / "config.json").write_text(json.dumps(model))
    path = write_keras3(tmp_path / "model", {"layers/lstm/cell": KERAS.keras_weights()})
    assert convert.load(path)["a"].options == {"activation": jax.nn.relu}


@assuming
def test_keras_shards(tmp_path):
    group, names = "/layers/lstm/cell/vars", ["m_00000.weights.h5", "m_00001.weights.h5"]
    for index, array in enumerate(KERAS.keras_weights()):
        with h5py.File(tmp_path / names[index // 2], "a") as file:
            file[f"{group}/{index}"] = array
    with pytest.raises(ValueError, match="may lie in another shard"):
        convert.load(tmp_path / names[0])
    (tmp_path / "m.weights.json").write_text(json.dumps({"weight_map": {group: names}}))
    for name in (*names, "m.weights.json", ""):
        (layer,) = convert.load(tmp_path / name).values()
        KERAS.check(layer)
    (tmp_path / names[1]).unlink()
    with pytest.raises(ValueError, match=r"m_00001\.weights\.h5' is missing"):
        convert.load(tmp_path / names[0])


@pytest.mark.parametrize("has_index", [True, False])
def test_safetensors_shards(tmp_path, has_index):
    places = {k: f"m-0000{1 + ('bias' in k)}-of-00002.safetensors" for k in TORCH.weights}
    for name in set(places.values()):
        part = {key: array for key, array in TORCH.weights.items() if places[key] == name}
        safetensors.numpy.save_file(part, tmp_path / name)
    if has_index:
        (tmp_path / "m.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    for path in (tmp_path, *tmp_path.iterdir()):
        TORCH.check(convert.load(path)[""])


@assuming
@pytest.mark.parametrize(
    "join",
    [
        *(separator.join for separator in (",", "|", "::", "_", "__", "-", " ", "\\", " > ")),
        str,
        lambda path: "".join(f"[{part!r}]" for part in path),
    ],
)
def test_any_separator(load, join):
    names = ("flax_linen/GRUCell", "flax_linen/LSTMCell", "flax_nnx/LSTMCell", "keras/lstm_bi")
    for vector in map(Vector, (*names, "haiku/lstm", "haiku/gru", "torch/lstm_bi")):
        arrays = {
            join(("net", *k.replace(".", "/").split("/"))): v for k, v in vector.weights.items()
        }
        (layer,) = load(safetensors.numpy.save(arrays)).values()
        vector.check(layer)
    params = problem("gru", layers=2, bidirectional=True)[0]
    arrays = {join(k): np.asarray(v) for k, v in traverse_util.flatten_dict(params).items()}
    assert_same(load(safetensors.numpy.save(arrays))[""].params, params)
    assert_same(convert.from_flax(arrays).params, params)


@assuming
@pytest.mark.parametrize("key", ["émetteur", "模型", "n" * 40, "n" * 300])
def test_msgpack_with_any_first_key(load, key):
    FLAX.check(load(serialization.to_bytes({key: dict(FLAX.weights)}))[key])


@assuming
@pytest.mark.parametrize("as_array", [np.asarray, jnp.asarray])
def test_tree_that_numpy_pickled(tmp_path, as_array):
    tree = traverse_util.unflatten_dict(jax.tree.map(as_array, FLAX.weights), sep="/")
    np.save(tmp_path / "tree.npy", {"params": tree})
    np.savez(tmp_path / "tree.npz", params=tree, settings={"rate": 0.1}, note=None)
    for path in tmp_path.iterdir():
        FLAX.check(convert.load(path)["params"])


def test_numpy_pickle_with_no_layer_is_named_and_not_run(tmp_path):
    class MakesAFile:
        def __reduce__(self):
            return open, (str(tmp_path / "marker"), "w")

    np.save(tmp_path / "tree.npy", {"a": MakesAFile()})
    np.savez(tmp_path / "tree.npz", a=MakesAFile())
    for name in ("tree.npy", "tree.npz"):
        with pytest.raises(ValueError, match="pickled objects"):
            convert.load(tmp_path / name)
    assert not (tmp_path / "marker").exists()


def test_what_is_only_named_like_a_layer_is_mentioned(load):
    others = {"decoder.gru_cell.x2h.weight": np.ones((9, 3)), "rnn_head.weight": np.ones((2, 3))}
    arrays = {f"lstm.{key}": array for key, array in TORCH.weights.items()} | others
    with pytest.warns(UserWarning, match=r"skipped \['decoder.gru_cell'\]"):
        TORCH.check(load(safetensors.numpy.save(arrays))["lstm"])


@pytest.mark.parametrize(
    "module", ["net.gru", "lstm_decoder", "rnns.0", "lstm_layers.0", "decoder.cell.x2h"]
)
def test_cell_of_ones_own_beside_a_layer_is_mentioned(load, module):
    arrays = {f"rnn.net.lstm.{key}": array for key, array in TORCH.weights.items()}
    with pytest.warns(UserWarning, match="may be recurrent layers"):
        load(safetensors.numpy.save(arrays | {f"rnn.{module}.weight": np.ones((12, 3))}))


@assuming
@pytest.mark.parametrize("separator", ["_", "__"])
def test_equinox_keeps_its_biases_under_an_underscore(load, separator):
    rng = np.random.default_rng(0)
    shapes = {"weight_ih": (9, 7), "weight_hh": (9, 3), "bias": (9,), "bias_n": (3,)}
    fields = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    arrays = {f"cell{separator}{name}": array for name, array in fields.items()}
    (layer,) = load(safetensors.numpy.save(arrays)).values()
    assert_same(layer.params, convert.from_equinox(fields).params)


def test_weight_that_shares_a_layers_underscored_name_is_mentioned(load):
    arrays = {f"enc_{key}": array for key, array in TORCH.weights.items()}
    with pytest.warns(UserWarning, match=r"ignored \['enc_gain'\]"):
        TORCH.check(load(safetensors.numpy.save(arrays | {"enc_gain": np.ones(3)}))["enc"])


def test_npz_with_notes_of_its_own(tmp_path):
    np.savez(path := tmp_path / "model.npz", **TORCH.weights)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("settings.json", "{}")
    TORCH.check(convert.load(path)[""])


ATTRIBUTES = b"\0\5\x16\7" + bytes(200)


def with_litter(members, top):
    """As Finder, Explorer and a copy to another file system leave them."""
    litter = dict.fromkeys((".DS_Store", "Thumbs.db", "desktop.ini"), b"\0\0\0\1Bud1")
    files = {top + name: content for name, content in (members | litter).items()}
    for name in list(files):
        folder, slash, last = name.rpartition("/")
        files[f"{folder}{slash}._{last}"] = files[f"__MACOSX/{folder}{slash}._{last}"] = ATTRIBUTES
    return files


@pytest.mark.parametrize("top", ["", "weights/"])
def test_zip_of_npy_files_from_a_file_manager(load, top):
    members = {}
    for name, array in TORCH.weights.items():
        np.save(stream := io.BytesIO(), array)
        members[f"enc.{name}.npy"] = stream.getvalue()
    layers = load(zipped({top or "__MACOSX/": b""} | with_litter(members, top)))
    assert list(layers) == [f"{top}enc"]
    TORCH.check(layers[f"{top}enc"])


@pytest.mark.parametrize("pack", [zipped, tarred, None])
@pytest.mark.parametrize("top", ["", "model/"])
@pytest.mark.parametrize("name", ["keras/stack.keras", "torch/lstm_bi.pt"])
def test_litter_of_a_file_manager_changes_nothing(load, tmp_path, name, top, pack, recwarn):
    with zipfile.ZipFile(VECTORS / name) as archive:
        members = {m.removeprefix("lstm_bi/"): archive.read(m) for m in archive.namelist()}
    # Without its version, only the absence of other files marks a PyTorch checkpoint.
    members = {m: v for m, v in members.items() if m.startswith(("data", "config", "me", "mo"))}
    files = with_litter(members, top)
    ours = load(pack(files)) if pack else convert.load(write(tmp_path, files))
    assert not recwarn
    wanted = convert.load(VECTORS / name)
    assert repr(ours) == repr(wanted)
    assert_same(*([layer.params for layer in layers.values()] for layers in (ours, wanted)))


def test_array_that_is_named_like_litter(tmp_path):
    np.savez(tmp_path / "model.npz", **{f"._enc.{k}": v for k, v in TORCH.weights.items()})
    TORCH.check(convert.load(tmp_path / "model.npz")["._enc"])


def test_only_shard_is_read_once(tmp_path):
    index = {"weight_map": dict.fromkeys(TORCH.weights, "m.safetensors")}
    (tmp_path / "m.safetensors.index.json").write_text(json.dumps(index))
    safetensors.numpy.save_file(TORCH.weights, tmp_path / "m.safetensors")
    assert list(convert.load(tmp_path)) == [""]


def test_link_to_a_folder_elsewhere_is_mentioned(tmp_path):
    write(tmp_path, {"all/a/policy.pth": CHECKPOINT, "b/policy.pth": CHECKPOINT})
    (tmp_path / "all/latest").symlink_to("a")
    TORCH.check(convert.load(tmp_path / "all")["model"])
    (tmp_path / "all/b").symlink_to(tmp_path / "b")
    with pytest.warns(UserWarning, match="all/b is a link to a folder"):
        convert.load(tmp_path / "all")


@assuming
def test_keras_weights_beside_files_of_ones_own(tmp_path):
    write(tmp_path, {"config.json": b'[{"rate": 1}]', "metadata.json": b'{"a": 1}\n{"a": 2}'})
    path = write_keras3(tmp_path / "model", {"layers/lstm/cell": KERAS.keras_weights()})
    KERAS.check(convert.load(path)["lstm"])


def test_keras_shard_with_no_index_is_blamed(tmp_path):
    weights = KERAS.keras_weights()
    with pytest.raises(ValueError, match="rest may lie in another shard"):
        convert.load(write_keras3(tmp_path / "m_00000", {"layers/lstm/cell": weights[:1]}))
    path = write_keras3(tmp_path / "m_00001", {"layers/lstm/cell": weights})
    with pytest.warns(UserWarning, match="other layers may lie in another shard"):
        KERAS.check(convert.load(path, options={"lstm": FLAX_DEFAULTS})["lstm"])
