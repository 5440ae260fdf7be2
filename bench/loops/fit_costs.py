"""Fits the cost model's rates, for jseq/_src/backends/costs.py: python -m bench.loops.fit_costs"""

import statistics

import jax
import numpy as np
from scipy.optimize import least_squares, nnls

import jseq
from bench.loops import grid, timing
from jseq._src.backends import costs
from jseq._src.backends.costs import Way
from jseq._src.core.requests import Ask
from jseq._src.dispatch.notes import Target
from jseq._src.jax_utils import jaxprs
from jseq._src.loops.analysis import analysis_of
from jseq._src.loops.decision import decide

CALL_SECONDS = 1.5e-5  # what JAX takes to start any program
HOPELESS = 4  # A way that is this many times slower than the scan need not be predicted well.
OTHER_WAYS = [Way.MACHINE_CODE, Way.KERNEL]


def scan_of(f, params):
    equations = jaxprs.equations_in(jax.make_jaxpr(f)(params))
    (settings,) = (one.params for one in equations if one.primitive.name == "scan")
    return analysis_of(settings)


def measured(case, training):
    """Each way's seconds, and whether XLA made one function of the plain scan by itself."""
    f, params = case()
    scan = scan_of(f, params)
    ways = {w: jseq.fuse(f, implementation=w) for w in OTHER_WAYS if not scan.obstacles(w)}
    calls = {
        way: timing.compiled(timing.trained(g) if training else g, params)[0]
        for way, g in ({Way.SCAN: f} | ways).items()
    }
    seconds = dict(zip(calls, timing.seconds_of(list(calls.values())), strict=True))
    return seconds, "xla_cpu_small_call" in calls[Way.SCAN].func.as_text()


def fitted(way, training, cases):
    """By the errors' logarithms, with no rate below zero."""
    works, others = [], []  # as shares of each case's time
    for scan, seconds, is_tiny in cases.values():
        own = seconds.get(way, np.inf)
        is_tiny &= not scan.work.random_bits  # These are drawn in a tiny loop.
        if own < HOPELESS * seconds[Way.SCAN] and not (way is Way.SCAN and is_tiny):
            route = None if way is Way.SCAN else scan.route(way)
            staged = costs.in_stages(route.staged_work, training) if route else 0
            works.append(
                np.multiply(route.work() if route else scan.work, scan.length * 1e-9 / own)
            )
            others.append((CALL_SECONDS + staged * scan.length * 1e-9) / own)
    scales = np.where(np.any(works, 0), np.max(works, 0), np.inf)
    works, others = np.divide(works, scales), np.array(others)
    shares = least_squares(
        lambda shares: np.log(works @ shares + others),
        nnls(works, 1 - others)[0] + 1e-3,
        bounds=(0, np.inf),
    ).x
    rates = np.where(shares < 1e-3, 0, shares) / scales
    return type(costs.RATES[training][way])(*(float(f"{rate:.2g}") for rate in rates))


def report(training, cases):
    print("training:" if training else "inference:")
    for way in Way:
        costs.RATES[training][way] = rates = fitted(way, training, cases)
        print(f"  {way}: {type(rates).__name__}({', '.join(f'{rate:g}' for rate in rates)}),")
    gains, best = {}, []
    for name, (scan, seconds, _) in cases.items():
        moving = (True,) * len(scan.body.invars) if training else None
        way = decide(scan, Ask.FASTEST, moving, Target()).way
        gains[name, way.value] = seconds[Way.SCAN] / seconds[way]
        best.append(seconds[Way.SCAN] / min(seconds.values()))
    means = map(statistics.geometric_mean, (gains.values(), best))
    print("  {:.2f}x of a possible {:.2f}x. The worst:".format(*means))
    print(*(f"    {k} {gains[k]:.2f}x" for k in sorted(gains, key=gains.get)[:8]), sep="\n")


if __name__ == "__main__":
    for training in (False, True):
        cases = grid.FITTED.items()
        report(training, {k: (scan_of(*case()), *measured(case, training)) for k, case in cases})
