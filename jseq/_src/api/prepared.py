"""`prepare`: parameters with their matrices packed ahead of time."""

from typing import Any

import jax
import jax.numpy as jnp

from jseq._src.core import checks
from jseq._src.core.cells import KINDS
from jseq._src.core.dtypes import cast
from jseq._src.core.packing import MATRICES, pack
from jseq._src.core.params import FlaxLayer, Params, Prepared, as_dicts, read_layout


def prepare(params: Params | Prepared | FlaxLayer) -> Prepared:
    """Rearranges parameters once, so that short calls on the CPU kernel need not do it each time.

    Pass the result to `lstm`, `gru`, `rnn` or `zero_state` in place of `params`, also as an
    argument of a jitted function. It gives the same results, and is faster when H is large and
    T*B is small. Train and store `params` itself: this form may change in any release, and the
    scan and the backward pass must first undo it.

    Args:
        params: as from `jseq.init_lstm`, `jseq.init_gru` or `jseq.init_rnn`, or a layer of
            `jseq.nnx`. A layer's `dtype` casts the parameters, and its activations, `reset_after`,
            `reverse` and `precision` take the place of the functions' defaults.

    Returns:
        An opaque tree of arrays. Only those of the standard LSTM and GRU change their shape.

    Example:
        >>> import jax, jax.numpy as jnp, jseq
        >>> served = jseq.prepare(jseq.init_lstm(jax.random.key(0), 40, 256))
        >>> y, state = jax.jit(jseq.lstm)(served, jnp.ones((2, 8, 40)))
        >>> y.shape
        (2, 8, 256)
    """
    if isinstance(params, Prepared):
        return params
    options: dict[str, Any] = {}
    if isinstance(params, FlaxLayer):
        params, options = params._params_and_options()
    layout = read_layout(params)
    cells = jax.tree.map(jnp.asarray, as_dicts(params))
    if (dtype := options.pop("dtype", None)) is not None:
        cells = cast(cells, checks.float_dtype("dtype", dtype))
    packed = not layout.extra
    for cell in cells.values() if packed else ():
        cell |= {name: pack(cell[name], KINDS[layout.kind].gates) for name in MATRICES}
    return Prepared(cells, layout, packed, tuple(options.items()))
