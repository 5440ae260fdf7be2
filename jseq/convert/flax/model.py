"""Flax's variables, states and modules in memory."""

import sys
from collections.abc import Mapping
from typing import Any

import jax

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
    reverse: bool | None = None,
    activation: Activation | None = None,
    gate_activation: Activation | None = None,
    reset_after: bool | None = None,
) -> Imported:
    """Imports a Flax `LSTMCell`, `OptimizedLSTMCell`, `GRUCell` or `SimpleCell`, or a jseq layer.

    Flax's carry is `(c, h)`, each [B, H]; jseq's state is `(h, c)`, each [D, B, H].

    Args:
      params: An nnx module, a bound linen module, linen variables or parameters, or an nnx state:
        of a cell, an `RNN`, a `Bidirectional` or a whole model. Two cells under the keys
        `forward_rnn` and `backward_rnn` make one bidirectional layer. Leading axes, as over
        seeds, are kept.
      prefix: The layer's path in a model that has several, such as "encoder/rnn".
      reverse: Whether the cell ran backwards in time.
      activation, gate_activation: The cell's `activation_fn` and `gate_fn`.
      reset_after: That of a jseq `GRU`.

    A module records the last four. With parameters alone, or a cell that linen makes inside
    `@compact`, a warning states those that were assumed.

    >>> import jseq
    >>> from flax import nnx
    >>> jseq.convert.from_flax(nnx.OptimizedLSTMCell(7, 3, rngs=nnx.Rngs(0)))
    <Imported lstm 7 -> 3>
    """
    # Whoever holds a Flax object has imported Flax, which is slow to import otherwise.
    nnx, meta = sys.modules.get("flax.nnx"), sys.modules.get("flax.core.meta")
    module = params if nnx and isinstance(params, nnx.Module) else None
    bound = params if derives_from(params, ("flax.linen.",), "Module") else None
    if bound is not None:
        if bound.scope is None:
            raise TypeError("a linen module holds no parameters: pass model.bind(variables)")
        params = bound.variables
    if nnx and module is not None:
        # Not only `Param`: a frozen weight may be any kind of variable.
        params = nnx.state(module, nnx.Not(nnx.Any(nnx.RngState, nnx.Intermediate)))
    if not isinstance(params, Mapping):
        raise TypeError(f"params must be a mapping or a Flax module, got {type(params).__name__}")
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
        (_apply_own_layer if name in own else _apply_nnx)(draft, _submodule(module, name))
    elif bound is not None:
        _apply_linen(draft, bound, name, name in own)
    return draft.finish(
        reverse=reverse,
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
        draft.unknown, draft.assumed = {}, []
        draft.departures += departures(layer, _JSEQ)


def _apply_nnx(draft: Draft, layer: Any) -> None:
    rnns = [layer.forward_rnn, layer.backward_rnn] if "l0_reverse" in draft.params else [layer]
    cells = [getattr(rnn, "cell", rnn) for rnn in rnns]
    inner = [part for cell in cells for _, part in sys.modules["flax.nnx"].iter_modules(cell)]
    _apply_modules(draft, cells, layer, [layer, *rnns], inner)


def _apply_linen(draft: Draft, model: Any, name: str, is_own: bool) -> None:
    """What is made inside `@compact` exists only during a call, so its options stay assumed."""
    modules = _bound_modules(model)
    path = (*model.path, *filter(None, name.split("/")))
    if is_own:
        return _apply_own_layer(draft, modules.get(path))
    sides = [("forward_rnn",), ("backward_rnn",)] if "l0_reverse" in draft.params else [()]
    cells = [modules.get((*path, *s, "cell"), modules.get((*path, *s))) for s in sides]
    if any(not derives_from(cell, _FLAX, "RNNCellBase") for cell in cells):
        return None
    # A cell's parameters lie where it was made, which need not be within what runs it.
    rnns = [m for m in modules.values() if _is_runner(m) and _holds(m, cells, "cell")]
    pairs = [m for m in modules.values() if _holds(m, rnns, "forward_rnn", "backward_rnn")]
    pairs = list(filter(_is_runner, pairs))
    _apply_modules(draft, cells, (pairs or rnns or cells)[0], [*pairs, *rnns], cells)
    directions = {
        _holds(pair, [rnn], "backward_rnn") if pair else bool(rnn.reverse)
        for rnn in rnns
        for pair in [p for p in pairs if _holds(p, [rnn], "forward_rnn", "backward_rnn")] or [None]
    }
    if len(cells) == 1 and len(directions) == 2:
        draft.unknown["reverse"] = "the model runs this cell in both directions: give reverse"
    elif len(cells) == 1 and directions:
        draft.options["reverse"] = directions.pop()
    # The model's own code runs it, or `linen.scan`, whose class does not show its direction.
    elif not directions and (cells[0] is not model or "Scan" in type(model).__name__):
        draft.assumed = ["reverse"]
    return None


def _bound_modules(model: Any) -> dict[tuple[str, ...], Any]:
    """A linen module and those that its attributes hold, at any depth, by their paths."""
    modules, pending = {}, [model]
    while pending:
        module = pending.pop()
        is_bound = derives_from(module, _FLAX, "Module") and getattr(module, "scope", None)
        if is_bound and module.path not in modules:
            modules[module.path] = module
            dir(module)  # This runs `setup`.
            pending += jax.tree.leaves([v for k, v in vars(module).items() if "parent" not in k])
    return modules


def _is_runner(module: Any) -> bool:
    """Any other holder of a cell is the user's model, whose wiring is theirs to port."""
    return derives_from(module, _FLAX, "RNN", "Bidirectional")


def _holds(module: Any, parts: list[Any], *attributes: str) -> bool:
    paths = {getattr(vars(module).get(attribute), "path", None) for attribute in attributes}
    return any(part.path in paths for part in parts)


def _apply_modules(
    draft: Draft, cells: list[Any], layer: Any, holders: list[Any], inner: list[Any]
) -> None:
    """Adds what the cells, and the `layer` that runs them, record beyond their parameters."""
    both = len(cells) == 2
    first, last = (_activations_of(cell, draft.kind) for cell in (cells[0], cells[-1]))
    if not all(same_function(first[option], last[option]) for option in first):
        raise ValueError("activations that differ between the two directions are unsupported")
    draft.options = first | {"reverse": not both and bool(getattr(layer, "reverse", False))}
    draft.assumed = []
    if both and not comes_from(_FLAX, getattr(layer, "merge_fn", None)):
        draft.departures.append(f"its merge_fn {UNMERGED}")
    if draft.options["reverse"] and not getattr(layer, "keep_order", True):
        draft.notes.append(f"with keep_order=False, Flax {TIME_REVERSED}")
    for part in (*filter(_is_runner, holders), *inner):
        draft.departures += _departures(part)


def _activations_of(cell: Any, kind: str) -> dict[str, Activation]:
    if not (callable(cell) and comes_from(_FLAX, type(cell).__call__)):
        raise ValueError(f"the custom cell {type(cell).__name__} is unsupported")
    if getattr(cell, "residual", False):
        raise ValueError("SimpleCell(residual=True) is unsupported")
    gates = {} if kind == "rnn" else {"gate_activation": cell.gate_fn}
    return {"activation": cell.activation_fn} | gates


def _departures(part: Any) -> list[str]:
    name, facts = type(part).__name__, departures(part, _FLAX)
    if not derives_from(part, _FLAX, "RNN", "Bidirectional", "RNNCellBase", "Linear"):
        facts.append(f"{name}, within the cell, is not nnx.Linear")
    if hasattr(part, "dot_general") and not comes_from(("jax.",), part.dot_general):
        facts.append(f"{name} has a dot_general of its own")
    start = getattr(part, "carry_init", None)
    if start is not None and getattr(start, "__name__", "") != "zeros":
        facts.append(f"{name} has a carry_init, whose result you would have to pass as `state`")
    return facts
