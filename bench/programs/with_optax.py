"""Optax's CTC loss, and an MLP whose loops have nothing to gain and must lose nothing."""

import functools

import jax
import numpy as np
import optax
from jax import lax

from bench.programs.data import normal


def optax_ctc(tiny):
    batch, frames, letters, alphabet = (4, 16, 4, 8) if tiny else (32, 200, 40, 32)
    rng = np.random.default_rng(0)
    labels = rng.integers(1, alphabet, (batch, letters))

    def padding(size):
        return np.float32(np.arange(size) >= rng.integers(size // 2, size + 1, (batch, 1)))

    gradient = jax.jit(jax.value_and_grad(lambda *args: optax.ctc_loss(*args).mean()))
    logits = normal(batch, frames, alphabet)
    return functools.partial(gradient, logits, padding(frames), labels, padding(letters))


def mlp_epochs(tiny):
    epochs, batches, features, hidden = (2, 3, 16, 16) if tiny else (3, 50, 784, 256)
    images = normal(batches, 128, features)
    sizes = (features, hidden), (hidden, hidden), (hidden, 10)
    layers = [(normal(m, n, seed=1) / m**0.5, np.zeros(n, np.float32)) for m, n in sizes]
    optimizer = optax.sgd(0.01, momentum=0.9)

    def loss_of(layers, x, labels):
        for w, b in layers[:-1]:
            x = jax.nn.gelu(x @ w + b)
        w, b = layers[-1]
        return optax.softmax_cross_entropy_with_integer_labels(x @ w + b, labels).mean()

    def step(carry, batch):
        layers, state = carry
        loss, grads = jax.value_and_grad(loss_of)(layers, *batch)
        updates, state = optimizer.update(grads, state)
        return (optax.apply_updates(layers, updates), state), loss

    @jax.jit
    def train(layers, data):
        start = layers, optimizer.init(layers)
        (layers, _), losses = lax.scan(lambda c, _: lax.scan(step, c, data), start, length=epochs)
        return layers, losses

    return functools.partial(
        train, *jax.device_put((layers, (images, images[..., :10].argmax(-1))))
    )
