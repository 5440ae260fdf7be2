"""Haiku's `LSTM`, `GRU` and `VanillaRNN`."""

import functools
import re
from collections.abc import Mapping
from typing import Any

import jax

from jseq.convert.common.arrays import flatten, group_by_module, make_cell, others_within, take
from jseq.convert.common.draft import Draft
from jseq.convert.common.found import Found, pick
from jseq.convert.imported import Imported

_LEAVES = r"w_i|w_h|b|linear(?:_\d+)?/[wb]"
_DEFAULT_NAME = re.compile(r"(?:^|[./])(lstm|vanilla_rnn)(_\d+)?$")


def from_haiku(params: Mapping[str, Any], *, prefix: str = "") -> Imported:
    """Imports a Haiku `LSTM`, `GRU` or `VanillaRNN` as one layer.

    Args:
      params: Haiku's parameters, of the core alone or of a whole model. An LSTM has
        `{"lstm/linear": {"w": [I+H, 4H], "b": [4H]}}`.
      prefix: The core's module name. Needed if there are several, or if the core was renamed
        and has other modules beside it.

    >>> import numpy as np, jseq
    >>> jseq.convert.from_haiku({"lstm/linear": {"w": np.ones((10, 12)), "b": np.ones(12)}})
    <Imported lstm 7 -> 3>
    """
    if not isinstance(params, Mapping):
        raise TypeError(f"params must be a mapping, got {type(params).__name__}")
    arrays = flatten(params, "/")
    found = find_haiku(arrays)
    # By its weights alone an LSTM is a dense layer, so another name needs the caller's word.
    for name, leaves in _modules(arrays).items():
        if name and (name == prefix or len(leaves) == len(arrays)) and "linear/w" in leaves:
            found[name] = functools.partial(_read_module, arrays, name, leaves)
    expected = "a module named lstm, gru or vanilla_rnn, or the prefix of a renamed one"
    return found[pick(found, prefix, expected)]().finish()


def find_haiku(arrays: Mapping[str, Any]) -> Found:
    return {
        name: functools.partial(_read_module, arrays, name, leaves)
        for name, leaves in _modules(arrays).items()
        if {"w_i", "w_h"} <= leaves.keys() or ("linear/w" in leaves and _DEFAULT_NAME.search(name))
    }


def _modules(arrays: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    return group_by_module(arrays, _LEAVES)


def _read_module(arrays: Mapping[str, Any], name: str, leaves: Mapping[str, Any]) -> Draft:
    draft = _read(leaves)
    draft.note_ignored(others_within(arrays, name, leaves))
    return draft


def _read(leaves: Mapping[str, Any]) -> Draft:
    names = leaves.keys()
    if names == {"w_i", "w_h", "b"}:
        weights = take(leaves, "w_i", 2), take(leaves, "w_h", 2), take(leaves, "b", 1)
        for array in weights:  # Its update gate weighs the candidate: 1 - sigmoid(a) = sigmoid(-a).
            array[..., : len(weights[1])] *= -1
        return Draft("gru", {"l0": make_cell("gru", *weights, order="zrn")}, {"reset_after": False})
    if names == {"linear/w", "linear/b"}:
        joined, bias = take(leaves, "linear/w", 2), take(leaves, "linear/b", 1)
        hidden = len(bias) // 4
        if not 0 < hidden < len(joined):
            raise ValueError(f"linear/w must be [I+H, 4H], got shape {list(joined.shape)}")
        cell = make_cell("lstm", joined[:-hidden], joined[-hidden:], bias, order="igfo")
        cell["bias"][hidden : 2 * hidden] += 1  # Haiku adds this to the forget gate as it runs.
        return Draft("lstm", {"l0": cell})
    if names - {"linear_1/b"} == {"linear/w", "linear/b", "linear_1/w"}:
        matrices = take(leaves, "linear/w", 2), take(leaves, "linear_1/w", 2)
        biases = [take(leaves, name, 1) for name in ("linear/b", "linear_1/b") if name in names]
        cell = make_cell("rnn", *matrices, *biases)
        return Draft("rnn", {"l0": cell}, {"activation": jax.nn.relu})
    raise ValueError(f"{list(names)} are not the weights of Haiku's LSTM, GRU or VanillaRNN")
