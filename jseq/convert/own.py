"""jseq's own parameter tree, saved flat. Its names resemble Keras's, but its GRU gates differ."""

import functools
from collections.abc import Mapping
from typing import Any

from jseq._src.core.params import CELL_NAME, read_layout
from jseq.convert.common.arrays import Cell, group_by_module, others_within, take
from jseq.convert.common.draft import Draft
from jseq.convert.common.found import Found
from jseq.convert.imported import DEFAULTS, one_member


def find_jseq(arrays: Mapping[str, Any]) -> Found:
    return {
        name: functools.partial(_read, leaves, arrays, name)
        for name, leaves in group_by_module(arrays, CELL_NAME + r"/\w+").items()
        if any(key.endswith("/recurrent_kernel") for key in leaves)
    }


def _read(leaves: Mapping[str, Any], arrays: Mapping[str, Any], name: str) -> Draft:
    params: dict[str, Cell] = {}
    for key in leaves:
        cell, leaf = key.split("/")
        params.setdefault(cell, {})[leaf] = take(leaves, key)
    kind = read_layout(one_member(params)).kind
    draft = Draft(kind, params, assumed=list(DEFAULTS[kind]))
    # They lie beside the cells, not within one, so the weights cannot tell what uses them.
    if name and (extras := list(others_within(arrays, name, leaves))):
        draft.notes.append(f"ignored {extras[:4]}, which the standard layer does not have")
    if kind == "rnn":
        draft.unknown["activation"] = "a plain RNN's weights do not record its activation: give it"
    return draft
