"""Works out the ways in which a scan can run, and picks the fastest."""

import contextlib
import functools
import math
import weakref
from collections.abc import Sequence
from typing import Any

import jax

from jseq._src.backends import costs, library
from jseq._src.backends.costs import Way
from jseq._src.backends.xla import one_function
from jseq._src.jax_utils import jaxprs, primitives, sharded_types
from jseq._src.loops import memory, rows, stages
from jseq._src.loops.chunks import Chunks, in_chunks
from jseq._src.loops.flatten import flattened
from jseq._src.loops.loop import Loop
from jseq._src.loops.on_kernel import KernelCore
from jseq._src.loops.stages import Roles, Runner, Stages
from jseq._src.rowir.obstacles import Obstacle, Unsupported
from jseq._src.rowir.traced_step import TracedStep
from jseq._src.rowir.values import Refused


class Plan:
    """The ways to run a scan with these parameters. Each is worked out when it is first needed."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings, self.length = settings, settings["length"]
        self.body = jaxprs.opened(settings["jaxpr"])
        _, self.carry, xs = jaxprs.cut(self.body.invars, *jaxprs.scan_counts(settings))
        self._varying = self.carry + xs
        self._ways: dict[Way, Any] = {}

    def obstacles(self, way: Way, moving: Sequence[bool] | None = None) -> tuple[Obstacle, ...]:
        """`moving` says of each operand whether it is differentiated. None is inference."""
        found = self._found(way)
        if isinstance(found, Unsupported):
            return found.obstacles
        if moving is None or not isinstance(core := found[0], KernelCore):
            return ()
        with self._with_its_dtypes():
            reading, whole = core.step.training, core.layout.stages.whole
        moving = [False] * len(found[1]) + list(moving)
        fixed = {var for var, flag in zip(whole.constants, moving, strict=False) if not flag}
        constants = core.layout.stages.core.constants
        gradients = reading.gradients.fixed[len(reading.gradients.fixed) - len(constants) :]
        wanted = [one for one, var in zip(gradients, constants, strict=False) if var not in fixed]
        wanted += [one for part in reading.gradients[1:] for one in part]
        refused = Refused.merged(
            [Refused(reading.obstacles), *(one for one in wanted if isinstance(one, Refused))]
        )
        return tuple(
            one._replace(problem=f"{one.problem}, in the derivative") for one in refused.obstacles
        )

    def work(self, way: Way) -> costs.XlaWork | costs.KernelWork:
        """The work in a step of the core, on a way that has no obstacles."""
        if way is Way.KERNEL:
            step = self.kernel_step
            return costs.work_on_kernel(step, self.length, math.prod(step.batch))
        return self._on_scan if way is Way.SCAN else _work_in(self._found(way)[0].core)

    def nanoseconds(self, way: Way, training: bool) -> float:
        """For a step."""
        core = costs.nanoseconds(way, self.work(way), training)
        return core + (0 if way is Way.SCAN else costs.in_stages(self.staged_work(way), training))

    def staged_work(self, way: Way) -> costs.XlaWork:
        return costs.total(map(_work_in, self._stages(way).others))

    def fastest(self, moving: Sequence[bool] | None, ways: Sequence[Way]) -> Way:
        """The best of the scan and `ways`. A step is read for the kernel only if that may win."""
        training = moving is not None
        best, time = Way.SCAN, costs.MARGIN * self.nanoseconds(Way.SCAN, training)
        for way in ways:
            if way is Way.KERNEL and not costs.is_worth_a_kernel(self._on_scan, time, training):
                continue
            if self.obstacles(way) or (own := self.nanoseconds(way, training)) >= time:
                continue
            if not self.obstacles(way, moving) and self._chunks(way, moving)[1]:
                best, time = way, own
        return best

    def run(
        self, way: Way, operands: Sequence[Any], scan: Runner, moving: Sequence[bool] | None = None
    ) -> list[Any]:
        """`scan` runs a stage that is not for the kernel."""
        (core, captured), staged = self._found(way), self._stages(way)
        run = functools.partial(staged.run, core=core if way is Way.KERNEL else scan, scan=scan)
        chunks, moving = (
            self._chunks(way, moving)[0],
            moving and [*[False] * len(captured), *moving],
        )
        with self._with_its_dtypes():
            return in_chunks(staged.whole, run, [*captured, *operands], chunks, moving)

    def _chunks(self, way: Way, moving: Sequence[bool] | None) -> tuple[Chunks, bool]:
        """And whether they keep within the bound on memory."""
        (core, captured), staged = self._found(way), self._stages(way)
        needs = memory.Needs(core.copied_bytes) if way is Way.KERNEL else memory.Needs()
        if moving is None:
            return memory.for_inference(staged, needs), True
        with self._with_its_dtypes():
            if way is Way.KERNEL:
                needs = needs._replace(tape=4 * core.step.tape_width * math.prod(core.step.batch))
            moving = [*[False] * len(captured), *moving]
            is_checkpointed = jaxprs.has_primitive(self.body, *jaxprs.CHECKPOINTS)
            work_out = functools.partial(
                memory.for_training, staged, needs, moving, is_checkpointed
            )
            return sharded_types.within_shard_map_of(staged.whole.operand_types, work_out)

    def _with_its_dtypes(self) -> contextlib.AbstractContextManager[Any]:
        """The loop may have been traced within a `jax.enable_x64` that has since been left."""
        return jax.enable_x64() if self._has_64_bits else contextlib.nullcontext()

    @functools.cached_property
    def _has_64_bits(self) -> bool:
        wide = "float64", "int64", "uint64", "complex128"
        return any(str(getattr(aval, "dtype", "")) in wide for aval in self._types)

    @functools.cached_property
    def _types(self) -> list[Any]:
        made = (var for one in jaxprs.equations_in(self.body) for var in one.outvars)
        return [var.aval for var in (*self.body.invars, *made)]

    def without_effects(self) -> "Plan | None":
        """The plan of the loop without its prints and callbacks, if those are its only effects."""
        kept = [one for one in self.body.eqns if one.outvars or not one.effects]
        if not self.body.effects or any(one.effects for one in kept):
            return None
        body, old = self.body.replace(eqns=kept, effects=frozenset()), self._settings["jaxpr"]
        return Plan(
            self._settings | {"jaxpr": body if old is self.body else old.replace(jaxpr=body)}
        )

    @property
    def kernel_step(self) -> TracedStep:
        return self._found(Way.KERNEL)[0].step

    def has_stages(self, way: Way) -> bool:
        return bool(self._stages(way).others)

    def _found(self, way: Way) -> Any:
        if way not in self._ways:
            work_out = self._as_one_function if way is Way.ONE_FUNCTION else self._on_kernel
            avals = [var.aval for var in self.body.invars]
            with self._with_its_dtypes():
                self._ways[way] = sharded_types.within_shard_map_of(avals, work_out)
        return self._ways[way]

    def _stages(self, way: Way) -> Stages:
        found = self._found(way)[0]
        return found.layout.stages if way is Way.KERNEL else found

    @functools.cached_property
    def _on_scan(self) -> costs.XlaWork:
        return costs.work_in(self.body, self._varying)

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

    def _as_one_function(self) -> tuple[Stages, list[Any]] | Unsupported:
        if not one_function.is_available():
            return Unsupported("compiled loops have not been tested on this jaxlib")
        if self._for_any_way:
            return self._for_any_way
        if sharded_types.explicit_mesh_of(var.aval for var in self.body.invars):
            return Unsupported("the loop is on an explicit mesh")
        loop, captured = flattened(self._settings, control_flow=False)
        roles = Roles.of(loop)
        found = {
            id(one): obstacle
            for one in loop.body.eqns
            if (obstacle := one_function.obstacle_in(one))
        }
        free = [
            one
            for one in loop.body.eqns
            if roles.dependent.isdisjoint(one.outvars) and not loop.varying.isdisjoint(one.outvars)
        ]
        # A look-up's gradient would be an array of all its entries for each step.
        early = [
            one
            for one in free
            if id(one) in found or one.primitive.name in ("dynamic_slice", "gather", "random_bits")
        ]
        late = [
            one
            for one in loop.body.eqns
            if id(one) in found
            and not roles.dependent.isdisjoint(one.outvars)
            and roles.recurrent.isdisjoint(one.outvars)
        ]
        if not early:
            roles = roles._replace(counters=[], state=loop.carry)
        try:
            staged = stages.split(loop, roles, early, late)
        except Unsupported as reason:
            return reason
        left = [found[id(one)] for one in staged.core.body.eqns if id(one) in found]
        return Unsupported(*left) if left else (staged, captured)

    def _on_kernel(self) -> tuple[KernelCore, list[Any]] | Unsupported:
        if reason := self._for_any_way or (
            library.load().missing and Unsupported(library.load().missing)
        ):
            return reason
        loop, captured = flattened(self._settings, control_flow=True)
        reasons = []
        for layout in rows.layouts_of(loop):
            try:
                if isinstance(layout, Unsupported):
                    raise layout
                if not layout.stages.core.body.outvars:
                    raise Unsupported("nothing in the loop depends on a state")
                return KernelCore(layout), captured
            except Unsupported as reason:
                reasons.append(reason)
        return Unsupported(*reasons[0].obstacles)


def _work_in(loop: Loop) -> costs.XlaWork:
    return costs.work_in(loop.body, loop.body.invars[loop.constant_count :])


def plan_for(settings: dict[str, Any]) -> Plan:
    """It lives as long as the scan's body, and so keeps no constant of a discarded model alive."""
    plans = _plans.setdefault(settings["jaxpr"], {})
    key = tuple(sorted(item for item in settings.items() if item[0] != "jaxpr"))
    if key not in plans:
        plans[key] = Plan(settings | {"jaxpr": settings["jaxpr"].replace()})
    return plans[key]


_plans: weakref.WeakKeyDictionary[Any, dict[Any, Plan]] = weakref.WeakKeyDictionary()
