"""Sizes a loop's chunks, so that it needs no more than twice the scan's memory and 64 MiB."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

import jax
from jax import Array

from jseq._src.core.checks import Shape
from jseq._src.jax_utils import jaxprs, sharded_types
from jseq._src.jax_utils.jaxpr_types import Atom, Body
from jseq._src.loops.chunks import Chunks
from jseq._src.loops.loop import Loop
from jseq._src.loops.stages import Stages

# What a chunk's widest value may take, in elements: about half of a core's share of the L3 cache.
_CACHED_ELEMENTS = 1 << 19
# What a chunk may take in all, in bytes. There may be two sizes of chunk, and XLA's copies.
SPARE_BYTES = 16 << 20
# A gradient replays a state that is this many times what a step takes in.
_MATRIX_STATE = 4
NORMAL_DRAW = "erf_inv"  # With its hashes, it costs a gradient far more to repeat than to keep.


def for_inference(stages: Stages, copied: int) -> Chunks:
    """`copied` is the bytes of xs and ys that the kernel takes in another form, for each step."""
    whole, each, most = stages.whole, _stacked(stages, copied), _cached_steps(stages)
    if min(most, _steps_within(SPARE_BYTES, each)) < whole.length:
        each += _bytes((*whole.xs, *whole.ys))  # A chunk has its own copy of them.
    return Chunks(min(most, _steps_within(SPARE_BYTES, each)))


def for_training(
    stages: Stages, copied: int, tape: int, moving: Sequence[bool], is_checkpointed: bool
) -> tuple[Chunks, bool]:
    """The chunks, and whether they keep within the bound."""
    core, steps, most = stages.core, stages.whole.length, _cached_steps(stages)
    state, xs = ([var.aval.shape for var in part] for part in (core.carry, core.xs))
    replays = is_checkpointed or has_matrix_state(state, xs, steps)
    chunks = Chunks(min(most, math.isqrt(steps)), True) if replays else Chunks(most)
    # What is stacked has a cotangent too, and a chunk keeps its own copy of its xs.
    kept = tape + 2 * _stacked(stages, copied) + (most < steps) * _bytes(core.xs)
    carry = _bytes(stages.whole.carry)
    cut = _bytes(itertools.compress(stages.whole.xs, stages.whole.cut(moving)[2]))

    def bytes_of(chunks: Chunks) -> int:
        held = steps // chunks.most * carry + chunks.most * kept if chunks.replays else steps * kept
        # XLA may copy the differentiated xs whole to cut them up, or their gradient to join it.
        return held + (steps * cut if chunks.most < steps else 0)

    if bytes_of(chunks) <= 2 * SPARE_BYTES:
        return chunks, True
    on_scan = _residual_bytes(stages.whole, moving)
    allowed = 2 * on_scan + 2 * SPARE_BYTES
    if bytes_of(chunks) > allowed:
        least = math.isqrt(steps * carry // kept)  # at which the two terms are equal
        chunks = Chunks(max(least, _steps_within(SPARE_BYTES, kept)), True)
    return chunks, bytes_of(chunks) <= allowed


def may_keep_carry(loop: Loop, moving: Sequence[bool]) -> bool:
    """Whether a gradient that keeps each step's carry and normal draws is within the bound."""
    excess = loop.length * (_bytes(loop.carry) + _drawn_bytes(loop.body)) - SPARE_BYTES
    residuals = functools.partial(_residual_bytes, loop, moving)
    return excess <= 0 or excess <= 2 * sharded_types.within_shard_map_of(
        loop.operand_types, residuals
    )


def _drawn_bytes(body: Body) -> int:
    return sum(
        _bytes(one.outvars)
        if one.primitive.name == NORMAL_DRAW
        else one.params.get("length", 1) * sum(map(_drawn_bytes, jaxprs.bodies_of(one)))
        for one in body.eqns
    )


def has_matrix_state(state: Sequence[Shape], xs: Sequence[Shape], steps: int) -> bool:
    """Whether a gradient should keep only some of the states, and replay the rest."""
    held, given = (sum(map(math.prod, shapes)) for shapes in (state, xs))
    is_matrix = max(map(len, state), default=0) > max([1, *map(len, xs)])
    return is_matrix and held >= _MATRIX_STATE * given and held * steps > _CACHED_ELEMENTS


def _cached_steps(stages: Stages) -> int:
    """Values that are wider than the state are made a few steps at a time, to stay in the cache."""
    widest = max((var.aval.size for loop in stages.others for var in loop.varying), default=1)
    if widest <= sum(var.aval.size for var in stages.core.carry):
        return stages.whole.length
    return _steps_within(_CACHED_ELEMENTS, widest)


def _steps_within(room: int, each: int) -> int:
    return max(room // max(each, 1), 1)


def _stacked(stages: Stages, copied: int) -> int:
    """The bytes of each step that are held for all the steps of a chunk."""
    handed = {var for loop in (stages.core, *stages.others) for var in loop.ys}
    mapped = (loop for loop in stages.others if not loop.carry)
    made = (_bytes([var]) for loop in mapped for var in _made_in(loop))
    # XLA fuses most of a stage, and needs about two of its values at a time.
    inner = 2 * max(made, default=0)
    return copied + _bytes(handed - jaxprs.variables_in(stages.whole.ys)) + inner


def _made_in(loop: Loop) -> Iterator[Atom]:
    """The values of each step, with those inside its calls and loops."""
    yield from loop.varying.difference(loop.xs)
    for equation in loop.body.eqns:
        for body in () if loop.varying.isdisjoint(equation.outvars) else jaxprs.bodies_of(equation):
            yield from (var for one in jaxprs.equations_in(body) for var in one.outvars)


def _residual_bytes(loop: Loop, moving: Sequence[bool]) -> int:
    """What the scan's gradient keeps, beyond its operands."""

    def forward(*operands: Array) -> object:
        def scan(*some: Array) -> list[Array]:
            return loop.scanned(jaxprs.merged(moving, some, operands))

        return jax.vjp(scan, *itertools.compress(operands, moving))[1]

    jaxpr = jaxprs.opened(jax.make_jaxpr(forward)(*loop.operand_types))
    return _bytes(jaxprs.variables_in(jaxpr.outvars).difference(jaxpr.invars))


def _bytes(variables: Iterable[Atom]) -> int:
    return sum(var.aval.size * var.aval.dtype.itemsize for var in variables)
