"""The equations of the LSTM, the GRU and the plain RNN."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jseq._src import checks
from jseq._src.params import Cell

Activation = Callable[[Array], Array]
# (h, c) for an LSTM, and (h,) otherwise.
State = tuple[Array, ...]
# `times(name, a)` is `a` times the matrix of that name. The scan supplies it, and so decides
# where the matrix's gradient is computed.
Times = Callable[[str, Array], Array]


class Equations(NamedTuple):
    """A kind of cell with the options that its parameters do not record."""

    kind: str
    activation: Activation = jnp.tanh
    gate_activation: Activation = jax.nn.sigmoid
    reset_after: bool = True
    precision: lax.PrecisionLike = None

    @property
    def adds_products(self) -> bool:
        """Whether the input's product and the recurrent one are used only through their sum."""
        return self.kind != "gru"

    def dot(self, a: Array, matrix: Array) -> Array:
        return lax.dot_general(a, matrix, (((a.ndim - 1,), (0,)), ((), ())), self.precision)

    def from_input(self, cell: Cell, x: Array) -> Array:
        """The part of the gates that does not depend on the state: `x W + b`."""
        return plus_bias(self.dot(x, cell["kernel"]), cell.get("bias"))

    def matrices(self, cell: Cell) -> dict[str, Array]:
        """The matrices by which `update` multiplies, under the names that it gives `times`."""
        recurrent = cell["recurrent_kernel"]
        if self.kind == "gru" and not self.reset_after:
            gates, candidate = jnp.split(recurrent, [2 * len(recurrent)], axis=1)
            return {"recurrent": gates, "candidate": candidate}
        projection = {"projection": cell["projection"]} if "projection" in cell else {}
        return {"recurrent": recurrent} | projection

    def update(
        self, cell: Cell, from_input: Array, state: State, times: Times, keep: Array | None = None
    ) -> State:
        """The next state. `keep` is the scaled mask of recurrent dropout."""
        fed_back = state[0] if keep is None else state[0] * keep
        return _UPDATES[self.kind](self, cell, from_input, fed_back, times, *state)

    def step(self, cell: Cell, x: Array, state: State) -> State:
        matrices = self.matrices(cell)
        from_input = self.from_input(cell, x)
        return self.update(cell, from_input, state, lambda name, a: self.dot(a, matrices[name]))


def checked_equations(
    kind: str,
    activation: Any,
    precision: Any,
    gate_activation: Any = jax.nn.sigmoid,
    reset_after: Any = True,
) -> Equations:
    return Equations(
        kind,
        checks.function("activation", activation),
        checks.function("gate_activation", gate_activation),
        checks.boolean("reset_after", reset_after),
        checks.precision(precision),
    )


def public_state(state: State) -> Any:
    return state if len(state) > 1 else state[0]


def plus_bias(a: Array, bias: Array | None) -> Array:
    return a if bias is None else a + lax.broadcast_to_rank(bias, a.ndim)


def _lstm(
    eq: Equations, cell: Cell, from_input: Array, fed_back: Array, times: Times, h: Array, c: Array
) -> State:
    def gate(total: Array, index: int, c: Array) -> Array:
        if "peephole" in cell:
            total += lax.broadcast_to_rank(cell["peephole"][index], c.ndim) * c
        return eq.gate_activation(total)

    i, f, g, o = jnp.split(from_input + times("recurrent", fed_back), 4, axis=-1)
    c = gate(f, 1, c) * c + gate(i, 0, c) * eq.activation(g)
    h = gate(o, 2, c) * eq.activation(c)
    return times("projection", h) if "projection" in cell else h, c


def _gru(
    eq: Equations, cell: Cell, from_input: Array, fed_back: Array, times: Times, h: Array
) -> State:
    x_r, x_z, x_n = jnp.split(from_input, 3, axis=-1)
    h_r, h_z, *h_n = jnp.split(times("recurrent", fed_back), 3 if eq.reset_after else 2, axis=-1)
    r, z = eq.gate_activation(x_r + h_r), eq.gate_activation(x_z + h_z)
    bias = cell.get("candidate_bias")
    if eq.reset_after:
        n = eq.activation(x_n + r * plus_bias(h_n[0], bias))
    else:
        n = eq.activation(x_n + plus_bias(times("candidate", r * fed_back), bias))
    return ((1 - z) * n + z * h,)


def _rnn(
    eq: Equations, cell: Cell, from_input: Array, fed_back: Array, times: Times, h: Array
) -> State:
    return (eq.activation(from_input + times("recurrent", fed_back)),)


_UPDATES: dict[str, Callable[..., State]] = {"lstm": _lstm, "gru": _gru, "rnn": _rnn}
