"""The oracle's written-out backward pass is the derivative of its forward pass."""

import numpy as np
import oracle
import pytest
from harness import FUSED_KINDS, cotangents_for, problem, random_flags, random_like


@pytest.mark.parametrize("kind", FUSED_KINDS)
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("direction", ["forward", "reverse", "both"])
def test_gradients_match_a_complex_step(kind, bias, direction):
    args = problem(kind, 7, 8, layers=2, bias=bias, bidirectional=direction == "both")
    options = random_flags(args[1]) | {"lengths": np.arange(8), "reverse": direction == "reverse"}
    cotangents = cotangents_for(oracle.run(kind, *args, **options))
    tangents = random_like(np.random.default_rng(5), args)
    pushed = oracle.derivative(lambda *a: oracle.run(kind, *a, **options), args, tangents)
    pulled = oracle.gradients(kind, *args, cotangents, **options)
    assert oracle.dot(pulled, tangents) == pytest.approx(oracle.dot(pushed, cotangents), rel=1e-10)
