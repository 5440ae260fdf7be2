"""The parameter tree, format 1: its names, its shapes, and reading a network's layout off it."""

import functools
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jseq._src import checks
from jseq._src.checks import Shape

Cell = Mapping[str, Any]
Params = Mapping[str, Cell]

GATES = {"lstm": 4, "gru": 3, "rnn": 1}
CELL_NAME = r"l(?:0|[1-9][0-9]{0,8})(?:_reverse)?"


class Layout(NamedTuple):
    """What a parameter tree says about its network."""

    kind: str
    input_size: int
    hidden_size: int
    num_layers: int = 1
    directions: int = 1
    use_bias: bool = True
    proj_size: int | None = None
    use_peepholes: bool = False

    @property
    def output_size(self) -> int:
        """The width of `h`, and of one direction's output."""
        return self.proj_size or self.hidden_size

    @property
    def state_widths(self) -> dict[str, int]:
        return {"h": self.output_size} | ({"c": self.hidden_size} if self.kind == "lstm" else {})

    def leaf_shapes(self, input_size: int) -> dict[str, Shape]:
        """The leaves of a cell that reads `input_size` features."""
        hidden, units = self.hidden_size, GATES[self.kind] * self.hidden_size
        shapes: dict[str, Shape] = {
            "kernel": (input_size, units),
            "recurrent_kernel": (self.output_size, units),
        }
        if self.use_bias:
            shapes["bias"] = (units,)
        if self.use_bias and self.kind == "gru":
            shapes["candidate_bias"] = (hidden,)
        if self.proj_size:
            shapes["projection"] = (hidden, self.proj_size)
        if self.use_peepholes:
            shapes["peephole"] = (3, hidden)
        return shapes


def cell_name(layer: int, direction: int) -> str:
    return f"l{layer}_reverse" if direction else f"l{layer}"


def read_stack(params: Any) -> tuple[int, int]:
    """The number of layers and of directions, from the names of the cells."""
    expected = "params must map cell names ('l0', 'l0_reverse', 'l1', ...) to cells"
    if not isinstance(params, Mapping):
        raise TypeError(f"{expected}, got {checks.describe(params)}.")
    if not params:
        raise ValueError(f"{expected}, but it is empty.")
    for name in params:
        if not (isinstance(name, str) and re.fullmatch(CELL_NAME, name)):
            hint = ""
            if name == "params":
                hint = " These look like Flax variables: pass variables['params']."
            elif "kernel" in params:
                hint = " This looks like one cell: pass {'l0': cell}."
            raise ValueError(f"{expected}, but it has the key {name!r}.{hint}")
    num_layers = 1 + max(int(name[1:].removesuffix("_reverse")) for name in params)
    directions = 2 if any(name.endswith("_reverse") for name in params) else 1
    for layer in range(num_layers):
        for direction in range(directions):
            if (name := cell_name(layer, direction)) not in params:
                raise ValueError(f"params lacks the cell {name!r}: it has {sorted(params)}.")
    return num_layers, directions


def read_layout(params: Any, kind: str | None = None) -> Layout:
    """Checks a whole tree of built-in cells, which must be of `kind` if that is given."""
    num_layers, directions = read_stack(params)
    layout = _infer_layout("params['l0']", params["l0"], kind)
    layout = layout._replace(num_layers=num_layers, directions=directions)
    check_cells(params, layout, layout.leaf_shapes)
    return layout


def check_cells(
    params: Params, layout: Layout, leaf_shapes: Callable[[int], dict[str, Shape]]
) -> None:
    """Checks that each cell has the leaves that `leaf_shapes(its input width)` lists."""
    for layer in range(layout.num_layers):
        shapes = leaf_shapes(layout.directions * layout.output_size if layer else layout.input_size)
        for direction in range(layout.directions):
            name = cell_name(layer, direction)
            _check_leaves(f"params[{name!r}]", params[name], shapes)


def read_cell(cell: Any, kind: str) -> Layout:
    """Checks the cell of a step function, whose bias may have leading axes."""
    if isinstance(cell, Mapping) and "l0" in cell:
        raise ValueError("cell must be one cell, such as params['l0'], got the whole tree.")
    layout = _infer_layout("cell", cell, kind)
    shapes = layout.leaf_shapes(layout.input_size)
    if layout.use_bias:
        shapes["bias"] = cell["bias"].shape[:-1] + shapes["bias"]
    _check_leaves("cell", cell, shapes)
    return layout


def _check_arrays(where: str, cell: Any) -> None:
    if not isinstance(cell, Mapping):
        raise TypeError(f"{where} must map names to arrays, got {checks.describe(cell)}.")
    for name, leaf in cell.items():
        checks.float_array(f"{where}[{name!r}]", leaf)


def _infer_layout(where: str, cell: Any, kind: str | None) -> Layout:
    _check_arrays(where, cell)
    for name in ("kernel", "recurrent_kernel"):
        if name not in cell:
            raise ValueError(f"{where} lacks {name!r}: it has {list(cell)}.")
    for name in ("kernel", "recurrent_kernel", "projection"):
        if name in cell and (cell[name].ndim != 2 or 0 in cell[name].shape):
            raise ValueError(
                f"{where}[{name!r}] must be a matrix that is not empty, "
                f"got shape {cell[name].shape}."
            )
    width, units = cell["recurrent_kernel"].shape
    hidden = cell["projection"].shape[0] if "projection" in cell else width
    found = next((name for name, gates in GATES.items() if units == gates * hidden), None)
    if found is None:
        raise ValueError(
            f"{where}['recurrent_kernel'] must have G*H columns, where H = {hidden} and G is "
            f"4 (LSTM), 3 (GRU) or 1 (RNN), got shape {(width, units)}. "
            "PyTorch's matrices must be transposed: see jseq.convert."
        )
    if kind not in (None, found):
        raise ValueError(
            f"Expected {str(kind).upper()} parameters, but {where} is a cell of jseq.{found}: "
            f"its recurrent_kernel, {(width, units)}, has the {found.upper()}'s number of gates."
        )
    return Layout(
        found,
        cell["kernel"].shape[0],
        hidden,
        use_bias="bias" in cell,
        proj_size=width if found == "lstm" and "projection" in cell else None,
        use_peepholes=found == "lstm" and "peephole" in cell,
    )


def _check_leaves(where: str, cell: Any, shapes: dict[str, Shape]) -> None:
    _check_arrays(where, cell)
    if cell.keys() != shapes.keys():
        faults = [f"lacks {name!r}" for name in shapes if name not in cell]
        faults += [f"has the unexpected key {name!r}" for name in cell if name not in shapes]
        raise ValueError(
            f"{where} {' and '.join(faults)}: expected {list(shapes)}. All cells have the same "
            "leaves, and a GRU has candidate_bias exactly when it has bias."
        )
    for name, shape in shapes.items():
        if cell[name].shape != shape:
            raise ValueError(
                f"{where}[{name!r}] must have shape {shape} to fit the other parameters, "
                f"got shape {cell[name].shape}."
            )


def as_dicts(params: Params) -> dict[str, dict[str, Any]]:
    """Any `Mapping` as plain dicts, which JAX can flatten."""
    return {name: dict(cell) for name, cell in params.items()}


def common_dtype(*trees: Any) -> np.dtype:
    """What the arrays in `trees` promote to, whatever JAX's promotion settings."""
    return _promote(leaf.dtype for leaf in jax.tree.leaves(trees))


def arithmetic_dtype(*trees: Any) -> np.dtype:
    """The dtype of gates and carried state: at least float32, since a bfloat16 `c` stalls."""
    return _promote([np.dtype(np.float32), common_dtype(*trees)])


def _promote(dtypes: Iterable[np.dtype]) -> np.dtype:
    def wider(a: np.dtype, b: np.dtype) -> np.dtype:
        if a != b and a.itemsize == b.itemsize:  # bfloat16 and float16: neither holds the other
            return np.dtype(np.float32)
        return a if a.itemsize >= b.itemsize else b

    return functools.reduce(wider, map(jax.dtypes.canonicalize_dtype, set(dtypes)))


def cast(tree: Any, dtype: np.dtype) -> Any:
    return jax.tree.map(lambda leaf: jax.lax.convert_element_type(leaf, dtype), tree)


def cast_like(tree: Any, model: Any) -> Any:
    return jax.tree.map(
        lambda a, like: a if a.dtype == like.dtype else cast(a, like.dtype), tree, model
    )
