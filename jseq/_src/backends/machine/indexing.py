"""Rewrites look-ups and updates. What that makes needless is left for the removal of dead code."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.core import ShapedArray
from jax.extend import core
from jax.extend.core.primitives import add_p, dynamic_slice_p

from jseq._src.jax_utils import jaxprs
from jseq._src.jax_utils.jaxpr_types import Atom


def with_batches(equations: Sequence[Any]) -> list[Any]:
    """Writes `x[arange(B), i]` as `vmap` would, so that its rows can be told apart."""
    counts: dict[Atom, int] = {}  # The axis along which each array is 0, 1, 2 and so on.
    makers: dict[Atom, Any] = {}
    rewritten = []
    for one in equations:
        name, given = one.primitive.name, one.invars
        made: Any = next(iter(one.outvars), None)
        axes = [None if jaxprs.is_literal(a) else counts.get(a) for a in given]
        sources = [None if jaxprs.is_literal(a) else makers.get(a) for a in given]
        axis, makers[made] = None, one
        if name == "iota" and made.aval.dtype in (np.int32, np.int64):
            axis = one.params["dimension"]
        elif name == "convert_element_type" and made.aval.dtype in (np.int32, np.int64):
            axis = axes[0]
        elif (
            name == "broadcast_in_dim" and axes[0] is not None and given[0].aval.shape[axes[0]] > 1
        ):
            axis = int(one.params["broadcast_dimensions"][axes[0]])
        elif name == "select_n" and sources[0] and sources[0].primitive.name == "lt":
            a, zero = sources[0].invars  # This is how a negative index wraps round.
            is_wrap = a is given[1] and jaxprs.is_literal(zero) and not np.any(zero.val)
            axis = axes[1] if is_wrap and a.aval.shape == made.aval.shape else None
        elif name.startswith(("gather", "scatter")) and sources[1]:
            *before, one = _batched(one, sources[1], counts)
            rewritten += before
        counts |= {} if axis is None else {made: axis}
        rewritten.append(one)
    return rewritten


def _batched(access: Any, joined: Any, counts: dict[Atom, int]) -> list[Any]:
    """`joined` makes the indices. A column of them that counts the slices of an axis is dropped."""
    (array, indices, *rest), numbers = access.invars, access.params["dimension_numbers"]
    in_window, collapsed, indexed, batched, batches = numbers
    *shape, count = indices.aval.shape
    is_columns = joined.primitive.name == "concatenate" and joined.params["dimension"] == len(shape)
    for n, axis in enumerate(indexed if is_columns and len(joined.invars) == count > 1 else ()):
        along = None if jaxprs.is_literal(joined.invars[n]) else counts.get(joined.invars[n])
        if (
            axis in collapsed
            and along not in (None, len(shape), *batches)
            and shape[along] == array.aval.shape[axis]
        ):
            batched, batches = zip(
                *sorted([*zip(batched, batches, strict=True), (axis, along)]), strict=True
            )
            collapsed, indexed = (
                tuple(k for k in axes if k != axis) for axes in (collapsed, indexed)
            )
            numbers = type(numbers)(in_window, collapsed, indexed, batched, batches)
            fewer = core.Var(ShapedArray((*shape, count - 1), indices.aval.dtype))
            settings = access.params | {"dimension_numbers": numbers, "indices_are_sorted": False}
            return [
                joined.replace([*joined.invars[:n], *joined.invars[n + 1 :]], [fewer]),
                access.replace([array, fewer, *rest], params=settings),
            ]
    return [access]


def added_in_place(equations: Sequence[Any], results: Sequence[Atom]) -> list[Any]:
    """Turns `total + zeros.at[i].add(x)`, the gradient of a look-up, into `total.at[i].add(x)`."""
    uses = jaxprs.uses_in(equations, results)
    writes: dict[Atom, list[Any]] = {}  # for each array that is zero but for them
    rewritten = []
    for equation in equations:
        name, made = equation.primitive.name, equation.outvars
        given = [None if jaxprs.is_literal(a) else writes.get(a) for a in equation.invars]
        is_sum = name in ("add", "add_any") and len({a.aval.shape for a in equation.invars}) == 1
        first = next(iter(equation.invars), None)
        if name == "broadcast_in_dim" and jaxprs.is_literal(first) and first.val == 0:
            writes[made[0]] = []
        elif name in ("dynamic_update_slice", "scatter-add") and given[0] == []:
            writes |= {made[0]: [equation]} if uses[made[0]] == 1 else {}
        elif is_sum and given[0] and given[1] and uses[made[0]] == 1:
            writes[made[0]] = given[0] + given[1]
        elif is_sum and (sparse := given[1] or given[0]):
            total = equation.invars[0 if given[1] else 1]
            for write in sparse:
                after: Any = made[0] if write is sparse[-1] else core.Var(made[0].aval)
                rewritten += _onto(total, write, after)
                total = after
            continue
        rewritten.append(equation)
    return rewritten


def _onto(total: Atom, write: Any, result: Atom) -> list[Any]:
    _, *rest = write.invars
    if write.primitive.name == "scatter-add":
        return [write.replace(invars=[total, *rest], outvars=[result])]
    update, *starts = rest
    old, new = core.Var(update.aval), core.Var(update.aval)
    return [
        write.replace([total, *starts], [old], dynamic_slice_p, {"slice_sizes": update.aval.shape}),
        write.replace([old, update], [new], add_p, {}),
        write.replace([total, new, *starts], [result]),
    ]
