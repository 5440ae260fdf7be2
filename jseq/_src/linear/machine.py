"""The linear recurrence as machine code, for a state that fits the CPU's registers."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from jseq._src.backends.machine import linker
from jseq._src.dispatch.machine_code import MOST_BYTES, with_compiled_loops
from jseq._src.dispatch.notes import Target
from jseq._src.linear import sequential
from jseq._src.linear.chain import Chain, Order

# Elements in a step. Beyond a block of rows, threads would share cache lines at most other sizes.
_SIZES = (*range(1, 65), 128, 256, 512)
_LEAST_STEPS = 64  # XLA may fuse a shorter loop with its neighbours.


def runs(chain: Chain, target: Target) -> bool:
    """Whether a chain of these types gets machine code."""
    is_free = target.is_one_device and not target.why_plain
    return is_free and _pays(chain) and not linker.missing()


def _pays(chain: Chain) -> bool:
    (steps, *state), dtype = chain.b.shape, chain.b.dtype
    # Splitting complex numbers into their parts, or widening `a`, takes longer than the loop.
    is_as_it_lies = dtype.kind == "f" and chain.decay.a.dtype == dtype
    fits = chain.b.size * dtype.itemsize <= MOST_BYTES  # It cannot write `h` over `b`.
    return is_as_it_lies and fits and steps >= _LEAST_STEPS and math.prod(state) in _SIZES


def solve(chain: Chain, order: Order) -> Array:
    shape = chain.b.shape

    def flat(array: Array) -> Array:  # One axis fills the lanes, and needs no transpose.
        return jnp.broadcast_to(array, (len(array), *shape[1:])).reshape(len(array), -1)

    h = with_compiled_loops(lambda a: sequential.solve_by_scan(a, order), jax.tree.map(flat, chain))
    return h.reshape(shape)
