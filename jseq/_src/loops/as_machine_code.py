"""Has a narrow loop compiled to one function. What that cannot hold goes into stages."""

from collections.abc import Sequence

from jax import Array

from jseq._src.backends import costs
from jseq._src.backends.xla import one_function
from jseq._src.core.requests import Way
from jseq._src.jax_utils import sharded_types
from jseq._src.jax_utils.jaxpr_types import Parameters
from jseq._src.loops import stages
from jseq._src.loops.flatten import flattened
from jseq._src.loops.loop import Loop
from jseq._src.loops.route import Route, compiled_whole
from jseq._src.loops.stages import Roles
from jseq._src.rowir.obstacles import Unsupported

# Draws are faster for all steps at once, and a look-up's gradient would be a table for each step.
_BETTER_EARLY = ("dynamic_slice", "gather", "random_bits")


class AsMachineCode(Route):
    way = Way.ONE_FUNCTION

    def __init__(self, settings: Parameters) -> None:
        super().__init__(settings)
        if not one_function.is_available():
            raise Unsupported("compiled loops have not been tested on this jaxlib")
        if sharded_types.explicit_mesh_of(settings["jaxpr"].in_avals):
            raise Unsupported("the loop is on an explicit mesh")
        loop, self.captured = flattened(settings, control_flow=False)
        roles, early, late = Roles.of(loop), [], []
        obstacles = {id(one): one_function.obstacle_in(one) for one in loop.body.eqns}
        for one in loop.body.eqns:
            if not roles.dependent.isdisjoint(one.outvars):
                if obstacles[id(one)] and roles.recurrent.isdisjoint(one.outvars):
                    late.append(one)
            elif not loop.varying.isdisjoint(one.outvars) and (
                obstacles[id(one)] or one.primitive.name in _BETTER_EARLY
            ):
                early.append(one)
        if not early:
            roles = roles._replace(counters=[], state=loop.carry)
        self.stages = stages.split(loop, roles, early, late)
        if left := list(filter(None, (obstacles[id(one)] for one in self.stages.core.body.eqns))):
            raise Unsupported(*left)

    @property
    def is_the_whole_loop(self) -> bool:
        return not self.stages.others

    def work(self) -> costs.XlaWork:
        return self.stages.core.work

    def run_core(self, core: Loop, operands: Sequence[Array]) -> list[Array]:
        return compiled_whole(core, operands)
