"""Trained recurrent weights from other frameworks, and back to PyTorch and ONNX."""

from jseq._src import pickles as _pickles
from jseq.convert.common.activations import Parametric, exact_gelu, identity, keras2_hard_sigmoid
from jseq.convert.equinox import from_equinox
from jseq.convert.flax.model import from_flax
from jseq.convert.haiku import from_haiku
from jseq.convert.imported import Imported
from jseq.convert.keras.weights import from_keras
from jseq.convert.loading import load
from jseq.convert.megengine import from_megengine
from jseq.convert.mindspore.cell import from_mindspore
from jseq.convert.onnx.export import to_onnx
from jseq.convert.onnx.nodes import from_onnx
from jseq.convert.torch.export import to_torch
from jseq.convert.torch.module import from_torch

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

_pickles.publish(__name__, Parametric, exact_gelu, identity, keras2_hard_sigmoid)
