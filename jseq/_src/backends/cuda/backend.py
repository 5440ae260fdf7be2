"""The kernel for NVIDIA GPUs as a back end."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax

from jseq._src.backends.cuda import check, driver, gpu, passes
from jseq._src.backends.cuda.errors import Unavailable
from jseq._src.backends.cuda.gpu import Gpu
from jseq._src.backends.cuda.kernel import Kernel, first_that_fits
from jseq._src.backends.cuda.plan import Limits, Plan, Task, ranked
from jseq._src.backends.interface import Backend, Job
from jseq._src.core import dtypes
from jseq._src.core.cells import CellKind
from jseq._src.core.operands import Layer, Outputs


@dataclasses.dataclass(frozen=True, eq=False)
class Cuda(Backend):
    """Tests and benchmarks make others, with an emulated GPU or with a plan of their choice."""

    platform: str = "cuda"
    find_gpu: Callable[[], Gpu] = gpu.find
    planner: Callable[[Task, Limits], list[Plan]] = ranked
    # Until the kernel has passed on a real GPU, it runs only when named, and each compiled kernel
    # is first checked against the scan.
    proven: bool = False

    def refuses(self, job: Job) -> str | None:
        if not job.is_named and not self.proven:
            return "it has not yet passed on a real GPU"
        if not job.is_named and job.steps == 1:
            return "the scan is faster"
        if job.layer.reset_state is not None:
            return "it resets only to zeros, and has no reset_state"
        try:
            self._compiled(job)
        except Unavailable as reason:
            return str(reason)
        return None

    def forward(self, job: Job, layer: Layer) -> Outputs:
        return passes.forward(self._compiled(job), job, layer)

    def backward(self, job: Job, layer: Layer, tape: Any, cotangents: Outputs) -> Layer:
        return passes.backward(self._compiled(job), job, layer, tape, cotangents)

    def _compiled(self, job: Job) -> passes.Compiled:
        kind, directions = job.spec.equations.kind, len(job.spec.reversed)
        dtype = job.layer.x.dtype if job.layer.x.dtype in dtypes.HALF else np.dtype(np.float32)
        terms = _terms(job.spec.equations.precision, dtype)
        cells = directions * math.prod(job.members)
        task = Task(kind.gates, job.hidden, terms, job.is_backward, job.rows, cells)
        flagged = bool(jax.tree.leaves(job.layer.flags))
        return _build(self, task, kind, directions, dtype, flagged, job.is_taped)


CUDA = Cuda()


def _terms(precision: Any, dtype: np.dtype) -> int:
    """One float16 term has the 11 bits of TF32, which is what XLA gives below "highest"."""
    levels = precision if type(precision) is tuple else (precision,)
    if not all(isinstance(level, lax.Precision) for level in levels):
        raise Unavailable(f"it has the precisions 'default' and 'highest', but not {precision}")
    return 2 if lax.Precision.HIGHEST in levels and dtype == np.float32 else 1


@functools.lru_cache(maxsize=64)  # `refuses` builds the kernel that the pass then launches.
def _build(backend: Cuda, task: Task, kind: CellKind, *settings: Any) -> passes.Compiled:
    """Plans, compiles and checks a kernel. `settings` are the fields of `Kernel` after its plan."""
    device = backend.find_gpu()
    if not (plans := backend.planner(task, device.limits)):
        precision = " with precision='highest'" * (task.terms == 2)
        raise Unavailable(
            f"a layer of {task.hidden} units{precision} is too wide for the registers of the "
            f"{device.limits.name}"
        )
    kernels = [Kernel(kind, plan, *settings) for plan in plans]
    kernel, cubin = first_that_fits(kernels, device.compile)
    compiled = passes.Compiled(device, kernel, cubin.image)
    if fault := _fault_of(compiled, backend.proven):
        raise Unavailable(fault)
    return compiled


@functools.cache
def _fault_of(compiled: passes.Compiled, proven: bool) -> str | None:
    try:
        # A cubin that the driver rejects must give the scan now, and not an error when it is run.
        ordinal = compiled.gpu.device.local_hardware_id
        with driver.loaded(ordinal, compiled.image, compiled.kernel.plan.shared_bytes):
            pass
        if not proven:
            check.check(compiled)
    except Unavailable as reason:
        return str(reason)
    return None
