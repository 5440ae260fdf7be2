"""Weights saved as JSON, each array as nested lists, as guitar amplifier models are."""

import functools
import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from jseq.convert.common.arrays import Stored, flatten
from jseq.convert.common.guards import MAX_AXES, Budget, parsing
from jseq.convert.torch.weights import is_recurrent_weight

_MAX_MIB = 256
# Most JSON beside a model is configuration, data or a log, and need not even be well formed.
_NAMED_MATRIX = re.compile(r'(_[ih]h|kernel|"weights)[^"]{0,64}"\s*:\s*\[\s*\[')


def read_json(path: Path, name: str, budget: Budget) -> dict[str, Stored]:
    if path.stat().st_size > _MAX_MIB << 20:
        raise ValueError(f"{name} is over the limit of {_MAX_MIB} MiB for JSON")
    content = path.read_bytes()
    text = content.decode(json.detect_encoding(content), errors="replace")
    if not _NAMED_MATRIX.search(text):
        return {}
    with parsing(ValueError, RecursionError):
        tree = json.loads(text)
    arrays = {}
    for key, value in flatten(_with_keras_names(tree), ".", budget).items():
        shape, first = _first_number(value)
        # An integer on its own is a setting, such as a size.
        if type(first) is float or (shape and type(first) is int) or is_recurrent_weight(key):
            arrays[key] = Stored(shape, functools.partial(_as_array, key, value))
    return arrays


def _with_keras_names(tree: Any) -> Any:
    """RTNeural's format, which AIDA-X uses, lists each Keras layer's weights without names."""
    match tree:
        case {"in_shape": _, "layers": list(layers)}:
            for layer in layers:
                match layer:
                    case {"type": "lstm" | "gru" as kind, "weights": list(weights)}:
                        names = ("kernel", "recurrent_kernel", "bias")
                        layer[kind] = dict(zip(names, weights, strict=False))
                        del layer["weights"]
    return tree


def _first_number(value: Any) -> tuple[tuple[int, ...], Any]:
    """The shape that nested lists have if they are not ragged, and their first entry."""
    shape: tuple[int, ...] = ()
    while isinstance(value, list) and len(shape) < MAX_AXES:
        shape, value = (*shape, len(value)), next(iter(value), None)
    return shape, value


def _as_array(name: str, value: Any) -> np.ndarray:
    shape, _ = _first_number(value)
    entries = [value]
    for size in shape:
        if not all(isinstance(row, list) and len(row) == size for row in entries):
            raise ValueError(f"{name} is ragged: its lists differ in length")
        entries = [entry for row in entries for entry in row]
    for entry in entries:
        if type(entry) not in (float, int):
            raise ValueError(f"{name} must hold only numbers, got {json.dumps(entry)[:40]}")
    with parsing(OverflowError), np.errstate(over="ignore"):
        wide = np.array(entries, np.float64).reshape(shape)
        narrow = wide.astype(np.float32)
    # JSON records no dtype.
    return narrow if np.array_equal(narrow, wide, equal_nan=True) else wide
