"""Fast, correct recurrent sequence kernels for JAX.

Axis letters used throughout: T time, B batch, I input width, H hidden width, L layers,
D directions and G gates (4 in an LSTM, 3 in a GRU, 1 in a plain RNN).
"""

import contextlib as _contextlib
import importlib as _importlib
import typing as _typing

from jseq._src import pickles as _pickles
from jseq._src.api.cell_steps import gru_step, lstm_gates, lstm_step, rnn_step
from jseq._src.api.explain import explain
from jseq._src.api.fuse import enable, fuse, scan
from jseq._src.api.init import (
    glorot_uniform,
    init_gru,
    init_lstm,
    init_rnn,
    init_stack,
    orthogonal_per_gate,
    zero_state,
)
from jseq._src.api.linear import linear_recurrence
from jseq._src.api.prepared import prepare
from jseq._src.api.recurrent import gru, lstm, rnn
from jseq._src.api.sequence import reverse_sequence, sequence_mask
from jseq._src.api.unroll import unroll
from jseq._src.core.params import Layout, Prepared

if _typing.TYPE_CHECKING:
    from jseq import convert as convert
    from jseq import linen as linen
    from jseq import nnx as nnx

__version__ = "0.3.0"

__all__ = [
    "enable",
    "explain",
    "fuse",
    "gru",
    "gru_step",
    "init_gru",
    "init_lstm",
    "init_rnn",
    "init_stack",
    "linear_recurrence",
    "lstm",
    "lstm_gates",
    "lstm_step",
    "prepare",
    "reverse_sequence",
    "rnn",
    "rnn_step",
    "scan",
    "sequence_mask",
    "unroll",
    "zero_state",
]

_pickles.publish(__name__, Layout, Prepared, glorot_uniform, orthogonal_per_gate)
_pickles.forward_moved_modules()

# Flax is slow to import, so these load on first use.
_LAZY_MODULES = ("convert", "linen", "nnx")


def __getattr__(name: str) -> _typing.Any:
    if name in _LAZY_MODULES:
        return _importlib.import_module(f"jseq.{name}")
    raise AttributeError(f"module 'jseq' has no attribute {name!r}")


def __dir__() -> list[str]:
    names = [*__all__, "__version__"]
    for name in _LAZY_MODULES:
        # `help` gets every name that is listed, and Flax may not import on the newest JAX.
        with _contextlib.suppress(ImportError):
            __getattr__(name)
            names.append(name)
    return sorted(names)
