"""Narrow loops, each written for one example as `f(params, data)`, alone and under `vmap`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, nn, random
from jax.scipy.linalg import cho_solve, solve_triangular

from bench.loops.timing import Problem

# Filters


def garch(p, returns):
    def step(variance, x):
        likelihood = -0.5 * (jnp.log(variance) + x * x / variance)
        return p[0] + p[1] * x * x + p[2] * variance, likelihood

    return lax.scan(step, p[0] / (1 - p[1] - p[2]), returns)[1].sum()


def kalman(p, ys):
    a, c = p
    eye = functools.partial(jnp.eye, dtype=a.dtype)

    def step(state, y):
        mean, covariance = a @ state[0], a @ state[1] @ a.T + 0.1 * eye(4)
        factor, error = jnp.linalg.cholesky(c @ covariance @ c.T + eye(2)), y - c @ mean
        gain = cho_solve((factor, True), c @ covariance).T
        z = solve_triangular(factor, error, lower=True)
        likelihood = -0.5 * z @ z - jnp.log(factor[0, 0] * factor[1, 1])
        return (mean + gain @ error, covariance - gain @ c @ covariance), likelihood

    return lax.scan(step, (jnp.zeros(4, a.dtype), eye(4)), ys)[1].sum()


def hmm(logits, likelihoods):
    moves = nn.softmax(logits)

    def step(belief, likelihood):
        belief = (belief @ moves) * likelihood
        return belief / belief.sum(), jnp.log(belief.sum())

    return lax.scan(step, jnp.full(5, 0.2, logits.dtype), likelihoods)[1].sum()


def biquads(sections, signal):
    def step(state, x):
        new = []
        for (b0, b1, b2, a1, a2), (u, v) in zip(sections, state, strict=True):
            y = b0 * x + u
            new.append(jnp.array([b1 * x - a1 * y + v, b2 * x - a2 * y]))
            x = y
        return jnp.stack(new), x

    return (lax.scan(step, jnp.zeros((4, 2), sections.dtype), signal)[1] ** 2).mean()


def tiny_lstm(w, xs):
    def step(state, x):
        h, c = state
        i, f, g, o = jnp.split(jnp.concatenate([x, h, jnp.ones(1, x.dtype)]) @ w, 4)
        c = nn.sigmoid(f) * c + nn.sigmoid(i) * jnp.tanh(g)
        return (nn.sigmoid(o) * jnp.tanh(c), c), None

    return lax.scan(step, (jnp.zeros(4, w.dtype),) * 2, xs)[0][0].sum()


# Differential equations


def lorenz(p, first, h=0.002):
    def field(u):
        return jnp.array(
            [p[0] * (u[1] - u[0]), u[0] * (p[1] - u[2]) - u[1], u[0] * u[1] - p[2] * u[2]]
        )

    def runge_kutta(u, _):
        a = field(u)
        b = field(u + h / 2 * a)
        c = field(u + h / 2 * b)
        d = field(u + h * c)
        return u + h / 6 * (a + 2 * b + 2 * c + d), None

    return lax.scan(runge_kutta, first, length=1000)[0].sum()


def neuron(g, current, dt=0.02):
    """Hodgkin and Huxley's."""
    exp = jnp.exp

    def gate(x, opening, closing):
        return x + dt * (opening * (1 - x) - closing * x)

    def step(state, i):
        v, m, h, n = state
        new = v + dt * (i - g[0] * m**3 * h * (v - 50) - g[1] * n**4 * (v + 77) - g[2] * (v + 54.4))
        m = gate(m, 0.1 * (v + 40) / (1 - exp(-(v + 40) / 10)), 4 * exp(-(v + 65) / 18))
        h = gate(h, 0.07 * exp(-(v + 65) / 20), 1 / (1 + exp(-(v + 35) / 10)))
        n = gate(n, 0.01 * (v + 55) / (1 - exp(-(v + 55) / 10)), 0.125 * exp(-(v + 65) / 80))
        return (new, m, h, n), v

    return lax.scan(step, tuple(jnp.array([-65, 0.05, 0.6, 0.32], g.dtype)), current)[1].mean()


def adaptive_ode(p, first, end=20):
    """Van der Pol's oscillator, by the Bogacki-Shampine method."""

    def field(u):
        return jnp.array([u[1], p[0] * (1 - u[0] ** 2) * u[1] - u[0]])

    def step(state):
        t, h, u = state
        h = jnp.minimum(h, end - t)
        a = field(u)
        b = field(u + h / 2 * a)
        c = field(u + 0.75 * h * b)
        new = u + h * (2 * a + 3 * b + 4 * c) / 9
        error = jnp.linalg.norm(h * (-5 * a / 72 + b / 12 + c / 9 - field(new) / 8)) / 1e-6
        is_good, growth = error < 1, jnp.clip(0.9 * error ** (-1 / 3), 0.2, 5)
        return jnp.where(is_good, t + h, t), h * growth, jnp.where(is_good, new, u)

    zero = p[0] * 0
    return lax.while_loop(lambda state: state[0] < end, step, (zero, zero + 0.01, first))[2]


# Simulators and samplers


def heston(p, key, dt=1 / 250):
    def step(state, _):
        x, v, key = state
        key, now = random.split(key)
        z, root = random.normal(now, (2,), p.dtype), jnp.sqrt(jnp.maximum(v, 1e-4) * dt)
        x = x - v * dt / 2 + root * z[0]
        v = v + p[0] * (p[1] - v) * dt + p[2] * root * (0.8 * z[1] - 0.6 * z[0])
        return (x, v, key), None

    return jnp.exp(lax.scan(step, (p[0] * 0, p[1], key), length=250)[0][0])


def cartpole(policy, key):
    def step(state, _):
        s, key = state
        key, act, restart = random.split(key, 3)
        action = random.categorical(act, jnp.tanh(s @ policy[0]) @ policy[1])
        force = jnp.where(action == 1, 10, -10).astype(s.dtype)
        sin, cos = jnp.sin(s[2]), jnp.cos(s[2])
        push = (force + 0.05 * s[3] ** 2 * sin) / 1.1
        turn = (9.8 * sin - cos * push) / (0.5 * (4 / 3 - 0.1 * cos**2 / 1.1))
        s = s + 0.02 * jnp.array([s[1], push - 0.05 * turn * cos / 1.1, s[3], turn])
        done = (abs(s[0]) > 2.4) | (abs(s[2]) > 0.21)
        return (jnp.where(done, random.uniform(restart, (4,), s.dtype, -0.05, 0.05), s), key), done

    return lax.scan(step, (jnp.zeros(4, jnp.float32), key), length=200)[1].mean()


def metropolis(p, key):
    def log_density(x):
        return -(x[0] ** 2 + (x[1] - p[0] * x[0] ** 2) ** 2) / 2

    def step(state, _):
        x, key = state
        key, move, test = random.split(key, 3)
        new = x + p[1] * random.normal(move, (2,), p.dtype)
        threshold = jnp.log(random.uniform(test, (), p.dtype))
        x = jnp.where(threshold < log_density(new) - log_density(x), new, x)
        return (x, key), x

    return lax.scan(step, (jnp.zeros(2, p.dtype), key), length=1000)[1].mean(0)


def gillespie(p, key):
    """The time that an epidemic lasts."""

    def step(state):
        t, susceptible, infected, key = state
        key, now = random.split(key)
        u = random.uniform(now, (2,), p.dtype)
        infections = p[0] * susceptible * infected / 1000
        total = infections + p[1] * infected
        is_infection = u[1] * total < infections
        infected = infected + 2 * is_infection.astype(infected.dtype) - 1
        return t - jnp.log1p(-u[0]) / total, susceptible - is_infection, infected, key

    first = p[0] * 0, jnp.int32(990), jnp.int32(10), key
    return lax.while_loop(lambda state: state[2] > 0, step, first)[0]


def _float32(*arrays):
    return jax.tree.map(np.float32, arrays)


def _key(rng):
    return rng.integers(2**32, size=2, dtype=np.uint32)


# For each loop: its rows under vmap, and one example from a NumPy generator.
_EXAMPLES = {
    garch: (256, lambda r: (r.normal([0.1, 0.1, 0.8], 0.01), r.normal(size=2000))),
    lorenz: (512, lambda r: (np.array([10, 28, 8 / 3]), r.normal(1, size=3))),
    kalman: (
        64,
        lambda r: ((r.normal(0, 0.3, (4, 4)), r.normal(size=(2, 4))), r.normal(size=(500, 2))),
    ),
    hmm: (64, lambda r: _float32(r.normal(size=(5, 5)), r.random((1000, 5)))),
    neuron: (128, lambda r: (np.array([120, 36, 0.3]), r.normal(8, size=1000))),
    heston: (2048, lambda r: (np.float32([2, 0.04, 0.2]), _key(r))),
    cartpole: (512, lambda r: (_float32(r.normal(size=(4, 8)), r.normal(size=(8, 2))), _key(r))),
    metropolis: (64, lambda r: (np.array([0.5, 1.0]), _key(r))),
    biquads: (32, lambda r: _float32(0.3 * r.random((4, 5)), r.normal(size=4000))),
    tiny_lstm: (128, lambda r: _float32(r.normal(0, 0.5, (7, 16)), r.normal(size=(300, 2)))),
    adaptive_ode: (256, lambda r: (1 + r.random(1), 1 + r.random(2))),
    gillespie: (256, lambda r: (np.array([0.3, 0.1]), _key(r))),
}
_WITHOUT_GRADIENT = cartpole, metropolis, adaptive_ode, gillespie


def _problem(f, is_mapped):
    (rows, example), rng = _EXAMPLES[f], np.random.default_rng(0)
    if is_mapped:
        args = jax.tree.map(lambda *a: np.stack(a), *(example(rng) for _ in range(rows)))
    else:
        args = example(rng)
    gradient = None if f in _WITHOUT_GRADIENT else jax.grad
    return Problem(f, args, gradient, is_mapped=is_mapped, x64=True)


TABLES = {
    title: {f.__name__: functools.partial(_problem, f, is_mapped) for f in _EXAMPLES}
    for title, is_mapped in [("narrow, one row", False), ("narrow, many rows", True)]
}
