"""Parameters with their matrices packed ahead of time, as the CPU kernel reads them."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jseq._src.cells import Equations
from jseq._src.checks import Shape
from jseq._src.native.support import unsupported_feature
from jseq._src.params import GATES, Cell, Layout, Params, as_dicts, check_cells, read_layout

MATRICES = ("kernel", "recurrent_kernel")
_STRIP = 16  # must agree with csrc/layer.h; the handler checks it


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["cells"], meta_fields=["layout", "packed"]
)
@dataclasses.dataclass(frozen=True, eq=False)
class Prepared:
    """What `jseq.prepare` returns. It is a tree of arrays, and what is in it is private.

    A packed matrix is `[G, strips, rows, 16]`, and no plain copy is kept that could go stale.
    """

    cells: dict[str, dict[str, Any]] = dataclasses.field(repr=False)
    layout: Layout
    packed: bool


def prepare(params: Params | Prepared) -> Prepared:
    """Rearranges parameters once, so that short calls on the CPU kernel need not do it each time.

    Pass the result to `lstm`, `gru`, `rnn` or `zero_state` in place of `params`, also as an
    argument of a jitted function. It gives the same results, and is faster when H is large and
    T*B is small. Train and store `params` itself: this form may change in any release, and the
    scan and the backward pass must first undo it.

    Args:
        params: as from `jseq.init_lstm`, `jseq.init_gru` or `jseq.init_rnn`.

    Returns:
        An opaque tree of arrays. Matrices whose shape or dtype would gain nothing stay as they are.

    Example:
        >>> import jax, jax.numpy as jnp, jseq
        >>> served = jseq.prepare(jseq.init_lstm(jax.random.key(0), 40, 256))
        >>> y, state = jax.jit(jseq.lstm)(served, jnp.ones((2, 8, 40)))
        >>> y.shape
        (2, 8, 256)
    """
    if isinstance(params, Prepared):
        return params
    layout = read_layout(params)
    cells = jax.tree.map(jnp.asarray, as_dicts(params))
    if not _is_worth_packing(layout, cells):
        return Prepared(cells, layout, packed=False)
    for cell in cells.values():
        cell |= {name: _pack(cell[name], layout) for name in MATRICES}
    return Prepared(cells, layout, packed=True)


def _is_worth_packing(layout: Layout, cells: Params) -> bool:
    if unsupported_feature(Equations(layout.kind), layout, recurrent_dropout=0.0):
        return False
    # The kernel also multiplies by the zeros that fill up each gate's last strip.
    filling = -layout.hidden_size % _STRIP
    dtypes = {cell[name].dtype for cell in cells.values() for name in MATRICES}
    return dtypes == {np.dtype(np.float32)} and 16 * filling <= layout.hidden_size


def _packed_shape(layout: Layout, rows: int) -> Shape:
    return GATES[layout.kind], -(-layout.hidden_size // _STRIP), rows, _STRIP


@functools.partial(jax.jit, static_argnums=1)
def _pack(matrix: jax.Array, layout: Layout) -> jax.Array:
    gates, strips, rows, _ = _packed_shape(layout, len(matrix))
    filling = strips * _STRIP - layout.hidden_size
    filled = jnp.pad(matrix.reshape(rows, gates, -1), ((0, 0), (0, 0), (0, filling)))
    return jnp.moveaxis(filled.reshape(rows, gates, strips, _STRIP), 0, 2)


def is_packed(cell: Cell) -> bool:
    return cell["kernel"].ndim == 4


def unpacked(cell: Cell) -> Cell:
    """A packed cell in format 1."""
    hidden = cell["recurrent_kernel"].shape[2]

    def unpack(matrix: jax.Array) -> jax.Array:
        gates, _, rows, _ = matrix.shape
        return jnp.moveaxis(matrix, 2, 0).reshape(rows, gates, -1)[..., :hidden].reshape(rows, -1)

    return {name: unpack(leaf) if name in MATRICES else leaf for name, leaf in cell.items()}


def read_params(params: Any, kind: str | None = None) -> tuple[Layout, dict[str, dict[str, Any]]]:
    """Checks parameters, plain or prepared, and returns their layout and their cells."""
    if not isinstance(params, Prepared):
        return read_layout(params, kind), as_dicts(params)
    layout = params.layout
    if kind not in (None, layout.kind):
        raise ValueError(
            f"Expected {str(kind).upper()} parameters, but params was prepared from those of "
            f"jseq.{layout.kind}."
        )

    def leaf_shapes(input_size: int) -> dict[str, Shape]:
        shapes = layout.leaf_shapes(input_size)
        packed = MATRICES if params.packed else ()
        return shapes | {name: _packed_shape(layout, shapes[name][0]) for name in packed}

    # Any function may have been mapped over the leaves since.
    check_cells(params.cells, layout, leaf_shapes)
    return layout, params.cells
