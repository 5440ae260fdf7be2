"""The one place that decides what runs a layer."""

from typing import Any, Literal

import jax
import numpy as np

from jseq._src.backends.cpu.backend import CPU
from jseq._src.backends.cuda.backend import CUDA
from jseq._src.backends.interface import Backend, Job, Spec
from jseq._src.backends.xla.autodiff import SCAN_OF_STEPS
from jseq._src.backends.xla.taped_scan import SCAN
from jseq._src.core import checks
from jseq._src.core.cells import Equations
from jseq._src.core.dtypes import arithmetic_dtype
from jseq._src.jax_utils import sharded_types

Implementation = Literal["xla", "native"] | None

BACKENDS = (CUDA, CPU, SCAN)
_NAMED = {None: BACKENDS, "native": BACKENDS[:-1], "xla": ()}
ONLY_STANDARD = "the GPU kernel has only the standard LSTM and GRU"


class Refusal(NotImplementedError):
    """A kernel was named, and cannot run. The argument is the reason."""

    def __str__(self) -> str:
        return (
            f"implementation='native' cannot run here: {self.args[0]}. Leave implementation out to "
            "fall back on the scan."
        )


def pick(job: Job) -> Backend:
    """The first back end that takes the job, in a program that is being lowered."""
    scan = SCAN_OF_STEPS if job.spec.steps else SCAN
    if 0 in (*job.members, *job.layer.first_x.shape):  # There is nothing for a kernel to do.
        return scan
    reason = f"there is no kernel for {' or '.join(job.platforms)}, only for CPUs and NVIDIA GPUs"
    for backend in job.spec.backends:
        if backend.platform is None:
            return scan
        if backend.platform in job.platforms:
            lacks = job.spec.steps and not backend.interprets and ONLY_STANDARD
            refusal = job.portable_because or lacks or backend.refuses(job)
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
    equations: Equations | None,
    reversed: tuple[bool, ...],
    arrays: tuple[Any, ...],
) -> Spec:
    """The spec of a call's layers. What the primitives cannot carry is left to the definition.

    `arrays` are the parameters, `x`, the two states, and any others.
    """
    spec = Spec(equations, reversed, backends)
    if not backends:
        return spec
    too_wide = equations and arithmetic_dtype(arrays[:4]) != np.float32
    if reason := "it has no float64" if too_wide else _with_pending_sums(arrays):
        if spec.named:
            raise Refusal(reason)
        return spec._replace(backends=())
    if equations is None:
        return spec
    # The products are traced at lowering, when the caller's default may no longer be in force.
    precision = equations.precision or jax.default_matmul_precision.value or "default"
    return spec._replace(equations=equations._replace(precision=checks.precision(precision)))


def _with_pending_sums(arrays: Any) -> str | None:
    leaves = [a for a in jax.tree.leaves(arrays) if isinstance(a, jax.Array)]
    if any(map(sharded_types.has_pending_sums, leaves)):
        return "it takes no array whose sharding is reduced or unreduced"
    return None
