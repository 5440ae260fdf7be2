"""Matrices cut into the strips that the CPU kernel multiplies by: `[G, strips, rows, 16]`."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from jseq._src.core.cells import Weights
from jseq._src.core.checks import Shape

MATRICES = ("kernel", "recurrent_kernel")
STRIP = 16  # must agree with backends/cpu/csrc/kernel_api.h; the handler checks it


def packed_shape(rows: int, gates: int, hidden: int) -> Shape:
    return gates, -(-hidden // STRIP), rows, STRIP


@functools.partial(jax.jit, static_argnums=1)
def pack(matrix: Array, gates: int) -> Array:
    by_gate = matrix.reshape(len(matrix), gates, -1)
    filled = jnp.pad(by_gate, ((0, 0), (0, 0), (0, -by_gate.shape[-1] % STRIP)))
    return jnp.moveaxis(filled.reshape(len(matrix), gates, -1, STRIP), 0, 2)


def is_packed(cell: Weights) -> bool:
    return cell.kernel.ndim == 4


def unpacked(cell: Weights) -> Weights:
    hidden = cell.recurrent_kernel.shape[2]

    def unpack(matrix: Array) -> Array:
        gates, _, rows, _ = matrix.shape
        return jnp.moveaxis(matrix, 2, 0).reshape(rows, gates, -1)[..., :hidden].reshape(rows, -1)

    return Weights(unpack(cell.kernel), unpack(cell.recurrent_kernel), *cell[2:])
