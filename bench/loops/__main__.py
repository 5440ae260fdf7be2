"""Races loops under `jseq.fuse` against themselves: python -m bench.loops [SUITE or CASE]..."""

import importlib
import sys

import jax

import jseq
from bench.loops import timing

SUITES = ("libraries", "natural", "grid", "narrow", "reports")


def problem_of(case):
    made = case()
    if isinstance(made, timing.Problem):
        return made
    f, params = made
    return timing.Problem(f, (params,), timing.trained)


def prepared(problem):
    """For inference and any training, the plain and the fused call, each with its compile time."""
    passes = [(problem.f, jseq.fuse(problem.f))]
    if problem.gradient:
        passes.append(tuple(map(problem.gradient, passes[0])))
    with jax.enable_x64(problem.x64):
        pairs = [[problem.compiled(f) for f in pair] for pair in passes]
        for pair in pairs:
            timing.assert_agree([call for call, _ in pair])
    return pairs


def ratios(problem, pairs):
    with jax.enable_x64(problem.x64):
        times = [timing.seconds_of([call for call, _ in pair]) for pair in pairs]
    inference, *training = (plain / fused for plain, fused in times)
    plain, fused = (sum(pair[n][1] for pair in pairs) for n in (0, 1))
    return inference, training[0] if training else None, fused / plain


def chosen(names):
    """Each table's title and cases. A suite has `CASES`, or several `TABLES` of them."""
    for suite in SUITES:
        module = importlib.import_module(f"bench.loops.{suite}")
        for title, cases in (getattr(module, "TABLES", None) or {suite: module.CASES}).items():
            if cases := {k: v for k, v in cases.items() if not names or {k, suite} & set(names)}:
                yield title, cases


def main(names):
    for title, cases in chosen(names):
        problems = {name: problem_of(case) for name, case in cases.items()}
        programs = {name: prepared(problem) for name, problem in problems.items()}
        rows = ((name, ratios(problems[name], pairs)) for name, pairs in programs.items())
        timing.print_table(title, {"inference": min, "training": min, "compiling": max}, rows)


if __name__ == "__main__":
    main(sys.argv[1:])
