"""Haiku's `LSTM`, `GRU` and `VanillaRNN`."""

import functools
import re
from collections.abc import Mapping
from typing import Any

import jax

from jseq.convert.common.arrays import (
    flatten,
    group_by_module,
    make_cell,
    others_within,
    stack_axes,
    take,
)
from jseq.convert.common.draft import Draft
from jseq.convert.common.found import Found, pick
from jseq.convert.imported import Imported

_LEAVES = r"w_i|w_h|b|linear(?:_\d+)?/[wb]"
_DEFAULT_NAME = re.compile(r"(?:^|[./])(lstm|vanilla_rnn)(_\d+)?$")
_DEFAULT_GRU_NAME = re.compile(r"(?:^|[./])gru(_\d+)?$")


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
            found[name] = functools.partial(_read_module, arrays, name)
    expected = "a module named lstm, gru or vanilla_rnn, or the prefix of a renamed one"
    name = pick(found, prefix, expected)
    # With a prefix, the caller vouches for the class.
    return (_read_module(arrays, name, vouched=True) if prefix else found[name]()).finish()


def find_haiku(arrays: Mapping[str, Any]) -> Found:
    return {
        name: functools.partial(_read_module, arrays, name)
        for name, leaves in _modules(arrays).items()
        if {"w_i", "w_h"} <= leaves.keys() or ("linear/w" in leaves and _DEFAULT_NAME.search(name))
    }


def _modules(arrays: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    return group_by_module(arrays, _LEAVES)


def _read_module(arrays: Mapping[str, Any], name: str, vouched: bool = False) -> Draft:
    leaves = _modules(arrays)[name]
    draft = _read(leaves)
    draft.note_extras(name, others_within(arrays, name, leaves))
    # A module is named after its class, which is the only trace that a subclass leaves.
    if name and not (vouched or _DEFAULT_NAME.search(name) or _DEFAULT_GRU_NAME.search(name)):
        draft.notes.append(
            f"assumed that {name!r} is Haiku's own core renamed, and not a subclass that computes "
            f"something else; from_haiku(params, prefix={name!r}) confirms that"
        )
    return draft


def _read(leaves: Mapping[str, Any]) -> Draft:
    names = leaves.keys()
    stack = stack_axes(leaves, "w_h" if "w_h" in names else "linear/w")
    matrix, vector = (functools.partial(take, leaves, ndim=stack + n) for n in (2, 1))
    if names == {"w_i", "w_h", "b"}:
        weights = matrix("w_i"), matrix("w_h"), vector("b")
        for array in weights:  # Its update gate weighs the candidate: 1 - sigmoid(a) = sigmoid(-a).
            array[..., : weights[1].shape[-2]] *= -1
        return Draft("gru", {"l0": make_cell("gru", *weights, order="zrn")}, {"reset_after": False})
    if names == {"linear/w", "linear/b"}:
        joined, bias = matrix("linear/w"), vector("linear/b")
        hidden = bias.shape[-1] // 4
        if not 0 < hidden < joined.shape[-2]:
            raise ValueError(f"linear/w must be [I+H, 4H], got shape {list(joined.shape)}")
        cell = make_cell(
            "lstm", joined[..., :-hidden, :], joined[..., -hidden:, :], bias, order="igfo"
        )
        # Haiku adds this to the forget gate as it runs.
        cell["bias"][..., hidden : 2 * hidden] += 1
        return Draft("lstm", {"l0": cell})
    if names - {"linear_1/b"} == {"linear/w", "linear/b", "linear_1/w"}:
        matrices = matrix("linear/w"), matrix("linear_1/w")
        biases = [vector(name) for name in ("linear/b", "linear_1/b") if name in names]
        cell = make_cell("rnn", *matrices, *biases)
        return Draft("rnn", {"l0": cell}, {"activation": jax.nn.relu})
    raise ValueError(f"{list(names)} are not the weights of Haiku's LSTM, GRU or VanillaRNN")
