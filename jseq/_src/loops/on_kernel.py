"""Runs the core of a loop on the CPU kernel."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray

from jseq._src.backends import costs, library
from jseq._src.backends.specs import StepSpec
from jseq._src.core import checks, requests
from jseq._src.core.operands import StepLayer
from jseq._src.core.requests import Ask, Way
from jseq._src.dispatch import choose
from jseq._src.dispatch.user_step import ReadLayer, read_layer
from jseq._src.jax_utils import jaxprs, sharded_types
from jseq._src.jax_utils.jaxpr_types import Atom, Equation, Parameters
from jseq._src.loops import memory, rows
from jseq._src.loops.chunks import Chunks, in_chunks
from jseq._src.loops.flatten import flattened
from jseq._src.loops.loop import Loop
from jseq._src.loops.route import Moving, Route
from jseq._src.loops.rows import RowLayout
from jseq._src.rowir.obstacles import RULE_READS_A_TRACER, UNKNOWN, Obstacle, Unsupported
from jseq._src.rowir.operations import Op
from jseq._src.rowir.traced_step import TracedStep
from jseq._src.rowir.values import Refused, given_in


class OnKernel(Route):
    way = Way.KERNEL

    def __init__(self, settings: Parameters) -> None:
        super().__init__(settings)
        if "length" not in settings:
            raise Unsupported("the kernel runs no while_loop")
        if missing := library.load().missing:
            raise Unsupported(missing)
        self._has_constants = jaxprs.hints_on(settings["jaxpr"]).has_constant_matrices
        loop, self.captured = flattened(settings)
        reasons = []
        for layout in rows.layouts_of(loop):
            try:
                if isinstance(layout, Unsupported):
                    raise layout
                self._read_core(layout)
                return
            except Unsupported as reason:
                reasons.append(reason)
        raise reasons[0]

    def _read_core(self, layout: RowLayout) -> None:
        self.layout, self.stages, core = layout, layout.stages, layout.stages.core
        if not core.body.outvars:
            raise Unsupported("nothing in the loop depends on a state")
        draws = [one for one in core.body.eqns if one.primitive.name.startswith("random_")]
        if draws and any(checks.is_key(var.aval) for var in (*core.carry, *core.xs)):
            raise Unsupported(*(Obstacle.at(one, UNKNOWN) for one in draws))
        for var in (*core.carry, *core.xs, *core.ys):
            split = {axis for axis, entry in enumerate(var.aval.sharding.spec) if entry}
            if split.difference(layout.rows.get(var, ())):
                raise Unsupported("the loop is sharded along an axis that is not its rows'")
        types = core.operand_types
        spec = StepSpec((), (core.reverse,), choose.BACKENDS, is_chosen=True)
        found: list[ReadLayer] = []

        def read(*operands: Array) -> None:
            layer = self._layer(core, operands)
            found.append(read_layer(spec, self._step, layer, len(layout.batch)))

        try:
            jax.make_jaxpr(read)(*types)
        except (TypeError, ValueError) as error:
            if not any(map(sharded_types.is_sharded, types)):
                raise
            raise Unsupported(
                f"without its shardings, the step raises {type(error).__name__}"
            ) from None
        self._read = found[0]

    @property
    def step(self) -> TracedStep:
        return self._read.spec.steps[0]

    def work(self) -> costs.KernelWork:
        work = costs.work_on_kernel(self.step, self.stages.whole.length, math.prod(self.step.batch))
        return work._replace(packed=0) if self._has_constants else work

    @functools.cached_property
    def staged_work(self) -> costs.XlaWork:
        return costs.total(loop.work for loop in self.stages.others)

    def nanoseconds(self, training: bool) -> float:
        core = costs.nanoseconds(self.way, self.work(), training)
        return core + costs.in_stages(self.staged_work, training)

    def fits(self, moving: Moving) -> bool:
        return self._chunks(moving)[1]

    def run(
        self, operands: Sequence[Array], types: Sequence[ShapedArray], moving: Moving = None
    ) -> list[Array]:
        run = functools.partial(self.stages.run, core=self._run_core, scan=_stage)
        chunks, flags = self._chunks(moving)[0], moving and self._with_captured(moving)
        with self._as_when_made():
            results = in_chunks(self.stages.whole, run, [*self.captured, *operands], chunks, flags)
        return [sharded_types.resharded(a, t.sharding) for a, t in zip(results, types, strict=True)]

    @property
    def matrices(self) -> Sequence[bool]:
        reading, constants = self.step.inference, self.stages.core.constants
        read = given_in(node.detail.array for node in reading.nodes if node.op is Op.product)
        own = zip(constants[::-1], reading.parameters[::-1], strict=False)
        found = {var for var, parameter in own if parameter in read}
        return [var in found for var in self.stages.whole.constants[len(self.captured) :]]

    def obstacles(self, moving: Moving) -> tuple[Obstacle, ...]:
        if moving is None:
            return ()
        with self._as_when_made():
            if jaxprs.has_rule_with_tracer(self._settings["jaxpr"]):
                return Unsupported(RULE_READS_A_TRACER).obstacles
            return self._gradient_obstacles(self._with_captured(moving))

    def _with_captured(self, moving: Sequence[bool]) -> list[bool]:
        return [False] * len(self.captured) + list(moving)

    def _gradient_obstacles(self, moving: Sequence[bool]) -> tuple[Obstacle, ...]:
        reading, constants = self.step.training, self.stages.core.constants
        flags = zip(self.stages.whole.constants, moving, strict=False)
        fixed = {var for var, flag in flags if not flag}
        gradients = reading.gradients.fixed[len(reading.gradients.fixed) - len(constants) :]
        wanted = [one for one, var in zip(gradients, constants, strict=False) if var not in fixed]
        wanted += [one for part in reading.gradients[1:] for one in part]
        refused = Refused.merged(
            [Refused(reading.obstacles), *(one for one in wanted if isinstance(one, Refused))]
        )
        return tuple(
            one._replace(problem=f"{one.problem}, in the derivative") for one in refused.obstacles
        )

    def _chunks(self, moving: Moving) -> tuple[Chunks, bool]:
        """And whether they keep within the bound on memory."""
        if moving is None:
            return memory.for_inference(self.stages, self._copied_bytes()), True
        with self._as_when_made():
            work_out = functools.partial(
                memory.for_training,
                self.stages,
                self._copied_bytes(),
                4 * self.step.tape_width * math.prod(self.step.batch),
                self._with_captured(moving),
                jaxprs.has_primitive(self._settings["jaxpr"], *jaxprs.CHECKPOINTS),
            )
            return sharded_types.within_shard_map_of(self.stages.whole.operand_types, work_out)

    def _copied_bytes(self) -> int:
        """For each step: the xs and ys that the kernel takes in another form than the loop does."""
        core, leading = self.stages.core, tuple(range(len(self.layout.batch)))
        copied = (
            var.aval.size
            for var in (*core.xs, *core.ys)
            if var.aval.dtype.itemsize != 4 or self.layout.rows.get(var, ()) != leading
        )
        return 4 * (sum(copied) + (0 if core.xs else math.prod(self.layout.batch)))

    def _run_core(self, core: Loop, operands: Sequence[Array]) -> list[Array]:
        ys, last = self._read(self._layer(core, operands), self._has_constants)
        return [
            *(self._rows_back(a[0], var) for a, var in zip(last, core.carry, strict=True)),
            *(self._rows_back(a, var, 1) for a, var in zip(ys, core.ys, strict=True)),
        ]

    def _layer(self, core: Loop, operands: Sequence[Array]) -> StepLayer:
        constants, first, xs = core.cut(list(map(jnp.asarray, operands)))
        xs = [self._rows_first(a, var, 1) for a, var in zip(xs, core.xs, strict=True)]
        first = [self._rows_first(a, var)[None] for a, var in zip(first, core.carry, strict=True)]
        # The kernel reads the number of steps and of rows off an x.
        xs = xs or [jnp.zeros((core.length, *self.layout.batch), np.float32)]
        return StepLayer((tuple(constants),), xs, first)

    def _step(
        self, _: int, constants: list[Array], keep: object, xs: list[Array], carry: list[Array]
    ) -> tuple[list[Array], list[Array]]:
        core = self.stages.core
        moved = map(self._rows_back, (*carry, *xs), (*core.carry, *core.xs))
        results = jaxprs.evaluated(core.body, [*constants, *moved], _on_any_shard)
        results = list(map(self._rows_first, results, (*core.carry, *core.ys)))
        return results[core.carry_count :], results[: core.carry_count]

    def _rows_first(self, array: Array, var: Atom, skipped: int = 0) -> Array:
        rows = [skipped + axis for axis in self.layout.rows.get(var, ())]
        array = jnp.asarray(array, var.aval.dtype)
        return jnp.moveaxis(array, rows, range(skipped, skipped + len(rows)))

    def _rows_back(self, array: Array, var: Atom, skipped: int = 0) -> Array:
        rows = [skipped + axis for axis in self.layout.rows.get(var, ())]
        return jnp.moveaxis(array, range(skipped, skipped + len(rows)), rows)


def _stage(loop: Loop, operands: Sequence[Array]) -> list[Array]:
    with requests.asking(Ask.DERIVED):
        return loop.scanned(operands)


def _on_any_shard(equation: Equation, operands: list[Array]) -> Sequence[Array]:
    """The body was traced with the types of a mesh, and the kernel's step is traced without."""
    if equation.primitive.name in ("pvary", "reshard", "sharding_constraint"):
        return operands
    settings = {
        k: None if k in ("sharding", "out_sharding") else a for k, a in equation.params.items()
    }
    if not sharded_types.explicit_mesh_of(var.aval for var in equation.outvars):
        return jaxprs.bind(equation, sharded_types.vary_together(operands))
    with sharded_types.no_explicit_mesh():
        return jaxprs.bind(equation.replace(params=settings), operands)
