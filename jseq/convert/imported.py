"""What importers return."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

import jseq
from jseq._src.core.params import read_layout
from jseq._src.jax_utils.activations import picklable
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
      params: That function's parameter tree. Those of models that were stacked over seeds keep
        their leading axes, for `jax.vmap`.
      options: Its keyword arguments, such as `activation`, `reset_after` or, for a learned first
        state, `reset_state`. Never `batch_first`.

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
        if stack := _stack_of(self.params):
            raise ValueError(
                f"these parameters are stacked over {list(stack)}. Run every member with "
                f"jax.vmap(lambda p: jseq.{self.kind}(p, x, **layer.options))(layer.params)"
            )
        return getattr(jseq, self.kind)(self.params, x, state, **(self.options | options))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"options": {key: picklable(v) for key, v in self.options.items()}}

    def __copy__(self) -> "Imported":
        return dataclasses.replace(self)  # Without the stand-ins of `__getstate__`.

    def __repr__(self) -> str:
        return f"<Imported {summarise(self)}>"


def summarise(layer: Imported) -> str:
    member = one_member(layer.params)
    layout, first = read_layout(member, layer.kind), member["l0"]
    facts = [f"{layer.kind} {layout.input_size} -> {layout.hidden_size}"]
    facts += [f"{layout.num_layers} layers"] * (layout.num_layers > 1)
    if stack := _stack_of(layer.params):
        facts.append(f"stacked over {list(stack)}")
    facts += ["bidirectional"] * ("l0_reverse" in layer.params)
    facts += [f"projected to {len(first['recurrent_kernel'])}"] * ("projection" in first)
    facts += ["peepholes"] * ("peephole" in first)
    facts += ["no bias"] * ("bias" not in first)
    facts += [
        "learned first state" if key == "reset_state" else f"{key}={describe(value)}"
        for key, value in layer.options.items()
    ]
    return ", ".join(facts)


def one_member(params: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
    """A tree that `read_layout` can check: the first of a stack, with one row of each bias."""
    stack = _stack_of(params)

    def first(where: str, key: str, leaf: Any) -> Any:
        if leaf.shape[: len(stack)] != stack:
            raise ValueError(
                f"{where}/{key} has shape {list(leaf.shape)}, but l0 is stacked over {list(stack)}"
            )
        # MegEngine's cell may have a bias per example, which only the step functions take.
        axes = len(stack) or int(key == "bias" and leaf.ndim == 2)
        return leaf[(0,) * axes + (...,)] if axes else leaf

    return {name: {k: first(name, k, v) for k, v in cell.items()} for name, cell in params.items()}


def _stack_of(params: Any) -> tuple[int, ...]:
    """Empty for anything but a stack, since the sequence functions have the better errors."""
    cell = params.get("l0") if isinstance(params, Mapping) else None
    matrix = cell.get("recurrent_kernel") if isinstance(cell, Mapping) else None
    return tuple(getattr(matrix, "shape", ()))[:-2]
