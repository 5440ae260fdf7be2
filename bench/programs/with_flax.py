"""A training loop in NNX, and a linen model that is called without `jit`."""

import jax
import optax
from flax import linen, nnx

from bench.programs.data import normal, sequences


class Regressor(nnx.Module):
    def __init__(self, features, hidden, rngs):
        self.rnn = nnx.RNN(nnx.OptimizedLSTMCell(features, hidden, rngs=rngs))
        self.head = nnx.Linear(hidden, 1, rngs=rngs)

    def __call__(self, x):
        return self.head(self.rnn(x)[:, -1])


def nnx_training(tiny):
    batches, steps, features, hidden = (2, 32, 8, 128) if tiny else (10, 100, 32, 128)
    x, y = sequences(32 * batches, steps, features)
    model = Regressor(features, hidden, nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)

    @nnx.jit
    def train_step(model, optimizer, x, y):
        loss, grads = nnx.value_and_grad(lambda model: ((model(x) - y) ** 2).mean())(model)
        optimizer.update(model, grads)
        return loss

    return lambda: [
        train_step(model, optimizer, x[n : n + 32], y[n : n + 32]) for n in range(0, len(x), 32)
    ]


def linen_unjitted(tiny):
    calls, steps, features, hidden = (2, 32, 8, 128) if tiny else (4, 50, 32, 128)
    batches = normal(calls, 16, steps, features)
    model = linen.RNN(linen.GRUCell(hidden))
    params = model.init(jax.random.key(0), batches[0, :1, :1])
    return lambda: [model.apply(params, x) for x in batches]
