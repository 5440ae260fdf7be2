"""Random loops under `fuse`, on each back end, against the same function in float64."""

from pathlib import Path

import jax
import pytest
from harness import kernels_in, run_python, sampled
from random_loops import assert_agree, random_loop, with_gradient

import jseq
from jseq._src.backends.costs import Way
from jseq._src.backends.xla import one_function

pytestmark = pytest.mark.cpu


def check(seed, implementation):
    f, arrays = random_loop(seed)
    fused = jseq.fuse(f, implementation=implementation)
    lowered = jax.jit(lambda a: (fused(a), with_gradient(fused)(a))).lower(arrays)
    inferred, trained = lowered.compile()(arrays)
    with jax.enable_x64():
        expected = jax.jit(with_gradient(f))(jax.tree.map(lambda a: a.astype(float), arrays))
    assert_agree((inferred, trained), (expected[1], expected), 3e-4)
    return lowered.as_text()


# The kernel refuses seed 0's derivative, in which a matrix's cotangent is zero whatever the loss.
@pytest.mark.parametrize("seed", sampled(range(1, 30), 4, pytest.mark.kernel))
def test_on_the_kernel(seed):
    assert kernels_in(check(seed, Way.KERNEL)) == {"interpret"}


@pytest.mark.parametrize("seed", sampled([0, *range(100, 104)], 1))
def test_by_default(seed):
    check(seed, None)


@pytest.mark.skipif(not one_function.is_available(), reason="this jaxlib has not been fuzzed")
@pytest.mark.parametrize("first, count", [(4, 3), pytest.param(200, 8, marks=pytest.mark.full)])
def test_as_one_function(first, count):
    """In a process of its own, since XLA's way to fail here is to abort."""
    printed = run_python(Path(__file__).with_name("random_loops.py"), first, count)
    assert printed.count("marked") == count > 3 * printed.count("marked 0")
