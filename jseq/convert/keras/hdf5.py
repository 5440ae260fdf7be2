"""The arrays and attributes of an HDF5 file, read without leaving it."""

import contextlib
import functools
import itertools
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from jseq.convert.common.arrays import Stored, not_float
from jseq.convert.common.guards import Budget, Damaged, check_depth, parsing, require

# What h5py makes of the HDF5 library's error codes.
_ERRORS = (OSError, KeyError, RuntimeError, ValueError, TypeError, OverflowError)


class Hdf5:
    """`arrays` and `groups` are by path, with no leading slash. The root group's is ""."""

    def __init__(self, shards: list[Path], budget: Budget, resources: contextlib.ExitStack) -> None:
        self._h5py = require("h5py", "Reading a Keras file")
        self._budget = budget
        self._seen: set[Any] = set()
        self.arrays: dict[str, Stored] = {}
        self.groups: dict[str, list[Any]] = {}  # One for each shard that has it.
        for shard in shards:
            file = resources.enter_context(shard.open("rb"))
            with parsing(*_ERRORS):
                root = resources.enter_context(self._h5py.File(file, "r"))
            self._visit(root, ())

    def texts(self, group: str, attribute: str) -> list[str]:
        """An attribute's strings. Keras splits a long list into `attribute0`, `attribute1`..."""
        values = self._attribute(group, attribute)
        if not values:
            for index in itertools.count():
                if not (part := self._attribute(group, f"{attribute}{index}")):
                    break
                values += part
        return [v.decode(errors="replace") if isinstance(v, bytes) else str(v) for v in values]

    def text(self, group: str, attribute: str) -> str:
        return "".join(self.texts(group, attribute))

    def _attribute(self, group: str, name: str) -> list[Any]:
        with parsing(*_ERRORS):
            held = (part.attrs[name] for part in self.groups.get(group, ()) if name in part.attrs)
            value = next(held, ())
        return list(np.ravel(np.array(value, object)))

    def _visit(self, group: Any, parts: tuple[str, ...]) -> None:
        check_depth(len(parts), "the HDF5 file")
        with parsing(*_ERRORS):
            seen = group.id in self._seen
            links = {key: group.get(key, getlink=True) for key in group}
        if seen:
            raise ValueError(f"the HDF5 group {group.name} is linked twice, which Keras never does")
        self._seen.add(group.id)
        self.groups.setdefault("/".join(parts), []).append(group)
        for key, link in links.items():
            # Some versions of Keras joined paths with the separator of Windows.
            child = (*parts, str(key).replace("\\", "/"))
            path = "/".join(child)
            if link is None:
                raise Damaged(f"{path} is listed but absent")
            if not isinstance(link, self._h5py.HardLink):
                raise ValueError(f"{path} is a soft or external link, which could leave the file")
            with parsing(*_ERRORS):
                node = group[key]
                is_dataset = isinstance(node, self._h5py.Dataset)
                is_external = is_dataset and (node.is_virtual or node.external)
                shape = node.shape if is_dataset else None
            if is_external:
                raise ValueError(f"{path} keeps its data in an external file")
            if is_dataset:
                self.arrays[path] = Stored(shape or (), functools.partial(self._read, path, node))
            elif isinstance(node, self._h5py.Group):
                self._visit(node, child)

    def _read(self, path: str, dataset: Any) -> np.ndarray:
        with parsing(*_ERRORS):
            dtype, shapes = dataset.dtype, (dataset.shape, dataset.chunks)
            declared = dataset.attrs.get("dtype")
        is_bfloat16 = dtype.itemsize == 2 and str(declared) == "bfloat16"
        if dtype.kind != "f" and not is_bfloat16:
            raise not_float(path, dtype)
        for shape in shapes:
            self._budget.spend(path, shape or (), dtype.itemsize)
        with parsing(*_ERRORS):
            array = np.asarray(dataset[()])
        if is_bfloat16 and array.dtype != object:
            return array.astype(dtype.newbyteorder("=")).view(jnp.bfloat16)
        return array
