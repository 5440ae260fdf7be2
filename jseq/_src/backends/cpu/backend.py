"""The CPU kernel as a back end. csrc/ffi.cc reads the operands in the order given here."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jseq._src.backends import library
from jseq._src.backends.cpu.compiler import passes
from jseq._src.backends.cpu.cost import beats_the_scan, interpreting_pays, is_quantized, uses_packed
from jseq._src.backends.interface import Backend, Job, gradient_types, selected
from jseq._src.backends.library import pair
from jseq._src.core import checks, dtypes
from jseq._src.core.cells import Weights
from jseq._src.core.operands import Layer, Outputs, StepLayer, Tape
from jseq._src.rowir.obstacles import Unsupported

# Compiled programs outlive a release, so any change to a handler's operands needs new names.
FORWARD, BACKWARD, REPLAY = "jseq_forward_cpu4", "jseq_backward_cpu4", "jseq_replay_cpu4"
FORWARD_INT8 = "jseq_forward_int8_cpu2"
library.register(FORWARD_INT8, "cpu", {"execute": "jseq_forward_int8"})
library.register(FORWARD, "cpu", {"execute": "jseq_forward"})
library.register(BACKWARD, "cpu", {"execute": "jseq_backward"})
library.register(REPLAY, "cpu", {"execute": "jseq_replay"})


SLOWER = "the scan is faster"


class Interpreter(Backend):
    """Runs any traced step, as bytecode."""

    platform = "cpu"

    def refuses(self, job: Job) -> str | None:
        if obstacles := passes.obstacles(job):
            return f"in the step's derivative, {Unsupported(*obstacles)}"
        return _missing(job) or (None if job.is_named or interpreting_pays(job) else SLOWER)

    def forward(self, job: Job, layer: StepLayer) -> Outputs:
        return passes.forward(job, layer)

    def backward(self, job: Job, layer: StepLayer, tape: Any, cotangents: Outputs) -> StepLayer:
        return passes.backward(job, layer, tape, cotangents)


INTERPRETER = Interpreter()


class Cpu(Backend):
    """The tuned code of the standard cells."""

    platform = "cpu"
    for_traced_steps = INTERPRETER

    def refuses(self, job: Job) -> str | None:
        return _missing(job) or (None if job.is_named or beats_the_scan(job) else SLOWER)

    def forward(self, job: Job, layer: Layer) -> Outputs:
        types = job.spec.output_types(layer, job.members)
        # The kernel always writes the final state, and records both directions or neither.
        y = job.wanted.y and types.y.update(dtype=_dtype_for(layer.x))
        tapes = tuple(types.tape or ()) if job.is_taped else ()
        results = [y, *pair(types.state), *pair(tape.gates for tape in tapes)]
        target = FORWARD_INT8 if is_quantized(job) else FORWARD
        y, h, c, *gates = _call(target, job, layer, [], results)
        # XLA drops this call unless another back end, or another program, is to read the tape.
        states = tapes and _call(REPLAY, job, layer, gates, [*pair(t.states for t in tapes)])
        tape = tuple(map(Tape, gates, pair(states)))[: len(layer.cells)]
        return Outputs(y, (h, c)[: len(layer.state)], tape)

    def backward(self, job: Job, layer: Layer, tape: Any, cotangents: Outputs) -> Layer:
        types = selected(job.wanted, gradient_types(layer, job.members))
        cells, x, state, *_, reset_state = jax.tree.map(_in_float32, types)
        rank = len(job.members)
        if x:  # The directions run side by side, so each writes its own part.
            x = x.update(shape=(*job.members, len(cells), *x.shape[rank:]))
        dy = dtypes.cast(cotangents.y, _dtype_for(layer.x))
        more = [*pair(part.gates for part in tape), dy, *pair(cotangents.state)]
        results = [x, *pair(state), *_flat(cells), *pair(reset_state or ())]
        dx, dh, dc, *leaves = _call(BACKWARD, job, layer, more, results)
        if x:
            parts = jnp.unstack(dx, axis=rank)
            dx = sum(parts[1:], parts[0])
        d_cells = tuple(Weights(*leaves[4 * d : 4 * d + 4]) for d in range(len(cells)))
        d_reset = reset_state and tuple(leaves[-2:])[: len(state)]
        return Layer(d_cells, dx, (dh, dc)[: len(state)], reset_state=d_reset)


CPU = Cpu()


def instruction_set() -> str:
    """The one that the kernel runs on. Raises if the environment's settings are wrong."""
    if mistake := library.text("jseq_settings_error"):
        raise ValueError(mistake)
    return library.text("jseq_isa")


def _missing(job: Job) -> str | None:
    if not (missing := library.load().missing):
        instruction_set()
    elif not job.is_named:
        _warn_once(missing)
    return missing


@functools.cache
def _warn_once(missing: str) -> None:
    checks.warn(f"jseq runs its scan, since {missing}. That gives the same results, more slowly.")


def _dtype_for(array: Any) -> np.dtype:
    """The dtype in which the kernel takes an array."""
    return array.dtype if array.dtype in dtypes.HALF else np.dtype(np.float32)


def _in_float32(array: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, np.float32)


def _flat(cells: tuple[Weights, ...]) -> list[Any]:
    return [leaf for cell in cells for leaf in cell[:4]]


def _call(target: str, job: Job, layer: Layer, more: list[Any], results: list[Any]) -> Any:
    cells, packed = layer.cells, uses_packed(job)
    if layer.packed and packed:
        cells = tuple(Weights(*p[:2], *c[2:]) for p, c in zip(layer.packed, cells, strict=True))
    cells, x = jax.tree.map(lambda a: a.astype(_dtype_for(a)), (cells, layer.x))
    if layer.packed and target == FORWARD_INT8:
        pairs = zip(layer.packed, cells, strict=True)
        cells = tuple(Weights(p[0].integers, p[1].integers, *c[2:]) for p, c in pairs)
        matrices = [matrix for p in layer.packed for matrix in p[:2]]
        more = [a for m in matrices for a in (m.columns, m.offsets, m.products, m.rows)]
        packed = True
    operands = [x, *layer.flags, *pair(layer.state), *_flat(cells)]
    operands += [*pair(layer.reset_state or ()), *more]
    return library.ffi_call(
        target,
        operands,
        results,
        cell=job.spec.equations.kind.name,
        rank=np.int32(len(job.members)),
        directions=np.int32(len(cells)),
        reverse=job.spec.reversed[0],
        packed=packed,
    )
