"""What importers return, and how a layer as a file describes it becomes one."""

import dataclasses
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jseq
from jseq._src.params import read_layout
from jseq.convert._activations import BY_NAME, Activation, describe
from jseq.convert._arrays import Cell
from jseq.convert._guards import parsing

DEFAULTS: dict[str, dict[str, Any]] = {
    "lstm": {"activation": jnp.tanh, "gate_activation": jax.nn.sigmoid, "reverse": False},
    "rnn": {"activation": jnp.tanh, "reverse": False},
}
DEFAULTS["gru"] = DEFAULTS["lstm"] | {"reset_after": True}
# Kept in `options` even at their defaults, because frameworks disagree on them.
_ALWAYS_STATED = {("gru", "reset_after"), ("rnn", "activation")}
_SYNONYMS = {
    "nonlinearity": "activation",
    "recurrent_activation": "gate_activation",
    "go_backwards": "reverse",
}
# The ends of notes that several frameworks need.
UNMERGED = "is left to you: y holds both directions, forward first"
TIME_REVERSED = "returns time reversed, but y is in input order: flip it for the layers that follow"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Imported:
    """A trained recurrent layer: its parameters, and the options that they were trained with.

    Attributes:
      kind: "lstm", "gru" or "rnn", the name of the jseq function that runs it.
      params: That function's parameter tree.
      options: Its keyword arguments, such as `activation` or `reset_after`. Never `batch_first`.

    Calling it with `x` [T, B, I], an optional state and any keyword of that function returns
    `(y, state)`.

    >>> import jax, jax.numpy as jnp, jseq
    >>> layer = jseq.convert.Imported("gru", jseq.init_gru(jax.random.key(0), 7, 3), {})
    >>> y, h = layer(jnp.ones((5, 2, 7)), lengths=[5, 3])
    >>> y.shape, h.shape
    ((5, 2, 3), (1, 2, 3))
    """

    kind: str
    params: dict[str, dict[str, jax.Array]]
    options: dict[str, Any]

    def __post_init__(self) -> None:
        if self.kind not in DEFAULTS:
            raise ValueError(f"kind must be 'lstm', 'gru' or 'rnn', got {self.kind!r}")

    def __call__(self, x: Any, state: Any = None, **options: Any) -> tuple[jax.Array, Any]:
        return getattr(jseq, self.kind)(self.params, x, state, **(self.options | options))

    def __repr__(self) -> str:
        return f"<Imported {summarise(self)}>"


def summarise(layer: Imported) -> str:
    layout = read_layout(_one_bias_row(layer.params), layer.kind)
    first = layer.params["l0"]
    facts = [f"{layer.kind} {layout.input_size} -> {layout.hidden_size}"]
    facts += [f"{layout.num_layers} layers"] * (layout.num_layers > 1)
    facts += ["bidirectional"] * ("l0_reverse" in layer.params)
    facts += [f"projected to {len(first['recurrent_kernel'])}"] * ("projection" in first)
    facts += ["peepholes"] * ("peephole" in first)
    facts += ["no bias"] * ("bias" not in first)
    return ", ".join(facts + [f"{key}={describe(value)}" for key, value in layer.options.items()])


def _one_bias_row(params: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
    """MegEngine's cell may have a bias per example, which only the step functions take."""
    return {
        name: {k: v[0] if k == "bias" and v.ndim == 2 else v for k, v in cell.items()}
        for name, cell in params.items()
    }


@dataclasses.dataclass
class Draft:
    """A layer as its source describes it, before the caller's options fill the gaps."""

    kind: str
    params: dict[str, Cell]
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    # Options that the caller must give, each with the reason.
    unknown: dict[str, str] = dataclasses.field(default_factory=dict)
    # Options that the source does not record and that are taken at its framework's default.
    assumed: list[str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    activations: Mapping[str, Activation] = dataclasses.field(default_factory=lambda: BY_NAME)

    def settle(self, given: Mapping[str, Any]) -> tuple[Imported, list[str]]:
        """The layer, and what its user must be told."""
        read_layout(_one_bias_row(self.params), self.kind)
        defaults = DEFAULTS[self.kind]
        chosen = dict(self._option(key, value) for key, value in given.items() if value is not None)
        if missing := [why for key, why in self.unknown.items() if key not in chosen]:
            raise ValueError("; ".join(missing))
        options = defaults | self.options | chosen
        if options["reverse"] and "l0_reverse" in self.params:
            raise ValueError("a bidirectional layer that also runs in reverse is unsupported")
        notes = list(self.notes)
        if guesses := [f"{k}={describe(options[k])}" for k in self.assumed if k not in chosen]:
            notes.append(
                f"assumed {', '.join(guesses)}, which the weights do not record; "
                "state these options to confirm or override them"
            )
        stated = {
            key: value
            for key, value in options.items()
            if value is not defaults[key] or (self.kind, key) in _ALWAYS_STATED
        }
        dtype = np.result_type(*{leaf.dtype for leaf in jax.tree.leaves(self.params)})
        params = {
            name: {key: jnp.asarray(leaf.astype(dtype, copy=False)) for key, leaf in cell.items()}
            for name, cell in self.params.items()
        }
        return Imported(self.kind, params, stated), notes

    def note_ignored(self, extras: list[str]) -> None:
        """Weights within the layer's name that its framework's own layer does not have."""
        if extras:
            self.notes.append(
                f"ignored {extras[:4]}, which the standard layer does not have: "
                "if this is a custom cell that uses them, its results will differ"
            )

    def finish(self, **given: Any) -> Imported:
        layer, notes = self.settle(given)
        for note in notes:
            _warn(note)
        return layer

    def _option(self, given_key: str, value: Any) -> tuple[str, Any]:
        key = _SYNONYMS.get(given_key, given_key)
        defaults = DEFAULTS[self.kind]
        if key not in defaults or (given_key == "nonlinearity" and self.kind != "rnn"):
            raise ValueError(
                f"{given_key!r} is not an option of this {self.kind.upper()}, "
                f"which takes {', '.join(defaults)}"
            )
        if isinstance(defaults[key], bool):
            if not isinstance(value, bool | np.bool_):
                raise ValueError(f"{given_key} must be True or False, got {value!r}")
            return key, bool(value)
        if callable(value):
            return key, value
        if not isinstance(value, str) or value not in self.activations:
            raise ValueError(
                f"{given_key} must be a function or one of {', '.join(self.activations)}, "
                f"got {value!r}"
            )
        return key, self.activations[value]


# The layers of a model by name. Each is read on demand, so that one refusal spares the others.
Found = dict[str, Callable[[], Draft]]


def refusal(reason: str) -> Callable[[], Draft]:
    def refuse() -> Draft:
        raise ValueError(reason)

    return refuse


def add_layer(found: Found, name: str, read: Callable[[], Draft]) -> None:
    """Adds a layer under its name, with "#2", "#3"... where that is taken."""
    unique, count = name, 1
    while unique in found:
        count += 1
        unique = f"{name}#{count}"
    found[unique] = read


def pick(found: Found, prefix: str, expected: str) -> str:
    """The name of the layer under `prefix`, which may be left out if there is only one."""
    if not isinstance(prefix, str):
        raise TypeError(f"prefix must be a string, got {type(prefix).__name__}")
    if not found:
        raise ValueError(f"found no recurrent layer: expected {expected}")
    for name in (prefix, prefix.rstrip("./"), prefix.rstrip("_")):
        if name in found:
            return name
    if not prefix and len(found) == 1:
        return next(iter(found))
    raise ValueError(f"prefix must name one of the layers {list(found)}, got {prefix!r}")


def settle_layer(read: Callable[[], Draft], given: Mapping[str, Any]) -> tuple[Imported, list[str]]:
    """Reads one layer of a file. Whatever is wrong with it is a ValueError."""
    with parsing("its data"):
        return read().settle(given)


def import_layers(
    found: Found,
    names: Iterable[str] | None = None,
    options: Mapping[str, Mapping[str, Any]] | None = None,
) -> dict[str, Imported]:
    """All the layers asked for, or an error that says which failed and which did not."""
    wanted = list(found) if names is None else [names] if isinstance(names, str) else list(names)
    options = {} if options is None else options
    if not isinstance(options, Mapping) or not all(
        isinstance(value, Mapping) for value in options.values()
    ):
        raise TypeError(
            "options must map each layer's name to a dict, as in "
            f"{{{next(iter(found), 'rnn')!r}: {{'activation': 'relu'}}}}, got {options!r}"
        )
    for argument, listed in (("names", wanted), ("options", options)):
        if strangers := [name for name in listed if name not in found]:
            raise ValueError(f"{argument} has {strangers}, but the layers are {list(found)}")
    layers, notes, failures = {}, [], {}
    for name in filter(set(wanted).__contains__, found):
        try:
            layers[name], remarks = settle_layer(found[name], options.get(name, {}))
            notes += [f"layer {name!r}: {remark}" for remark in remarks]
        except ValueError as error:
            failures[name] = f"\n  {name!r}: {error}"
    if failures:
        others = [name for name in found if name not in failures]
        raise ValueError(
            f"cannot import {len(failures)} of {len(found)} recurrent layers:"
            + "".join(failures.values())
            + (f"\nThe others are {others}: pick them with names=[...]." if others else "")
            + "\nWhat a file does not record goes in load(path, options={name: {option: value}})."
        )
    for note in notes:
        _warn(note)
    return layers


def _warn(message: str) -> None:
    """Warns at the line that called into this package."""
    frame: Any = sys._getframe()
    level = 1
    while frame and os.path.dirname(frame.f_code.co_filename) == os.path.dirname(__file__):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
