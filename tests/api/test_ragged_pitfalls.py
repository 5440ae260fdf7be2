"""Ragged inputs that go wrong in other libraries, called as a user would call them."""

import jax
import numpy as np
import oracle
import pytest
from harness import (
    FUSED_KINDS,
    assert_close,
    assert_same,
    problem,
    sequence_function,
)
from implementations import MAIN_IMPLEMENTATIONS

pytestmark = [
    pytest.mark.parametrize("implementation", MAIN_IMPLEMENTATIONS),
    pytest.mark.parametrize("kind", FUSED_KINDS),
]


def row(arrays, index):
    return jax.tree.map(lambda leaf: np.asarray(leaf)[:, index : index + 1], arrays)


def test_length_zero_gives_zero_output_and_keeps_the_state(kind, implementation):
    params, x, state = problem(kind, 5, 2, bidirectional=True)
    y, final = sequence_function(kind, implementation)(params, x, state, lengths=[3, 0])
    assert_same(row((y, final), 1), (np.zeros((5, 1, 12), "f4"), row(state, 1)))


def test_the_reverse_direction_starts_at_the_last_real_step(kind, implementation):
    params, x, state = problem(kind, 5, 2, bidirectional=True)
    y, final = sequence_function(kind, implementation)(params, x, state, lengths=[2, 5])
    alone = oracle.run(kind, params, row(x[:2], 0), row(state, 0))
    assert_close(row((np.asarray(y)[:2], final), 0), alone)


def test_a_ragged_batch_streamed_after_some_rows_are_over(kind, implementation):
    params, x, state = args = problem(kind, 9, 3)
    lengths, chunks = np.array([9, 2, 6]), []
    for start in (0, 3, 6):
        y, state = sequence_function(kind, implementation)(
            params, x[start : start + 3], state, lengths=np.clip(lengths - start, 0, 3)
        )
        chunks.append(y)
    assert_close((np.concatenate(chunks), state), oracle.run(kind, *args, lengths=lengths))


def test_an_empty_list_of_lengths_for_an_empty_batch(kind, implementation):
    params, x, state = problem(kind, 5, 0)
    outputs = sequence_function(kind, implementation)(params, x, lengths=[])
    assert_same(outputs, (np.zeros((5, 0, 6), "f4"), state))
