"""What a back end is, and what it is asked to do."""

import abc
import dataclasses
import math
from typing import Any, NamedTuple, Protocol

import jax

from jseq._src.core.checks import Shape
from jseq._src.core.operands import Outputs

EXPORTED = "a program made by jax.export must run without jseq"


class Spec(Protocol):
    """What is static about a layer. specs.py has the two kinds."""

    @property
    def reversed(self) -> tuple[bool, ...]:
        """For each direction, whether it runs from the last step to the first."""

    @property
    def backends(self) -> tuple["Backend", ...]:
        """The back ends that may run it, in order. With none, the definition runs by itself."""

    def on_scan(self, layer: Any) -> tuple[Any, Any]:
        """The definition's `y` and final state."""

    def output_types(self, layer: Any, members: Shape, taped: bool = True) -> Outputs:
        """The shapes and dtypes of a forward pass's results. A tape may take time to work out."""

    def whole_tape(self, members: Shape) -> Any:
        """A `Wanted` for each array of the tape."""

    def is_tied_to_its_batch(self, differentiated: bool) -> bool:
        """Whether it runs only on as many rows as it was traced with, and so not on a shard."""


def are_named(backends: tuple["Backend", ...]) -> bool:
    """Whether the caller asked for a kernel, and so wants an error rather than the scan."""
    return all(backend.platform for backend in backends)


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

    spec: Any  # a `Spec` of the kind that the back end runs
    layer: Any  # its shapes and dtypes
    members: Shape
    wanted: Any  # `Outputs` of a forward pass, or the gradients of a backward pass as operands
    platforms: tuple[str, ...]
    # Why the program can hold nothing but XLA's own operations, if that is so.
    portable_because: str | None = None
    constant: Any = None  # like `layer`: whether each array is the same in every call

    @property
    def is_named(self) -> bool:
        return are_named(self.spec.backends)

    @property
    def is_backward(self) -> bool:
        return not isinstance(self.wanted, Outputs)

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
    """A way to run one kind of layer: the standard LSTM and GRU, or traced steps.

    All write and read one tape, so the two passes need not run on the same back end. Each pass
    returns at least what `job.wanted` asks for, in any float dtype, and a gradient may still have
    the members' axes that it is to be summed over.
    """

    # JAX's name for the platform of a kernel. None is the scan's, which runs on all.
    platform: str | None

    @property
    def for_traced_steps(self) -> "Backend | None":
        """The back end that runs traced steps on the same platform, if there is one."""
        return None

    def refuses(self, job: Job) -> str | None:
        """Why it cannot do the job or, unless it is named, would be slower than the scan."""
        return None

    @abc.abstractmethod
    def forward(self, job: Job, layer: Any) -> Outputs: ...

    @abc.abstractmethod
    def backward(self, job: Job, layer: Any, tape: Any, cotangents: Outputs) -> Any: ...


def gradient_types(layer: Any, members: Shape) -> Any:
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
