"""What the kernel can run. Some of that is known while tracing, and the rest only at lowering."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import mlir

from jseq._src import tracing
from jseq._src.cells import Equations
from jseq._src.native import library
from jseq._src.native.calls import Arrays, Spec, has_packed, is_weight
from jseq._src.params import Layout, arithmetic_dtype
from jseq._src.stack import warn

_EXPORT = "a program made by jax.export must run without jseq"
_SHARDED = "XLA cannot partition it over sharded arrays (inside shard_map it runs on each shard)"

# Up to this many weights, one step of one row is faster as XLA's own code than as a call.
_INLINED_WEIGHTS = 600_000


def refusal(reason: str) -> NotImplementedError:
    return NotImplementedError(
        f"implementation='native' cannot run here: {reason}. Leave implementation out to fall "
        "back on the scan."
    )


def wants_kernel(
    implementation: str | None,
    equations: Equations,
    layout: Layout,
    recurrent_dropout: float,
    params: Any,
    x: jax.Array,
    state: Any,
    timing: Any,
) -> bool:
    """Whether to trace a call with the kernel. Raises if the kernel is named and cannot serve."""
    if implementation == "xla":
        return False
    reason = unsupported_feature(equations, layout, recurrent_dropout)
    if arithmetic_dtype(params, x, state) != np.float32:
        reason = "it has no float64"
    reason = reason or _unsupported_arrays(params, x, (state, timing))
    if not reason and (missing := library.status().reason):
        reason = f"there is no kernel, since {missing}"
        if implementation is None:
            _warn_once(missing)
    if reason and implementation == "native":
        raise refusal(reason)
    return not reason


@functools.cache
def _warn_once(missing: str) -> None:
    warn(f"jseq has no CPU kernel, since {missing}. The scan gives the same results, more slowly.")


def unsupported_feature(eq: Equations, layout: Layout, recurrent_dropout: float) -> str | None:
    lacking = {
        "plain RNN": eq.kind == "rnn",
        "GRU with reset_after=False": not eq.reset_after,
        "projection": layout.proj_size,
        "peepholes": layout.use_peepholes,
        "activation other than jnp.tanh": eq.activation
        not in (jnp.tanh, jax.nn.tanh, jax.lax.tanh),
        "gate_activation other than jax.nn.sigmoid": eq.gate_activation is not jax.nn.sigmoid,
        "recurrent_dropout": recurrent_dropout,
    }
    return next((f"it has no {name}" for name, used in lacking.items() if used), None)


def _unsupported_arrays(params: Any, x: jax.Array, others: Any) -> str | None:
    def shardings(tree: Any) -> list[Any]:
        return [jax.typeof(a).sharding for a in jax.tree.leaves(tree) if isinstance(a, jax.Array)]

    def is_split(tree: Any) -> bool:
        return any(any(sharding.spec) for sharding in shardings(tree))

    if tracing.is_symbolic(x.shape):
        return _EXPORT
    meshes = [jax.sharding.get_abstract_mesh(), *(s.mesh for s in shardings((params, x, others)))]
    if any(mesh.shape[axis] > 1 for mesh in meshes for axis in mesh.explicit_axes):
        return _SHARDED
    # On an explicit mesh of one device the kernel can run, but its results are typed as x is.
    return _SHARDED if is_split(params) or (is_split(others) and not is_split(x)) else None


def unsupported_lowering(context: mlir.LoweringRuleContext) -> str | None:
    """Why the program being lowered cannot call the kernel.

    JAX does not promise these attributes. The tests of sharding and export pin them.
    """
    module = context.module_context
    if module.lowering_parameters.for_export:
        return _EXPORT
    if tuple(context.platforms or module.platforms) != ("cpu",):
        return f"it runs on the CPU only, and this program is for {', '.join(module.platforms)}"
    axes = module.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):
        sizes = [size for name, size in axes.mesh.shape.items() if name not in axes.manual_axes]
    else:
        sizes = [getattr(axes, "num_devices", 1)]
    return _SHARDED if any(size > 1 for size in sizes) else None


def is_worth_a_call(spec: Spec, inputs: Arrays, taped: bool) -> bool:
    """Whether the kernel beats the scan on these shapes. A tape ties both passes to the kernel."""
    x = inputs["x"]
    if x.size == 0:
        return False
    if spec.required or taped or has_packed(inputs):  # The scan would unpack packed weights.
        return True
    weights = sum(array.size for name, array in inputs.items() if is_weight(name))
    return x.size > x.shape[-1] or weights > _INLINED_WEIGHTS
