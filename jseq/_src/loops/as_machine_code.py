"""Runs a whole loop as machine code, and the two loops of its gradient too."""

import contextlib
import functools
import inspect
from collections.abc import Sequence

import jax
from jax import Array
from jax.core import ShapedArray
from jax.experimental import checkify

from jseq._src.backends import costs
from jseq._src.backends.machine.program import MachineLoop
from jseq._src.core.requests import Way
from jseq._src.jax_utils import fingerprints, jaxprs, primitives, sharded_types, source_lines
from jseq._src.jax_utils.jaxpr_types import Body, Parameters
from jseq._src.loops import memory
from jseq._src.loops.loop import Loop
from jseq._src.loops.route import Moving, Route

_LOOK_UPS = primitives.names_of(primitives.Kind.READ)
_COMPARISONS = "eq", "ne", "lt", "le", "gt", "ge"


class AsMachineCode(Route):
    way = Way.MACHINE_CODE

    def __init__(self, settings: Parameters) -> None:
        super().__init__(settings)
        self.loop = MachineLoop(settings, memory.SPARE_BYTES)

    def nanoseconds(self, training: bool) -> float:
        steps = self._settings.get("length", costs.WHILE_STEPS)
        return costs.nanoseconds(self.way, self.loop.work, training) / steps

    def fits(self, moving: Moving) -> bool:
        return self.loop.extra_bytes <= 3 * memory.SPARE_BYTES

    def run(
        self, operands: Sequence[Array], types: Sequence[ShapedArray], moving: Moving = None
    ) -> list[Array]:
        with self._as_when_made():
            return self.loop(operands, types)

    def for_jax_to_differentiate(self, moving: Sequence[bool]) -> Parameters:
        """It keeps little but the carry: a narrow step costs less than storing its residuals."""
        settings, body = self._settings, self._settings["jaxpr"]
        # Without rows, an inner loop waits for each of its steps, and would do so twice.
        if self.loop.written.rows.size == 1 and jaxprs.has_primitive(body, "scan"):
            return settings
        loop = Loop(
            jaxprs.opened(body),
            *jaxprs.scan_counts(settings),
            settings["length"],
            settings["reverse"],
        )
        # A backward function's comparisons cannot be kept: see `_recomputing`.
        if jaxprs.has_primitive(body, "custom_vjp_call") and _looks_up_a_result(loop.body):
            return settings
        with self._as_when_made():
            may_repeat = not _is_under_checkify() and not sharded_types.within_shard_map_of(
                body.in_avals, lambda: _has_rule_with_effect(loop.body)
            )
            return (
                settings | {"jaxpr": self._recomputing}
                if may_repeat and memory.may_keep_carry(loop, moving)
                else settings
            )

    @functools.cached_property
    def _recomputing(self) -> object:
        body = self._settings["jaxpr"]
        # Normal draws are slow to repeat, and repeating a look-up would keep its whole array.
        kept = {memory.NORMAL_DRAW, *_LOOK_UPS}
        # The two loops may round differently, so no test may compare kept and repeated values.
        kept.update(_COMPARISONS if _looks_up_a_result(jaxprs.opened(body)) else ())
        step = jax.checkpoint(
            lambda *a: jaxprs.evaluated(body, a),
            prevent_cse=False,
            policy=lambda primitive, *_, **__: primitive.name in kept,
        )
        return sharded_types.within_shard_map_of(
            body.in_avals, lambda: jax.make_jaxpr(step)(*body.in_avals)
        )


def _has_rule_with_effect(body: Body) -> bool:
    """A `checkpoint` would repeat it, or refuse it."""
    for equation in jaxprs.equations_in(body):
        # A rule may raise anything. It will again if it is needed.
        with contextlib.suppress(Exception):
            has_rule = jaxprs.name_of(equation) in ("custom_jvp_call", "custom_vjp_call")
            if has_rule and fingerprints.derivative_of(equation).effects:
                return True
    return False


def _is_under_checkify() -> bool:
    """JAX's rule for it raises on a `checkpoint` that holds an index to check."""
    return inspect.getfile(checkify.checkify) in source_lines.calling_files()


def _looks_up_a_result(body: Body) -> bool:
    """Whether it reads floats that the step has made, as the slope of `.at[].min` does."""
    given = {*body.invars, *body.constvars}
    return any(
        one.primitive.name in (*_LOOK_UPS, "scatter-min", "scatter-max")
        and jaxprs.is_differentiable(one.outvars[0].aval)
        and (one.primitive.name not in _LOOK_UPS or jaxprs.variables_in(one.invars[:1]) - given)
        for one in jaxprs.equations_with_rules(body)
    )
