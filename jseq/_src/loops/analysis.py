"""What is known of one loop. Each part is worked out once, when it is first needed."""

import contextlib
import functools
import weakref
from collections.abc import Hashable

import jax
from jax.core import ShapedArray

from jseq._src.backends import costs
from jseq._src.backends.machine import patterns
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
_LAYERS = "jseq_forward", "jseq_backward", "jseq_tangent", "jseq_linear_recurrence"
_TINY_STATE = 64  # elements, for which an inner scan is better compiled with the loop round it
_SHORT_STEP = 50  # operations
_WIDE_DTYPES = "float64", "int64", "uint64", "complex128"


class Analysis:
    def __init__(self, settings: Parameters) -> None:
        self._settings = settings
        self.is_while = "length" not in settings
        self.length: int = settings.get("length", costs.WHILE_STEPS)
        self.body: Body = jaxprs.opened(jaxprs.loop_body(settings))
        _, self.carry, self._xs = jaxprs.cut(self.body.invars, *jaxprs.loop_counts(settings))
        self._routes: dict[Way, Route | Unsupported] = {}

    @functools.cached_property
    def work(self) -> costs.XlaWork:
        """In a step of the plain scan."""
        return costs.work_in(self.body, self.carry + self._xs)

    def nanoseconds(self, training: bool) -> float:
        """For a step of the plain scan."""
        return costs.nanoseconds(Way.SCAN, self.work, training)

    @property
    def is_short(self) -> bool:
        return not _is_long(self.length)

    @functools.cached_property
    def is_scalar(self) -> bool:
        """Whether it is a short step on single numbers, which XLA compiles as well as we can."""
        work, is_recent = self.work, jax.__version_info__ >= (0, 12)
        is_short = work.operations <= (_SHORT_STEP if is_recent else _SHORT_STEP / 2)
        # Before 0.12, XLA does so only if the carry is small too.
        is_small = is_recent or all(getattr(var.aval, "size", 1) == 1 for var in self.carry)
        others = work.random_bits + work.products + work.reduced + work.by_vector
        is_plain = work.elements <= work.operations and not others
        return is_short and is_small and is_plain and not any(patterns.read_back(self._settings))

    def may_gain(self, way: Way, moving: Moving, to_beat: float) -> bool:
        """From counts alone. Reading a step for a back end can take as long as compiling it."""
        if self._holds_a_layer or (self._inner_state > _TINY_STATE * (way is Way.MACHINE_CODE)):
            return False
        return not self._for_any_way and costs.may_pay(
            way, self.work, self.length, moving is not None, to_beat
        )

    def can_take(self, way: Way, moving: Moving) -> bool:
        return not self.obstacles(way, moving) and self.route(way).fits(moving)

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
                return sharded_types.within_shard_map_of(
                    jaxprs.loop_body(self._settings).in_avals, work_out
                )
        except Unsupported as reason:
            return Unsupported(*reason.obstacles)  # without its traceback, which holds tracers

    def without_effects(self) -> "Analysis | None":
        """The loop without its prints and callbacks, if those are its only effects."""
        kept = [one for one in self.body.eqns if one.outvars or not one.effects]
        if not self.body.effects or any(one.effects for one in kept):
            return None
        body = jaxprs.replaced(jaxprs.loop_body(self._settings), eqns=kept, effects=frozenset())
        return Analysis(jaxprs.with_loop_body(self._settings, body))

    @functools.cached_property
    def _holds_a_layer(self) -> bool:
        return any(one.primitive.name in _LAYERS for one in jaxprs.equations_in(self.body))

    @functools.cached_property
    def _inner_state(self) -> int:
        """The largest among the long scans in it. If it stays plain, each has a decision."""
        scans = (one for one in jaxprs.equations_in(self.body) if one.primitive.name == "scan")
        long = (analysis_of(one.params) for one in scans if _is_long(one.params["length"]))
        return max(
            (1 + sum(getattr(a.aval, "size", 1) for a in one.carry) for one in long), default=0
        )

    @functools.cached_property
    def _types(self) -> list[ShapedArray]:
        bodies = [self.body, *([self._settings["cond_jaxpr"].jaxpr] if self.is_while else [])]
        made = (var for body in bodies for one in jaxprs.equations_in(body) for var in one.outvars)
        return [var.aval for var in (*(var for body in bodies for var in body.invars), *made)]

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
        if name := primitives.unread_in("while" if self.is_while else "scan", self._settings):
            return Unsupported(f"the scan sets {name}, which only XLA reads")
        return None if self.length and self.body.outvars else Unsupported("the loop does nothing")


def _is_long(steps: int) -> bool:
    return sharded_types.is_symbolic([steps]) or steps > MOST_STEPS


_analyses: weakref.WeakKeyDictionary[Body, dict[Hashable, Analysis]] = weakref.WeakKeyDictionary()


def analysis_of(settings: Parameters) -> Analysis:
    """It lives as long as the scan's body, and so keeps no constant of a discarded model alive."""
    body = jaxprs.loop_body(settings)
    known, key = _analyses.setdefault(body, {}), jaxprs.other_settings(settings)
    if key not in known:
        known[key] = Analysis(jaxprs.with_loop_body(settings, jaxprs.replaced(body)))
    return known[key]
