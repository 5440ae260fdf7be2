"""Tells what a file is by its content, and why if it cannot be loaded."""

import re

from jseq.convert.mindspore.file import opens_checkpoint
from jseq.convert.torch.file import LEGACY_MAGIC

KNOWN_FORMATS = (
    "safetensors, npz, PyTorch, ONNX, Keras, MindSpore, Flax or JSON file, "
    "or an Orbax folder, or a folder or archive that holds one"
)
HEAD_BYTES = 4096

_TEXT = rb"(?:\xef\xbb\xbf)?\s*"
# Patterns for a file's opening bytes. These formats have a sure mark...
_MARKED = {
    "tar archive": rb".{257}ustar[\0 ]",
    "safetensors file": rb"....\0\0\0\0\{",
    "zip archive": rb"PK(\x03\x04|\x05\x06)",
    "compressed file": rb"\x1f\x8b\x08|BZh\d|\xfd7zXZ",
    "HDF5 file": rb"(.{512}|.{1024}|.{2048})??\x89HDF\r\n\x1a\n",
    "PyTorch checkpoint": LEGACY_MAGIC,
    "NumPy file": rb"\x93NUMPY",
    "JSON file": _TEXT + rb'(\{\s*"|\[\s*[{"])|(\xff\xfe|\xfe\xff\0)(\s\0)*\{',
}
_FOREIGN = {
    rb"\s*\Z": "is empty",
    rb"version https://git-lfs": "is a Git LFS pointer, not the model: fetch it with git lfs pull",
    _TEXT + rb"<[A-Za-z!?]|\xff\xfe(\s\0)*<\0": "is a web page, not a model: "
    "the download may have failed",
    rb"\x80[\x02-\x05]": "is a Python pickle, and loading one runs its code. If you trust it, "
    "unpickle it yourself and pass its arrays to one of the from_* functions",
    rb"\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!": "is compressed by an unsupported method: unpack it first",
}
# ...and these only a likely start, so they come last.
_UNMARKED = {
    # Its version, then its producer's name, where other protobufs have a message, or a later field.
    "ONNX model": rb"\x08[\x01-\x3f](\x12(\0|[\x80-\xff]?[\x01-\x7f][ -\xff])|[\x1a\"(2:B])",
    # A map, perhaps in a list, and its first key: a string, or a number before a map or an array.
    "Flax msgpack file": rb"[\x91-\x9f]*([\x81-\x8f]|\xde..|\xdf....)"
    rb"([\xa0-\xbf\xd9\xda]|([\0-\x7f]|\xcc.|\xcd..)[\x80-\x8f\xc7-\xc9\xde])",
}


def identify(name: str, head: bytes) -> str:
    """The format of the file that opens with `head`. Errors call it `name`."""
    if file_format := _first_match(_MARKED, head):
        return file_format
    for pattern, reason in _FOREIGN.items():
        if re.match(pattern, head, re.DOTALL):
            raise ValueError(f"{name} {reason}")
    if opens_checkpoint(head):
        return "MindSpore checkpoint"
    if file_format := _first_match(_UNMARKED, head):
        return file_format
    raise ValueError(
        f"{name} is not a {KNOWN_FORMATS}. If it is a TensorFlow SavedModel, a TensorFlow "
        "checkpoint, a frozen TensorFlow graph, a TensorFlow Lite, Core ML or GGUF model, or in "
        "ONNX Runtime's own format, load what it was made from, or convert it to ONNX"
    )


def _first_match(formats: dict[str, bytes], head: bytes) -> str | None:
    return next((name for name, mark in formats.items() if re.match(mark, head, re.DOTALL)), None)
