"""Matrices in 8 bits, laid out for the CPU kernel's integer dot products.

Element (k, j) stands for an integer times the scales of row k and of column j. The kernel
multiplies `x` by the rows' scales before it rounds it, so the units of a feature do not matter.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jseq._src.core import packing

# These must agree with backends/cpu/csrc/kernel_api.h.
ZERO = 128  # added to each integer, since x86 multiplies unsigned bytes by signed ones
MOST_ROWS = 1 << 16
_QUAD = 4  # rows in one dot product


class Quantized(NamedTuple):
    integers: Any  # [G, strips, rows / 4, 16, 4]
    columns: Any  # [G, strips, 2, 16]: their scales, and the sums of their integers
    rows: Any  # their scales


def quantized_types(rows: int, gates: int, hidden: int) -> Quantized:
    _, strips, _, width = packing.packed_shape(rows, gates, hidden)
    return Quantized(
        jax.ShapeDtypeStruct((gates, strips, -(-rows // _QUAD), width, _QUAD), np.uint8),
        jax.ShapeDtypeStruct((gates, strips, 2, width), np.float32),
        jax.ShapeDtypeStruct((rows,), np.float32),
    )


@functools.partial(jax.jit, static_argnums=1)
def quantize(matrix: Array, gates: int) -> Quantized:
    matrix = jax.lax.stop_gradient(matrix.astype(np.float32))
    rows = _row_scales(abs(matrix))
    strips = packing.pack(_divided(matrix, rows[:, None]), gates)
    scales = abs(strips).max(2, keepdims=True) / 127
    integers = jnp.round(_divided(strips, scales))
    columns = jnp.concatenate([scales, integers.sum(2, keepdims=True)], 2)
    padded = jnp.pad(integers, ((0, 0), (0, 0), (0, -len(matrix) % _QUAD), (0, 0)))
    quads = padded.reshape(*padded.shape[:2], -1, _QUAD, packing.STRIP).swapaxes(3, 4)
    return Quantized((quads + ZERO).astype(np.uint8), columns, rows)


def dequantize(matrix: Quantized, hidden: int) -> Array:
    quads = matrix.integers.astype(np.float32) - ZERO
    strips = quads.swapaxes(3, 4).reshape(*quads.shape[:2], -1, packing.STRIP)
    scaled = strips[:, :, : len(matrix.rows)] * matrix.columns[:, :, :1]
    return packing.unpack(scaled, hidden) * matrix.rows[:, None]


def _row_scales(sizes: Array) -> Array:
    def typical(a: Array) -> Array:  # The mean alone would blow up the few weights of a pruned row.
        return jnp.maximum(a.mean(1), a.max(1) / 16)

    # A large column has a scale of its own. In the rows' it would cost every other column its bits.
    # Evening out those under four times the usual size made trained networks less accurate.
    columns = _divided(sizes, typical(sizes)[:, None]).mean(0)
    return typical(sizes / jnp.maximum(columns / 4, 1))


def _divided(values: Array, scales: Array) -> Array:
    """A scale is zero only where its values are. One that is NaN stays so, and reaches `y`."""
    return values / jnp.where(scales == 0, 1, scales)
