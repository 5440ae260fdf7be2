"""Loops of the kinds that people report as slow in JAX."""

import importlib.util

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, nn, random

from bench.loops.timing import Problem


def buffer_recurrence(steps=200_000):
    """Each step reads back what the last one wrote."""

    def write(t, x):
        return x.at[t + 1].set(4 * x[t] * (1 - x[t]))

    def orbit(first):
        return lax.fori_loop(0, steps, write, jnp.zeros(steps + 1).at[0].set(first))

    return Problem(orbit, (np.float32(0.1),))


def many_leaves():
    """A carry of 400 small arrays, where the time to compile matters most."""

    def step(parts, _):
        return [jnp.tanh(a + b) for a, b in zip(parts, parts[1:] + parts[:1], strict=True)], None

    parts = list(np.random.default_rng(0).standard_normal((400, 4), np.float32))
    return Problem(lambda parts: lax.scan(step, parts, length=100)[0], (parts,))


def crf_17_tags():
    def log_partition(transitions, scores):
        def step(paths, score):
            return nn.logsumexp(paths[:, None] + transitions, 0) + score, None

        return nn.logsumexp(lax.scan(step, scores[0], scores[1:])[0])

    key = random.key(0)
    params = random.normal(key, (17, 17)), random.normal(key, (32, 60, 17))
    return Problem(lambda p: jax.vmap(log_partition, (None, 0))(*p).mean(), (params,), jax.grad)


def stiff_solve():
    """Robertson's three reactions, by an implicit method."""
    import diffrax

    def rates(t, y, k):
        decay, pair, back = k[0] * y[0], k[1] * y[1] ** 2, k[2] * y[1] * y[2]
        return jnp.stack([back - decay, decay - pair - back, pair])

    def solve(k):
        term, solver, first = diffrax.ODETerm(rates), diffrax.Kvaerno5(), jnp.array([1.0, 0, 0])
        steps = diffrax.PIDController(rtol=1e-8, atol=1e-8)
        return diffrax.diffeqsolve(
            term, solver, 0.0, 100.0, 2e-4, first, k, stepsize_controller=steps
        ).ys

    return Problem(solve, (np.array([0.04, 3e7, 1e4]),), x64=True)


def stopping_times():
    """100,000 short `while_loop`s under `vmap`."""

    def mean_wait(cdf, wages, key):
        def offer(state):
            key, now = random.split(state[1])
            return state[0] + 1, key, wages[jnp.searchsorted(cdf, random.uniform(now))] >= 35

        def search(key):
            return lax.while_loop(lambda state: ~state[2], offer, (0, key, False))[0]

        return jax.vmap(search)(random.split(key, 100_000)).mean()

    return Problem(mean_wait, (jnp.arange(1, 52) / 51, jnp.linspace(10, 60, 51), random.key(0)))


def sums_over_edges(nodes=44):
    """A cable equation on a tree, by gathers and `.at[].add`."""
    children = np.arange(1, nodes)
    parents = (children - 1) // 2
    sinks, sources = np.r_[children, parents], np.r_[parents, children]

    def cable(leak, current):
        def step(v, injected):
            links = 1 + 0.1 * jnp.tanh(v[sources] - v[sinks])
            diagonal = (1 + leak * nn.sigmoid(v)).at[sinks].add(links)
            inflow = jnp.zeros(nodes).at[sinks].add(links * v[sources])
            return (v + inflow).at[0].add(injected) / diagonal, v[0]

        return lax.scan(step, jnp.zeros(nodes), current)[1].sum()

    return Problem(cable, (np.full(nodes, 0.3), np.sin(np.arange(400) / 20)), jax.grad, x64=True)


def spin_flips(steps=20_000):
    """Simulated annealing, by `.at[].multiply`."""

    def anneal(coupling, key):
        def flip(t, state):
            spins, key = state
            key, where, whether = random.split(key, 3)
            i = random.randint(where, (), 0, len(spins))
            cost = 2 * spins[i] * (coupling[i] @ spins)
            accept = random.uniform(whether) < jnp.exp(-cost * t / steps)
            return spins.at[i].multiply(jnp.where(accept, -1, 1)), key

        return lax.fori_loop(0, steps, flip, (jnp.ones(len(coupling)), key))[0]

    upper = np.triu(np.random.default_rng(0).integers(-2, 3, (20, 20)), 1).astype(np.float32) / 8
    return Problem(anneal, (upper + upper.T, random.key(0)))


def tree_elimination(nodes=400):
    """An inner loop that updates one entry, through an index array of length one."""

    def solve(rights, children, parents):
        def fold(k, state):
            diagonal, right = state
            child, parent = children[k], parents[k]
            share = 1 / diagonal[child]
            return diagonal.at[parent].add(-share), right.at[parent].add(share * right[child])

        def step(v, right):
            return lax.fori_loop(0, nodes - 1, fold, (5 + v * v, right))[1], None

        return lax.scan(step, jnp.zeros(nodes), rights)[0]

    children = np.arange(nodes - 1, 0, -1)[:, None]
    rights = np.sin(np.arange(50.0 * nodes)).reshape(50, nodes)
    return Problem(solve, (rights, children, (children - 1) // 2), x64=True)


CASES = {
    case.__name__: case
    for case in [
        buffer_recurrence,
        many_leaves,
        crf_17_tags,
        *([stiff_solve] if importlib.util.find_spec("diffrax") else []),
        stopping_times,
        sums_over_edges,
        spin_flips,
        tree_elimination,
    ]
}
