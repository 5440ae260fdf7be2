"""What is static about a layer: of standard cells, or of any traced step."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from jseq._src.backends.interface import Backend, Wanted
from jseq._src.core.cells import GATE_PLANES, Equations
from jseq._src.core.checks import Shape
from jseq._src.core.dtypes import cast
from jseq._src.core.operands import Layer, Outputs, StepLayer, Tape
from jseq._src.jax_utils import sharded_types
from jseq._src.reference.built_in_layer import scan_layer
from jseq._src.reference.directed import of_direction, run_directions
from jseq._src.reference.own_step import scan_step
from jseq._src.rowir.traced_step import TracedStep


class CellSpec(NamedTuple):
    """A `Spec` of built-in cells, whose operands are a `Layer`."""

    equations: Equations
    reversed: tuple[bool, ...]
    backends: tuple[Backend, ...]

    def on_scan(self, layer: Layer) -> tuple[Any, Any]:
        return scan_layer(self.equations, self.reversed, layer)

    def output_types(self, layer: Layer, members: Shape, taped: bool = True) -> Outputs:
        (steps, *batch, _), directions = layer.x.shape[len(members) :], len(self.reversed)
        hidden, states = layer.cells[0].recurrent_kernel.shape[-2], len(self.equations.kind.state)
        planes = (
            _type(members, steps, *batch, n * hidden, dtype=np.uint32)
            for n in (GATE_PLANES, states)
        )
        return Outputs(
            _type(members, steps, *batch, directions * hidden, dtype=layer.x.dtype),
            (_type(members, directions, *batch, hidden, dtype=np.float32),) * states,
            (Tape(*planes),) * directions,
        )

    def whole_tape(self, members: Shape) -> Any:
        return (Tape(Wanted(members), Wanted(members)),) * len(self.reversed)

    def is_tied_to_its_batch(self, differentiated: bool) -> bool:
        return False


class StepSpec(NamedTuple):
    """A `Spec` of any step that the row compiler has read, whose operands are a `StepLayer`."""

    steps: tuple[TracedStep, ...]  # for each direction
    reversed: tuple[bool, ...]
    backends: tuple[Backend, ...]
    varying_steps: tuple[TracedStep, ...] = ()  # the same, with the types of a `shard_map`
    # If the steps are a built-in cell's, which has a faster scan than any step.
    equations: Equations | None = None
    is_chosen: bool = False  # whether the cost model has already picked the kernel for these sizes

    def on_scan(self, layer: StepLayer) -> tuple[Any, Any]:
        if self.equations:
            cells, keep = tuple(cell for _, cell in layer.cells), next(iter(layer.keep), None)
            plain = Layer(
                cells, layer.x[0], layer.state, layer.flags, keep, None, layer.reset_state
            )
            y, state = scan_layer(self.equations, self.reversed, plain)
            return (cast(y, np.float32),), state
        varies = sharded_types.varying_axes(jax.typeof(layer.first_x))
        steps = self.varying_steps if varies else self.steps

        def run(direction: int, state: Any) -> tuple[Any, Any]:
            traced, fixed = steps[direction], jax.tree.leaves(layer.cells[direction])
            keep, reset_state = of_direction((layer.keep, layer.reset_state), direction)
            function = functools.partial(traced.program, [], fixed)
            for _ in range(layer.first_x.ndim - 2 - len(traced.batch)):  # those that `vmap` added
                function = jax.vmap(function)

            def step(x_t: Any, state: Any) -> Any:
                return tuple(map(tuple, function(keep, x_t, state)))

            reverse = self.reversed[direction]
            return scan_step(step, layer.x, state, layer.flags, reverse, reset_state)

        return run_directions(run, len(steps), layer.state)

    def output_types(self, layer: StepLayer, members: Shape, taped: bool = True) -> Outputs:
        times, directions = layer.first_x.shape[len(members) : -1], len(self.reversed)
        tapes = (_type(members, *times, step.tape_width, dtype=np.uint32) for step in self.steps)
        return Outputs(
            tuple(
                _type(members, *times, directions * y.shape[-1], dtype=y.dtype)
                for y in self.steps[0].y_types
            ),
            tuple(_type(members, *a.shape[len(members) :], dtype=a.dtype) for a in layer.state),
            tuple(tapes) if taped else None,
        )

    def whole_tape(self, members: Shape) -> Any:
        return (Wanted(members),) * len(self.reversed)

    def is_tied_to_its_batch(self, differentiated: bool) -> bool:
        return any(step.is_tied_to_its_batch(differentiated) for step in self.steps)


def _type(members: Shape, *shape: int, dtype: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((*members, *shape), dtype)
