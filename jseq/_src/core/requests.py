"""What is asked for the loops that are being made. Each loop keeps that as a mark on its body."""

import contextlib
import enum
import weakref
from collections.abc import Hashable, Iterator
from typing import Any

import jax

from jseq._src.core import checks
from jseq._src.jax_utils import jaxprs
from jseq._src.jax_utils.jaxpr_types import Parameters


class Way(enum.Enum):
    """A back end for a loop."""

    SCAN = "scan"
    MACHINE_CODE = "machine code"
    KERNEL = "kernel"


class Ask(enum.Enum):
    FASTEST = enum.auto()
    NATIVE = enum.auto()  # any back end but the scan, or an error
    # For a stage or a derivative of a loop that has been decided on: machine code if it is faster,
    # or if it can be had at all.
    DERIVED = enum.auto()
    DERIVED_NATIVE = enum.auto()
    DERIVED_IF_MAPPED = enum.auto()  # the scan, unless a `vmap` gives it rows


# `Way.SCAN` is implementation="xla". Tests and benchmarks name the other ways.
Request = Ask | Way
DERIVED = Ask.DERIVED, Ask.DERIVED_NATIVE
PLAIN = Way.SCAN, Ask.DERIVED_IF_MAPPED
SETTLED = *PLAIN, *DERIVED  # JAX differentiates these by itself.

# It is part of the keys of JAX's caches, so a function is traced anew when it changes.
_switch: Any = jax.make_user_context(None) if hasattr(jax, "make_user_context") else None


def can_ask() -> bool:
    return _switch is not None


def current() -> Request | None:
    return _switch and _switch.value


def asking(request: Request) -> contextlib.AbstractContextManager[object]:
    """In this thread."""
    return _switch(request) if _switch else contextlib.nullcontext()


def ask_everywhere(request: Request | None) -> None:
    if _switch:  # Early versions have the method only on the setting within.
        (_switch if hasattr(_switch, "set_global") else _switch._obj).set_global(request)


def plain() -> contextlib.AbstractContextManager[object]:
    """For loops that are to stay as they are. If nothing is asked, JAX's caches keep their keys."""
    return asking(Way.SCAN) if current() else contextlib.nullcontext()


@contextlib.contextmanager
def passing_over_failure(request: Request | None) -> Iterator[None]:
    """A back end that nobody asked for by name must not stop a program that JAX can run."""
    try:
        yield
    except Exception as error:
        if request not in (Ask.FASTEST, Ask.DERIVED):
            raise
        checks.warn(f"A back end of jseq failed on a loop, which runs without it: {error!r}")


_marked: weakref.WeakKeyDictionary[Any, dict[Hashable, Any]] = weakref.WeakKeyDictionary()


def on_loop(
    settings: Parameters, request: Request, hints: jaxprs.Hints = jaxprs.NO_HINTS
) -> Parameters:
    """With a marked copy of the body. It is the same each time, as JAX's caches go by identity."""
    copies = _marked.setdefault(body := jaxprs.loop_body(settings), {})
    if (key := (request, hints)) not in copies:
        copies[key] = jaxprs.marked(body, *key)
    return jaxprs.with_loop_body(settings, copies[key])
