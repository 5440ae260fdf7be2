"""The forms in which a built-in cell's matrices reach a layer: plain, packed, in int8, or twice."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jseq._src.core.cells import Weights
from jseq._src.core.packing import MATRICES, gates_in, unpack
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
    forms = {name: cell[name] for name in gates_in(cell, 1)}
    if isinstance(cell["kernel"], Twice):
        plain, forms = ({name: both[n] for name, both in forms.items()} for n in (0, 1))
    elif is_packed(cell):
        rows = {
            k: len(m.rows) if isinstance(m, Quantized) else m.shape[2] for k, m in forms.items()
        }
        fed = rows["recurrent_kernel"]  # the width of h
        hidden = rows.get("projection", fed)
        plain = {
            name: (dequantize if isinstance(m, Quantized) else unpack)(
                m, hidden if name in MATRICES else fed
            )
            for name, m in forms.items()
        }
    else:
        return Weights(**cell), None
    return Weights(**{**cell, **plain}), Weights(**forms)
