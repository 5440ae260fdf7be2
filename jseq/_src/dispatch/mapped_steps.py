"""What `vmap` makes of a traced step, beyond more rows or an ensemble.

`mapped` is a layer's tree, with each array's mapped axis or None in its place.
"""

import functools
from typing import Any

import jax

from jseq._src.backends.specs import StepSpec
from jseq._src.core.operands import StepLayer
from jseq._src.jax_utils import jaxprs
from jseq._src.rowir.obstacles import Unsupported
from jseq._src.rowir.operations import Op
from jseq._src.rowir.traced_step import Arguments, TracedStep, traced_step


def has_shared_rule(spec: StepSpec, layer: StepLayer, mapped: StepLayer) -> bool:
    """Whether `vmap` would run a `custom_vjp` once, on the sum of all its elements' cotangents.

    The kernel would run it for each element, which differs unless the rule is linear.
    """
    for step, cell, cell_axes in zip(spec.steps, layer.cells, mapped.cells, strict=True):
        jaxpr = step.program.jaxpr
        axes = _axes(
            (cell, layer.keep, layer.x, layer.state),
            (cell_axes, mapped.keep, mapped.x, mapped.state),
        )
        sources = {var for var, axis in zip(jaxpr.invars, axes, strict=True) if axis is not None}
        state = jaxpr.invars[len(jaxpr.invars) - len(step.types.state) :]
        updates = dict(zip(state, jaxpr.outvars[len(step.y_types) :], strict=True))
        if jax.tree.leaves((mapped.flags, mapped.reset_state)):
            sources.update(state)
        for one in jaxpr.eqns:
            is_rule = jaxprs.has_primitive(jaxpr.replace(eqns=[one]), "custom_vjp_call")
            if is_rule and not sources & jaxprs.needed_over_steps(jaxpr, one.outvars, updates):
                return True
    return False


def with_more_rows(spec: StepSpec, layer: StepLayer, mapped: StepLayer) -> StepSpec | None:
    """The steps on a new first axis of the batch, if what is mapped are constants for each row.

    A mapped matrix makes an ensemble instead, each of whose members multiplies its rows at once.
    """
    if (
        spec.varying_steps
        or jax.tree.leaves(mapped.reset_state)
        or not jax.tree.leaves(mapped.cells)
    ):
        return None
    steps = []
    for step, cell, cell_axes in zip(spec.steps, layer.cells, mapped.cells, strict=True):
        leaves, axes = jax.tree.leaves(cell), _axes(cell, cell_axes)
        if not (sizes := [a.shape[n] for a, n in zip(leaves, axes, strict=True) if n is not None]):
            return None
        batch = [size for n, size in enumerate(layer.first_x.shape) if n != mapped.x[0]][:-1]
        try:
            steps.append(_mapped(step, [n is not None for n in axes], (sizes[0], *batch[1:])))
        except Unsupported:
            return None
        if steps[-1].inference.obstacles or _weights(steps[-1]) < _weights(step):
            return None
    return spec._replace(steps=tuple(steps), equations=None)


def _axes(arrays: Any, mapped: Any) -> list[int | None]:
    structure: Any = jax.tree.structure(arrays)
    return structure.flatten_up_to(mapped)


def _mapped(step: TracedStep, is_mapped: list[bool], batch: tuple[int, ...]) -> TracedStep:
    function: Any = functools.partial(step.program, [])
    for _ in range(len(batch) - 1 - len(step.batch)):  # the axes that `vmap` has added before
        function = jax.vmap(function, (None, 0, 0, 0))
    function = jax.vmap(function, ([0 if flag else None for flag in is_mapped], 0, 0, 0))
    fixed, *of_rows = step.types
    types = Arguments(
        [
            a.update(shape=(batch[0], *a.shape)) if flag else a
            for a, flag in zip(fixed, is_mapped, strict=True)
        ],
        *([a.update(shape=(*batch, a.shape[-1])) for a in part] for part in of_rows),
    )
    program, captured = jaxprs.traced_flat(function, *types)
    if captured or 0 in batch:
        raise Unsupported("the mapped step has constants of its own")
    return traced_step(program, types)


def _weights(step: TracedStep) -> int:
    return sum(
        node.width * node.operands[0].width
        for node in step.inference.nodes
        if node.op is Op.product
    )
