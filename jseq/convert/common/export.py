"""What the exporters check first."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jseq._src.core.params import FlaxLayer, cell_name, read_layout
from jseq.convert.common.activations import describe
from jseq.convert.common.arrays import Cell, as_weight
from jseq.convert.imported import DEFAULTS


def prepare(
    params: Mapping[str, Any] | FlaxLayer, options: Mapping[str, Any], target: str
) -> tuple[str, list[list[Cell]], dict[str, Any]]:
    """The kind, the NumPy cells by layer and direction, and every option with its value."""
    held: dict[str, Any] = {}
    if isinstance(params, FlaxLayer):
        params, held = params._params_and_options()
    cells = _in_native_order(params)
    layout = read_layout(cells)
    defaults = DEFAULTS[layout.kind]
    options = {key: held[key] for key in defaults if key in held} | dict(options)
    for key, value in options.items():
        if key == "reset_state":
            raise ValueError(f"cannot export reset_state: leave it out, and pass {target} a state")
        if key not in defaults:
            raise ValueError(
                f"cannot export {key}={describe(value)} to {target}: "
                f"the options of this {layout.kind.upper()} are {', '.join(defaults)}"
            )
        if not (isinstance(value, bool) if isinstance(defaults[key], bool) else callable(value)):
            expected = "True or False" if isinstance(defaults[key], bool) else "a function"
            raise TypeError(f"{key} must be {expected}, got {value!r}")
    directions = range(layout.directions)
    if options.get("reverse") and len(directions) == 2:
        raise ValueError("reverse=True needs parameters of one direction, got bidirectional ones")
    layers = [
        [
            {key: as_weight(leaf, key) for key, leaf in cells[cell_name(layer, d)].items()}
            for d in directions
        ]
        for layer in range(layout.num_layers)
    ]
    return layout.kind, layers, defaults | dict(options)


def _in_native_order(params: Any) -> Any:
    """With no big-endian array. All else that may be wrong is left for `read_layout`."""
    if isinstance(params, Mapping):
        return {name: _in_native_order(value) for name, value in params.items()}
    is_swapped = isinstance(params, np.ndarray) and not params.dtype.isnative
    return as_weight(params, "a parameter") if is_swapped else params
