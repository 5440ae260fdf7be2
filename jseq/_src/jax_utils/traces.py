"""Tells apart the transforms that are under way. JAX exports few of its classes of trace."""

from collections.abc import Iterator
from typing import Any

from jax.extend.core import take_current_trace
from jax.extend.core.primitives import transpose_p

Trace = Any
EVALUATING, STAGING, SPLITTING = "EvalTrace", "DynamicJaxprTrace", "JaxprTrace"
FORWARD_MODE, REVERSE_MODE, MAPPING = "JVPTrace", "LinearizeTrace", "BatchTrace"
_MOST_BETWEEN_SWAPS = 8  # operations


def kind_of(trace: Trace) -> str:
    return type(trace).__name__


def is_eager(trace: Trace) -> bool:
    """Whether an operation runs at once, under no transforms but JAX's derivatives and `vmap`."""
    kinds = set(map(kind_of, _outwards_from(trace)))
    return EVALUATING in kinds and kinds <= {EVALUATING, FORWARD_MODE, REVERSE_MODE, MAPPING}


def is_under_vmap(trace: Trace) -> bool:
    return MAPPING in map(kind_of, _outwards_from(trace))


def is_within_jit() -> bool:
    return "jit" in _traced_for()


def is_within_loop() -> bool:
    return bool(_traced_for() & {"scan", "fori_loop", "while_body"})


def _traced_for() -> set[str | None]:
    with take_current_trace() as current:
        frames = (getattr(trace, "frame", None) for trace in _outwards_from(current))
        origins = (getattr(frame, "debug_info", None) for frame in frames)
        return {getattr(origin, "traced_for", None) for origin in origins}


def is_swapped(array: Any) -> bool:
    """Whether it is being staged as another with its first two axes swapped, as `vmap` does.

    Not if that one has just been swapped itself, as a mapped loop's ys are: XLA cancels the pair.
    """
    if not _is_swap(array):
        return False
    sources, shape = _operands_of(array), (array.shape[1], array.shape[0], *array.shape[2:])
    for _ in range(_MOST_BETWEEN_SWAPS):
        if any(map(_is_swap, sources)):
            return False
        earlier = {id(b): b for a in sources for b in _operands_of(a)}
        sources = [a for a in earlier.values() if getattr(a, "shape", None) == shape]
    return True


def _is_swap(array: Any) -> bool:
    parent: Any = getattr(array, "parent", None)
    if getattr(parent, "primitive", None) is not transpose_p:
        return False
    return tuple(parent.params["permutation"]) == (1, 0, *range(2, array.ndim))


def _operands_of(array: Any) -> list[Any]:
    return getattr(getattr(array, "parent", None), "in_tracers", [])


def _outwards_from(trace: Trace) -> Iterator[Trace]:
    while trace is not None:
        yield trace
        trace = getattr(trace, "parent_trace", None)
