"""What each primitive on arrays does, but for control flow. A rule takes a result's type first."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax

from jseq._src.backends.machine import arrays, elementwise, ir
from jseq._src.backends.machine.arrays import SMALL, UNROLLED_WORK, Kind, Tensor, computed, replaced
from jseq._src.backends.machine.ir import BOOL, I32, I64, U64, Value
from jseq._src.backends.machine.memory import Index, Memory, vector_axis
from jseq._src.core.checks import Shape

_L1_BYTES = 32 << 10
_TILE = 8  # sums that are made together, to share an operand and to hide latency
_FEW_TERMS = 4


def applied(
    name: str, likes: Sequence[Kind], operands: Sequence[Tensor], **settings: Any
) -> list[Tensor]:
    """An elementwise primitive."""
    operands = [a if a.shape == likes[0].shape else a.settled() for a in operands]

    def at(n: int, index: Index) -> Value:
        given = (
            a.at(tuple(i if size > 1 else 0 for i, size in zip(index, a.shape, strict=False)))
            for a in operands
        )
        results = elementwise.RULES[name](*given, **settings)
        return results[n] if isinstance(results, tuple) else results

    work = elementwise.COSTS.get(name, 1)
    return [
        computed(like, functools.partial(at, n), work, operands, True)
        for n, like in enumerate(likes)
    ]


def applied_together(name: str, operands: Sequence[Tensor]) -> list[Tensor]:
    """A function of one operand, on arrays of one type that all fit one vector."""
    like = Kind(operands[0].shape, operands[0].dtype, operands[0].lanes)
    places, lanes = list(np.ndindex(like.shape)), range(like.lanes)
    given = [a.at(index) for a in map(Tensor.settled, operands) for index in places]
    whole = elementwise.RULES[name](ir.packed([a.lane(n) for a in given for n in lanes]))
    parts = (whole.picked([k * like.lanes + n for n in lanes]) for k in range(len(given)))
    return [arrays.of_values([next(parts) for _ in places], like) for _ in operands]


def _broadcast(like: Kind, a: Tensor, *, broadcast_dimensions: Shape, **_: Any) -> Tensor:
    a = a if a.size == math.prod(like.shape) else a.settled()
    kept = list(zip(broadcast_dimensions, a.shape, strict=True))
    view = a.viewed(like.shape, lambda i: tuple(i[n] if size > 1 else 0 for n, size in kept))
    return dataclasses.replace(view, lanes=like.lanes)


def _reshape(like: Kind, a: Tensor, **_: Any) -> Tensor:
    if a.elements is not None:
        return arrays.in_registers(a.elements.reshape(like.shape), a.dtype, a.lanes)
    if memory := a.memory and a.memory.reshaped(like.shape):
        return arrays.in_memory(memory)
    old, new = ([n for n, size in enumerate(shape) if size > 1] for shape in (a.shape, like.shape))
    if [a.shape[n] for n in old] != [like.shape[n] for n in new]:
        return _reshape(like, a.copied(is_row_major=True))
    source = dict(zip(old, new, strict=True))
    return a.viewed(
        like.shape, lambda i: tuple(i[source[n]] if n in source else 0 for n in range(len(a.shape)))
    )


def _transpose(like: Kind, a: Tensor, *, permutation: Shape) -> Tensor:
    return a.viewed(like.shape, lambda i: tuple(i[permutation.index(n)] for n in range(len(i))))


def _slice(
    like: Kind, a: Tensor, *, start_indices: Shape, strides: Shape | None, **_: Any
) -> Tensor:
    steps = list(zip(map(int, start_indices), map(int, strides or [1] * len(a.shape)), strict=True))
    return a.viewed(
        like.shape,
        lambda index: tuple(
            (i if k == 1 else i * k) + start for i, (start, k) in zip(index, steps, strict=True)
        ),
    )


def _rev(like: Kind, a: Tensor, *, dimensions: Shape) -> Tensor:
    return a.viewed(
        a.shape,
        lambda index: tuple(
            a.shape[n] - 1 - i if n in dimensions else i for n, i in enumerate(index)
        ),
    )


def _assembled(like: Kind, pieces: Sequence[tuple[Tensor, Callable[[Index], Index]]]) -> Tensor:
    """Each piece is written where its function puts it, over those before it."""
    if math.prod(like.shape) <= SMALL:
        elements = np.empty(like.shape, object)
        for piece, place in pieces:
            piece = piece.settled()
            for index in np.ndindex(piece.shape):
                elements[place(index)] = piece.at(index)  # type: ignore[index]
        return arrays.in_registers(elements, like.dtype, like.lanes)
    memory = Memory.in_scratch(*like)
    for piece, place in pieces:
        piece.write(lambda index, value: memory.store(place(index), value), like.lanes)  # noqa: B023
    return arrays.in_memory(memory)


def _concatenate(like: Kind, *parts: Tensor, dimension: int) -> Tensor:
    def place(start: int, index: Index) -> Index:
        return replaced(index, dimension, index[dimension] + start)

    starts = np.cumsum([0, *(a.shape[dimension] for a in parts)]).tolist()
    return _assembled(
        like, [(a, functools.partial(place, n)) for a, n in zip(parts, starts, strict=False)]
    )


def _pad(like: Kind, a: Tensor, filler: Tensor, *, padding_config: Sequence[Shape]) -> Tensor:
    def place(index: Index) -> Index:
        return tuple(
            (i * (int(gap) + 1) if gap else i) + int(low)
            for i, (low, _, gap) in zip(index, padding_config, strict=True)
        )

    return _assembled(
        like, [(_broadcast(like, filler, broadcast_dimensions=()), lambda i: i), (a, place)]
    )


def _folded(
    like: Kind,
    terms: Shape,
    first: Value,
    step: Callable[[Value, Index, Index], Value],
    operands: Sequence[Tensor],
    combine: Callable[[Value, Value], Value] | None,
) -> Tensor:
    """Each element starts as `first`, and takes in each term by `step(it, its index, the term's)`.

    With `combine`, an array without rows is vectorised along its terms, and that joins the lanes.
    """
    count, size = math.prod(terms), math.prod(like.shape)

    def unrolled(index: Index) -> Value:
        return functools.reduce(lambda total, k: step(total, index, k), np.ndindex(terms), first)

    one = computed(like, unrolled, 1, operands)
    along = one.width if combine and terms and max(terms) >= one.width / 2 else 1
    # Each term has its operands to load and spread too.
    is_short = along == 1 and size <= SMALL and size * count * (one.work + 2) <= UNROLLED_WORK
    if count <= _FEW_TERMS or is_short:
        return dataclasses.replace(one, work=max(count, 1) * one.work)
    memory = Memory.in_scratch(*like)
    tile = max(1, min(_TILE, UNROLLED_WORK // math.ceil(4 * one.work)))
    for indices in arrays.tiles(like.shape, one.width if along == 1 else 1, tile):
        # By their lanes. Along the terms, the last vector is shorter and has a total of its own.
        totals: list[dict[int, ir.Variable]] = [{} for _ in indices]
        before = ir.code().placeholder()
        for (k,) in arrays.tiles(terms, along):
            for index, own in zip(indices, totals, strict=True):
                lanes = max(like.lanes, *(getattr(i, "lanes", 1) for i in (*index, *k)))
                if lanes not in own:
                    with before():
                        own[lanes] = ir.Variable(first, lanes)
                own[lanes].set(step(own[lanes].get(), index, k))
        for index, own in zip(indices, totals, strict=True):
            values = [total.get() for total in own.values()]
            if combine and along > 1:
                values = [functools.reduce(combine, (ir.across(combine, a) for a in values))]
            memory.store(index, values[0])
    return arrays.in_memory(memory)


def _interleaved(rank: int, axes: Sequence[int], own: Index, others: Index) -> Index:
    """An index that has `own` on `axes`, and `others` on the rest in their order."""
    given, rest = dict(zip(axes, own, strict=True)), iter(others)
    return tuple(given[n] if n in given else next(rest) for n in range(rank))


def _extreme(dtype: np.dtype, is_greatest: bool) -> Value:
    low, high = (
        (-np.inf, np.inf)
        if dtype.kind == "f"
        else (0, 1)
        if dtype == BOOL
        else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    )
    return ir.constant(np.array(high if is_greatest else low, dtype), dtype)


def _reduce(name: str, like: Kind, a: Tensor, *, axes: Shape, **_: Any) -> Tensor:
    axes, combine = tuple(sorted(axes)), elementwise.RULES[name]
    first = ir.constant({"mul": 1, "and": -1}.get(name, 0), like.dtype)
    first = _extreme(like.dtype, name == "min") if name in ("min", "max") else first

    def step(total: Value, index: Index, k: Index) -> Value:
        return combine(total, a.at(_interleaved(len(a.shape), axes, k, index)))

    is_along = vector_axis(a.shape) in axes
    return _folded(
        like, tuple(a.shape[n] for n in axes), first, step, [a], combine if is_along else None
    )


def _search(name: str, like: Kind, a: Tensor, *, axes: Shape, **_: Any) -> Tensor:
    """The first place that has the extreme, or a NaN. Both passes read the same stored values."""
    a, (axis,) = a.settled(), axes
    best = _reduce(name, like._replace(dtype=a.dtype), a, axes=axes).settled()

    def place(index: Index) -> Value:
        value = a.at(index)
        is_best = (value == best.at((*index[:axis], *index[axis + 1 :]))) | (value != value)
        return ir.where(is_best, arrays.as_value(index[axis]).astype(I32), a.shape[axis] - 1)

    places = computed(Kind(a.shape, I32, like.lanes), place, 4, [a, best])
    first = _reduce("min", like._replace(dtype=I32), places, axes=axes)
    return computed(like, lambda index: first.at(index).astype(like.dtype), 1, [first])


def _product(like: Kind, *operands: Tensor, dimension_numbers: Any, **_: Any) -> Tensor:
    (summed, paired), (left, right) = dimension_numbers, (a.settled() for a in operands)
    # The terms go in the order of the larger operand's axes.
    larger = int(right.size > left.size)
    summed = list(
        zip(*sorted(zip(*summed, strict=True), key=operator.itemgetter(larger)), strict=True)
    ) or [(), ()]
    batch, rows = len(paired[0]), len(left.shape) - len(summed[0])
    multiply, add = elementwise.RULES["mul"], elementwise.RULES["add"]

    def step(total: Value, index: Index, k: Index) -> Value:
        sides = zip((left, right), paired, summed, (index[batch:rows], index[rows:]), strict=True)
        with ir.code().counted_as("in_products"):
            a, b = (
                one.at(_interleaved(len(one.shape), (*own, *inner), (*index[:batch], *k), free))
                for one, own, inner, free in sides
            )
            product = add(total, multiply(a, b))
        with ir.code().counted_as("uncached"):
            ir.code().add_work(sum(map(_misses_cache, (left, right), (a, b))))
        return product

    terms = tuple(left.shape[n] for n in summed[0])
    is_along = all(
        vector_axis(a.shape) in axes for a, axes in zip((left, right), summed, strict=True)
    )
    return _folded(
        like, terms, ir.constant(0, like.dtype), step, [left, right], add if is_along else None
    )


def _misses_cache(operand: Tensor, loaded: Value) -> bool:
    """Whether that is a whole vector of an array too large for the first level."""
    return loaded.lanes > 1 and operand.size * operand.lanes * operand.dtype.itemsize > _L1_BYTES


def _clamped(start: Value, last: int) -> tuple[int | Value, Value]:
    """A window's start, from 0 to `last`, and whether it was within those already."""
    if start.dtype == U64:
        start = ir.where(start > last, last + 1, start)
    wide = start.astype(I64)
    is_within = wide.astype(U64) <= last
    return arrays.known(
        ir.where(is_within, wide, ir.where(wide < 0, ir.constant(0, I64), last))
    ), is_within


def _window(starts: Sequence[Tensor], whole: Shape, part: Shape) -> Callable[[Index], Index]:
    corner = [
        _clamped(a.at(()), n - size)[0] if n > size else 0
        for a, n, size in zip(starts, whole, part, strict=True)
    ]
    return lambda index: tuple(map(operator.add, index, corner))


def _dynamic_slice(like: Kind, a: Tensor, *starts: Tensor, **_: Any) -> Tensor:
    return a.viewed(like.shape, _window(starts, a.shape, like.shape))


def _places(
    numbers: Any, whole: Shape, indices: Tensor, part: Shape
) -> Callable[[Index], tuple[Index, Value]]:
    """For an index of a result or of updates: the array's element, and whether there is one."""
    in_window, collapsed, indexed, batched, batches = numbers
    spanned = [n for n in range(len(whole)) if n not in (*collapsed, *batched)]
    sizes = dict(zip(spanned, (part[n] for n in in_window), strict=True))

    def place(index: Index) -> tuple[Index, Value]:
        which = tuple(i for n, i in enumerate(index) if n not in in_window)
        found = dict(zip(spanned, (index[n] for n in in_window), strict=True))
        found |= {axis: which[n] for axis, n in zip(batched, batches, strict=True)}
        exists = ir.constant(True, BOOL)
        for n, axis in enumerate(indexed):
            start, is_within = _clamped(indices.at((*which, n)), whole[axis] - sizes.get(axis, 1))
            found[axis], exists = found.get(axis, 0) + start, exists & is_within
        return tuple(found.get(axis, 0) for axis in range(len(whole))), exists

    return place


def _gather(
    like: Kind,
    a: Tensor,
    indices: Tensor,
    *,
    dimension_numbers: Any,
    mode: Any,
    fill_value: Any,
    **_: Any,
) -> Tensor:
    a, indices = a.settled(), indices.settled()
    place = _places(dimension_numbers, a.shape, indices, like.shape)

    def at(index: Index) -> Value:
        source, exists = place(index)
        if mode != lax.GatherScatterMode.FILL_OR_DROP:
            return a.at(source)
        return ir.where(exists, a.at(source), ir.constant(fill_value, like.dtype))

    return computed(like, at, 4, [a, indices])


def _updated(
    a: Tensor,
    updates: Tensor,
    place: Callable[[Index], tuple[Index, Value]],
    combine: Callable[[Value, Value], Value],
    width: int,
) -> Tensor:
    """`a` is in registers, or else in memory that nothing else reads."""
    if memory := a.memory:
        for (index,) in arrays.tiles(updates.shape, width):
            target, exists = place(index)
            old = memory.load(target)
            new = combine(old, updates.at(index))
            if exists.lanes > 1:
                memory.store(target, ir.where(exists, new, old))
            else:  # Unlike a select, a branch adds no latency.
                with ir.when(exists):
                    memory.store(target, new)
        return a
    elements = a.elements.copy()
    for index in np.ndindex(updates.shape):
        target, exists = place(index)
        target = tuple(map(arrays.known, target))
        for candidate in np.ndindex(a.shape):
            if all(isinstance(i, Value) or i == n for i, n in zip(target, candidate, strict=True)):
                hits = (
                    i == n for i, n in zip(target, candidate, strict=True) if isinstance(i, Value)
                )
                old = elements[candidate]
                elements[candidate] = ir.where(
                    functools.reduce(operator.and_, hits, exists),
                    combine(old, updates.at(index)),
                    old,
                )
    return arrays.in_registers(elements, a.dtype, a.lanes)


def _dynamic_update_slice(like: Kind, a: Tensor, updates: Tensor, *starts: Tensor) -> Tensor:
    window, always = _window(starts, a.shape, updates.shape), ir.constant(True, BOOL)
    return _updated(a, updates, lambda i: (window(i), always), lambda _, new: new, a.width)


def _scatter(
    name: str | None,
    like: Kind,
    a: Tensor,
    indices: Tensor,
    updates: Tensor,
    *,
    dimension_numbers: Any,
    mode: Any,
    **_: Any,
) -> Tensor:
    find = _places(dimension_numbers, a.shape, indices.settled(), updates.shape)

    def place(index: Index) -> tuple[Index, Value]:
        target, exists = find(index)
        return target, ir.constant(True, BOOL) if mode == lax.GatherScatterMode.CLIP else exists

    # Two indices may be equal, so only the elements of a window or of a batch are written together.
    in_window, *_, batches = dimension_numbers
    scattered = [n for n in range(len(updates.shape)) if n not in in_window]
    is_apart = vector_axis(updates.shape) in (*in_window, *(scattered[n] for n in batches))
    width = a.width if is_apart else 1
    return _updated(
        a, updates, place, elementwise.RULES[name] if name else lambda _, new: new, width
    )


WRITES: dict[str, Callable[..., Tensor]] = {
    "dynamic_update_slice": _dynamic_update_slice,
    "scatter": functools.partial(_scatter, None),
    **{
        f"scatter-{name}": functools.partial(_scatter, name)
        for name in ("add", "sub", "mul", "min", "max")
    },
}
RULES: dict[str, Callable[..., Tensor]] = {
    "argmax": functools.partial(_search, "max"),
    "argmin": functools.partial(_search, "min"),
    "broadcast_in_dim": _broadcast,
    "concatenate": _concatenate,
    "dot_general": _product,
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "pad": _pad,
    "reduce_prod": functools.partial(_reduce, "mul"),
    "reduce_sum": functools.partial(_reduce, "add"),
    **{
        f"reduce_{name}": functools.partial(_reduce, name)
        for name in ("and", "max", "min", "or", "xor")
    },
    "reshape": _reshape,
    "rev": _rev,
    "slice": _slice,
    "transpose": _transpose,
    **WRITES,
}
