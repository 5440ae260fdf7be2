"""PyTorch's parameter names and layout, which MindSpore and MegEngine's cells share."""

import functools
import re
from collections.abc import Mapping
from typing import Any

from jseq._src.params import cell_name
from jseq.convert.common.arrays import Cell, flatten, kind_of, make_cell, take
from jseq.convert.common.draft import Draft
from jseq.convert.common.found import Found, add_layer, pick, refusal
from jseq.convert.imported import Imported

_PARAMETER = re.compile(
    r"(?:^|(?<=[./_]))(?P<role>weight|bias|w|b)_(?P<link>ih|hh|hr)"
    r"(?P<cell>_l\d{1,9}(?:_reverse)?)?(?P<tail>[._].*)?$"
)
_OPTIMISER_TAIL = re.compile(
    r"\.(step|(max_)?exp_\w+|momentum_buffer|square_avg|grad_avg|acc_delta|sum)$"
)
_QUANTISED = re.compile(r"(?:^|\.)_all_weight_values\.|(?:^|\.)_packed_weight_ih$")
EXPECTED = "names that end in weight_ih_l0 and weight_hh_l0, or weight_ih and weight_hh"
NO_NONLINEARITY = (
    "a plain RNN's weights do not record its nonlinearity: "
    "give the option nonlinearity, 'tanh' or 'relu'"
)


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
    found = find_torch(flatten(state_dict, "."), known_to_be_torch=True)
    name = pick(found, prefix, EXPECTED)
    draft = found[name]()
    if is_module:
        module = functools.reduce(lambda m, key: getattr(m, key, m), name.split("."), source)
        if not {"RNNBase", "RNNCellBase"} & {cls.__name__ for cls in type(module).__mro__}:
            draft.notes.append(
                f"assumed that {type(module).__name__} computes what PyTorch's own "
                f"{draft.kind.upper()} does; pass its state_dict() to confirm that"
            )
        recorded = getattr(module, "nonlinearity", None)
        if recorded and nonlinearity not in (None, recorded):
            raise ValueError(f"nonlinearity is {nonlinearity!r}, but the module's is {recorded!r}")
        nonlinearity = nonlinearity or recorded
    return draft.finish(nonlinearity=nonlinearity)


def find_torch(arrays: Mapping[str, Any], known_to_be_torch: bool = False) -> Found:
    layers: dict[str, dict[str, re.Match[str]]] = {}
    for key in arrays:
        if quantised := _QUANTISED.search(key):
            layers.setdefault(key[: quantised.start()] + ".", {})[key] = quantised
        elif (match := _PARAMETER.search(key)) and not _OPTIMISER_TAIL.search(key):
            prefix = key[: match.start()].removesuffix("parametrizations.")
            layers.setdefault(prefix, {})[key] = match
    found: Found = {}
    for prefix, matches in layers.items():
        read: Any = functools.partial(_read_layer, arrays, prefix, matches, known_to_be_torch)
        if any(match.re is _QUANTISED for match in matches.values()):
            read = refusal("PyTorch's dynamically quantised layers are unsupported")
        add_layer(found, prefix[:-1], read)
    return found


def _read_layer(
    arrays: Mapping[str, Any],
    prefix: str,
    matches: dict[str, re.Match[str]],
    known_to_be_torch: bool,
) -> Draft:
    if derived := [key for key, match in matches.items() if match["tail"]]:
        raise ValueError(
            f"{derived[0]} belongs to a custom or reparametrised layer (weight norm, pruning, "
            "weight drop): save the plain weights that it computes"
        )
    weights = {
        f"{'weight' if m['role'][0] == 'w' else 'bias'}_{m['link']}{m['cell'] or ''}": arrays[key]
        for key, m in matches.items()
    }
    suffixes = {m["cell"] or "": _cell_of(m["cell"] or "_l0") for m in matches.values()}
    if len(weights) < len(matches) or len(set(suffixes.values())) < len(suffixes):
        raise ValueError(f"some of {list(matches)} are two names for one weight")
    cells = {name: read_cell(weights, suffix) for suffix, name in suffixes.items()}
    kind = next(iter(cells.values()))[0]
    in_order = sorted(cells, key=lambda name: (len(name.removesuffix("_reverse")), name))
    draft = Draft(kind, {name: cells[name][1] for name in in_order})
    if kind == "rnn":
        draft.unknown["activation"] = NO_NONLINEARITY
    if not known_to_be_torch and any(len(match["role"]) == 1 for match in matches.values()):
        draft.notes.append(
            f"assumed PyTorch's layout and gate order for {next(iter(matches))} and the rest, "
            "which are not its names; from_torch(arrays, prefix=...) confirms that"
        )
    if not prefix.endswith("_"):
        inside = [key for key in arrays if key.startswith(prefix) and key not in matches]
        inside = [key for key in inside if getattr(arrays[key], "shape", ())]  # Not counters.
        draft.note_ignored([key for key in inside if prefix or not _PARAMETER.search(key)])
    return draft


def _cell_of(suffix: str) -> str:
    layer = suffix.removeprefix("_l").removesuffix("_reverse")
    return cell_name(int(layer), int(suffix.endswith("_reverse")))


def read_cell(weights: Mapping[str, Any], suffix: str = "") -> tuple[str, Cell]:
    """The kind and the cell whose weights' names end in `suffix`."""
    kernel = take(weights, f"weight_ih{suffix}", 2).T
    recurrent_kernel = take(weights, f"weight_hh{suffix}", 2).T
    if f"bias_hr{suffix}" in weights:
        raise ValueError(f"bias_hr{suffix}, a bias on the projection, is unsupported")
    projected = f"weight_hr{suffix}" in weights
    kind = "lstm" if projected else kind_of(recurrent_kernel)
    names = (f"bias_ih{suffix}", f"bias_hh{suffix}")
    biases = [take(weights, name) for name in names] if any(n in weights for n in names) else []
    biases = [bias[0] if bias.ndim == 2 and len(bias) == 1 else bias for bias in biases]
    # MegEngine's cell alone may have a bias for each example.
    max_ndim = 2 if kind == "lstm" and not suffix else 1
    for name, bias in zip(names, biases, strict=False):
        if bias.ndim > max_ndim or not bias.size:
            raise ValueError(f"{name} must be a vector, got shape {list(bias.shape)}")
    cell = make_cell(kind, kernel, recurrent_kernel, *biases)
    if projected:
        cell["projection"] = take(weights, f"weight_hr{suffix}", 2).T
    return kind, cell
