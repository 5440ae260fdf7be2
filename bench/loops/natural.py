"""The hard kinds of loop, in their natural spelling."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, nn

rng = np.random.default_rng(0)
KEY = jax.random.key(0)


def normal(*shape, scale=1.0):
    return jnp.asarray(scale * rng.standard_normal(shape), jnp.float32)


def matrix(rows, columns):
    return normal(rows, columns, scale=rows**-0.5)


def gated(w, x, h):
    z, n = jnp.split(jnp.concatenate([x, h], -1) @ w, 2, -1)
    return h + nn.sigmoid(z) * (jnp.tanh(n) - h)


# Narrow states


def discounted_returns():
    def one(reward, discount):
        return lax.scan(lambda g, x: (x[0] + x[1] * g,) * 2, 0.0, (reward, discount), reverse=True)[
            1
        ]

    return lambda p: jax.vmap(one)(*p), (normal(1024, 128), nn.sigmoid(normal(1024, 128) + 3))


def vector_autoregression():
    noise = normal(500, 8)
    return lambda a: lax.scan(lambda h, e: (a @ h + e,) * 2, jnp.zeros(8), noise)[1], matrix(
        8, 8
    ) / 2


def reservoirs_in_series():
    rain = abs(normal(3650))

    def f(p):
        def step(stores, flow):
            new = []
            for store, (rate, limit) in zip(stores, p, strict=True):
                store = store + flow
                flow = jnp.where(store > limit, store - limit, 0.0) + nn.sigmoid(
                    rate
                ) * jnp.minimum(store, limit)
                new.append(store - flow)
            return new, flow

        return lax.scan(step, [jnp.float32(0.1)] * len(p), rain)[1]

    return f, [(normal(), 1 + abs(normal())) for _ in range(6)]


def hidden_markov_filter():
    def f(p):
        moves, likelihoods = nn.softmax(p[0]), jnp.exp(p[1])

        def step(belief, t):
            joint = (belief @ moves) * likelihoods[t]
            return joint / joint.sum(), jnp.log(joint.sum())

        return lax.scan(step, jnp.full(10, 0.1), jnp.arange(len(likelihoods)))[1]

    return f, (normal(10, 10), normal(1000, 10))


def kalman_filter():
    observed, c = normal(500, 2), matrix(2, 4)

    def f(a):
        def step(state, y):
            mean, cov = a @ state[0], a @ state[1] @ a.T + 0.1 * jnp.eye(4)
            gain = jax.scipy.linalg.cho_solve(
                jax.scipy.linalg.cho_factor(c @ cov @ c.T + jnp.eye(2)), c @ cov
            ).T
            return (mean + gain @ (y - c @ mean), cov - gain @ c @ cov), y - c @ mean

        return lax.scan(step, (jnp.zeros(4), jnp.eye(4)), observed)[1]

    return f, matrix(4, 4) / 2


# Matrix states, and a matrix for each row


def gated_linear_attention():
    def step(s, x):
        q, k, v, g = x
        s = nn.sigmoid(g + 3)[..., None] * s + jnp.einsum("bhk,bhv->bhkv", k, v)
        return s, jnp.einsum("bhk,bhkv->bhv", q, s)

    return lambda xs: lax.scan(step, jnp.zeros((6, 4, 32, 32)), xs)[1], tuple(
        normal(128, 6, 4, 32) for _ in range(4)
    )


def selective_scan():
    def f(p):
        def step(h, x):
            u, dt, b, c = x
            dt = nn.softplus(dt)[..., None]
            h = jnp.exp(-dt * jnp.exp(p[0])) * h + dt * u[..., None] * b[:, None]
            return h, jnp.einsum("bdn,bn->bd", h, c)

        return lax.scan(step, jnp.zeros((8, 128, 16)), p[1])[1]

    return f, (
        normal(128, 16),
        (normal(128, 8, 128), normal(128, 8, 128), normal(128, 8, 16), normal(128, 8, 16)),
    )


def attention_decoder():
    x, real = normal(40, 16, 64), jnp.arange(100) < jnp.linspace(30, 100, 16)[:, None]

    def f(p):
        def step(h, x):
            weights = nn.softmax(jnp.einsum("bsh,bh->bs", p[1], h), where=real)
            return (
                gated(p[0], jnp.concatenate([x, jnp.einsum("bs,bsh->bh", weights, p[1])], -1), h),
            ) * 2

        return lax.scan(step, jnp.zeros((16, 128)), x)[1]

    return f, (matrix(320, 256), normal(16, 100, 128, scale=0.3))


def context_for_each_example():
    x, context = normal(64, 20, 256), normal(64, 256)

    def one(w, x, context):
        return lax.scan(lambda h, x: (jnp.tanh(x + h @ w + context),) * 2, jnp.zeros(256), x)[1]

    return lambda w: jax.vmap(one, (None, 0, 0))(w, x, context), matrix(256, 256)


# Integers, random draws and control flow


def world_model():
    actions, keys = normal(64, 16, 8), jax.random.split(KEY, 64)

    def f(p):
        def step(state, x):
            (h, z), (action, key) = state, x
            h = gated(p[0], nn.silu(nn.standardize(jnp.concatenate([z, action], -1) @ p[1])), h)
            logits = (h @ p[2]).reshape(16, 8, 12)
            chances = nn.softmax(logits)
            z = (
                nn.one_hot(jax.random.categorical(key, logits), 12)
                + chances
                - lax.stop_gradient(chances)
            )
            return (h, z.reshape(16, 96)), h

        return lax.scan(step, (jnp.zeros((16, 256)), jnp.zeros((16, 96))), (actions, keys))[1]

    return f, (matrix(384, 512), matrix(104, 128), matrix(256, 96))


def sampling_decoder():
    def f(p):
        def step(state, _):
            h, token, key = state
            key, now = jax.random.split(key)
            h = gated(p[0], p[1][token], h)
            return (h, jax.random.categorical(now, h @ p[2]), key), h

        return lax.scan(step, (jnp.zeros((4, 192)), jnp.arange(4), KEY), length=100)[1]

    return f, (matrix(240, 384), normal(80, 48), matrix(192, 80))


def spiking_network():
    spikes = jnp.asarray(rng.random((100, 32, 96)) < 0.1)

    def fire(v):
        smooth = jnp.arctan(jnp.pi * v) / jnp.pi
        return smooth + lax.stop_gradient((v > 0) - smooth)

    def f(p):
        def step(state, x):
            v = 0.9 * state[0] + x @ p[0] + state[1] @ p[1] - state[1]
            return (v, fire(v - 1)), v

        return lax.scan(step, (jnp.zeros((32, 128)),) * 2, spikes)[1]

    return f, (matrix(96, 128), matrix(128, 128) / 4)


def neural_ode():
    start = normal(24, 8)

    def f(p):
        def step(y, t):
            y = lax.fori_loop(0, 4, lambda _, y: y + 0.01 * nn.softplus(y @ p[0] + t) @ p[1], y)
            return (lax.cond(t > 0.5, lambda: 0.99 * y, lambda: y),) * 2

        return lax.scan(step, start, jnp.linspace(0, 1, 100))[1]

    return f, (matrix(8, 64), matrix(64, 8))


KINDS = [
    *(discounted_returns, vector_autoregression, reservoirs_in_series, hidden_markov_filter),
    *(kalman_filter, gated_linear_attention, selective_scan, attention_decoder),
    *(context_for_each_example, world_model, sampling_decoder, spiking_network, neural_ode),
]
CASES = {case.__name__: case for case in KINDS}
