"""The GPU kernel's random cases again, with every access of memory checked."""

import subprocess

import emulator
import pytest
from harness import run_python

RUN_CASES = """
import sys
from backends.cuda import test_gpu_plans
for seed in sys.argv[1:]:
    test_gpu_plans.check_a_random_case(int(seed))
"""
# The last row of a batch reads one row too far.
OVERRUN = """
import dataclasses, emulator, harness
from jseq._src.backends.cuda.plan import Plan
def compile(source, capability):
    source = source.replace("ROW_STEP < batch", "ROW_STEP <= batch")
    return emulator.compile_kernel(source, capability)
backend = dataclasses.replace(emulator.BACKEND, find_gpu=lambda: emulator.describe(compile))
backend = dataclasses.replace(backend, planner=lambda task, _: [Plan(*task[:4], 16, 4, False)])
harness.sequence_function("lstm", backend)(*harness.problem("lstm"))[0].block_until_ready()
"""


@pytest.fixture(scope="module")
def sanitized():
    libraries = [
        subprocess.check_output([emulator.COMPILER, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    return {
        "EMULATOR_SANITIZE": "address,undefined",
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0",
    }


@pytest.mark.parametrize("first", [100, 106])
def test_random_cases_are_clean(first, sanitized):
    output = run_python("-c", RUN_CASES, *range(first, first + 6), **sanitized)
    assert "Sanitizer" not in output


def test_the_sanitizer_sees_an_overrun(sanitized):
    with pytest.raises(AssertionError, match="heap-buffer-overflow"):
        run_python("-c", OVERRUN, **sanitized)
