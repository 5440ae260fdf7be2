"""Times several programs in turn, so that a noisy host slows them all alike."""

import functools
import time

import jax
import numpy as np

SECONDS = 0.06  # for each program


def trained(f):
    return jax.grad(lambda p: sum((a**2).mean() for a in jax.tree.leaves(f(p))))


def compiled(f, params):
    """A call with no arguments, and the seconds that tracing and compiling took."""
    start = time.process_time()
    program = jax.jit(f).lower(params).compile()
    return functools.partial(program, params), time.process_time() - start


def assert_agree(calls):
    first, *others = (jax.tree.leaves(call()) for call in calls)
    scale = max(np.linalg.norm(a) for a in first)
    for leaves in others:
        for want, got in zip(first, leaves, strict=True):
            if not np.linalg.norm(got - want) <= 5e-3 * scale + 1e-9:
                raise AssertionError("the results differ")


def seconds_of(calls):
    """The 20th percentile of each one's times."""
    times, end = [[] for _ in calls], time.perf_counter() + SECONDS * len(calls)
    while len(times[0]) < 7 or time.perf_counter() < end:
        for call, own in zip(calls, times, strict=True):
            start = time.perf_counter()
            jax.block_until_ready(call())
            own.append(time.perf_counter() - start)
    return [float(np.percentile(own, 20)) for own in times]
