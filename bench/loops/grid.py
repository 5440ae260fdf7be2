"""Kinds of step over a grid of rows and widths. The cost model is fitted on a sample of it."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, nn

from bench.loops.natural import KEY, gated, matrix, normal

ROWS, WIDTHS = (1, 3, 16, 50, 200, 1000), (1, 3, 8, 12, 16, 32, 50, 128, 400)


def _scan(step, params, first, xs):
    return lambda p: lax.scan(functools.partial(step, p[0]), first, p[1])[1], (params, xs)


def plain(steps, rows, width):
    def step(w, h, x):
        return (jnp.tanh(x + h @ w),) * 2

    return _scan(step, matrix(width, width), normal(rows, width), normal(steps, rows, width))


def gate(steps, rows, width):
    def step(w, h, x):
        return (gated(w, x, h),) * 2

    return _scan(
        step, matrix(2 * width, 2 * width), normal(rows, width), normal(steps, rows, width)
    )


def normed_lstm(steps, rows, width):
    def step(p, state, x):
        i, f, g, o = jnp.split(nn.standardize(x @ p[0] + state[0] @ p[1]) + p[2], 4, -1)
        c = nn.sigmoid(f) * state[1] + nn.sigmoid(i) * jnp.tanh(g)
        h = nn.sigmoid(o) * jnp.tanh(c)
        return (h, c), h

    params = matrix(width, 4 * width), matrix(width, 4 * width), normal(4 * width)
    return _scan(step, params, (normal(rows, width),) * 2, normal(steps, rows, width))


def leaky(steps, rows, width):
    def step(a, h, x):
        return (a * h + x,) * 2

    return _scan(step, nn.sigmoid(normal(width)), normal(rows, width), normal(steps, rows, width))


def neurons(steps, rows, width):
    def step(p, state, x):
        v, u = state
        spike = nn.sigmoid(4 * (v - 1))
        v = v + 0.1 * (p[0] * jnp.exp(-v * v) - v - u + x) - spike
        return (v, jnp.where(v > 0, u + 0.05 * (p[1] * v - u), 0.9 * u)), spike

    return _scan(
        step, (normal(width), normal(width)), (normal(rows, width),) * 2, normal(steps, rows, width)
    )


def pendulums(steps, rows, width):
    def step(k, state, x):
        speed = 0.99 * state[1] + 0.05 * (x - k * jnp.sin(state[0]))
        return (state[0] + 0.05 * speed, speed), jnp.cos(state[0])

    return _scan(step, normal(width), (normal(rows, width),) * 2, normal(steps, rows, width))


def filtering(steps, rows, width):
    def step(moves, belief, x):
        joint = (belief @ nn.softmax(moves)) * jnp.exp(x)
        return joint / joint.sum(-1, keepdims=True), jnp.log(joint.sum(-1))

    return _scan(step, normal(width, width), jnp.ones((rows, width)), normal(steps, rows, width))


def viterbi(steps, rows, width):
    def step(moves, scores, x):
        scores = nn.logsumexp(scores[:, :, None] + moves, 1) + x
        return scores - scores.max(-1, keepdims=True), scores

    return _scan(step, normal(width, width), normal(rows, width), normal(steps, rows, width))


def midpoint(steps, rows, width):
    def step(p, y, x):
        def slope(y):
            return jnp.tanh(y @ p[0]) @ p[1] - y + x

        return (y + 0.1 * slope(y + 0.05 * slope(y)),) * 2

    params = matrix(width, 2 * width), matrix(2 * width, width)
    return _scan(step, params, normal(rows, width), normal(steps, rows, width))


def fast_weights(steps, rows, width):
    def step(decay, s, x):
        s = decay * s + x[0][:, :, None] * x[1][:, None]
        return s, jnp.einsum("bij,bj->bi", s, x[2])

    xs = tuple(normal(steps, rows, width) for _ in range(3))
    return _scan(step, jnp.float32(0.9), normal(rows, width, width), xs)


def attending(steps, rows, width):
    def step(p, h, x):
        weights = nn.softmax(jnp.einsum("bsh,bh->bs", p[1], h))
        return (jnp.tanh(x + jnp.einsum("bs,bsh->bh", weights, p[1]) @ p[0]),) * 2

    params = matrix(width, width), normal(rows, 24, width, scale=0.3)
    return _scan(step, params, normal(rows, width), normal(steps, rows, width))


def ensemble(steps, rows, width):
    def one(w, xs):
        return lax.scan(lambda h, x: (jnp.tanh(x + w @ h),) * 2, jnp.zeros(width), xs)[1]

    return lambda p: jax.vmap(one)(*p), (
        normal(rows, width, width) / width,
        normal(rows, steps, width),
    )


def decoding(steps, rows, width):
    def step(moves, scores, x):
        paths = scores[:, None] + moves
        return paths.max(-1) + x, scores + paths.argmax(-1)

    return _scan(step, normal(width, width), normal(rows, width), normal(steps, rows, width))


def diffusion(steps, rows, width):
    def step(k, u, x):
        u = u + k * (sum(jnp.roll(u, n, axis) for n in (1, -1) for axis in (0, 1)) - 4 * u) + x
        return u, u.mean()

    return _scan(step, jnp.float32(0.1), normal(rows, width), normal(steps, width))


def particles(steps, rows, width):
    def step(mass, places, x):
        apart = places[:, None] - places[:, :, None]
        pull = mass[:, None] * apart / ((apart**2).sum(-1, keepdims=True) + 1) ** 1.5
        return (places + 0.01 * pull.sum(2) + x,) * 2

    return _scan(step, normal(width), normal(rows, width, 3), normal(steps, 3))


def layers(steps, rows, width):
    def step(scale, h, w):
        return (h + scale * jnp.tanh(h @ w),) * 2

    return _scan(step, normal(width) / 9, normal(rows, width), normal(steps, width, width) / width)


def cached(steps, rows, width):
    def step(w, state, x):
        h, past, time = state
        past = past.at[:, time % 32].set(h)
        h = jnp.tanh(x + past[:, time // 2 % 32] @ w)
        return (h, past, time + 1), h

    first = normal(rows, width), jnp.zeros((rows, 32, width)), 0
    return _scan(step, matrix(width, width), first, normal(steps, rows, width))


def delta_rule(steps, rows, width):
    def step(rate, s, x):
        key = x[0] / (1 + jnp.linalg.norm(x[0], axis=-1, keepdims=True))
        error = x[1] - jnp.einsum("bij,bj->bi", s, key)
        return s + rate * jnp.einsum("bi,bj->bij", error, key), error

    xs = normal(steps, rows, width), normal(steps, rows, width)
    return _scan(step, jnp.float32(0.5), normal(rows, width, width), xs)


def diffusing_prices(steps, rows, width):
    def step(spread, state, x):
        key, now = jax.random.split(state[1])
        price = state[0] * jnp.exp(0.01 * (x + spread * jax.random.normal(now, (rows, width))))
        return (price, key), price

    return _scan(step, normal(width), (jnp.ones((rows, width)), KEY), normal(steps))


def soil(steps, rows, width):
    def step(shape, store, rain):
        runoff = abs(rain) * jnp.clip(store / 50, 0.01, 1) ** (1 + nn.sigmoid(shape))
        return 0.98 * store + abs(rain) - runoff, runoff

    return _scan(step, normal(width), jnp.ones((rows, width)), normal(steps, rows, width))


# Each with how many numbers a row's step goes through, roughly.
KINDS = {
    **dict.fromkeys((plain, gate, normed_lstm, filtering, midpoint), lambda n: n * (n + 40) / 4),
    **dict.fromkeys((leaky, neurons, pendulums), lambda n: 20 * n),
    **dict.fromkeys((viterbi, fast_weights, ensemble), lambda n: 10 * n * n),
    attending: lambda n: n * (n / 4 + 200),
    **dict.fromkeys((decoding, delta_rule), lambda n: 10 * n * n),
    **dict.fromkeys((diffusion, diffusing_prices, soil), lambda n: 60 * n),
    particles: lambda n: 100 * n * n,
    layers: lambda n: n * (2 * n + 20),
    cached: lambda n: n * (n / 4 + 200),
}


def _cases():
    rng = np.random.default_rng(0)
    for (kind, work), rows, width in itertools.product(KINDS.items(), ROWS, WIDTHS):
        if (step := rows * work(width)) < 3e6:
            steps = int(np.clip(2e7 / step, 16, 400) / rng.choice([1, 1, 2, 8])) + 1
            yield (
                f"{kind.__name__}-{steps}x{rows}x{width}",
                functools.partial(kind, steps, rows, width),
            )


ALL = dict(_cases())
_ORDER = np.random.default_rng(1).permutation(list(ALL)).tolist()
# Two samples that have no case in common.
FITTED = {name: ALL[name] for name in sorted(_ORDER[:200])}
CASES = {name: ALL[name] for name in sorted(_ORDER[300:380])}
