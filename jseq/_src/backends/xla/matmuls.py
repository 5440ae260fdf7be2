"""The products over all steps at once, which XLA makes before and after a recurrence."""

import string
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jseq._src.backends.interface import Wanted
from jseq._src.core.cells import GATE_PLANES, Equations, Planes, Sums, Weights
from jseq._src.core.checks import Shape
from jseq._src.core.dtypes import cast
from jseq._src.core.operands import Layer, Tape


def planes_of(tape: Tape) -> Planes:
    hidden = tape.gates.shape[-1] // GATE_PLANES
    floats = [lax.bitcast_convert_type(a, np.float32) for a in tape]
    return tuple(plane for a in floats for plane in jnp.split(a, a.shape[-1] // hidden, axis=-1))


def tape_of(planes: Planes) -> Tape:
    parts = planes[:GATE_PLANES], planes[GATE_PLANES:]
    return Tape(*(lax.bitcast_convert_type(jnp.concatenate(a, -1), np.uint32) for a in parts))


def real_only(array: Array, mask: Array | None) -> Array:
    """Zeros at the masked steps of `[*members, T, *batch, width]`, where anything may stand."""
    return array if mask is None else jnp.where(mask[..., None], array, 0)


def _apart(x: Array, cell: Weights) -> Array:
    """A direction's own `x`. XLA would merge the directions' products, and then copy the halves."""
    return lax.optimization_barrier((x, cell.kernel))[0]


class Products(NamedTuple):
    """Products for an ensemble. In their formulas, `*` stands for the axes of time and batch."""

    equations: Equations
    members: Shape

    def of_input(self, cell: Weights, x: Array) -> Array:
        """`x W`, in the dtype of the operands."""
        wanted = Wanted(self.members)
        return self._contract(
            "*i,ig->*g", wanted, _apart(x, cell), cell.kernel, self.equations.half
        )

    def gradients(
        self, wanted: Layer, layer: Layer, tape: Sequence[Tape], d_sums: Sequence[Sums]
    ) -> Layer:
        """The gradients of the weights and `x`, from the cotangents of each direction's sums."""
        parts = (
            self.of_cell(want, wanted.x, cell, layer.x, layer.flags.mask, rows, d)
            for want, cell, rows, d in zip(wanted.cells, layer.cells, tape, d_sums, strict=True)
        )
        cells, dx = zip(*parts, strict=True)
        return Layer(cells, wanted.x and sum(dx[1:], dx[0]), ())

    def of_cell(
        self,
        wanted: Weights,
        wanted_x: Wanted | None,
        cell: Weights,
        x: Array,
        mask: Array | None,
        tape: Tape,
        d_sums: Sums,
    ) -> tuple[Weights, Array | None]:
        """One direction's part of `gradients`."""
        hidden, (d_input, d_fed) = cell.recurrent_kernel.shape[-2], d_sums
        d_fed = d_input if d_fed is None else d_fed
        h = planes_of(tape)[GATE_PLANES]
        d_cell = Weights(
            self._contract("*i,*g->ig", wanted.kernel, _apart(real_only(x, mask), cell), d_input),
            self._contract("*i,*g->ig", wanted.recurrent_kernel, real_only(h, mask), d_fed),
            self._total(wanted.bias, d_input),
            self._total(wanted.candidate_bias, d_fed[..., -hidden:]),
        )
        return d_cell, self._contract("*g,ig->*i", wanted_x, d_input, cell.kernel)

    def _total(self, wanted: Wanted | None, a: Array) -> Array | None:
        return a.sum(range(len(self.members), a.ndim - 1), np.float32) if wanted else None

    def _contract(
        self, formula: str, wanted: Wanted | None, a: Array, b: Array, dtype: Any = None
    ) -> Any:
        """Members that share the result are summed in the product, and not after it."""
        if wanted is None:
            return None
        rank, letters = len(self.members), string.ascii_uppercase[: a.ndim - 1]
        members, (left, right, result) = letters[:rank], formula.replace("->", ",").split(",")
        kept = "".join(name for name, n in zip(members, wanted.members, strict=False) if n != 1)
        product = jnp.einsum(
            f"{members}{left},{members}{right}->{kept}{result}".replace("*", letters[rank:]),
            *cast((a, b), self.equations.half or np.float32),
            precision=self.equations.precision,
            preferred_element_type=dtype or np.float32,
        )
        return lax.expand_dims(product, [n for n, name in enumerate(members) if name not in kept])
