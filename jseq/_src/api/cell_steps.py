"""The public functions for one step of a built-in cell."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jseq._src.core import checks
from jseq._src.core.cells import (
    KINDS,
    Activation,
    Equations,
    State,
    Weights,
    checked_equations,
    public_state,
)
from jseq._src.core.dtypes import arithmetic_dtype, cast, cast_like, common_dtype
from jseq._src.core.params import Cell, read_cell
from jseq._src.jax_utils import onnx_tracing, trace_cache


def lstm_step(
    cell: Cell,
    x: ArrayLike,
    state: tuple[ArrayLike, ArrayLike],
    *,
    activation: Activation = jnp.tanh,
    gate_activation: Activation = jax.nn.sigmoid,
    precision: lax.PrecisionLike = None,
) -> tuple[Array, tuple[Array, Array]]:
    """One step of an LSTM.

        i, f, g, o = x W + h U + b
        c' = sigmoid(f) * c + sigmoid(i) * tanh(g)
        h' = sigmoid(o) * tanh(c')

    Args:
        cell: one cell, such as `params["l0"]`. Its bias may be `[4H]`, `[1, 4H]` or `[B, 4H]`.
        x: `[*batch, I]`.
        state: `(h, c)`, each `[*batch, H]`.
        activation, gate_activation, precision: as in `jseq.lstm`.

    Returns:
        `(y, (h, c))`, where `y` is the new `h` in the dtype that `x` and `cell` promote to.

    Example:
        >>> import jax, jax.numpy as jnp, jseq
        >>> cell = jseq.init_lstm(jax.random.key(0), 3, 8)["l0"]
        >>> zeros = jnp.zeros((2, 8))
        >>> y, (h, c) = jseq.lstm_step(cell, jnp.ones((2, 3)), (zeros, zeros))
        >>> y.shape
        (2, 8)
    """
    return _step(checked_equations("lstm", activation, precision, gate_activation), cell, x, state)


def gru_step(
    cell: Cell,
    x: ArrayLike,
    h: ArrayLike,
    *,
    activation: Activation = jnp.tanh,
    gate_activation: Activation = jax.nn.sigmoid,
    reset_after: bool = True,
    precision: lax.PrecisionLike = None,
) -> tuple[Array, Array]:
    """One step of a GRU, from `x [*batch, I]` and `h [*batch, H]` to `(y, h)`.

        r, z = sigmoid(x W + h U + b)
        n = tanh(x W_n + b_n + r * (h U_n + b'))    if reset_after
        n = tanh(x W_n + b_n + (r * h) U_n + b')    otherwise
        h' = (1 - z) * n + z * h

    The arguments are otherwise those of `jseq.lstm_step`.

    Example:
        >>> import jax, jax.numpy as jnp, jseq
        >>> cell = jseq.init_gru(jax.random.key(0), 3, 8)["l0"]
        >>> y, h = jseq.gru_step(cell, jnp.ones((2, 3)), jnp.zeros((2, 8)))
        >>> h.shape
        (2, 8)
    """
    equations = checked_equations("gru", activation, precision, gate_activation, reset_after)
    return _step(equations, cell, x, h)


def rnn_step(
    cell: Cell,
    x: ArrayLike,
    h: ArrayLike,
    *,
    activation: Activation = jnp.tanh,
    precision: lax.PrecisionLike = None,
) -> tuple[Array, Array]:
    """One step of a plain RNN, from `x [*batch, I]` and `h [*batch, H]` to `(y, h)`.

        h' = tanh(x W + h U + b)

    The arguments are otherwise those of `jseq.lstm_step`.

    Example:
        >>> import jax, jax.numpy as jnp, jseq
        >>> cell = jseq.init_rnn(jax.random.key(0), 3, 8)["l0"]
        >>> y, h = jseq.rnn_step(cell, jnp.ones(3), jnp.zeros(8), activation=jax.nn.relu)
        >>> h.shape
        (8,)
    """
    return _step(checked_equations("rnn", activation, precision), cell, x, h)


def lstm_gates(cell: Cell, x: ArrayLike, h: ArrayLike) -> Array:
    """The pre-activations `x W + h U + b` of an LSTM's gates i, f, g and o.

    Args:
        cell: one cell, such as `params["l0"]`. Peepholes are left out, since they need `c`.
        x: `[*batch, I]`.
        h: `[*batch, H]`, the state before the step.

    Returns:
        `[4, *batch, H]`, in float32 or wider.

    Example:
        >>> import jax, jax.numpy as jnp, jseq
        >>> cell = jseq.init_lstm(jax.random.key(0), 3, 2)["l0"]
        >>> i, f, g, o = jseq.lstm_gates(cell, jnp.zeros(3), jnp.zeros(2))
        >>> f.tolist()  # the forget bias
        [1.0, 1.0]
    """
    return _gates(*_checked("lstm", cell, x, h, only_h=True))


def _checked(
    kind: str, cell: Any, x: Any, state: Any, only_h: bool = False
) -> tuple[Weights, Array, State]:
    layout = read_cell(cell, kind)
    x = checks.features(x, layout.input_size, "[*batch, I]", min_rank=1)
    batch, widths = x.shape[:-1], layout.state_widths
    names = ("h",) if only_h else tuple(widths)
    state = checks.state_leaves(state, names)
    for name, leaf in zip(names, state, strict=True):
        checks.shaped(f"state {name}", leaf, (*batch, widths[name]), "[*batch, H]")

    cell = dict(cell)
    rows = cell["bias"].shape[:-1] if layout.use_bias else ()
    if rows == (1,):
        cell["bias"] = cell["bias"][0]
    elif len(rows) > len(batch) or any(
        size not in (1, wanted) for size, wanted in zip(rows[::-1], batch[::-1], strict=False)
    ):
        raise ValueError(
            f"cell['bias'] of shape {cell['bias'].shape} does not broadcast to the batch {batch}."
        )
    return Weights(**cell), x, state


def _step(equations: Equations, cell: Any, x: Any, state: Any) -> tuple[Array, Any]:
    return _compiled_step(equations, *_checked(equations.kind.name, cell, x, state))


@trace_cache.jit_on_options
def _compiled_step(
    equations: Equations, cell: Weights, x: Array, state: State
) -> tuple[Array, Any]:
    new = _on_this_platform(Equations.step, equations, cell, x, state)
    return cast(new[0], common_dtype(cell, x)), public_state(cast_like(new, state))


@onnx_tracing.jit
def _gates(cell: Weights, x: Array, state: State) -> Array:
    def sums(equations: Equations, cell: Weights, x: Array, state: State) -> Array:
        return equations.from_input(cell, x) + equations.dot(state[0], cell.recurrent_kernel)

    total = _on_this_platform(sums, Equations(KINDS["lstm"]), cell, x, state)
    return jnp.stack(jnp.split(total, 4, axis=-1))


def _on_this_platform(
    function: Callable[..., Any], equations: Equations, cell: Weights, x: Array, state: State
) -> Any:
    """Accelerators multiply in half precision where the scan would."""
    dtype = arithmetic_dtype(cell, x, state)
    narrow = equations.in_half(common_dtype(cell, x)) if dtype == jnp.float32 else equations
    operands = cast((cell, x, state), dtype)
    if narrow.half is None:
        return function(equations, *operands)
    on_cpu, elsewhere = (functools.partial(function, one) for one in (equations, narrow))
    return onnx_tracing.platform_dependent(*operands, cpu=on_cpu, default=elsewhere)
