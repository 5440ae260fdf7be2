"""The compiled library that holds the kernels' handlers, and their registration with XLA."""

import ctypes
import functools
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jaxlib.xla_client
import numpy as np

_PATH = Path(__file__).with_name("libjseq.so")


# Handlers have fixed positions, with this in those that a call does not use.
ABSENT = np.zeros(0, np.float32)


class Library(NamedTuple):
    symbols: Any = None
    missing: str | None = None  # why there are none


@functools.cache
def load() -> Library:
    if sys.platform == "win32":
        return Library(missing="the kernel does not support Windows, only Linux and macOS")
    if not _PATH.exists():
        return Library(
            missing="the kernel was not built when jseq was installed, which takes GCC 9, "
            "Clang 14 or a later one (in a clone, run `make kernel`)"
        )
    try:
        symbols = ctypes.CDLL(str(_PATH))
    except OSError as error:
        return Library(missing=f"the kernel's library does not load: {error}")
    try:
        _ask_xla(symbols.jseq_forward)
    except RuntimeError as error:
        return Library(
            missing=f"this XLA refuses the kernel, so jseq must be built again ({error})"
        )
    return Library(symbols)


def _ask_xla(handler: Any) -> None:
    """Raises if XLA refuses handlers built on these headers.

    JAX holds registrations back until a platform starts, and a refusal then takes the platform
    down. Only jaxlib's own function answers at once.
    """
    register = getattr(
        getattr(jaxlib.xla_client, "_xla", None), "register_custom_call_target", None
    )
    if register:
        register("jseq_probe", jax.ffi.pycapsule(handler), "Host", api_version=1)


def pair(items: Iterable[Any]) -> list[Any]:
    """The two positions of a handler for the directions, or for `h` and `c`. None is absent."""
    return [*items, None, None][:2]


def ffi_call(
    target: str, operands: Iterable[Any], results: Iterable[Any], **attributes: Any
) -> Any:
    """None is an absent operand or result."""
    types, arrays = ([ABSENT if a is None else a for a in part] for part in (results, operands))
    return jax.ffi.ffi_call(target, types)(*arrays, **attributes)


def text(function: str) -> str:
    """What one of the library's functions without arguments returns."""
    symbol = getattr(load().symbols, function)
    symbol.restype = ctypes.c_char_p
    return symbol().decode(errors="replace")


def register(target: str, platform: str, stages: Mapping[str, str]) -> None:
    """Called on import, since a program may come from a cache without any layer being traced."""
    if symbols := load().symbols:
        bundle = {
            stage: jax.ffi.pycapsule(getattr(symbols, name)) for stage, name in stages.items()
        }
        jax.ffi.register_ffi_target(target, bundle, platform=platform)
