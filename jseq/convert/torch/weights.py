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
# What a wrapper puts before the weights that it derives its layer's from.
_ORIGINALS = re.compile(r"(?<![^./])(\w*_)?(raw|orig|original)s?(_\w*)?[./_]\Z")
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
    layers = _with_originals(layers)
    found: Found = {}
    for prefix, matches in layers.items():
        read: Any = functools.partial(_read_layer, arrays, prefix, matches, known_to_be_torch)
        if any(match.re is QUANTISED for match in matches.values()):
            read = refusal(
                "PyTorch's quantised layers are unsupported: "
                "save the model before quantising it"
            )
        add_layer(found, prefix[:-1], read)
    return found


def _with_originals(layers: dict[str, _Matches]) -> dict[str, _Matches]:
    """A wrapper's weights go to the layers within it, whose own are then only derived copies."""
    joined = dict(layers)
    for prefix, matches in layers.items():
        links = {m["link"] for m in matches.values() if m.re is _PARAMETER and not m["tail"]}
        is_whole = links >= {"ih", "hh"} and not prefix.endswith(("raw_", "orig_"))
        if is_whole or any(match.re is QUANTISED for match in matches.values()):
            continue
        wrapper = _ORIGINALS.sub("", prefix)
        # One may be named for its path, as in "module_weight_hh_l0_raw".
        wrapper = re.sub(r"(?<=[^./])_\Z", "", wrapper)
        for inner in [name for name in joined if name != prefix and name.startswith(wrapper)]:
            if _repeats_a_weight(matches, layers[inner]):
                joined[inner] = joined[inner] | matches
                joined.pop(prefix, None)
    return joined


def _repeats_a_weight(first: _Matches, second: _Matches) -> bool:
    ours, theirs = (
        {(m["role"], m["cell"]) for m in matches.values() if m.re is _PARAMETER}
        for matches in (first, second)
    )
    return bool(ours & theirs)


def _are_statistics(arrays: Mapping[str, Any], matches: _Matches) -> bool:
    weights = [key for key, m in matches.items() if m.re is _PARAMETER and m["role"][0] == "w"]
    return bool(weights) and all(len(getattr(arrays[key], "shape", ())) < 2 for key in weights)


def _read_layer(
    arrays: Mapping[str, Any],
    prefix: str,
    matches: _Matches,
    known_to_be_torch: bool,
) -> Draft:
    if derived := [key for key, m in matches.items() if m["tail"] or key[: m.start()] != prefix]:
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
        extras = {key: arrays[key] for key in inside if prefix or not _PARAMETER.search(key)}
        draft.note_extras(prefix, extras)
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
