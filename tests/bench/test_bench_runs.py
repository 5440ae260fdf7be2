"""The benchmark's contenders and processes at toy sizes. No figure is compared with a bound."""

import importlib
import json
import re
import time
from pathlib import Path

import emulator
import jax
import numpy as np
import oracle
import pytest
from harness import assert_close

from bench import gpu_plans
from bench.__main__ import exit_status, main
from bench.cases import Case, make_data
from bench.contenders import (
    COMPARED_LEAVES,
    Contender,
    flax_nnx,
    for_cpu,
    jax_cudnn,
    jax_trials,
    linear,
    ours,
)
from bench.pool import Pool
from bench.race import Entry, Result, Rules, race


def expected_outputs(case):
    data = make_data(case)
    flags = {"lengths": data.lengths, "resets": data.resets}
    state = oracle.zero_state(case.cell, data.params, (case.batch,))
    if data.state:
        state = data.state if case.cell == "lstm" else data.state[0]
    y, _ = oracle.run(case.cell, data.params, data.x, state, **flags)
    if case.task != "training":
        return {"y": y}
    cotangents = 2 * y, jax.tree.map(np.zeros_like, state)
    grads, _, _ = oracle.gradients(case.cell, data.params, data.x, state, cotangents, **flags)
    return {f"{name}/{leaf}": grads[name][leaf] for name in grads for leaf in COMPARED_LEAVES}


@pytest.mark.parametrize(
    "contender, case",
    [
        (ours, Case(5, 3, 4, 6, task="training", ragged=True)),
        (ours, Case(5, 1, 4, 6, cell="gru", stateful=True)),
        (flax_nnx, Case(5, 3, 4, 6, 1, 2, task="training", ragged=True)),
        (flax_nnx, Case(20, 3, 4, 6, 2, 2, cell="gru", resets=True)),
        (jax_cudnn, Case(5, 3, 4, 6, task="training", stateful=True)),
    ],
    ids=lambda value: getattr(value, "label", None),
)
@pytest.mark.quick(2)
def test_contender_computes_the_case(contender, case):
    if contender is jax_cudnn and jax.default_backend() == "tpu":
        pytest.skip("no cuDNN on TPU")
    trial = contender.build(case)
    assert_close(trial.read(trial.run()), expected_outputs(case))


@pytest.mark.parametrize("cell", ["lstm", "gru"])
@pytest.mark.parametrize("contender", ["jseq", "jseq-constant", "flax", "onnxruntime", "openvino"])
def test_a_stream_gives_numpy_and_passes_its_state_on(contender, cell):
    entrant, case = for_cpu()[contender], Case(2, 3, 4, 6, 2, 2, cell, stateful=True, streamed=True)
    if contender in ("onnxruntime", "openvino"):
        pytest.importorskip(contender)
    trial = importlib.import_module(entrant.module).build(case, **entrant.options)
    params, x, state, *_ = make_data(case)
    state = state if cell == "lstm" else state[0]
    for _ in range(3):
        y, state = oracle.run(cell, params, x, state)
        result = trial.run()
        assert isinstance(result, np.ndarray)
        assert_close(trial.read(result), {"y": y})


@pytest.mark.parametrize("constant", [False, True])
def test_linear_contenders_compute_the_case(constant):
    case = Case(3, 2, 4, 4, cell="linear", task="training", complex=constant, constant=constant)
    a, b = linear.make_inputs(case)
    h, states = 0, []
    for a_t, b_t in zip(np.broadcast_to(a, b.shape), b, strict=True):
        states.append(h := a_t * h + b_t)
    for form in linear.FORMS.values():
        np.testing.assert_allclose(jax.jit(form)(a, b), states, atol=1e-5)
    trial = ours.build(case)
    np.testing.assert_allclose(trial.read(trial.run())["b"][-1], 2 * h.conj(), atol=1e-5)


def test_unroll_reaches_the_scan(monkeypatch):
    def lower(function, *args, read):
        jax.clear_caches()
        return jax.jit(function).lower(*args).as_text()

    monkeypatch.setattr(jax_trials, "jitted_trial", lower)
    for name in ("ACCELERATOR_UNROLL", "cpu_plan"):  # The contender changes them for its process.
        monkeypatch.setattr(ours.plan, name, getattr(ours.plan, name))
    unrolls, scan = [], jax.lax.scan
    monkeypatch.setattr(
        jax.lax, "scan", lambda *a, **k: unrolls.append(k.get("unroll")) or scan(*a, **k)
    )
    ours.build(Case(16, 3, 4, 6), unroll=8)
    jax.clear_caches()  # or later tests could meet this plan
    assert set(unrolls) == {8}


def race_toys(tmp_path, modules_and_faults, **pool_options):
    env = {"PYTHONPATH": str(Path(__file__).parent)}
    field = {
        name: Contender(name, module, {"fault": fault}, env)
        for name, (module, fault) in modules_and_faults.items()
    }
    with Pool(field, tmp_path / "log", **pool_options) as pool:
        results = race(pool, [Entry(name, Case(1, 1, 1, 1)) for name in field], Rules(2, 1e-4))
    return {entry.contender: result for entry, result in results.items()}


def test_race_goes_on_without_those_that_fail(tmp_path):
    field = {fault: ("toy_contender", fault) for fault in ("wrong", "crash", "raise")}
    field |= {"pytorch": ("toy_contender", None), "absent": ("no_such_framework", None)}
    results = race_toys(tmp_path, field)
    assert {name: (result.status, result.reason) for name, result in results.items()} == {
        "wrong": ("failed", "disagrees with pytorch by 1.0e+00"),
        "crash": ("failed", "exited with 3"),
        "raise": ("failed", "RuntimeError: no such kernel"),
        "pytorch": ("done", None),
        "absent": ("skipped", "No module named 'no_such_framework'"),
    }
    assert [name for name, result in results.items() if result.seconds is not None] == ["pytorch"]


def test_deadline_skips_what_is_left(tmp_path):
    late = race_toys(tmp_path, {"late": ("toy_contender", None)}, deadline=time.monotonic())["late"]
    assert (late.status, late.reason) == ("skipped", "out of time")


def run_bench(tmp_path, arguments):
    assert main([*arguments.split(), "--rounds=1", f"--out={tmp_path / 'run'}"]) == 0
    return json.loads((tmp_path / "run.json").read_text()), (tmp_path / "run.md").read_text()


@pytest.mark.full
def test_run_on_cpu_writes_json_and_a_table(tmp_path):
    run, table = run_bench(tmp_path, "--case 5,3,4,6 --contenders jseq,flax")
    (row,) = run["suites"][0]["rows"]
    jseq, flax = row["results"]["jseq"], row["results"]["flax"]
    assert row["ratio"] == flax["seconds"] / jseq["seconds"]
    assert row["peak_share"] == row["gflops"] / run["peak"]["gflops"]
    assert jseq["error"] < 1e-2 and "compile_seconds" in jseq
    assert "| 5,3,4,6,1,1 lstm inference |" in table


@pytest.mark.full
def test_a_run_that_is_all_skipped_fails(tmp_path, capsys):
    arguments = "scan-bfloat16 --accelerator --contenders jseq --deadline 1e-9"
    assert main([*arguments.split(), f"--out={tmp_path / 'run'}"]) == 1
    assert "Every race was skipped" in capsys.readouterr().out


@pytest.mark.parametrize(
    "kernel, peer, status", [("done", "skipped", 0), ("skipped", "done", 1), ("done", "failed", 1)]
)
def test_the_kernel_must_be_timed_and_nothing_fail(kernel, peer, status):
    statuses = {"jseq-native": kernel, "flax": peer}
    results = {Entry(name, Case(1, 1, 1, 1)): Result(one) for name, one in statuses.items()}
    assert exit_status(results) == status


@pytest.mark.full
def test_accelerator_harness_runs(tmp_path):
    arguments = "scan-bfloat16 --accelerator --case 9,3,4,6 --contenders jseq-unroll4"
    run, table = run_bench(tmp_path, arguments)
    result = run["suites"][0]["rows"][0]["results"]["jseq-unroll4"]
    assert result["status"] == "done" and "seconds" in result
    assert ("A rehearsal on CPU" in table) == (jax.default_backend() == "cpu")


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("dens", "no suite matches 'dens'"),
        ("dense --contenders torch", "no contender matches 'torch'"),
        ("dense-training --contenders openvino", "none of these contenders"),
        ("dense --rounds 0", "invalid positive_integer"),
        ("--case 5,3", "expected positive T,B,I,H"),
    ],
)
def test_bad_arguments_are_named(arguments, message, capsys):
    with pytest.raises(SystemExit):
        main(arguments.split())
    assert message in capsys.readouterr().err


@pytest.mark.emulated
def test_the_sweep_of_gpu_plans_times_both_passes_and_both_kinds_of_team(capsys):
    gpu_plans.sweep(emulator.BACKEND, [Case(2, 1, 4, 20)], 1)
    *_, forward, training = capsys.readouterr().out.splitlines()
    for line in (forward, training):
        assert re.search(r" 32x1: [1-9]\d* \(\d+\) 16x1c: [1-9]", line)
