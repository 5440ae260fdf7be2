"""The kernel's two FFI calls, and the same functions computed by the scan.

A layer's arrays travel in dicts, where an absent key is an absent feature or a zero:

    inputs     x [T, *batch, I], mask and resets [T, *batch], h and c [D, *batch, H], and each
               of the cells' leaves under `weight_name`; perhaps also the matrices again,
               packed, under `packed_name`, which only the forward kernel reads
    outputs    y [T, *batch, D*H], h and c [D, *batch, H]
    tape       [T, *batch, D, words], what the backward kernel needs of the forward pass

Each function returns the arrays named in `wanted`. All arrays may have the same further axes in
front, which hold an ensemble of separate layers.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jseq._src import scan_plan
from jseq._src.cells import Equations
from jseq._src.layer_scan import Layer, planned_scan
from jseq._src.native import library
from jseq._src.params import GATES
from jseq._src.scan import Flags

Arrays = dict[str, Any]
LEAVES = ("kernel", "recurrent_kernel", "bias", "candidate_bias")
# These must agree with csrc/layer.h. The handlers check the tape's size.
_TAPE_PLANES = {"lstm": 6, "gru": 5}
_UNRECORDED = np.uint32(0xFFFFA5A5)


class Spec(NamedTuple):
    """What is static about a layer."""

    equations: Equations
    reversed: tuple[bool, ...]
    # Whether to raise, rather than use the scan, in a program that cannot call the kernel.
    required: bool

    @property
    def state_names(self) -> tuple[str, ...]:
        return ("h", "c") if self.equations.kind == "lstm" else ("h",)

    @property
    def weight_names(self) -> list[str]:
        return [weight_name(d, leaf) for d in range(len(self.reversed)) for leaf in LEAVES]


def weight_name(direction: int, leaf: str) -> str:
    return f"{direction}/{leaf}"


def packed_name(name: str) -> str:
    return f"{name}/packed"


def without_packed(arrays: Arrays) -> Arrays:
    return {name: array for name, array in arrays.items() if not name.endswith(packed_name(""))}


def has_packed(inputs: Arrays) -> bool:
    return packed_name(weight_name(0, "kernel")) in inputs


def is_weight(name: str) -> bool:
    return "/" in name


def ensemble_rank(inputs: Arrays) -> int:
    return inputs[weight_name(0, "kernel")].ndim - 2


def output_types(spec: Spec, inputs: Arrays, *_: Any, wanted: tuple[str, ...]) -> Arrays:
    """The abstract values of outputs, or of the tape, given those of the inputs."""
    x, directions = inputs["x"], len(spec.reversed)
    rank = ensemble_rank(inputs)
    ensemble, (steps, *batch, _) = x.shape[:rank], x.shape[rank:]
    hidden = inputs[weight_name(0, "recurrent_kernel")].shape[-2]

    def like_x(*shape: int, dtype: Any = np.float32) -> Any:
        sharding = x.sharding.update(spec=jax.P(*x.sharding.spec[: x.ndim - 1]))
        return x.update(
            shape=(*ensemble, *shape), dtype=np.dtype(dtype), weak_type=False, sharding=sharding
        )

    types = {"y": like_x(steps, *batch, directions * hidden)}
    types |= {name: like_x(directions, *batch, hidden) for name in spec.state_names}
    # Integers, so that JAX neither differentiates the tape nor looks for NaN in it.
    words = _TAPE_PLANES[spec.equations.kind] * hidden
    types["tape"] = like_x(steps, *batch, directions, words, dtype=np.uint32)
    return {name: types[name] for name in wanted}


def gradient_types(spec: Spec, inputs: Arrays, *_: Any, wanted: tuple[str, ...]) -> Arrays:
    return {name: inputs[name].update(weak_type=False) for name in wanted}


def kernel_forward(spec: Spec, inputs: Arrays, *, wanted: tuple[str, ...]) -> Arrays:
    # The kernel always writes the final state.
    types = output_types(spec, jax.tree.map(jax.typeof, inputs), wanted=wanted + spec.state_names)
    return _call(library.FORWARD, spec, inputs, [], ("y", "h", "c", "tape"), types)


def kernel_backward(
    spec: Spec, inputs: Arrays, tape: Array, cotangents: Arrays, *, wanted: tuple[str, ...]
) -> Arrays:
    shapes = {name: inputs[name].shape for name in wanted}
    axis = ensemble_rank(inputs)
    if "x" in shapes:  # The directions run side by side, so each writes its own part.
        shapes["x"] = (*shapes["x"][:axis], len(spec.reversed), *shapes["x"][axis:])
    types = {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in shapes.items()}
    more = [tape, *map(cotangents.get, ("y", "h", "c"))]
    grads = _call(library.BACKWARD, spec, inputs, more, ("x", "h", "c", *spec.weight_names), types)
    if "x" in grads:
        parts = jnp.unstack(grads["x"], axis=axis)
        grads["x"] = sum(parts[1:], parts[0])
    return {name: grad.astype(inputs[name].dtype) for name, grad in grads.items()}


def _call(
    target: str,
    spec: Spec,
    inputs: Arrays,
    more: list[Array | None],
    results: Iterable[str],
    types: Arrays,
) -> Arrays:
    """The handlers have fixed positions, with an empty array in those that are not used."""
    nothing = np.zeros(0, np.float32)
    names = ("x", "mask", "resets", "h", "c", *spec.weight_names)
    named = (inputs.get(packed_name(name), inputs.get(name)) for name in names)
    operands = [nothing if array is None else array for array in (*named, *more)]
    wanted = [types.get(name, nothing) for name in results]
    call = jax.ffi.ffi_call(target, [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in wanted])
    values = call(
        *operands,
        gates=np.int32(GATES[spec.equations.kind]),
        directions=np.int32(len(spec.reversed)),
        reverse=spec.reversed[0],
        packed=has_packed(inputs),
    )
    return {name: value for name, value in zip(results, values, strict=True) if name in types}


def scan_forward(spec: Spec, inputs: Arrays, *, wanted: tuple[str, ...]) -> Arrays:
    def run(inputs: Arrays) -> Arrays:
        cells = tuple(
            {leaf: inputs[name] for leaf in LEAVES if (name := weight_name(d, leaf)) in inputs}
            for d in range(len(spec.reversed))
        )
        state = tuple(inputs[name] for name in spec.state_names) if "h" in inputs else None
        layer = Layer(cells, inputs["x"], state, Flags(inputs.get("mask"), inputs.get("resets")))
        y, final = planned_scan(scan_plan.cpu_plan, spec.equations, spec.reversed, layer)
        return {"y": y} | dict(zip(spec.state_names, final, strict=True))

    function: Callable[[Arrays], Arrays] = run
    for _ in range(ensemble_rank(inputs)):
        function = jax.vmap(function)
    outputs = function(inputs)
    if "tape" in wanted:
        # `scan_backward` needs no tape. The backward kernel recognises this one and refuses it.
        tape = output_types(spec, jax.tree.map(jax.typeof, inputs), wanted=wanted)["tape"]
        outputs["tape"] = jnp.full(tape.shape, _UNRECORDED)
    return {name: outputs[name] for name in wanted}


def scan_tangent(
    spec: Spec, inputs: Arrays, tape: Array, tangents: Arrays, *, wanted: tuple[str, ...]
) -> Arrays:
    def outputs(part: Arrays) -> Arrays:
        return scan_forward(spec, inputs | part, wanted=wanted)

    return jax.jvp(outputs, ({name: inputs[name] for name in tangents},), (tangents,))[1]


def scan_backward(
    spec: Spec, inputs: Arrays, tape: Array, cotangents: Arrays, *, wanted: tuple[str, ...]
) -> Arrays:
    def outputs(part: Arrays) -> Arrays:
        return scan_forward(spec, inputs | part, wanted=tuple(cotangents))

    return jax.vjp(outputs, {name: inputs[name] for name in wanted})[1](cotangents)[0]
