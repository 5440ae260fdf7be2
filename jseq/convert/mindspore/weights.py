"""MindSpore's layers, which use PyTorch's names and layout."""

import re
from collections.abc import Mapping
from typing import Any

from jseq.convert.common.arrays import group_by_module
from jseq.convert.common.found import Found, refusal
from jseq.convert.torch.weights import find_torch

# An optimiser saves its state under the parameter's name, behind one of these.
OPTIMISER_SLOT = re.compile(
    r"(moments?|moment[12]|adam_[mv]|lamb_[mv]|vhat|accum|accum_update|linear|stat"
    r"|mean_square|mean_grad|exp_avg|exp_avg_sq|max_exp_avg_sq)\.(.+)"
)


def find_mindspore(arrays: Mapping[str, Any]) -> Found:
    weights = without_optimiser_state(arrays)
    return find_torch(weights) | find_flat_lstms(weights)


def without_optimiser_state(arrays: Mapping[str, Any]) -> dict[str, Any]:
    def is_optimiser_state(key: str) -> bool:
        match = OPTIMISER_SLOT.fullmatch(key)
        return match is not None and match[2] in arrays

    return {key: value for key, value in arrays.items() if not is_optimiser_state(key)}


def find_flat_lstms(arrays: Mapping[str, Any]) -> Found:
    found: Found = {}
    for name, leaves in group_by_module(arrays, "weight|bias").items():
        weight = leaves.get("weight")
        shape: Any = getattr(weight, "shape", ())
        if len(leaves) == 1 and tuple(shape[1:]) == (1, 1) and shape[0] % 4 == 0:
            found[name] = refusal(
                f"one flat `weight` of shape {list(shape)} is how MindSpore stored an LSTM before "
                "2021, and ops.LSTM still does; its layout depends on the device that wrote it"
            )
    return found
