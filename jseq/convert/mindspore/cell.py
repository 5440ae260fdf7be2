"""MindSpore's cells and parameters in memory."""

from collections.abc import Mapping
from typing import Any

from jseq.convert.common.arrays import flatten
from jseq.convert.common.found import pick
from jseq.convert.common.subclasses import departures, derives_from
from jseq.convert.imported import Imported
from jseq.convert.mindspore.weights import find_mindspore
from jseq.convert.torch.weights import EXPECTED

_PACKAGES = ("mindspore.",)
_RECURRENT = ("LSTM", "GRU", "RNN", "LSTMCell", "GRUCell", "RNNCell")


def from_mindspore(
    cell_or_parameters: Any, *, prefix: str = "", nonlinearity: str | None = None
) -> Imported:
    """Imports a MindSpore `LSTM`, `GRU` or `RNN`, or one of their cells.

    Args:
      cell_or_parameters: An `nn.Cell`, or a mapping of parameters or arrays, as from
        `load_checkpoint`: `weight_ih_l0` [G*H, I], `weight_hh_l0` [G*H, H] and so on.
      prefix: The layer's name in a model that has several.
      nonlinearity: "tanh" or "relu". Required for a plain RNN.

    >>> import numpy as np, jseq
    >>> parameters = {"weight_ih_l0": np.ones((3, 7)), "weight_hh_l0": np.ones((3, 3))}
    >>> jseq.convert.from_mindspore(parameters, nonlinearity="relu")
    <Imported rnn 7 -> 3, no bias, activation=relu>
    """
    parameters = cell_or_parameters
    if hasattr(parameters, "parameters_dict"):
        parameters = parameters.parameters_dict()
    if not isinstance(parameters, Mapping):
        raise TypeError(
            f"expected a cell or a mapping of parameters, got {type(parameters).__name__}; "
            "jseq.convert.load reads files"
        )
    found = find_mindspore(flatten(parameters, "."))
    name = pick(found, prefix, EXPECTED)
    draft = found[name]()
    if hasattr(cell_or_parameters, "cells_and_names"):
        start = f"{name}.weight_hh" if name else "weight_hh"
        weight = next((value for key, value in parameters.items() if key.startswith(start)), None)
        draft.departures += _departures(_owner(cell_or_parameters, weight), draft.kind)
    return draft.finish(nonlinearity=nonlinearity)


def _owner(network: Any, weight: Any) -> Any:
    """The innermost cell that holds a weight. A parameter's name need not be its cell's path."""
    holders = [
        cell
        for _, cell in network.cells_and_names()
        if any(parameter is weight for parameter in cell.parameters_dict().values())
    ]
    return holders[-1] if holders else network


def _departures(cell: Any, kind: str) -> list[str]:
    if derives_from(cell, _PACKAGES, *_RECURRENT):
        return departures(cell, _PACKAGES)
    return [f"{type(cell).__name__} is not MindSpore's own {kind.upper()}"]
