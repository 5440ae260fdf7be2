"""Three JAX primitives that put the kernel under every transform.

    forward(inputs) -> outputs                         the kernel; its JVP adds `tangent`
    tangent(inputs, tape, tangents) -> tangents        linear; its transpose is `backward`
    backward(inputs, tape, cotangents) -> gradients    the kernel

The tape is only a cache: each primitive is a function of its other operands. So the derivatives
of `tangent` and `backward` are the scan's, which gives every higher order.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.interpreters import partial_eval as pe

from jseq._src import tracing
from jseq._src.cells import Equations, State
from jseq._src.layer_scan import Layer
from jseq._src.native import calls, support
from jseq._src.native.calls import Arrays, Spec
from jseq._src.prepared import MATRICES

Names = tuple[str, ...]
_WEIGHT_DTYPES = (jnp.float32, jnp.bfloat16, jnp.float16)


def native_layer(
    equations: Equations, reversed: tuple[bool, ...], layer: Layer, *, required: bool
) -> tuple[Array, State]:
    """`layer_scan.scan_layer`, on the kernel."""
    spec = Spec(equations, reversed, required)
    inputs = {"x": layer.x} | {k: a for k, a in layer.flags._asdict().items() if a is not None}
    inputs |= dict(zip(spec.state_names, layer.state or (), strict=False))
    for direction, cell in enumerate(layer.cells):
        for leaf, a in cell.items():
            readable = a if a.dtype in _WEIGHT_DTYPES else a.astype(jnp.float32)
            inputs[calls.weight_name(direction, leaf)] = readable
    if layer.packed and all(c[m].dtype == jnp.float32 for c in layer.packed for m in MATRICES):
        for (direction, cell), leaf in itertools.product(enumerate(layer.packed), MATRICES):
            inputs[calls.packed_name(calls.weight_name(direction, leaf))] = cell[leaf]
    outputs = _forward(spec, tracing.vary_together(inputs), wanted=("y", *spec.state_names))
    return outputs["y"], tuple(outputs[name] for name in spec.state_names)


class _Operation:
    """A primitive from dicts of arrays to the arrays named in `wanted`."""

    def __init__(
        self,
        name: str,
        types: Callable[..., Arrays],
        on_scan: Callable[..., Arrays],
        on_kernel: Callable[..., Arrays] | None = None,
    ) -> None:
        self.on_scan, self.on_kernel = on_scan, on_kernel
        self.primitive = primitive = Primitive(name)
        primitive.multiple_results = True
        primitive.def_impl(self._run_eagerly)
        primitive.def_abstract_eval(functools.partial(_on_leaves, types))
        mlir.register_lowering(primitive, self._lower)
        batching.primitive_batchers[primitive] = self._batch
        ad.primitive_jvps[primitive] = self._scan_jvp
        pe.dce_rules[primitive] = _drop_unused_results

    def __call__(self, spec: Spec, *operands: Any, wanted: Iterable[str]) -> Arrays:
        leaves, tree = jax.tree.flatten(operands)
        names = tuple(sorted(set(wanted)))
        results = self.primitive.bind(*leaves, tree=tree, spec=spec, wanted=names)
        return dict(zip(names, results, strict=True))

    def _run_eagerly(self, *leaves: Array, **params: Any) -> Any:
        with jax.disable_jit(False):
            return _compiled(self.primitive, **params)(*leaves)

    def _lower(self, context: mlir.LoweringRuleContext, *leaves: Any, **params: Any) -> Any:
        function = self.on_scan
        if self.on_kernel:
            reason = support.unsupported_lowering(context)
            if reason and params["spec"].required:
                raise support.refusal(reason)
            inputs = params["tree"].unflatten(context.avals_in)[0]
            taped = self is _backward or "tape" in params["wanted"]
            if not reason and support.is_worth_a_call(params["spec"], inputs, taped):
                function = self.on_kernel
        flat = functools.partial(_on_leaves, function, **params)
        return mlir.lower_fun(flat, multiple_results=True)(context, *leaves)

    def _scan_jvp(self, primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
        moving = _nonzero(dict(enumerate(tangents)))

        def function(part: dict[int, Array]) -> list[Array]:
            leaves = [part.get(n, primal) for n, primal in enumerate(primals)]
            return _on_leaves(self.on_scan, *leaves, **params)

        return jax.jvp(function, ({n: primals[n] for n in moving},), (moving,))

    def _batch(self, leaves: Sequence[Array], axes: Sequence[Any], **params: Any) -> Any:
        """The mapped axis joins the batch if the weights are shared, and the ensemble otherwise."""
        size = next(a.shape[axis] for a, axis in zip(leaves, axes, strict=True) if axis is not None)
        operands = params["tree"].unflatten(leaves)
        paths = [path for path, _ in jax.tree.leaves_with_path(operands)]
        weights = [calls.is_weight(getattr(path[-1], "key", "")) for path in paths]
        shared = all(axis is None for axis in itertools.compress(axes, weights))
        shared = shared and not any(map(calls.is_weight, params["wanted"]))
        # The batch starts after the ensemble's axes and one more, of time or of directions.
        position = calls.ensemble_rank(operands[0]) + 1 if shared else 0
        mapped = [
            a if shared and is_weight else _mapped_axis_at(position, a, axis, size)
            for a, axis, is_weight in zip(leaves, axes, weights, strict=True)
        ]
        return self.primitive.bind(*mapped, **params), [position] * len(params["wanted"])


def _on_leaves(
    function: Callable[..., Arrays], *leaves: Any, tree: Any, spec: Spec, wanted: Names
) -> list[Any]:
    results = function(spec, *tree.unflatten(leaves), wanted=wanted)
    return [results[name] for name in wanted]


@functools.lru_cache
def _compiled(primitive: Primitive, **params: Any) -> Any:
    return jax.jit(functools.partial(primitive.bind, **params))


def _mapped_axis_at(position: int, array: Array, axis: int | None, size: int) -> Array:
    if axis is None:
        array, axis = jax.lax.broadcast(array, (size,)), 0
    return jnp.moveaxis(array, axis, position)


def _nonzero(arrays: dict[Any, Any]) -> dict[Any, Any]:
    return {name: a for name, a in arrays.items() if not isinstance(a, ad.Zero)}


def _drop_unused_results(used: list[bool], *context: Any) -> Any:
    equation = context[-1]  # What comes before it depends on JAX's version.
    if not any(used):
        return [False] * len(equation.invars), None
    wanted = tuple(itertools.compress(equation.params["wanted"], used))
    results = list(itertools.compress(equation.outvars, used))
    pruned = equation.replace(outvars=results, params=equation.params | {"wanted": wanted})
    return [True] * len(equation.invars), pruned


_forward = _Operation("jseq_forward", calls.output_types, calls.scan_forward, calls.kernel_forward)
_tangent = _Operation("jseq_tangent", calls.output_types, calls.scan_tangent)
_backward = _Operation(
    "jseq_backward", calls.gradient_types, calls.scan_backward, calls.kernel_backward
)


def _forward_jvp(
    primals: Sequence[Array], tangents: Sequence[Any], *, tree: Any, spec: Spec, wanted: Names
) -> Any:
    (inputs,), (moving,) = tree.unflatten(primals), tree.unflatten(tangents)
    outputs = _forward(spec, inputs, wanted=(*wanted, "tape"))
    pushed = {"tape": ad.Zero(jax.typeof(outputs["tape"]).to_tangent_aval())}
    if smooth := set(wanted) - {"tape"}:
        # Like the tape, packed matrices are only a cache: the plain ones carry the derivative.
        inputs, moving = calls.without_packed(inputs), calls.without_packed(moving)
        pushed |= _tangent(spec, inputs, outputs["tape"], _nonzero(moving), wanted=smooth)
    return [outputs[name] for name in wanted], [pushed[name] for name in wanted]


def _tangent_transpose(
    cotangents: Sequence[Any], *leaves: Any, tree: Any, spec: Spec, wanted: Names
) -> Any:
    inputs, tape, tangents = tree.unflatten(leaves)
    linear = [name for name, tangent in tangents.items() if ad.is_undefined_primal(tangent)]
    given = _nonzero(dict(zip(wanted, cotangents, strict=True)))
    grads = _backward(spec, inputs, tape, given, wanted=linear) if given else {}
    return [None] * (len(inputs) + 1) + [grads.get(name) for name in sorted(tangents)]


ad.primitive_jvps[_forward.primitive] = _forward_jvp
ad.primitive_transposes[_tangent.primitive] = _tangent_transpose
