"""Keeps pickles from jseq 0.1.0 readable: a pickle names the module that defined each object."""

import importlib
import sys

# These held the public names.
_PUBLIC = (
    *("_equinox", "_flax", "_haiku", "_imported", "_keras", "_load", "_megengine", "_mindspore"),
    *("_onnx", "_onnx_export", "_torch", "_torch_export"),
)
_HOMES = dict.fromkeys(_PUBLIC, "jseq.convert")
_HOMES["_activations"] = "jseq.convert.common.activations"


def register() -> None:
    for old, home in _HOMES.items():
        sys.modules[f"jseq.convert.{old}"] = importlib.import_module(home)
