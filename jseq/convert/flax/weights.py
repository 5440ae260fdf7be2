"""Flax's names for the weights of a cell, alone or inside `RNN` and `Bidirectional`."""

import functools
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from jseq.convert.common.arrays import (
    Cell,
    group_by_module,
    kind_of,
    make_cell,
    others_within,
    stack_axes,
    take,
)
from jseq.convert.common.draft import REPARAMETRISED, Draft
from jseq.convert.common.found import Found

_LEAVES = r"(?:[ih][ifgorznh]?|if_|dense_[ih])/(?:kernel|bias)"
_WRAPPERS = re.compile(r"(?:^|[./])(?:(forward|backward)_rnn(?:[./]cell)?|cell)$")
_BOX = re.compile(r"[./]\.?(raw_)?value\Z")
# What linen's WeightNorm and SpectralNorm keep for each matrix, under the name of its cell.
_NORMALISED = re.compile(rf"([^/]+)/{_LEAVES}/(?:scale|u)\Z")
AS_BIDIRECTIONAL = (
    "A linen Bidirectional that is made inside @compact keeps its cells side by side, forward "
    "first. For one layer of two such cells, call "
    "from_flax({'forward_rnn': first_cell, 'backward_rnn': second_cell}) with their parameters. "
    "For the second alone, give reverse=True"
)


def without_boxes(arrays: Mapping[str, Any]) -> dict[str, Any]:
    """An nnx variable, or a partitioned linen one, is saved as a node with the one leaf `value`."""
    return {_BOX.sub("", key): array for key, array in arrays.items()}


def find_flax(arrays: Mapping[str, Any]) -> Found:
    modules = group_by_module(arrays, _LEAVES)
    layers: dict[str, dict[str | None, str]] = {}
    for path, leaves in modules.items():
        sides = {key.removeprefix("dense_")[0] for key in leaves if key.endswith("kernel")}
        if sides == {"i", "h"}:
            wrapper = _WRAPPERS.search(path)
            name = path[: wrapper.start()] if wrapper else path
            layers.setdefault(name, {})[wrapper[1] if wrapper else None] = path

    for name in [name for name in layers if "layer_instance" in name]:
        layers.pop(name.replace("layer_instance", "scales"), None)  # Those of nnx's WeightNorm.
    normalised = {match[1] for key in arrays if (match := _NORMALISED.search(key))}

    def read(name: str, paths: Mapping[str | None, str]) -> Draft:
        if any({*path.split("/")} & {"layer_instance", *normalised} for path in paths.values()):
            raise ValueError(REPARAMETRISED)
        draft = _read_layer({side: modules[path] for side, path in paths.items()})
        for path in paths.values():
            draft.note_extras(path, others_within(arrays, path, modules[path]))
        return draft

    return {name: functools.partial(read, name, paths) for name, paths in layers.items()}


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
    return Draft(kind, params, assumed=[*assumed, "reverse"])


def _read_cell(leaves: Mapping[str, Any]) -> tuple[str, Cell]:
    leaves = {k.removeprefix("dense_").replace("if_", "if"): v for k, v in leaves.items()}
    present = {key.partition("/")[0][1:] for key in leaves}
    gates = next((g for g in (list("ifgo"), list("rzn"), [""]) if present == set(g)), None)
    if gates is None:
        known = {"fn": "MGUCell", "h": "ConvLSTMCell"}
        cell = known.get("".join(sorted(present)), f"a cell with the gates {sorted(present)}")
        raise ValueError(f"{cell} is unsupported")
    stack = stack_axes(leaves, f"h{gates[0]}/kernel")
    kernels, biases = [], []
    for side in "ih":
        blocks = [take(leaves, f"{side}{gate}/kernel", stack + 2) for gate in gates]
        names = [f"{side}{gate}/bias" for gate in gates]
        parts = [
            take(leaves, name, stack + 1) if name in leaves else np.zeros_like(block[..., 0, :])
            for name, block in zip(names, blocks, strict=True)
        ]
        if any(len({array.shape for array in group}) > 1 for group in (blocks, parts)):
            raise ValueError(f"its gates differ in shape: {[a.shape for a in (*blocks, *parts)]}")
        kernels.append(np.concatenate(blocks, axis=-1))
        biases.append(np.concatenate(parts, axis=-1) if leaves.keys() & names else None)
    kind = kind_of(kernels[1])
    return kind, make_cell(kind, kernels[0], kernels[1], *biases)
