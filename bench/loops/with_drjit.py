"""Seven of narrow.py's loops as Dr.Jit's recorded loops, with one row in each lane."""

import ctypes
import math
import os
import pathlib

import drjit as dr
import numpy as np
from drjit import llvm


class Rows:
    """The parameters, one array each, and the data, transposed ahead of the timing."""

    def __init__(self, params, data):
        self.count, self.steps = data.shape[:2]
        self.Float = llvm.Float64 if params.dtype == np.float64 else llvm.Float
        self.params = [self.Float(a.copy()) for a in params.reshape(self.count, -1).T]
        self.data = self.Float(data.reshape(self.count, -1).T.astype(params.dtype).ravel())

    def at(self, n):
        return dr.gather(self.Float, self.data, n * self.count + dr.arange(llvm.UInt32, self.count))

    def full(self, *values):
        return [dr.full(self.Float, value, self.count) for value in values]

    def scan(self, step, state, steps=None):
        steps = steps or self.steps
        return dr.while_loop(
            (dr.zeros(llvm.UInt32, self.count), *state),
            lambda t, *_: t < steps,
            lambda t, *state: (t + 1, *step(t, *state)),
            mode="symbolic",
        )[1:]


def garch(rows, p):
    def step(t, variance, total):
        x = rows.at(t)
        total = total - 0.5 * (dr.log(variance) + x * x / variance)
        return p[0] + p[1] * x * x + p[2] * variance, total

    return rows.scan(step, (p[0] / (1 - p[1] - p[2]), *rows.full(0)))[1]


def lorenz(rows, p, h=0.002):
    def field(x, y, z):
        return p[0] * (y - x), x * (p[1] - z) - y, x * y - p[2] * z

    def moved(u, h, slope):
        return [dr.fma(h, b, a) for a, b in zip(u, slope, strict=True)]

    def step(t, *u):
        a = field(*u)
        b = field(*moved(u, h / 2, a))
        c = field(*moved(u, h / 2, b))
        d = field(*moved(u, h, c))
        return moved(u, h / 6, [a[n] + 2 * b[n] + 2 * c[n] + d[n] for n in range(3)])

    return sum(rows.scan(step, [rows.at(n) for n in range(3)], 1000))


def hmm(rows, moves):
    def step(t, total, *belief):
        new = [
            sum(belief[i] * moves[5 * i + j] for i in range(5)) * rows.at(5 * t + j)
            for j in range(5)
        ]
        evidence = sum(new)
        return total + dr.log(evidence), *(a / evidence for a in new)

    return rows.scan(step, rows.full(0, *[0.2] * 5))[0]


def neuron(rows, g, dt=0.02):
    exp = dr.exp

    def gate(x, opening, closing):
        return x + dt * (opening * (1 - x) - closing * x)

    def step(t, total, v, m, h, n):
        i = rows.at(t)
        return (
            total + v,
            v + dt * (i - g[0] * m**3 * h * (v - 50) - g[1] * n**4 * (v + 77) - g[2] * (v + 54.4)),
            gate(m, 0.1 * (v + 40) / (1 - exp(-(v + 40) / 10)), 4 * exp(-(v + 65) / 18)),
            gate(h, 0.07 * exp(-(v + 65) / 20), 1 / (1 + exp(-(v + 35) / 10))),
            gate(n, 0.01 * (v + 55) / (1 - exp(-(v + 55) / 10)), 0.125 * exp(-(v + 65) / 80)),
        )

    return rows.scan(step, rows.full(0, -65, 0.05, 0.6, 0.32))[0] / rows.steps


def heston(rows, p, dt=1 / 250):
    def step(t, x, v, rng):
        radius = dr.sqrt(-2 * dr.log(1 - rng.next_float32()))
        a, b = (radius * a for a in dr.sincos(2 * math.pi * rng.next_float32()))
        root = dr.sqrt(dr.select(v > 1e-4, v, 1e-4) * dt)
        x = x - v * dt / 2 + root * a
        return x, v + p[0] * (p[1] - v) * dt + p[2] * root * (0.8 * b - 0.6 * a), rng

    first = *rows.full(0), rows.Float(p[1]), llvm.PCG32(rows.count)
    return dr.exp(rows.scan(step, first, 250)[0])


def biquads(rows, p):
    def step(t, total, *state):
        x, new = rows.at(t), []
        for k in range(4):
            b0, b1, b2, a1, a2 = p[5 * k : 5 * k + 5]
            y = b0 * x + state[2 * k]
            new += [b1 * x - a1 * y + state[2 * k + 1], b2 * x - a2 * y]
            x = y
        return total + x * x, *new

    return rows.scan(step, rows.full(*[0] * 9))[0] / rows.steps


def gillespie(rows, p):
    def step(t, susceptible, infected, rng):
        infections = p[0] * susceptible * infected / 1000
        total = infections + p[1] * infected
        wait = -dr.log(1 - rng.next_float64()) / total
        is_infection = rng.next_float64() * total < infections
        susceptible = dr.select(is_infection, susceptible - 1, susceptible)
        return t + wait, susceptible, dr.select(is_infection, infected + 1, infected - 1), rng

    first = *rows.full(0, 990, 10), llvm.PCG32(rows.count)
    return dr.while_loop(first, lambda t, s, infected, rng: infected > 0, step, mode="symbolic")[0]


LOOPS = {f.__name__: f for f in (garch, lorenz, hmm, neuron, heston, biquads, gillespie)}


def has_llvm():
    return dr.has_backend(dr.JitBackend.LLVM)


def _use_every_core(rows):
    """By default so few rows get one thread, and the size of a block has no setting in Python."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    dr.set_thread_count(cores)
    block = 1 << (max(rows // cores, 16).bit_length() - 1)  # a power of two, and whole vectors
    library = next(pathlib.Path(dr.__path__[0]).glob("libdrjit-core.*"))
    ctypes.CDLL(str(library))._Z23jit_llvm_set_block_sizej(block)


def timed(name, params, data):
    """The results, and the best of 20 times on Dr.Jit's own clock, which leaves out its tracing."""
    _use_every_core(len(params))
    dr.set_flag(dr.JitFlag.FastMath, True)
    if name == "hmm":
        params = np.exp(params) / np.exp(params).sum(-1, keepdims=True)
    rows, times = Rows(params, data), []
    for _ in range(1 + 20):
        with dr.scoped_set_flag(dr.JitFlag.KernelHistory, True):
            results = LOOPS[name](rows, rows.params).numpy()
        times.append(sum(kernel["execution_time"] for kernel in dr.kernel_history()) / 1e3)
    return results, min(times[1:])
