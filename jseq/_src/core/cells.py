"""The equations of the LSTM, the GRU and the plain RNN, and the table of those kinds."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jseq._src.core import checks, dtypes
from jseq._src.jax_utils.activations import by_value, same_function
from jseq._src.jax_utils.trace_cache import is_fixed
from jseq._src.jax_utils.user_code import isolated

Activation = Callable[[Array], Array]
# (h, c) for an LSTM, and (h,) otherwise.
State = tuple[Array, ...]
# `times(name, a)` is `a` times the matrix of that name. The scan supplies it, and so decides
# where the matrix's gradient is computed.
Times = Callable[[str, Array], Array]
# What a step leaves for its derivative, each `[*batch, H]`: `GATE_PLANES`, and the state before it.
Planes = tuple[Array, ...]
GATE_PLANES = 4


class Weights(NamedTuple):
    """One cell's parameters, under their names in format 1. None is an absent feature."""

    kernel: Any
    recurrent_kernel: Any
    bias: Any = None
    candidate_bias: Any = None
    projection: Any = None
    peephole: Any = None


class Sums(NamedTuple):
    """What a step's gates are made of, each `[..., G*H]`."""

    from_input: Any  # x W + b
    from_state: Any  # h U and the candidate's bias; None where the cell only adds the two


class CellKind(NamedTuple):
    """A row of `KINDS`."""

    name: str
    gates: int
    state: tuple[str, ...]
    # Whether the input's product and the recurrent one are used only through their sum.
    adds_products: bool
    # (equations, cell, from_input, fed-back h, times, *state) -> (the next state, its planes)
    update: Callable[..., tuple[State, Planes]]
    # (planes, the next state's cotangent) -> those of the `Sums`, and of the state but for `h U`.
    # A kind that has this has a tape, and tuned code in the kernels.
    pull_back: Any = None


class Equations(NamedTuple):
    """A kind of cell with the options that its parameters do not record."""

    kind: CellKind
    activation: Activation = jnp.tanh
    gate_activation: Activation = jax.nn.sigmoid
    reset_after: bool = True
    precision: lax.PrecisionLike = None
    # The half-precision dtype to which the operands of products are rounded, if any.
    half: np.dtype | None = None

    def recognised(self, shape: tuple[int, ...], dtype: np.dtype) -> "Equations":
        """With the standard activations for any that compute the same, and others isolated."""

        def standard(given: Activation, usual: Activation) -> Activation:
            given = given if is_fixed(given) else isolated(given)
            same = given is usual or same_function(given, usual, jax.ShapeDtypeStruct(shape, dtype))
            return usual if same else given

        return self._replace(
            activation=standard(self.activation, jnp.tanh),
            gate_activation=standard(self.gate_activation, jax.nn.sigmoid),
        )

    def nonstandard(self, cell: Mapping[str, Any]) -> str | None:
        """What sets this cell apart from the standard LSTM and GRU, which have tuned kernels.

        The activations must have been `recognised`.
        """
        differences = {
            f"is a plain {self.kind.name.upper()}": not self.kind.pull_back,
            "has a projection": cell.get("projection") is not None,
            "has peepholes": cell.get("peephole") is not None,
            "has reset_after=False": not self.reset_after,
            "has an activation other than tanh": self.activation is not jnp.tanh,
            "has a gate_activation other than sigmoid": self.gate_activation is not jax.nn.sigmoid,
        }
        return next((difference for difference, holds in differences.items() if holds), None)

    def in_half(self, dtype: np.dtype) -> "Equations":
        """With operands in `dtype` if that is half precision, unless an algorithm names others."""
        named = isinstance(self.precision, str | lax.DotAlgorithm | lax.DotAlgorithmPreset)
        return self._replace(half=dtype) if dtype in dtypes.HALF and not named else self

    def operands(self, tree: Any) -> Any:
        return tree if self.half is None else dtypes.cast(tree, self.half)

    def dot(self, a: Array, matrix: Array) -> Array:
        if self.half is None:
            return _dot(a, matrix, self.precision)
        return _half_dot(*self.operands((a, matrix)), self.precision)

    def from_input(self, cell: Weights, x: Array) -> Array:
        """The part of the gates that does not depend on the state: `x W + b`."""
        return plus_bias(self.dot(x, cell.kernel), cell.bias)

    def matrices(self, cell: Weights) -> dict[str, Array]:
        """The matrices by which `update` multiplies, under the names that it gives `times`."""
        recurrent = cell.recurrent_kernel
        if not self.reset_after:
            gates, candidate = jnp.split(recurrent, [2 * len(recurrent)], axis=1)
            return {"recurrent": gates, "candidate": candidate}
        projection = {} if cell.projection is None else {"projection": cell.projection}
        return {"recurrent": recurrent} | projection

    def update(
        self, cell: Weights, from_input: Array, state: State, times: Times, keep: Any = None
    ) -> tuple[State, Planes]:
        """The next state and the step's planes. `keep` is the scaled mask of recurrent dropout."""
        fed_back = state[0] if keep is None else state[0] * keep
        return self.kind.update(self, cell, from_input, fed_back, times, *state)

    def step(self, cell: Weights, x: Array, state: State, keep: Any = None) -> State:
        matrices = self.matrices(cell)

        def times(name: str, a: Array) -> Array:
            return self.dot(a, matrices[name])

        return self.update(cell, self.from_input(cell, x), state, times, keep)[0]


def checked_equations(
    kind: str,
    activation: Any,
    precision: Any,
    gate_activation: Any = jax.nn.sigmoid,
    reset_after: Any = True,
) -> Equations:
    return Equations(
        KINDS[kind],
        by_value(checks.function("activation", activation)),
        by_value(checks.function("gate_activation", gate_activation)),
        checks.boolean("reset_after", reset_after),
        checks.precision(precision),
    )


def public_state(state: State) -> Any:
    return state if len(state) > 1 else state[0]


def plus_bias(a: Array, bias: Array | None) -> Array:
    return a if bias is None else a + lax.broadcast_to_rank(bias, a.ndim)


def _dot(a: Array, matrix: Array, precision: lax.PrecisionLike, result: Any = None) -> Array:
    return lax.dot_general(a, matrix, (((a.ndim - 1,), (0,)), ((), ())), precision, result)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _half_dot(a: Array, matrix: Array, precision: lax.PrecisionLike) -> Array:
    return _dot(a, matrix, precision, np.float32)


@functools.partial(_half_dot.defjvp, symbolic_zeros=True)
def _half_dot_jvp(precision: lax.PrecisionLike, primals: Any, tangents: Any) -> Any:
    """The tangent is rounded, or its transposes would be products with a float32 operand."""
    terms = [
        _dot(*factors, precision).astype(np.float32)
        for factors in ((tangents[0], primals[1]), (primals[0], tangents[1]))
        if not any(isinstance(a, jax.custom_derivatives.SymbolicZero) for a in factors)
    ]
    return _half_dot(*primals, precision), sum(terms[1:], terms[0])


def _lstm(
    eq: Equations, cell: Weights, from_input: Array, fed: Array, times: Times, h: Array, c: Array
) -> tuple[State, Planes]:
    def gate(total: Array, index: int, c: Array) -> Array:
        if cell.peephole is not None:
            total += lax.broadcast_to_rank(cell.peephole[index], c.ndim) * c
        return eq.gate_activation(total)

    i, f, g, o = jnp.split(from_input + times("recurrent", fed), 4, axis=-1)
    i, f, g = gate(i, 0, c), gate(f, 1, c), eq.activation(g)
    new_c = f * c + i * g
    o = gate(o, 2, new_c)
    new_h = o * eq.activation(new_c)
    if cell.projection is not None:
        new_h = times("projection", new_h)
    return (new_h, new_c), (i, f, g, o, h, c)


def _lstm_pull_back(planes: Planes, d_state: State) -> tuple[Sums, State]:
    (i, f, g, o, _, c), (dh, dc) = planes, d_state
    squashed = jnp.tanh(f * c + i * g)
    dc += dh * (o * (1 - squashed * squashed))
    d_gates = [
        dc * (g * i * (1 - i)),
        dc * (c * f * (1 - f)),
        dc * (i * (1 - g * g)),
        dh * (squashed * o * (1 - o)),
    ]
    return Sums(jnp.concatenate(d_gates, -1), None), (jnp.zeros_like(dh), dc * f)


def _gru(
    eq: Equations, cell: Weights, from_input: Array, fed: Array, times: Times, h: Array
) -> tuple[State, Planes]:
    x_r, x_z, x_n = jnp.split(from_input, 3, axis=-1)
    h_r, h_z, *rest = jnp.split(times("recurrent", fed), 3 if eq.reset_after else 2, axis=-1)
    r, z = eq.gate_activation(x_r + h_r), eq.gate_activation(x_z + h_z)
    h_n = plus_bias(rest[0] if eq.reset_after else times("candidate", r * fed), cell.candidate_bias)
    n = eq.activation(x_n + (r * h_n if eq.reset_after else h_n))
    return ((1 - z) * n + z * h,), (n, r, z, h_n, h)


def _gru_pull_back(planes: Planes, d_state: State) -> tuple[Sums, State]:
    (n, r, z, h_n, h), (dh,) = planes, d_state
    dn = dh * ((1 - z) * (1 - n * n))
    dr, dz = dn * (h_n * r * (1 - r)), dh * ((h - n) * z * (1 - z))
    return Sums(jnp.concatenate([dr, dz, dn], -1), jnp.concatenate([dr, dz, dn * r], -1)), (dh * z,)


def _rnn(
    eq: Equations, cell: Weights, from_input: Array, fed: Array, times: Times, h: Array
) -> tuple[State, Planes]:
    return (eq.activation(from_input + times("recurrent", fed)),), ()


# backends/kinds.h is the kernels' copy of the rows that have a tape.
KINDS = {
    "lstm": CellKind("lstm", 4, ("h", "c"), True, _lstm, _lstm_pull_back),
    "gru": CellKind("gru", 3, ("h",), False, _gru, _gru_pull_back),
    "rnn": CellKind("rnn", 1, ("h",), True, _rnn),
}
