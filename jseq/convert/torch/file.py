"""The two containers that `torch.save` writes. Reading them needs no PyTorch."""

import functools
import io
import re
import zipfile
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

from jseq.convert.common.archives import file_names, read_member
from jseq.convert.common.guards import Budget, Damaged
from jseq.convert.torch.checkpoint import Checkpoint
from jseq.convert.torch.pickles import read_pickle
from jseq.convert.torch.tensors import Storage, Tensors, resolve_id

# The pickled number that opens the format from before PyTorch 1.6, in binary or as text.
LEGACY_MAGIC = (
    rb"\x80.{1,10}\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19|L119547037146038801333356L"
)
_BYTE_ORDERS = {b"little": "<", b"big": ">"}


def is_checkpoint(members: Iterable[str]) -> bool:
    """Anyone may call a file data.pkl, so it must have PyTorch's other files beside it."""
    names = {member.partition("/")[0] for member in members}
    return "data.pkl" in names and (
        names <= {"data.pkl", "data"} or bool(names & {"version", ".data", "constants.pkl"})
    )


def read_zip(archive: zipfile.ZipFile, budget: Budget) -> Checkpoint:
    members = {name.partition("/")[2]: archive.getinfo(name) for name in file_names(archive)}
    # Under `set_crc32_options(False)`, PyTorch writes zeros in place of the checksums.
    if not any(info.CRC for info in members.values()):
        for info in members.values():
            del info.CRC
    return _read(members, lambda name: read_member(archive, members[name].filename, budget), budget)


def read_unzipped(folder: Path, budget: Budget) -> Checkpoint:
    members = {p.relative_to(folder).as_posix(): p for p in folder.rglob("*") if p.is_file()}
    return _read(members, lambda name: members[name].read_bytes(), budget)


def _read(members: Collection[str], content: Callable[[str], bytes], budget: Budget) -> Checkpoint:
    @functools.cache  # On a GPU, all the weights of a layer are views of one storage.
    def read(name: str) -> bytes:
        if name not in members:
            raise Damaged(f"the archive lacks {name}")
        return content(name)

    byte_order = _BYTE_ORDERS.get(read("byteorder")) if "byteorder" in members else "<"
    if byte_order is None:
        raise Damaged("its byte order is neither little nor big")
    root = read_pickle(io.BytesIO(read("data.pkl")), budget, resolve_id)
    tensors = Tensors(lambda key: read(f"data/{key}"), byte_order, budget)
    sources = {name: read(name) for name in members if re.fullmatch(r"code/.*\.py", name)}
    return Checkpoint(root, tensors, {k: v.decode(errors="replace") for k, v in sources.items()})


def read_legacy(content: bytes, budget: Budget) -> Checkpoint:
    """Five pickles, then each storage after its number of elements. All is little-endian."""
    stream = io.BytesIO(content)
    storages: dict[str, Storage] = {}

    def note_storage(identifier: Any) -> Any:
        resolved = resolve_id(identifier)
        if isinstance(resolved, Storage):
            storages.setdefault(resolved.key, resolved)
        return resolved

    _magic, _protocol, _system, root, keys = (
        read_pickle(stream, budget, note_storage) for _ in range(5)
    )
    if not (
        isinstance(keys, list)
        and all(isinstance(key, str) for key in keys)
        and set(keys) == storages.keys()
    ):
        raise Damaged("its list of storages does not match its tensors")
    data, start = {}, stream.tell()
    for key in keys:
        count = int.from_bytes(content[start : start + 8], "little")
        end = start + 8 + count * storages[key].dtype.itemsize
        if end > len(content):
            raise Damaged(f"it ends within a storage of {count:,} elements")
        data[key], start = memoryview(content)[start + 8 : end], end
    return Checkpoint(root, Tensors(data.__getitem__, "<", budget))
