"""Export to a PyTorch state_dict."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jseq._src.core.params import FlaxLayer
from jseq.convert.common.activations import describe, onnx_form
from jseq.convert.common.arrays import GATE_ORDER, split_bias
from jseq.convert.common.export import prepare


def to_torch(params: Mapping[str, Any] | FlaxLayer, **options: Any) -> dict[str, np.ndarray]:
    """Exports parameters as the state_dict of a PyTorch `LSTM`, `GRU` or `RNN`.

    Args:
      params: A jseq parameter tree, or a layer of `jseq.nnx`, which brings its own options.
      **options: Those that the layer runs with. Any that PyTorch cannot hold is refused by name.
        A ReLU RNN is exported, but its module must be built with `nonlinearity="relu"`.

    Returns:
      NumPy arrays: `weight_ih_l0` [G*H, I], `weight_hh_l0` [G*H, H] and so on. The bias goes to
      `bias_ih`; `bias_hh` is zero but for a GRU's candidate.

    >>> import jax, jseq
    >>> state_dict = jseq.convert.to_torch(jseq.init_lstm(jax.random.key(0), 7, 3))
    >>> state_dict["weight_ih_l0"].shape
    (12, 7)
    """
    kind, layers, options = prepare(params, options, "PyTorch")
    if "peephole" in layers[0][0]:
        raise ValueError("cannot export peephole weights: PyTorch's LSTM has none")
    allowed = {
        "activation": [("Tanh", ()), ("Relu", ())] if kind == "rnn" else [("Tanh", ())],
        "gate_activation": [("Sigmoid", ())],
        "reset_after": [True],
        "reverse": [False],
    }
    width = len(layers[0][0]["kernel"].T) // len(GATE_ORDER[kind])
    for key, value in options.items():
        if (onnx_form(value, width) if callable(value) else value) not in allowed[key]:  # type: ignore[operator]
            raise ValueError(
                f"cannot export {key}={describe(value)}: PyTorch's {kind.upper()} has no such form"
            )
    state_dict = {}
    for layer, cells in enumerate(layers):
        for suffix, cell in zip(("", "_reverse"), cells, strict=False):
            weights = {"weight_ih": cell["kernel"].T, "weight_hh": cell["recurrent_kernel"].T}
            if "bias" in cell:
                weights["bias_ih"], weights["bias_hh"] = split_bias(cell)
            if "projection" in cell:
                weights["weight_hr"] = cell["projection"].T
            for name, array in weights.items():
                state_dict[f"{name}_l{layer}{suffix}"] = np.ascontiguousarray(array)
    return state_dict
