"""The benchmark's plans, checks and ratios, on made-up results."""

import json

import numpy as np
import pytest

from bench import contenders, report, suites
from bench.cases import Case
from bench.race import TOLERANCES, Entry, Result, check_agreement
from bench.suites import Suite
from bench.summary import summarise

FIELD = contenders.for_cpu()
SUITES = {suite.name: suite for suite in suites.for_cpu()}
FIRST, SECOND = Case(5, 2, 3, 4), Case(6, 2, 3, 4)


def test_case_is_read_from_the_command_line():
    expected = Case(5, 2, 3, 4, 3, 2, cell="gru", task="training", ragged=True, dtype="mixed")
    assert Case.parse("5,2,3,4,3,2,gru,training,ragged,mixed") == expected


@pytest.mark.parametrize(
    "text", ["", "5,2,3", "5,0,3,4", "5,2,3,4,1,3", "5,2,3,4,fast", "gru,5,2,3,4"]
)
def test_bad_case_is_refused(text):
    with pytest.raises(ValueError, match="expected"):
        Case.parse(text)


def test_flops_count_the_products_of_real_steps():
    first_input, others = 3 * 16, 4 * 16 + 8 * 16 + 4 * 16  # multiply-adds in one row's step
    assert Case(5, 2, 3, 4, 2, 2).flops() == 2 * 20 * (first_input + others)
    assert Case(5, 2, 3, 4, 2, 2, task="training").flops() == 2 * 20 * (
        2 * first_input + 3 * others
    )
    ragged = Case(50, 9, 3, 4, cell="gru", ragged=True)
    assert ragged.flops() == 2 * ragged.mask().sum() * 7 * 12 < 2 * 450 * 7 * 12


def test_every_case_has_jseq_and_a_rival():
    for suite in SUITES.values():
        assert suite.cases, suite.name
        for case in suite.cases:
            columns = suite.columns(case, FIELD)
            assert {entry.contender for entry in columns.values()} <= set(FIELD)
            assert suite.ours in columns
            assert set(map(suite.heading, suite.peers)) & {*columns}


def test_odd_suites_are_the_same_races_on_other_shapes():
    twins = [(SUITES[name[4:]], odd) for name, odd in SUITES.items() if name.startswith("odd-")]
    assert {"dense", "ragged-training", "short", "prepared"} <= {usual.name for usual, _ in twins}
    for usual, odd in twins:
        assert (odd.ours, odd.peers) == (usual.ours, usual.peers)
        assert not {case.shape for case in odd.cases} & {case.shape for case in usual.cases}


def test_suites_share_their_measurements():
    races = suites.plan([SUITES[name] for name in ("dense", "xla", "bfloat16")], FIELD)
    assert len(races) == len(suites.DENSE + suites.ODD_DENSE)
    for entries in races[: len(suites.DENSE)]:
        names = [entry.contender for entry in entries]
        assert (names.count("jseq"), names.count("jseq-xla"), names.count("flax")) == (2, 1, 1)


@pytest.mark.parametrize(
    "y, reason",
    [
        ([1.0, 2.00001], None),
        ([1.0, 2.01], "disagrees with flax by 5.0e-03"),
        ([[1.0, 2.0]], "disagrees with flax by inf"),
        ([1.0, np.nan], "its outputs are not finite"),
    ],
)
def test_jseq_is_held_to_a_peers_outputs(y, reason):
    ours, peer = Entry("jseq", FIRST), Entry("flax", FIRST)
    results = {ours: Result(), peer: Result()}
    check_agreement(
        {ours: {"y": np.array(y)}, peer: {"y": np.array([1.0, 2.0])}}, results, TOLERANCES
    )
    assert (results[ours].status, results[ours].reason) == ("failed" if reason else "done", reason)
    assert results[peer].status == "done"


def summary_of(failed=None, **options):
    seconds = {FIRST: (1, 8, 9), SECOND: (2, 3, 1)}
    results = {
        Entry(name, case): Result("failed" if name == failed else "done", seconds=value)
        for case, values in seconds.items()
        for name, value in zip(("jseq", "flax", "pytorch"), values, strict=True)
    }
    suite = Suite("toy", "Toy", list(seconds), ["flax", "pytorch"], **options)
    return summarise(suite, results, FIELD, peak_gflops=4 * FIRST.flops() / 1e9)


def test_ratio_is_against_the_fastest_peer_on_each_case():
    summary = summary_of()
    rows = summary["rows"]
    assert [(row["best_peer"], row["ratio"]) for row in rows] == [("flax", 8), ("pytorch", 0.5)]
    assert (summary["geometric_mean"], summary["worst"]) == pytest.approx((2, 0.5))
    assert rows[0]["peak_share"] == pytest.approx(0.25)
    assert "**8000**" in report.suite_table(summary)


def test_cost_is_worst_where_it_is_highest():
    summary = summary_of(cost=True)
    assert [row["ratio"] for row in summary["rows"]] == [1 / 8, 2]
    assert summary["worst"] == 2


@pytest.mark.parametrize("failed", [None, "pytorch", "jseq"])
def test_missing_result_shows_in_the_overview(failed):
    overview = report.overview({"suites": [summary_of(failed=failed)]})
    assert ("toy (incomplete)" in overview) == bool(failed)


def test_chart_shows_the_ratios_of_a_complete_run(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    from bench import chart

    run = {
        "machine": {"cores": 2, "cpu": "Toy"},
        "suites": [summary_of() | {"name": name} for name in chart.PANELS],
    }
    for axes in chart.draw(run).axes:
        assert [bar.get_width() for bar in axes.patches] == [8, 0.5]

    results, picture = tmp_path / "results.json", tmp_path / "speed.png"
    results.write_text(json.dumps(run))
    chart.main([str(results), "--out", str(picture)])
    assert picture.read_bytes().startswith(b"\x89PNG")

    run["suites"][0] = summary_of(failed="pytorch") | {"name": "dense"}
    results.write_text(json.dumps(run))
    with pytest.raises(SystemExit):
        chart.main([str(results), "--out", str(picture)])
    assert "lacks a result" in capsys.readouterr().err
