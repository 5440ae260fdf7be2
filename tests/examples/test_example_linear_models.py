import jax
import numpy as np
import optax
import oracle
import pytest
from flax import nnx
from harness import normal, random_flags
from linear_models import LRU, MinGRU


def min_gru_step(params, x, h):
    def linear(name):
        return x @ params[name]["kernel"] + params[name]["bias"]

    z = oracle.sigmoid(linear("gate"))
    h = (1 - z) * h + z * linear("candidate")
    return h, h


def lru_step(params, x, h):
    a = np.exp(-np.exp(params["log_fade"]) + 1j * np.exp(params["log_turn"]))
    write, read = np.split(params["write"]["kernel"], 2, 1), np.split(params["read"]["kernel"], 2)
    h = a * h + np.sqrt(1 - abs(a) ** 2) * (x @ (write[0] + 1j * write[1]))
    return (h @ (read[0] - 1j * read[1])).real, h


@pytest.mark.parametrize("module, step", [(MinGRU, min_gru_step), (LRU, lru_step)])
def test_model_follows_its_equations(module, step):
    x = normal(np.random.default_rng(0), 9, 3, 4)
    flags = random_flags(x)

    @jax.jit
    def run(x):
        layer = module(4, 5, rngs=nnx.Rngs(0))
        return layer(x, **flags), nnx.to_pure_dict(nnx.state(layer))

    (y, final), params = oracle.widen(run(x))
    assert not y[~flags["mask"]].any()
    for row in range(3):
        for times in oracle.episodes(flags["mask"][:, row], flags["resets"][:, row]):
            h = np.zeros(5)
            for t in times:
                expected, h = step(params, x[t, row], h)
                np.testing.assert_allclose(y[t, row], expected, atol=1e-5)
        np.testing.assert_allclose(final[row], h, atol=1e-5)


@pytest.mark.full
@pytest.mark.parametrize("module", [MinGRU, LRU])
def test_model_learns_to_recall_its_first_input(module):
    x = 0.3 * normal(np.random.default_rng(0), 50, 64, 2)
    x[0, :, 0], x[1:, :, 0] = np.resize([-1, 1], 64), 0
    optimizer = optax.adam(5e-2)

    def loss(layer):
        return optax.squared_error(layer(x)[0][-1, :, 0], x[0, :, 0]).mean()

    def update(carry, _):
        value, grads = jax.value_and_grad(loss)(carry[0])
        updates, opt_state = optimizer.update(grads, carry[1])
        return (optax.apply_updates(carry[0], updates), opt_state), value

    layer = module(2, 4, memory=50, rngs=nnx.Rngs(0))
    _, losses = jax.lax.scan(update, (layer, optimizer.init(layer)), length=200)
    assert losses[-1] < losses[0] / 20
