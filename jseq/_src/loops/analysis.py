"""What is known of one scan. Each part is worked out once, when it is first needed."""

import contextlib
import functools
import weakref
from collections.abc import Hashable

import jax
from jax.core import ShapedArray

from jseq._src.backends import costs
from jseq._src.core import requests
from jseq._src.core.requests import Way
from jseq._src.jax_utils import jaxprs, primitives, sharded_types
from jseq._src.jax_utils.jaxpr_types import Body, Parameters
from jseq._src.loops.as_machine_code import AsMachineCode
from jseq._src.loops.flatten import MOST_STEPS
from jseq._src.loops.on_kernel import OnKernel
from jseq._src.loops.route import Moving, Route
from jseq._src.rowir.obstacles import Obstacle, Unsupported

_ROUTES: dict[Way, type[Route]] = {route.way: route for route in (AsMachineCode, OnKernel)}
_WIDE_DTYPES = "float64", "int64", "uint64", "complex128"


class Analysis:
    def __init__(self, settings: Parameters) -> None:
        self._settings = settings
        self.length: int = settings["length"]
        self.body: Body = jaxprs.opened(settings["jaxpr"])
        _, self.carry, self._xs = jaxprs.cut(self.body.invars, *jaxprs.scan_counts(settings))
        self._routes: dict[Way, Route | Unsupported] = {}

    @functools.cached_property
    def work(self) -> costs.XlaWork:
        """In a step of the plain scan."""
        return costs.work_in(self.body, self.carry + self._xs)

    def nanoseconds(self, training: bool) -> float:
        """For a step of the plain scan."""
        return costs.nanoseconds(Way.SCAN, self.work, training)

    def may_gain(self, way: Way, moving: Moving, to_beat: float) -> bool:
        """From counts alone. Reading a step for a back end can take as long as compiling it."""
        return not (self._encloses_others or self._for_any_way) and costs.may_pay(
            way, self.work, self.length, moving is not None, to_beat
        )

    def can_take(self, way: Way, moving: Moving) -> bool:
        return not self.obstacles(way, moving) and self.route(way).chunks(moving)[1]

    def obstacles(self, way: Way, moving: Moving = None) -> tuple[Obstacle, ...]:
        try:
            return self.route(way).obstacles(moving)
        except Unsupported as reason:
            return reason.obstacles

    def route(self, way: Way) -> Route:
        """Raises `Unsupported` if there is none."""
        if way not in self._routes:
            self._routes[way] = self._for_any_way or self._worked_out(way)
        if isinstance(found := self._routes[way], Unsupported):
            raise Unsupported(*found.obstacles)
        return found

    def _worked_out(self, way: Way) -> Route | Unsupported:
        # The loop may have been traced within a `jax.enable_x64` that has since been left.
        is_wide = any(str(aval.dtype) in _WIDE_DTYPES for aval in self._types)
        work_out = functools.partial(_ROUTES[way], self._settings)
        try:
            with jax.enable_x64() if is_wide else contextlib.nullcontext(), requests.plain():
                return sharded_types.within_shard_map_of(self._settings["jaxpr"].in_avals, work_out)
        except Unsupported as reason:
            return Unsupported(*reason.obstacles)  # without its traceback, which holds tracers

    def without_effects(self) -> "Analysis | None":
        """The loop without its prints and callbacks, if those are its only effects."""
        kept = [one for one in self.body.eqns if one.outvars or not one.effects]
        if not self.body.effects or any(one.effects for one in kept):
            return None
        body = jaxprs.replaced(self._settings["jaxpr"], eqns=kept, effects=frozenset())
        return Analysis(self._settings | {"jaxpr": body})

    @functools.cached_property
    def _encloses_others(self) -> bool:
        """Then those have nearly all its work, and each has a decision of its own."""
        return any(
            one.primitive.name.startswith("jseq_")
            or (one.primitive.name == "scan" and _is_long(one.params["length"]))
            for one in jaxprs.equations_in(self.body)
        )

    @functools.cached_property
    def _types(self) -> list[ShapedArray]:
        made = (var for one in jaxprs.equations_in(self.body) for var in one.outvars)
        return [var.aval for var in (*self.body.invars, *made)]

    @functools.cached_property
    def _for_any_way(self) -> Unsupported | None:
        sizes = (n for aval in self._types for n in getattr(aval, "shape", ()))
        if sharded_types.is_symbolic([self.length, *sizes]):
            return Unsupported("the loop has a symbolic size")
        if effectful := [
            one
            for one in jaxprs.equations_in(self.body)
            if one.effects and not jaxprs.bodies_of(one)
        ]:
            return Unsupported(*(Obstacle.at(one, "has a side effect") for one in effectful))
        if self.body.effects:
            return Unsupported("the step has a side effect")
        if not all(map(sharded_types.is_array, self._types)):
            return Unsupported("the step has a value that is no plain array")
        if name := primitives.unread_in("scan", self._settings):
            return Unsupported(f"the scan sets {name}, which only XLA reads")
        return None if self.length and self.body.outvars else Unsupported("the loop does nothing")


def _is_long(steps: int) -> bool:
    return sharded_types.is_symbolic([steps]) or steps > MOST_STEPS


_analyses: weakref.WeakKeyDictionary[Body, dict[Hashable, Analysis]] = weakref.WeakKeyDictionary()


def analysis_of(settings: Parameters) -> Analysis:
    """It lives as long as the scan's body, and so keeps no constant of a discarded model alive."""
    known, key = _analyses.setdefault(settings["jaxpr"], {}), jaxprs.other_settings(settings)
    if key not in known:
        known[key] = Analysis(settings | {"jaxpr": jaxprs.replaced(settings["jaxpr"])})
    return known[key]
