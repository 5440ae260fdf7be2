"""Predators and prey from many starting points, with diffrax's adaptive steps."""

import functools

import diffrax
import jax
import jax.numpy as jnp

from bench.programs.data import normal

RATES = 1.5, 1.0, 3.0, 1.0


def field(t, y, rates):
    (prey, predators), (birth, hunting, death, feeding) = y, rates
    return jnp.stack([prey * (birth - hunting * predators), predators * (feeding * prey - death)])


def solve(rates, start, end):
    return diffrax.diffeqsolve(
        diffrax.ODETerm(field),
        diffrax.Tsit5(),
        t0=0,
        t1=end,
        dt0=0.1,
        y0=start,
        args=rates,
        saveat=diffrax.SaveAt(ts=jnp.linspace(0, end, 50)),
        stepsize_controller=diffrax.PIDController(rtol=1e-5, atol=1e-6),
    ).ys


def ensemble(tiny):
    count, end = (2, 1.0) if tiny else (128, 10.0)
    starts = jnp.exp(0.3 * normal(count, 2))
    return lambda rates: jax.vmap(lambda start: solve(rates, start, end))(starts)


def diffrax_solve(tiny):
    return functools.partial(jax.jit(ensemble(tiny)), jnp.array(RATES))


def diffrax_gradient(tiny):
    paths = ensemble(tiny)
    gradient = jax.value_and_grad(lambda rates: ((paths(rates) - 1) ** 2).mean())
    return functools.partial(jax.jit(gradient), jnp.array(RATES))
