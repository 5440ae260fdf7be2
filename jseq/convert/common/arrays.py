"""Named arrays from any framework, and the cell that importers assemble from them."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jseq.convert.common.guards import MAX_REPEATS, Budget, check_depth
from jseq.convert.common.names import respelled

Cell = dict[str, np.ndarray]
GATE_ORDER = {"lstm": "ifgo", "gru": "rzn", "rnn": "h"}


@dataclasses.dataclass(frozen=True)
class Stored:
    """An array that is read from its file only if a recurrent layer needs it."""

    shape: tuple[int, ...]
    read: Callable[[], Any]


def unreadable(name: str, reason: str, shape: tuple[int, ...] = (0, 0)) -> Stored:
    """An array of unknown shape counts as a matrix, so that a layer of them is not overlooked."""

    def refuse() -> None:
        raise ValueError(f"{name} {reason}")

    return Stored(shape, refuse)


def as_weight(value: Any, name: str, ndim: int | None = None) -> np.ndarray:
    """A float32 or float64 copy. Half precision is widened, so that biases add up exactly."""
    if isinstance(value, Stored):
        value = value.read()
    if hasattr(value, "asnumpy"):  # MindSpore
        value = value.asnumpy()
    elif hasattr(value, "is_floating_point"):  # PyTorch
        if getattr(value, "is_meta", False):
            raise ValueError(f"{name} is on the meta device, so it has no values")
        if not value.is_floating_point() or value.element_size() < 2:
            raise not_float(name, value.dtype)
        value = value.detach().cpu().to_dense()
        value = (value if value.element_size() == 8 else value.float()).numpy()
    elif isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{name} is traced, but conversion needs values: call it outside jit and vmap. "
            "Weights that are stacked over seeds import as they are"
        )
    array = np.asarray(value)
    if array.dtype == object:
        raise ValueError(f"{name} must be an array, got {type(value).__name__}")
    if not jnp.issubdtype(array.dtype, jnp.floating) or array.dtype.itemsize < 2:
        raise not_float(name, array.dtype)
    if ndim is not None and array.ndim != ndim:
        raise ValueError(f"{name} must have {ndim} axes, got shape {list(array.shape)}")
    if not array.size:
        raise ValueError(f"{name} is empty: it has shape {list(array.shape)}")
    if array.dtype.kind != "f" and not array.dtype.isnative:  # A cast would ignore the order.
        raise ValueError(f"{name} is big-endian {array.dtype.name}, which NumPy cannot convert")
    with np.errstate(over="ignore", invalid="ignore"):  # Signalling NaNs stay NaNs.
        return array.astype(np.float64 if array.dtype.itemsize >= 8 else np.float32)


def not_float(name: str, dtype: object) -> ValueError:
    return ValueError(
        f"{name} has dtype {dtype}, expected floats of 16 bits or more: "
        "dequantise quantised weights first"
    )


def flatten(tree: Any, separator: str, budget: Budget | None = None) -> dict[str, Any]:
    """The leaves of nested mappings, and of lists of them, by path."""
    leaves: dict[str, Any] = {}
    seen: dict[int, Any] = {}  # Holds each container, so that its id is not reused.
    repeats = 0

    def visit(node: Any, path: tuple[str, ...]) -> None:
        nonlocal repeats
        check_depth(len(path), "the tree of weights")
        if isinstance(node, Mapping | list | tuple):
            # A pickle can refer to one container any number of times, at every level.
            repeats += len(node) * (id(node) in seen)
            seen[id(node)] = node
            if repeats > MAX_REPEATS:
                raise ValueError(f"the tree of weights repeats over {MAX_REPEATS:,} entries")
        if isinstance(node, Mapping):
            children: Any = node.items()
        elif isinstance(node, list | tuple) and any(map(_has_structure, node)):
            children = enumerate(node)
        else:
            name = separator.join(path)
            if budget:
                budget.spend("a name", [len(name)])
            if leaves.setdefault(name, node) is not node and hasattr(node, "shape"):
                raise ValueError(f"two entries are both named {name!r}")
            return
        for key, child in children:
            visit(child, (*path, *map(str, key if isinstance(key, tuple) else (key,))))

    visit(tree, ())
    return respelled(leaves, separator)


def _has_structure(node: Any) -> bool:
    if isinstance(node, list | tuple):
        return any(isinstance(child, Mapping) for child in node)
    return isinstance(node, Mapping)


def group_by_module(arrays: Mapping[str, Any], leaf: str) -> dict[str, dict[str, Any]]:
    """Groups the arrays whose path ends with the pattern `leaf`, where "/" also matches "."."""
    pattern = re.compile(f"(?:^|/)({leaf})$")
    modules: dict[str, dict[str, Any]] = {}
    for key, value in arrays.items():
        if match := pattern.search(key.replace(".", "/")):
            modules.setdefault(key[: match.start()], {})[match[1]] = value
    return modules


def others_within(
    arrays: Mapping[str, Any], module: str, leaves: Mapping[str, Any]
) -> dict[str, Any]:
    """The arrays under a module that are not among its `leaves`."""
    inside = [key for key in arrays if not module or key.startswith((f"{module}/", f"{module}."))]
    names = {key: key[len(module) + bool(module) :].replace(".", "/") for key in inside}
    # An nnx module keeps its random streams beside its weights.
    return {k: arrays[k] for k, name in names.items() if name not in leaves and "rngs/" not in name}


def take(arrays: Mapping[str, Any], name: str, ndim: int | None = None) -> np.ndarray:
    if name not in arrays:
        raise ValueError(f"{name} is missing")
    return as_weight(arrays[name], name, ndim)


def stack_axes(arrays: Mapping[str, Any], matrix: str) -> int:
    """How many leading axes the arrays share, as those of models that were stacked over seeds."""
    leading = tuple(getattr(arrays.get(matrix), "shape", ()))[:-2]
    for name, array in arrays.items():
        shape = tuple(getattr(array, "shape", ()))
        if leading and shape[:-1][: len(leading)] != leading:
            raise ValueError(
                f"{matrix} is not a matrix, nor stacked over the same axes as {name}: they have "
                f"shapes {list(arrays[matrix].shape)} and {list(shape)}"
            )
    return len(leading)


def kind_of(recurrent_kernel: np.ndarray) -> str:
    """Tells the cell from the number of gates in its [H, G*H] matrix."""
    hidden, width = recurrent_kernel.shape[-2:]
    for kind, gates in GATE_ORDER.items():
        if hidden and width == len(gates) * hidden:
            return kind
    raise ValueError(
        f"the recurrent weights map {hidden} units to {width}, "
        "not to 4 (LSTM), 3 (GRU) or 1 (RNN) times as many"
    )


def reorder(array: np.ndarray, source: str, target: str) -> np.ndarray:
    """Permutes the gate blocks along the last axis."""
    blocks = dict(zip(source, np.split(array, len(source), axis=-1), strict=True))
    return np.concatenate([blocks[gate] for gate in target], axis=-1)


def make_cell(
    kind: str,
    kernel: np.ndarray,
    recurrent_kernel: np.ndarray,
    bias: np.ndarray | None = None,
    recurrent_bias: np.ndarray | None = None,
    *,
    order: str | None = None,
) -> Cell:
    """A jseq cell from [in, G*H] matrices and up to two biases, their gates in `order`."""
    gates = GATE_ORDER[kind]
    width = recurrent_kernel.shape[-1]
    cell = {"kernel": kernel, "recurrent_kernel": recurrent_kernel}
    biases = {"bias": bias, "recurrent_bias": recurrent_bias}
    given = [value for value in biases.values() if value is not None]
    if given:
        cell |= {k: np.zeros_like(given[0]) if v is None else v for k, v in biases.items()}
    for name, array in cell.items():
        if array.shape[-1:] != (width,) or width % len(gates):
            raise ValueError(
                f"the {name.replace('_', ' ')} has shape {list(array.shape)}, which does not "
                f"fit {len(gates)} gates over the recurrent weights' {width} outputs"
            )
    if len({value.shape for value in given if value.ndim > 1}) > 1:
        raise ValueError(f"the two biases have the shapes {[list(b.shape) for b in given]}")
    cell = {name: reorder(array, order or gates, gates) for name, array in cell.items()}
    if given:
        second = cell.pop("recurrent_bias")
        if kind == "gru":  # The candidate's recurrent bias may lie inside the reset.
            cell["candidate_bias"] = second[..., 2 * width // 3 :].copy()
            second[..., 2 * width // 3 :] = 0
        with np.errstate(over="ignore", invalid="ignore"):
            cell["bias"] = cell["bias"] + second
    return cell


def split_bias(cell: Cell) -> tuple[np.ndarray, np.ndarray]:
    """The input and recurrent biases of the frameworks that keep two."""
    recurrent = np.zeros_like(cell["bias"])
    if "candidate_bias" in cell:
        recurrent[-len(cell["candidate_bias"]) :] = cell["candidate_bias"]
    return cell["bias"], recurrent
