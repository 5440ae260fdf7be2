"""Markers and settings that every test shares."""

import jax
import pytest

pytest.register_assert_rewrite("harness")

MARKERS = {
    "full": "exhaustive or slow; runs only with --full",
    "kernel": "the quick sample of native conformance tests, to repeat for each instruction set",
    "native": "needs the CPU kernel: skipped on an accelerator, fails on a CPU without the kernel",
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


def pytest_runtest_setup(item):
    needs_kernel = item.get_closest_marker("native") or item.get_closest_marker("kernel")
    if needs_kernel and jax.default_backend() != "cpu":
        pytest.skip("the native kernel runs on CPU only")


@pytest.fixture(scope="session", autouse=True)
def _exact_products_on_accelerators():
    # GPUs and TPUs round float32 products to fewer bits unless told otherwise.
    if jax.default_backend() != "cpu":
        jax.config.update("jax_default_matmul_precision", "highest")


@pytest.fixture(scope="module", autouse=True)
def _compile_quickly(request):
    # These tests spend their time compiling tiny programs. The examples, the manual and the tests
    # that start a process of their own keep XLA's optimisations.
    tiny = request.path.parent.name in ("core", "layers", "convert")
    jax.config.update("jax_disable_most_optimizations", tiny)
