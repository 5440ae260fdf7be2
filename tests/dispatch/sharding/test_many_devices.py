"""Virtual devices are set when JAX starts, so these tests run in a process of their own."""

from pathlib import Path

import pytest
from harness import run_python

FILES = "on_four_devices", "kernels_on_shards"


@pytest.mark.cpu
@pytest.mark.parametrize(
    "choice",
    [[], pytest.param(["--full", "-m", "full"], marks=pytest.mark.full)],
    ids=["quick", "full"],
)
def test_on_four_devices(choice):
    tests = [Path(__file__).with_name(f"{name}.py") for name in FILES]
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", *choice]
    report = run_python(
        "-m", "pytest", *options, *tests, JAX_NUM_CPU_DEVICES="4", PYTEST_ADDOPTS=""
    )
    assert "passed" in report
    assert choice or "skipped" not in report  # The emulated GPU needs Linux.
