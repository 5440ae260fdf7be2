"""A GRU in Equinox, written for one example and mapped over the batch."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

from bench.programs.data import sequences


class Regressor(eqx.Module):
    cell: eqx.nn.GRUCell
    head: eqx.nn.Linear

    def __call__(self, xs):
        start = jnp.zeros(self.cell.hidden_size)
        last, _ = jax.lax.scan(lambda h, x: (self.cell(x, h), None), start, xs)
        return self.head(last)


def equinox_training(tiny):
    batches, steps, features, hidden = (2, 32, 8, 64) if tiny else (10, 100, 16, 64)
    x, y = sequences(32 * batches, steps, features)
    keys = jax.random.split(jax.random.key(0))
    initial = Regressor(
        eqx.nn.GRUCell(features, hidden, key=keys[0]), eqx.nn.Linear(hidden, 1, key=keys[1])
    )
    optimizer = optax.adam(1e-3)

    @eqx.filter_jit
    def train_step(model, state, x, y):
        loss, grads = eqx.filter_value_and_grad(lambda m: ((jax.vmap(m)(x) - y) ** 2).mean())(model)
        updates, state = optimizer.update(grads, state)
        return eqx.apply_updates(model, updates), state, loss

    def train():
        model, state = initial, optimizer.init(eqx.filter(initial, eqx.is_array))
        for n in range(0, len(x), 32):
            model, state, loss = train_step(model, state, x[n : n + 32], y[n : n + 32])
        return model, loss

    return train
