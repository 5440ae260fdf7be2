"""A recurrent world model with categorical latents, in Flax. Only one line knows of jseq.

    python examples/world_model.py

A point drifts round a ring, pushed by actions, and is seen through noise. At each step the model
updates its memory, samples a latent from what it sees, and learns to predict that latent unseen.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn

import jseq

GROUPS, CLASSES, MEMORY, PIXELS = 8, 8, 128, 16


def episodes(key: jax.Array, steps: int, batch: int) -> tuple[jax.Array, jax.Array]:
    """Actions `[T, B, 1]`, and the observations `[T, B, PIXELS]` that follow them."""
    start, pushes, noise = jax.random.split(key, 3)
    actions = 0.4 * jax.random.normal(pushes, (steps, batch, 1))
    angles = 2 * jnp.pi * jax.random.uniform(start, (batch, 1)) + actions.cumsum(0)
    clean = jnp.cos(angles - jnp.arange(PIXELS) * 2 * jnp.pi / PIXELS)
    return actions, clean + 0.1 * jax.random.normal(noise, clean.shape)


class Dynamics(nn.Module):
    @functools.partial(
        nn.scan, variable_broadcast="params", split_rngs={"params": False, "latent": True}
    )
    @nn.compact
    def __call__(self, state: Any, inputs: Any) -> Any:
        (memory, latent), (action, seen) = state, inputs
        features = nn.silu(nn.LayerNorm()(nn.Dense(MEMORY)(jnp.concatenate([latent, action], -1))))
        memory, _ = nn.GRUCell(MEMORY)(memory, features)
        logits = nn.Dense(GROUPS * CLASSES)(jnp.concatenate([memory, seen], -1))
        logits = logits.reshape(-1, GROUPS, CLASSES)
        sample = nn.one_hot(jax.random.categorical(self.make_rng("latent"), logits), CLASSES)
        chances = nn.softmax(logits)  # The gradient goes straight through the sample.
        latent = (sample + chances - jax.lax.stop_gradient(chances)).reshape(latent.shape)
        return (memory, latent), (memory, latent, logits)


class WorldModel(nn.Module):
    @nn.compact
    def __call__(self, actions: jax.Array, observations: jax.Array) -> jax.Array:
        """The loss: the error of reconstruction, and the surprise of each latent."""
        rows = actions.shape[1]
        first = jnp.zeros((rows, MEMORY)), jnp.zeros((rows, GROUPS * CLASSES))
        _, (memory, latent, logits) = Dynamics()(first, (actions, observations))
        decoded = nn.Dense(PIXELS)(jnp.concatenate([memory, latent], -1))
        prior = nn.log_softmax(nn.Dense(GROUPS * CLASSES)(memory).reshape(logits.shape))
        surprise = nn.softmax(logits) * (nn.log_softmax(logits) - prior)
        return ((decoded - observations) ** 2).mean() + 0.1 * surprise.mean()


def train(apply: Callable[..., Any], updates: int) -> list[float]:
    key, optimizer = jax.random.key(0), optax.adam(3e-3)
    params = jax.jit(WorldModel().init)({"params": key, "latent": key}, *episodes(key, 2, 1))

    def loss_of(params: Any, key: jax.Array) -> jax.Array:
        data, latent = jax.random.split(key)
        return apply(params, *episodes(data, 48, 16), rngs={"latent": latent})

    @jax.jit
    def update(params: Any, moments: Any, key: jax.Array) -> Any:
        loss, grads = jax.value_and_grad(loss_of)(params, key)
        changes, moments = optimizer.update(grads, moments)
        return optax.apply_updates(params, changes), moments, loss

    print(jseq.explain(jax.grad(loss_of), params, key))
    moments, losses = optimizer.init(params), []
    for now in jax.random.split(key, updates):
        params, moments, loss = update(params, moments, now)
        losses.append(float(loss))
    return losses


if __name__ == "__main__":
    losses = train(jseq.fuse(WorldModel().apply), updates=200)
    print(f"The loss fell from {losses[0]:.3f} to {losses[-1]:.3f}.")
