"""MindSpore's `.ckpt`: a protobuf of named tensors, with an optional checksum."""

import functools
import math
import zlib
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from jseq.convert.common.arrays import Stored

_CRC_MARK, _CRC_BYTES = b"crc_num", 10
_DTYPES: dict[str, Any] = {"BFloat16": jnp.bfloat16, "Bool": np.bool_}
_DTYPES |= {f"Float{bits}": f"<f{bits // 8}" for bits in (16, 32, 64)}
_DTYPES |= {f"Int{bits}": f"<i{bits // 8}" for bits in (8, 16, 32, 64)}
_DTYPES |= {f"UInt{bits}": f"<u{bits // 8}" for bits in (8, 16, 32, 64)}
_MAX_AXES = 32


def read_checkpoint(content: bytes) -> dict[str, Stored]:
    tensors: dict[str, tuple[tuple[int, ...], str, list[memoryview]]] = {}
    previous = None
    for number, entry in _fields(_without_checksum(content)):
        if number != 1 or isinstance(entry, int):
            raise _damaged(f"it has the unknown field {number}")
        fields = dict(_fields(entry))
        name = str(_bytes(fields.get(1)), "utf-8", "replace")
        if 2 not in fields and 3 in fields:  # A hash table of embeddings.
            continue
        shape, dtype, data = _tensor(_bytes(fields.get(2)))
        # A large tensor is split over consecutive entries.
        if name in tensors and (name != previous or tensors[name][:2] != (shape, dtype)):
            raise _damaged(f"it has two tensors named {name!r}")
        tensors.setdefault(name, (shape, dtype, []))[2].append(data)
        previous = name
    return {
        name: Stored(tensor[0], functools.partial(_array, name, *tensor))
        for name, tensor in tensors.items()
    }


def _without_checksum(content: bytes) -> memoryview:
    trailer = len(_CRC_MARK) + _CRC_BYTES
    if content[-trailer:-_CRC_BYTES] != _CRC_MARK:
        return memoryview(content)
    body = memoryview(content)[:-trailer]
    if zlib.crc32(body) != int.from_bytes(content[-_CRC_BYTES:], "big"):
        raise _damaged("its CRC-32 checksum does not match")
    return body


def _tensor(message: memoryview) -> tuple[tuple[int, ...], str, memoryview]:
    shape: list[int] = []
    others = {}
    for number, value in _fields(message):
        if number != 1:
            others[number] = value
        elif isinstance(value, int):
            shape.append(value)
        else:  # Packed.
            position = 0
            while position < len(value) and len(shape) <= _MAX_AXES:
                size, position = _varint(value, position)
                shape.append(size)
        if len(shape) > _MAX_AXES:
            raise _damaged(f"a tensor is over the limit of {_MAX_AXES} axes")
    return tuple(shape), str(_bytes(others.get(2)), "utf-8", "replace"), _bytes(others.get(3))


def _array(name: str, shape: tuple[int, ...], dtype: str, parts: list[memoryview]) -> np.ndarray:
    if dtype not in _DTYPES:
        raise ValueError(f"{name} has the unsupported type {dtype!r}")
    size = sum(map(len, parts))
    if not size or size != math.prod(shape) * np.dtype(_DTYPES[dtype]).itemsize:
        raise _damaged(f"{name} declares {dtype} {list(shape)} but holds {size} bytes")
    return np.frombuffer(b"".join(parts), _DTYPES[dtype]).reshape(shape)


def _fields(message: memoryview) -> Iterator[tuple[int, int | memoryview]]:
    position = 0
    while position < len(message):
        tag, position = _varint(message, position)
        if tag & 7 not in (0, 2):
            raise _damaged(f"it has the unknown wire type {tag & 7}")
        value, position = _varint(message, position)
        if tag & 7 == 0:
            yield tag >> 3, value
        elif value > len(message) - position:
            raise _damaged(f"a field declares {value:,} bytes, more than are left")
        else:
            yield tag >> 3, message[position : position + value]
            position += value


def _varint(message: memoryview, position: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(message[position : position + 10]):
        value |= (byte & 0x7F) << (7 * count)
        if byte < 0x80:
            return value, position + count + 1
    raise _damaged("a number has no end")


def _bytes(field: int | memoryview | None) -> memoryview:
    if not isinstance(field, memoryview):
        raise _damaged("an entry lacks its name, type or content")
    return field


def _damaged(cause: str) -> ValueError:
    return ValueError(f"the MindSpore checkpoint is truncated or damaged: {cause}")
