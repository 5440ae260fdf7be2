"""The one place that decides what runs a layer."""

from typing import Any, Literal

import jax
import numpy as np

from jseq._src.backends.cpu.backend import CPU
from jseq._src.backends.cuda.backend import CUDA
from jseq._src.backends.interface import Backend, Job, are_named
from jseq._src.backends.specs import CellSpec, StepSpec
from jseq._src.backends.xla.step_scan import STEP_SCAN
from jseq._src.backends.xla.taped_scan import SCAN
from jseq._src.core import checks
from jseq._src.core.cells import Equations
from jseq._src.core.dtypes import arithmetic_dtype
from jseq._src.dispatch.machine_code import MACHINE_CODE
from jseq._src.jax_utils import onnx_tracing, sharded_types

Implementation = Literal["xla", "native"] | None

BACKENDS = (CUDA, MACHINE_CODE, CPU, SCAN)
_NAMED = {None: BACKENDS, "native": (CUDA, CPU), "xla": ()}
_SCANS = {CellSpec: SCAN, StepSpec: STEP_SCAN}


class Refusal(NotImplementedError):
    """A kernel was named, and cannot run. The argument is the reason."""

    def __str__(self) -> str:
        return (
            f"implementation='native' cannot run here: {self.args[0]}. Leave implementation out to "
            "fall back on the scan."
        )


def pick(job: Job) -> Backend:
    """The first back end that takes the job, in a program that is being lowered."""
    backend, reason = verdict(job)
    if backend is None:
        raise Refusal(reason)
    return backend


def verdict(job: Job) -> tuple[Backend | None, str]:
    """The back end that runs a job, if any does, and why it is not a kernel."""
    if 0 in (*job.members, *job.layer.first_x.shape):
        return scan_for(job), "there is nothing for a kernel to do"
    reason = f"no kernel runs this layer on {' or '.join(job.platforms)}"
    for backend in job.spec.backends:
        if backend.platform is None:
            return backend, reason
        if backend.platform in job.platforms:
            if not (refusal := job.portable_because or backend.refuses(job)):
                return backend, ""
            reason = refusal
    return None, reason


def scan_for(job: Job) -> Any:
    return _SCANS[type(job.spec)]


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
    arrays: tuple[Any, ...],
) -> CellSpec:
    """The spec of a call. `arrays` are the parameters, `x`, the two states, and any others."""
    if arithmetic_dtype(arrays[:4]) != np.float32:
        backends = _none_of(backends, "it has no float64")
    if backends := able_to_take(backends, arrays):
        # The products are traced at lowering, when the caller's default may no longer be in force.
        precision = equations.precision or jax.default_matmul_precision.value or "default"
        equations = equations._replace(precision=checks.precision(precision))
    return CellSpec(equations, reversed, backends)


def able_to_take(backends: tuple[Backend, ...], arrays: Any) -> tuple[Backend, ...]:
    """`backends`, or none if the primitives cannot carry the arrays."""
    if onnx_tracing.is_active():
        return _none_of(backends, onnx_tracing.REASON)
    leaves = [a for a in jax.tree.leaves(arrays) if isinstance(a, jax.Array)]
    if any(map(sharded_types.has_pending_sums, leaves)):
        return _none_of(backends, "it takes no array whose sharding is reduced or unreduced")
    return backends


def _none_of(backends: tuple[Backend, ...], reason: str) -> tuple[()]:
    if backends and are_named(backends):
        raise Refusal(reason)
    return ()
