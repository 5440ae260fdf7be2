"""MindSpore's `.ckpt`: a protobuf of named tensors, with an optional checksum."""

import functools
import math
import re
import zlib
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from jseq.convert.common.arrays import Stored
from jseq.convert.common.found import Found, amended
from jseq.convert.common.guards import MAX_AXES, Damaged
from jseq.convert.mindspore.weights import OPTIMISER_SLOT, find_mindspore

_CRC_MARK, _CRC_BYTES = b"crc_num", 10
_DTYPES: dict[str, Any] = {"BFloat16": jnp.bfloat16, "Bool": np.bool_}
_DTYPES |= {f"Float{bits}": f"<f{bits // 8}" for bits in (16, 32, 64)}
_DTYPES |= {f"Int{bits}": f"<i{bits // 8}" for bits in (8, 16, 32, 64)}
_DTYPES |= {f"UInt{bits}": f"<u{bits // 8}" for bits in (8, 16, 32, 64)}
_WEIGHT = re.compile(r"(.*?)\.?(?:weight|bias)_[ih]h((?:_l\d+(?:_reverse)?)?)")


def opens_checkpoint(head: bytes) -> bool:
    """Whether a file starts with a named entry. Much else starts with the same tag, a line feed."""
    start = re.match(rb"\n([\x80-\xff]{0,9}[\0-\x7f])\n([\x80-\xff]?[\0-\x7f])", head)
    if not start:
        return False
    entry_size, name_size = (_varint(memoryview(number), 0)[0] for number in start.groups())
    name, rest = head[start.end() :][:name_size], head[start.end() + name_size :]
    # A tensor's message, or a hash table's, follows the name. TensorFlow has an operator's name.
    return name_size < entry_size and (
        bool(re.match(rb"\x1a|\x12(?![\x01-\x7f][A-Z_])", rest))
        if rest
        else bool(re.fullmatch(rb"[\w.]+", name))
    )


def find_in_checkpoint(content: bytes) -> Found:
    """The format has no end mark, so a cut between two tensors shows only in what is left."""
    arrays = read_checkpoint(content)
    found = find_mindspore(arrays)
    if _has_checksum(content):
        return found
    for name in arrays:
        slot = OPTIMISER_SLOT.fullmatch(name)
        is_state = slot and slot[1] not in ("linear", "stat")  # A model may have these names too.
        if slot and is_state and _WEIGHT.fullmatch(name) and slot[2] not in arrays:
            raise Damaged(f"it has an optimiser's state for {slot[2]}, but not that weight")
    last = _WEIGHT.fullmatch(next(reversed(arrays), ""))
    if not last or last[1] not in found:
        return found
    layer = last[1]
    weights = [m for m in map(_WEIGHT.fullmatch, arrays) if m and m[1] == layer]
    has_bias = any("bias_" in match[0][len(layer) :] for match in weights)
    for role in ("weight_ih", "weight_hh", *("bias_ih", "bias_hh") * has_bias):
        for cell in dict.fromkeys(match[2] for match in weights):
            if not any(match[0].endswith(role + cell) for match in weights):
                raise Damaged(f"it ends within the layer {layer!r}, which lacks {role}{cell}")
    if not has_bias:
        note = (
            "assumed that it has no biases, but the file ends just where they would begin and has "
            "no checksum, so it may have been cut short; saving with crc_check=True settles that"
        )
        found[layer] = amended(found[layer], lambda draft: draft.notes.append(note))
    return found


def read_checkpoint(content: bytes) -> dict[str, Stored]:
    tensors: dict[str, tuple[tuple[int, ...], str, list[memoryview]]] = {}
    previous = None
    for number, entry in _fields(_without_checksum(content)):
        if number != 1 or isinstance(entry, int):
            raise Damaged(f"it has the unknown field {number}")
        fields = dict(_fields(entry))
        name = str(_bytes(fields.get(1)), "utf-8", "replace")
        if 2 not in fields and 3 in fields:  # A hash table of embeddings.
            continue
        shape, dtype, data = _tensor(_bytes(fields.get(2)))
        # A large tensor is split over consecutive entries.
        if name in tensors and (name != previous or tensors[name][:2] != (shape, dtype)):
            raise Damaged(f"it has two tensors named {name!r}")
        tensors.setdefault(name, (shape, dtype, []))[2].append(data)
        previous = name
    if previous is not None and tensors[previous][1] in _DTYPES and any(tensors[previous][0]):
        _check_size(previous, *tensors[previous])  # It may have been cut between two parts.
    return {
        name: Stored(tensor[0], functools.partial(_array, name, *tensor))
        for name, tensor in tensors.items()
    }


def _has_checksum(content: bytes) -> bool:
    return content.endswith(_CRC_MARK, 0, -_CRC_BYTES)


def _without_checksum(content: bytes) -> memoryview:
    if not _has_checksum(content):
        return memoryview(content)
    body = memoryview(content)[: -len(_CRC_MARK) - _CRC_BYTES]
    if zlib.crc32(body) != int.from_bytes(content[-_CRC_BYTES:], "big"):
        raise Damaged("its CRC-32 checksum does not match")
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
            while position < len(value) and len(shape) <= MAX_AXES:
                size, position = _varint(value, position)
                shape.append(size)
        if len(shape) > MAX_AXES:
            raise Damaged(f"a tensor is over the limit of {MAX_AXES} axes")
    return tuple(shape), str(_bytes(others.get(2)), "utf-8", "replace"), _bytes(others.get(3))


def _array(name: str, shape: tuple[int, ...], dtype: str, parts: list[memoryview]) -> np.ndarray:
    if dtype not in _DTYPES:
        raise ValueError(f"{name} has the unsupported type {dtype!r}")
    if 0 in shape:
        raise ValueError(f"{name} is empty: it has shape {list(shape)}")
    _check_size(name, shape, dtype, parts)
    return np.frombuffer(b"".join(parts), _DTYPES[dtype]).reshape(shape)


def _check_size(name: str, shape: tuple[int, ...], dtype: str, parts: list[memoryview]) -> None:
    size = sum(map(len, parts))
    if size != math.prod(shape) * np.dtype(_DTYPES[dtype]).itemsize:
        raise Damaged(f"{name} declares {dtype} {list(shape)} but holds {size} bytes")


def _fields(message: memoryview) -> Iterator[tuple[int, int | memoryview]]:
    position = 0
    while position < len(message):
        tag, position = _varint(message, position)
        if tag & 7 not in (0, 2):
            raise Damaged(f"it has the unknown wire type {tag & 7}")
        value, position = _varint(message, position)
        if tag & 7 == 0:
            yield tag >> 3, value
        elif value > len(message) - position:
            raise Damaged(f"a field declares {value:,} bytes, more than are left")
        else:
            yield tag >> 3, message[position : position + value]
            position += value


def _varint(message: memoryview, position: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(message[position : position + 10]):
        value |= (byte & 0x7F) << (7 * count)
        if byte < 0x80:
            return value, position + count + 1
    raise Damaged("a number has no end")


def _bytes(field: int | memoryview | None) -> memoryview:
    if not isinstance(field, memoryview):
        raise Damaged("an entry lacks its name, type or content")
    return field
