"""Two ways to train on a sequence whose activations do not fit in memory.

    python examples/long_sequences.py

Both cut time into chunks and pass the state on, which needs a network that runs forward only.

- Chunks under `jax.checkpoint` give the exact gradient. Only the state between chunks is kept, and
  each chunk is run a second time during the backward pass.
- Truncated backpropagation updates the weights after every chunk. The state crosses from chunk to
  chunk, and the gradient does not.

The task is an echo: to repeat the input of a few steps ago.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import jseq

DELAY = 4

Params = dict[str, Any]
State = tuple[jax.Array, jax.Array]

optimizer = optax.adam(1e-2)


class Sequences(NamedTuple):
    x: jax.Array  # [T, B, 1]
    targets: jax.Array  # [T, B]
    mask: jax.Array  # [T, B]


def echo_task(key: jax.Array, steps: int, batch: int) -> Sequences:
    signal = jax.random.normal(key, (DELAY + steps, batch))
    return Sequences(signal[DELAY:, :, None], signal[:steps], jnp.ones((steps, batch), bool))


def init_model(key: jax.Array, hidden_size: int) -> Params:
    lstm_key, head_key = jax.random.split(key)
    head = jax.random.normal(head_key, (hidden_size,)) / hidden_size**0.5
    return {"lstm": jseq.init_lstm(lstm_key, 1, hidden_size), "head": head}


def split_time(data: Sequences, chunk_size: int) -> Sequences:
    """`[T, ...]` to `[chunks, chunk_size, ...]`. The steps that fill the last chunk are masked."""

    def split(array: jax.Array) -> jax.Array:
        padding = [(0, -len(array) % chunk_size)] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array, padding).reshape(-1, chunk_size, *array.shape[1:])

    return jax.tree.map(split, data)


def squared_error(params: Params, state: State | None, data: Sequences) -> tuple[jax.Array, State]:
    """The error summed over real steps, and the state after them."""
    y, state = jseq.lstm(params["lstm"], data.x, state, mask=data.mask)
    errors = jnp.where(data.mask, y @ params["head"] - data.targets, 0)
    return jnp.sum(errors**2), state


def whole_loss(params: Params, data: Sequences) -> jax.Array:
    """The mean squared error in one call. Its gradient keeps the activations of every step."""
    return squared_error(params, None, data)[0] / data.mask.sum()


def checkpointed_loss(params: Params, data: Sequences, chunk_size: int) -> jax.Array:
    """Equals `whole_loss`, and its gradient keeps the activations of one chunk at a time."""

    @jax.checkpoint
    def run_chunk(state: State, chunk: Sequences) -> tuple[State, jax.Array]:
        error, state = squared_error(params, state, chunk)
        return state, error

    state = jseq.zero_state(params["lstm"], data.mask.shape[1:])
    _, errors = jax.lax.scan(run_chunk, state, split_time(data, chunk_size))
    return errors.sum() / data.mask.sum()


@functools.partial(jax.jit, static_argnames=("chunk_size", "optimizer"))
def train_truncated(
    params: Params,
    data: Sequences,
    chunk_size: int,
    optimizer: optax.GradientTransformation = optimizer,
) -> tuple[Params, jax.Array]:
    """One pass with an update per chunk. Returns the parameters and each chunk's loss."""

    def chunk_loss(params: Params, state: State, chunk: Sequences) -> tuple[jax.Array, State]:
        error, state = squared_error(params, state, chunk)
        return error / jnp.maximum(chunk.mask.sum(), 1), state

    def learn(carry: tuple, chunk: Sequences) -> tuple[tuple, jax.Array]:
        params, opt_state, state = carry
        # `state` enters as a constant, which is what cuts the gradient.
        (loss, state), grads = jax.value_and_grad(chunk_loss, has_aux=True)(params, state, chunk)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return (optax.apply_updates(params, updates), opt_state, state), loss

    carry = params, optimizer.init(params), jseq.zero_state(params["lstm"], data.mask.shape[1:])
    (params, _, _), losses = jax.lax.scan(learn, carry, split_time(data, chunk_size))
    return params, losses


def main(steps: int = 20_000) -> None:
    data = echo_task(jax.random.key(0), steps, batch=4)
    params = init_model(jax.random.key(1), hidden_size=32)

    print(f"The gradient through {steps:,} steps:")
    chunked = functools.partial(checkpointed_loss, chunk_size=200)
    for name, loss in (("in one call", whole_loss), ("in checkpointed chunks", chunked)):
        gradient = jax.jit(jax.grad(loss)).lower(params, data).compile()
        mebibytes = gradient.memory_analysis().temp_size_in_bytes / 2**20
        norm = optax.tree.norm(gradient(params, data))
        print(f"  {name:22}  norm {norm:.4f}, with {mebibytes:5.1f} MiB of temporaries")

    print("Truncated backpropagation, in chunks of 50 steps:")
    _, losses = train_truncated(params, data, chunk_size=50)
    for fifth, part in enumerate(jnp.array_split(losses, 5), start=1):
        print(f"  up to step {fifth * steps // 5:6,}  mean squared error {part.mean():.3f}")


if __name__ == "__main__":
    main()
