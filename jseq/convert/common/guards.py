"""Limits on what a file may declare, and clear errors from the optional libraries that read it."""

import contextlib
import importlib
import math
import zipfile
from collections.abc import Iterator, Sequence
from typing import IO, Any

MAX_DEPTH = 64
MAX_REPEATS = 200_000
FREE_BYTES = 256 * 2**20
MAX_EXPANSION = 32


class Budget:
    """The bytes that reading one file may still allocate, in proportion to those it stores."""

    def __init__(self, stored_bytes: int = 0) -> None:
        self._left = FREE_BYTES + MAX_EXPANSION * stored_bytes

    def earn(self, stored_bytes: int) -> None:
        self._left += MAX_EXPANSION * stored_bytes

    def spend(self, what: str, shape: Sequence[int], itemsize: int = 1) -> None:
        size = math.prod(int(n) for n in shape) * itemsize
        if any(n < 0 for n in shape):
            raise ValueError(f"{what} declares the negative shape {list(shape)}")
        if size > self._left:
            raise ValueError(
                f"{what} declares {size:,} bytes, over the limit for all that is read: "
                f"{FREE_BYTES >> 20} MiB plus {MAX_EXPANSION} times the bytes stored"
            )
        self._left -= size


def check_depth(depth: int, what: str) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(f"{what} is nested deeper than the limit of {MAX_DEPTH}")


def open_member(archive: zipfile.ZipFile, name: str) -> IO[bytes]:
    # zipfile bounds how much one read may expand only for these two methods.
    if archive.getinfo(name).compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(f"{name} is compressed by a method other than deflate")
    return archive.open(name)


def read_member(archive: zipfile.ZipFile, name: str, budget: Budget) -> bytes:
    size = archive.getinfo(name).file_size
    budget.spend(name, [size])
    with open_member(archive, name) as stream:
        return stream.read(size)


def require(library: str, job: str) -> Any:
    """Imports an optional library, or says how to install it."""
    try:
        return importlib.import_module(library)
    except ImportError as error:
        raise ImportError(
            f"{job} needs the {library} package: pip install {library}", name=library
        ) from error


@contextlib.contextmanager
def parsing(what: str) -> Iterator[None]:
    """Reports a failure as damage to `what`: format libraries raise all kinds of exception."""
    try:
        yield
    except Exception as error:
        if isinstance(error, ImportError) or _is_our_refusal(error):
            raise
        cause = f"{type(error).__name__}: {error}"[:300]
        raise ValueError(f"{what} is truncated or damaged ({cause})") from error


def _is_our_refusal(error: Exception) -> bool:
    trace = error.__traceback__
    while trace is not None and trace.tb_next is not None:
        trace = trace.tb_next
    module = trace.tb_frame.f_globals.get("__name__", "") if trace else ""
    return type(error) is ValueError and module.startswith("jseq.")
