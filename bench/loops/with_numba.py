"""Seven of narrow.py's loops as users of Numba write them, with its own random generator."""

import math

import numba
import numpy as np


def garch(p, returns):
    variance, total = p[0] / (1 - p[1] - p[2]), 0.0
    for x in returns:
        total -= 0.5 * (math.log(variance) + x * x / variance)
        variance = p[0] + p[1] * x * x + p[2] * variance
    return total


def lorenz(p, first):
    def field(x, y, z):
        return p[0] * (y - x), x * (p[1] - z) - y, x * y - p[2] * z

    x, y, z, h = first[0], first[1], first[2], 0.002
    for _ in range(1000):
        a = field(x, y, z)
        b = field(x + h / 2 * a[0], y + h / 2 * a[1], z + h / 2 * a[2])
        c = field(x + h / 2 * b[0], y + h / 2 * b[1], z + h / 2 * b[2])
        d = field(x + h * c[0], y + h * c[1], z + h * c[2])
        x += h / 6 * (a[0] + 2 * b[0] + 2 * c[0] + d[0])
        y += h / 6 * (a[1] + 2 * b[1] + 2 * c[1] + d[1])
        z += h / 6 * (a[2] + 2 * b[2] + 2 * c[2] + d[2])
    return x + y + z


def hmm(logits, likelihoods):
    moves = np.exp(logits)
    moves /= moves.sum(1).reshape(5, 1)
    belief, new, total = np.full(5, 0.2, np.float32), np.empty(5, np.float32), np.float32(0)
    for t in range(len(likelihoods)):
        evidence = np.float32(0)
        for j in range(5):
            prior = np.float32(0)
            for i in range(5):
                prior += belief[i] * moves[i, j]
            new[j] = prior * likelihoods[t, j]
            evidence += new[j]
        for j in range(5):
            belief[j] = new[j] / evidence
        total += math.log(evidence)
    return total


def neuron(g, current):
    v, m, h, n, total, dt, exp = -65.0, 0.05, 0.6, 0.32, 0.0, 0.02, math.exp

    def gate(x, opening, closing):
        return x + dt * (opening * (1 - x) - closing * x)

    for i in current:
        total += v
        new = v + dt * (i - g[0] * m**3 * h * (v - 50) - g[1] * n**4 * (v + 77) - g[2] * (v + 54.4))
        m = gate(m, 0.1 * (v + 40) / (1 - exp(-(v + 40) / 10)), 4 * exp(-(v + 65) / 18))
        h = gate(h, 0.07 * exp(-(v + 65) / 20), 1 / (1 + exp(-(v + 35) / 10)))
        n = gate(n, 0.01 * (v + 55) / (1 - exp(-(v + 55) / 10)), 0.125 * exp(-(v + 65) / 80))
        v = new
    return total / len(current)


def heston(p, _key):
    x, v, dt = 0.0, p[1] * 1.0, 1 / 250
    for _ in range(250):
        a, b = np.random.standard_normal(), np.random.standard_normal()
        root = math.sqrt(max(v, 1e-4) * dt)
        x = x - v * dt / 2 + root * a
        v = v + p[0] * (p[1] - v) * dt + p[2] * root * (0.8 * b - 0.6 * a)
    return math.exp(x)


def biquads(c, signal):
    state, total = np.zeros((4, 2), np.float32), np.float32(0)
    for x in signal:
        for k in range(4):
            y = c[k, 0] * x + state[k, 0]
            state[k, 0] = c[k, 1] * x - c[k, 3] * y + state[k, 1]
            state[k, 1] = c[k, 2] * x - c[k, 4] * y
            x = y
        total += x * x
    return total / len(signal)


def gillespie(p, _key):
    t, susceptible, infected = 0.0, 990, 10
    while infected > 0:
        infections = p[0] * susceptible * infected / 1000
        total = infections + p[1] * infected
        t -= math.log1p(-np.random.random()) / total
        if np.random.random() * total < infections:
            susceptible -= 1
            infected += 1
        else:
            infected -= 1
    return t


LOOPS = {f.__name__: f for f in (garch, lorenz, hmm, neuron, heston, biquads, gillespie)}


def function(name, is_mapped):
    """The loop, which its first call compiles."""
    f = numba.njit(LOOPS[name], fastmath=True)

    @numba.njit(parallel=True)
    def over_rows(params, data):
        results = np.empty(len(params))
        for n in numba.prange(len(params)):
            results[n] = f(params[n], data[n])
        return results

    return over_rows if is_mapped else f
