"""Has XLA compile a narrow loop as one function, where it would dispatch every operation in turn.

XLA's CPU compiler does that by itself for a tiny loop, by marking a call round it. The mark is not
a public interface, and a marked loop fails to compile if it holds an operation that XLA leaves to a
library. So a loop is marked only if its body is made of listed primitives on small arrays, with
products and linear algebra written out, and only on a jaxlib that the fuzzer has passed on.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import jaxlib.version
import numpy as np
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata

from jseq._src.core import checks
from jseq._src.jax_utils import expansions, jaxprs, primitives, sharded_types
from jseq._src.jax_utils.primitives import Kind
from jseq._src.rowir.obstacles import Obstacle
from jseq._src.rowir.rules import dot_general

TESTED_JAXLIBS = (0, 10, 0), (0, 12, 1)
# XLA hands a reduction of this many elements to a library.
_LARGE_REDUCTION = 4096
_MOST_PARTS = 8  # into which a product's sums are cut, to keep each reduction smaller than that

_OF_COMPLEX_OR_SHARDED = {"complex", "conj", "imag", "real", "reshard", "sharding_constraint"}
_WITH_LOOPS = {"igamma", "igammac", "polygamma", "regularized_incomplete_beta", "zeta"}
# A newer JAX calls a library for these, and XLA then ignores the mark.
_IN_A_LIBRARY = {"digamma", "lgamma"} if jax.__version_info__ >= (0, 11) else set()
_ALLOWED = (
    primitives.names_of(
        Kind.ELEMENTWISE, Kind.LAYOUT, Kind.REDUCTION, Kind.CUMULATIVE, Kind.READ, Kind.RANDOM
    )
    - _OF_COMPLEX_OR_SHARDED
    - _WITH_LOOPS
    - _IN_A_LIBRARY
) | {
    "bitcast_convert_type",
    "copy",
    "dot_general",
    "dynamic_update_slice",
    "empty",
    "empty2",
    "iota",
    "name",
    "platform_index",
    "scatter",
    "scatter-add",
    "stop_gradient",
}
_DTYPES = tuple(map(np.dtype, "f4 f8 ? i1 i2 i4 i8 u1 u2 u4 u8".split()))  # noqa: SIM905


def is_available() -> bool:
    return TESTED_JAXLIBS[0] <= jaxlib.version.__version_info__[:3] <= TESTED_JAXLIBS[1]


def can_run(settings: dict[str, Any]) -> bool:
    """Whether a scan with these parameters can be compiled as it is."""
    body = jaxprs.opened(settings["jaxpr"])
    ends = [atom.aval for atom in (*body.invars, *body.outvars)]
    is_empty = not (settings["length"] and any(atom.aval.size for atom in body.outvars))
    return (
        is_available() and all(map(_is_plain, ends)) and not (is_empty or _first_obstacle([body]))
    )


def obstacle_in(equation: Any) -> Obstacle | None:
    """The first that it has, at any depth."""
    name, avals = jaxprs.name_of(equation), [a.aval for a in (*equation.invars, *equation.outvars)]
    branch, problem = jaxprs.branch_for("cpu", equation), None
    if unread := Obstacle.in_parameters(equation):
        return unread
    if not all(map(_is_plain, avals)) or (name == "clamp" and avals[0].dtype == np.bool_):
        problem = "has an array of a dtype that a compiled loop lacks"
    elif name == "while" and equation.params["cond_jaxpr"].out_avals[0].shape:
        problem = "has a condition for each element of a vmap"
    elif primitives.facts_of(equation).kind in (Kind.CALL, Kind.CONTROL):
        return _first_obstacle([branch] if branch else jaxprs.bodies_of(equation))
    elif expansions.can_expand(equation):
        inner = _first_obstacle([expansions.jaxpr_for(equation)])
        problem = inner and inner.problem
    elif name not in _ALLOWED:
        problem = "is not among the operations of a compiled loop"
    elif _reduced_elements(equation) >= _LARGE_REDUCTION:
        problem = "is too large for a compiled loop"
    return Obstacle.at(equation, problem) if problem else None


def _first_obstacle(bodies: Sequence[Any]) -> Obstacle | None:
    equations = (one for body in bodies for one in jaxprs.opened(body).eqns)
    return next(filter(None, map(obstacle_in, equations)), None)


def _is_plain(aval: Any) -> bool:
    if not isinstance(aval, jax.core.ShapedArray):
        return False
    return aval.dtype == jax.dtypes.float0 or str(aval.dtype) == "key<fry>" or aval.dtype in _DTYPES


def _reduced_elements(equation: Any) -> int:
    """The size of the largest reduction that it is written out with."""
    name, first = equation.primitive.name, next((a.aval for a in equation.invars), None)
    if name == "dot_general":
        terms = dot_general.sides_of(equation)[0].sizes(equation.invars[0].aval.shape)[2]
        in_part = math.ceil(terms / _MOST_PARTS)
        return in_part * equation.outvars[0].aval.size if in_part > 1 else 0
    if name.startswith("scatter") and not _has_one_window(equation):
        return equation.invars[0].aval.size * equation.invars[2].aval.size
    reduces = primitives.facts_of(equation).kind in (Kind.REDUCTION, Kind.CUMULATIVE)
    return first.size if first and reduces else 0


def scanned(settings: dict[str, Any], operands: Sequence[Array]) -> list[Array]:
    """A scan with these parameters. It must not be transformed any further."""
    body = settings["jaxpr"]
    takes, gives = jaxprs.opened(body).invars, jaxprs.opened(body).outvars
    # XLA makes constants of empty arrays, so they do not pass through the call.
    types = [jax.typeof(_as_words(a)) for a in operands]
    result_types: list[Any] = []

    def loop(*words: Array) -> tuple[list[Array], list[Array]]:
        given = list(map(_typed_like, takes, _with_empty_ones(types, words)))
        results = list(map(_as_words, _scan(body, settings, given)))
        result_types[:] = map(jax.typeof, results)
        # XLA aborts the process if it simplifies the loop until nothing reads one of the operands.
        witnesses = [lax.slice(a, [0] * a.ndim, [1] * a.ndim) for a in words]
        return [a for a in results if a.size], witnesses

    # The barriers keep XLA from moving constants into the call, and from pruning its results.
    # Under `shard_map`, one barrier for all operands would make each vary as the others do.
    results = jax.jit(loop)(*(lax.optimization_barrier(_as_words(a)) for a in operands if a.size))
    results = set_xla_metadata(results, xla_cpu_small_call="true", inlineable="false")
    words = _with_empty_ones(result_types, lax.optimization_barrier(results)[0])
    return list(map(_typed_like, gives, words))


def _with_empty_ones(types: Sequence[Any], others: Sequence[Array]) -> list[Array]:
    given = iter(others)
    return [next(given) if aval.size else sharded_types.zeros_of(aval) for aval in types]


def _as_words(a: Array) -> Array:
    return jax.random.key_data(a) if checks.is_key(a) else a


def _typed_like(atom: Any, words: Array) -> Array:
    is_key = checks.is_key(atom.aval)
    return jax.random.wrap_key_data(words, impl="threefry2x32") if is_key else words


def _scan(body: Any, settings: dict[str, Any], operands: Sequence[Array]) -> list[Array]:
    count, carried = jaxprs.scan_counts(settings)
    constants, first, xs = jaxprs.cut(operands, count, carried)

    def step(carry: list[Array], x: list[Array]) -> Any:
        return jaxprs.cut(_function_of(body)(*constants, *carry, *x), carried)

    last, ys = lax.scan(step, first, xs, length=settings["length"], reverse=settings["reverse"])
    return [*last, *ys]


def _function_of(jaxpr: Any) -> Callable[..., list[Any]]:
    return lambda *arguments: jaxprs.evaluated(jaxpr, arguments, _written_out)


def _written_out(equation: Any, operands: list[Any]) -> Sequence[Any]:
    name, settings = jaxprs.name_of(equation), equation.params
    if name in jaxprs.CALLS:
        return _function_of(jaxprs.body_of(equation))(*operands)
    if name == "scan":
        return _scan(settings["jaxpr"], settings, operands)
    if branch := jaxprs.branch_for("cpu", equation):
        return _function_of(branch)(*operands[1:])
    if name == "cond":
        return lax.switch(operands[0], list(map(_function_of, settings["branches"])), *operands[1:])
    if name == "while":
        for_test, for_body, first = jaxprs.cut(
            operands, settings["cond_nconsts"], settings["body_nconsts"]
        )
        test, body = _function_of(settings["cond_jaxpr"]), _function_of(settings["body_jaxpr"])
        return lax.while_loop(
            lambda a: test(*for_test, *a)[0], lambda a: body(*for_body, *a), first
        )
    if expansions.can_expand(equation):
        return _function_of(expansions.jaxpr_for(equation))(*operands)
    if name == "dot_general":
        if not all(map(np.size, operands)):
            return [sharded_types.zeros_of(equation.outvars[0].aval)]
        return [_product(equation, *operands)]
    if name.startswith("scatter"):
        array, _, updates = operands  # Empty indices still write: `.at[:]` has those.
        if not (np.size(array) and np.size(updates)):
            return [array]
        write = _window_updated if _has_one_window(equation) else _scattered
        return [write(equation, *map(jnp.asarray, operands))]
    return jaxprs.bind(equation, operands)


def _product(equation: Any, *operands: Array) -> Array:
    aval, sides = equation.outvars[0].aval, dot_general.sides_of(equation)
    left, right = (
        side.arranged(jnp.asarray(a, aval.dtype)) for side, a in zip(sides, operands, strict=True)
    )
    # XLA has code of its own for a matrix by a vector, and keeps it from the library. Of two
    # vectors it would make a reduction.
    vector, matrix = sorted((left, right), key=np.size)
    if matrix.size > vector.size == vector.shape[2] > 1 and jaxprs.is_differentiable(aval):
        return jnp.dot(matrix[0], vector[0, 0]).reshape(aval.shape)
    left, right = left[..., None], right.swapaxes(1, 2)[:, None]  # [batch, rows, terms, columns]
    in_part = max((_LARGE_REDUCTION - 1) // aval.size, 1)
    parts = (np.s_[:, :, k : k + in_part] for k in range(0, left.shape[2], in_part))
    sums = ((left[part] * right[part]).sum(2, aval.dtype) for part in parts)
    return functools.reduce(jnp.add, sums).reshape(aval.shape)


def _has_one_window(scatter: Any) -> bool:
    return scatter.invars[1].aval.ndim == 1


def _window_of(scatter: Any) -> list[int]:
    """The shape of the part of the array that one index updates."""
    numbers, (array, _, updates) = scatter.params["dimension_numbers"], scatter.invars
    spanned = [n for n in range(array.aval.ndim) if n not in (*numbers[1], *numbers[3])]
    sizes = dict(zip(spanned, (updates.aval.shape[n] for n in numbers[0]), strict=True))
    return [sizes.get(n, 1) for n in range(array.aval.ndim)]


def _window_updated(equation: Any, array: Array, indices: Array, updates: Array) -> Array:
    """As for `buffer.at[t].set(h)`, in place."""
    window, settings = _window_of(equation), equation.params
    given = dict(zip(settings["dimension_numbers"][2], indices, strict=True))
    starts = [given.get(n, jnp.zeros((), indices.dtype)) for n in range(array.ndim)]
    old = lax.dynamic_slice(array, starts, window, allow_negative_indices=False)
    new = updates.reshape(window)
    new = old + new if equation.primitive.name == "scatter-add" else new
    if settings["mode"] != lax.GatherScatterMode.CLIP:
        for n, start in given.items():
            last = min(array.shape[n] - window[n], np.iinfo(indices.dtype).max)
            new = jnp.where((start >= 0) & (start <= last), new, old)
    return lax.dynamic_update_slice(array, new, starts, allow_negative_indices=False)


def _scattered(equation: Any, array: Array, indices: Array, updates: Array) -> Array:
    """Each element takes in the updates that a gather with the same indices would read from it."""
    settings, numbers = equation.params, equation.params["dimension_numbers"]
    places = lax.iota(np.int32, array.size)
    targets = lax.gather(
        places.reshape(array.shape),
        indices,
        lax.GatherDimensionNumbers(*numbers),
        _window_of(equation),
        mode="clip" if settings["mode"] == lax.GatherScatterMode.CLIP else "fill",
        fill_value=-1,
    )
    hits, flat = places[:, None] == targets.reshape(1, -1), updates.reshape(1, -1)
    if equation.primitive.name == "scatter-add":
        return array + jnp.where(hits, flat, jnp.zeros_like(flat)).sum(1, array.dtype).reshape(
            array.shape
        )
    last = jnp.where(hits, lax.iota(np.int32, math.prod(updates.shape))[None], -1).max(1)
    return jnp.where(last < 0, array.ravel(), flat[0].at[last].get(mode="clip")).reshape(
        array.shape
    )
