"""Limits on what a file may declare, and clear errors from the optional libraries that read it."""

import contextlib
import importlib
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

MAX_AXES = 32
MAX_DEPTH = 64
MAX_REPEATS = 200_000
FREE_BYTES = 256 * 2**20
MAX_EXPANSION = 32
# Older ones fail on ordinary files.
_OLDEST = {"onnx": "1.16", "safetensors": "0.4.1"}


class Damaged(ValueError):
    """A file's bytes break the rules of its format. The argument says how."""

    def __str__(self) -> str:
        return self.naming("the file")

    def naming(self, file: str) -> str:
        return f"{file} is truncated or damaged: {self.args[0]}"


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


def require(library: str, job: str, package: str = "") -> Any:
    """Imports an optional library, or says how to install it."""
    try:
        module = importlib.import_module(library)
    except ImportError as error:
        package = package or library.partition(".")[0]
        raise ImportError(
            f"{job} needs the {package} package: pip install {package}", name=library
        ) from error
    oldest = _OLDEST.get(library)
    if oldest and _numbers(module.__version__) < _numbers(oldest):
        raise ImportError(
            f"{job} needs a newer {library} than {module.__version__}: "
            f"pip install '{library}>={oldest}'",
            name=library,
        )
    return module


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


@contextlib.contextmanager
def parsing(*errors: type[Exception]) -> Iterator[None]:
    """Reports a parser's `errors` as damage. Enclose only its calls, or our bugs would be too."""
    try:
        yield
    except errors as error:
        raise Damaged(f"{type(error).__name__}: {error}"[:300]) from error
