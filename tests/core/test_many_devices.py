"""Virtual devices are set when JAX starts, so these tests run in a process of their own."""

from pathlib import Path

import pytest
from harness import run_python


@pytest.mark.cpu
def test_on_four_devices():
    tests = Path(__file__).with_name("on_four_devices.py")
    options = ["-q", "--tb=short", "-p", "no:cacheprovider"]
    report = run_python("-m", "pytest", *options, tests, JAX_NUM_CPU_DEVICES="4", PYTEST_ADDOPTS="")
    assert "passed" in report
    assert "skipped" not in report
