"""The forms in which a standard cell's matrices reach a layer: plain, packed, in int8, or twice."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jseq._src.core.cells import Weights
from jseq._src.core.packing import MATRICES, unpack
from jseq._src.core.quantization import Quantized, dequantize


class Twice(NamedTuple):
    plain: Any
    packed: Any


def is_quantized(cell: Mapping[str, Any]) -> bool:
    return isinstance(cell["kernel"], Quantized)


def is_packed(cell: Mapping[str, Any]) -> bool:
    return is_quantized(cell) or np.ndim(cell["kernel"]) >= 4


def plain_and_packed(cell: Mapping[str, Any]) -> tuple[Weights, Weights | None]:
    """The cell, and its matrices as the CPU kernel takes them. XLA drops whichever is not read."""
    if is_quantized(cell):
        cell = jax.lax.stop_gradient(dict(cell))
    given = Weights(**cell)
    matrices = [cell[name] for name in MATRICES]
    if isinstance(given.kernel, Twice):
        plain, matrices = [m.plain for m in matrices], [m.packed for m in matrices]
    elif is_quantized(cell):
        plain = [dequantize(m, len(given.recurrent_kernel.rows)) for m in matrices]
    elif is_packed(cell):
        plain = [unpack(m, given.recurrent_kernel.shape[2]) for m in matrices]
    else:
        return given, None
    return given._replace(kernel=plain[0], recurrent_kernel=plain[1]), Weights(*matrices)
