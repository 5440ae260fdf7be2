"""State-space models fitted by dynamax, under `jit` since each fit would compile again."""

import functools

import jax
import numpy as np
from dynamax.hidden_markov_model import DiagonalGaussianHMM
from dynamax.linear_gaussian_ssm import LinearGaussianSSM

from bench.programs.data import seasonal


def dynamax_hmm_em(tiny):
    count, steps, states, iterations = (2, 20, 3, 2) if tiny else (16, 1000, 8, 20)
    y = seasonal(count * steps, 4).reshape(count, steps, 4)
    model = DiagonalGaussianHMM(states, 4)
    params, properties = model.initialize(
        initial_probs=np.full(states, 1 / states),
        transition_matrix=0.9 * np.eye(states) + 0.1 / states,
        emission_means=y[0, :states],
        emission_scale_diags=np.ones((states, 4)),
    )

    def fit(params, y):
        return model.fit_em(params, properties, y, num_iters=iterations, verbose=False)

    return functools.partial(jax.jit(fit), params, y)


def dynamax_lgssm_em(tiny):
    steps, states, outputs, iterations = (20, 2, 3, 2) if tiny else (500, 4, 8, 20)
    model = LinearGaussianSSM(states, outputs)
    params, properties = model.initialize(jax.random.key(0))

    def fit(params, y):
        return model.fit_em(params, properties, y, num_iters=iterations, verbose=False)[1]

    return functools.partial(jax.jit(fit), params, seasonal(steps, outputs))
