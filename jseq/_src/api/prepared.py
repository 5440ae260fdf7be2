"""`prepare`: parameters with their matrices packed, or quantised, ahead of time."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jseq._src.core import checks, packing, quantization
from jseq._src.core.cells import KINDS
from jseq._src.core.dtypes import cast, on_device
from jseq._src.core.matrix_forms import is_quantized, plain_and_packed
from jseq._src.core.params import FlaxLayer, Layout, Params, Prepared, cell_name, read_params

_DTYPES = ("int8", "bfloat16", "float16", "float32", "float64")
_pack = jax.jit(packing.pack, static_argnums=1)


def prepare(params: Params | Prepared | FlaxLayer, *, dtype: DTypeLike | None = None) -> Prepared:
    """Converts parameters for serving on the CPU kernel, once instead of on every call.

    Pass the result to `lstm`, `gru`, `rnn` or `zero_state` in place of `params`, also as an
    argument of a jitted function. Without `dtype` it gives the same results, and is faster when H
    is large and T*B is small. Train and store `params` itself: this form may change in any release,
    and the scan and the backward pass must first undo it.

    Args:
        params: as from `jseq.init_lstm`, `jseq.init_gru` or `jseq.init_rnn`, or a layer of
            `jseq.nnx`. A layer's activations, `reset_after`, `reverse` and `precision` apply to
            each call that leaves those arguments out. If it is batch-first, each call must say
            `batch_first`.
        dtype: a float dtype to cast the parameters to, by default a layer's own. Or "int8", which
            stores each `kernel` and `recurrent_kernel` in 8 bits, and lets their products round
            `x` and `h` too. The rest is then float32, and has no gradient in the parameters.

    Returns:
        An opaque tree of arrays, whose matrices have changed their shape.

    Raises:
        ValueError: if int8 cannot hold one of the matrices well. If the parameters are traced, it
            is raised as the program runs.

    Example:
        >>> import jax, jax.numpy as jnp, jseq
        >>> served = jseq.prepare(jseq.init_lstm(jax.random.key(0), 40, 256), dtype="int8")
        >>> y, state = jax.jit(jseq.lstm)(served, jnp.ones((2, 8, 40)))
        >>> y.shape, y.dtype
        ((2, 8, 256), dtype('float32'))
    """
    dtype = None if dtype is None else _checked_dtype(dtype)
    options: dict[str, Any] = {}
    if isinstance(params, Prepared):
        if dtype is None or (dtype == np.int8 and is_quantized(params.cells["l0"])):
            return params
        options, params = dict(params.options), _unprepared(params)
    elif isinstance(params, FlaxLayer):
        params, options = params._params_and_options()
        if not options["batch_first"]:
            del options["batch_first"]
        if (own := options.pop("dtype", None)) is not None and dtype is None:
            dtype = checks.float_dtype("dtype", own)

    layout, cells = read_params(params)
    if dtype == np.int8:
        _check_quantizable(cells)
        cells = {name: _quantized(layout, name, cell) for name, cell in cells.items()}
    else:
        cells = on_device(cells)
        cells = cells if dtype is None else cast(cells, dtype)
        if all(a.dtype in packing.DTYPES for a in jax.tree.leaves(cells)):
            cells = {name: _packed(layout, cell) for name, cell in cells.items()}
    return Prepared(cells, layout, tuple(options.items()))


def _checked_dtype(dtype: Any) -> np.dtype:
    expected = f"dtype must be one of {', '.join(_DTYPES)}"
    try:
        named = jnp.dtype(checks.static("dtype", dtype))
    except TypeError:
        raise TypeError(f"{expected}, got {checks.describe(dtype)}.") from None
    if named.name not in _DTYPES:
        raise ValueError(f"{expected}, got {named}.")
    return named if named == np.int8 else checks.float_dtype("dtype", dtype)


def _unprepared(prepared: Prepared) -> Params:
    _, cells = read_params(prepared)
    if is_quantized(cells["l0"]):
        raise ValueError("params is already rounded to int8. Prepare the original parameters.")
    plain = {name: plain_and_packed(cell)[0] for name, cell in cells.items()}
    return {name: {key: getattr(plain[name], key) for key in cell} for name, cell in cells.items()}


def _check_quantizable(cells: Params) -> None:
    rows = max(len(cell[name]) for cell in cells.values() for name in packing.MATRICES)
    if rows > quantization.MOST_ROWS:
        raise ValueError(
            f"dtype='int8' takes matrices of at most {quantization.MOST_ROWS} rows, since it sums "
            f"in 32 bits, but one has {rows}."
        )


def _packed(layout: Layout, cell: dict[str, Any]) -> dict[str, Any]:
    gates = packing.gates_in(cell, KINDS[layout.kind].gates)
    return cell | {key: _pack(cell[key], count) for key, count in gates.items()}


def _quantized(layout: Layout, name: str, cell: dict[str, Any]) -> dict[str, Any]:
    gates, hidden = KINDS[layout.kind].gates, layout.hidden_size
    with jax.ensure_compile_time_eval():  # Constants stay so, and are rounded only once.
        cell = cast(on_device(cell), np.float32)
        if "projection" in cell:  # No gate would damp its rounding errors.
            cell["projection"] = _pack(cell["projection"], 1)
        bias = cell.get("bias", np.zeros(gates * hidden, np.float32))
        biases = dict.fromkeys(packing.MATRICES, bias)
        if "candidate_bias" in cell:
            biases["recurrent_kernel"] = jnp.concatenate([bias[:-hidden], cell["candidate_bias"]])
    for key, bias in biases.items():
        reads_x = key == "kernel" and name in (cell_name(0, 0), cell_name(0, 1))
        where = f"params[{name!r}][{key!r}]"
        cell[key] = quantization.quantize(where, cell[key], bias, gates, reads_x)
    return cell
