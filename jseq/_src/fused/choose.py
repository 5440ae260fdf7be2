"""The one place that decides what runs a layer."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jseq._src import checks
from jseq._src.cells import Equations
from jseq._src.fused.backend import SHARDED, Backend, Job, Spec
from jseq._src.fused.cpu.backend import CPU
from jseq._src.fused.cuda.backend import CUDA
from jseq._src.fused.portable import SCAN
from jseq._src.params import Layout

BACKENDS = (CUDA, CPU, SCAN)
_NAMED = {None: BACKENDS, "native": BACKENDS[:-1], "xla": ()}


class Refusal(NotImplementedError):
    """A kernel was named, and cannot run. The argument is the reason."""

    def __str__(self) -> str:
        return (
            f"implementation='native' cannot run here: {self.args[0]}. Leave implementation out to "
            "fall back on the scan."
        )


def pick(job: Job) -> Backend:
    """The first back end that takes the job, in a program that is being lowered."""
    if 0 in (*job.members, *job.layer.x.shape):  # There is nothing for a kernel to do.
        return SCAN
    reason = f"there is no kernel for {' or '.join(job.platforms)}, only for CPUs and NVIDIA GPUs"
    for backend in job.spec.backends:
        if backend.platform in (None, *job.platforms):
            refusal = (backend.platform and job.portable_because) or backend.refuses(job)
            if not refusal:
                return backend
            reason = refusal
    raise Refusal(reason)


def backends_named(implementation: Any) -> tuple[Backend, ...]:
    if isinstance(implementation, Backend):  # How tests and benchmarks name one.
        return (implementation,)
    implementation = checks.static("implementation", implementation)
    if not isinstance(implementation, str | None) or implementation not in _NAMED:
        raise ValueError(f"implementation must be None, 'xla' or 'native', got {implementation!r}.")
    return _NAMED[implementation]


def spec_for(
    backends: tuple[Backend, ...],
    equations: Equations,
    reversed: tuple[bool, ...],
    layout: Layout,
    recurrent_dropout: bool,
    dtype: np.dtype,
    arrays: tuple[Any, ...],
) -> Spec:
    """The spec of a call's layers. What the primitives cannot carry is left to the definition.

    `dtype` is that of the arithmetic. `arrays` are the parameters, `x`, and any others.
    """
    spec = Spec(equations, reversed, backends)
    if not backends:
        return spec
    reason = _beyond_the_tape(equations, layout, recurrent_dropout, dtype)
    if reason := reason or _explicitly_sharded(*arrays):
        if spec.named:
            raise Refusal(reason)
        return spec._replace(backends=())
    # The products are traced at lowering, when the caller's default may no longer be in force.
    precision = equations.precision or jax.default_matmul_precision.value or "default"
    return spec._replace(equations=Equations(equations.kind, precision=checks.precision(precision)))


def _beyond_the_tape(eq: Equations, layout: Layout, dropout: bool, dtype: np.dtype) -> str | None:
    lacking = {
        "float64": dtype != np.float32,
        layout.extra: layout.extra,
        "GRU with reset_after=False": not eq.reset_after,
        "activation other than jnp.tanh": eq.activation is not jnp.tanh,
        "gate_activation other than jax.nn.sigmoid": eq.gate_activation is not jax.nn.sigmoid,
        "recurrent_dropout": dropout,
    }
    return next((f"it has no {name}" for name, used in lacking.items() if used), None)


def _explicitly_sharded(params: Any, x: Any, *others: Any) -> str | None:
    def shardings(tree: Any) -> list[Any]:
        return [jax.typeof(a).sharding for a in jax.tree.leaves(tree) if isinstance(a, jax.Array)]

    def is_split(tree: Any) -> bool:
        return any(any(sharding.spec) for sharding in shardings(tree))

    meshes = [jax.sharding.get_abstract_mesh(), *(s.mesh for s in shardings((params, x, others)))]
    if any(mesh.shape[axis] > 1 for mesh in meshes for axis in mesh.explicit_axes):
        return SHARDED
    # On an explicit mesh of one device a kernel can run, but its results are typed as x is.
    return SHARDED if is_split(params) or (is_split(others) and not is_split(x)) else None
