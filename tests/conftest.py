"""Markers and settings that every test shares."""

import contextlib

import jax
import pytest

pytest.register_assert_rewrite("harness")

MARKERS = {
    "full": "exhaustive or slow; runs only with --full",
    "cpu": "runs on the CPU, whichever device JAX finds, and may need its kernel",
    "kernel": "the quick sample of the CPU kernel's tests, to repeat for each instruction set",
    "gpu": "runs the GPU kernel: on an NVIDIA GPU if JAX has one, and otherwise emulated",
    "emulated": "needs the stand-in for the CUDA driver, and so Linux and a process without a GPU",
}


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the tests marked `full`")


def pytest_configure(config):
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("full")])
        items[:] = [i for i in items if not i.get_closest_marker("full")]


@pytest.fixture(autouse=True)
def _on_the_marked_device(request):
    marks = {mark.name for mark in request.node.iter_markers()}
    with contextlib.ExitStack() as settings:
        if marks & {"cpu", "kernel"}:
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
    # These tests spend their time compiling tiny programs. The examples, the manual and the tests
    # that start a process of their own keep XLA's optimisations.
    tiny = request.path.parent.name not in (
        "bench",
        "cuda",
        "examples",
        "peers",
        "release",
        "toolchain",
    )
    jax.config.update("jax_disable_most_optimizations", tiny)
