"""Opens a file by what it holds, whatever its suffix."""

import contextlib
import os
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from jseq.convert.array_files import find_in_arrays, read_npz, read_safetensors
from jseq.convert.common.found import Found, import_layers
from jseq.convert.common.guards import Budget, parsing
from jseq.convert.imported import Imported
from jseq.convert.keras import file as keras_file
from jseq.convert.mindspore.file import read_checkpoint
from jseq.convert.mindspore.weights import find_mindspore
from jseq.convert.onnx.nodes import find_onnx_file
from jseq.convert.torch import file as torch_file
from jseq.convert.torch.weights import find_torch

# The first pattern that matches a file's opening bytes names its format.
_FORMATS = {
    "safetensors file": rb"....\0\0\0\0\{",
    "zip archive": rb"PK(\x03\x04|\x05\x06)",
    "HDF5 file": rb"\x89HDF\r\n\x1a\n",
    "PyTorch checkpoint": rb"\x80.{1,10}" + re.escape(torch_file.LEGACY_MAGIC),
    "MindSpore checkpoint": rb"\x0a[\x80-\xff]{0,5}[\x0b-\x7f]\x0a|\x0a[\x80-\xff]{1,5}.\x0a",
    "ONNX model": rb"\x08[\x01-\x3f][\x12\x1a\x22\x28\x32\x3a\x42]",
}
_FOREIGN = {
    rb"\Z": "is empty",
    rb"version https://git-lfs": "is a Git LFS pointer, not the model: fetch it with git lfs pull",
    rb"(?i)\s*<(!doctype|html|\?xml)": "is a web page, not a model: the download may have failed",
    rb"\x80[\x02-\x05]": "is a Python pickle, and loading one runs its code. If you trust it, "
    "unpickle it yourself and pass its arrays to one of the from_* functions",
    rb"\x1f\x8b|BZh|\xfd7zXZ|\x28\xb5\x2f\xfd": "is compressed: unpack it first",
    rb".{257}ustar": "is a tar archive: unpack it first",
    rb"\x93NUMPY": "is a single .npy array, which has no names to find a layer by",
    rb"....TFL3": "is a TensorFlow Lite model, which is unsupported: convert it to ONNX",
}
_UNKNOWN = "is not a safetensors, npz, PyTorch, ONNX, Keras or MindSpore file"


def load(
    path: str | os.PathLike[str],
    *,
    names: Iterable[str] | None = None,
    options: Mapping[str, Mapping[str, Any]] | None = None,
) -> dict[str, Imported]:
    """Imports every recurrent layer of a saved model, running none of the file's code.

    Args:
      path: A safetensors, npz, PyTorch, ONNX, Keras or MindSpore file. Its suffix is ignored.
      names: The layers to import, if not all. `python -m jseq.convert FILE` lists them.
      options: For a layer's name, what the file does not record, such as
        `{"rnn": {"activation": "relu"}}`.

    Returns:
      The layers by their names in the file, in its order. Each maps `x` [T, B, I] to `(y, state)`.
      A warning states anything that was assumed.

    Raises:
      ValueError: The file is foreign, damaged or has no recurrent layer, or a layer is
        unsupported or ambiguous. The message then lists the other layers.
      ImportError: The format's library is not installed.

    >>> import numpy as np, jseq
    >>> weights = {"enc.weight_ih_l0": np.ones((12, 7)), "enc.weight_hh_l0": np.ones((12, 3))}
    >>> np.savez("model.npz", **weights)
    >>> jseq.convert.load("model.npz")
    {'enc': <Imported lstm 7 -> 3, no bias>}
    """
    with open_layers(path) as found:
        return import_layers(found, names, options)


@contextlib.contextmanager
def open_layers(path: str | os.PathLike[str]) -> Iterator[Found]:
    """A file's layers, each of which can be read until the context ends."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(
            f"path must be a file's path, got {type(path).__name__}; "
            "the from_* functions take models and arrays in memory"
        )
    path = Path(path)
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is {'a folder' if path.is_dir() else 'a stream'}, not a file")
    with contextlib.ExitStack() as resources:
        file = resources.enter_context(path.open("rb"))
        file_format = _identify(path, file.read(512))
        file.seek(0)
        with parsing(f"the {file_format} {path}"):
            found = _find(file_format, path, file, resources)
        if not found:
            raise ValueError(
                f"found no recurrent layer in the {file_format} {path}. A layer is recognised by "
                "its framework's names for the weights, or as an ONNX LSTM, GRU or RNN node, "
                "so a cell that is written out as separate operations is not"
            )
        yield found


def _identify(path: Path, head: bytes) -> str:
    for file_format, pattern in _FORMATS.items():
        if re.match(pattern, head, re.DOTALL):
            return file_format
    reasons = (why for pattern, why in _FOREIGN.items() if re.match(pattern, head, re.DOTALL))
    raise ValueError(f"{path} {next(reasons, _UNKNOWN)}")


def _find(file_format: str, path: Path, file: IO[bytes], resources: contextlib.ExitStack) -> Found:
    size = path.stat().st_size
    budget = Budget(size)
    match file_format:
        case "safetensors file":
            return find_in_arrays(read_safetensors(path, resources))
        case "HDF5 file":
            return keras_file.find_in_hdf5(file, budget, resources)
        case "PyTorch checkpoint":
            return find_torch(torch_file.read_legacy(file, size, budget))
        case "MindSpore checkpoint":
            return find_mindspore(read_checkpoint(file.read()))
        case "ONNX model":
            return find_onnx_file(file, path, budget)
    archive = resources.enter_context(zipfile.ZipFile(file))
    members = archive.namelist()
    if any(name.partition("/")[2] == "data.pkl" for name in members):
        return find_torch(torch_file.read_zip(file, archive, budget))
    if "model.weights.h5" in members or {"config.json", "metadata.json"} <= set(members):
        return keras_file.find_in_zip(archive, budget, resources)
    if any(name.partition("/")[2] == "archive_format" for name in members):
        raise ValueError(f"{path} is from torch.export, which is unsupported: save a state_dict")
    if all(name.endswith(".npy") for name in members):
        return find_in_arrays(read_npz(archive, budget))
    raise ValueError(f"{path} {_UNKNOWN}, but a zip archive of {members[:5]}: unpack it first")
