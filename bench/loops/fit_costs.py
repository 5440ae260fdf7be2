"""Fits the cost model's rates, for jseq/_src/backends/costs.py: python -m bench.loops.fit_costs"""

import jax
import numpy as np
from scipy.optimize import nnls

import jseq
from bench.loops import grid, timing
from jseq._src.backends import costs
from jseq._src.backends.costs import Way
from jseq._src.jax_utils import jaxprs
from jseq._src.loops.plan import plan_for

CALL_SECONDS = 1e-5  # what JAX takes to start any program
HOPELESS = 4  # A way that is this many times slower than the scan need not be predicted well.


def plan_of(f, params):
    (scan,) = filter(jaxprs.is_scan, jaxprs.equations_in(jax.make_jaxpr(f)(params)))
    return plan_for(scan.params)


def prepared(case):
    """A call for each way that can run the case, and each pass."""
    f, params = case()
    plan = plan_of(f, params)
    ways = {
        way: jseq.fuse(f, implementation=way) for way in list(Way)[1:] if not plan.obstacles(way)
    }
    return {
        (way, training): timing.compiled(timing.trained(g) if training else g, params)[0]
        for way, g in ({Way.SCAN: f} | ways).items()
        for training in (False, True)
    }


def measured(calls):
    return dict(zip(calls, timing.seconds_of(list(calls.values())), strict=True))


def fitted(way, training, plans, seconds):
    """By least squares of the relative errors, with no rate below zero."""
    works, times = [], []
    for name, plan in plans.items():
        if (own := seconds[name].get((way, training))) and own < HOPELESS * seconds[name][
            Way.SCAN, training
        ]:
            works.append(np.multiply(plan.work(way), plan.length) / (own * 1e9))
            times.append(1 - CALL_SECONDS / own)
    rates, _ = nnls(np.array(works), np.array(times))
    return type(costs.RATES[way][training])(*(float(f"{rate:.2g}") for rate in rates))


def report(plans, seconds):
    for way in Way:
        costs.RATES[way] = tuple(
            fitted(way, training, plans, seconds) for training in (False, True)
        )
        print(way, *(f"{type(rates).__name__}{tuple(rates)}" for rates in costs.RATES[way]))
    for training in (False, True):
        gains, best = {}, []
        for name, plan in plans.items():
            times = {
                way: t for (way, is_training), t in seconds[name].items() if is_training == training
            }
            way = min(
                times,
                key=lambda w: (
                    plan.nanoseconds(w, training) * (costs.MARGIN if w is Way.SCAN else 1)
                ),
            )
            gains[name, way.value] = times[Way.SCAN] / times[way]
            best.append(times[Way.SCAN] / min(times.values()))
        means = (np.exp(np.log(a).mean()) for a in (list(gains.values()), best))
        print(
            "training:" if training else "inference:",
            "{:.2f}x of a possible {:.2f}x".format(*means),
        )
        print("  worst:", *(f"{k} {gains[k]:.2f}x" for k in sorted(gains, key=gains.get)[:6]))


if __name__ == "__main__":
    report(
        {name: plan_of(*case()) for name, case in grid.FITTED.items()},
        {name: measured(prepared(case)) for name, case in grid.FITTED.items()},
    )
