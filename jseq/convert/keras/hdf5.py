"""The arrays and attributes of an HDF5 file, read without leaving it."""

import contextlib
import functools
from typing import IO, Any

import jax.numpy as jnp
import numpy as np

from jseq.convert.common.arrays import Stored, not_float
from jseq.convert.common.guards import Budget, check_depth, require


class Hdf5:
    """`arrays` and `groups` are by path, with no leading slash. The root group's is ""."""

    def __init__(self, file: IO[bytes], budget: Budget, resources: contextlib.ExitStack) -> None:
        self._h5py = require("h5py", "Reading a Keras file")
        self._budget = budget
        self._seen: set[Any] = set()
        self.arrays: dict[str, Stored] = {}
        self.groups: dict[str, Any] = {}
        self._visit(resources.enter_context(self._h5py.File(file, "r")), ())

    def texts(self, group: str, attribute: str) -> list[str]:
        """An attribute's strings. Keras splits a long list into `attribute0`, `attribute1`..."""
        attributes = self.groups[group].attrs if group in self.groups else {}
        names = [attribute] if attribute in attributes else []
        while attribute not in attributes and f"{attribute}{len(names)}" in attributes:
            names.append(f"{attribute}{len(names)}")
        values = [value for name in names for value in np.ravel(np.array(attributes[name], object))]
        return [value.decode() if isinstance(value, bytes) else str(value) for value in values]

    def text(self, group: str, attribute: str) -> str:
        return "".join(self.texts(group, attribute))

    def _visit(self, group: Any, parts: tuple[str, ...]) -> None:
        check_depth(len(parts), "the HDF5 file")
        if group.id in self._seen:
            raise ValueError(f"the HDF5 group {group.name} is linked twice, which Keras never does")
        self._seen.add(group.id)
        self.groups["/".join(parts)] = group
        for key in group:
            # Some versions of Keras joined paths with the separator of Windows.
            child = (*parts, key.replace("\\", "/"))
            path = "/".join(child)
            if not isinstance(group.get(key, getlink=True), self._h5py.HardLink):
                raise ValueError(f"{path} is a soft or external link, which could leave the file")
            node = group[key]
            if isinstance(node, self._h5py.Group):
                self._visit(node, child)
            elif isinstance(node, self._h5py.Dataset):
                if node.is_virtual or node.external:
                    raise ValueError(f"{path} keeps its data in an external file")
                self.arrays[path] = Stored(node.shape or (), functools.partial(self._read, node))

    def _read(self, dataset: Any) -> np.ndarray:
        is_bfloat16 = dataset.dtype.itemsize == 2 and dataset.attrs.get("dtype") == "bfloat16"
        if dataset.dtype.kind != "f" and not is_bfloat16:
            raise not_float(dataset.name, dataset.dtype)
        for shape in (dataset.shape, dataset.chunks or ()):
            self._budget.spend(dataset.name, shape, dataset.dtype.itemsize)
        array = np.asarray(dataset[()])
        return array.view(jnp.bfloat16) if is_bfloat16 else array
