"""`unroll`: layers, directions and the laws for a cell of the user's own."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jseq._src.api.stack import Stack, Timing, checked_stack, checked_timing, run_stack
from jseq._src.backends.interface import Backend
from jseq._src.backends.specs import StepSpec
from jseq._src.core import checks
from jseq._src.core.dropout import Dropout, checked_dropout
from jseq._src.core.dtypes import arithmetic_dtype, cast, cast_like
from jseq._src.core.operands import Flags, StepLayer
from jseq._src.core.params import read_stack
from jseq._src.dispatch import choose, constant_weights
from jseq._src.dispatch.choose import Implementation
from jseq._src.jax_utils import sharded_types, trace_cache, user_code
from jseq._src.loops.unrolled import run_steps
from jseq._src.reference.directed import Tree, checked_result, of_direction, run_directions
from jseq._src.reference.own_step import scan_step

CellStep = Callable[[Any, Any, Any], tuple[Any, Any]]


def unroll(
    step: CellStep,
    params: Mapping[str, Any],
    x: Any,
    state: Any = None,
    *,
    lengths: Any = None,
    mask: Any = None,
    resets: Any = None,
    reset_state: Any = None,
    batch_first: bool = False,
    reverse: bool = False,
    dropout: float | Array = 0.0,
    key: Array | None = None,
    implementation: Implementation = None,
) -> tuple[Any, Any]:
    """Runs a cell of your own over a sequence, with everything that `jseq.lstm` offers.

    Args:
        step: `step(cell, x, state) -> (y, state)` for one time, on arrays `[B, ...]`.
        params: `{"l0": cell, "l0_reverse": cell, "l1": ...}`, as from `jseq.init_stack`. A cell
            is any tree. Its integers, strings and functions stay static.
        x: `[T, B, ...]`, or `[B, T, ...]` with `batch_first`. With a single layer and direction,
            `x` and `y` may be trees of such arrays.
        state: any tree with leaves `[L*D, B, ...]`. Half-precision leaves are carried in float32
            and rounded once. It may be None if `reset_state` is given, which then starts every row.
        reset_state: what a reset puts in place of the state: the same tree, with leaves
            `[L*D, ...]`. Where it or one of its leaves is None, PRNG keys go on as they are and
            the rest becomes zeros.
        lengths, mask, resets, batch_first, reverse, dropout, key: as in `jseq.lstm`.
        implementation: as in `jseq.lstm`. The CPU kernel runs any step that is made of products by
            parameters and of operations on each row. For any other step "native" raises, and names
            the operation that stood in the way.

    Returns:
        `(y, state)`. The directions' outputs are joined along the last axis, forward first.

    Example:
        >>> import jax.numpy as jnp, jseq
        >>> def running_sum(cell, x, total):
        ...     total = total + cell["scale"] * x
        ...     return total, total
        >>> x, zeros = jnp.ones((4, 1, 1)), jnp.zeros((1, 1, 1))
        >>> y, _ = jseq.unroll(running_sum, {"l0": {"scale": 2.0}}, x, zeros, lengths=[3])
        >>> y.ravel().tolist()
        [2.0, 4.0, 6.0, 0.0]
    """
    checks.function("step", step)
    stack = checked_stack(*read_stack(params), batch_first, reverse)
    steps, rows = _checked_input(stack, x)
    _check_states(state, reset_state, len(params), rows)
    timing = checked_timing(Timing(lengths, mask, resets), steps, (rows,), stack.batch_first)
    arrays, settings = _split_params(params)
    dropping = checked_dropout(stack.num_layers, key, dropout)
    given = arrays, x, state, reset_state, timing
    backends = choose.able_to_take(choose.backends_named(implementation), given)
    options = step, backends, stack, settings
    if not (backends and any(are_known := constant_weights.constant_matrices(arrays))):
        return _unroll(options, *given, dropping)

    with jax.ensure_compile_time_eval():  # The step is given JAX's arrays, and they stay constants.
        known = [jnp.array(a) if isinstance(a, np.ndarray) else a for a in arrays]

    def run(traced: list[Any], *others: Any) -> tuple[Tree, Tree]:
        leaves = (a if b is None else b for a, b in zip(known, traced, strict=True))
        return inspect.unwrap(_unroll)(options, list(leaves), *others)

    traced = [None if flag else a for a, flag in zip(arrays, are_known, strict=True)]
    return trace_cache.inlined(run)(traced, *given[1:], dropping)


def _split_params(params: Mapping[str, Any]) -> tuple[list[Any], tuple[Any, tuple[Any, ...]]]:
    """The leaves to trace, and the tree's structure with the leaves that stay as they are."""

    def as_dict(node: Any) -> Any:
        return jax.tree.map(as_dict, dict(node)) if isinstance(node, Mapping) else node

    leaves, structure = jax.tree.flatten(as_dict(params))
    arrays, static = [], []
    for leaf in leaves:
        traced = checks.is_array(leaf) or isinstance(leaf, float | complex)
        if not (traced or isinstance(leaf, int | str) or callable(leaf)):
            raise TypeError(
                "The leaves of params must be arrays, numbers, strings or functions, "
                f"got {checks.describe(leaf)}."
            )
        if checks.is_array(leaf):
            checks.array("params", leaf)
        arrays.append(leaf if traced else None)
        static.append(None if traced else leaf)
    return arrays, (structure, tuple(static))


class _SplitCell(NamedTuple):
    """A cell's leaves, each in one of two lists, with None in the other."""

    structure: Any
    static: list[Any]
    arrays: list[Any]

    def holding(self, arrays: list[Any]) -> Tree:
        leaves = zip(self.static, arrays, strict=True)
        return self.structure.unflatten(a if b is None else b for a, b in leaves)


def _cells_by_name(
    settings: tuple[Any, tuple[Any, ...]], arrays: list[Any]
) -> dict[str, _SplitCell]:
    structure, static = settings
    cells = {}
    for name, numbered in structure.unflatten(range(len(static))).items():
        numbers, own = jax.tree.flatten(numbered)
        cells[name] = _SplitCell(own, [static[n] for n in numbers], [arrays[n] for n in numbers])
    return cells


def _is_single(stack: Stack) -> bool:
    return stack.num_layers == len(stack.reversed) == 1


def _checked_input(stack: Stack, x: Tree) -> tuple[int, int]:
    if not (_is_single(stack) or checks.is_array(x)):
        raise TypeError(
            "x may be a tree only with a single layer and direction, got "
            f"{checks.describe(x)} for {stack.num_layers} layers."
        )
    shapes = [checks.array("x", leaf).shape for leaf in jax.tree.leaves(x)]
    leading = {shape[:2] for shape in shapes}
    if len(leading) != 1 or len(shapes[0]) < 2:
        axes = "[B, T, ...]" if stack.batch_first else "[T, B, ...]"
        raise ValueError(f"Every array in x must be {axes} with the same T and B, got {shapes}.")
    first, second = leading.pop()
    return (second, first) if stack.batch_first else (first, second)


def _check_states(state: Tree, reset_state: Tree, cells: int, rows: int) -> None:
    if state is None and reset_state is None:
        raise TypeError(
            "unroll cannot know your cell's state: pass arrays [L*D, B, ...], or () for no state, "
            "or a reset_state to start from."
        )
    for leaf in jax.tree.leaves(state):
        if checks.array("state", leaf).shape[:2] != (cells, rows):
            raise ValueError(
                f"Every array in state must be [L*D, B, ...] with (L*D, B) = {(cells, rows)}, "
                f"got shape {leaf.shape}."
            )
    for leaf in jax.tree.leaves(reset_state):
        if checks.array("reset_state", leaf).shape[:1] != (cells,):
            raise ValueError(
                f"Every array in reset_state must be [L*D, ...] with L*D = {cells}, "
                f"got shape {leaf.shape}."
            )
    if state is not None and reset_state is not None:
        _check_alike(state, reset_state)


def _check_alike(state: Tree, reset_state: Tree) -> None:
    structure: Any = jax.tree.structure(state)
    try:
        others = structure.flatten_up_to(reset_state)
    except ValueError:
        raise TypeError(
            f"reset_state must be a tree like state, {structure}, "
            f"got {jax.tree.structure(reset_state)}."
        ) from None
    for (path, leaf), other in zip(jax.tree.leaves_with_path(state), others, strict=True):
        if other is None:
            continue
        at = jax.tree_util.keystr(path)
        shape = (leaf.shape[0], *leaf.shape[2:])
        other = checks.array(f"reset_state{at}", other)
        checks.shaped(f"reset_state{at}", other, shape, f"state{at} without its batch axis")
        if _kind_of(other.dtype) != _kind_of(leaf.dtype):
            raise TypeError(
                f"reset_state{at} must have the kind of dtype that state{at} has, {leaf.dtype}, "
                f"got {other.dtype}."
            )


def _kind_of(dtype: Any) -> Any:
    kinds = jnp.floating, jnp.complexfloating, jnp.integer
    return next((kind for kind in kinds if jnp.issubdtype(dtype, kind)), dtype)


def _check_output(stack: Stack, y: Tree, rows: int) -> None:
    if not (_is_single(stack) or (checks.is_array(y) and y.ndim >= 2)):
        raise TypeError(
            "With several layers or directions, step's y must be one array [B, ..., width], "
            f"got {checks.describe(y)}."
        )
    for leaf in filter(checks.is_array, jax.tree.leaves(y)):
        if leaf.shape[:1] != (rows,):
            raise ValueError(
                f"Every array in step's y must be [B, ...] with B = {rows}, got shape {leaf.shape}."
            )


@trace_cache.jit_on_options
def _unroll(
    options: tuple[CellStep, tuple[Backend, ...], Stack, Any],
    arrays: list[Any],
    x: Tree,
    state: Tree,
    reset_state: Tree,
    timing: Timing,
    dropout: Dropout,
) -> tuple[Tree, Tree]:
    step, backends, stack, settings = options
    first_x = jax.tree.leaves(x)[0]
    arrays = jax.tree.map(functools.partial(_gathered, first_x, stack.batch_first), arrays)
    # Under shard_map, each shard then has a gradient of its own until the last.
    arrays = [sharded_types.vary_together((array, timing[:2]))[0] for array in arrays]
    params = _cells_by_name(settings, arrays)

    def run_layer(
        _: int, cells: tuple[_SplitCell, ...], x: Tree, state: Tree, flags: Flags, fresh: Tree
    ) -> Any:
        def checked_step(direction: int, arrays: list[Any], _: Any, x_t: Tree, state: Tree) -> Any:
            def run(x_t: Tree, state: Tree) -> tuple[Tree, Tree]:
                cell = cells[direction].holding(arrays)
                with user_code.unchanged(lambda: cell, "its cell"):
                    result = step(cell, x_t, state)
                if isinstance(result, tuple | list) and result:
                    _check_output(stack, result[0], jax.tree.leaves(x_t)[0].shape[0])
                return checked_result(result, state)

            return user_code.isolated(run)(x_t, state)

        def scan(direction: int, state: Tree) -> tuple[Tree, Tree]:
            bound = functools.partial(checked_step, direction, cells[direction].arrays, None)
            reverse = stack.reversed[direction]
            return scan_step(bound, x, state, flags, reverse, of_direction(fresh, direction))

        layer = StepLayer(tuple(tuple(cell.arrays) for cell in cells), x, state, flags, (), fresh)
        on_scan = functools.partial(run_directions, scan, len(cells), state)
        return run_steps(StepSpec((), stack.reversed, backends), checked_step, layer, on_scan)

    first, fresh = jax.tree.map(_widened, (state, reset_state))
    if first is not None and fresh is not None:
        fresh = jax.tree.map(lambda a, b: None if b is None else cast_like(b, a), first, fresh)
    y, final = run_stack(stack, run_layer, params, x, first, fresh, timing, dropout, batch_rank=1)
    return y, final if state is None else cast_like(final, state)


def _gathered(x: Array, batch_first: bool, leaf: Any) -> Any:
    """A parameter that is stored sharded, as a step can use it. One that has rows keeps them."""
    axis = 0 if batch_first else 1
    has_rows = jnp.ndim(leaf) > 1 and leaf.shape[0] == x.shape[axis]
    rows = sharded_types.entries_of(x)[axis]
    if has_rows and sharded_types.entries_of(leaf)[0] == rows:
        return leaf
    return sharded_types.gathered_over([rows], leaf)


def _widened(leaf: Array) -> Array:
    return cast(leaf, arithmetic_dtype(leaf)) if checks.is_float(leaf) else leaf
