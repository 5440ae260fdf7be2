"""One Keras layer, from its weights and whatever is known of its configuration."""

import dataclasses
import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jseq._src.core.params import cell_name
from jseq.convert.common.activations import BY_NAME, Activation, Parametric, exact_gelu
from jseq.convert.common.arrays import Cell, as_weight, kind_of, make_cell
from jseq.convert.common.draft import TIME_REVERSED, UNMERGED, Draft
from jseq.convert.common.found import Found, add_layer, refusal

# A layer as Keras serialises it: {"class_name": ..., "config": {...}}.
Spec = Mapping[str, Any]
# By direction, then by cell of a StackedRNNCells: kernel, recurrent kernel and any bias.
Weights = Sequence[Sequence[Sequence[Any]]]

_KINDS = {
    "LSTM": "lstm",
    "LSTMCell": "lstm",
    "CuDNNLSTM": "lstm",
    "GRU": "gru",
    "GRUCell": "gru",
    "CuDNNGRU": "gru",
    "SimpleRNN": "rnn",
    "SimpleRNNCell": "rnn",
}
RECURRENT_CLASSES = {*_KINDS, "RNN", "Bidirectional", *(f"ConvLSTM{n}D" for n in "123")}
_KERAS_MODULE = re.compile(r"(keras|tf_keras|tensorflow)(\.|$)")


@dataclasses.dataclass(frozen=True)
class Version:
    """The Keras that wrote the weights, or "" if unknown."""

    text: str = ""

    @property
    def number(self) -> tuple[int, ...]:
        return tuple(int(part) for part in re.findall(r"\d{1,9}", self.text)[:2])

    def activations(self) -> dict[str, Activation]:
        names: dict[str, Activation] = {
            **BY_NAME,
            "exponential": jnp.exp,
            "gelu": exact_gelu,
            "leaky_relu": Parametric("LeakyRelu", (0.2,)),
            "log_sigmoid": jax.nn.log_sigmoid,
        }
        if self.number:
            names["hard_sigmoid"] = names[f"keras{2 if self.number < (3,) else 3}_hard_sigmoid"]
        return names

    def default_gate(self) -> str:
        return "hard_sigmoid" if () < self.number < (2, 3) else "sigmoid"


def names_a_class(value: Any) -> bool:
    return isinstance(value, Mapping) and isinstance(value.get("class_name"), str)


def cells_of(spec: Spec) -> list[Any]:
    """The cells of the `StackedRNNCells` in an `RNN`, or none if it has no such thing."""
    match spec:
        case {"config": {"cell": {"config": {"cells": list(cells)}}}}:
            return cells
    return []


def add_keras_layer(
    found: Found, name: str, weights: Weights, spec: Spec | None, version: Version
) -> None:
    """The cells of a stack may differ in size and kind, so each is a layer: "name/0", "name/1"."""
    depth = max(map(len, weights), default=0)
    if not depth:
        add_layer(found, name, refusal("it has no weights in Keras 2's or Keras 3's layout"))
    elif depth > 1 and len(weights) > 1:
        add_layer(found, name, refusal("a Bidirectional of StackedRNNCells is unsupported"))
    else:
        for index in range(depth):
            cells = [stack[index] for stack in weights]
            read = functools.partial(_read_layer, cells, spec, index, version)
            add_layer(found, name if depth == 1 else f"{name}/{index}", read)


def _read_layer(
    cells: Sequence[Sequence[Any]], spec: Spec | None, index: int, version: Version
) -> Draft:
    configs = [None] * len(cells) if spec is None else _cell_configs(spec, index)
    if len(configs) != len(cells):
        raise ValueError(f"it has {len(configs)} directions but weights for {len(cells)}")
    draft, *others = (_read_cell(*pair, version) for pair in zip(cells, configs, strict=True))
    for backward in others:
        draft.params[cell_name(0, 1)] = backward.params["l0"]
        if draft.options.pop("reverse", False):
            raise ValueError("a Bidirectional of a layer with go_backwards=True is unsupported")
        backward.options.pop("reverse", None)
        if (draft.options, draft.unknown) != (backward.options, backward.unknown):
            raise ValueError("options that differ between the two directions are unsupported")
        draft.assumed = [option for option in draft.assumed if option != "reverse"]
        merge_mode = spec["config"].get("merge_mode", "concat") if spec else "concat"
        if merge_mode not in ("concat", None):  # None returns the two halves of y.
            draft.departures.append(f"merge_mode={merge_mode!r} {UNMERGED}")
    if draft.options.get("reverse") and configs[0] and configs[0].get("return_sequences"):
        draft.notes.append(f"with go_backwards=True, Keras {TIME_REVERSED}")
    return draft


def _cell_configs(spec: Spec, index: int) -> list[Any]:
    """For each direction, the layer's configuration merged with its cell's, and its "class"."""
    config = spec["config"]
    if _class_of(spec) != "Bidirectional":
        return [_cell_config(spec, index)]
    sides = config.get("layer"), config.get("backward_layer") or config.get("layer")
    return [_cell_config(_checked(side, "a direction"), index) for side in sides]


def _cell_config(spec: Spec, index: int) -> dict[str, Any]:
    config = spec["config"]
    if _class_of(spec) == "RNN":
        cells, spec = cells_of(spec), _checked(config.get("cell"), "the cell")
        if _class_of(spec) == "StackedRNNCells":
            spec = _checked(cells[index] if index < len(cells) else None, f"cell {index}")
    if _class_of(spec) not in _KINDS:
        raise ValueError(
            f"the class {_class_of(spec)} is unsupported: only Keras's own LSTM, GRU and SimpleRNN "
            "are known. If it computes the same, pass its weights to from_keras"
        )
    return {**config, **spec["config"], "class": spec["class_name"]}


def _checked(spec: Any, what: str) -> Spec:
    if not names_a_class(spec) or not isinstance(spec.get("config"), Mapping):
        raise ValueError(f"its configuration does not describe {what}")
    return spec


def _class_of(spec: Spec) -> str:
    """A class of the user's own is qualified, so that it cannot pass for one of Keras's."""
    module = spec.get("module", "keras")
    return (
        spec["class_name"] if _KERAS_MODULE.match(str(module)) else f"{module}.{spec['class_name']}"
    )


def _read_cell(weights: Sequence[Any], config: Mapping[str, Any] | None, version: Version) -> Draft:
    if len(weights) not in (2, 3):
        raise ValueError(
            f"a custom cell with {len(weights)} weights is unsupported: "
            "expected a kernel, a recurrent kernel and at most one bias"
        )
    if len(getattr(weights[1], "shape", ())) > 2:
        raise ValueError("a convolutional cell (ConvLSTM) is unsupported")
    kind, cell, form = _convert(*weights)
    draft = Draft(kind, {"l0": cell}, activations=version.activations())
    if kind == "gru" and form != "no bias":
        draft.options["reset_after"] = form != "one bias"
    if config is None:
        _assume_defaults(draft, form, version)
    else:
        _apply_config(draft, config, version)
    return draft


def _convert(*weights: Any) -> tuple[str, Cell, str]:
    """The kind, the cell, and the form of the bias, which tells who wrote the weights."""
    kernels = [as_weight(weights[0], "kernel", 2), as_weight(weights[1], "recurrent_kernel", 2)]
    kind = kind_of(kernels[1])
    hidden, width = kernels[1].shape
    biases = [as_weight(bias, "bias") for bias in weights[2:]]
    if not biases:
        form = "no bias"
    elif biases[0].shape == (width,):
        form = "one bias"
    elif biases[0].shape == (2, width) and kind == "gru":
        form, biases = "two biases", list(biases[0])
    elif biases[0].shape == (2 * width,) and kind != "rnn" and kernels[0].shape[1] == width:
        # cuDNN read each gate's [in, H] block as [H, in].
        form, biases = "cudnn", np.split(biases[0], 2)
        kernels = [
            np.hstack([block.reshape(hidden, -1).T for block in np.hsplit(k, width // hidden)])
            for k in kernels
        ]
    else:
        raise ValueError(f"bias must have shape [{width}], got {list(biases[0].shape)}")
    order = "zrn" if kind == "gru" else None
    return kind, make_cell(kind, kernels[0], kernels[1], *biases, order=order), form


def _assume_defaults(draft: Draft, form: str, version: Version) -> None:
    draft.assumed = ["activation", "gate_activation", "reverse"]
    if draft.kind == "rnn":
        draft.assumed.remove("gate_activation")
    elif form == "cudnn":  # Its gates are always sigmoids.
        return
    elif version.text == "2.2.4-tf":
        draft.unknown["gate_activation"] = (
            "the weights do not record gate_activation, and Keras 2.2.4-tf's default is "
            "'hard_sigmoid' under TensorFlow 1 but 'sigmoid' under TensorFlow 2: give it"
        )
    else:
        draft.options["gate_activation"] = draft.activations[version.default_gate()]
    if draft.kind == "gru" and form == "no bias":
        draft.unknown["reset_after"] = "a GRU without a bias does not record reset_after: give it"


def _apply_config(draft: Draft, config: Mapping[str, Any], version: Version) -> None:
    cell, cudnn = draft.params["l0"], config["class"].startswith("CuDNN")
    declared = _KINDS[config["class"]], config.get("units"), config.get("use_bias", True)
    if declared != (draft.kind, len(cell["recurrent_kernel"]), "bias" in cell):
        raise ValueError(
            f"its weights do not fit its configuration, a {config['class']} "
            f"with units={declared[1]} and use_bias={declared[2]}"
        )
    draft.options["reverse"] = bool(config.get("go_backwards", False))
    if draft.kind == "gru":
        reset_after = bool(config.get("reset_after", cudnn))
        if draft.options.setdefault("reset_after", reset_after) != reset_after:
            raise ValueError(f"the shape of its bias contradicts reset_after={reset_after}")
    names = {"activation": config.get("activation", "tanh")}
    if draft.kind != "rnn" and not cudnn:
        names["gate_activation"] = config.get("recurrent_activation", version.default_gate())
    for option, name in names.items():
        if isinstance(name, str | None) and (name or "linear") in draft.activations:
            draft.options[option] = draft.activations[name or "linear"]
        else:
            draft.unknown[option] = (
                f"its {option}, {str(name)[:200]}, is custom or depends on a Keras version "
                "that is not recorded: give that option as a JAX function"
            )
