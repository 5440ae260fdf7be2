"""safetensors and NumPy's files: named arrays, from any framework."""

import contextlib
import functools
import io
import json
import re
import tokenize
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from jseq.convert.common.archives import file_names, read_member, read_start
from jseq.convert.common.arrays import Stored, not_float
from jseq.convert.common.found import Found, add_layer
from jseq.convert.common.guards import Budget, Damaged, parsing, require
from jseq.convert.common.names import respelled
from jseq.convert.common.optimisers import only_layers
from jseq.convert.equinox import find_equinox
from jseq.convert.flax.weights import find_flax, without_boxes
from jseq.convert.haiku import find_haiku
from jseq.convert.keras.weights import find_keras
from jseq.convert.megengine import find_megengine
from jseq.convert.mindspore.weights import find_flat_lstms, without_optimiser_state
from jseq.convert.own import find_jseq
from jseq.convert.torch.checkpoint import Checkpoint
from jseq.convert.torch.pickles import read_pickle
from jseq.convert.torch.tensors import Tensors
from jseq.convert.torch.weights import find_torch

_NPY_HEADER_BYTES = 2**14  # NumPy's own limit is 10,000.
_NPY_ERRORS = (ValueError, TypeError, SyntaxError, OverflowError, tokenize.TokenError)


def find_in_arrays(arrays: Mapping[str, Any]) -> Found:
    """The layers of whichever framework's names the arrays bear."""
    arrays = without_optimiser_state(without_boxes(respelled(arrays)))
    # MegEngine's unused cells, and Equinox's, have names like PyTorch's and take its place.
    buffers = find_megengine(arrays)
    found = {
        name: read
        for name, read in find_torch(arrays).items()
        if re.sub(r"(^|[./])cells[./]\d+[./]\d+$", "", name) not in buffers
    }
    found |= buffers | find_equinox(arrays)
    for find in (find_jseq, find_keras, find_flax, find_haiku):
        for name, read in find(arrays).items():
            add_layer(found, name, read)
    # The shape that marks these is too common to trust beside a layer that was recognised.
    return only_layers(found, arrays) or find_flat_lstms(arrays)


def read_safetensors(path: Path, resources: contextlib.ExitStack) -> dict[str, Stored]:
    """The library checks every declared size against the file's as it opens it."""
    safetensors = require("safetensors", "Reading a safetensors file")
    try:
        file = resources.enter_context(safetensors.safe_open(path, framework="numpy"))
    except safetensors.SafetensorError as error:
        if re.search("HeaderDeserialization|unknown variant", str(error)) and _has_json(path):
            raise ValueError(
                f"safetensors {safetensors.__version__} cannot read the header of {path} "
                f"({str(error)[:100]}). A newer version may: pip install --upgrade safetensors"
            ) from error
        raise Damaged(str(error)[:300]) from error

    def read(name: str) -> np.ndarray:
        dtype = file.get_slice(name).get_dtype()
        if dtype not in ("BF16", "F16", "F32", "F64"):
            raise not_float(name, dtype)
        with parsing(safetensors.SafetensorError, ValueError):
            return file.get_tensor(name)

    # Before 0.6, the library does not tell the order in the file.
    names = file.offset_keys() if hasattr(file, "offset_keys") else file.keys()
    return {
        name: Stored(tuple(file.get_slice(name).get_shape()), functools.partial(read, name))
        for name in names
    }


def _has_json(path: Path) -> bool:
    """Whether a safetensors header is well formed. The library has checked its length."""
    with path.open("rb") as file:
        header = file.read(int.from_bytes(file.read(8), "little"))
    try:
        return isinstance(json.loads(header), dict)
    except (ValueError, RecursionError):
        return False


def find_in_npy(path: Path, name: str, budget: Budget) -> Found:
    with path.open("rb") as file:
        if not _npy_header(file)[1].hasobject:
            raise ValueError(
                f"{name} is a single .npy array or a run of them, which has no names to find a "
                "layer by. If Equinox wrote it, deserialise it and pass the model to from_equinox"
            )
        return find_in_arrays(_pickled_tree(file, budget)) or _no_pickled_layer(name)


def find_in_npz(archive: zipfile.ZipFile, name: str, budget: Budget) -> Found:
    def read(member: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        if dtype.hasobject:
            raise ValueError(f"{member} holds pickled objects, not numbers")
        budget.spend(member, shape, dtype.itemsize)
        stream = io.BytesIO(read_member(archive, member, budget))
        with parsing(*_NPY_ERRORS):
            return np.lib.format.read_array(stream, allow_pickle=False)

    arrays: dict[str, Stored] = {}
    has_pickles = False
    for member in (member for member in file_names(archive) if member.endswith(".npy")):
        key = member.removesuffix(".npy")
        shape, dtype = _npy_header(io.BytesIO(read_start(archive, member, _NPY_HEADER_BYTES)))
        has_pickles |= dtype.hasobject
        tree = {}
        if dtype.hasobject and not shape:
            _npy_header(stream := io.BytesIO(read_member(archive, member, budget)))
            tree = {f"{key}.{k}": v for k, v in _pickled_tree(stream, budget).items()}
        arrays |= tree or {key: Stored(shape, functools.partial(read, member, shape, dtype))}
    return find_in_arrays(arrays) or (_no_pickled_layer(name) if has_pickles else {})


def _npy_header(stream: IO[bytes]) -> tuple[tuple[int, ...], np.dtype]:
    with parsing(*_NPY_ERRORS):
        if np.lib.format.read_magic(stream) == (1, 0):
            shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
        else:
            shape, _, dtype = np.lib.format.read_array_header_2_0(stream)
    return shape, dtype


def _pickled_tree(stream: IO[bytes], budget: Budget) -> dict[str, Stored]:
    """NumPy pickles whatever is not an array, such as a dict of them. It is read as data."""
    root = read_pickle(stream, budget, lambda _: None)
    return Checkpoint(root, Tensors(lambda _: b"", "<", budget)).contents()[0]


def _no_pickled_layer(name: str) -> Found:
    raise ValueError(
        f"found no recurrent layer among the pickled objects of {name}. If you trust it, "
        "load it with allow_pickle=True and pass its weights to one of the from_* functions"
    )
