"""What a back end is, and what it is asked to do."""

import abc
import dataclasses
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from jseq._src.core.cells import GATE_PLANES
from jseq._src.core.checks import Shape
from jseq._src.core.operands import Layer, Outputs, Tape
from jseq._src.rowir.traced_step import TracedStep

EXPORTED = "a program made by jax.export must run without jseq"


class Spec(NamedTuple):
    """What is static about a layer."""

    equations: Any  # the `Equations`, or None if they are not all that a traced step computes
    # For each direction, whether it runs from the last step to the first.
    reversed: tuple[bool, ...]
    # Those that may run it, in order. With none it is the scan's definition, outside any primitive.
    backends: tuple["Backend", ...]
    # For each direction, unless the cell is the standard LSTM or GRU. A cell's parameters are then
    # the arrays that its step reads and those that it is given, and `x`, `keep` and `y` are tuples.
    steps: tuple[TracedStep, ...] = ()
    varying_steps: tuple[TracedStep, ...] = ()  # the same, with the types of a `shard_map`

    @property
    def named(self) -> bool:
        """Whether the caller asked for a kernel, and so wants an error rather than the scan."""
        return all(backend.platform for backend in self.backends)


@dataclasses.dataclass(frozen=True)
class Wanted:
    """Stands for a result in a tree of results, where None is one that nobody uses."""

    # Its leading axes. Along one of size 1, a gradient is the sum over the ensemble's members.
    members: Shape = ()


class Job(NamedTuple):
    """One pass over a layer, in a program that is being lowered.

    Every array has leading axes for an ensemble of separate layers, one for each `vmap` that could
    not join the batch. Such an axis has size 1 where the members share the array.
    """

    spec: Spec
    layer: Layer  # its shapes and dtypes
    members: Shape
    wanted: Any  # `Outputs` of a forward pass, or the gradients of a backward pass as a `Layer`
    platforms: tuple[str, ...]
    # Why the program can hold nothing but XLA's own operations, if that is so.
    portable_because: str | None = None

    @property
    def is_backward(self) -> bool:
        return isinstance(self.wanted, Layer)

    @property
    def is_taped(self) -> bool:
        return self.is_backward or bool(jax.tree.leaves(self.wanted.tape))

    @property
    def steps(self) -> int:
        return self.layer.first_x.shape[len(self.members)]

    @property
    def batch(self) -> Shape:
        return self.layer.first_x.shape[len(self.members) + 1 : -1]

    @property
    def rows(self) -> int:
        return math.prod(self.batch)

    @property
    def hidden(self) -> int:
        return self.layer.cells[0].recurrent_kernel.shape[-2]


class Backend(abc.ABC):
    """A way to run the standard LSTM and GRU, and perhaps any traced step.

    All write and read one tape, so the two passes need not run on the same back end. Each pass
    returns at least what `job.wanted` asks for, in any float dtype, and a gradient may still have
    the members' axes that it is to be summed over.
    """

    # JAX's name for the platform of a kernel. None is the scan's, which runs on all.
    platform: str | None
    interprets = False  # whether it runs traced steps

    @abc.abstractmethod
    def refuses(self, job: Job) -> str | None:
        """Why it cannot do the job or, unless it is named, would be slower than the scan."""

    @abc.abstractmethod
    def forward(self, job: Job, layer: Layer) -> Outputs: ...

    @abc.abstractmethod
    def backward(self, job: Job, layer: Layer, tape: Any, cotangents: Outputs) -> Layer: ...


def output_types(spec: Spec, layer: Layer, members: Shape, taped: bool = True) -> Outputs:
    """The shapes and dtypes of a forward pass's results. A step's tape takes time to work out."""
    (steps, *batch, _), directions = layer.first_x.shape[len(members) :], len(spec.reversed)

    def array(*shape: int, dtype: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((*members, *shape), dtype)

    if spec.steps:
        return Outputs(
            tuple(
                array(steps, *batch, directions * n, dtype=np.float32)
                for n in spec.steps[0].y_widths
            ),
            tuple(array(*leaf.shape[len(members) :], dtype=np.float32) for leaf in layer.state),
            tuple(array(steps, *batch, step.tape_width, dtype=np.uint32) for step in spec.steps)
            if taped
            else None,
        )
    hidden, kind = layer.cells[0].recurrent_kernel.shape[-2], spec.equations.kind
    planes = GATE_PLANES, len(kind.state)
    return Outputs(
        array(steps, *batch, directions * hidden, dtype=layer.x.dtype),
        (array(directions, *batch, hidden, dtype=np.float32),) * len(kind.state),
        (Tape(*(array(steps, *batch, n * hidden, dtype=np.uint32) for n in planes)),) * directions,
    )


def gradient_types(spec: Spec, layer: Layer, members: Shape) -> Layer:
    """The shapes and dtypes of every member's gradients."""
    return jax.tree.map(
        lambda a: jax.ShapeDtypeStruct((*members, *a.shape[len(members) :]), a.dtype), layer
    )


def selected(wanted: Any, tree: Any) -> Any:
    """`tree`, with None wherever `wanted` has it."""
    return jax.tree.map(
        lambda want, part: None if want is None else part, wanted, tree, is_leaf=lambda a: a is None
    )


def overlaid(tree: Any, part: Any) -> Any:
    """`tree`, with the leaves that `part` has."""
    return jax.tree.map(
        lambda new, old: old if new is None else new, part, tree, is_leaf=lambda a: a is None
    )
