"""What the GPU back end asks of the driver, and what it does when that or a compiler fails."""

import dataclasses
import functools
import itertools
import pickle
import types

import emulator
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from harness import (
    assert_close,
    cotangents_for,
    kernels_called,
    problem,
    run_python,
    sequence_function,
    with_gradients,
)
from jax.experimental.serialize_executable import serialize

import jseq.__main__
from jseq._src.backends.cuda import nvrtc, plan
from jseq._src.backends.cuda.kernel import Cubin
from jseq._src.backends.xla import taped_scan
from jseq._src.dispatch import choose

pytestmark = pytest.mark.emulated
OUT_OF_MEMORY, LAUNCH_FAILED, UNKNOWN = 2, 719, 999
ARGS = problem("lstm", hidden=40)
ORDINALS = itertools.count(1)


def backend(compile=emulator.compile_kernel, **changes):
    """A new one, which has not yet asked the driver anything."""
    find_gpu = functools.cache(lambda: emulator.describe(compile))
    return dataclasses.replace(emulator.BACKEND, find_gpu=find_gpu, **changes)


def with_plan(units, rows, clustered):
    return backend(planner=lambda task, _: [plan.Plan(*task[:4], units, rows, clustered)])


def edited(old, new):
    """A compiler that gets something wrong."""
    return lambda source, capability: emulator.compile_kernel(source.replace(old, new), capability)


@pytest.fixture
def install(monkeypatch):
    """Makes a back end the only kernel that the public names know."""

    def install(kernel):
        monkeypatch.setitem(choose._NAMED, None, (kernel, taped_scan.SCAN))
        monkeypatch.setitem(choose._NAMED, "native", (kernel,))

    return install


@pytest.fixture
def device():
    """Runs on a device that has loaded no kernel yet."""
    emulator.stand_in().stand_in_ordinal(ordinal := next(ORDINALS))
    yield ordinal
    emulator.stand_in().stand_in_ordinal(0)


def compiled(implementation):
    return jax.jit(sequence_function("lstm", implementation)).lower(*ARGS).compile()


def test_a_cooperative_launch_loads_once_and_clears_its_messages_each_time(device):
    program = compiled(with_plan(16, 2, False))
    with emulator.logged() as calls:
        for _ in range(2):
            assert_close(program(*ARGS), oracle.run("lstm", *ARGS))
    loading = "DevicePrimaryCtxRetain", "CtxPushCurrent_v2", "ModuleLoadData", "ModuleGetFunction"
    loading = *loading, "FuncSetAttribute", "CtxPopCurrent_v2"
    # Two teams of three blocks, each with two slots of 48 units by 2 rows.
    stream = device + 1
    launch = [("cuMemsetD32Async", 0, 2 * 2 * 96, stream), ("cuLaunchKernelEx", 3, 2, 1, 0, stream)]
    assert calls == [("cuDeviceGet", device), *((f"cu{name}",) for name in loading), *launch * 2]


@pytest.mark.parametrize("hidden, units, team, cluster", [(40, 64, 1, 0), (140, 16, 9, 9)])
def test_one_block_and_a_cluster_need_no_memory_cleared(hidden, units, team, cluster):
    args = problem("gru", hidden=hidden)
    run = jax.jit(sequence_function("gru", with_plan(units, 4, bool(cluster))))
    assert_close(run(*args), oracle.run("gru", *args))
    with emulator.logged() as calls:
        jax.block_until_ready(run(*args))
    assert calls == [("cuLaunchKernelEx", team, 1, 0, cluster, 1)]


@pytest.mark.parametrize(
    "function, code, cause",
    [
        ("cuDeviceGet", UNKNOWN, "error 999"),
        ("cuDevicePrimaryCtxRetain", OUT_OF_MEMORY, "out of memory"),
        ("cuModuleLoadData", OUT_OF_MEMORY, "out of memory"),
        ("cuModuleGetFunction", UNKNOWN, "error 999"),
        ("cuFuncSetAttribute", UNKNOWN, "error 999"),
        ("cuMemsetD32Async", LAUNCH_FAILED, "unspecified launch failure"),
        ("cuLaunchKernelEx", LAUNCH_FAILED, "unspecified launch failure"),
    ],
)
def test_a_failure_of_the_driver_is_an_exception_and_the_next_call_works(
    function, code, cause, device
):
    program = compiled(with_plan(16, 2, False))
    with (
        emulator.changed(**{function: code}),
        emulator.logged() as calls,
        pytest.raises(jax.errors.JaxRuntimeError, match=f"jseq: {function} failed: {cause}"),
    ):
        jax.block_until_ready(program(*ARGS))
    assert calls.count(("cuCtxPushCurrent_v2",)) == calls.count(("cuCtxPopCurrent_v2",))
    assert_close(program(*ARGS), oracle.run("lstm", *ARGS))


def test_blocks_that_cannot_all_run_at_once_fail_and_do_not_hang():
    program = compiled(with_plan(16, 2, False))
    with (
        emulator.changed(multiprocessors=5),
        pytest.raises(jax.errors.JaxRuntimeError, match="cuLaunchKernelEx failed"),
    ):
        jax.block_until_ready(program(*ARGS))


@pytest.mark.parametrize(
    "settings, clusters",
    [
        ({"major": 8, "minor": 9, "multiprocessors": 24, "shared_bytes": 99 << 10}, ()),
        ({"multiprocessors": 24, "largest_cluster": 8}, (12, 8, 6, 4, 4, 3, 3)),
        ({"largest_cluster": 0, "version": 12010}, ()),
    ],
)
def test_the_limits_are_the_drivers_and_every_plan_keeps_to_them(settings, clusters):
    with emulator.changed(**settings), emulator.logged() as calls:
        limits = emulator.describe().limits
    has = emulator.SETTINGS | settings
    capability = has["major"], has["minor"]
    assert limits[1:] == (capability, has["multiprocessors"], has["shared_bytes"], clusters)
    assert calls.count(("cuModuleLoadData",)) == calls.count(("cuModuleUnload",))
    for backward in (False, True):
        plans = list(plan.plans(plan.Task(4, 300, 1, backward, 256, 2), limits))
        assert plans
        for one in plans:
            assert one.shared_bytes <= limits.shared_bytes
            assert not one.clustered or one.team <= len(clusters) + 1
            assert one.clustered or one.team * one.teams(512, limits) <= limits.multiprocessors


def no_nvrtc(source, capability):
    return nvrtc.Nvrtc(99).cubin(source, capability)


@pytest.mark.parametrize(
    "settings, compile, reason",
    [
        ({"major": 7, "minor": 5, "name": "T4"}, None, "capability 8.0, and the T4 has 7.5"),
        ({"name": "NVIDIA A100 MIG 1g.5gb"}, None, "partitioned"),
        ({"mps": 1}, None, "partitioned"),
        ({"cooperative": 0}, None, "no cooperative launch"),
        ({"cuInit": UNKNOWN}, None, "cuInit failed"),
        ({"shared_bytes": 256}, None, "40 units with precision='highest' is too wide"),
        ({}, no_nvrtc, "NVRTC does not load.*pip install"),
        ({}, edited("Sigmoid(x[0]", "Missing(x[0]"), "(?s)does not compile.*Missing"),
        ({"major": 8}, lambda *_, **__: Cubin(b"no cubin"), "cuModuleLoadData failed"),
    ],
)
def test_what_cannot_run_gives_the_scan_or_the_reason(settings, compile, reason, install):
    install(backend(compile or emulator.compile_kernel))
    with emulator.changed(**settings):
        with pytest.raises(NotImplementedError, match=reason):
            jseq.lstm(*ARGS, implementation="native")
        assert not kernels_called(sequence_function("lstm"), *ARGS)
        assert_close(jseq.lstm(*ARGS), oracle.run("lstm", *ARGS))


def test_a_share_of_the_gpu_under_mps_is_refused(monkeypatch):
    monkeypatch.setenv("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", "50")
    with pytest.raises(NotImplementedError, match="partitioned"):
        compiled(backend())


def test_gpus_that_differ_are_refused():
    devices = [types.SimpleNamespace(local_hardware_id=n) for n in range(2)]
    assert emulator.describe(devices=devices).limits.name == emulator.NAME
    mixed = dataclasses.replace(backend(), find_gpu=lambda: emulator.describe(devices=devices))
    with emulator.changed(mixed=1), pytest.raises(NotImplementedError, match="GPUs differ"):
        compiled(mixed)


def test_too_wide_a_layer_and_an_algorithm_are_refused():
    wide = jax.eval_shape(lambda: jseq.init_lstm(jax.random.key(0), 4, 2048))
    with pytest.raises(NotImplementedError, match=r"2048 units .* too wide"):
        jax.jit(sequence_function("lstm", backend())).lower(wide, ARGS[1])
    with pytest.raises(NotImplementedError, match="BF16_BF16_F32_X3"):
        sequence_function("lstm", backend(), precision="BF16_BF16_F32_X3")(*ARGS)


def test_a_plan_that_spills_gives_way_to_the_next():
    def spills_unless_16_units(source, capability):
        image = emulator.compile_kernel(source, capability).image
        return Cubin(image, 0 if "UNITS 16" in source else 8)

    def planner(task, _):
        return [plan.Plan(*task[:4], units, 4, False) for units in (64, 16, 32)]

    program = compiled(backend(spills_unless_16_units, planner=planner))
    with emulator.logged() as calls:
        assert_close(program(*ARGS), oracle.run("lstm", *ARGS))
    assert calls[-1][:2] == ("cuLaunchKernelEx", 3)


def test_until_it_is_proven_it_runs_only_when_named(install):
    assert not choose.CUDA.proven
    install(backend(proven=False))
    assert not kernels_called(sequence_function("lstm"), *ARGS)
    assert kernels_called(sequence_function("lstm", "native"), *ARGS) == {"launch"}


def test_once_proven_it_is_the_default_but_for_single_steps(install):
    install(backend())
    assert kernels_called(sequence_function("lstm"), *ARGS) == {"launch"}
    assert not kernels_called(sequence_function("lstm"), *problem("lstm", 1))


@pytest.mark.parametrize("kind, dtype", [("lstm", jnp.float32), ("gru", jnp.bfloat16)])
@pytest.mark.quick(1)
def test_each_kernel_is_checked_on_its_first_use_only(kind, dtype):
    unproven = backend(proven=False)

    def launches_while_compiling(steps):
        params, x, _ = jax.tree.map(lambda a: a.astype(dtype), problem(kind, steps))
        function = sequence_function(kind, unproven, lengths=[2, 0, 1])
        with emulator.logged() as calls:
            jax.jit(jax.grad(lambda p: function(p, x)[0].sum())).lower(params)
        return sum(name == "cuLaunchKernelEx" for name, *_ in calls)

    assert [launches_while_compiling(steps) for steps in (5, 9)] == [6, 0]  # 3 of each pass


@pytest.mark.parametrize(
    "old, new, reason",
    [
        ("c = f * c + i * g", "c = f * c - i * g", "differs from the scan"),
        ("tape[5] = c", "tape[5] = g", "differs from the scan"),
        ("dc *= f, dh = 0", "dc *= i, dh = 0", "differs from the scan"),
        ("Mail mail(scratch);", "Mail mail(scratch); __trap();", "trial run failed"),
    ],
)
@pytest.mark.quick(2)
def test_the_check_catches_a_wrong_kernel(old, new, reason):
    train = with_gradients(sequence_function("lstm", backend(edited(old, new), proven=False)))
    with pytest.raises(NotImplementedError, match=reason):
        train(ARGS, cotangents_for(oracle.run("lstm", *ARGS)))


def test_the_check_catches_a_kernel_that_fails_only_in_its_third_call():
    # The emulator runs the threads in turn, and only the first of them counts.
    counted = "static int calls; calls += !(threadIdx.x | blockIdx.x | blockIdx.y);"
    wrong = edited("Mail mail(scratch);", f"Mail mail(scratch); {counted} if (calls > 2) __trap();")
    with pytest.raises(NotImplementedError, match="trial run failed"):
        compiled(backend(wrong, proven=False))


def test_a_pass_is_planned_once():
    tasks = []
    compiled(backend(planner=lambda task, limits: tasks.append(task) or plan.ranked(task, limits)))
    assert len(tasks) == 1


def test_the_check_is_not_disturbed_by_the_callers_settings():
    mesh = jax.make_mesh((1,), ("data",))
    run = sequence_function("lstm", backend(proven=False))
    with jax.set_mesh(mesh), jax.enable_x64(), jax.numpy_dtype_promotion("strict"):
        outputs, _ = jax.vjp(run, *jax.device_put(ARGS))
    assert_close(outputs, oracle.run("lstm", *ARGS))


@pytest.mark.parametrize(
    "settings, says",
    [({}, "runs when named"), ({"major": 7}, "none, since it needs compute capability 8.0")],
)
@pytest.mark.quick(1)
def test_the_report_says_whether_the_kernel_runs(settings, says, install, capsys):
    install(backend(proven=False))
    with emulator.changed(**settings):
        assert jseq.__main__.accelerator_error(jax.devices()[0]) < 1e-5
    assert f"kernel on the cpu: {says}" in capsys.readouterr().out


def test_without_a_gpu_a_program_for_cuda_gets_the_scan_or_the_reason():
    def lower(implementation):
        traced = jax.jit(sequence_function("lstm", implementation)).trace(*ARGS)
        return traced.lower(lowering_platforms=("cuda",)).as_text()

    assert "custom_call" not in lower(None)
    with pytest.raises(NotImplementedError, match="JAX finds no NVIDIA GPU"):
        lower("native")


LOAD_AND_RUN = """
import pickle, sys
import emulator, jax
from jax.experimental.serialize_executable import deserialize_and_load

emulator.stand_in()
with open(sys.argv[1], "rb") as file:
    saved, args = pickle.load(file)
print(float(deserialize_and_load(*saved)(*args)[0].sum()))
"""


@pytest.mark.usefixtures("no_persistent_cache")
def test_a_compiled_program_holds_all_that_its_launch_needs(tmp_path):
    (tmp_path / "program").write_bytes(pickle.dumps((serialize(compiled(backend())), ARGS)))
    total = float(run_python("-c", LOAD_AND_RUN, tmp_path / "program").split()[-1])
    assert total == pytest.approx(np.sum(oracle.run("lstm", *ARGS)[0]), abs=1e-4)
