"""What is decided about a recurrence, kept for `explain` to find."""

import collections
import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

from jseq._src.rowir.obstacles import Obstacle

AS_ASKED = "implementation='xla' asks for it"


class Note(NamedTuple):
    """What was known while tracing. It rides in the name stack of its equations."""

    reason: str = ""  # why it is on the plain scan, unless that is for its obstacles
    obstacles: tuple[Obstacle, ...] = ()
    plan: Any = None  # the `Plan` of a loop under `fuse`
    way: Any = None  # and the `Way` that was picked for its gradient
    moving: tuple[bool, ...] | None = None  # and which of its operands that is taken in
    is_settled: bool = False  # whether a `fuse` further out is to leave the scans alone

    @property
    def name(self) -> str:
        name = _Name("jseq")
        name.note = self
        return name

    def scope(self) -> Any:
        return jax.named_scope(self.name)


class _Name(str):
    note: Note


def notes_on(equation: Any) -> list[Note]:
    """Outermost first."""
    names = (part.name for part in equation.source_info.name_stack.stack)
    return [name.note for name in names if isinstance(name, _Name)]


def transforms_on(equation: Any) -> frozenset[str]:
    """The transforms that have made an equation, such as "jvp" and "transpose"."""
    stack = equation.source_info.name_stack.stack
    return frozenset(part.name for part in stack if type(part).__name__ == "Transform")


class Target(NamedTuple):
    """What is known only while lowering."""

    platforms: tuple[str, ...] = ("cpu",)
    reason: str | None = None  # why the program can hold nothing but XLA's own operations
    is_one_device: bool = True

    @property
    def is_on_cpu(self) -> bool:
        return self.platforms == ("cpu",)


_targets = contextvars.ContextVar[dict[Any, Target] | None]("targets", default=None)


def record(key: Any, target: Target) -> None:
    if (targets := _targets.get()) is not None:
        targets[key] = target


@contextlib.contextmanager
def recording() -> Iterator[dict[Any, Target]]:
    targets: dict[Any, Target] = collections.defaultdict(lambda: Target((jax.default_backend(),)))
    token = _targets.set(targets)
    try:
        yield targets
    finally:
        _targets.reset(token)
