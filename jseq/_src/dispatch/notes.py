"""What is decided about a recurrence, kept for `explain` to find."""

import collections
import contextlib
import contextvars
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import jax

from jseq._src.backends.interface import EXPORTED
from jseq._src.core import requests
from jseq._src.core.requests import Way
from jseq._src.dispatch.sharding import partition
from jseq._src.rowir.obstacles import Obstacle

AS_ASKED = "implementation='xla' asks for it"


class Note(NamedTuple):
    """What was known while tracing. It rides in the name stack of its equations."""

    reason: str = ""  # why they are on the plain scan, unless that is for obstacles
    obstacles: tuple[Obstacle, ...] = ()
    decision: Any = None  # the `Decision` for a scan that has been differentiated

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Loops that are made in it stay plain, unless it has a decision."""
        name = _Name("jseq")
        name.note = self
        with jax.named_scope(name), contextlib.nullcontext() if self.decision else requests.plain():
            yield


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
    is_mapped: bool = False  # whether a `vmap` is still to give the loop more rows

    @classmethod
    def of(cls, context: Any) -> "Target":
        """From the context of a lowering rule."""
        return cls(
            tuple(context.platforms or context.module_context.platforms),
            EXPORTED if context.module_context.lowering_parameters.for_export else None,
            not partition.is_needed(context),
        )

    @property
    def why_plain(self) -> str | None:
        """Why no scan is fused."""
        return self.reason or (None if self.platforms == ("cpu",) else "loops gain only on a CPU")

    @property
    def ways(self) -> list[Way]:
        """The back ends for a fused scan. The first is the quickest to read a step for."""
        return [Way.MACHINE_CODE] * self.is_one_device + [Way.KERNEL]


_targets = contextvars.ContextVar[dict[Hashable, Target] | None]("targets", default=None)


def record(key: Hashable, target: Target) -> None:
    if (targets := _targets.get()) is not None:
        targets[key] = target


@contextlib.contextmanager
def recording() -> Iterator[dict[Hashable, Target]]:
    targets: dict[Hashable, Target] = collections.defaultdict(
        lambda: Target((jax.default_backend(),))
    )
    token = _targets.set(targets)
    try:
        yield targets
    finally:
        _targets.reset(token)
