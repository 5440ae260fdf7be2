"""Equinox's `LSTMCell` and `GRUCell`."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from jseq.convert.common.arrays import group_by_module, kind_of, make_cell, take
from jseq.convert.common.draft import Draft
from jseq.convert.common.found import Found
from jseq.convert.imported import Imported

_FIELDS = ("weight_ih", "weight_hh", "bias", "bias_n")


def from_equinox(cell: Any) -> Imported:
    """Imports an Equinox `LSTMCell` or `GRUCell` as one layer.

    Args:
      cell: The module, or a mapping of its fields: `weight_ih` [G*H, I], `weight_hh` [G*H, H],
        `bias` [G*H] and, for a GRU, `bias_n` [H].

    >>> import numpy as np, jseq
    >>> jseq.convert.from_equinox({"weight_ih": np.ones((9, 7)), "weight_hh": np.ones((9, 3))})
    <Imported gru 7 -> 3, no bias, reset_after=True>
    """
    if not isinstance(cell, Mapping):
        if not hasattr(cell, "weight_ih"):
            raise TypeError(f"expected an LSTMCell or a GRUCell, got {type(cell).__name__}")
        cell = {name: getattr(cell, name, None) for name in (*_FIELDS, "bias_ih")}
    return _read({name: value for name, value in cell.items() if value is not None}).finish()


def find_equinox(arrays: Mapping[str, Any]) -> Found:
    """Only cells with a bias: without one, the names and the layout are PyTorch's."""

    def read(fields: Mapping[str, Any]) -> Draft:
        draft = _read(fields)
        draft.notes.append("assumed Equinox's gate order, since it has one `bias` and not two")
        return draft

    return {
        name: functools.partial(read, fields)
        for name, fields in group_by_module(arrays, "|".join((*_FIELDS, "bias_ih"))).items()
        if {"weight_hh", "bias"} <= fields.keys() and "bias_ih" not in fields
    }


def _read(fields: Mapping[str, Any]) -> Draft:
    recurrent_kernel = take(fields, "weight_hh", 2).T
    kind = kind_of(recurrent_kernel)
    if kind == "rnn":
        raise ValueError("weight_hh is square, but Equinox has only LSTM and GRU cells")
    if strangers := [name for name in fields if name not in _FIELDS[: 4 if kind == "gru" else 3]]:
        raise ValueError(f"{strangers} are not fields of an Equinox {kind.upper()}Cell")
    biases = [take(fields, "bias", 1)] if fields.keys() & {"bias", "bias_n"} else []
    if biases and kind == "gru":
        biases.append(np.pad(take(fields, "bias_n", 1), (2 * len(recurrent_kernel), 0)))
    kernel = take(fields, "weight_ih", 2).T
    return Draft(kind, {"l0": make_cell(kind, kernel, recurrent_kernel, *biases)})
