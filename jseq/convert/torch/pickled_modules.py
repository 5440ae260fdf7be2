"""What a pickled or TorchScript module records of a layer beyond its weights."""

import re
from collections.abc import Mapping
from typing import Any

from jseq.convert.common.activations import BY_NAME
from jseq.convert.common.draft import Draft
from jseq.convert.common.subclasses import HOOKS
from jseq.convert.torch.pickles import Recipe
from jseq.convert.torch.weights import MODES

OPERATOR = re.compile(r"\btorch\.(quantized_)?(lstm|gru|rnn_tanh|rnn_relu)(_cell)?\(")
_STANDARD = re.compile(
    r"(__torch__\.)?torch\.nn\.modules\.rnn\.(___torch_mangle_\d+\.)?(LSTM|GRU|RNN)(Cell)?"
)
# Scripting keeps the nonlinearity as a constant, and tracing only the call that it led to.
_SCRIPTED = re.compile(r'^ +(?:mode|nonlinearity) : Final\[str\] = "(\w+)"', re.MULTILINE)
_TRACED = re.compile(r"\btorch\.(?:rnn_)?(tanh|relu)")


def is_module(node: Recipe) -> bool:
    return node.name.startswith("__torch__.") or _attribute(node, "_parameters") is not None


def apply_module(module: Recipe, sources: Mapping[str, str], draft: Draft) -> None:
    name, code = module.name.rpartition(".")[2], _code_of(module, sources)
    if not _STANDARD.fullmatch(module.name):
        if code:
            draft.departures.append(f"{name} is not PyTorch's own {draft.kind.upper()}")
        else:  # A pickle holds no code.
            draft.notes.append(
                f"assumed that {name} computes what PyTorch's own {draft.kind.upper()} does"
            )
    for key, value in getattr(module.state, "entries", ()):
        is_filled = isinstance(value, Recipe) and (value.entries or any(value.arguments))
        if isinstance(key, str) and HOOKS.fullmatch(key) and is_filled:
            draft.departures.append(f"{name} has hooks in {key}")
    if _attribute(module, "forward") is not None:
        draft.departures.append(f"{name} overrides forward")
    if re.search(r"__forward_(pre_)?hooks__", code):
        draft.departures.append(f"{name} has forward hooks")
    # An `RNN` runs its `mode`, even if its `nonlinearity` was changed later.
    recorded = _attribute(module, "mode") or _attribute(module, "nonlinearity")
    found = [recorded] if isinstance(recorded, str) else _SCRIPTED.findall(code)
    activations = {MODES.get(one, one) for one in found or _TRACED.findall(code)}
    if draft.kind == "rnn" and activations in ({"tanh"}, {"relu"}):
        draft.options["activation"] = BY_NAME[activations.pop()]
        del draft.unknown["activation"]


def _attribute(module: Recipe, name: str) -> Any:
    return module.state.get(name) if isinstance(module.state, Recipe) else None


def _code_of(module: Recipe, sources: Mapping[str, str]) -> str:
    package, _, name = module.name.rpartition(".")
    classes = f"\n{sources.get(f'code/{package}'.replace('.', '/') + '.py', '')}".split("\nclass ")
    return next((code for code in classes if code.startswith(f"{name}(")), "")
