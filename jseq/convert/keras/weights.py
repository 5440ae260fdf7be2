"""Keras layers and models in memory, and weights that bear Keras's names."""

import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from jseq._src.core.params import CELL_NAME
from jseq.convert.common.activations import Activation
from jseq.convert.common.arrays import flatten
from jseq.convert.common.found import Found, add_layer, amended, pick
from jseq.convert.common.subclasses import departures
from jseq.convert.imported import Imported
from jseq.convert.keras.layer import Version, Weights, add_keras_layer

_WEIGHT = re.compile(r"(?:(?P<scope>.*)[./])?(?P<leaf>[^./]*?)(?:_\d+)?(?::\d+)?", re.DOTALL)
_CELL_SCOPE = re.compile(
    r"([./]stacked_rnn_cells(_\d+)?([./][^./]*)?|[./](lstm|gru|simple_rnn)_cell(_\d+)?)$"
)
_DIRECTION_SCOPE = re.compile(r"(?:^|[./])(forward|backward)_[^./]*$")
_ORDER = {"kernel": 0, "recurrent_kernel": 1, "bias": 2}
_PACKAGES = ("keras.", "tf_keras.", "tensorflow.")


def from_keras(
    layer_or_weights: Any,
    *,
    prefix: str = "",
    activation: Activation | str | None = None,
    gate_activation: Activation | str | None = None,
    reset_after: bool | None = None,
    reverse: bool | None = None,
) -> Imported:
    """Imports a Keras 2 or 3 `LSTM`, `GRU` or `SimpleRNN`, or a `Bidirectional` of one.

    Keras is batch-major: call the result on `x` [B, T, I] with `batch_first=True`.

    Args:
      layer_or_weights: A built layer, cell or model; a layer's `get_weights()`, which is
        `kernel` [I, G*H], `recurrent_kernel` [H, G*H] and any `bias`, once for each direction;
        or a mapping of such weights by their paths.
      prefix: The layer's name in a model that has several.
      activation, gate_activation, reset_after, reverse: Keras's `activation`,
        `recurrent_activation`, `reset_after` and `go_backwards`. A layer records them. With bare
        weights, a warning states those that were assumed.

    >>> import numpy as np, jseq
    >>> weights = [np.ones((7, 9)), np.ones((3, 9)), np.ones((2, 9))]
    >>> jseq.convert.from_keras(
    ...     weights, activation="tanh", gate_activation="sigmoid", reverse=False
    ... )
    <Imported gru 7 -> 3, reset_after=True>
    """
    source = layer_or_weights
    found: Found = {}
    if hasattr(source, "get_weights"):
        for layer in _recurrent_layers(source):
            _add_live_layer(found, layer)
    elif isinstance(source, Mapping):
        found = find_keras(flatten(source, "/"))
    elif isinstance(source, list | tuple):
        half = len(source) // 2
        halves = [source[:half], source[half:]] if len(source) in (4, 6) else [source]
        add_keras_layer(found, "", [[cell] for cell in halves], None, Version())
    else:
        raise TypeError(
            f"expected a Keras layer or its weights, got {type(source).__name__}; "
            "jseq.convert.load reads files"
        )
    draft = found[pick(found, prefix, "an LSTM, a GRU or a SimpleRNN")]()
    return draft.finish(
        activation=activation,
        gate_activation=gate_activation,
        reset_after=reset_after,
        reverse=reverse,
    )


def find_keras(arrays: Mapping[str, Any]) -> Found:
    found: Found = {}
    others = {k: v for k, v in arrays.items() if not re.search(rf"\b{CELL_NAME}[./]\w+$", k)}
    for name, weights in group_layers(group_cells(others)).items():
        add_keras_layer(found, name, weights, None, Version())
    return found


def group_cells(arrays: Mapping[str, Any]) -> dict[str, list[Any]]:
    """The weights of each scope that has a recurrent kernel, in Keras's order."""
    scopes: dict[str, list[tuple[str, Any]]] = {}
    for key, value in arrays.items():
        if match := _WEIGHT.fullmatch(key):
            scopes.setdefault(match["scope"] or "", []).append((match["leaf"], value))
    return {
        scope: [value for _, value in sorted(leaves, key=lambda leaf: _ORDER.get(leaf[0], 3))]
        for scope, leaves in scopes.items()
        if "recurrent_kernel" in dict(leaves)
    }


def layer_scope(cell_scope: str) -> str:
    return _CELL_SCOPE.sub("", cell_scope)


def group_layers(cells: Mapping[str, list[Any]]) -> dict[str, Weights]:
    """Joins the cells of a stack, and the two directions of a `Bidirectional`, by their scopes."""
    stacks: dict[str, list[list[Any]]] = {}
    for scope, weights in cells.items():
        stacks.setdefault(layer_scope(scope), []).append(weights)
    sides: dict[str, list[tuple[str, str]]] = {}
    for scope in stacks:
        match = _DIRECTION_SCOPE.search(scope)
        parent, side = (scope[: match.start()], match[1]) if match else (scope, "")
        sides.setdefault(parent, []).append((side, scope))
    layers: dict[str, Weights] = {}
    for parent, members in sides.items():
        if sorted(side for side, _ in members) == ["backward", "forward"]:
            layers[parent] = [stacks[scope] for _, scope in sorted(members, reverse=True)]
        else:
            layers |= {scope: [stacks[scope]] for _, scope in members}
    return layers


def _recurrent_layers(layer: Any) -> Iterator[Any]:
    is_model = hasattr(layer, "layers")  # It may call one of its layers "cell".
    if not is_model and any(hasattr(layer, a) for a in ("forward_layer", "cell", "state_size")):
        yield layer
        return
    # Only models list their layers in public.
    for child in layer._flatten_layers(include_self=False, recursive=False):
        yield from _recurrent_layers(child)


def _add_live_layer(found: Found, layer: Any) -> None:
    both = hasattr(layer, "forward_layer")
    sides = [layer.forward_layer, layer.backward_layer] if both else [layer]
    cells = [getattr(side, "cell", side) for side in sides]
    weights = [[one.get_weights() for one in getattr(cell, "cells", [cell])] for cell in cells]
    if not weights[0][0]:
        raise ValueError(f"the layer {layer.name!r} has no weights yet: build or call it first")
    module = type(layer).__module__
    spec = {"module": module, "class_name": type(layer).__name__, "config": layer.get_config()}
    version = getattr(sys.modules[module.partition(".")[0]], "__version__", "")
    # A configuration describes the classes that were built, not what was done to them since.
    parts = [layer, *sides, *(one for cell in cells for one in (cell, *getattr(cell, "cells", ())))]
    facts = [fact for part in parts for fact in departures(part, _PACKAGES)]
    own: Found = {}
    add_keras_layer(own, layer.name, weights, spec, Version(version))
    for name, read in own.items():
        add_layer(found, name, amended(read, lambda draft: draft.departures.extend(facts)))
