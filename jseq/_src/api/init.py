"""New parameters and states."""

import dataclasses
import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.nn.initializers import zeros
from jax.typing import DTypeLike

from jseq._src.core import checks
from jseq._src.core.cells import KINDS, public_state
from jseq._src.core.checks import Shape
from jseq._src.core.dtypes import arithmetic_dtype
from jseq._src.core.params import FlaxLayer, Layout, Params, Prepared, cell_name, read_params

Initializer = Callable[..., Any]


def glorot_uniform(key: Array, shape: Shape, dtype: DTypeLike = jnp.float32) -> Array:
    """Glorot's uniform distribution, drawn in full precision."""
    wide = jnp.promote_types(dtype, jnp.float32)
    return jax.nn.initializers.glorot_uniform()(key, shape, wide).astype(dtype)


def orthogonal_per_gate(key: Array, shape: Shape, dtype: DTypeLike = jnp.float32) -> Array:
    """Square orthogonal blocks side by side: one for each gate of an `[H, G*H]` matrix."""
    return _orthogonal_blocks(key, shape, dtype, shape[1] // shape[0])


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _orthogonal_blocks(key: Array, shape: Shape, dtype: DTypeLike, blocks: int) -> Array:
    wide = jnp.promote_types(dtype, jnp.float32)  # QR has no half-precision form.
    draw = functools.partial(
        jax.nn.initializers.orthogonal(), shape=(shape[0], shape[1] // blocks), dtype=wide
    )
    stacked = jax.lax.map(draw, jax.random.split(key, blocks))
    return stacked.swapaxes(0, 1).reshape(shape).astype(dtype)


def init_stack(
    init_cell: Callable[[Array, int], Any],
    key: Array,
    input_size: int,
    output_size: int,
    *,
    num_layers: int = 1,
    bidirectional: bool = False,
) -> dict[str, Any]:
    """Parameters for `jseq.unroll`: one cell of your own for each layer and direction.

    Args:
        init_cell: `init_cell(key, input_size) -> cell`, where a cell is any tree.
        key: a JAX random key. Each cell gets its own, derived from this.
        input_size: I, the width that the first layer reads.
        output_size: the width of one cell's `y`. Later layers read D times that.
        num_layers: L.
        bidirectional: whether each layer has a second cell, which runs backwards.

    Returns:
        `{"l0": cell, "l0_reverse": cell, "l1": ...}`.

    Example:
        >>> import jax, jseq
        >>> def init_cell(key, input_size):
        ...     return {"w": jax.random.normal(key, (input_size, 8))}
        >>> params = jseq.init_stack(init_cell, jax.random.key(0), 3, 8, num_layers=2)
        >>> params["l0"]["w"].shape, params["l1"]["w"].shape
        ((3, 8), (8, 8))
    """
    init_cell, key = checks.function("init_cell", init_cell), checks.random_key(key)
    input_size = checks.integer("input_size", input_size, minimum=1)
    output_size = checks.integer("output_size", output_size, minimum=1)
    num_layers = checks.integer("num_layers", num_layers, minimum=1)
    directions = 1 + checks.boolean("bidirectional", bidirectional)
    return {
        cell_name(layer, direction): init_cell(
            jax.random.fold_in(key, 2 * layer + direction),
            directions * output_size if layer else input_size,
        )
        for layer in range(num_layers)
        for direction in range(directions)
    }


def init_lstm(
    key: Array,
    input_size: int,
    hidden_size: int,
    *,
    num_layers: int = 1,
    bidirectional: bool = False,
    use_bias: bool = True,
    proj_size: int | None = None,
    use_peepholes: bool = False,
    forget_bias: float = 1.0,
    kernel_init: Initializer = glorot_uniform,
    recurrent_kernel_init: Initializer = orthogonal_per_gate,
    bias_init: Initializer = zeros,
    dtype: DTypeLike = jnp.float32,
) -> dict[str, dict[str, Array]]:
    """Parameters for `jseq.lstm`.

    Args:
        key: a JAX random key.
        input_size: I.
        hidden_size: H.
        num_layers: L.
        bidirectional: whether each layer has a second cell, which runs backwards.
        use_bias: whether the cells have a `bias`.
        proj_size: P, to give each cell a `projection [H, P]`. Then `h` and `y` are P wide.
        use_peepholes: whether the cells have a `peephole [3, H]`, which starts at zero.
        forget_bias: added to the forget gate's part of what `bias_init` gives.
        kernel_init: `(key, shape, dtype) -> array`, for `kernel`.
        recurrent_kernel_init: the same for `recurrent_kernel`, called with its whole shape.
        bias_init: the same for `bias`, and for a GRU's `candidate_bias`.
        dtype: of the parameters.

    Returns:
        `{"l0": {"kernel": [I, 4H], "recurrent_kernel": [H, 4H], "bias": [4H]}, ...}`, with the
        gates in the order i, f, g, o.

    Example:
        >>> import jax, jseq
        >>> params = jseq.init_lstm(jax.random.key(0), 10, 12, num_layers=2, bidirectional=True)
        >>> list(params), params["l1"]["kernel"].shape
        (['l0', 'l0_reverse', 'l1', 'l1_reverse'], (24, 48))
    """
    layout = _layout("lstm", input_size, hidden_size, use_bias)._replace(
        proj_size=None if proj_size is None else checks.integer("proj_size", proj_size, minimum=1),
        use_peepholes=checks.boolean("use_peepholes", use_peepholes),
    )
    forget_bias = checks.static("forget_bias", forget_bias)
    if not isinstance(forget_bias, numbers.Real):
        raise TypeError(f"forget_bias must be a number, got {checks.describe(forget_bias)}.")
    if layout.proj_size and recurrent_kernel_init is orthogonal_per_gate:
        # The blocks are not square, so their number cannot be read off the shape.
        recurrent_kernel_init = functools.partial(_orthogonal_blocks, blocks=KINDS["lstm"].gates)
    initializers = kernel_init, recurrent_kernel_init, bias_init
    return _init(layout, key, num_layers, bidirectional, *initializers, dtype, float(forget_bias))


def init_gru(
    key: Array,
    input_size: int,
    hidden_size: int,
    *,
    num_layers: int = 1,
    bidirectional: bool = False,
    use_bias: bool = True,
    kernel_init: Initializer = glorot_uniform,
    recurrent_kernel_init: Initializer = orthogonal_per_gate,
    bias_init: Initializer = zeros,
    dtype: DTypeLike = jnp.float32,
) -> dict[str, dict[str, Array]]:
    """Parameters for `jseq.gru`. The arguments are as in `jseq.init_lstm`.

    Each cell has `kernel [I, 3H]` and `recurrent_kernel [H, 3H]`, in the order r, z, n, and with
    `use_bias` also `bias [3H]` and `candidate_bias [H]`.

    Example:
        >>> import jax, jseq
        >>> jseq.init_gru(jax.random.key(0), 10, 12)["l0"]["kernel"].shape
        (10, 36)
    """
    layout = _layout("gru", input_size, hidden_size, use_bias)
    initializers = kernel_init, recurrent_kernel_init, bias_init
    return _init(layout, key, num_layers, bidirectional, *initializers, dtype)


def init_rnn(
    key: Array,
    input_size: int,
    hidden_size: int,
    *,
    num_layers: int = 1,
    bidirectional: bool = False,
    use_bias: bool = True,
    kernel_init: Initializer = glorot_uniform,
    recurrent_kernel_init: Initializer = orthogonal_per_gate,
    bias_init: Initializer = zeros,
    dtype: DTypeLike = jnp.float32,
) -> dict[str, dict[str, Array]]:
    """Parameters for `jseq.rnn`. The arguments are as in `jseq.init_lstm`.

    Each cell has `kernel [I, H]`, `recurrent_kernel [H, H]` and, with `use_bias`, `bias [H]`.

    Example:
        >>> import jax, jseq
        >>> jseq.init_rnn(jax.random.key(0), 10, 12)["l0"]["kernel"].shape
        (10, 12)
    """
    layout = _layout("rnn", input_size, hidden_size, use_bias)
    initializers = kernel_init, recurrent_kernel_init, bias_init
    return _init(layout, key, num_layers, bidirectional, *initializers, dtype)


def _layout(kind: str, input_size: Any, hidden_size: Any, use_bias: Any) -> Layout:
    return Layout(
        kind,
        checks.integer("input_size", input_size, minimum=1),
        checks.integer("hidden_size", hidden_size, minimum=1),
        use_bias=checks.boolean("use_bias", use_bias),
    )


def _init(
    layout: Layout,
    key: Array,
    num_layers: int,
    bidirectional: bool,
    kernel_init: Initializer,
    recurrent_kernel_init: Initializer,
    bias_init: Initializer,
    dtype: DTypeLike,
    forget_bias: float = 0.0,
) -> dict[str, dict[str, Array]]:
    dtype = checks.float_dtype("dtype", dtype)
    initializers = {
        "kernel": checks.function("kernel_init", kernel_init),
        "recurrent_kernel": checks.function("recurrent_kernel_init", recurrent_kernel_init),
        "projection": glorot_uniform,
        "bias": checks.function("bias_init", bias_init),
        "candidate_bias": bias_init,
        "peephole": zeros,
    }

    def init_cell(key: Array, input_size: int) -> dict[str, Array]:
        cell = {}
        for index, (name, shape) in enumerate(layout.leaf_shapes(input_size).items()):
            drawn = initializers[name](jax.random.fold_in(key, index), shape, dtype)
            cell[name] = _checked_draw(name.removeprefix("candidate_"), drawn, shape)
            if name == "bias" and forget_bias:
                offset = jnp.array(np.repeat([0, forget_bias, 0, 0], shape[0] // 4), dtype)
                cell[name] = _plus(cell[name], offset)
        return cell

    sizes = layout.input_size, layout.output_size
    return init_stack(init_cell, key, *sizes, num_layers=num_layers, bidirectional=bidirectional)


def _checked_draw(name: str, drawn: Any, shape: Shape) -> Any:
    """What is not an array may be one of Flax's boxes around one."""
    if drawn is None or callable(drawn) or (checks.is_array(drawn) and drawn.shape != shape):
        raise TypeError(
            f"{name}_init(key, shape, dtype) must return an array of shape {shape}, got "
            f"{checks.describe(drawn)}. A factory such as glorot_uniform must be called first."
        )
    return drawn


def _plus(drawn: Any, offset: Array) -> Any:
    """Adds within Flax's boxes. Those of linen are trees, and those of NNX are not."""
    if dataclasses.is_dataclass(drawn) and hasattr(drawn, "raw_value"):
        box: Any = drawn
        return dataclasses.replace(box, raw_value=_plus(box.raw_value, offset))
    return jax.tree.map(lambda array: offset + array, drawn)


def zero_state(
    params: Params | Prepared | FlaxLayer,
    batch_shape: int | Sequence[int] = (),
    *,
    out_sharding: Any = None,
) -> Any:
    """The state that `lstm`, `gru` or `rnn` starts from when it is given none.

    Args:
        params: the parameters of an LSTM, a GRU or an RNN, or one of jseq's Flax layers.
        batch_shape: the batch axes of `x`.
        out_sharding: that of each array, as in `jnp.zeros`. A loop over a batch that is explicitly
            sharded needs its carry to start so: `jax.P(None, "batch")`.

    Returns:
        `(h, c)` for an LSTM and `h` otherwise: zeros `[L*D, *batch, H]`, in float32 or wider.

    Example:
        >>> import jax, jseq
        >>> params = jseq.init_lstm(jax.random.key(0), 10, 12, num_layers=2)
        >>> h, c = jseq.zero_state(params, (5,))
        >>> h.shape
        (2, 5, 12)
    """
    if isinstance(params, FlaxLayer):
        return params.zero_state(batch_shape, out_sharding=out_sharding)
    layout, cells = read_params(params)
    return zeros_for(layout, batch_shape, arithmetic_dtype(cells), out_sharding)


def zeros_for(
    layout: Layout, batch_shape: int | Sequence[int], dtype: DTypeLike, out_sharding: Any
) -> Any:
    sizes = batch_shape if isinstance(batch_shape, Sequence) else (batch_shape,)
    batch = [checks.integer("batch_shape", size, minimum=0) for size in sizes]
    cells, widths = layout.num_layers * layout.directions, layout.state_widths.values()
    return public_state(
        tuple(
            jnp.zeros((cells, *batch, width), dtype, out_sharding=out_sharding) for width in widths
        )
    )
