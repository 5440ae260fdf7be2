"""The report's arithmetic: from results to ratios and means, as plain data for JSON."""

import statistics
from collections.abc import Mapping
from dataclasses import asdict

from bench.cases import Case
from bench.contenders import Contender
from bench.race import Entry, Result
from bench.suites import Suite


def summarise(
    suite: Suite,
    results: Mapping[Entry, Result],
    contenders: Mapping[str, Contender],
    peak_gflops: float | None,
) -> dict:
    rows = [_row(suite, case, results, contenders, peak_gflops) for case in suite.cases]
    ratios = [row["ratio"] for row in rows if row["ratio"]]
    mean = statistics.geometric_mean(ratios) if ratios else None
    worst = (max if suite.cost else min)(ratios, default=None)
    return {
        "name": suite.name,
        "title": suite.title,
        "metric": suite.metric,
        "ours": suite.ours,
        "lower_is_better": suite.cost,
        "geometric_mean": mean,
        "worst": worst,
        "complete": all(row["complete"] for row in rows),
        "rows": rows,
    }


def _row(
    suite: Suite,
    case: Case,
    results: Mapping[Entry, Result],
    contenders: Mapping[str, Contender],
    peak_gflops: float | None,
) -> dict:
    columns = suite.columns(case, contenders)
    measured = {heading: results[entry] for heading, entry in columns.items() if entry in results}

    def figure(heading: str, metric: str) -> float | None:
        result = measured.get(heading)
        return getattr(result, metric) if result and result.status == "done" else None

    seconds, flops = figure(suite.ours, "seconds"), case.flops()
    gflops = flops / seconds / 1e9 if flops and seconds else None
    peak_share = gflops / peak_gflops if gflops and peak_gflops else None
    entered = [heading for heading in map(suite.heading, suite.peers) if heading in columns]
    peers = {heading: value for heading in entered if (value := figure(heading, suite.metric))}
    best = min(peers, key=peers.__getitem__, default=None)
    ratio = None
    if best and (ours := figure(suite.ours, suite.metric)):
        ratio = ours / peers[best] if suite.cost else peers[best] / ours
        if suite.per_operation:
            ratio *= flops / columns[best].case.flops()
    return {
        "case": case.label,
        "shape": case.shape,
        "ratio": ratio,
        "best_peer": best,
        # A missing peer might have been the best one.
        "complete": ratio is not None and len(peers) == len(entered),
        "gflops": gflops,
        "peak_share": peak_share,
        "results": {
            heading: {key: value for key, value in asdict(result).items() if value is not None}
            for heading, result in measured.items()
        },
    }
