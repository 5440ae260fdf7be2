"""PyTorch's parameter names and layout, which MindSpore and MegEngine's cells share."""

import functools
import re
from collections.abc import Mapping
from typing import Any

from jseq._src.core.params import cell_name
from jseq.convert.common.arrays import Cell, kind_of, make_cell, take
from jseq.convert.common.draft import Draft
from jseq.convert.common.found import Found, add_layer, refusal

_Matches = dict[str, re.Match[str]]
_PARAMETER = re.compile(
    r"(?:^|(?<=[./_]))(?P<role>weight|bias|w|b)_(?P<link>ih|hh|hr)"
    r"(?P<cell>_l\d{1,9}(?:_reverse)?)?(?P<tail>[\W_].*|(?<=\d)[a-z].*)?$"
)
_OPTIMISER_TAIL = re.compile(
    r"\.(step|(max_)?exp_\w+|momentum_buffer|square_avg|grad_avg|acc_delta|sum)$"
)
QUANTISED = re.compile(r"(?:^|\.)(_all_weight_values\.|_packed_weight_ih\b|[ih]gates\._packed)")
# The part of a path that marks a weight as the original of another, unless it names a module.
_ORIGINAL = re.compile(
    r"(?<![^./])(?:\w*[_\d])?(?:raw|orig|original)s?(?![a-z])"
    r"(?!.*[./](?:weight|bias|running_\w+)\Z)"
)
_COUNTER = re.compile(r"(step|epoch|iter(ation)?|count(er)?|version|tracked)s?\Z")
MODES = {"RNN_TANH": "tanh", "RNN_RELU": "relu"}
EXPECTED = "names that end in weight_ih_l0 and weight_hh_l0, or weight_ih and weight_hh"
NO_NONLINEARITY = (
    "a plain RNN's weights do not record its nonlinearity: "
    "give the option nonlinearity, 'tanh' or 'relu'"
)


def is_recurrent_weight(name: str) -> bool:
    return bool(_PARAMETER.search(name) or QUANTISED.search(name))


def find_torch(arrays: Mapping[str, Any], known_to_be_torch: bool = False) -> Found:
    layers: dict[str, _Matches] = {}
    for key in arrays:
        if quantised := QUANTISED.search(key):
            layers.setdefault(key[: quantised.start()] + ".", {})[key] = quantised
        elif (match := _PARAMETER.search(key)) and not _OPTIMISER_TAIL.search(key):
            prefix = key[: match.start()].removesuffix("parametrizations.")
            layers.setdefault(prefix, {})[key] = match
    # Statistics that are kept for each weight, such as its gradient's norm, bear the same names.
    layers = {p: m for p, m in layers.items() if not _are_statistics(arrays, m)} or layers
    originals = _originals(arrays, layers)
    found: Found = {}
    for prefix, matches in layers.items():
        read: Any = functools.partial(
            _read_layer, arrays, prefix, matches, originals, known_to_be_torch
        )
        if any(match.re is QUANTISED for match in matches.values()):
            read = refusal(
                "PyTorch's quantised layers are unsupported: save the model before quantising it"
            )
        add_layer(found, prefix[:-1], read)
    return found


def _originals(arrays: Mapping[str, Any], layers: dict[str, _Matches]) -> dict[str, str]:
    """The arrays that a wrapper may derive its layer's weights from, with the wrapper's prefix."""
    marked = {key: key[: m.start()] for key in arrays if (m := _ORIGINAL.search(key))}
    for prefix, matches in layers.items():
        named = [match for match in matches.values() if match.re is _PARAMETER]
        if any(m["tail"] for m in named) or not {"ih", "hh"} <= {m["link"] for m in named}:
            marked |= {key: min(prefix, marked.get(key, prefix), key=len) for key in matches}
        elif not prefix.endswith("_"):  # A whole layer, whatever it is called.
            for key in matches:
                marked.pop(key, None)
    return marked


def _are_statistics(arrays: Mapping[str, Any], matches: _Matches) -> bool:
    weights = [key for key, m in matches.items() if m.re is _PARAMETER and m["role"][0] == "w"]
    return bool(weights) and all(len(getattr(arrays[key], "shape", ())) < 2 for key in weights)


def _read_layer(
    arrays: Mapping[str, Any],
    prefix: str,
    matches: _Matches,
    originals: Mapping[str, str],
    known_to_be_torch: bool,
) -> Draft:
    shapes = {tuple(getattr(arrays[key], "shape", ())) for key in matches}
    derived = [key for key, match in matches.items() if match["tail"]] + [
        key
        for key, wrapper in originals.items()
        if prefix.startswith(wrapper) and key not in matches
        if tuple(getattr(arrays[key], "shape", ())) in shapes
    ]
    if derived:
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
    extras = {
        key: array
        for key, array in arrays.items()
        if key.startswith(prefix) and key not in matches and hasattr(array, "shape")
        if len(array.shape) or (prefix and not _COUNTER.search(key))
    }
    beside = {key: array for key, array in extras.items() if not _PARAMETER.search(key)}
    if not prefix.endswith("_"):
        draft.note_extras(prefix, extras if prefix else beside)
    elif beside and not known_to_be_torch and not draft.notes:
        # An underscore does not show where the layer's name ends.
        draft.notes.append(f"ignored {list(beside)[:4]}, assuming that they are not the cell's")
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
        if bias.ndim > max_ndim:
            raise ValueError(f"{name} must be a vector, got shape {list(bias.shape)}")
    cell = make_cell(kind, kernel, recurrent_kernel, *biases)
    if projected:
        cell["projection"] = take(weights, f"weight_hr{suffix}", 2).T
    return kind, cell
