"""Layers, directions, `batch_first` and dropout, as transforms of one directed scan."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jseq._src.api.sequence import saturated, sequence_mask
from jseq._src.backends.specs import CellSpec
from jseq._src.core import checks
from jseq._src.core.cells import State, public_state
from jseq._src.core.checks import Shape
from jseq._src.core.dropout import Dropout
from jseq._src.core.dtypes import arithmetic_dtype, cast, cast_like, common_dtype
from jseq._src.core.matrix_forms import plain_and_packed
from jseq._src.core.operands import Flags, Layer
from jseq._src.core.params import Params, cell_name
from jseq._src.dispatch.built_in import run_built_in
from jseq._src.jax_utils import jaxprs, sharded_types, trace_cache
from jseq._src.reference.directed import Tree

# (layer, its cells, x, state, flags, reset_state) -> (y, final state), with its rows of each state
RunLayer = Callable[[int, tuple[Tree, ...], Tree, Tree, Flags, Tree], tuple[Tree, Tree]]


class Stack(NamedTuple):
    """The static options of a call that are the same for every kind of cell."""

    num_layers: int
    # For each direction, whether it runs from the last step to the first.
    reversed: tuple[bool, ...]
    batch_first: bool


class Timing(NamedTuple):
    """The traced options that say which steps count, laid out as the caller gave them."""

    lengths: Any
    mask: Any
    resets: Any

    def flags(self, steps: int, time_axis: int) -> Flags:
        mask, resets = jax.tree.map(lambda a: jnp.moveaxis(a.astype(bool), time_axis, 0), self[1:])
        if self.lengths is not None:
            within = jnp.moveaxis(sequence_mask(self.lengths, steps), -1, 0)
            mask = within if mask is None else mask & within
        return Flags(mask, resets)

    def spoiling_bad_rows(self, tree: Tree, time_axis: int) -> Tree:
        """Arrays `[n, *batch, ...]`, with NaN in each row that has a negative or non-finite flag.

        An additive attention mask has such numbers, and would otherwise mean its own opposite.
        """
        numbers = [a for a in jax.tree.leaves(self[1:]) if a.dtype != bool]
        if not numbers:
            return tree

        def is_good(a: Array) -> Array:  # ONNX tests only floats for infinity.
            return (a >= 0) & jnp.isfinite(a) if checks.is_float(a) else a >= 0

        good = functools.reduce(operator.and_, (is_good(a).all(time_axis) for a in numbers))

        def spoiled(a: Array) -> Array:  # A factor reaches the gradients too.
            factor = jnp.where(good, jnp.ones((), a.dtype), np.nan)
            return a * lax.expand_dims(factor, [0, *range(1 + good.ndim, a.ndim)])

        def has_rows(a: Array) -> bool:
            return jaxprs.is_differentiable(a) and a.ndim > good.ndim

        return jax.tree.map(lambda a: spoiled(a) if has_rows(a) else a, tree)


def checked_stack(num_layers: int, directions: int, batch_first: Any, reverse: Any) -> Stack:
    if checks.boolean("reverse", reverse) and directions == 2:
        raise ValueError("reverse=True needs one direction, but params is bidirectional.")
    return Stack(
        num_layers,
        (False, True) if directions == 2 else (bool(reverse),),
        checks.boolean("batch_first", batch_first),
    )


def checked_timing(timing: Timing, steps: int, batch: Shape, batch_first: bool) -> Timing:
    lengths, mask, resets = timing
    return Timing(
        None if lengths is None else saturated(checks.lengths_within(lengths, batch, steps)),
        None if mask is None else checks.step_flags("mask", mask, steps, batch, batch_first),
        None if resets is None else checks.step_flags("resets", resets, steps, batch, batch_first),
    )


def run_stack(
    stack: Stack,
    run: RunLayer,
    params: Any,
    x: Tree,
    state: Tree,
    reset_state: Tree,
    timing: Timing,
    dropout: Dropout,
    batch_rank: int,
) -> tuple[Tree, Tree]:
    """With no `state`, every row starts from `reset_state`."""
    time_axis = batch_rank if stack.batch_first else 0
    x = jax.tree.map(lambda a: jnp.moveaxis(a, time_axis, 0), x)
    flags = timing.flags(jax.tree.leaves(x)[0].shape[0], time_axis)
    if state is None:
        with_rows = functools.partial(sharded_types.with_rows_of, jax.tree.leaves(x)[0], batch_rank)
        state = jax.tree.map(with_rows, reset_state)
    if flags.resets is None:
        reset_state = None

    directions = len(stack.reversed)
    finals = []
    for layer in range(stack.num_layers):
        if layer:
            x = dropout.between_layers(layer, x)
        cells = tuple(params[cell_name(layer, direction)] for direction in range(directions))
        rows = operator.itemgetter(slice(layer * directions, (layer + 1) * directions))
        first, fresh = jax.tree.map(rows, (state, reset_state))
        x, final = run(layer, cells, x, first, flags, fresh)
        finals.append(final)
    final = jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *finals)
    y, final = timing.spoiling_bad_rows((x, final), time_axis)
    return jax.tree.map(lambda a: jnp.moveaxis(a, 0, time_axis), y), final


@trace_cache.jit_on_options
def run_cells(
    options: tuple[CellSpec, Stack],
    params: Params,
    x: Array,
    state: State | None,
    reset_state: State | None,
    timing: Timing,
    dropout: Dropout,
) -> tuple[Array, Any]:
    """A checked call of `lstm`, `gru` or `rnn`."""
    spec, stack = options
    dtype = arithmetic_dtype(params, x, state, reset_state)

    def run(
        index: int, named: tuple[Any, ...], x: Array, state: State, flags: Flags, fresh: Any
    ) -> Any:
        cells, forms = zip(*map(plain_and_packed, named), strict=True)
        packed = forms if forms[0] else None
        shape = (len(cells), *x.shape[1:-1], len(cells[0].recurrent_kernel))
        keep = dropout.recurrent_mask(index, shape, dtype)
        x = sharded_types.gathered_over(sharded_types.entries_of(x)[-1:], x)  # Products sum these.
        return run_built_in(spec, Layer(cells, x, state, flags, keep, packed, fresh))

    def gathered(a: Array) -> Array:
        """Only a parameter's units stay split, and not over an axis that splits the rows."""
        entries = *sharded_types.entries_of(x)[:-1], *sharded_types.entries_of(a)[:-1]
        return sharded_types.gathered_over(entries, a)

    params, reset_state = jax.tree.map(gathered, (params, reset_state))
    x = cast(x, common_dtype(params, x))
    first, fresh = cast((state, reset_state), dtype)
    if first is None and fresh is None:
        first = (None,) * len(spec.equations.kind.state)
    y, final = run_stack(stack, run, params, x, first, fresh, timing, dropout, x.ndim - 2)
    return y, public_state(final if state is None else cast_like(final, state))
