"""One layer's arrays, by field. None is an absent feature, or zeros."""

from typing import Any, NamedTuple

from jseq._src.core.cells import Weights


class Flags(NamedTuple):
    """Booleans `[T, *batch]`. None means that every step is real, or that none opens an episode."""

    mask: Any = None
    resets: Any = None


class Layer(NamedTuple):
    """What goes into a layer of built-in cells. Its tangents and gradients are such trees too."""

    cells: tuple[Any, ...]  # the `Weights` of each direction
    x: Any  # [T, *batch, I], in the dtype that y will have
    state: tuple[Any, ...]  # each [D, *batch, H], in the dtype of the arithmetic
    flags: Flags = Flags()
    keep: Any = None  # [D, *batch, H], the scaled masks of recurrent dropout
    packed: tuple[Weights, ...] | None = None  # the matrices again, packed or `Quantized`
    reset_state: tuple[Any, ...] | None = None  # each [D, H], in the dtype of the arithmetic

    @property
    def first_x(self) -> Any:
        return self.x

    @property
    def weights(self) -> Any:
        """The arrays that have no rows."""
        return self.cells, self.packed, self.reset_state

    def without_caches(self) -> "Layer":
        return self._replace(packed=None)


class StepLayer(NamedTuple):
    """The same for a traced step. Behind the primitives, each tree but `cells` is a flat tuple."""

    cells: tuple[Any, ...]  # for each direction, the arrays that its step reads or is given
    x: Any  # each [T, *batch, width]
    state: Any  # each [D, *batch, width]
    flags: Flags = Flags()
    keep: Any = ()  # each [D, *batch, width], the same at every step
    reset_state: Any = None  # each [D, width]
    packed: tuple[Weights, ...] | None = None  # as in a `Layer`, if the steps are a built-in cell's

    @property
    def first_x(self) -> Any:
        return self.x[0]

    @property
    def weights(self) -> Any:
        return self.cells, self.packed, self.reset_state

    def without_caches(self) -> "StepLayer":
        return self._replace(packed=None)


Operands = Layer | StepLayer


class Tape(NamedTuple):
    """What one direction of a standard cell leaves for its derivative, at each real step.

    Each is the bits of some float32 planes of width H: integers, so that JAX neither
    differentiates them nor looks for NaN at the masked steps.
    """

    gates: Any  # [T, *batch, 4*H]
    # [T, *batch, H or 2*H], the state before the step. It follows from the gates, so where a back
    # end works it out instead, XLA never makes it.
    states: Any


class Outputs(NamedTuple):
    y: Any  # [T, *batch, D*H]
    state: tuple[Any, ...]
    # For each direction a `Tape`, or for a traced step one such array.
    tape: tuple[Any, ...] | None = None
