"""The scan of a built-in cell, with its products placed as a `Plan` says."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jseq._src import tracing
from jseq._src.cells import Equations, State, plus_bias
from jseq._src.params import Cell, arithmetic_dtype, cast
from jseq._src.scan import Flags, directed_scan, hide_padding
from jseq._src.scan_plan import Plan

Named = dict[str, Array]


class _Loop(NamedTuple):
    equations: Equations
    plan: Plan
    reverse: bool


def scan_cell(
    equations: Equations,
    plan: Plan,
    cell: Cell,
    x: Array,
    state: State,
    flags: Flags,
    keep: Array | None,
    reverse: bool,
) -> tuple[Array, State]:
    """Runs one cell over `x [T, *batch, I]`. The results are in the dtype of the arithmetic."""
    # Cast before the loop, so that gradients too are summed over time in full precision.
    cell, x, state, keep = cast((cell, x, state, keep), arithmetic_dtype(cell, x, state))
    operands = tracing.vary_together((cell, hide_padding(x, flags.mask), state, flags, keep))
    # A custom derivative cannot see what a function closes over.
    activations = equations.activation, equations.gate_activation
    hoist = plan.hoist_gradient and tracing.captured_constants(activations) is not None
    return (_scan_with_hoisted_gradient if hoist else _plain_scan)(
        _Loop(equations, plan, reverse), *operands
    )


def _plain_scan(
    loop: _Loop, cell: Cell, x: Array, state: State, flags: Flags, keep: Array | None
) -> tuple[Array, State]:
    equations, where = loop.equations, loop.plan.input_product
    matrices = equations.matrices(cell)
    joined = where == "joined" and equations.adds_products
    if joined:
        matrices["recurrent"] = jnp.concatenate([cell["kernel"], matrices["recurrent"]])

    def step(x_t: Array, state: State) -> tuple[Array, State]:
        def times(name: str, a: Array) -> Array:
            if joined and name == "recurrent":
                a = jnp.concatenate(tracing.sharded_alike(x_t, a), axis=-1)
            return equations.dot(a, matrices[name])

        if joined:
            from_input = plus_bias(jnp.zeros((1,) * x_t.ndim, x_t.dtype), cell.get("bias"))
        else:
            from_input = x_t if where == "before" else equations.from_input(cell, x_t)
        state = equations.update(cell, from_input, state, times, keep)
        return state[0], state

    return _run(loop, step, equations.from_input(cell, x) if where == "before" else x, state, flags)


def _run(loop: _Loop, step: Any, x: Any, state: State, flags: Flags) -> tuple[Any, State]:
    return directed_scan(step, x, state, flags, reverse=loop.reverse, unroll=loop.plan.unroll)


_scan_with_hoisted_gradient = jax.custom_jvp(_plain_scan, nondiff_argnums=(0,))


@_scan_with_hoisted_gradient.defjvp
def _hoisted_jvp(loop: _Loop, primals: Any, tangents: Any) -> Any:
    """The tangent of each step's `a @ M` has a term `a @ dM`. Here it enters from outside the loop.

    Transposed, that makes the gradient of M one large product instead of a sum over the steps.
    """
    equations = loop.equations
    (cell, x, state, flags, keep), (d_cell, d_x, d_state, _, _) = primals, tangents
    matrices, d_matrices = equations.matrices(cell), equations.matrices(d_cell)
    rows = _zeros_sharded_like_rows(x, state, flags)
    from_input, d_from_input = jax.jvp(
        lambda cell, x: equations.from_input(cell, x) + rows, (cell, x), (d_cell, d_x)
    )
    # Where the cell only adds the two products, `from_input` is the recurrent one's inlet too.
    inlets = {
        name: jnp.zeros_like(from_input[..., : matrix.shape[1]])
        for name, matrix in matrices.items()
        if not (name == "recurrent" and equations.adds_products)
    }

    def scan(cell: Cell, from_input: Array, inlets: Named, state: State) -> Any:
        def step(now: tuple[Array, Named], state: State) -> Any:
            factors = {}

            def times(name: str, a: Array) -> Array:
                factors[name] = a
                product = equations.dot(a, matrices[name])
                return _admit_tangent(product, now[1][name]) if name in inlets else product

            state = equations.update(cell, now[0], state, times, keep)
            return (state[0], factors), state

        (y, factors), state = _run(loop, step, (from_input, inlets), state, flags)
        return (y, state), factors

    outputs, linear, factors = jax.linearize(scan, cell, from_input, inlets, state, has_aux=True)
    d_inlets = {name: equations.dot(factors[name], d_matrices[name]) for name in matrices}
    if equations.adds_products:
        d_from_input += d_inlets.pop("recurrent")
    return outputs, linear(d_cell, d_from_input, d_inlets, d_state)


def _zeros_sharded_like_rows(x: Array, state: State, flags: Flags) -> Array:
    """Zeros `[T, *batch, 1]`, explicitly sharded if any of the arguments' rows are."""
    parts = [x[..., :1], *(leaf[None, ..., :1] for leaf in state)]
    parts += [leaf[..., None] for leaf in jax.tree.leaves(flags)]
    return functools.reduce(jnp.add, [jnp.zeros_like(part, x.dtype) for part in parts])


@jax.custom_jvp
def _admit_tangent(value: Array, inlet: Array) -> Array:
    """`value + inlet` for an inlet of zeros, which therefore need not be read."""
    return value


_admit_tangent.defjvp(lambda primals, tangents: (primals[0], tangents[0] + tangents[1]))
