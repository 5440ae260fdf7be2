"""Holds a newly compiled kernel to the scan, on a small input."""

import functools
import threading
from concurrent.futures import Future
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jseq._src.backends.cuda import passes
from jseq._src.backends.cuda.errors import Unavailable
from jseq._src.backends.cuda.kernel import Kernel
from jseq._src.backends.interface import Job, Wanted, selected
from jseq._src.backends.specs import CellSpec
from jseq._src.backends.xla.matmuls import planes_of, real_only
from jseq._src.backends.xla.taped_scan import SCAN
from jseq._src.core.cells import Equations, Weights
from jseq._src.core.dtypes import cast
from jseq._src.core.operands import Flags, Layer, Outputs

# Enough steps to use each slot of the messages with each tag, and to prefetch.
_STEPS, _INPUTS = 6, 8
# XLA launches a program directly at first, then records it as a CUDA graph, then replays that.
_CALLS = 3
# Of each result's norm: a few times what rounding the operands costs.
_TOLERANCES = {"float32": 5e-3, "float16": 1e-2, "bfloat16": 5e-2, "highest": 5e-5}


def check(compiled: passes.Compiled) -> None:
    kernel = compiled.kernel
    outcome: Future[float] = Future()

    def run() -> None:
        try:
            outcome.set_result(_largest_error(compiled))
        except Exception as failure:
            outcome.set_exception(failure)

    # A thread of its own is outside the trace, the mesh and the settings of the caller. An executor
    # would refuse work once the main thread has ended.
    threading.Thread(target=run).start()
    try:
        error = outcome.result()
    except jax.errors.JaxRuntimeError as failure:
        raise Unavailable(f"its trial run failed: {failure}") from None
    if not error < _TOLERANCES["highest" if kernel.plan.terms == 2 else kernel.dtype.name]:
        raise Unavailable(f"in its trial run it differs from the scan by {error:.1e}")


def _largest_error(compiled: passes.Compiled) -> float:
    kernel, device = compiled.kernel, compiled.gpu.device
    equations = Equations(kernel.kind, precision=lax.Precision.HIGHEST)
    spec = CellSpec(equations, (False, True)[: kernel.directions], ())

    def job(layer: Layer, wanted: Any) -> Job:
        return Job(spec, layer, (), jax.tree.map(lambda _: Wanted(), wanted), (device.platform,))

    def readable(outputs: Outputs, layer: Layer) -> Any:
        rows = outputs.tape if outputs.tape and kernel.taped else ()
        return *outputs[:2], [
            real_only(jnp.concatenate(planes_of(a), -1), layer.flags.mask) for a in rows
        ]

    # Autotuning the products would take several times as long as the rest of the check.
    @functools.partial(jax.jit, compiler_options={"xla_gpu_autotune_level": 0})
    def on_both(layer: Layer, cotangents: Outputs) -> tuple[Any, Any]:
        wide = layer._replace(x=cast(layer.x, np.float32))
        wanted: Any = cotangents._replace(tape=(Wanted(),) * kernel.directions)
        outputs = SCAN.forward(job(wide, wanted), wide)
        if not kernel.plan.backward:
            actual = passes.forward(compiled, job(layer, wanted), layer)
            return readable(actual, layer), readable(outputs, layer)
        wanted, given = layer._replace(flags=Flags()), (outputs.tape, cotangents)
        return (
            selected(wanted, passes.backward(compiled, job(layer, wanted), layer, *given)),
            selected(wanted, SCAN.backward(job(wide, wanted), wide, *given)),
        )

    def error(actual: np.ndarray, expected: np.ndarray) -> Any:
        return np.linalg.norm(actual.astype(np.float32) - expected) / np.linalg.norm(expected)

    # Each call has its own input, so that what an earlier one left in a buffer cannot pass.
    problems = (jax.device_put(_problem(kernel, seed), device) for seed in range(_CALLS))
    errors = [jax.tree.map(error, *jax.device_get(on_both(*problem))) for problem in problems]
    return float(np.max(jax.tree.leaves(errors)))


def _problem(kernel: Kernel, seed: int) -> tuple[Layer, Outputs]:
    """A whole team's rows and part of another's, and cotangents."""
    rng, kind = np.random.default_rng(seed), kernel.kind
    rows, hidden, directions = kernel.plan.rows + 3, kernel.plan.hidden, kernel.directions

    def normal(*shape: int, scale: float = 0.5, dtype: Any = kernel.dtype) -> np.ndarray:
        return (scale * rng.standard_normal(shape, np.float32)).astype(dtype)

    def state() -> tuple[np.ndarray, ...]:
        return tuple(normal(directions, rows, hidden, dtype=np.float32) for _ in kind.state)

    cells = tuple(
        Weights(
            normal(_INPUTS, kind.gates * hidden),
            normal(hidden, kind.gates * hidden, scale=hidden**-0.5),
            normal(kind.gates * hidden),
            None if kind.adds_products else normal(hidden),
        )
        for _ in range(directions)
    )
    flags = Flags(rng.random((_STEPS, rows)) < 0.8, rng.random((_STEPS, rows)) < 0.15)
    layer = Layer(
        cells, normal(_STEPS, rows, _INPUTS), state(), flags if kernel.flagged else Flags()
    )
    return layer, Outputs(normal(_STEPS, rows, directions * hidden), state())
