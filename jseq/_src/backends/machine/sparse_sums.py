"""Turns `total + zeros.at[i].add(x)`, the gradient of a look-up, into `total.at[i].add(x)`."""

from collections.abc import Sequence
from typing import Any

from jax.extend import core
from jax.extend.core.primitives import add_p, dynamic_slice_p

from jseq._src.jax_utils import jaxprs
from jseq._src.jax_utils.jaxpr_types import Atom


def added_in_place(equations: Sequence[Any], results: Sequence[Atom]) -> list[Any]:
    """The writes into zeros are left for the removal of dead code."""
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
