"""Random loops under `fuse`, on each back end, against the same function in float64."""

from pathlib import Path

import pytest
from harness import run_python, sampled
from loops.fuzzer import check_memory, check_results

from jseq._src.backends.costs import Way

pytestmark = pytest.mark.cpu

# The kernel refuses the others, most of them for a `while_loop` or a rare kind of scatter.
ON_THE_KERNEL = [seed for seed in range(26) if seed not in (1, 4, 5, 18, 22)]


@pytest.mark.parametrize("seed", sampled(ON_THE_KERNEL, 5, pytest.mark.kernel))
def test_on_the_kernel(seed):
    assert Way.KERNEL in check_results(seed, Way.KERNEL, gradient=True)


@pytest.mark.parametrize("seed", sampled(range(100, 107), 1))
def test_by_default(seed):
    check_results(seed, None, gradient=True)


@pytest.mark.parametrize("first, count", [(7, 4), pytest.param(200, 14, marks=pytest.mark.full)])
def test_as_machine_code(first, count):
    """In a process of its own, since XLA's way to fail here is to abort."""
    printed = run_python(Path(__file__).with_name("fuzzer.py"), first, count, "--on=machine_code")
    assert printed.count("ran on machine_code") > count / 2


@pytest.mark.parametrize("seed", sampled(range(4), 1))
def test_memory_is_within_the_bound(seed):
    check_memory(seed, None, gradient=seed % 2 == 0)
