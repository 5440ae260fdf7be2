"""The parameter tree, format 1: its names, its shapes, and reading a network's layout off it."""

import abc
import dataclasses
import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jseq._src.core import checks, matrix_forms, packing, quantization
from jseq._src.core.cells import KINDS
from jseq._src.core.checks import Shape
from jseq._src.jax_utils.activations import picklable

Cell = Mapping[str, Any]
Params = Mapping[str, Cell]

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
        widths = self.output_size, self.hidden_size
        return dict(zip(KINDS[self.kind].state, widths, strict=False))

    def leaf_shapes(self, input_size: int) -> dict[str, Shape]:
        """The leaves of a cell that reads `input_size` features."""
        hidden, units = self.hidden_size, KINDS[self.kind].gates * self.hidden_size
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


class FlaxLayer:
    """What the functions ask of a Flax layer, so that they need not import Flax."""

    @abc.abstractmethod
    def zero_state(
        self, batch_shape: int | Sequence[int] = (), *, out_sharding: Any = None
    ) -> Any: ...

    @abc.abstractmethod
    def _params_and_options(self) -> tuple[Params, dict[str, Any]]:
        """The stored parameters, and the options that say what they compute."""


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["cells"],
    meta_fields=["layout", "options"],
)
@dataclasses.dataclass(frozen=True, eq=False)
class Prepared:
    """What `jseq.prepare` returns. It is a tree of arrays, and what is in it is private.

    No plain copy of a packed matrix is kept that could go stale.
    """

    cells: dict[str, dict[str, Any]] = dataclasses.field(repr=False)
    layout: Layout
    # Those of the layer that it was prepared from, as (name, value).
    options: tuple[tuple[str, Any], ...] = dataclasses.field(default=(), repr=False)

    @property
    def packed(self) -> bool:
        return matrix_forms.is_packed(self.cells["l0"])

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"options": tuple((k, picklable(v)) for k, v in self.options)}

    def __copy__(self) -> "Prepared":
        return dataclasses.replace(self)  # Without the stand-ins of `__getstate__`.


def cell_name(layer: int, direction: int) -> str:
    return f"l{layer}_reverse" if direction else f"l{layer}"


def read_stack(params: Any) -> tuple[int, int]:
    """The number of layers and of directions, from the names of the cells."""
    expected = "params must map cell names ('l0', 'l0_reverse', 'l1', ...) to cells"
    if isinstance(params, FlaxLayer):
        raise TypeError(
            f"{expected}, got a Flax layer. Call the layer itself, or pass its parameters and "
            "name its options, batch_first among them."
        )
    _check_mapping(expected, params)
    if not params:
        raise ValueError(f"{expected}, but it is empty.")
    for name in params:
        if not _is_cell_name(name):
            raise ValueError(f"{expected}, but it has the key {name!r}.{_remedy(params)}")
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
    _check_cells(params, layout, layout.leaf_shapes)
    return layout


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
        shapes, gates = layout.leaf_shapes(input_size), KINDS[layout.kind].gates
        for name, count in packing.gates_in(shapes, gates).items() if params.packed else ():
            rows, columns = shapes[name]
            shapes[name] = packing.packed_shape(rows, count, columns // count)
        return shapes

    # Any function may have been mapped over the leaves since.
    if matrix_forms.is_quantized(params.cells["l0"]):
        _check_quantized(params.cells, layout, leaf_shapes)
    else:
        _check_cells(params.cells, layout, leaf_shapes)
    return layout, params.cells


def _check_quantized(
    cells: Params, layout: Layout, leaf_shapes: Callable[[int], dict[str, Shape]]
) -> None:
    for name, shapes in _shapes_of_cells(layout, leaf_shapes):
        for key, shape in shapes.items():
            expected: Any = jax.ShapeDtypeStruct(shape, np.float32)
            if key in packing.MATRICES:
                expected = quantization.quantized_types(shape[2], shape[0], layout.hidden_size)
            wanted, found = (
                [f"{a.dtype}{list(a.shape)}" for a in jax.tree.leaves(tree)]
                for tree in (expected, cells[name][key])
            )
            if wanted != found:
                raise ValueError(
                    f"params[{name!r}][{key!r}] was prepared in int8 as {', '.join(wanted)}, but "
                    f"is now {', '.join(found)}. Change the parameters before preparing them."
                )


def _check_cells(
    params: Params, layout: Layout, leaf_shapes: Callable[[int], dict[str, Shape]]
) -> None:
    """Checks that each cell has the leaves that `leaf_shapes(its input width)` lists."""
    for name, shapes in _shapes_of_cells(layout, leaf_shapes):
        _check_leaves(f"params[{name!r}]", params[name], shapes)


def _shapes_of_cells(
    layout: Layout, leaf_shapes: Callable[[int], dict[str, Shape]]
) -> Iterator[tuple[str, dict[str, Shape]]]:
    for layer in range(layout.num_layers):
        shapes = leaf_shapes(layout.directions * layout.output_size if layer else layout.input_size)
        for direction in range(layout.directions):
            yield cell_name(layer, direction), shapes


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


def _check_mapping(expected: str, value: Any) -> None:
    if not isinstance(value, Mapping):
        raise TypeError(f"{expected}, got {checks.describe(value)}.{_remedy(value)}")


def _is_cell_name(name: Any) -> bool:
    return isinstance(name, str) and bool(re.fullmatch(CELL_NAME, name))


def _is_own_tree(value: Any) -> bool:
    return isinstance(value, Mapping) and all(
        _is_cell_name(name)
        and isinstance(cell, Mapping)
        and all(map(checks.is_array, cell.values()))
        for name, cell in value.items()
    )


def _remedy(value: Any) -> str:
    """What to do with something that was given in place of parameters."""
    imported = "layer.params, and give each call **layer.options"
    from_flax = (
        f": with layer = jseq.convert.from_flax(%s), pass {imported}. Flax's own RNN is "
        "batch-first unless it has time_major=True, so say batch_first too."
    )
    if isinstance(value, Prepared):
        return " Use the parameters that it was made from."
    modules = [cls.__module__ for cls in type(value).__mro__]
    if not isinstance(value, Mapping):
        if any(module.startswith("flax.") for module in modules):
            is_linen = any(module.startswith("flax.linen") for module in modules)
            return " Import it" + from_flax % ("model.bind(variables)" if is_linen else "model")
        return f" Pass {imported}." * (hasattr(value, "params") and hasattr(value, "options"))
    if _is_own_tree(value.get("params")):
        return " These look like Flax variables: pass variables['params']."
    if "kernel" in value:
        return " This looks like one cell: pass {'l0': cell}."
    if any(isinstance(part, Mapping) for part in value.values()):
        return " If these are a Flax model's variables, import them" + from_flax % "variables"
    return " jseq.convert imports the weights of other frameworks."


def _check_arrays(where: str, cell: Any) -> None:
    _check_mapping(f"{where} must map names to arrays", cell)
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
    found = next((name for name, row in KINDS.items() if units == row.gates * hidden), None)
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
