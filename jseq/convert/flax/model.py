"""Flax's variables, states and modules in memory."""

import sys
from collections.abc import Mapping
from typing import Any

from jseq._src.jax_utils.activations import same_function
from jseq.convert.common.activations import Activation
from jseq.convert.common.arrays import flatten
from jseq.convert.common.draft import TIME_REVERSED, UNMERGED, Draft
from jseq.convert.common.found import pick
from jseq.convert.common.optimisers import without_optimiser_layers
from jseq.convert.common.subclasses import comes_from, departures, derives_from
from jseq.convert.flax.weights import AS_BIDIRECTIONAL, find_flax, without_boxes
from jseq.convert.imported import DEFAULTS, Imported
from jseq.convert.own import find_jseq

_FLAX, _JSEQ = ("flax.",), ("flax.", "jseq.")


def from_flax(
    params: Any,
    *,
    prefix: str = "",
    reverse: bool = False,
    activation: Activation | None = None,
    gate_activation: Activation | None = None,
    reset_after: bool | None = None,
) -> Imported:
    """Imports a Flax `LSTMCell`, `OptimizedLSTMCell`, `GRUCell` or `SimpleCell`, or a jseq layer.

    Flax's carry is `(c, h)`, each [B, H]; jseq's state is `(h, c)`, each [D, B, H].

    Args:
      params: Linen variables or parameters, an nnx state, or an nnx module: of a cell, an `RNN`,
        a `Bidirectional` or a whole model. Two cells under the keys `forward_rnn` and
        `backward_rnn` make one bidirectional layer. Leading axes, as over seeds, are kept.
      prefix: The layer's path in a model that has several, such as "encoder/rnn".
      reverse: True for a cell that ran backwards in time.
      activation, gate_activation: The cell's `activation_fn` and `gate_fn`, if not Flax's
        defaults.
      reset_after: That of a jseq `GRU`, if not the default.

    Parameters record none of the last four. An nnx module records them all.

    >>> import jseq
    >>> from flax import nnx
    >>> jseq.convert.from_flax(nnx.OptimizedLSTMCell(7, 3, rngs=nnx.Rngs(0)))
    <Imported lstm 7 -> 3>
    """
    # Whoever holds a Flax object has imported Flax, which is slow to import otherwise.
    nnx, meta = sys.modules.get("flax.nnx"), sys.modules.get("flax.core.meta")
    module = params if nnx and isinstance(params, nnx.Module) else None
    if nnx and module is not None:
        # Not only `Param`: a frozen weight may be any kind of variable.
        params = nnx.state(module, nnx.Not(nnx.Any(nnx.RngState, nnx.Intermediate)))
    if not isinstance(params, Mapping):
        raise TypeError(f"params must be a mapping or an nnx module, got {type(params).__name__}")
    statistics = {}
    if module is None and "params" in params and not str(prefix).startswith("params/"):
        statistics = flatten({"batch_stats": params.get("batch_stats", {})}, "/")
        params = params["params"]
    arrays = flatten(params, "/") | statistics
    if nnx:
        arrays = {k: v.get_value() if isinstance(v, nnx.Variable) else v for k, v in arrays.items()}
    arrays = without_boxes(meta.unbox(arrays) if meta else arrays)
    own = find_jseq(arrays)
    found = find_flax(arrays) | own
    found = found if prefix else without_optimiser_layers(found)
    expected = "the parameters of an LSTMCell, a GRUCell, a SimpleCell or one of jseq's layers"
    name = pick(found, prefix, expected, f". {AS_BIDIRECTIONAL}")
    draft = found[name]()
    if module is not None:
        (_apply_own_layer if name in own else _apply_module)(draft, _submodule(module, name))
    draft.assumed = ["activation"] if module is None and draft.kind == "rnn" else []
    return draft.finish(
        reverse=None if reverse is False else reverse,
        activation=activation,
        gate_activation=gate_activation,
        reset_after=reset_after,
    )


def _submodule(model: Any, path: str) -> Any:
    for key in filter(None, path.split("/")):
        if hasattr(model, key) and not isinstance(model, dict):
            model = getattr(model, key)
        else:
            model = model[int(key) if key.isdigit() else key]
    return model


def _apply_own_layer(draft: Draft, layer: Any) -> None:
    if derives_from(layer, ("jseq.",), "LSTM", "GRU", "RNN"):
        draft.options = {option: getattr(layer, option) for option in DEFAULTS[draft.kind]}
        draft.unknown = {}
        draft.notes += departures(layer, _JSEQ)
    else:
        draft.notes.append(
            f"assumed that {type(layer).__name__} calls jseq.{draft.kind} with the options given "
            "here, or else the defaults; pass its parameters to confirm that"
        )


def _apply_module(draft: Draft, layer: Any) -> None:
    """Adds what an nnx module records beyond its parameters."""
    both = "l0_reverse" in draft.params
    rnns = [layer.forward_rnn, layer.backward_rnn] if both else [layer]
    cells = [getattr(rnn, "cell", rnn) for rnn in rnns]
    first, last = (_activations_of(cell, draft.kind) for cell in (cells[0], cells[-1]))
    if not all(same_function(first[option], last[option]) for option in first):
        raise ValueError("activations that differ between the two directions are unsupported")
    draft.options = first | {"reverse": not both and bool(getattr(layer, "reverse", False))}
    if both and not comes_from(_FLAX, getattr(layer, "merge_fn", None)):
        draft.notes.append(f"its merge_fn {UNMERGED}")
    if draft.options["reverse"] and not getattr(layer, "keep_order", True):
        draft.notes.append(f"with keep_order=False, Flax {TIME_REVERSED}")
    # Any other holder of a cell is the user's model, whose wiring is theirs to port.
    parts = [part for part in (layer, *rnns) if derives_from(part, _FLAX, "RNN", "Bidirectional")]
    parts += [part for cell in cells for _, part in sys.modules["flax.nnx"].iter_modules(cell)]
    draft.notes += dict.fromkeys(note for part in parts for note in _departures(part))


def _activations_of(cell: Any, kind: str) -> dict[str, Activation]:
    if not (callable(cell) and comes_from(_FLAX, type(cell).__call__)):
        raise ValueError(f"the custom cell {type(cell).__name__} is unsupported")
    if getattr(cell, "residual", False):
        raise ValueError("SimpleCell(residual=True) is unsupported")
    gates = {} if kind == "rnn" else {"gate_activation": cell.gate_fn}
    return {"activation": cell.activation_fn} | gates


def _departures(part: Any) -> list[str]:
    name, notes = type(part).__name__, departures(part, _FLAX)
    if not derives_from(part, _FLAX, "RNN", "Bidirectional", "RNNCellBase", "Linear"):
        notes.append(f"assumed that {name}, within the cell, computes what nnx.Linear does")
    if hasattr(part, "dot_general") and not comes_from(("jax.",), part.dot_general):
        notes.append(f"{name} has a dot_general of its own, which is not imported")
    start = getattr(part, "carry_init", None)
    if start is not None and getattr(start, "__name__", "") != "zeros":
        notes.append(f"{name} has a carry_init. That is not a weight: pass its result as `state`")
    return notes
