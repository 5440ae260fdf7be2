"""The members of a zip archive, read within a budget."""

import struct
import zipfile
import zlib
from typing import IO

from jseq.convert.common.guards import Budget, parsing

# zipfile raises the last four for impossible offsets, versions and names.
_ERRORS = (
    *(zipfile.BadZipFile, zlib.error, struct.error, EOFError),
    *(OSError, OverflowError, NotImplementedError, ValueError),
)
_ENCRYPTED = 0x1


def open_archive(file: IO[bytes]) -> zipfile.ZipFile:
    with parsing(*_ERRORS):
        return zipfile.ZipFile(file)


def read_member(archive: zipfile.ZipFile, name: str, budget: Budget) -> bytes:
    size = archive.getinfo(name).file_size
    budget.spend(name, [size])
    return read_start(archive, name, size)


def read_start(archive: zipfile.ZipFile, name: str, size: int) -> bytes:
    info = archive.getinfo(name)
    # zipfile bounds how much one read may expand only for these two methods.
    if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(f"{name} is compressed by a method other than deflate")
    if info.flag_bits & _ENCRYPTED:
        raise ValueError(f"{name} is encrypted: unpack the archive with its password")
    with parsing(*_ERRORS), archive.open(info) as stream:
        return stream.read(size)
