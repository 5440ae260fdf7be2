"""Markers, options and settings that every test shares."""

import collections
import contextlib
import gc
import math
import os
from pathlib import Path

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

pytest.register_assert_rewrite("harness", "dispatch.sharding")

MARKERS = {
    "full": "exhaustive or slow; runs only with --full",
    "quick(n)": "a seeded sample of n of this test's cases is quick, and the rest are `full`",
    "cpu": "runs on the CPU, whichever device JAX finds, and may need its kernel",
    "kernel": "the quick sample of the CPU kernel's tests, to repeat for each instruction set",
    "gpu": "runs the GPU kernel: on an NVIDIA GPU if JAX has one, and otherwise emulated",
    "emulated": "needs the stand-in for the CUDA driver, and so Linux and a process without a GPU",
}
# These train or run real models, so they are slow on code that XLA has not optimised.
LONG_RUNNING = ("examples", "peers")


def pytest_addoption(parser):
    add = parser.addoption
    add("--full", action="store_true", help="also run the tests marked `full`")
    add("--sample", type=float, help="run this share of each test's cases, and at least one")
    add("--optimised", action="store_true", help="compile as XLA does for users, which is slow")
    add("--results", type=Path, help="a file to which each outcome is written when it is known")


def pytest_configure(config):
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    jax.config.update("jax_num_cpu_devices", 4)  # A call that is not sharded uses only the first.
    if not config.getoption("--optimised"):
        # Most of the time goes on compiling tiny programs. On a GPU autotuning multiplies that.
        flags = ["--xla_gpu_autotune_level=0"]
        if jax.__version_info__ < (0, 11):  # XLA aborts on a flag that it has dropped.
            flags.append("--xla_cpu_use_fusion_emitters=false")  # It halves the time on a CPU.
        os.environ["XLA_FLAGS"] = " ".join([*flags, os.environ.get("XLA_FLAGS", "")])
    if (path := config.getoption("--results")) and not hasattr(config, "workerinput"):
        config.pluginmanager.register(ResultsFile(path))


class ResultsFile:
    """Keeps what a run has found even if the run is killed."""

    def __init__(self, path):
        self.path = path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("")

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            with self.path.open("a", encoding="utf-8") as file:
                print(report.outcome, f"{report.duration:.1f}s", report.nodeid, file=file)
                if report.failed:
                    print(report.longreprtext, file=file)


def cases_of_each_test(items):
    tests = collections.defaultdict(list)
    for item in items:
        tests[item.nodeid.partition("[")[0]].append(item)
    return tests.values()


def beyond_sample(cases, count):
    from harness import ranks

    return [case for case, rank in zip(cases, ranks(len(cases)), strict=True) if rank >= count]


def marks_of(item):
    return {mark.name for mark in item.iter_markers()}


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    def deselect(unwanted):
        config.hook.pytest_deselected(items=[item for item in items if item in unwanted])
        items[:] = [item for item in items if item not in unwanted]

    # A real GPU runs all of its cases, since no CI does that for it.
    kept = {"full"} if jax.default_backend() == "cpu" else {"full", "gpu"}
    for cases in cases_of_each_test(item for item in items if not marks_of(item) & kept):
        if marker := cases[0].get_closest_marker("quick"):
            for case in beyond_sample(cases, *marker.args):
                case.add_marker("full")
    yield  # pytest applies -m and -k.
    if not config.getoption("--full"):
        deselect({item for item in items if "full" in marks_of(item)})
    if share := config.getoption("--sample"):
        rests = (beyond_sample(t, math.ceil(share * len(t))) for t in cases_of_each_test(items))
        deselect(set().union(*rests))


def pytest_collection_finish():
    # JAX's caches hold millions of objects, which the collector would walk again and again.
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)


@pytest.fixture(autouse=True)
def _on_the_marked_device(request):
    marks = marks_of(request.node)
    with contextlib.ExitStack() as settings:
        if marks & {"cpu", "kernel"} and jax.default_backend() != "cpu":
            settings.enter_context(jax.default_device(jax.devices("cpu")[0]))
        if marks & {"gpu", "emulated"}:
            import emulator
            import implementations

            if not emulator.can_run() and ("emulated" in marks or not implementations.HAS_GPU):
                pytest.skip("the emulator needs Linux, and JAX without an accelerator")
            settings.enter_context(jax.default_matmul_precision("highest"))
        yield


@pytest.fixture(scope="session", autouse=True)
def _exact_products_on_accelerators():
    # GPUs and TPUs round float32 products to fewer bits unless told otherwise.
    if jax.default_backend() != "cpu":
        jax.config.update("jax_default_matmul_precision", "highest")


@pytest.fixture(scope="module", autouse=True)
def _compile_quickly(request):
    optimised = request.config.getoption("--optimised") or request.path.parent.name in LONG_RUNNING
    jax.config.update("jax_disable_most_optimizations", not optimised)


@pytest.fixture
def no_persistent_cache():
    """An executable that came from the cache loses its machine code if it is serialised again."""
    was_enabled = jax.config.jax_enable_compilation_cache
    jax.config.update("jax_enable_compilation_cache", False)
    compilation_cache.reset_cache()
    yield
    jax.config.update("jax_enable_compilation_cache", was_enabled)
    compilation_cache.reset_cache()
