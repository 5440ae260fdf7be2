"""The compiled library that holds the kernels' handlers, and their registration with XLA."""

import ctypes
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jaxlib.xla_client

_PATH = Path(__file__).with_name("libjseq.so")


class Library(NamedTuple):
    symbols: Any = None
    missing: str | None = None  # why there are none


@functools.cache
def load() -> Library:
    if not _PATH.exists():
        return Library(
            missing="the kernel was not built when jseq was installed, which takes GCC or Clang "
            "(in a clone, run `make kernel`)"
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
