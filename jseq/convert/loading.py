"""`load`: the recurrent layers of a saved model."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from jseq.convert.common.found import Found, import_layers
from jseq.convert.finding import Finder
from jseq.convert.imported import Imported


def load(
    path: str | os.PathLike[str],
    *,
    names: Iterable[str] | None = None,
    options: Mapping[str, Mapping[str, Any]] | None = None,
) -> dict[str, Imported]:
    """Imports every recurrent layer of a saved model, running none of the file's code.

    Args:
      path: A safetensors, npz, PyTorch, ONNX, Keras, MindSpore, Flax msgpack or JSON file,
        whatever its suffix; a shard of one, or their index; an Orbax checkpoint; or a folder or
        archive that holds any of these.
      names: The layers to import, if not all. `python -m jseq.convert FILE` lists them.
      options: For a layer's name, what the file does not record, such as
        `{"rnn": {"activation": "relu"}}`. `"plain": True` takes the standard layer that its weights
        make, even if the file shows that the model computes something else.

    Returns:
      The layers by their names in the file, in its order. Each maps `x` [T, B, I] to `(y, state)`.
      A warning states anything that was assumed.

    Raises:
      ValueError: The file is foreign, damaged or has no recurrent layer, or a layer is
        unsupported or ambiguous. The message then lists the other layers.
      ImportError: The format's library is not installed.

    >>> import numpy as np, jseq
    >>> weights = {"enc.weight_ih_l0": np.ones((12, 7)), "enc.weight_hh_l0": np.ones((12, 3))}
    >>> np.savez("model.npz", **weights)
    >>> jseq.convert.load("model.npz")
    {'enc': <Imported lstm 7 -> 3, no bias>}
    """
    with open_layers(path) as found:
        return import_layers(found, names, options)


@contextlib.contextmanager
def open_layers(path: str | os.PathLike[str]) -> Iterator[Found]:
    """A file's layers, each of which can be read until the context ends."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(
            f"path must be a file's path, got {type(path).__name__}; "
            "the from_* functions take models and arrays in memory"
        )
    with contextlib.ExitStack() as resources:
        yield Finder().find(Path(path), resources)
