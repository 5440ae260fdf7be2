"""A layer's two passes on a GPU: XLA's products around one launch of the recurrence."""

import hashlib
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jseq._src.backends.cuda import fragments
from jseq._src.backends.cuda.gpu import Gpu
from jseq._src.backends.cuda.kernel import Kernel
from jseq._src.backends.cuda.plan import ceil_div
from jseq._src.backends.ensemble import over_members, spread
from jseq._src.backends.interface import Job
from jseq._src.backends.library import ffi_call, pair
from jseq._src.backends.xla.matmuls import Products
from jseq._src.core.cells import Sums, Weights
from jseq._src.core.operands import Flags, Layer, Outputs, Tape
from jseq._src.reference.directed import carried_steps


class Compiled(NamedTuple):
    gpu: Gpu
    kernel: Kernel
    image: bytes


def forward(compiled: Compiled, job: Job, layer: Layer) -> Outputs:
    """The operands and results are those of csrc/forward.cu."""
    kernel, members, directions = compiled.kernel, job.members, len(layer.cells)
    types = job.spec.output_types(layer, members)
    products = [_products(job).of_input(cell, layer.x) for cell in layer.cells]
    bias = jnp.stack([_biases(job, cell) for cell in layer.cells], len(members))
    state = [_or_zeros(leaf, types.state[0]) for leaf in layer.state]
    operands = [
        *pair([spread(product, members) for product in products]),
        *_packed(kernel, job, layer),
        bias,
        *pair(state),
        # In both cells |h| never exceeds 1 or the first state's largest entry.
        fragments.scale_for(state[0], (-1,), at_least=1),
        _flags(job, layer.flags),
    ]
    y = types.y.update(dtype=kernel.dtype)
    results = [y, *pair(types.state), *_tape_arrays(types.tape if kernel.taped else ())]
    y, h, c, *tapes = _launch(compiled, job, operands, results)
    return Outputs(y, (h, c)[: len(state)], tuple(map(Tape, tapes[:directions], tapes[2:])))


def backward(compiled: Compiled, job: Job, layer: Layer, tape: Any, cotangents: Outputs) -> Layer:
    """The operands and results are those of csrc/backward.cu."""
    kernel, kind, directions = compiled.kernel, compiled.kernel.kind, len(layer.cells)
    types = job.spec.output_types(layer, job.members)
    y = types.y.update(dtype=kernel.dtype)
    biases = (kind.gates + (not kind.adds_products)) * job.hidden
    operands = [
        *_tape_arrays(jax.tree.map(lambda rows: spread(rows, job.members), tape)),
        *_packed(kernel, job, layer),
        _or_zeros(cotangents.y, y),
        *pair([_or_zeros(leaf, types.state[0]) for leaf in cotangents.state]),
        _flags(job, layer.flags),
    ]
    sums = [y.update(shape=(*y.shape[:-1], kind.gates * job.hidden))] * directions
    results = [
        *pair(sums),
        *pair([] if kind.adds_products else sums),
        ShapeDtypeStruct((*job.members, directions, job.rows, biases), np.float32),
        *pair(types.state),
    ]
    *d_gates, d_bias, dh, dc = _launch(compiled, job, operands, results)
    d_sums = [Sums(d_gates[d], None if kind.adds_products else d_gates[2 + d]) for d in (0, 1)]
    grads = _products(job).gradients(job.wanted, layer, tape, d_sums[:directions])
    # The kernel has summed the biases' gradients over time already, and before rounding them.
    split = kind.gates * job.hidden
    cells = tuple(
        cell._replace(bias=total[..., :split], candidate_bias=total[..., split:])
        for cell, total in zip(grads.cells, jnp.unstack(d_bias.sum(-2), axis=-2), strict=True)
    )
    return Layer(cells, grads.x, (dh, dc)[: len(kind.state)])


def _products(job: Job) -> Products:
    return Products(job.spec.equations.in_half(job.layer.x.dtype), job.members)


def _tape_arrays(tapes: Any) -> list[Any]:
    return [*pair(tape.gates for tape in tapes), *pair(tape.states for tape in tapes)]


def _or_zeros(array: Array | None, like: ShapeDtypeStruct) -> Array:
    return jnp.broadcast_to(jnp.asarray(0 if array is None else array, like.dtype), like.shape)


def _biases(job: Job, cell: Weights) -> Array:
    kind = job.spec.equations.kind
    parts = [(cell.bias, kind.gates), (cell.candidate_bias, not kind.adds_products)]
    types = [ShapeDtypeStruct((*job.members, n * job.hidden), np.float32) for _, n in parts]
    return jnp.concatenate([_or_zeros(a, t) for (a, _), t in zip(parts, types, strict=True)], -1)


def _packed(kernel: Kernel, job: Job, layer: Layer) -> list[Array]:
    """Weights that the members share are packed once."""
    matrices = [cell.recurrent_kernel.astype(np.float32) for cell in layer.cells]
    stacked = jnp.stack(jnp.broadcast_arrays(*matrices), -3)
    packed = fragments.pack(kernel.plan, stacked.reshape(-1, *stacked.shape[-2:]))
    return [spread(a.reshape(*stacked.shape[:-2], -1), job.members) for a in packed]


def _flags(job: Job, flags: Flags) -> Any:
    """`[*members, T, *batch, D]`: 0 at a masked step, 1 at a cleared one, and otherwise 2."""

    def of_member(flags: Flags) -> Array:
        real = jnp.asarray(1 if flags.mask is None else flags.mask, np.uint8)
        carried = jnp.stack([jnp.asarray(carried_steps(flags, r)) for r in job.spec.reversed], -1)
        return real[..., None] + carried.astype(np.uint8)

    return over_members(of_member, job.members)(flags) if jax.tree.leaves(flags) else None


def _launch(compiled: Compiled, job: Job, operands: list[Any], results: list[Any]) -> list[Array]:
    (gpu, kernel, image), plan = compiled, compiled.kernel.plan
    jobs = math.prod(job.members) * kernel.directions * ceil_div(job.rows, plan.rows)
    teams = plan.teams(jobs, gpu.limits)
    scratch = ShapeDtypeStruct((plan.scratch_words(teams),), np.uint32)
    *values, _ = ffi_call(
        gpu.target,
        operands,
        [*results, scratch],
        image=image,
        key=np.frombuffer(hashlib.sha256(image).digest(), np.int64)[0],
        shared=np.int32(plan.shared_bytes),
        cluster=np.int32(plan.team * plan.clustered),
        grid=np.array([plan.team, teams], np.int32),
        cooperative=plan.cooperative,
        scalars=np.array([job.steps, job.rows, jobs, job.spec.reversed[0]], np.int32),
    )
    return values
