"""The scan of a built-in cell, with its products placed as a `ScanPlan` says."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jseq._src.core import requests
from jseq._src.core.cells import Equations, Planes, State, Weights, plus_bias
from jseq._src.core.operands import Flags
from jseq._src.jax_utils import jaxprs, sharded_types, trace_cache
from jseq._src.reference.directed import directed_scan
from jseq._src.reference.plan import ScanPlan

Named = dict[str, Array]


class CellScan(NamedTuple):
    equations: Equations
    plan: ScanPlan
    reverse: bool


def scan_cell(
    loop: CellScan,
    cell: Weights,
    x: Array,
    state: State,
    flags: Flags,
    keep: Array | None,
    reset_state: State | None = None,
) -> tuple[Array, State]:
    """Runs one cell over `x [T, *batch, I]`. All floats are in the dtype of the arithmetic."""
    cell, x, state, flags, keep = sharded_types.vary_together((cell, x, state, flags, keep))
    if loop.plan.hoist_gradient and not all(map(trace_cache.is_fixed, loop.equations[1:3])):
        loop = _with_frozen_activations(loop, x, state, flags)
    scan = _scan_with_hoisted_gradient if loop.plan.hoist_gradient else _plain_scan
    return scan(loop, cell, x, state, flags, keep, reset_state)


def _with_frozen_activations(loop: CellScan, x: Array, state: State, flags: Flags) -> CellScan:
    """A custom derivative runs at some later time, and cannot see the arrays that they read."""
    units = state[-1] + _zeros_sharded_like_rows(x, state, flags).sum(0)
    (first, reads), (second, more) = (jaxprs.traced(f, units) for f in loop.equations[1:3])
    if reads or more or trace_cache.jit_is_disabled():
        return loop._replace(plan=loop.plan._replace(hoist_gradient=False))
    activation, gate_activation = functools.partial(first, []), functools.partial(second, [])
    equations = loop.equations._replace(activation=activation, gate_activation=gate_activation)
    return loop._replace(equations=equations)


def recording_scan(
    loop: CellScan,
    record: Callable[[Planes], Any],
    cell: Weights,
    x: Array,
    state: State,
    flags: Flags,
    keep: Array | None = None,
    reset_state: State | None = None,
) -> tuple[tuple[Array, Any], State]:
    """`scan_cell`, which also stacks `record(planes)` of every step beside `y`."""
    equations, where = loop.equations, loop.plan.input_product
    matrices = equations.matrices(cell)
    if loop.plan.hoist_gradient:  # Otherwise their gradients would be summed in half precision.
        matrices = equations.operands(matrices)
    joined = where == "joined" and equations.kind.adds_products
    if joined:
        matrices["recurrent"] = jnp.concatenate([cell.kernel, matrices["recurrent"]])

    def step(x_t: Array, state: State) -> tuple[Any, State]:
        def times(name: str, a: Array) -> Array:
            if joined and name == "recurrent":
                a = jnp.concatenate(sharded_types.sharded_alike(x_t, a), axis=-1)
            return equations.dot(a, matrices[name])

        if joined:
            from_input = plus_bias(jnp.zeros((1,) * x_t.ndim, x_t.dtype), cell.bias)
        elif where == "before":  # Added outside the loop, the bias would cost another such array.
            from_input = plus_bias(x_t, cell.bias)
        else:
            from_input = equations.from_input(cell, x_t)
        state, planes = equations.update(cell, from_input, state, times, keep)
        return (state[0], record(planes)), state

    steps = equations.dot(x, cell.kernel) if where == "before" else x
    return _run(loop, step, steps, state, flags, reset_state)


def _plain_scan(loop: CellScan, *operands: Any) -> tuple[Array, State]:
    (y, _), state = recording_scan(loop, lambda _: None, *operands)
    return y, state


def _run(loop: CellScan, step: Any, x: Any, state: State, flags: Flags, reset_state: Any) -> Any:
    # No other activation is known to be finite on padding.
    guarded = loop.equations[1:3] != (jnp.tanh, jax.nn.sigmoid)
    options = {"reverse": loop.reverse, "unroll": loop.plan.unroll, "reset_state": reset_state}
    with requests.plain():  # It is what is left when no other back end is to run the cell.
        return directed_scan(step, x, state, flags, guarded=guarded, **options)


_scan_with_hoisted_gradient = jax.custom_jvp(_plain_scan, nondiff_argnums=(0,))


@_scan_with_hoisted_gradient.defjvp
def _hoisted_jvp(loop: CellScan, primals: Any, tangents: Any) -> Any:
    """The tangent of each step's `a @ M` has a term `a @ dM`. Here it enters from outside the loop.

    Transposed, that makes the gradient of M one large product instead of a sum over the steps.
    """
    equations = loop.equations
    cell, x, state, flags, keep, reset_state = primals
    d_cell, d_x, d_state, _, d_keep, d_reset_state = tangents
    matrices, d_matrices = equations.operands(tuple(map(equations.matrices, (cell, d_cell))))
    rows = _zeros_sharded_like_rows(x, state, flags)
    from_input, d_from_input = jax.jvp(
        lambda cell, x: equations.from_input(cell, x) + rows, (cell, x), (d_cell, d_x)
    )
    # Where the cell only adds the two products, `from_input` is the recurrent one's inlet too.
    inlets = {
        name: jnp.zeros_like(from_input[..., : matrix.shape[1]])
        for name, matrix in matrices.items()
        if not (name == "recurrent" and equations.kind.adds_products)
    }

    def scan(
        cell: Weights, from_input: Array, inlets: Named, state: State, keep: Any, reset_state: Any
    ) -> Any:
        def step(now: tuple[Array, Named], state: State) -> Any:
            factors = {}

            def times(name: str, a: Array) -> Array:
                factors[name] = equations.operands(a)
                product = equations.dot(a, matrices[name])
                return _admit_tangent(product, now[1][name]) if name in inlets else product

            state, _ = equations.update(cell, now[0], state, times, keep)
            return (state[0], factors), state

        (y, factors), state = _run(loop, step, (from_input, inlets), state, flags, reset_state)
        return (y, state), factors

    outputs, linear, factors = jax.linearize(
        scan, cell, from_input, inlets, state, keep, reset_state, has_aux=True
    )

    def products(matrices: Named) -> Named:
        return {name: equations.dot(factors[name], matrix) for name, matrix in matrices.items()}

    _, d_inlets = jax.jvp(products, (matrices,), (d_matrices,))
    if equations.kind.adds_products:
        d_from_input += d_inlets.pop("recurrent")
    return outputs, linear(d_cell, d_from_input, d_inlets, d_state, d_keep, d_reset_state)


def _zeros_sharded_like_rows(x: Array, state: State, flags: Flags) -> Array:
    """Zeros `[T, *batch, 1]`, explicitly sharded if any of the arguments' rows are."""
    parts = [a.sum(-1, keepdims=True) for a in (x, *(leaf[None] for leaf in state))]
    parts += [leaf[..., None] for leaf in jax.tree.leaves(flags)]
    return functools.reduce(jnp.add, [jnp.zeros_like(part, x.dtype) for part in parts])


@jax.custom_jvp
def _admit_tangent(value: Array, inlet: Array) -> Array:
    """`value + inlet` for an inlet of zeros, which therefore need not be read."""
    return value


_admit_tangent.defjvp(lambda primals, tangents: (primals[0], tangents[0] + tangents[1]))
