"""A loop as one back end would run it."""

import abc
import contextlib
from collections.abc import Iterator, Sequence
from typing import ClassVar

import jax
from jax import Array
from jax.core import ShapedArray

from jseq._src.core import requests
from jseq._src.core.requests import Way
from jseq._src.jax_utils.jaxpr_types import Parameters
from jseq._src.rowir.obstacles import Obstacle

# Whether each operand of a scan is differentiated. None is inference.
Moving = tuple[bool, ...] | None


class Route(abc.ABC):
    """Making one analyses the loop with these parameters, or raises `Unsupported`."""

    way: ClassVar[Way]

    def __init__(self, settings: Parameters) -> None:
        self._settings = settings
        self._has_64_bits = jax.config.jax_enable_x64  # type: ignore[attr-defined]

    @abc.abstractmethod
    def nanoseconds(self, training: bool) -> float:
        """For a step."""

    @abc.abstractmethod
    def fits(self, moving: Moving) -> bool:
        """Whether it keeps within the bound on memory."""

    @abc.abstractmethod
    def run(
        self, operands: Sequence[Array], types: Sequence[ShapedArray], moving: Moving = None
    ) -> list[Array]:
        """The loop's results, which have these types."""

    @property
    def matrices(self) -> Sequence[bool]:
        """Which of the scan's constants go into the matrices that it packs."""
        return ()

    def obstacles(self, moving: Moving) -> tuple[Obstacle, ...]:
        """To its gradient."""
        return ()

    def for_jax_to_differentiate(self, moving: Sequence[bool]) -> Parameters | None:
        """A scan that means the same, if the back end can run the loops that JAX makes of it."""
        return None

    @contextlib.contextmanager
    def _as_when_made(self) -> Iterator[None]:
        with jax.enable_x64() if self._has_64_bits else contextlib.nullcontext(), requests.plain():
            yield
