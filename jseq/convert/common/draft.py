"""How a layer as its source describes it becomes an `Imported`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jseq._src.core.checks import warn
from jseq._src.core.params import read_layout
from jseq.convert.common.activations import BY_NAME, Activation, describe
from jseq.convert.common.arrays import GATE_ORDER, Cell
from jseq.convert.imported import DEFAULTS, Imported, one_member

# Kept in `options` even at their defaults, because frameworks disagree on them.
_ALWAYS_STATED = {("gru", "reset_after"), ("rnn", "activation")}
_SYNONYMS = {
    "nonlinearity": "activation",
    "recurrent_activation": "gate_activation",
    "go_backwards": "reverse",
}
# The ends of notes that several frameworks need.
UNMERGED = "is unsupported, since y holds both directions side by side"
TIME_REVERSED = "returns time reversed, but y is in input order: flip it for the layers that follow"
REPARAMETRISED = (
    "a layer within WeightNorm or SpectralNorm is unsupported: "
    "pass the plain weights that it computes"
)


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
    # How the source shows that it is not the plain layer. Any of these refuses the import.
    departures: list[str] = dataclasses.field(default_factory=list)
    activations: Mapping[str, Activation] = dataclasses.field(default_factory=lambda: BY_NAME)

    def settle(self, given: Mapping[str, Any]) -> tuple[Imported, list[str]]:
        """The layer, and what its user must be told."""
        read_layout(one_member(self.params), self.kind)
        defaults = DEFAULTS[self.kind]
        chosen = dict(self._option(key, value) for key, value in given.items() if value is not None)
        if not chosen.pop("plain", False) and self.departures:
            raise ValueError(
                f"{'; '.join(dict.fromkeys(self.departures))}. An import may compute something "
                "else. To take the plain layer all the same, pass its own weights alone to a "
                "from_* function, or give load the option plain=True for it"
            )
        if missing := [why for key, why in self.unknown.items() if key not in chosen]:
            raise ValueError("; ".join(missing))
        options = defaults | self.options | chosen
        if options["reverse"] and "l0_reverse" in self.params:
            raise ValueError("a bidirectional layer that also runs in reverse is unsupported")
        notes = list(self.notes)
        settled = {*chosen, *["reverse"] * ("l0_reverse" in self.params)}
        if guesses := [f"{k}={describe(options[k])}" for k in self.assumed if k not in settled]:
            notes.append(
                f"assumed {', '.join(guesses)}, which the weights do not record; "
                "state these options to confirm or override them"
            )
        stated = {
            key: value
            for key, value in options.items()
            if value is not defaults.get(key) or (self.kind, key) in _ALWAYS_STATED
        }
        dtype = np.result_type(*{leaf.dtype for leaf in jax.tree.leaves(self.params)})
        params = {
            name: {key: jnp.asarray(leaf.astype(dtype, copy=False)) for key, leaf in cell.items()}
            for name, cell in self.params.items()
        }
        return Imported(self.kind, params, stated), notes

    def note_extras(self, module: str, extras: Mapping[str, Any]) -> None:
        """Arrays within the layer's name that its framework's own layer does not have."""
        inputs, width = self.params["l0"]["kernel"].shape[-2:] if "l0" in self.params else (0, 0)
        hidden = width // len(GATE_ORDER[self.kind])

        def fits_the_cell(shape: Any) -> bool:
            sizes = set(shape) - {1}
            return width in sizes - {hidden} or (hidden in sizes and sizes <= {3, inputs, hidden})

        # A layer with no name may simply have been saved beside the rest of its model.
        if inside := [
            key for key, a in extras.items() if module or fits_the_cell(getattr(a, "shape", ()))
        ]:
            self.departures.append(f"it holds {inside[:4]}, which the standard layer does not have")
        elif extras:
            self.notes.append(f"ignored {list(extras)[:4]}, assuming that they are not the cell's")

    def finish(self, **given: Any) -> Imported:
        layer, notes = self.settle(given)
        for note in notes:
            warn(note)
        return layer

    def _option(self, given_key: str, value: Any) -> tuple[str, Any]:
        key = _SYNONYMS.get(given_key, given_key)
        defaults = DEFAULTS[self.kind]
        if key not in {*defaults, "plain"} or (given_key == "nonlinearity" and self.kind != "rnn"):
            raise ValueError(
                f"{given_key!r} is not an option of this {self.kind.upper()}, "
                f"which takes {', '.join(defaults)}"
            )
        if key == "plain" or isinstance(defaults[key], bool):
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
