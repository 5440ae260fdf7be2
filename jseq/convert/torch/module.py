"""PyTorch's modules and state_dicts in memory."""

import functools
import sys
from collections.abc import Mapping
from typing import Any

from jseq.convert.common.arrays import flatten
from jseq.convert.common.found import pick
from jseq.convert.common.subclasses import departures, derives_from, hooks_of
from jseq.convert.imported import Imported
from jseq.convert.torch.weights import EXPECTED, MODES, find_torch, is_recurrent_weight

# MegEngine's cells have PyTorch's names.
_PACKAGES = ("torch.nn.modules.", "megengine.module.")


def from_torch(
    module_or_state_dict: Any, *, prefix: str = "", nonlinearity: str | None = None
) -> Imported:
    """Imports a PyTorch `LSTM`, `GRU` or `RNN`, or one of their cells.

    Args:
      module_or_state_dict: A module, or a mapping of tensors or arrays: `weight_ih_l0` [G*H, I],
        `weight_hh_l0` [G*H, H] and so on.
      prefix: The layer's name in a model that has several, such as "encoder.lstm".
      nonlinearity: "tanh" or "relu". Required for a plain RNN's state_dict, which omits it.

    >>> import numpy as np, jseq
    >>> state_dict = {"rnn.weight_ih_l0": np.ones((12, 7)), "rnn.weight_hh_l0": np.ones((12, 3))}
    >>> jseq.convert.from_torch(state_dict, prefix="rnn")
    <Imported lstm 7 -> 3, no bias>
    """
    source = module_or_state_dict
    is_module = hasattr(source, "state_dict") and not isinstance(source, Mapping)
    state_dict = source.state_dict() if is_module else source
    if not isinstance(state_dict, Mapping):
        raise TypeError(
            f"expected a module or a state_dict, got {type(source).__name__}; "
            "jseq.convert.load reads files"
        )
    arrays = flatten(state_dict, ".")
    found = find_torch(arrays, known_to_be_torch=True)
    name = pick(found, prefix, EXPECTED)
    draft = found[name]()
    if is_module:
        module = functools.reduce(lambda m, key: getattr(m, key, m), name.split("."), source)
        if derives_from(module, _PACKAGES, "RNNBase", "RNNCellBase"):
            draft.departures += departures(module, _PACKAGES) + _other_departures(
                module, name, arrays
            )
        else:
            draft.departures.append(
                f"{type(module).__name__} is not PyTorch's own {draft.kind.upper()}"
            )
        # An `RNN` runs its `mode`, even if its `nonlinearity` was changed later.
        mode = MODES.get(str(getattr(module, "mode", None)))
        recorded = mode or getattr(module, "nonlinearity", None)
        if recorded and nonlinearity not in (None, recorded):
            raise ValueError(f"nonlinearity is {nonlinearity!r}, but the module's is {recorded!r}")
        nonlinearity = nonlinearity or recorded
    return draft.finish(nonlinearity=nonlinearity)


def _other_departures(module: Any, name: str, state_dict: Mapping[str, Any]) -> list[str]:
    """What changes a PyTorch module's results from outside its class and its own hooks."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(module, torch.nn.Module):
        return []
    hooks = hooks_of(torch.nn.modules.module)
    facts = [f"every module has hooks in {table}" for table in hooks]
    layer = type(module).__name__
    for key, weight in vars(module).items():
        if is_recurrent_weight(key) and torch.is_tensor(weight):
            facts.append(f"{layer} runs a {key} that its state_dict does not hold")
    for key, weight in module.named_parameters(recurse=False):
        saved: Any = state_dict.get(f"{name}.{key}" if name else key)
        if type(weight) not in (torch.nn.Parameter, torch.Tensor):
            facts.append(f"{layer}.{key} is a {type(weight).__name__}, a tensor subclass")
        elif not torch.is_tensor(saved) or not torch.allclose(
            saved.to(weight), weight, rtol=0, atol=0, equal_nan=True
        ):
            facts.append(f"{layer} runs a {key} that its state_dict does not hold")
    return facts[:1]
