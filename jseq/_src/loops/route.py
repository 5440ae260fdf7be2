"""A scan as one back end would run it: in stages round a core, some steps at a time."""

import abc
import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import ClassVar

import jax
from jax import Array
from jax.core import ShapedArray

from jseq._src.backends import costs
from jseq._src.core import requests
from jseq._src.core.requests import Ask, Way
from jseq._src.jax_utils import jaxprs, sharded_types
from jseq._src.jax_utils.jaxpr_types import Parameters
from jseq._src.loops import memory
from jseq._src.loops.chunks import Chunks, in_chunks
from jseq._src.loops.loop import Loop
from jseq._src.loops.stages import Stages
from jseq._src.rowir.obstacles import RULE_READS_A_TRACER, Obstacle, Unsupported

# Whether each operand of a scan is differentiated. None is inference.
Moving = tuple[bool, ...] | None


class Route(abc.ABC):
    """Making one analyses the scan with these parameters, or raises `Unsupported`."""

    way: ClassVar[Way]
    stages: Stages
    captured: list[Array]  # the arrays that go before the scan's operands

    def __init__(self, settings: Parameters) -> None:
        self._body = settings["jaxpr"]
        self._has_64_bits = jax.config.jax_enable_x64  # type: ignore[attr-defined]

    @abc.abstractmethod
    def work(self) -> costs.XlaWork | costs.KernelWork:
        """In a step of the core."""

    @abc.abstractmethod
    def run_core(self, core: Loop, operands: Sequence[Array]) -> list[Array]: ...

    def needs(self, training: bool) -> memory.Needs:
        return memory.Needs()

    def gradient_obstacles(self, moving: Sequence[bool]) -> tuple[Obstacle, ...]:
        """`moving` is for the captured arrays too."""
        return ()

    @property
    def is_the_whole_loop(self) -> bool:
        """Whether it runs the scan as it is, and can run any loop that JAX derives from that."""
        return False

    @functools.cached_property
    def staged_work(self) -> costs.XlaWork:
        return costs.total(loop.work for loop in self.stages.others)

    def nanoseconds(self, training: bool) -> float:
        """For a step."""
        core = costs.nanoseconds(self.way, self.work(), training)
        return core + costs.in_stages(self.staged_work, training)

    def obstacles(self, moving: Moving) -> tuple[Obstacle, ...]:
        if moving is None:
            return ()
        with self._as_when_made():
            if not self.is_the_whole_loop and jaxprs.has_rule_with_tracer(self._body):
                return Unsupported(RULE_READS_A_TRACER).obstacles
            return self.gradient_obstacles(self._with_captured(moving))

    def chunks(self, moving: Moving) -> tuple[Chunks, bool]:
        """And whether they keep within the bound on memory."""
        if moving is None:
            return memory.for_inference(self.stages, self.needs(False)), True
        with self._as_when_made():
            work_out = functools.partial(
                memory.for_training,
                self.stages,
                self.needs(True),
                self._with_captured(moving),
                jaxprs.has_primitive(self._body, *jaxprs.CHECKPOINTS),
            )
            return sharded_types.within_shard_map_of(self.stages.whole.operand_types, work_out)

    def run(
        self, operands: Sequence[Array], types: Sequence[ShapedArray], moving: Moving = None
    ) -> list[Array]:
        """The scan's results, which have these types."""
        run = functools.partial(self.stages.run, core=self.run_core, scan=compiled_whole)
        chunks, flags = self.chunks(moving)[0], moving and self._with_captured(moving)
        with self._as_when_made():
            results = in_chunks(self.stages.whole, run, [*self.captured, *operands], chunks, flags)
        return [sharded_types.resharded(a, t.sharding) for a, t in zip(results, types, strict=True)]

    def _with_captured(self, moving: Sequence[bool]) -> list[bool]:
        return [False] * len(self.captured) + list(moving)

    @contextlib.contextmanager
    def _as_when_made(self) -> Iterator[None]:
        with jax.enable_x64() if self._has_64_bits else contextlib.nullcontext(), requests.plain():
            yield


def compiled_whole(loop: Loop, operands: Sequence[Array]) -> list[Array]:
    with requests.asking(Ask.AS_IT_IS):
        return loop.scanned(operands)
