"""MegEngine's flat weight buffer."""

import operator
from collections.abc import Mapping
from typing import Any

import numpy as np

from jseq._src.core.params import cell_name
from jseq.convert.common.arrays import GATE_ORDER, as_weight, group_by_module, make_cell
from jseq.convert.common.draft import Draft
from jseq.convert.common.found import Found, refusal
from jseq.convert.imported import Imported

_BUFFER = "_flatten_weights"


def from_megengine(
    flat: Any,
    *,
    input_size: int,
    hidden_size: int,
    num_layers: int = 1,
    bidirectional: bool = False,
    use_bias: bool = True,
    nonlinearity: str | None = None,
) -> Imported:
    """Imports a MegEngine `LSTM` or `RNN`. Its cells have PyTorch's names: use `from_torch`.

    Args:
      flat: The module's `_flatten_weights`, [G*H, n] or [L, G*H, n]. Only its order in memory
        counts. The `cells.*` entries of the state dict are not what the module runs.
      input_size, hidden_size, num_layers, bidirectional, use_bias: As the module was built.
      nonlinearity: None for an LSTM; "tanh", "relu" or "identity" for an RNN.

    >>> import numpy as np, jseq
    >>> jseq.convert.from_megengine(np.ones((12, 12)), input_size=7, hidden_size=3)
    <Imported lstm 7 -> 3>
    """
    sizes = {"input_size": input_size, "hidden_size": hidden_size, "num_layers": num_layers}
    for name, size in sizes.items():
        if not hasattr(size, "__index__") or operator.index(size) < 1:
            raise ValueError(f"{name} must be a positive integer, got {size!r}")
    if isinstance(flat, Mapping):
        raise TypeError(f"flat must be an array, got a mapping: pass its {_BUFFER!r}")
    labelled = as_weight(flat, "flat")
    kind = "lstm" if nonlinearity is None else "rnn"
    width = len(GATE_ORDER[kind]) * hidden_size
    directions = 2 if bidirectional else 1
    inputs = input_size + (num_layers - 1) * directions * hidden_size
    expected = directions * width * (inputs + num_layers * (hidden_size + 2 * bool(use_bias)))
    if labelled.size != expected or (labelled.ndim > 1 and labelled.shape[-2] != width):
        raise ValueError(
            f"flat has shape {list(labelled.shape)}, but an {kind.upper()} of these sizes has "
            f"{expected} weights in {width} rows"
            + ("; a plain RNN needs nonlinearity" if kind == "lstm" else "")
        )
    rest, params = labelled.ravel(), {}
    for layer in range(num_layers):
        columns = [directions * hidden_size if layer else input_size, hidden_size]
        ends = np.cumsum(columns + [1, 1] * bool(use_bias)) * width
        for direction in range(directions):
            kernel, recurrent, *biases, rest = np.split(rest, ends)
            params[cell_name(layer, direction)] = make_cell(
                kind, kernel.reshape(width, -1).T, recurrent.reshape(width, -1).T, *biases
            )
    return Draft(kind, params).finish(nonlinearity=nonlinearity)


def find_megengine(arrays: Mapping[str, Any]) -> Found:
    reason = f"MegEngine's {_BUFFER} does not record its sizes: pass it to from_megengine"
    return dict.fromkeys(group_by_module(arrays, _BUFFER), refusal(reason))
