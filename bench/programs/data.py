"""Synthetic data, the same in every process."""

import numpy as np


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def sequences(count, steps, features):
    """Inputs, and for each a target that takes memory to predict."""
    x = normal(count, steps, features)
    return x, np.tanh(x[:, -8:, :1].sum(1) / 3)


def seasonal(steps, features):
    waves = np.sin(np.arange(steps, dtype=np.float32)[:, None] / 5 + normal(features, seed=1))
    return waves + 0.3 * normal(steps, features)
