"""What the primitives compute, by JAX's derivatives of the scan: to any order, on any device."""

from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from jseq._src.backends.ensemble import over_members, spread, summed_to
from jseq._src.backends.interface import Spec, Wanted, overlaid, selected
from jseq._src.core.checks import Shape
from jseq._src.core.operands import Operands, Outputs


class Asked(Protocol):
    @property
    def spec(self) -> Spec: ...
    @property
    def members(self) -> Shape: ...
    @property
    def wanted(self) -> Any: ...


def outputs(asked: Asked, layer: Operands) -> Outputs:
    return Outputs(*over_members(asked.spec.on_scan, asked.members)(layer))


def outputs_by_rules(asked: Asked, layer: Operands) -> Outputs:
    """As a derivative computes them: by a `custom_vjp`'s forward rule, say, not its function."""
    return jax.vjp(lambda layer: outputs(asked, layer), layer)[0]


def tangent(asked: Asked, layer: Operands, tangents: Operands) -> Outputs:
    def function(part: Operands) -> Outputs:
        return outputs(asked, overlaid(layer, part))

    def spread_to(a: Array, other: Array) -> Array:
        return jnp.broadcast_to(a, jnp.broadcast_shapes(a.shape, other.shape))

    primals = jax.tree.map(spread_to, selected(tangents, layer), tangents)
    return jax.jvp(function, (primals,), (jax.tree.map(spread_to, tangents, primals),))[1]


def gradients(asked: Asked, layer: Operands, cotangents: Outputs) -> Any:
    cotangents = cotangents._replace(tape=None)

    def function(part: Operands) -> Outputs:
        return selected(cotangents, outputs(asked, overlaid(layer, part)))

    def fit(want: Wanted, a: Array) -> Array:
        return spread(a, jnp.broadcast_shapes(want.members, a.shape[: len(want.members)]))

    part = jax.tree.map(fit, asked.wanted, selected(asked.wanted, layer))
    (grads,) = jax.vjp(function, part)[1](
        jax.tree.map(lambda a: spread(a, asked.members), cotangents)
    )
    return jax.tree.map(lambda want, a: summed_to(a, want.members), asked.wanted, grads)
