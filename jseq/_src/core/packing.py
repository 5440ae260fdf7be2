"""Matrices cut into the strips that the CPU kernel multiplies by: `[G, strips, rows, 16]`."""

from collections.abc import Container
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jseq._src.core.checks import Shape
from jseq._src.core.dtypes import HALF

MATRICES = ("kernel", "recurrent_kernel")
STRIP = 16  # must agree with backends/cpu/csrc/kernel_api.h; the handler checks it
DTYPES = (np.dtype(np.float32), *HALF)  # in which the kernel takes them

# Up to this many steps of single rows, unpacking would cost more than any padding does.
SHORT_CALL = 256


def packed_shape(rows: int, gates: int, hidden: int) -> Shape:
    return gates, -(-hidden // STRIP), rows, STRIP


def gates_in(cell: Container[str], gates: int) -> dict[str, int]:
    """For each of the cell's matrices."""
    return dict.fromkeys(MATRICES, gates) | ({"projection": 1} if "projection" in cell else {})


def pays(hidden: int, row_steps: int) -> bool:
    """The kernel also multiplies by the zeros that pad each gate's last strip."""
    return 16 * (-hidden % STRIP) <= hidden or row_steps <= SHORT_CALL


def pack(matrix: Any, gates: int) -> Any:
    """A NumPy array is packed by NumPy, even while a program is being traced."""
    xp = np if isinstance(matrix, np.ndarray) else jnp
    by_gate = matrix.reshape(len(matrix), gates, -1)
    padded = xp.pad(by_gate, ((0, 0), (0, 0), (0, -by_gate.shape[-1] % STRIP)))
    return padded.reshape(len(matrix), gates, -1, STRIP).transpose(1, 2, 0, 3)


def unpack(matrix: Array, hidden: int) -> Array:
    gates, _, rows, _ = matrix.shape
    return matrix.transpose(2, 0, 1, 3).reshape(rows, gates, -1)[..., :hidden].reshape(rows, -1)
