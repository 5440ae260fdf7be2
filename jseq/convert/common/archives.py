"""The members of zip, tar and compressed files, read within a budget."""

import bz2
import contextlib
import gzip
import lzma
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Generator
from pathlib import Path
from typing import Any

from jseq.convert.common.guards import Budget, check_depth, parsing

# zipfile raises the last four for impossible offsets, versions and names.
_ERRORS = (
    *(zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, struct.error, EOFError),
    *(OSError, OverflowError, NotImplementedError, ValueError),
)
_DECOMPRESSORS: dict[bytes, Any] = {b"\x1f": gzip.open, b"B": bz2.open, b"\xfd": lzma.open}
_ENTRY_BYTES = 4096  # About what a file or folder costs on disk.
_PIECE_BYTES = 2**20
_ENCRYPTED = 0x1
# What Finder and Explorer add. macOS also keeps the attributes of NAME in a file ._NAME.
_LITTER = frozenset({"__MACOSX", ".DS_Store", "Thumbs.db", "desktop.ini"})
_ATTRIBUTES_MAGIC = b"\0\5\x16\7"


def children(folder: Path) -> list[Path]:
    """A folder's entries in order, without a file manager's."""
    return sorted(p for p in folder.iterdir() if p.name not in _LITTER and p.name[:2] != "._")


def file_names(archive: zipfile.ZipFile) -> list[str]:
    """The members that are neither folders nor a file manager's."""

    def is_wanted(name: str) -> bool:
        *folders, last = name.replace("\\", "/").split("/")
        if not last or _LITTER.intersection([*folders, last]):
            return False
        # An array may have such a name too: `keystr` gives one to a private attribute.
        return last[:2] != "._" or read_start(archive, name, 4) != _ATTRIBUTES_MAGIC

    return list(filter(is_wanted, archive.namelist()))


def open_archive(path: Path) -> zipfile.ZipFile:
    with parsing(*_ERRORS):
        return zipfile.ZipFile(path)


def read_member(archive: zipfile.ZipFile, name: str, budget: Budget) -> bytes:
    size = archive.getinfo(name).file_size
    budget.spend(name, [size])
    return read_start(archive, name, size)


def read_start(archive: zipfile.ZipFile, name: str, size: int) -> bytes:
    with _open_member(archive, archive.getinfo(name)) as stream, parsing(*_ERRORS):
        return stream.read(size)


def unpack(kind: str, path: Path, folder: Path, budget: Budget) -> None:
    """Writes an archive's plain files under `folder`. It makes no links, so none can lead out."""
    with contextlib.closing(_files(kind, path)) as files:
        for name, size, stream in files:
            parts = [part for part in name.replace("\\", "/").split("/") if part not in ("", ".")]
            check_depth(len(parts), name)
            target = folder.joinpath(*parts)
            if ".." in parts or not target.is_relative_to(folder):
                raise ValueError(f"the archive's member {name!r} lies outside it")
            budget.spend(name, [size + len(parts) * _ENTRY_BYTES])
            with parsing(FileExistsError, IsADirectoryError, NotADirectoryError, ValueError):
                target.parent.mkdir(parents=True, exist_ok=True)
                copy = target.open("wb")
            with copy:
                while piece := _next_piece(stream):
                    budget.spend(name, [0 if size else len(piece)])
                    copy.write(piece)


def _next_piece(stream: Any) -> bytes:
    with parsing(*_ERRORS):
        return stream.read(_PIECE_BYTES)


def _files(kind: str, path: Path) -> Generator[tuple[str, int, Any], None, None]:
    """Each one's name, its size or 0 if that is not declared, and its content."""
    if kind == "zip archive":
        with open_archive(path) as archive:
            for info in archive.infolist():
                if not info.filename.endswith(("/", "\\")):
                    with _open_member(archive, info) as stream:
                        yield info.filename, info.file_size, stream
    elif kind == "tar archive":
        with parsing(*_ERRORS), tarfile.open(path, "r:") as tar:
            for member in tar:
                if member.isfile() or member.islnk():  # The latter is a copy of another member.
                    with parsing(KeyError, RecursionError):
                        content = tar.extractfile(member)
                    if content:
                        yield member.name, member.size, content
    else:
        with path.open("rb") as file:
            opener = _DECOMPRESSORS[file.read(1)]
        with opener(path) as stream:
            yield path.stem.strip(".") or "content", 0, stream


def _open_member(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> Any:
    # zipfile bounds how much one read may expand only for these two methods.
    if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(
            f"{info.filename} is compressed by a method other than deflate: unpack it first"
        )
    if info.flag_bits & _ENCRYPTED:
        raise ValueError(f"{info.filename} is encrypted: unpack the archive with its password")
    with parsing(*_ERRORS):
        return archive.open(info)
