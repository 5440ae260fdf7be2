"""The tensors and NumPy arrays that a checkpoint's pickle describes."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jseq.convert.common.arrays import Stored, not_float, unreadable
from jseq.convert.common.guards import MAX_AXES, Budget, Damaged, check_depth
from jseq.convert.torch.pickles import Recipe

# By the name of a storage class. Quantised and complex values are only ever skipped.
_ELEMENTS: dict[str, Any] = {
    **{"Double": "f8", "Float": "f4", "Half": "f2", "BFloat16": jnp.bfloat16},
    **{"Long": "i8", "Int": "i4", "Short": "i2", "Char": "i1", "Bool": "?", "QInt32": "i4"},
    **dict.fromkeys(("Byte", "Untyped", "QInt8", "QUInt8", "QUInt4x2", "QUInt2x4"), "u1"),
    **{"ComplexDouble": "c16", "ComplexFloat": "c8"},
}
_PLAIN_TENSORS = ("torch.Tensor", "torch.nn.parameter.Parameter", "torch.nn.parameter.Buffer")
_WRAPPER = re.compile(
    r"torch\.(nn\.parameter\.Parameter|_utils\._rebuild_(parameter|device_tensor_from)\w*)"
)
_NUMPY_ARRAY = re.compile(r"numpy\._?core\.(multiarray\._reconstruct|numeric\._frombuffer)")
_JAX_ARRAY = re.compile(r"jax\.[\w.]+\._reconstruct_array")  # Around a NumPy array's recipe.
_UNREADABLE = {
    "torch._utils._rebuild_qtensor": "is quantised: dequantise quantised weights first",
    "torch._utils._rebuild_meta_tensor_no_storage": "is on the meta device, so it has no values",
    "torch.ScriptObject": "is a TorchScript object",
}


@dataclasses.dataclass(frozen=True)
class Storage:
    """The buffer that tensors are views of."""

    key: str
    element: str
    offset: int = 0  # In elements. Before PyTorch 1.0, a storage could be a view of another.

    @property
    def dtype(self) -> np.dtype:
        if self.element not in _ELEMENTS:
            raise ValueError(f"PyTorch's {self.element}Storage is unsupported")
        return np.dtype(_ELEMENTS[self.element])


def resolve_id(identifier: Any) -> Storage | Recipe:
    match identifier:
        case ("module", Recipe() as cls, *_):  # The old format keeps the source of each class.
            return cls
        case ("storage", Recipe(name), str(key), _, int(), *view):
            element = name.rpartition(".")[2].removesuffix("Storage")
            match view:
                case [] | [None]:
                    return Storage(key, element)
                case [(_, int(offset), _)] if offset >= 0:
                    return Storage(key, element, offset)
    raise Damaged("its pickle refers to something that is not a storage")


@dataclasses.dataclass(frozen=True)
class Tensors:
    read_storage: Callable[[str], bytes | memoryview]
    byte_order: str  # "<" or ">".
    budget: Budget

    def describe(self, name: str, node: Any, depth: int = 0) -> Stored:
        """`node` must pass `is_array`."""
        check_depth(depth, name)
        shape: Any
        read: Callable[[], np.ndarray]
        match node:
            case Recipe(maker, (inner, *_)) if _WRAPPER.fullmatch(maker):
                return self.describe(name, inner, depth + 1)
            case Recipe(
                "torch._tensor._rebuild_from_type_v2" | "torch._tensor._rebuild_from_type",
                (Recipe(maker), Recipe(cls), tuple(arguments), _),
            ):
                inner = self.describe(name, Recipe(maker, arguments), depth + 1)
                if cls in _PLAIN_TENSORS:
                    return inner
                return unreadable(name, f"is a {cls}, which may compute anything", inner.shape)
            case Recipe(maker, (Storage() as storage, offset, shape, strides, *rest)) if (
                maker.startswith("torch._utils._rebuild_tensor")
            ):
                read = functools.partial(self._view, name, storage, offset, shape, strides, rest)
            case Recipe(
                "torch._utils._rebuild_sparse_tensor",
                (Recipe(arguments=("torch.sparse_coo",)), (indices, values, shape, *_)),
            ):
                read = functools.partial(self._scatter, name, shape, values, [indices], depth)
            case Recipe(
                "torch._utils._rebuild_sparse_tensor",
                (Recipe(arguments=("torch.sparse_csr",)), (starts, columns, values, shape)),
            ):
                read = functools.partial(
                    self._scatter, name, shape, values, [starts, columns], depth
                )
            case (
                Recipe(state=(_, shape, dtype, order, data))
                | Recipe(arguments=(data, dtype, shape, order))
            ) if _NUMPY_ARRAY.fullmatch(node.name):
                read = functools.partial(self._numpy_array, name, shape, dtype, order, data)
            case Recipe(maker, (Recipe(inner_maker), tuple(arguments), state, _)) if (
                _JAX_ARRAY.fullmatch(maker)
            ):
                return self.describe(name, Recipe(inner_maker, arguments, state), depth + 1)
            case Recipe(maker):
                return unreadable(name, _UNREADABLE.get(maker, f"is made by {maker}, unsupported"))
            case _:
                raise Damaged(f"{name} wraps something that is not a tensor")
        return Stored(_sizes(name, shape), read)

    def _view(
        self, name: str, storage: Storage, offset: Any, shape: Any, strides: Any, rest: list[Any]
    ) -> np.ndarray:
        shape, strides, (offset,) = (_sizes(name, sizes) for sizes in (shape, strides, (offset,)))
        match rest:
            case [_, _, Recipe(dtype_name), *_] if dtype_name.startswith("torch."):
                raise not_float(name, dtype_name)  # Only the newer types are named this way.
        dtype = storage.dtype
        if dtype.kind == "c":
            raise not_float(name, dtype)
        self._spend(name, shape, dtype)  # Strides of zero let a few bytes declare any shape.
        data, offset = self.read_storage(storage.key), offset + storage.offset
        last = offset + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=False))
        if len(shape) != len(strides) or (last + 1) * dtype.itemsize > len(data):
            raise Damaged(f"{name} {list(shape)} reaches beyond the {len(data):,} bytes stored")
        size = dtype.itemsize
        steps = [stride * size * (n > 1) for n, stride in zip(shape, strides, strict=True)]
        # As integers, since bfloat16 has no byte order.
        bits = np.ndarray(shape, f"{self.byte_order}u{size}", data, offset * size, steps)
        array = bits.astype(f"u{size}").view(dtype)
        negated = any(isinstance(extra, Recipe) and extra.get("neg") is True for extra in rest[2:])
        return -array if negated and dtype.kind != "b" else array

    def _scatter(
        self, name: str, shape: Any, values: Any, indices: list[Any], depth: int
    ) -> np.ndarray:
        """A sparse tensor, from its coordinates or from its rows' starts and its columns."""
        shape = _sizes(name, shape)
        values, *arrays = (self.describe(name, p, depth + 1).read() for p in (values, *indices))
        self._spend(name, shape, values.dtype)
        fits = values.ndim == 1 and all(array.dtype.kind == "i" for array in arrays)
        if fits and len(arrays) == 2 and arrays[0].ndim == 1 and arrays[1].shape == values.shape:
            rows = np.searchsorted(arrays[0], np.arange(len(values)), "right") - 1
            arrays = [np.stack([rows, arrays[1]])]
        if not (fits and shape and arrays[0].shape == (len(shape), len(values))):
            raise ValueError(f"{name} has a sparse layout that is unsupported: save it dense")
        if ((arrays[0] < 0) | (shape <= arrays[0].T).T).any():
            raise Damaged(f"{name} has indices outside its shape")
        dense = np.zeros(shape, values.dtype)
        np.add.at(dense, tuple(arrays[0]), values)
        return dense

    def _numpy_array(self, name: str, shape: Any, dtype: Any, order: Any, data: Any) -> np.ndarray:
        match dtype:
            case Recipe("numpy.dtype", ("f2" | "f4" | "f8" as code, *_), (_, "<" | ">" as end, *_)):
                dtype = np.dtype(end + code)
            case _:
                raise ValueError(f"{name} is a NumPy array of something other than floats")
        match data:  # Protocol 2 spells bytes as text.
            case str(text) | Recipe("_codecs.encode", (str(text), "latin1")):
                data = text.encode("latin1", "ignore")
        shape = _sizes(name, shape)
        self._spend(name, shape, dtype)
        size = math.prod(shape) * dtype.itemsize
        if not isinstance(data, bytes | bytearray) or len(data) != size:
            raise Damaged(f"{name} lacks the {size:,} bytes of its shape")
        return np.ndarray(shape, dtype, data, order="F" if order in (True, "F") else "C")

    def _spend(self, name: str, shape: tuple[int, ...], dtype: np.dtype) -> None:
        if 0 in shape:
            raise ValueError(f"{name} is empty: it has shape {list(shape)}")
        self.budget.spend(name, shape, dtype.itemsize)


def is_array(node: Any) -> bool:
    return isinstance(node, Recipe) and bool(
        node.name in _UNREADABLE
        or re.match(r"torch\._(utils|tensor)\._rebuild_", node.name)
        or (node.arguments and _WRAPPER.fullmatch(node.name))
        or (_NUMPY_ARRAY.fullmatch(node.name) and sole_object(node) is None)
        or _JAX_ARRAY.fullmatch(node.name)
    )


def sole_object(node: Any) -> Any:
    """The tree within an array of no axes, which is how NumPy saves what is not an array."""
    match node:
        case Recipe(maker, state=(_, (), _, _, [inner])) if _NUMPY_ARRAY.fullmatch(maker):
            return inner
    return None


def _sizes(name: str, sizes: Any) -> tuple[int, ...]:
    match sizes:
        case Recipe("torch.Size", (inner,)):
            sizes = inner
    if not (
        isinstance(sizes, tuple | list)
        and len(sizes) <= MAX_AXES
        and all(type(size) is int and 0 <= size < 2**63 for size in sizes)
    ):
        raise Damaged(f"{name} has an impossible shape, stride or offset")
    return tuple(sizes)
