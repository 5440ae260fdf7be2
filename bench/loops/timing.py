"""Times several programs in turn, so that a noisy host slows them all alike."""

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable

import jax
import numpy as np

ROUNDS, SECONDS = 5, 0.015  # for each program


@dataclasses.dataclass(frozen=True)
class Problem:
    """`f(*args)`, to be compiled and called under `jax.enable_x64(x64)`."""

    f: Callable
    args: tuple
    gradient: Callable | None = None  # from `f` to the function that training times
    is_mapped: bool = False  # over the first axis of every argument, outside the gradient
    x64: bool = False

    def compiled(self, f):
        return compiled(jax.vmap(f) if self.is_mapped else f, *jax.device_put(self.args))


def trained(f):
    return jax.grad(lambda p: sum((a**2).mean() for a in jax.tree.leaves(f(p))))


def compiled(f, *args):
    """A call with no arguments, and the seconds that tracing and compiling took."""
    start = time.process_time()
    program = jax.jit(f).lower(*args).compile()
    return functools.partial(program, *args), time.process_time() - start


def assert_agree(calls):
    first, *others = (jax.tree.leaves(call()) for call in calls)
    scale = max(np.linalg.norm(a) for a in first)
    for leaves in others:
        for want, got in zip(first, leaves, strict=True):
            if not np.linalg.norm(got - want) <= 5e-3 * scale + 1e-9:
                raise AssertionError("the results differ")


def seconds_of(calls, wait=jax.block_until_ready):
    """The 20th percentile of each one's times."""
    times = [[] for _ in calls]
    for _ in range(ROUNDS):
        for call, own in zip(calls, times, strict=True):
            wait(call())  # This one finds the caches and the heap as another program left them.
            end = time.perf_counter() + SECONDS
            while (start := time.perf_counter()) < end:
                wait(call())
                own.append(time.perf_counter() - start)
    return [float(np.percentile(own, 20)) for own in times]


def print_table(title, columns, rows):
    """Prints each `(name, ratios)` as it comes, and then the geometric means and the worst.

    `columns` gives for each heading the function that picks its worst. A ratio may be None.
    """

    def line(name, ratios):
        cells = ("-" if ratio is None else f"{ratio:.2f}x" for ratio in ratios)
        print(f"  {name:30}", *(f"{cell:>10}" for cell in cells), flush=True)

    print(f"\n{title:32}", *(f"{heading:>10}" for heading in columns))
    table = []
    for name, ratios in rows:
        line(name, ratios)
        table.append(ratios)
    found = [[a for a in column if a is not None] for column in zip(*table, strict=True)]
    line("geometric mean", (statistics.geometric_mean(a) if a else None for a in found))
    line(
        "worst", (worst(a, default=None) for worst, a in zip(columns.values(), found, strict=True))
    )
