"""jseq's own scans as machine code, and the back end that this makes for the smallest cells."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import partial_eval as pe

from jseq._src.backends.interface import Backend, Job, selected
from jseq._src.backends.machine import linker
from jseq._src.backends.machine.program import MachineLoop
from jseq._src.backends.specs import StepSpec
from jseq._src.backends.xla.step_scan import STEP_SCAN
from jseq._src.backends.xla.taped_scan import SCAN
from jseq._src.core import requests
from jseq._src.core.cells import GATE_PLANES
from jseq._src.core.operands import Operands, Outputs
from jseq._src.core.requests import Ask, Way
from jseq._src.jax_utils import jaxprs
from jseq._src.jax_utils.jaxpr_types import Equation

# The kernel pads a row's units to a vector, whereas machine code has a row in each lane.
_FEW_RECURRENT_WEIGHTS = 64  # as an LSTM of 4 units has, or a plain RNN of 8
_FEW_WEIGHTS = 256  # in both matrices
_FEW_WEIGHTS_OF_A_VARIANT = 96  # Its gradient repeats the forward pass.
_MANY_ROWS = 32
# The kernel gives each direction a thread.
_FEW_WEIGHTS_OF_EACH_DIRECTION, _ROWS_FOR_TWO_DIRECTIONS = 64, 4
_LEAST_SLOTS = 4096  # steps times rows, below which the gain does not repay compiling
# For a call's sequences and tape, of which machine code needs further copies. From about 32 MiB of
# those in a whole program, XLA takes fresh pages on every call.
MOST_BYTES = 8 << 20


def with_compiled_loops(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, for a program that is being lowered for one CPU."""
    with requests.asking(Way.MACHINE_CODE):
        program, captured = jaxprs.traced(function, *arguments)
    jaxpr: Any = program.jaxpr
    # XLA could not drop a result from a loop that is compiled already.
    jaxpr, _ = pe.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)
    return jaxprs.Traced(jaxpr, program.results)(captured, *arguments, apply=_compiling)


def _compiling(equation: Equation, operands: list[Array]) -> Sequence[Array]:
    if jaxprs.name_of(equation) in jaxprs.CALLS:
        return jaxprs.evaluated(jaxprs.body_of(equation), operands, _compiling)
    if branch := jaxprs.branch_for("cpu", equation):
        return jaxprs.evaluated(branch, operands[1:], _compiling)
    if equation.primitive.name != "scan":
        return jaxprs.bind(equation, operands)
    with requests.passing_over_failure(Ask.FASTEST):
        loop = MachineLoop(equation.params, MOST_BYTES)
        return loop(list(map(jnp.asarray, operands)), [var.aval for var in equation.outvars])
    return equation.primitive.bind(*operands, **requests.on_loop(equation.params, Way.SCAN))


class MachineCode(Backend):
    """A scan back end with its loops compiled, so it has that one's laws and its tape."""

    platform = "cpu"

    def __init__(self, scan: Backend) -> None:
        self._scan = scan

    @property
    def for_traced_steps(self) -> Backend:
        return _FOR_VARIANTS

    def refuses(self, job: Job) -> str | None:
        if not job.spec.equations:
            return "a step of your own gets machine code as a fused scan"
        if any(a.dtype not in (np.float32, bool) for a in jax.tree.leaves(job.layer)):
            return "a built-in cell gets machine code only in float32"
        if not isinstance(job.spec.equations.precision, lax.Precision | tuple):
            return "machine code takes no algorithm for a product"
        return linker.missing() if job.is_named or _pays(job) else "the kernel is faster"

    def forward(self, job: Job, layer: Operands) -> Outputs:
        return self._run(self._scan.forward, job, layer)

    def backward(self, job: Job, layer: Operands, tape: Any, cotangents: Outputs) -> Any:
        return self._run(self._scan.backward, job, layer, tape, cotangents)

    def _run(self, one_pass: Callable[..., Any], job: Job, *operands: Any) -> Any:
        return with_compiled_loops(lambda *a: selected(job.wanted, one_pass(job, *a)), *operands)


MACHINE_CODE, _FOR_VARIANTS = MachineCode(SCAN), MachineCode(STEP_SCAN)


def _pays(job: Job) -> bool:
    """Whether it beats the kernel. The two passes of a gradient get the same answer."""
    if job.layer.flags.mask is not None:  # The kernel skips masked steps, however many they are.
        return False
    is_variant = isinstance(job.spec, StepSpec)
    cell = job.layer.cells[0][1] if is_variant else job.layer.cells[0]
    inputs, (width, units) = cell.kernel.shape[-2], cell.recurrent_kernel.shape[-2:]
    directions, axes = len(job.spec.reversed), (*job.members, *job.batch)
    rows, abreast = math.prod(axes), max(axes, default=1)  # Only one axis goes along the lanes.
    if abreast < min(rows, _MANY_ROWS) or (directions > 1 and rows < _ROWS_FOR_TWO_DIRECTIONS):
        return False
    planes = 1 + job.is_taped * (GATE_PLANES + len(job.layer.state))
    floats = inputs + directions * planes * units // job.spec.equations.kind.gates
    most = _FEW_WEIGHTS_OF_A_VARIANT if is_variant else _FEW_WEIGHTS
    return (
        width * units <= _FEW_RECURRENT_WEIGHTS
        and (inputs + width) * units <= (_FEW_WEIGHTS_OF_EACH_DIRECTION if directions > 1 else most)
        and _LEAST_SLOTS <= job.steps * rows <= MOST_BYTES / (4 * floats)
    )
