"""What importers return."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

import jseq
from jseq._src.params import read_layout
from jseq.convert.common.activations import describe

DEFAULTS: dict[str, dict[str, Any]] = {
    "lstm": {"activation": jnp.tanh, "gate_activation": jax.nn.sigmoid, "reverse": False},
    "rnn": {"activation": jnp.tanh, "reverse": False},
}
DEFAULTS["gru"] = DEFAULTS["lstm"] | {"reset_after": True}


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
    layout = read_layout(one_bias_row(layer.params), layer.kind)
    first = layer.params["l0"]
    facts = [f"{layer.kind} {layout.input_size} -> {layout.hidden_size}"]
    facts += [f"{layout.num_layers} layers"] * (layout.num_layers > 1)
    facts += ["bidirectional"] * ("l0_reverse" in layer.params)
    facts += [f"projected to {len(first['recurrent_kernel'])}"] * ("projection" in first)
    facts += ["peepholes"] * ("peephole" in first)
    facts += ["no bias"] * ("bias" not in first)
    return ", ".join(facts + [f"{key}={describe(value)}" for key, value in layer.options.items()])


def one_bias_row(params: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
    """MegEngine's cell may have a bias per example, which only the step functions take."""
    return {
        name: {k: v[0] if k == "bias" and v.ndim == 2 else v for k, v in cell.items()}
        for name, cell in params.items()
    }
