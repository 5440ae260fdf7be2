"""Three JAX primitives that put the kernel under every transform.

    forward(inputs) -> outputs                         the kernel; its JVP adds `tangent`
    tangent(inputs, tape, tangents) -> tangents        linear; its transpose is `backward`
    backward(inputs, tape, cotangents) -> gradients    the kernel

The tape is only a cache: each primitive is a function of its other operands. So the derivatives
of `tangent` and `backward` are the scan's, which gives every higher order.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.interpreters import partial_eval as pe

from jseq._src import tracing
from jseq._src.cells import Equations, State
from jseq._src.layer import Layer
from jseq._src.native import calls, support
from jseq._src.native.calls import Arrays, Spec

_WEIGHT_DTYPES = (jnp.float32, jnp.bfloat16, jnp.float16)


def native_layer(
    equations: Equations, reversed: tuple[bool, ...], layer: Layer, *, required: bool
) -> tuple[Array, State]:
    """`layer.scan_layer`, on the kernel."""
    spec = Spec(equations, reversed, required)
    inputs = {"x": layer.x} | {k: a for k, a in layer.flags._asdict().items() if a is not None}
    inputs |= dict(zip(spec.state_names, layer.state or (), strict=False))
    for direction, cell in enumerate(layer.cells):
        for leaf, a in cell.items():
            readable = a if a.dtype in _WEIGHT_DTYPES else a.astype(jnp.float32)
            inputs[calls.weight_name(direction, leaf)] = readable
    outputs = _forward(spec, tracing.vary_together(inputs), record=False)
    return outputs["y"], tuple(outputs[name] for name in spec.state_names)


class _Operation:
    """A primitive from dicts of arrays to a dict of arrays, with its lowering and batching."""

    def __init__(
        self,
        name: str,
        types: Callable[..., Arrays],
        on_scan: Callable[..., Arrays],
        on_kernel: Callable[..., Arrays] | None = None,
    ) -> None:
        self.types, self.on_scan, self.on_kernel = types, on_scan, on_kernel
        self.primitive = primitive = Primitive(name)
        primitive.multiple_results = True
        primitive.def_impl(self._run_eagerly)
        primitive.def_abstract_eval(functools.partial(_on_leaves, types))
        mlir.register_lowering(primitive, self._lower)
        batching.primitive_batchers[primitive] = self._batch
        ad.primitive_jvps[primitive] = self._scan_jvp

    def __call__(self, spec: Spec, *operands: Any, **static: Any) -> Arrays:
        leaves, tree = jax.tree.flatten(operands)
        results = self.primitive.bind(*leaves, tree=tree, spec=spec, **static)
        names = self.types(spec, *jax.tree.map(jax.typeof, operands), **static)
        return dict(zip(sorted(names), results, strict=True))

    def _run_eagerly(self, *leaves: Array, **params: Any) -> Any:
        with jax.disable_jit(False):
            return _compiled(self.primitive, tuple(params.items()))(*leaves)

    def _lower(self, context: mlir.LoweringRuleContext, *leaves: Any, **params: Any) -> Any:
        function = self.on_scan
        if self.on_kernel:
            reason = support.unsupported_lowering(context)
            if reason and params["spec"].required:
                raise support.refusal(reason)
            # With no steps or no rows there is nothing to compute, and the scan knows the shapes.
            if not reason and all(aval.size for aval in context.avals_in):
                function = self.on_kernel
        flat = functools.partial(_on_leaves, function, **params)
        return mlir.lower_fun(flat, multiple_results=True)(context, *leaves)

    def _scan_jvp(self, primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
        moving = {n: t for n, t in enumerate(tangents) if not isinstance(t, ad.Zero)}

        def function(part: dict[int, Array]) -> list[Array]:
            leaves = [part.get(n, primal) for n, primal in enumerate(primals)]
            return _on_leaves(self.on_scan, *leaves, **params)

        return jax.jvp(function, ({n: primals[n] for n in moving},), (moving,))

    def _batch(
        self, leaves: Sequence[Array], axes: Sequence[Any], *, tree: Any, spec: Spec, **static: Any
    ) -> Any:
        """The mapped axis joins the batch if the weights are shared, and the ensemble otherwise."""
        size = next(a.shape[axis] for a, axis in zip(leaves, axes, strict=True) if axis is not None)
        paths = jax.tree.leaves_with_path(tree.unflatten(leaves))
        weights = [calls.is_weight(str(getattr(path[-1], "key", ""))) for path, _ in paths]
        shared = not any(w and axis is not None for w, axis in zip(weights, axes, strict=True))
        shared = shared and not any(map(calls.is_weight, static.get("wanted", ())))
        # Shared weights show how many axes the ensemble has. The batch starts one axis later.
        position = 1 + calls.ensemble_rank(tree.unflatten(leaves)[0]) if shared else 0
        mapped = [
            a if shared and is_weight else _mapped_axis_at(position, a, axis, size)
            for a, axis, is_weight in zip(leaves, axes, weights, strict=True)
        ]
        results = self.primitive.bind(*mapped, tree=tree, spec=spec, **static)
        return results, [position] * len(results)


def _on_leaves(
    function: Callable[..., Arrays], *leaves: Any, tree: Any, spec: Spec, **static: Any
) -> list[Any]:
    results = function(spec, *tree.unflatten(leaves), **static)
    return [results[name] for name in sorted(results)]


@functools.lru_cache
def _compiled(primitive: Primitive, params: tuple[tuple[str, Any], ...]) -> Any:
    return jax.jit(functools.partial(primitive.bind, **dict(params)))


def _mapped_axis_at(position: int, array: Array, axis: int | None, size: int) -> Array:
    if axis is None:
        array, axis = jax.lax.broadcast(array, (size,)), 0
    return jnp.moveaxis(array, axis, position)


def _tangent_types(spec: Spec, inputs: Arrays, *_: Any) -> Arrays:
    return calls.output_types(spec, inputs, record=False)


def _gradient_types(spec: Spec, inputs: Arrays, *_: Any, wanted: tuple[str, ...]) -> Arrays:
    return {name: inputs[name].update(weak_type=False) for name in wanted}


_forward = _Operation("jseq_forward", calls.output_types, calls.scan_forward, calls.kernel_forward)
_tangent = _Operation("jseq_tangent", _tangent_types, calls.scan_tangent)
_backward = _Operation("jseq_backward", _gradient_types, calls.scan_backward, calls.kernel_backward)


def _nonzero(arrays: Arrays) -> Arrays:
    return {name: a for name, a in arrays.items() if not isinstance(a, ad.Zero)}


def _forward_jvp(
    primals: Sequence[Array], tangents: Sequence[Any], *, tree: Any, spec: Spec, record: bool
) -> Any:
    (inputs,), (moving,) = tree.unflatten(primals), tree.unflatten(tangents)
    outputs = _forward(spec, inputs, record=True)
    tape = outputs["tape"] if record else outputs.pop("tape")
    pushed = _tangent(spec, inputs, tape, _nonzero(moving))
    pushed["tape"] = ad.Zero(jax.typeof(tape).to_tangent_aval())
    return [outputs[name] for name in sorted(outputs)], [pushed[name] for name in sorted(outputs)]


def _tangent_transpose(cotangents: Sequence[Any], *leaves: Any, tree: Any, spec: Spec) -> Any:
    inputs, tape, tangents = tree.unflatten(leaves)
    wanted = tuple(name for name in sorted(tangents) if ad.is_undefined_primal(tangents[name]))
    given = _nonzero(dict(zip(sorted(("y", *spec.state_names)), cotangents, strict=True)))
    grads = _backward(spec, inputs, tape, given, wanted=wanted) if given else {}
    return [None] * (len(inputs) + 1) + [grads.get(name) for name in sorted(tangents)]


def _prune_with(choose: Callable[..., tuple[list[bool], dict[str, Any]]]) -> Callable[..., Any]:
    """A rule for dead-code elimination. `choose` gives the results to keep, and new parameters."""

    def rule(used: list[bool], *context: Any) -> Any:
        equation = context[-1]  # What comes before it depends on JAX's version.
        if not any(used):
            return [False] * len(equation.invars), None
        keep, params = choose(used, **equation.params)
        results = list(itertools.compress(equation.outvars, keep))
        pruned = equation.replace(outvars=results, params=equation.params | params)
        return [True] * len(equation.invars), pruned

    return rule


def _without_unused_tape(used: list[bool], *, tree: Any, spec: Spec, record: bool) -> Any:
    names = sorted(["y", *spec.state_names] + ["tape"] * record)
    keep = [is_used or name != "tape" for name, is_used in zip(names, used, strict=True)]
    return keep, {"record": record and all(keep)}


def _without_unused_gradients(used: list[bool], *, wanted: tuple[str, ...], **_: Any) -> Any:
    return used, {"wanted": tuple(itertools.compress(wanted, used))}


ad.primitive_jvps[_forward.primitive] = _forward_jvp
ad.primitive_transposes[_tangent.primitive] = _tangent_transpose
pe.dce_rules[_forward.primitive] = _prune_with(_without_unused_tape)
pe.dce_rules[_backward.primitive] = _prune_with(_without_unused_gradients)
