"""Three JAX primitives around a whole layer, which put any back end under every transform.

    forward(layer) -> outputs                         its JVP adds the tape, and `tangent`
    tangent(layer, tape, tangents) -> tangents        linear; its transpose is `backward`
    backward(layer, tape, cotangents) -> gradients

The tape is only a cache: each primitive is a function of its other operands. So the derivatives
of `tangent` and `backward` are those of the scan's definition, which gives every higher order.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.interpreters import partial_eval as pe

from jseq._src.backends.ensemble import summed_to
from jseq._src.backends.interface import (
    Job,
    Spec,
    Wanted,
    are_named,
    gradient_types,
    overlaid,
    selected,
)
from jseq._src.backends.specs import StepSpec
from jseq._src.backends.xla import autodiff
from jseq._src.core import requests
from jseq._src.core.cells import State
from jseq._src.core.checks import Shape
from jseq._src.core.operands import Operands
from jseq._src.dispatch import choose, constant_weights, mapped_steps, notes
from jseq._src.dispatch.notes import AS_ASKED, Note
from jseq._src.dispatch.sharding import partition
from jseq._src.dispatch.sharding.split import FlatJob, explicit_shardings, weights_in
from jseq._src.jax_utils import jaxprs, sharded_types, trace_cache


# Compiled apart, so that layers of one shape are traced and differentiated only once.
@trace_cache.jit_on_options
def run_layer(spec: Spec, layer: Operands) -> tuple[Any, State]:
    if not spec.backends:
        is_wide = any(a.dtype == np.float64 for a in jax.tree.leaves(layer))
        with Note("the kernel has no float64" if is_wide else AS_ASKED).scope():
            return spec.on_scan(layer)
    types = spec.output_types(layer, (), False)._replace(tape=None)
    wanted = jax.tree.map(lambda _: Wanted(), types)
    return _forward(spec, (), wanted, sharded_types.vary_together(layer))[:2]


class _Call(NamedTuple):
    """A primitive's one parameter."""

    spec: Spec
    members: Shape
    wanted: Any  # the tree of results
    operands: Any  # the structure of the operands, of which the first is the layer


class _Operation:
    """A primitive from trees of arrays to a tree of results."""

    def __init__(self, name: str, run: Callable[..., Any], definition: Any) -> None:
        self.run, self.definition = run, definition
        self.primitive = primitive = Primitive(name)
        primitive.multiple_results = True
        primitive.def_impl(self._run_eagerly)
        primitive.def_abstract_eval(self._abstract_results)
        # A rule that JAX caches cannot see which of its operands are constants.
        mlir.register_lowering(primitive, self._lower, cacheable=False)
        # A program for several platforms gets a branch for each, which JAX makes only if it caches.
        self._branching = Primitive(f"{name}_by_platform")
        self._branching.multiple_results = True
        self._branching.def_abstract_eval(self._abstract_results)
        for platform in ("cpu", None):
            mlir.register_lowering(self._branching, functools.partial(self._lower_one), platform)
        batching.primitive_batchers[primitive] = self._batch
        ad.primitive_jvps[primitive] = self._jvp_of_definition
        pe.dce_rules[primitive] = _drop_unused_results

    def __call__(self, spec: Spec, members: Shape, wanted: Any, *operands: Any) -> Any:
        leaves, structure = jax.tree.flatten(operands)
        results = self.primitive.bind(*leaves, call=_Call(spec, members, wanted, structure))
        return _shaped_like(wanted, results)

    def _run_eagerly(self, *leaves: Array, call: Any) -> Any:
        with jax.disable_jit(False):
            return _compiled(self.primitive, call)(*leaves)

    def _abstract_results(self, *avals: Any, call: _Call) -> list[Any]:
        operands, rank = call.operands.unflatten(avals), len(call.members)
        layer, wants = operands[0], jax.tree.leaves(call.wanted)
        if isinstance(call.wanted, Operands):
            models = _leaves(call.wanted, layer)
            types = _leaves(call.wanted, gradient_types(layer, call.members))
        else:  # Outputs vary as x does.
            models, taped = [layer.first_x] * len(wants), call.wanted.tape is not None
            with sharded_types.no_explicit_mesh():  # A step's derivative may be traced here.
                types = _leaves(call.wanted, call.spec.output_types(layer, call.members, taped))
        shapes = [(*want.members, *a.shape[rank:]) for want, a in zip(wants, types, strict=True)]
        shardings = explicit_shardings(operands, call.members, call.wanted, shapes)
        return [
            model.update(shape=shape, dtype=a.dtype, weak_type=False, sharding=sharding)
            for model, shape, a, sharding in zip(models, shapes, types, shardings, strict=True)
        ]

    def _lower(self, context: Any, *leaves: Any, call: _Call) -> Any:
        if len(notes.Target.of(context).platforms) == 1:
            return self._lower_one(context, *leaves, call=call)
        return mlir.lower_fun(self._branching.bind)(context, *leaves, call=call)

    def _lower_one(self, context: Any, *leaves: Any, call: _Call) -> Any:
        avals = [jax.core.ShapedArray(a.shape, a.dtype) for a in context.avals_in]
        platforms, reason, is_one_device, _ = notes.Target.of(context)
        layer = call.operands.unflatten(avals)[0]
        job = Job(call.spec, layer, call.members, call.wanted, platforms)
        if isinstance(call.spec, StepSpec) and is_one_device and not call.members:
            flags = map(constant_weights.is_constant, leaves)
            job = job._replace(constant=call.operands.unflatten(flags)[0])
        work = FlatJob(job, self._results, call.operands, avals, context.avals_out)
        if not (reason or is_one_device or self is _tangent):
            with sharded_types.no_explicit_mesh():
                backend = choose.pick(job)  # If it is the scan, XLA partitions that by itself.
                if backend.platform and not (reason := partition.obstacle(context, job)):
                    # Every shard runs it. A step's scan takes only the batch of its trace.
                    spec = job.spec._replace(backends=(backend,))
                    work = work._replace(job=job._replace(spec=spec))
                    return partition.lower_shards(context, work, *leaves)
        if self is not _tangent:
            notes.record(job.spec, notes.Target(platforms, reason, is_one_device))
        work = work._replace(job=job._replace(portable_because=reason))
        return partition.lower_whole(context, work.whole, *leaves)

    def _results(self, job: Job, operands: Sequence[Any]) -> list[Array]:
        with requests.plain():
            results = _leaves(job.wanted, self.run(job, *operands))
        wants = jax.tree.leaves(job.wanted)
        return [summed_to(a, want.members) for a, want in zip(results, wants, strict=True)]

    def _jvp_of_definition(
        self, primals: Sequence[Array], tangents: Sequence[Any], *, call: _Call
    ) -> Any:
        moving = [_unless_zero(tangent) for tangent in tangents]

        def results(*leaves: Array) -> list[Array]:
            layer, *tape_and_given = call.operands.unflatten(leaves)
            with requests.plain():
                return _leaves(call.wanted, self.definition(call, layer, *tape_and_given[1:]))

        def function(part: list[Array | None]) -> list[Array]:
            leaves = overlaid(list(primals), part)
            avals = list(map(jax.typeof, leaves))
            if not (mesh := sharded_types.explicit_mesh_of(avals)):
                return results(*leaves)
            shardings = [a.sharding for a in self._abstract_results(*avals, call=call)]
            with jax.sharding.use_abstract_mesh(mesh):
                options = {"axes": mesh.explicit_axes, "out_sharding": shardings}
                return jax.sharding.auto_axes(results, **options)(*leaves)

        return jax.jvp(function, (selected(moving, list(primals)),), (moving,))

    def _batch(self, leaves: Sequence[Array], axes: Sequence[Any], *, call: _Call) -> Any:
        """The mapped axis joins the batch if it only adds rows, and the ensemble otherwise."""
        size = next(a.shape[n] for a, n in zip(leaves, axes, strict=True) if n is not None)
        numbered = call.operands.unflatten(range(len(leaves)))
        weights = set(weights_in(numbered))
        # A tape that is not mapped would have to be copied, and so would wanted weights be summed.
        only_rows = all(axes[n] is None for n in weights) and not weights_in([call.wanted])
        if only_rows and all(axes[n] is not None for n in jax.tree.leaves(numbered[1:2])):
            position = len(call.members) + 1  # after the axis of time, or of directions
            mapped = _with_more_rows(position, leaves, axes, weights)
        else:
            position = 0
            mapped = [
                jax.lax.broadcast(a, (1,)) if axis is None else jnp.moveaxis(a, axis, 0)
                for a, axis in zip(leaves, axes, strict=True)
            ]
            wanted = jax.tree.map(lambda want: Wanted((size, *want.members)), call.wanted)
            call = call._replace(members=(size, *call.members), wanted=wanted)
        results = self.primitive.bind(*mapped, call=call)
        return results, [position] * len(results)


def _leaves(wanted: Any, tree: Any) -> list[Any]:
    return jax.tree.leaves(selected(wanted, tree))


def _shaped_like(tree: Any, leaves: Iterable[Any]) -> Any:
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)


def _unless_zero(tangent: Any) -> Any:
    return None if isinstance(tangent, ad.Zero) else tangent


@trace_cache.recent
def _compiled(primitive: Primitive, call: Any) -> Any:
    return jax.jit(functools.partial(primitive.bind, call=call))


def _with_more_rows(
    position: int, leaves: Sequence[Array], axes: Sequence[Any], weights: set[int]
) -> list[Array]:
    """The mapped axis at `position`, or first in a weight. Rows that lack it are repeated."""
    model, at = next((jax.typeof(a), n) for a, n in zip(leaves, axes, strict=True) if n is not None)
    moved = []
    for n, (a, axis) in enumerate(zip(leaves, axes, strict=True)):
        if axis is None and n not in weights:  # It is sharded as the others' mapped axis is.
            spec = jax.P(model.sharding.spec[at], *jax.typeof(a).sharding.spec)
            sharding = model.sharding.update(spec=spec) if spec[0] else None
            a, axis = jax.lax.broadcast(a, (model.shape[at],), out_sharding=sharding), 0
        moved.append(a if axis is None else jnp.moveaxis(a, axis, 0 if n in weights else position))
    return moved


def _drop_unused_results(used: list[bool], *context: Any) -> Any:
    equation = context[-1]  # What comes before it depends on JAX's version.
    if not any(used):
        return [False] * len(equation.invars), None
    call = equation.params["call"]
    wants = zip(jax.tree.leaves(call.wanted), used, strict=True)
    wanted = _shaped_like(call.wanted, [want if kept else None for want, kept in wants])
    results = list(itertools.compress(equation.outvars, used))
    pruned = equation.replace(outvars=results, params={"call": call._replace(wanted=wanted)})
    return [True] * len(equation.invars), pruned


class _Forward(_Operation):
    def _batch(self, leaves: Sequence[Array], axes: Sequence[Any], *, call: _Call) -> Any:
        """Adds two cases for a traced step: a shared `custom_vjp`, and mapped constants of rows."""
        spec, (layer,), (mapped,) = call.spec, *map(call.operands.unflatten, (leaves, axes))
        if not isinstance(spec, StepSpec) or jax.tree.leaves(call.wanted.tape):
            return super()._batch(leaves, axes, call=call)
        if mapped_steps.has_shared_rule(spec, layer, mapped):
            if are_named(spec.backends):
                raise choose.Refusal(
                    "under vmap, a custom_vjp has only operands that are not mapped"
                )

            def definition(*leaves: Array) -> list[Array]:
                outputs = autodiff.outputs(call, *call.operands.unflatten(leaves))
                return _leaves(call.wanted, outputs)

            results = jax.vmap(definition, tuple(axes))(*leaves)
            return results, [0] * len(results)
        if call.members or not (wider := mapped_steps.with_more_rows(spec, layer, mapped)):
            return super()._batch(leaves, axes, call=call)
        weights = set(weights_in(call.operands.unflatten(range(len(leaves)))))
        moved = _with_more_rows(1, leaves, axes, weights)
        results = self.primitive.bind(*moved, call=call._replace(spec=wider))
        return results, [1] * len(results)


_forward = _Forward(
    "jseq_forward",
    lambda job, *arrays: choose.pick(job).forward(job, *arrays),
    autodiff.outputs_by_rules,
)
_tangent = _Operation(
    "jseq_tangent",
    lambda job, *arrays: choose.scan_for(job).tangent(job, *arrays),
    autodiff.tangent,
)
_backward = _Operation(
    "jseq_backward",
    lambda job, *arrays: choose.pick(job).backward(job, *arrays),
    autodiff.gradients,
)


def _forward_jvp(primals: Sequence[Array], tangents: Sequence[Any], *, call: _Call) -> Any:
    spec, members, wanted, structure = call
    (layer,), (moving,) = map(structure.unflatten, (primals, map(_unless_zero, tangents)))
    outputs = _forward(spec, members, wanted._replace(tape=spec.whole_tape(members)), layer)
    # Like the tape, packed matrices are only a cache: the plain ones carry the derivative.
    layer, moving = layer.without_caches(), moving.without_caches()
    smooth = jax.tree.map(
        lambda want, a: want if jaxprs.is_differentiable(a) else None,
        wanted,
        selected(wanted, outputs),
    )._replace(tape=None)
    pushed = jax.tree.map(
        lambda a: ad.Zero(jax.typeof(a).to_tangent_aval()), selected(wanted, outputs)
    )
    if jax.tree.leaves(smooth) and jax.tree.leaves(moving):
        steps = spec.steps if isinstance(spec, StepSpec) else ()
        if jax.tree.leaves(wanted.tape) and any(step.pull_back is not None for step in steps):
            # The first derivative has put each rule's code in place of its function.
            _, found = _forward._jvp_of_definition(
                primals, tangents, call=call._replace(wanted=smooth)
            )
            pushed = overlaid(pushed, _shaped_like(smooth, found))
        else:
            pushed = overlaid(pushed, _tangent(spec, members, smooth, layer, outputs.tape, moving))
    results: Any = jax.tree.structure(wanted)
    return _leaves(wanted, outputs), results.flatten_up_to(pushed)


def _tangent_transpose(cotangents: Sequence[Any], *leaves: Any, call: _Call) -> Any:
    def want(tangent: Any) -> Wanted | None:
        linear = ad.is_undefined_primal(tangent)
        return Wanted(tangent.aval.shape[: len(call.members)]) if linear else None

    given = _shaped_like(call.wanted, map(_unless_zero, cotangents))
    if not jax.tree.leaves(given):
        return [None] * len(leaves)
    layer, tape, _ = call.operands.unflatten(leaves)
    wants = list(map(want, leaves))
    grads = _backward(
        call.spec, call.members, call.operands.unflatten(wants)[2], layer, tape, given
    )
    found = iter(jax.tree.leaves(grads))
    return [
        want and sharded_types.resharded(next(found), leaf.aval.sharding)
        for want, leaf in zip(wants, leaves, strict=True)
    ]


def _backward_transpose(cotangents: Sequence[Any], *leaves: Any, call: _Call) -> Any:
    linear = list(map(ad.is_undefined_primal, leaves))
    _, pull_back = jax.vjp(
        lambda *some: _backward.primitive.bind(*jaxprs.merged(linear, some, leaves), call=call),
        *(sharded_types.zeros_of(a.aval) for a in itertools.compress(leaves, linear)),
    )
    found = pull_back(list(map(ad.instantiate_zeros, cotangents)))
    return jaxprs.merged(linear, found, [None] * len(leaves))


ad.primitive_jvps[_forward.primitive] = _forward_jvp
ad.primitive_transposes[_backward.primitive] = _backward_transpose
ad.primitive_transposes[_tangent.primitive] = _tangent_transpose
