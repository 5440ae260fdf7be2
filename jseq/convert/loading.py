"""Opens a file by what it holds, whatever its suffix."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from jseq.convert.array_files import find_in_arrays, read_npz, read_safetensors
from jseq.convert.common.archives import open_archive
from jseq.convert.common.found import Found, import_layers
from jseq.convert.common.guards import Budget, Damaged
from jseq.convert.flax.msgpack_file import read_msgpack
from jseq.convert.flax.orbax_folder import read_orbax
from jseq.convert.formats import HEAD_BYTES, KNOWN_FORMATS, identify_file, identify_folder
from jseq.convert.imported import Imported
from jseq.convert.keras import file as keras_file
from jseq.convert.mindspore.file import find_in_checkpoint
from jseq.convert.onnx.nodes import find_onnx_file
from jseq.convert.torch import file as torch_file


def load(
    path: str | os.PathLike[str],
    *,
    names: Iterable[str] | None = None,
    options: Mapping[str, Mapping[str, Any]] | None = None,
) -> dict[str, Imported]:
    """Imports every recurrent layer of a saved model, running none of the file's code.

    Args:
      path: A safetensors, npz, PyTorch, ONNX, Keras, MindSpore or Flax msgpack file, whatever
        its suffix, or the folder of an Orbax checkpoint.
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
    with contextlib.ExitStack() as resources:
        file = None
        if path.is_dir():
            file_format = identify_folder(path)
        elif path.exists() and not path.is_file():
            raise ValueError(f"{path} is a stream, not a file")
        else:
            file = resources.enter_context(path.open("rb"))
            file_format = identify_file(path, file.read(HEAD_BYTES))
            file.seek(0)
        try:
            if file is None:
                found = find_in_arrays(read_orbax(path))
            else:
                found = _find(file_format, path, file, resources)
        except Damaged as error:
            raise ValueError(error.naming(f"the {file_format} {path}")) from error
        if not found:
            raise ValueError(
                f"found no recurrent layer in the {file_format} {path}. A layer is recognised by "
                "its framework's names for the weights, or as an ONNX LSTM, GRU or RNN node, "
                "so a cell that is written out as separate operations is not"
            )
        yield found


def _find(file_format: str, path: Path, file: IO[bytes], resources: contextlib.ExitStack) -> Found:
    budget = Budget(path.stat().st_size)
    match file_format:
        case "safetensors file":
            return find_in_arrays(read_safetensors(path, resources))
        case "HDF5 file":
            return keras_file.find_in_hdf5(file, budget, resources)
        case "PyTorch checkpoint":
            return torch_file.find_in_legacy(file.read(), budget)
        case "MindSpore checkpoint":
            return find_in_checkpoint(file.read())
        case "Flax msgpack file":
            return find_in_arrays(read_msgpack(file.read()))
        case "ONNX model":
            return find_onnx_file(file, path, budget)
    archive = resources.enter_context(open_archive(file))
    members = archive.namelist()
    if any(name.partition("/")[2] == "data.pkl" for name in members):
        return torch_file.find_in_zip(archive, budget)
    if "model.weights.h5" in members or {"config.json", "metadata.json"} <= set(members):
        return keras_file.find_in_zip(archive, budget, resources)
    if any(name.partition("/")[2] == "archive_format" for name in members):
        raise ValueError(f"{path} is from torch.export, which is unsupported: save a state_dict")
    if all(name.endswith(".npy") for name in members):
        return find_in_arrays(read_npz(archive, budget))
    raise ValueError(
        f"{path} is not a {KNOWN_FORMATS}, but a zip archive of {members[:5]}: unpack it first"
    )
