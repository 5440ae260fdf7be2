"""A small loop that every back end can run, and ways to tell which one did."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import kernels_in, normal
from jax import lax

from jseq._src.backends.costs import Way

_RNG = np.random.default_rng(0)
W, X, H = normal(_RNG, 6, 6) / 3, normal(_RNG, 5, 4, 6), normal(_RNG, 4, 6)
WAYS = [Way.KERNEL, Way.MACHINE_CODE]
each_way = pytest.mark.parametrize("way", WAYS, ids=lambda way: way.name.lower())


def rnn(w, x, h=H):
    return lax.scan(lambda h, x: (jnp.tanh(x + h @ w),) * 2, h, x)[1]


def numpy_rnn(w, x, h=H):
    return np.stack([h := np.tanh(np.float64(now) + h @ w) for now in x])


def gradient_of(f):
    return jax.grad(lambda *args: (f(*args).astype(np.float32) ** 2).sum(), (0, 1))


def ways_in(lowered):
    text = lowered.as_text()
    used = {Way.KERNEL: kernels_in(text), Way.MACHINE_CODE: "jseq_machine" in text}
    return {way for way in used if used[way]}


def run_on(way, f, *args):
    """`jit(f)(*args)`, which must take that way."""
    lowered = jax.jit(f).lower(*args)
    assert way in ways_in(lowered)
    return lowered.compile()(*args)
