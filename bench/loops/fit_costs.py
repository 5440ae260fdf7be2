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

CALL_SECONDS = 5e-6  # what JAX takes to start any program
HOPELESS = 9  # A way that is this many times slower than the scan need not be predicted well.
OTHER_WAYS = [Way.MACHINE_CODE, Way.KERNEL]


def scan_of(f, params):
    equations = jaxprs.equations_in(jax.make_jaxpr(f)(params))
    (settings,) = (one.params for one in equations if one.primitive.name == "scan")
    return analysis_of(settings)


def measured(case, training):
    """Each way's seconds."""
    f, params = case()
    scan = scan_of(f, params)
    ways = {w: jseq.fuse(f, implementation=w) for w in OTHER_WAYS if not scan.obstacles(w)}
    calls = {
        way: timing.compiled(timing.trained(g) if training else g, params)[0]
        for way, g in ({Way.SCAN: f} | ways).items()
    }
    return dict(zip(calls, timing.seconds_of(list(calls.values())), strict=True))


def work_of(way, scan, training):
    """In the whole loop, and the nanoseconds of its stages."""
    if way is Way.SCAN:
        return np.multiply(scan.work, scan.length), 0
    route = scan.route(way)
    if way is Way.MACHINE_CODE:
        return np.array(route.loop.work), 0
    staged = costs.in_stages(route.staged_work, training)
    return np.multiply(route.work(), scan.length), staged * scan.length


def fitted(way, training, cases):
    """By the errors' logarithms, with no rate below zero."""
    works, others = [], []  # as shares of each case's time
    for scan, seconds in cases.values():
        if (own := seconds.get(way, np.inf)) < HOPELESS * seconds[Way.SCAN]:
            work, staged = work_of(way, scan, training)
            works.append(work * 1e-9 / own)
            others.append((CALL_SECONDS + staged * 1e-9) / own)
    scales = np.where(np.any(works, 0), np.max(works, 0), np.inf)
    works, others = np.divide(works, scales), np.array(others)
    shares = least_squares(
        lambda shares: np.log(works @ shares + others),
        nnls(works, 1 - others)[0] + 1e-3,
        bounds=(0, np.inf),
        loss="soft_l1",  # XLA has cliffs, which are not to bend the rest.
        f_scale=0.3,
    ).x
    rates = np.where(shares < 1e-3, 0, shares) / scales
    return type(costs.RATES[training][way])(*(float(f"{rate:.2g}") for rate in rates))


def report(training, cases):
    print("training:" if training else "inference:")
    for way in Way:
        costs.RATES[training][way] = rates = fitted(way, training, cases)
        named = ", ".join(f"{name}={rate:g}" for name, rate in rates._asdict().items() if rate)
        print(f"  {way}: {type(rates).__name__}({named}),")
    gains, best = {}, []
    for name, (scan, seconds) in cases.items():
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
        report(training, {k: (scan_of(*case()), measured(case, training)) for k, case in cases})
