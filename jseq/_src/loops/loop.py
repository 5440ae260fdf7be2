"""A scan's body and settings."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
from jax import Array, lax
from jax.core import ShapedArray

from jseq._src.backends import costs
from jseq._src.jax_utils import jaxprs, primitives
from jseq._src.jax_utils.jaxpr_types import Atom, Body, Equation
from jseq._src.jax_utils.jaxprs import Item


@dataclasses.dataclass(frozen=True, eq=False)
class Loop:
    """It takes the constants, the first carry and xs, and gives the last carry and ys."""

    body: Body
    constant_count: int
    carry_count: int
    length: int
    reverse: bool

    @property
    def constants(self) -> list[Atom]:
        return self.body.invars[: self.constant_count]

    @property
    def carry(self) -> list[Atom]:
        return self.body.invars[self.constant_count :][: self.carry_count]

    @property
    def xs(self) -> list[Atom]:
        return self.body.invars[self.constant_count + self.carry_count :]

    @property
    def updates(self) -> dict[Atom, Atom]:
        """For each variable of the carry, its next value."""
        return dict(zip(self.carry, self.body.outvars, strict=False))

    @property
    def ys(self) -> list[Atom]:
        return self.body.outvars[self.carry_count :]

    @functools.cached_property
    def varying(self) -> set[Atom]:
        """The variables that may differ from step to step."""
        return jaxprs.computed_from(self.body, self.body.invars[self.constant_count :])

    @functools.cached_property
    def work(self) -> costs.XlaWork:
        return costs.work_in(self.body, self.body.invars[self.constant_count :])

    def cone_of(self, carry: Sequence[Atom]) -> set[Atom]:
        """The variables that this part of the carry depends on, over any number of steps."""
        return jaxprs.needed_over_steps(self.body, carry, self.updates)

    def cut(self, operands: Sequence[Item]) -> list[list[Item]]:
        return jaxprs.cut(operands, self.constant_count, self.carry_count)

    @property
    def operand_types(self) -> list[ShapedArray]:
        types = [var.aval for var in self.body.invars]
        return jaxprs.stacked(types, self.constant_count + self.carry_count, self.length)

    def scanned(self, operands: Sequence[Array]) -> list[Array]:
        constants, first, xs = self.cut(operands)

        def step(carry: list[Array], x: list[Array]) -> tuple[list[Array], list[Array]]:
            results = jaxprs.evaluated(self.body, [*constants, *carry, *x])
            return results[: self.carry_count], results[self.carry_count :]

        length = len(xs[0]) if xs else self.length
        last, ys = lax.scan(step, first, xs, length=length, reverse=self.reverse)
        return [*last, *ys]

    def mapped(self, operands: Sequence[Array]) -> list[Array]:
        """All steps at once, for a loop with no carry."""
        constants, _, xs = self.cut(operands)
        # XLA would take seconds to work out all the draws of constant keys while it compiles.
        xs = [a if jaxprs.is_differentiable(a) else lax.optimization_barrier(a) for a in xs]
        step = functools.partial(jaxprs.evaluated, self.body, apply=_drawing_flat)
        return jax.vmap(lambda x: step([*constants, *x]), axis_size=self.length)(xs)


def _drawing_flat(equation: Equation, operands: list[Array]) -> Sequence[Array]:
    """Bits depend only on their count. With short axes, XLA's code for them is long and slow."""
    is_plain = primitives.is_listed(equation) and equation.params.get("out_sharding") is None
    if equation.primitive.name != "random_bits" or not is_plain:
        return jaxprs.bind(equation, operands)
    flat = equation.params | {"shape": (math.prod(equation.params["shape"]),)}
    streams = jaxprs.bind(equation.replace(params=flat), operands)
    return [bits.reshape(equation.outvars[0].aval.shape) for bits in streams]
