"""Loads the compiled kernel and registers its two handlers with XLA."""

import ctypes
import functools
from pathlib import Path
from typing import NamedTuple

import jax

FORWARD, BACKWARD = "jseq_forward", "jseq_backward"
_PATH = Path(__file__).with_name("libjseq.so")


class Status(NamedTuple):
    """The instruction set that the kernel runs on, or else why there is no kernel."""

    isa: str | None = None
    reason: str | None = None


@functools.cache
def status() -> Status:
    """Loads the kernel on first use."""
    if not _PATH.exists():
        return Status(
            reason="it was not built when jseq was installed, which takes GCC or Clang "
            "(in a clone, run `make kernel`)"
        )
    try:
        library = ctypes.CDLL(str(_PATH))
    except OSError as error:
        return Status(reason=f"its library does not load: {error}")
    library.jseq_settings_error.restype = library.jseq_isa.restype = ctypes.c_char_p
    if mistake := library.jseq_settings_error():
        raise ValueError(mistake.decode(errors="replace"))
    for name in (FORWARD, BACKWARD):
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(getattr(library, name)), platform="cpu")
    return Status(isa=library.jseq_isa().decode())
