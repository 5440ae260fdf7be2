"""Races loops under `jseq.fuse` against themselves: python -m bench.loops [SUITE or CASE]..."""

import importlib
import statistics
import sys

import jseq
from bench.loops import timing

SUITES = ("libraries", "natural", "grid")


def prepared(case):
    """For inference and for training, the plain and the fused call, each with its compile time."""
    f, params = case()
    passes = (f, jseq.fuse(f)), (timing.trained(f), timing.trained(jseq.fuse(f)))
    pairs = [[timing.compiled(g, params) for g in pair] for pair in passes]
    for pair in pairs:
        timing.assert_agree([call for call, _ in pair])
    return pairs


def report(suite, cases):
    print(f"\n{suite:34} inference  training  time to compile")
    rows = []
    for name, pairs in cases.items():
        times = [timing.seconds_of([call for call, _ in pair]) for pair in pairs]
        plain, fused = (sum(pair[n][1] for pair in pairs) for n in (0, 1))
        rows.append([*(a / b for a, b in times), fused / plain])
        print(f"  {name:30}", *(f"{a:9.2f}x" for a in rows[-1]), flush=True)
    columns = list(zip(*rows, strict=True))
    print(f"  {'geometric mean':30}", *(f"{statistics.geometric_mean(a):9.2f}x" for a in columns))
    print(f"  {'worst':30}", *(f"{a:9.2f}x" for a in (*map(min, columns[:2]), max(columns[2]))))


def chosen(names):
    for suite in SUITES:
        cases = importlib.import_module(f"bench.loops.{suite}").CASES
        if cases := {k: v for k, v in cases.items() if not names or {k, suite} & set(names)}:
            yield suite, cases


if __name__ == "__main__":
    for suite, cases in chosen(sys.argv[1:]):
        report(suite, {name: prepared(case) for name, case in cases.items()})
