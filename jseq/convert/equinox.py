"""Equinox's `LSTMCell` and `GRUCell`."""

import functools
import re
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jseq.convert.common.arrays import (
    group_by_module,
    kind_of,
    make_cell,
    others_within,
    stack_axes,
    take,
)
from jseq.convert.common.draft import REPARAMETRISED, Draft
from jseq.convert.common.found import Found, add_layer, pick, refusal
from jseq.convert.common.subclasses import departures, derives_from
from jseq.convert.imported import Imported

_FIELDS = ("weight_ih", "weight_hh", "bias", "bias_n")
_JOINED_FIELD = re.compile(r"_(?=(weight_[ih]h|bias(_n|_ih)?)\Z)")
_PACKAGES = ("equinox.",)


def from_equinox(cell: Any, *, prefix: str = "") -> Imported:
    """Imports an Equinox `LSTMCell` or `GRUCell` as one layer.

    Args:
      cell: The module, a model that holds it, or a mapping of its fields: `weight_ih` [G*H, I],
        `weight_hh` [G*H, H], `bias` [G*H] and, for a GRU, `bias_n` [H]. Leading axes, as over
        seeds, are kept.
      prefix: The cell's path in a model that has several, such as "encoder.cells.0".

    >>> import numpy as np, jseq
    >>> jseq.convert.from_equinox({"weight_ih": np.ones((9, 7)), "weight_hh": np.ones((9, 3))})
    <Imported gru 7 -> 3, no bias, reset_after=True>
    """
    if jax.tree_util.all_leaves([cell]) and not _is_cell(cell):
        raise TypeError(
            f"expected an LSTMCell, a GRUCell or a model that holds one, got {type(cell).__name__}"
        )
    found: Found = {}
    _add_cells(found, cell, (), normalised=False)
    # Also as an attribute's path is written: ".cells[0]".
    prefix = re.sub(r"[][/.'\"]+", ".", prefix).strip(".") if isinstance(prefix, str) else prefix
    return found[pick(found, prefix, "an LSTMCell or a GRUCell")]().finish()


def _is_cell(node: Any) -> bool:
    names = ("weight_ih", "weight_hh")
    return any(name in node if isinstance(node, Mapping) else hasattr(node, name) for name in names)


def _add_cells(found: Found, node: Any, path: tuple[Any, ...], normalised: bool) -> None:
    if _is_cell(node):
        read = refusal(REPARAMETRISED) if normalised else functools.partial(_read_cell, node)
        add_layer(found, jax.tree_util.keystr(path, simple=True, separator="."), read)
        return
    normalised |= derives_from(node, _PACKAGES, "WeightNorm", "SpectralNorm")
    for keys, child in jax.tree.leaves_with_path(node, is_leaf=lambda other: other is not node):
        if keys:
            _add_cells(found, child, (*path, *keys), normalised)


def _read_cell(cell: Any) -> Draft:
    fields = cell
    if not isinstance(cell, Mapping):
        fields = {name: getattr(cell, name, None) for name in (*_FIELDS, "bias_ih")}
    draft = _read({name: value for name, value in fields.items() if value is not None})
    if derives_from(cell, _PACKAGES, "LSTMCell", "GRUCell"):
        draft.departures += departures(cell, _PACKAGES)
    elif callable(cell):
        draft.departures.append(f"{type(cell).__name__} is not Equinox's {draft.kind.upper()}Cell")
    return draft


def find_equinox(arrays: Mapping[str, Any]) -> Found:
    """Only cells with a bias: without one, the names and the layout are PyTorch's."""
    # As for PyTorch's names, an underscore may join a field to its path.
    arrays = {_JOINED_FIELD.sub(".", key): array for key, array in arrays.items()}

    def read(name: str, fields: Mapping[str, Any]) -> Draft:
        draft = _read(fields)
        draft.note_extras(name, others_within(arrays, name, fields))
        draft.notes.append("assumed Equinox's gate order, since it has one `bias` and not two")
        return draft

    return {
        name: functools.partial(read, name, fields)
        for name, fields in group_by_module(arrays, "|".join((*_FIELDS, "bias_ih"))).items()
        if {"weight_hh", "bias"} <= fields.keys() and "bias_ih" not in fields
    }


def _read(fields: Mapping[str, Any]) -> Draft:
    stack = stack_axes(fields, "weight_hh")
    recurrent_kernel = take(fields, "weight_hh", stack + 2).mT
    kind = kind_of(recurrent_kernel)
    if kind == "rnn":
        raise ValueError("weight_hh is square, but Equinox has only LSTM and GRU cells")
    if strangers := [name for name in fields if name not in _FIELDS[: 4 if kind == "gru" else 3]]:
        raise ValueError(f"{strangers} are not fields of an Equinox {kind.upper()}Cell")
    biases = [take(fields, "bias", stack + 1)] if fields.keys() & {"bias", "bias_n"} else []
    if biases and kind == "gru":
        padding = [(0, 0)] * stack + [(2 * recurrent_kernel.shape[-2], 0)]
        biases.append(np.pad(take(fields, "bias_n", stack + 1), padding))
    kernel = take(fields, "weight_ih", stack + 2).mT
    return Draft(kind, {"l0": make_cell(kind, kernel, recurrent_kernel, *biases)})
