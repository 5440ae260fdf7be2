"""The parts of a jaxpr that jseq uses, for mypy. In JAX's own types, values have no shape."""

from collections.abc import Sequence
from typing import Any, Protocol, Self

from jax import Array
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, DebugInfo, Jaxpr, Primitive

Parameters = dict[str, Any]  # of an equation


class Atom(Protocol):
    """A variable or a literal."""

    @property
    def aval(self) -> ShapedArray: ...


class Constant(Atom, Protocol):
    """A literal."""

    val: Array


class Equation(Protocol):
    primitive: Primitive
    invars: list[Atom]
    outvars: list[Atom]
    params: Parameters
    effects: frozenset[object]

    def replace(self, **fields: object) -> Self: ...


class Body(Protocol):
    """An open jaxpr."""

    constvars: list[Atom]
    invars: list[Atom]
    outvars: list[Atom]
    eqns: Sequence[Equation]
    effects: frozenset[object]
    debug_info: DebugInfo

    def replace(self, **fields: object) -> Self: ...


OpenOrClosed = Body | Jaxpr | ClosedJaxpr
