"""What the names of a flattened tree tell: their separator, and where a layer should be."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

# The separator shows before a recurrent matrix, whose name each framework fixes.
_SEPARATOR = re.compile(
    r"(?:(?<![^\W_])(?:h[fnr]?|l0)([\W_]+)kernel|linear([\W_]+)w"
    r"|(?<=[^\W_])([\W_]+)(?:recurrent_kernel|w_h)|(?<=\w)(\W+)weight_hh\w*)"
    r"(?:[\W_]+(?:raw_)?value|:\d+)?[])'\"]*\Z"
)
_BRACKETS = "[]()'\""
# The frameworks' own names that an underscore does not cut.
_WORDS = (
    r"(?:forward|backward)_(?:rnn|lstm|gru|simple_rnn)|(?:lstm|gru|simple_rnn)_cell|vanilla_rnn"
    r"|(?:dense|w)_[ih](?![a-z])|(?:weight|bias)_[ih][hr](?:_l\d+)?|(?<=\d)_reverse|bias_n\b"
    r"|recurrent_kernel|candidate_bias|layer_instance|opt_state|raw_value"
)
# The innermost module that is named like a recurrent layer, or whose name only hints at one.
_RECURRENT_MODULE = re.compile(
    r".*(?:lstm|gru|rnn)(?:_?cell|_core|_?layer|\dd)?s?_?\d*(?=[./])", re.I
)
_HINTING_MODULE = re.compile(r".*(?:lstm|gru|rnn|cell)[^./]{0,99}(?=[./])", re.I)


def respelled(arrays: Mapping[str, Any], separator: str = "/") -> dict[str, Any]:
    """The arrays with `separator` in place of any but "/" and "." that joined their paths."""
    seen = {m[m.lastindex or 0] for key in arrays if (m := _SEPARATOR.search(key[-200:]))}
    # An underscore is more likely part of a name, if anything else joins paths.
    foreign = {text for text in seen - {"_"} or seen if not re.fullmatch(r"[^./]*[./]", text)}
    if not foreign or (foreign == {"_"} and any(re.search("weight_hh|w_hh", k) for k in arrays)):
        return dict(arrays)
    joint = min(foreign, key=lambda text: (len(text), text))  # nnx has a gate named "if_".
    if "_" in joint:
        kept, cut = rf"{_WORDS}|if_(?={re.escape(joint)})|(?<!_)_\d+", re.escape(joint)
    else:
        kept, cut = r":\d+\Z", f"[{re.escape(joint + _BRACKETS)}]+"  # Keras 2 has "kernel:0".
    pattern = re.compile(f"({kept})|{cut}")
    renamed = {
        pattern.sub(lambda match: match[1] or separator, key).strip(separator): value
        for key, value in arrays.items()
    }
    if len(renamed) < len(arrays):
        raise ValueError(f"two entries have one name, once it is split at {joint!r}")
    return renamed


def overlooked(arrays: Mapping[str, Any], layers: Iterable[str]) -> list[str]:
    """The modules with matrices that are named like recurrent layers, but hold none of `layers`."""
    paths = [f"{layer}/".replace(".", "/") for layer in layers]
    modules = {}
    for key, array in arrays.items():
        sizes = sorted(getattr(array, "shape", ()))
        has_gates = len(sizes) == 2 and sizes[1] in (3 * sizes[0], 4 * sizes[0])
        pattern = _HINTING_MODULE if has_gates else _RECURRENT_MODULE
        if len(sizes) > 1 and (match := pattern.match(key)):
            modules[match[0]] = f"{match[0]}/".replace(".", "/")
    return [
        name
        for name, module in modules.items()
        if not any(p.startswith(module) or module.startswith(p) or p == "/" for p in paths)
    ]
