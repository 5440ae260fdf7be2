"""minGRU and the LRU, as Flax modules over `jseq.linear_recurrence`.

Both take `x [T, *batch, I]` and return `(y, state)`, and pass on `lengths`, `mask`, `resets`,
`reset_state`, `batch_first` and `reverse`. notebooks/4_long_memory.ipynb trains them.

>>> x = jnp.ones((20, 3, 4))
>>> [layer(4, 8, rngs=nnx.Rngs(0))(x, lengths=[20, 5, 9])[0].shape for layer in (MinGRU, LRU)]
[(20, 3, 8), (20, 3, 8)]
"""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

import jseq


def _spans(rngs: nnx.Rngs, size: int, memory: float) -> Array:
    """For how many steps each unit remembers at first."""
    return jax.random.uniform(rngs.params(), (size,), minval=2, maxval=memory)


class MinGRU(nnx.Module):
    """`h = (1 - z)*h + z*candidate`: a GRU whose gate and candidate see only the input."""

    def __init__(self, input_size: int, hidden_size: int, *, memory: float = 10, rngs: nnx.Rngs):
        self.gate = nnx.Linear(input_size, hidden_size, rngs=rngs)
        self.gate.bias[...] = -jnp.log(_spans(rngs, hidden_size, memory) - 1)
        self.candidate = nnx.Linear(input_size, hidden_size, rngs=rngs)

    def __call__(self, x: Array, state: Array | None = None, **options: Any) -> tuple[Array, Array]:
        z = jax.nn.sigmoid(self.gate(x))
        return jseq.linear_recurrence(1 - z, z * self.candidate(x), state, **options)


class LRU(nnx.Module):
    """The linear recurrent unit: each unit of a complex state turns and fades at its own rate."""

    def __init__(self, input_size: int, hidden_size: int, *, memory: float = 10, rngs: nnx.Rngs):
        self.log_fade = nnx.Param(-jnp.log(_spans(rngs, hidden_size, memory)))
        self.log_turn = nnx.Param(-jnp.log(_spans(rngs, hidden_size, memory)))
        # Real matrices, for the real and imaginary parts side by side.
        self.write = nnx.Linear(input_size, 2 * hidden_size, use_bias=False, rngs=rngs)
        self.read = nnx.Linear(2 * hidden_size, hidden_size, use_bias=False, rngs=rngs)

    def __call__(self, x: Array, state: Array | None = None, **options: Any) -> tuple[Array, Array]:
        fade, turn = jnp.exp(self.log_fade[...]), jnp.exp(self.log_turn[...])
        scale = jnp.sqrt(-jnp.expm1(-2 * fade))  # Keeps the state's variance that of the input.
        b = jax.lax.complex(*(scale * part for part in jnp.split(self.write(x), 2, axis=-1)))
        h, state = jseq.linear_recurrence(jnp.exp(-fade + 1j * turn), b, state, **options)
        return self.read(jnp.concatenate([h.real, h.imag], axis=-1)), state
