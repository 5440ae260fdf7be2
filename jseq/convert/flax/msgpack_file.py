"""The msgpack files of `flax.serialization`."""

import dataclasses
from typing import Any

from jseq.convert.common.arrays import flatten, unreadable
from jseq.convert.common.guards import Damaged, parsing, require

_JOB = "Reading a Flax msgpack file"
_ERRORS = (ValueError, TypeError, LookupError, OverflowError)


@dataclasses.dataclass
class _Chunked:
    """An array of over 1 GiB, which Flax writes as a map of pieces."""

    pieces: dict[Any, Any]


def read_msgpack(content: bytes) -> dict[str, Any]:
    """Leaf by leaf: Flax writes integer keys and arrays of strings, but cannot read them back."""
    msgpack, serialization = require("msgpack", _JOB), require("flax.serialization", _JOB)
    with parsing(*_ERRORS, msgpack.UnpackException):
        tree = msgpack.unpackb(content, strict_map_key=False, object_hook=_as_node)
    arrays = {}
    for name, leaf in flatten(tree, "/").items():
        if isinstance(leaf, msgpack.ExtType | _Chunked):
            encoded = leaf.pieces if isinstance(leaf, _Chunked) else leaf
            try:
                # NumPy reads the name of a dtype as Python, hence the SyntaxError.
                with parsing(*_ERRORS, SyntaxError):
                    arrays[name] = serialization.msgpack_restore(msgpack.packb(encoded))
            except Damaged as error:
                arrays[name] = unreadable(name, f"cannot be read: {error}")
    return arrays


def _as_node(entries: dict[Any, Any]) -> Any:
    return _Chunked(entries) if "__msgpack_chunked_array__" in entries else entries
