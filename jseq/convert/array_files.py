"""safetensors and npz: named arrays, from any framework."""

import contextlib
import functools
import io
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jseq.convert.common.arrays import Stored, not_float
from jseq.convert.common.found import Found, add_layer
from jseq.convert.common.guards import Budget, open_member, require
from jseq.convert.equinox import find_equinox
from jseq.convert.flax.weights import find_flax
from jseq.convert.haiku import find_haiku
from jseq.convert.keras.weights import find_keras
from jseq.convert.megengine import find_megengine
from jseq.convert.mindspore.weights import find_flat_lstms, without_optimiser_state
from jseq.convert.own import find_jseq
from jseq.convert.torch.weights import find_torch

_NPY_HEADER_BYTES = 2**14  # NumPy's own limit is 10,000.


def find_in_arrays(arrays: Mapping[str, Any]) -> Found:
    """The layers of whichever framework's names the arrays bear."""
    arrays = without_optimiser_state(arrays)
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
    return found or find_flat_lstms(arrays)


def read_safetensors(path: Path, resources: contextlib.ExitStack) -> dict[str, Stored]:
    """The library checks every declared size against the file's as it opens it."""
    safetensors = require("safetensors", "Reading a safetensors file")
    file = resources.enter_context(safetensors.safe_open(path, framework="numpy"))

    def read(name: str) -> np.ndarray:
        dtype = file.get_slice(name).get_dtype()
        if dtype not in ("BF16", "F16", "F32", "F64"):
            raise not_float(name, dtype)
        return file.get_tensor(name)

    return {
        name: Stored(tuple(file.get_slice(name).get_shape()), functools.partial(read, name))
        for name in file.offset_keys()
    }


def read_npz(archive: zipfile.ZipFile, budget: Budget) -> dict[str, Stored]:
    def read(member: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        if dtype.hasobject:
            raise ValueError(f"{member} holds pickled objects, and loading those runs their code")
        budget.spend(member, shape, dtype.itemsize)
        with open_member(archive, member) as stream:
            return np.lib.format.read_array(stream, allow_pickle=False)

    arrays = {}
    for member in archive.namelist():
        with open_member(archive, member) as stream:
            head = io.BytesIO(stream.read(_NPY_HEADER_BYTES))
        if np.lib.format.read_magic(head) == (1, 0):
            shape, _, dtype = np.lib.format.read_array_header_1_0(head)
        else:
            shape, _, dtype = np.lib.format.read_array_header_2_0(head)
        stored = Stored(shape, functools.partial(read, member, shape, dtype))
        arrays[member.removesuffix(".npy")] = stored
    return arrays
