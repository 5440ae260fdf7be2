"""`lstm`, `gru` and `rnn`: check the arguments, then run the layers."""

import functools
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jseq._src import checks, scan_plan, tracing
from jseq._src.cells import Activation, Equations, State, checked_equations, public_state
from jseq._src.checks import Shape
from jseq._src.layer_scan import Layer, planned_scan, scan_layer
from jseq._src.native.primitives import native_layer
from jseq._src.native.support import wants_kernel
from jseq._src.params import (
    Cell,
    Layout,
    Params,
    arithmetic_dtype,
    cast,
    cast_like,
    common_dtype,
)
from jseq._src.prepared import Prepared, is_packed, read_params, unpacked
from jseq._src.scan import Flags
from jseq._src.stack import (
    Stack,
    Timing,
    checked_key,
    checked_stack,
    checked_timing,
    keep_mask,
    run_stack,
)

Implementation = Literal["xla", "native"] | None


def lstm(
    params: Params | Prepared,
    x: ArrayLike,
    state: tuple[ArrayLike, ArrayLike] | None = None,
    *,
    lengths: Any = None,
    mask: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    batch_first: bool = False,
    reverse: bool = False,
    dropout: float = 0.0,
    recurrent_dropout: float = 0.0,
    key: Array | None = None,
    activation: Activation = jnp.tanh,
    gate_activation: Activation = jax.nn.sigmoid,
    precision: lax.PrecisionLike = None,
    implementation: Implementation = None,
) -> tuple[Array, tuple[Array, Array]]:
    """Runs an LSTM over a batch of sequences. `jseq.lstm_step` has the equations.

    Layers, directions, sizes and bias are read off `params`. The arguments from `params` to
    `resets`, and `key`, may be traced; the others are static.

    Args:
        params: as from `jseq.init_lstm` or `jseq.prepare`.
        x: `[T, *batch, I]`, or `[*batch, T, I]` with `batch_first`. `batch` is any number of axes.
        state: `(h, c)`, each `[L*D, *batch, H]` whatever `batch_first` says. None means zeros.
        lengths: `[*batch]` integers. The steps from a row's length on are masked.
        mask: booleans with the time and batch axes of `x`. A False step does not exist: the
            state is held, the output is zero, and its input may be anything, even NaN.
        resets: booleans like `mask`. A True step opens an episode, and starts from a zero state.
        batch_first: whether the batch axes of `x`, `y`, `mask` and `resets` come before time.
        reverse: run from the last step to the first. Outputs stay in input order.
        dropout: the probability of dropping each output of every layer but the last.
        recurrent_dropout: the probability of dropping each unit of `h` on its way into the
            recurrent product, with one mask for each row, cell and call.
        key: a JAX random key, which either dropout needs.
        activation: applied to the candidate and to `c`.
        gate_activation: applied to the gates.
        precision: of the scan's matrix products, as in `jax.lax.dot`.
        implementation: "xla" for the scan, which runs everywhere; "native" for the CPU kernel,
            which raises `NotImplementedError` where it cannot run; None for the faster that can.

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
    return _check_and_run(equations, options, params, x, state, Timing(lengths, mask, resets), key)


def gru(
    params: Params | Prepared,
    x: ArrayLike,
    state: ArrayLike | None = None,
    *,
    lengths: Any = None,
    mask: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    batch_first: bool = False,
    reverse: bool = False,
    dropout: float = 0.0,
    recurrent_dropout: float = 0.0,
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
    return _check_and_run(equations, options, params, x, state, Timing(lengths, mask, resets), key)


def rnn(
    params: Params | Prepared,
    x: ArrayLike,
    state: ArrayLike | None = None,
    *,
    lengths: Any = None,
    mask: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    batch_first: bool = False,
    reverse: bool = False,
    dropout: float = 0.0,
    recurrent_dropout: float = 0.0,
    key: Array | None = None,
    activation: Activation = jnp.tanh,
    precision: lax.PrecisionLike = None,
    implementation: Implementation = None,
) -> tuple[Array, Array]:
    """Runs a plain RNN over `x [T, *batch, I]`, and returns `y [T, *batch, D*H]` and `h`.

    The arguments are those of `jseq.lstm`, but the state is `h [L*D, *batch, H]` alone. It always
    runs on the scan. `jseq.rnn_step` has the equation.

    Example:
        >>> import jax, jax.numpy as jnp, jseq
        >>> params = jseq.init_rnn(jax.random.key(0), 10, 12)
        >>> y, h = jseq.rnn(params, jnp.ones((3, 7, 10)), batch_first=True, activation=jax.nn.relu)
        >>> y.shape, h.shape
        ((3, 7, 12), (1, 3, 12))
    """
    equations = checked_equations("rnn", activation, precision)
    options = _Options(batch_first, reverse, dropout, recurrent_dropout, implementation)
    return _check_and_run(equations, options, params, x, state, Timing(lengths, mask, resets), key)


class _Options(NamedTuple):
    """Static options as the caller gave them."""

    batch_first: Any
    reverse: Any
    dropout: Any
    recurrent_dropout: Any
    implementation: Any


class _Call(NamedTuple):
    """Everything static about a call, checked."""

    equations: Equations
    stack: Stack
    recurrent_dropout: float
    implementation: Implementation


def _check_and_run(
    equations: Equations,
    options: _Options,
    params: Any,
    x: Any,
    state: Any,
    timing: Timing,
    key: Any,
) -> tuple[Array, Any]:
    layout, params = read_params(params, equations.kind)
    stack = checked_stack(
        layout.num_layers, layout.directions, options.batch_first, options.reverse, options.dropout
    )
    recurrent_dropout = checks.dropout_rate("recurrent_dropout", options.recurrent_dropout)
    implementation = checks.static("implementation", options.implementation)
    if not isinstance(implementation, str | None) or implementation not in (None, "xla", "native"):
        raise ValueError(f"implementation must be None, 'xla' or 'native', got {implementation!r}.")

    axes = "[*batch, T, I]" if stack.batch_first else "[T, *batch, I]"
    shape = checks.features(x, layout.input_size, axes, min_rank=2).shape
    steps, batch = (shape[-2], shape[:-2]) if stack.batch_first else (shape[0], shape[1:-1])
    state = None if state is None else _checked_state(layout, state, batch)
    timing = checked_timing(timing, steps, batch, stack.batch_first)
    key = checked_key(stack, key, recurrent_dropout)

    arrays = params, x, state, timing
    if not wants_kernel(implementation, equations, layout, recurrent_dropout, *arrays):
        implementation = "xla"
    return _run(_Call(equations, stack, recurrent_dropout, implementation), *arrays, key)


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


@tracing.jit_on_options
def _run(
    call: _Call, params: Params, x: Array, state: State | None, timing: Timing, key: Array | None
) -> tuple[Array, Any]:
    y_dtype, dtype = common_dtype(params, x), arithmetic_dtype(params, x, state)
    rate = call.recurrent_dropout

    def run_layer(index: int, cells: tuple[Cell, ...], x: Array, state: Any, flags: Flags) -> Any:
        keep, packed = None, None
        if is_packed(cells[0]):  # XLA drops the unpacking if only the forward kernel runs.
            cells, packed = tuple(map(unpacked, cells)), cells
        if rate:
            shape = (len(cells), *x.shape[1:-1], len(cells[0]["recurrent_kernel"]))
            keep = keep_mask(key, (1, index), rate, shape).astype(dtype) / (1 - rate)
        y, state = _run_layer(call, Layer(cells, cast(x, dtype), state, flags, keep, packed))
        return cast(y, y_dtype), state

    y, final = run_stack(
        call.stack, run_layer, params, x, cast(state, dtype), timing, key, batch_rank=x.ndim - 2
    )
    return y, public_state(final if state is None else cast_like(final, state))


# Compiled apart, so that layers of one shape are traced and differentiated only once.
@tracing.jit_on_options
def _run_layer(call: _Call, layer: Layer) -> tuple[Array, State]:
    static = call.equations, call.stack.reversed
    if call.implementation == "xla":
        return scan_layer(*static, layer)
    if call.implementation == "native":
        return native_layer(*static, layer, required=True)
    # The kernel's primitives could lower to the scan anywhere, but their backward pass would
    # then repeat the forward one. Accelerators get the scan itself.
    return lax.platform_dependent(
        layer,
        cpu=functools.partial(native_layer, *static, required=False),
        default=functools.partial(planned_scan, scan_plan.accelerator_plan, *static),
    )
