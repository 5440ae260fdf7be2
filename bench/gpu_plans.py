"""Times each pass of the GPU kernel under its likeliest plans, beside the planner's estimates.

    python -m bench.gpu_plans [PLANS_OF_EACH_KIND]

This is the data to which `Plan.cost` is fitted. A time includes XLA's products, which no plan
changes, so compare the plans of one line with each other.
"""

import dataclasses
import functools
import sys
import timeit
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

import jseq
from bench.cases import GATES, Case
from bench.contenders.jax_trials import device_data
from bench.suites import GPU_CASES, ODD_GPU_CASES
from jseq._src.backends.cuda import plan
from jseq._src.backends.cuda.backend import CUDA, Cuda

CALLS = 10


def timer(backend: Cuda, case: Case, chosen: plan.Plan) -> Callable[[], float]:
    """Compiles a pass, and gives what measures its nanoseconds for each step."""

    def planner(task: plan.Task, limits: plan.Limits) -> list[plan.Plan]:
        return [chosen] if task.backward == chosen.backward else plan.ranked(task, limits)

    forced = dataclasses.replace(backend, planner=planner, proven=True)
    params, x, *_ = device_data(case)

    def run(params: Any, x: jax.Array) -> jax.Array:
        return getattr(jseq, case.cell)(params, x, implementation=forced)[0]

    function = jax.grad(lambda *args: (run(*args) ** 2).sum()) if chosen.backward else run
    compiled = jax.jit(function).lower(params, x).compile()

    def calls() -> None:
        jax.block_until_ready([compiled(params, x) for _ in range(CALLS)])

    return lambda: min(timeit.repeat(calls, number=1, repeat=3)) / CALLS / case.steps * 1e9


def sweep(backend: Cuda, cases: Sequence[Case], count: int) -> None:
    limits = backend.find_gpu().limits
    print(limits, "\nunits x rows, c if clustered: measured (estimated) ns for each step")
    for case in (dataclasses.replace(case, layers=1) for case in cases):
        for backward in (False, True):
            task = plan.Task(
                GATES[case.cell], case.hidden, 1, backward, case.batch, case.directions
            )
            ranked = plan.ranked(task, limits)
            plans = [p for p in ranked if not p.clustered][:count]
            plans += [p for p in ranked if p.clustered][:count]
            with ThreadPoolExecutor() as threads:  # All are compiled before any is timed.
                timers = list(threads.map(functools.partial(timer, backend, case), plans))
            figures = [
                f"{p.units}x{p.rows}{'c' * p.clustered}: {ns():.0f} ({p.cost(task, limits):.0f})"
                for p, ns in zip(plans, timers, strict=True)
            ]
            print(
                case.cell, case.shape, "training" if backward else "forward", *figures, flush=True
            )


if __name__ == "__main__":
    sweep(CUDA, GPU_CASES + ODD_GPU_CASES, int(sys.argv[1]) if sys.argv[1:] else 2)
