"""`lstm`, `gru` and `rnn`: check the arguments, then run the layers."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jseq._src.api.stack import Timing, checked_stack, checked_timing, run_cells
from jseq._src.core import checks
from jseq._src.core.cells import Activation, Equations, State, checked_equations
from jseq._src.core.checks import Shape
from jseq._src.core.dropout import checked_dropout
from jseq._src.core.dtypes import arithmetic_dtype
from jseq._src.core.params import Layout, Params, Prepared, read_params
from jseq._src.dispatch import choose, constant_weights
from jseq._src.dispatch.choose import Implementation

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _with_prepared_options(function: _Function) -> _Function:
    """Puts a prepared layer's options in place of the arguments that a call leaves out."""

    @functools.wraps(function)
    def call(params: Any, *args: Any, **given: Any) -> Any:
        if isinstance(params, Prepared) and params.layout.kind == function.__name__:
            held = dict(params.options)
            # Parameters do not show their layout, so a reader of the call could only guess it.
            if held.get("batch_first") and "batch_first" not in given:
                raise ValueError(
                    "params was prepared from a layer with batch_first=True, but this call does "
                    "not say batch_first. Pass batch_first=True if x is [*batch, T, I], or "
                    "batch_first=False if it is [T, *batch, I]."
                )
            given = held | given
        return function(params, *args, **given)

    return cast(_Function, call)


@_with_prepared_options
def lstm(
    params: Params | Prepared,
    x: ArrayLike,
    state: tuple[ArrayLike, ArrayLike] | None = None,
    *,
    lengths: Any = None,
    mask: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    reset_state: tuple[ArrayLike, ArrayLike] | None = None,
    batch_first: bool = False,
    reverse: bool = False,
    dropout: float | Array = 0.0,
    recurrent_dropout: float | Array = 0.0,
    key: Array | None = None,
    activation: Activation = jnp.tanh,
    gate_activation: Activation = jax.nn.sigmoid,
    precision: lax.PrecisionLike = None,
    implementation: Implementation = None,
) -> tuple[Array, tuple[Array, Array]]:
    """Runs an LSTM over a batch of sequences. `jseq.lstm_step` has the equations.

    Layers, directions, sizes and bias are read off `params`. The arguments from `params` to
    `reset_state`, both dropout rates and `key` may be traced; the others are static.

    Args:
        params: as from `jseq.init_lstm` or `jseq.prepare`.
        x: `[T, *batch, I]`, or `[*batch, T, I]` with `batch_first`. `batch` is any number of axes.
        state: `(h, c)`, each `[L*D, *batch, H]` whatever `batch_first` says. None means
            `reset_state` in every row.
        lengths: `[*batch]` integers. The steps from a row's length on are masked.
        mask: booleans, or 0s and 1s, with the time and batch axes of `x`. A False step does not
            exist: the state is held, the output is zero, and its input may be anything, even NaN.
        resets: booleans like `mask`. A True step opens an episode, and starts from `reset_state`.
        reset_state: `(h, c)`, each `[L*D, H]`, such as a learned first state. None means zeros.
        batch_first: whether the batch axes of `x`, `y`, `mask` and `resets` come before time.
        reverse: run from the last step to the first. Outputs stay in input order.
        dropout: the probability of dropping each output of every layer but the last.
        recurrent_dropout: the probability of dropping each unit of `h` on its way into the
            recurrent product, with one mask for each row, cell and call.
        key: a JAX random key, which either dropout needs.
        activation: applied to the candidate and to `c`.
        gate_activation: applied to the gates.
        precision: of the matrix products, as in `jax.lax.dot`.
        implementation: "xla" for the scan, which runs everywhere; "native" for the kernel of the
            CPU or the NVIDIA GPU, which raises `NotImplementedError` where it cannot run; None
            for the fastest that can.

    Returns:
        `(y, (h, c))`. `y` is laid out like `x` and is D*H wide, forward half first. The state is
        that after each row's last real step.

    Example:
        >>> import jax, jax.numpy as jnp, jseq
        >>> params = jseq.init_lstm(jax.random.key(0), 10, 12, num_layers=2, bidirectional=True)
        >>> y, (h, c) = jseq.lstm(params, jnp.ones((7, 3, 10)), lengths=[7, 2, 5])
        >>> y.shape, h.shape
        ((7, 3, 24), (4, 3, 12))
    """
    equations = checked_equations("lstm", activation, precision, gate_activation)
    options = _Options(batch_first, reverse, dropout, recurrent_dropout, implementation)
    timing = Timing(lengths, mask, resets)
    return _check_and_run(equations, options, params, x, state, reset_state, timing, key)


@_with_prepared_options
def gru(
    params: Params | Prepared,
    x: ArrayLike,
    state: ArrayLike | None = None,
    *,
    lengths: Any = None,
    mask: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    reset_state: ArrayLike | None = None,
    batch_first: bool = False,
    reverse: bool = False,
    dropout: float | Array = 0.0,
    recurrent_dropout: float | Array = 0.0,
    key: Array | None = None,
    activation: Activation = jnp.tanh,
    gate_activation: Activation = jax.nn.sigmoid,
    reset_after: bool = True,
    precision: lax.PrecisionLike = None,
    implementation: Implementation = None,
) -> tuple[Array, Array]:
    """Runs a GRU over `x [T, *batch, I]`, and returns `y [T, *batch, D*H]` and `h`.

    The arguments are those of `jseq.lstm`, but the state is `h [L*D, *batch, H]` alone.
    `reset_after` applies the reset gate after the recurrent product, as PyTorch does, or else
    before it. `jseq.gru_step` has the equations.

    Example:
        >>> import jax, jax.numpy as jnp, jseq
        >>> params = jseq.init_gru(jax.random.key(0), 10, 12)
        >>> resets = jnp.zeros((7, 3), bool).at[4, 0].set(True)  # row 0 starts a second episode
        >>> y, h = jseq.gru(params, jnp.ones((7, 3, 10)), resets=resets)
        >>> bool(jnp.allclose(y[4, 0], y[0, 0], atol=1e-6))
        True
    """
    equations = checked_equations("gru", activation, precision, gate_activation, reset_after)
    options = _Options(batch_first, reverse, dropout, recurrent_dropout, implementation)
    timing = Timing(lengths, mask, resets)
    return _check_and_run(equations, options, params, x, state, reset_state, timing, key)


@_with_prepared_options
def rnn(
    params: Params | Prepared,
    x: ArrayLike,
    state: ArrayLike | None = None,
    *,
    lengths: Any = None,
    mask: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    reset_state: ArrayLike | None = None,
    batch_first: bool = False,
    reverse: bool = False,
    dropout: float | Array = 0.0,
    recurrent_dropout: float | Array = 0.0,
    key: Array | None = None,
    activation: Activation = jnp.tanh,
    precision: lax.PrecisionLike = None,
    implementation: Implementation = None,
) -> tuple[Array, Array]:
    """Runs a plain RNN over `x [T, *batch, I]`, and returns `y [T, *batch, D*H]` and `h`.

    The arguments are those of `jseq.lstm`, but the state is `h [L*D, *batch, H]` alone.
    `jseq.rnn_step` has the equation.

    Example:
        >>> import jax, jax.numpy as jnp, jseq
        >>> params = jseq.init_rnn(jax.random.key(0), 10, 12)
        >>> y, h = jseq.rnn(params, jnp.ones((3, 7, 10)), batch_first=True, activation=jax.nn.relu)
        >>> y.shape, h.shape
        ((3, 7, 12), (1, 3, 12))
    """
    equations = checked_equations("rnn", activation, precision)
    options = _Options(batch_first, reverse, dropout, recurrent_dropout, implementation)
    timing = Timing(lengths, mask, resets)
    return _check_and_run(equations, options, params, x, state, reset_state, timing, key)


class _Options(NamedTuple):
    """Options as the caller gave them."""

    batch_first: Any
    reverse: Any
    dropout: Any
    recurrent_dropout: Any
    implementation: Any


def _check_and_run(
    equations: Equations,
    options: _Options,
    params: Any,
    x: Any,
    state: Any,
    reset_state: Any,
    timing: Timing,
    key: Any,
) -> tuple[Array, Any]:
    layout, params = read_params(params, equations.kind.name)
    stack = checked_stack(
        layout.num_layers, layout.directions, options.batch_first, options.reverse
    )
    backends = choose.backends_named(options.implementation)

    axes = "[*batch, T, I]" if stack.batch_first else "[T, *batch, I]"
    shape = checks.features(x, layout.input_size, axes, min_rank=2).shape
    steps, batch = (shape[-2], shape[:-2]) if stack.batch_first else (shape[0], shape[1:-1])
    state = None if state is None else _checked_state(layout, state, batch)
    reset_state = None if reset_state is None else _checked_reset_state(layout, reset_state)
    timing = checked_timing(timing, steps, batch, stack.batch_first)
    dropout = checked_dropout(stack.num_layers, key, options.dropout, options.recurrent_dropout)

    dtype = arithmetic_dtype(params, x, state, reset_state)
    equations = equations.recognised((*batch, layout.hidden_size), dtype)
    params = constant_weights.held_still(params)
    arrays = params, x, state, reset_state, timing
    spec = choose.spec_for(backends, equations, stack.reversed, arrays)
    run = functools.partial(run_cells, (spec, stack))
    if dropout.recurrent is None and constant_weights.can_pack(spec, params, x):
        return constant_weights.run_packed(run, equations.kind.gates, *arrays, dropout)
    return run(constant_weights.embedded_if_prepared(spec, params, x), *arrays[1:], dropout)


def _checked_state(layout: Layout, state: Any, batch: Shape) -> State:
    widths = layout.state_widths
    leaves = checks.state_leaves(state, tuple(widths))
    for (name, width), leaf in zip(widths.items(), leaves, strict=True):
        hint = ""
        if leaf.shape == (*batch, width):
            remedy = "is (c, h): pass (h[None], c[None])" if "c" in widths else "needs h[None]"
            hint = f" It lacks the axis of layers and directions. A Flax carry {remedy}."
        shape = (layout.num_layers * layout.directions, *batch, width)
        checks.shaped(f"state {name}", leaf, shape, "[L*D, *batch, H]", hint)
    return leaves


def _checked_reset_state(layout: Layout, reset_state: Any) -> State:
    widths = layout.state_widths
    leaves = checks.state_leaves(reset_state, tuple(widths), "reset_state")
    for (name, width), leaf in zip(widths.items(), leaves, strict=True):
        hint = ""
        if leaf.shape == (width,):
            hint = " It lacks the axis of layers and directions."
        elif leaf.ndim > 2:
            hint = " All rows share it, so it has no batch axes."
        shape = (layout.num_layers * layout.directions, width)
        checks.shaped(f"reset_state {name}", leaf, shape, "[L*D, H]", hint)
    return leaves
