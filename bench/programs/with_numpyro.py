"""Exponential smoothing with a damped trend, inferred by NumPyro."""

import functools

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpyro.contrib.control_flow import scan
from numpyro.infer import MCMC, NUTS, SVI, Trace_ELBO, init_to_median
from numpyro.infer.autoguide import AutoNormal

from bench.programs.data import seasonal


def model(y):
    with numpyro.plate("rates", 3):
        alpha, beta, damping = numpyro.sample("rate", dist.Beta(2, 2))
    noise = numpyro.sample("noise", dist.HalfNormal(1))

    def transition(state, observed):
        level, trend = state
        forecast = level + damping * trend
        error = numpyro.sample("y", dist.Normal(forecast, noise), obs=observed) - forecast
        return (forecast + alpha * error, damping * trend + alpha * beta * error), None

    scan(transition, (y[0], jnp.zeros(())), y[1:])


def numpyro_nuts(tiny):
    steps, draws = (30, 5) if tiny else (500, 300)
    y = jnp.asarray(seasonal(steps, 1)[:, 0])
    # Adaptation would magnify rounding, until two runs took different numbers of steps.
    sampler = NUTS(
        model,
        step_size=0.03,
        adapt_step_size=False,
        adapt_mass_matrix=False,
        init_strategy=init_to_median,
    )

    @jax.jit  # or each run would compile again
    def sample(key, y):
        mcmc = MCMC(sampler, num_warmup=0, num_samples=draws, progress_bar=False)
        mcmc.run(key, y)
        return mcmc.get_samples()

    # Even so, chains part in the end, and only their starts can be compared.
    return lambda: {name: a[:5] for name, a in sample(jax.random.key(0), y).items()}


def numpyro_svi(tiny):
    steps, updates = (30, 10) if tiny else (500, 2000)
    y = jnp.asarray(seasonal(steps, 1)[:, 0])
    svi = SVI(model, AutoNormal(model), numpyro.optim.Adam(0.01), Trace_ELBO())

    @jax.jit  # or each run would compile again
    def fit(key, y):
        result = svi.run(key, updates, y, progress_bar=False)
        return result.params, result.losses

    return functools.partial(fit, jax.random.key(0), y)
