"""Races whole programs under `jseq.enable()` against themselves."""

import argparse
import contextlib
import math
import statistics
import sys

from bench.pool import Withdrawn, Worker
from bench.programs import MODULES
from bench.race import relative_error

ROUNDS = 4
BUDGET = 0.2  # seconds of calls, for each side in each round
TOLERANCE = 5e-3


def race(name, tiny):
    """The gain once warm, the cost of the first call, and how far the results differ."""
    with contextlib.ExitStack() as stack:
        sides, starts = [], []
        for enabled in (False, True):
            side = Worker({}, sys.stderr, "bench.programs.worker")
            sides.append(stack.enter_context(contextlib.closing(side)))
            starts.append(side.ask("start", (name, enabled, tiny), math.inf))
        rounds = [[s.ask("sample", (BUDGET,), math.inf) for s in sides] for _ in range(ROUNDS)]
    plain, enabled = map(min, zip(*rounds, strict=True))
    (plain_first, expected), (enabled_first, results) = starts
    return plain / enabled, enabled_first / plain_first, relative_error(results, expected)


def show(name, gain, first_call, difference=None):
    last = "" if difference is None else f"{difference:12.0e}"
    print(f"{name:20}{gain:13.2f}x{first_call:11.2f}x{last}", flush=True)


def main():
    parser = argparse.ArgumentParser("python -m bench.programs", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(MODULES))
    parser.add_argument("--tiny", action="store_true", help="rehearse at the tests' sizes")
    options = parser.parse_args()
    if unknown := set(options.names) - set(MODULES):
        parser.error(f"no program is called {min(unknown)}. There are: {', '.join(MODULES)}")

    print(f"{'':20}  steady state  first call  difference", flush=True)
    rows, failed = [], []
    for name in options.names or MODULES:
        try:
            rows.append(row := race(name, options.tiny))
        except Withdrawn as problem:
            print(f"{name:20}  {problem.status}: {problem.reason}", flush=True)
            failed += [name] * (problem.status == "failed")
        else:
            show(name, *row)
            failed += [name] * (row[2] > TOLERANCE)
    if rows:
        gains, first_calls, differences = zip(*rows, strict=True)
        show("geometric mean", *map(statistics.geometric_mean, (gains, first_calls)))
        show("worst", min(gains), max(first_calls), max(differences))
    if failed:
        sys.exit(f"Failed or disagreed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
