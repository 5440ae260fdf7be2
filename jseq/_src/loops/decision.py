"""Decides what runs a scan. Lowering and differentiation follow that, and `explain` prints it."""

from typing import NamedTuple

from jseq._src.backends import costs
from jseq._src.core.requests import Ask, Request, Way, passing_over_failure
from jseq._src.dispatch.choose import Refusal
from jseq._src.dispatch.notes import Target
from jseq._src.jax_utils import jaxprs
from jseq._src.jax_utils.jaxpr_types import Body
from jseq._src.loops.analysis import Analysis
from jseq._src.loops.route import Moving, Route
from jseq._src.rowir.obstacles import Obstacle, Unsupported


class Decision(NamedTuple):
    scan: Analysis
    moving: Moving
    route: Route | None = None  # None is the plain scan.
    gain: float = 1.0  # over that, as the cost model expects it
    reason: str = ""  # why it is the scan, whatever its body

    @property
    def way(self) -> Way:
        return self.route.way if self.route else Way.SCAN

    @property
    def obstacles(self) -> tuple[Obstacle, ...]:
        """What keeps it on the scan. Only `explain` has a hopeless loop read for that."""
        if self.route or self.reason:
            return ()
        # Machine code has nearly every operation. If it can run the loop, that is too wide for it.
        is_narrow = self.scan.is_while or self.scan.obstacles(Way.MACHINE_CODE)
        way = Way.MACHINE_CODE if is_narrow else Way.KERNEL
        found = self.scan.obstacles(way, self.moving)
        if rest := self.scan.without_effects():  # An effect would hide all other obstacles.
            found += tuple(one for one in rest.obstacles(way, self.moving) if one.primitive)
        return found

    def on(self, target: Target) -> "Decision":
        """What becomes of a gradient's decision, which is made before the target is known."""
        if target.why_plain or (self.route and self.way not in target.ways):
            return Decision(self.scan, self.moving, reason=target.why_plain or _SHARDED)
        return self


_SHARDED = "a narrow loop is compiled only on one device, or in shard_map"


def decide(scan: Analysis, request: Request, moving: Moving, target: Target) -> Decision:
    best = Decision(scan, moving, reason=target.why_plain or "")
    if best.reason:
        return best
    if request is Ask.DERIVED_NATIVE:
        can_run = target.is_one_device and not scan.obstacles(Way.MACHINE_CODE)
        return _by(Way.MACHINE_CODE, scan, moving) if can_run else best
    if request not in (Ask.FASTEST, Ask.DERIVED):
        ways = [way for way in reversed(target.ways) if request in (way, Ask.NATIVE)]
        return _as_named(scan, ways, moving)
    for way in () if scan.is_scalar and not target.is_mapped else target.ways:
        if way is Way.KERNEL and (request is Ask.DERIVED or scan.is_while):
            continue
        with passing_over_failure(request):
            if not scan.may_gain(way, moving, best.gain) or scan.obstacles(way):
                continue
            found = _by(way, scan, moving)
            if costs.pays(way, found.gain, best.gain) and scan.can_take(way, moving):
                best = found
    return best


def _by(way: Way, scan: Analysis, moving: Moving) -> Decision:
    route, training = scan.route(way), moving is not None
    return Decision(scan, moving, route, scan.nanoseconds(training) / route.nanoseconds(training))


def _as_named(scan: Analysis, ways: list[Way], moving: Moving) -> Decision:
    for way in ways:
        if not scan.obstacles(way, moving):
            return _by(way, scan, moving)
    if not ways or not scan.length or _encloses_fused_loops(scan.body):
        return Decision(scan, moving)
    raise Refusal(str(Unsupported(*scan.obstacles(ways[-1 if scan.is_while else 0], moving))))


def _encloses_fused_loops(body: Body) -> bool:
    """If so, it has done its part for implementation="native"."""
    return any(
        one.primitive.name == "jseq_forward"
        or (
            one.primitive.name in ("scan", "while")
            and jaxprs.mark_on(jaxprs.loop_body(one.params)) not in (None, Ask.FASTEST, Way.SCAN)
        )
        for one in jaxprs.equations_in(body)
    )
