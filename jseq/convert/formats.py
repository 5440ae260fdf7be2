"""Tells what a file or folder is by its content, and why if it cannot be loaded."""

import re
from pathlib import Path

from jseq.convert.flax.orbax_folder import is_orbax
from jseq.convert.mindspore.file import opens_checkpoint
from jseq.convert.torch.file import LEGACY_MAGIC

KNOWN_FORMATS = "safetensors, npz, PyTorch, ONNX, Keras, MindSpore or Flax file, or Orbax folder"
HEAD_BYTES = 4096

_LENGTH = rb"[\x80-\xff]{0,9}[\x00-\x7f]"  # As protobuf writes one.
_TEXT = rb"(?:\xef\xbb\xbf)?\s*"
_VIA_KERAS = "which is unsupported: save the Keras model as .keras or .h5, or convert it to ONNX"
_SAVED_MODEL = f"is a TensorFlow SavedModel, {_VIA_KERAS}"
_TF_CHECKPOINT = f"is part of a TensorFlow checkpoint, {_VIA_KERAS}"

# Patterns for a file's opening bytes. These formats have a sure mark...
_MARKED = {
    "safetensors file": rb"....\0\0\0\0\{",
    "zip archive": rb"PK(\x03\x04|\x05\x06)",
    "HDF5 file": rb"\x89HDF\r\n\x1a\n",
    "PyTorch checkpoint": rb"\x80.{1,10}" + re.escape(LEGACY_MAGIC),
}
_FOREIGN = {
    rb"\s*\Z": "is empty",
    rb"version https://git-lfs": "is a Git LFS pointer, not the model: fetch it with git lfs pull",
    _TEXT + rb"<[A-Za-z!?]|\xff\xfe(\s\0)*<\0": "is a web page, not a model: "
    "the download may have failed",
    _TEXT + rb'(\{\s*"|\[\s*[{"])': "is JSON, such as a configuration, an index of other files "
    "or a server's error, and holds no weights",
    rb"\x80[\x02-\x05]": "is a Python pickle, and loading one runs its code. If you trust it, "
    "unpickle it yourself and pass its arrays to one of the from_* functions",
    rb"\x1f\x8b|BZh|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!": "is compressed: unpack it first",
    rb".{257}ustar": "is a tar archive: unpack it first",
    rb"\x93NUMPY": "is a single .npy array or a run of them, which has no names to find a layer "
    "by. If Equinox wrote it, deserialise it into its model and pass that to from_equinox",
    rb"....TFL3": "is a TensorFlow Lite model, which is unsupported: convert it to ONNX",
    rb"....ORTM": "is in ONNX Runtime's own format, which is unsupported: load the .onnx file",
    rb"GGUF": "is a GGUF model, which is unsupported",
    # Where ONNX has its producer's name, these two have a message.
    rb"\x08\x01\x12" + _LENGTH + rb"[\x0a\x12]": _SAVED_MODEL,
    rb"\x08[\x02-\x3f]\x12" + _LENGTH + rb"\x0a": "is a Core ML model, which is unsupported",
    # A node's name and operator.
    rb"\x0a" + _LENGTH + rb"\x0a" + _LENGTH + rb"[ -~]+\x12[\x02-\x40][A-Z_][A-Za-z]": "is a "
    f"frozen TensorFlow graph, {_VIA_KERAS}",
    rb"\x0a" + _LENGTH + rb"(\x10.)?(\x1a|\x22)\x04root": _SAVED_MODEL,  # Its keras_metadata.pb.
    rb'model_checkpoint_path: "|\0\0.\x08.(\x10.)?\x1a\x02\x08\x01': _TF_CHECKPOINT,
}
# ...and these only a likely start, so they come last.
_UNMARKED = {
    "ONNX model": rb"\x08[\x01-\x3f][\x12\x1a\x22\x28\x32\x3a\x42]",
    # A map, and its first key or an nnx list's first index.
    "Flax msgpack file": rb"([\x81-\x8f]|\xde..)([\xa1-\xbf][ -~]|\xd9.[ -~]|\0[\x81-\x8f\xde])",
}


def identify_file(path: Path, head: bytes) -> str:
    if file_format := _first_match(_MARKED, head):
        return file_format
    if re.search(r"\.data-\d{5}-of-\d{5}\Z", path.name):  # Bare values, with no mark.
        raise ValueError(f"{path} {_TF_CHECKPOINT}")
    for pattern, reason in _FOREIGN.items():
        if re.match(pattern, head, re.DOTALL):
            raise ValueError(f"{path} {reason}")
    if opens_checkpoint(head):
        return "MindSpore checkpoint"
    if file_format := _first_match(_UNMARKED, head):
        return file_format
    raise ValueError(f"{path} is not a {KNOWN_FORMATS}")


def identify_folder(path: Path) -> str:
    if is_orbax(path):
        return "Orbax checkpoint"
    if any(path.glob("saved_model.pb*")):
        raise ValueError(f"{path} {_SAVED_MODEL}")
    if any(path.glob("*.data-*-of-*")):
        raise ValueError(f"{path} {_TF_CHECKPOINT}")
    raise ValueError(
        f"{path} is a folder, but not an Orbax checkpoint: "
        f"name a model within it. It holds {sorted(child.name for child in path.iterdir())[:8]}"
    )


def _first_match(formats: dict[str, bytes], head: bytes) -> str | None:
    return next((name for name, mark in formats.items() if re.match(mark, head, re.DOTALL)), None)
