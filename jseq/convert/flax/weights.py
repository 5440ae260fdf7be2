"""The cells of Flax, linen and nnx, alone or inside `RNN` and `Bidirectional`."""

import functools
import re
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from jseq.convert.common.activations import Activation
from jseq.convert.common.arrays import (
    Cell,
    flatten,
    group_by_module,
    kind_of,
    make_cell,
    others_within,
    take,
)
from jseq.convert.common.draft import TIME_REVERSED, UNMERGED, Draft
from jseq.convert.common.found import Found, pick
from jseq.convert.imported import Imported

_LEAVES = r"(?:[ih][ifgorzn]?|if_|dense_[ih])/(?:kernel|bias)"
_WRAPPERS = re.compile(r"(?:^|[./])(?:(forward|backward)_rnn(?:[./]cell)?|cell)$")


def from_flax(
    params: Any,
    *,
    prefix: str = "",
    activation: Activation | None = None,
    gate_activation: Activation | None = None,
) -> Imported:
    """Imports a Flax `LSTMCell`, `OptimizedLSTMCell`, `GRUCell` or `SimpleCell` as one layer.

    Flax's carry is `(c, h)`, each [B, H]; jseq's state is `(h, c)`, each [D, B, H].

    Args:
      params: Linen variables or parameters, an nnx state, or an nnx module: of a cell, an `RNN`,
        a `Bidirectional` or a whole model. Two cells under the keys `forward_rnn` and
        `backward_rnn` make one bidirectional layer.
      prefix: The layer's path in a model that has several, such as "encoder/rnn".
      activation, gate_activation: The cell's `activation_fn` and `gate_fn`, if not Flax's
        defaults. Parameters do not record them; an nnx module does.

    >>> import jseq
    >>> from flax import nnx
    >>> jseq.convert.from_flax(nnx.OptimizedLSTMCell(7, 3, rngs=nnx.Rngs(0)))
    <Imported lstm 7 -> 3>
    """
    # Whoever holds a Flax object has imported Flax, which is slow to import otherwise.
    nnx, meta = sys.modules.get("flax.nnx"), sys.modules.get("flax.core.meta")
    module = params if nnx and isinstance(params, nnx.Module) else None
    if nnx and module is not None:
        params = nnx.state(module, nnx.Param)
    if nnx and isinstance(params, nnx.State):
        params = nnx.to_pure_dict(params)
    if not isinstance(params, Mapping):
        raise TypeError(f"params must be a mapping or an nnx module, got {type(params).__name__}")
    if module is None and "params" in params and not str(prefix).startswith("params/"):
        params = params["params"]
    arrays = flatten(params, "/")
    found = find_flax(meta.unbox(arrays) if meta else arrays)
    name = pick(found, prefix, "the parameters of an LSTMCell, a GRUCell or a SimpleCell")
    draft = found[name]()
    if module is not None:
        _apply_module(draft, module, name)
    if module is not None or draft.kind != "rnn":
        draft.assumed = []
    return draft.finish(activation=activation, gate_activation=gate_activation)


def find_flax(arrays: Mapping[str, Any]) -> Found:
    modules = group_by_module(arrays, _LEAVES)
    layers: dict[str, dict[str | None, str]] = {}
    for path, leaves in modules.items():
        sides = {key.removeprefix("dense_")[0] for key in leaves if key.endswith("kernel")}
        if sides == {"i", "h"}:
            wrapper = _WRAPPERS.search(path)
            name = path[: wrapper.start()] if wrapper else path
            layers.setdefault(name, {})[wrapper[1] if wrapper else None] = path

    def read(paths: Mapping[str | None, str]) -> Draft:
        draft = _read_layer({side: modules[path] for side, path in paths.items()})
        extras = [key for p in paths.values() for key in others_within(arrays, p, modules[p])]
        draft.note_ignored([key for key in extras if "rngs" not in re.split("[./]", key)])
        return draft

    return {name: functools.partial(read, paths) for name, paths in layers.items()}


def _read_layer(cells: Mapping[str | None, Mapping[str, Any]]) -> Draft:
    if cells.keys() not in ({None}, {"forward", "backward"}):
        raise ValueError(
            "a Bidirectional needs both forward_rnn and backward_rnn; "
            "if they share a cell, put its parameters under each key"
        )
    kind, first = _read_cell(cells.get(None) or cells["forward"])
    params = {"l0": first}
    if "backward" in cells:
        params["l0_reverse"] = _read_cell(cells["backward"])[1]
    assumed = ["activation"] if kind == "rnn" else ["activation", "gate_activation"]
    return Draft(kind, params, assumed=assumed)


def _read_cell(leaves: Mapping[str, Any]) -> tuple[str, Cell]:
    leaves = {k.removeprefix("dense_").replace("if_", "if"): v for k, v in leaves.items()}
    present = {key.partition("/")[0][1:] for key in leaves}
    gates = next((g for g in (list("ifgo"), list("rzn"), [""]) if present == set(g)), None)
    if gates is None:
        cell = "MGUCell" if present == {"f", "n"} else f"a cell with the gates {sorted(present)}"
        raise ValueError(f"{cell} is unsupported")
    kernels, biases = [], []
    for side in "ih":
        blocks = [take(leaves, f"{side}{gate}/kernel", 2) for gate in gates]
        kernels.append(np.concatenate(blocks, axis=1))
        names = [f"{side}{gate}/bias" for gate in gates]
        parts = [
            take(leaves, name, 1) if name in leaves else np.zeros_like(block[0])
            for name, block in zip(names, blocks, strict=True)
        ]
        biases.append(np.concatenate(parts) if leaves.keys() & names else None)
    kind = kind_of(kernels[1])
    return kind, make_cell(kind, kernels[0], kernels[1], *biases)


def _apply_module(draft: Draft, model: Any, name: str) -> None:
    """Adds what an nnx module records beyond its parameters."""
    layer = model
    for key in filter(None, name.split("/")):
        if hasattr(layer, key):
            layer = getattr(layer, key)
        else:
            layer = layer[int(key) if key.isdigit() else key]
    both = "l0_reverse" in draft.params
    rnns = [layer.forward_rnn, layer.backward_rnn] if both else [layer]
    settings = []
    for cell in (getattr(rnn, "cell", rnn) for rnn in rnns):
        if not type(cell).__call__.__module__.startswith("flax."):
            raise ValueError(f"the custom cell {type(cell).__name__} is unsupported")
        if getattr(cell, "residual", False):
            raise ValueError("SimpleCell(residual=True) is unsupported")
        settings.append({"activation": cell.activation_fn})
        if draft.kind != "rnn":
            settings[-1]["gate_activation"] = cell.gate_fn
    if settings[0] != settings[-1]:
        raise ValueError("activations that differ between the two directions are unsupported")
    draft.options = settings[0] | {"reverse": not both and bool(getattr(layer, "reverse", False))}
    if both and not getattr(getattr(layer, "merge_fn", None), "__module__", "").startswith("flax."):
        draft.notes.append(f"its merge_fn {UNMERGED}")
    if draft.options["reverse"] and not getattr(layer, "keep_order", True):
        draft.notes.append(f"with keep_order=False, Flax {TIME_REVERSED}")
