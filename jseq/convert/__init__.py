"""Trained recurrent weights from other frameworks, and back to PyTorch and ONNX."""

from jseq.convert._equinox import from_equinox
from jseq.convert._flax import from_flax
from jseq.convert._haiku import from_haiku
from jseq.convert._imported import Imported
from jseq.convert._keras import from_keras
from jseq.convert._load import load
from jseq.convert._megengine import from_megengine
from jseq.convert._mindspore import from_mindspore
from jseq.convert._onnx import from_onnx
from jseq.convert._onnx_export import to_onnx
from jseq.convert._torch import from_torch
from jseq.convert._torch_export import to_torch

__all__ = [
    "Imported",
    "from_equinox",
    "from_flax",
    "from_haiku",
    "from_keras",
    "from_megengine",
    "from_mindspore",
    "from_onnx",
    "from_torch",
    "load",
    "to_onnx",
    "to_torch",
]
