"""JAX's primitives that only move elements, applied to their ids and to views of parameters."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jseq._src.core.checks import Shape
from jseq._src.jax_utils.axes import links_of
from jseq._src.rowir.graph import Ids
from jseq._src.rowir.obstacles import MIXES_ROWS, Unsupported
from jseq._src.rowir.values import Axes, Outside, Rowwise, View, dense_strides


def moved(equation: Any, operands: list[Ids], axes: Axes) -> list[Rowwise]:
    """The results, for operands that have the batch on `axes`."""
    return _RULES[equation.primitive.name](equation, axes, *operands)


def _spares_rows(axes: Axes, *touched: int) -> None:
    if set(axes) & set(touched):
        raise Unsupported(MIXES_ROWS)


def of_one_row(shape: tuple[int, ...], axes: Axes) -> tuple[int, ...]:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


def _result_shape(equation: Any, axes: Axes) -> tuple[int, ...]:
    return of_one_row(equation.outvars[0].aval.shape, axes)


def _broadcast(equation: Any, axes: Axes, ids: Ids) -> list[Rowwise]:
    kept = equation.params["broadcast_dimensions"]
    axes = tuple(int(kept[axis]) for axis in axes)
    shape = _result_shape(equation, axes)
    added = tuple(axis for axis in range(len(shape)) if axis not in kept)
    spread = np.expand_dims(ids.transpose(np.argsort(kept)), added)
    return [Rowwise(np.broadcast_to(spread, shape), axes)]


def _reshape(equation: Any, axes: Axes, ids: Ids) -> list[Rowwise]:
    old, new = equation.invars[0].aval.shape, equation.outvars[0].aval.shape
    if equation.primitive.name == "reshape" and (order := equation.params["dimensions"]):
        ids = ids.transpose(order)
    kept = {
        a: b for a, b in links_of(equation) if a is not None and b is not None and old[a] == new[b]
    }
    if not kept.keys() >= set(axes):
        raise Unsupported(MIXES_ROWS)
    axes = tuple(kept[axis] for axis in axes)
    return [Rowwise(ids.reshape(_result_shape(equation, axes)), axes)]


def _transpose(equation: Any, axes: Axes, ids: Ids) -> list[Rowwise]:
    order = tuple(equation.params["permutation"])
    return [Rowwise(ids.transpose(order), tuple(map(order.index, axes)))]


def _slice(equation: Any, axes: Axes, ids: Ids) -> list[Rowwise]:
    old, new = equation.invars[0].aval.shape, equation.outvars[0].aval.shape
    _spares_rows(axes, *(axis for axis, size in enumerate(old) if size != new[axis]))
    return [Rowwise(ids[_window(equation.params)], axes)]


def _window(settings: dict[str, Any]) -> tuple[slice, ...]:
    starts = settings["start_indices"]
    return tuple(
        map(slice, starts, settings["limit_indices"], settings["strides"] or [1] * len(starts))
    )


def at_constant_starts(whole: Ids, part: Shape, starts: list[float], updates: Ids | None) -> Ids:
    """A `dynamic_slice`, or a `dynamic_update_slice`, as `h[:, -1]` and its derivative have."""
    firsts = np.clip(np.array(starts, int), 0, np.subtract(whole.shape, part)).tolist()
    window = tuple(slice(first, first + size) for first, size in zip(firsts, part, strict=True))
    if updates is None:
        return whole[window]
    result = np.array(whole)
    result[window] = updates
    return result


def _split(equation: Any, axes: Axes, ids: Ids) -> list[Rowwise]:
    axis, sizes = equation.params["axis"], equation.params["sizes"]
    _spares_rows(axes, axis)
    return [Rowwise(part, axes) for part in np.split(ids, np.cumsum(sizes)[:-1], axis)]


def _concatenate(equation: Any, axes: Axes, *parts: Ids) -> list[Rowwise]:
    _spares_rows(axes, axis := equation.params["dimension"])
    return [Rowwise(np.concatenate(parts, axis), axes)]


def _stack(equation: Any, axes: Axes, *parts: Ids) -> list[Rowwise]:
    new = equation.params["axis"]
    return [Rowwise(np.stack(parts, new), tuple(axis + (axis >= new) for axis in axes))]


def _unstack(equation: Any, axes: Axes, ids: Ids) -> list[Rowwise]:
    _spares_rows(axes, old := equation.params["axis"])
    axes = tuple(axis - (axis > old) for axis in axes)
    return [Rowwise(np.asarray(part), axes) for part in np.moveaxis(ids, old, 0)]


def _tile(equation: Any, axes: Axes, ids: Ids) -> list[Rowwise]:
    repeats = equation.params["reps"]
    _spares_rows(axes, *(axis for axis, count in enumerate(repeats) if count != 1))
    return [Rowwise(np.tile(ids, repeats), axes)]


def _reverse(equation: Any, axes: Axes, ids: Ids) -> list[Rowwise]:
    _spares_rows(axes, *equation.params["dimensions"])
    return [Rowwise(np.flip(ids, equation.params["dimensions"]), axes)]


def _pad(equation: Any, axes: Axes, ids: Ids, filler: Ids) -> list[Rowwise]:
    for axis, (before, after, between) in enumerate(equation.params["padding_config"]):
        if before or after or between:
            _spares_rows(axes, axis)
            size = equation.outvars[0].aval.shape[axis]
            places = before + np.arange(ids.shape[axis]) * (between + 1)
            inside = (places >= 0) & (places < size)
            padded = np.full((size, *np.delete(ids.shape, axis)), filler)
            padded[places[inside]] = np.moveaxis(ids, axis, 0)[inside]
            ids = np.moveaxis(padded, 0, axis)
    return [Rowwise(ids, axes)]


_RULES: dict[str, Callable[..., list[Rowwise]]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": _concatenate,
    "pad": _pad,
    "reshape": _reshape,
    "rev": _reverse,
    "slice": _slice,
    "split": _split,
    "squeeze": _reshape,
    "stack": _stack,
    "tile": _tile,
    "transpose": _transpose,
    "unstack": _unstack,
}
NAMES = frozenset(_RULES)


def views(equation: Any, operand: Outside) -> list[View | None]:
    """Where the results lie within the operand's memory, for those that do."""
    name, settings = equation.primitive.name, equation.params
    base, offset, strides = operand.in_memory()
    shapes = [var.aval.shape for var in equation.outvars]
    if name == "transpose":
        return [View(base, offset, tuple(strides[axis] for axis in settings["permutation"]))]
    if name == "slice":
        window = list(zip(_window(settings), strides, strict=True))
        offset += sum(part.start * stride for part, stride in window)
        return [View(base, offset, tuple(part.step * stride for part, stride in window))]
    if name == "split":
        starts = np.cumsum([0, *settings["sizes"][:-1]]).tolist()
        return [View(base, offset + n * strides[settings["axis"]], strides) for n in starts]
    if name == "unstack":
        axis = settings["axis"]
        others = strides[:axis] + strides[axis + 1 :]
        return [View(base, offset + n * strides[axis], others) for n in range(len(shapes))]
    if name == "squeeze":
        gone = settings["dimensions"]
        return [View(base, offset, tuple(s for n, s in enumerate(strides) if n not in gone))]
    if name == "reshape" and not settings["dimensions"] and strides == dense_strides(operand.shape):
        return [View(base, offset, dense_strides(shapes[0]))]
    return [None] * len(shapes)
