"""MegEngine's grids of sizes, against the oracle, within 1e-5.

The layers' grid is sampled here. cpu/csrc/check_core.cc runs all of it, on each instruction set.
"""

from itertools import product

import jax
import numpy as np
import oracle
import pytest
from harness import assert_close, normal, problem, sampled
from implementations import sampled_on

import jseq

CELL_GRID = list(product([1, 2, 4], [3, 4, 5, 10, 23, 100], [3, 6, 10, 25, 100], [False, True]))
LAYER_GRID = list(
    product([2, 8, 13], [1, 4, 17], [1, 3, 5], [1, 2, 4], [1, 2, 4, 5, 8], *[[False, True]] * 2)
)
LAYER_AXES = "inputs, hidden, steps, batch, layers, bias, bidirectional"


def assert_within_1e5(actual, expected):
    assert_close(actual, expected)
    errors = jax.tree.map(lambda a, b: np.abs(np.asarray(a) - b).max(), actual, expected)
    assert max(jax.tree.leaves(errors)) <= 1e-5


@pytest.mark.parametrize("batch, inputs, hidden, bias_per_row", sampled(CELL_GRID, 12))
def test_cell(batch, inputs, hidden, bias_per_row):
    params, x, (h, c) = problem("lstm", 1, batch, inputs, hidden)
    bias = normal(np.random.default_rng(1), batch if bias_per_row else 1, 4 * hidden)
    args = params["l0"] | {"bias": bias}, x[0], (h[0], c[0])
    assert_within_1e5(jseq.lstm_step(*args), oracle.lstm_step(*oracle.widen(args)))


@pytest.mark.parametrize(
    f"implementation, {LAYER_AXES}",
    sampled_on(LAYER_GRID, xla=(3, 16), scan=(2, 12), cpu=(24, 160), gpu=(2, 8)),
)
def test_layer(implementation, inputs, hidden, steps, batch, layers, bias, bidirectional):
    structure = {"layers": layers, "bias": bias, "bidirectional": bidirectional}
    args = problem("lstm", steps, batch, inputs, hidden, **structure)
    assert_within_1e5(jseq.lstm(*args, implementation=implementation), oracle.run("lstm", *args))
