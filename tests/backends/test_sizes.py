"""Values and gradients at sizes that reach every tile, remainder, chunk and split of a back end."""

from itertools import product

import jax
import numpy as np
import oracle
import pytest
from harness import (
    FUSED_KINDS,
    assert_close,
    assert_conforms,
    cotangents_for,
    problem,
    random_flags,
    sequence_function,
    with_gradients,
)
from implementations import HAS_GPU, MAIN_IMPLEMENTATIONS, on_every_isa, sampled_on

# (T, B, I, H)
ROW_REMAINDERS = [(3, rows, 5, 19) for rows in [*range(1, 15), 17, 23, 25]]
WIDTH_REMAINDERS = [
    (4, batch, hidden + 2, hidden)
    for hidden in [1, 2, 3, 4, 7, 8, 9, 15, 16, 17, 24, 31, 32, 33, 48, 63, 65, 80, 100, 129]
    for batch in [1, 7]
]
LARGE = {
    "one-step": (1, 1, 128, 128),
    "few-rows-wide": (2, 3, 130, 515),
    "widest": (5, 2, 70, 1024),
    "wide-odd": (9, 7, 300, 650),
    "wide-input": (12, 5, 1100, 40),
    "one-long-row": (2100, 1, 9, 64),
    "one-wide-row": (130, 1, 33, 256),
    "long-few-rows": (400, 3, 20, 24),
    "tall-batch": (9, 300, 17, 50),
    "tall-and-wide": (6, 50, 96, 272),
    "thousands-of-rows": (70, 37, 48, 100),
}
PADDINGS = ["dense", "ragged", "holes-and-resets"]
DIRECTIONS = ["forward", "reverse", "both"]
every_kernel = pytest.mark.parametrize("implementation", on_every_isa(MAIN_IMPLEMENTATIONS[2:]))


def check(implementation, kind, size, padding, direction, tolerance=1e-5, **structure):
    args = problem(kind, *size, bidirectional=direction == "both", **structure)
    flags = {
        "dense": {},
        "ragged": {
            "lengths": np.random.default_rng(3).integers(size[0] // 8, size[0] + 1, size[1])
        },
        "holes-and-resets": random_flags(args[1]),
    }[padding]
    reverse = direction == "reverse"
    assert_conforms(kind, implementation, args, reverse=reverse, tolerance=tolerance, **flags)


def with_options_in_turn(sizes):
    """Each size for each cell, taking the nine pairs of padding and direction in turn."""
    cases = [(kind, size) for kind in FUSED_KINDS for size in sizes]
    return [(*case, PADDINGS[n % 3], DIRECTIONS[(n + n // 3) % 3]) for n, case in enumerate(cases)]


@pytest.mark.parametrize(
    "implementation, kind, size, padding, direction",
    sampled_on(
        with_options_in_turn(ROW_REMAINDERS + WIDTH_REMAINDERS),
        scan=(2, 12),
        cpu=(24, None),
        gpu=(4, 16),
    ),
)
def test_remainders(implementation, kind, size, padding, direction):
    check(implementation, kind, size, padding, direction)


IN_TURN = with_options_in_turn(LARGE)
THE_REST = [c for c in product(FUSED_KINDS, LARGE, PADDINGS, DIRECTIONS) if c not in IN_TURN]


@pytest.mark.parametrize(
    "implementation, kind, name, padding, direction",
    sampled_on(
        IN_TURN, xla=(2, 6), scan=(2, 6), cpu=(10, None), gpu=(3, None) if HAS_GPU else (0, 3)
    )
    + sampled_on(THE_REST, cpu=(0, 16)),
)
def test_large_sizes(implementation, kind, name, padding, direction, request):
    if request.node.get_closest_marker("gpu") and name == "widest":
        # Two float16 terms of so many weights do not fit in a GPU's registers.
        with jax.default_matmul_precision("default"):
            check(implementation, kind, LARGE[name], padding, direction, tolerance=5e-3)
    else:
        check(implementation, kind, LARGE[name], padding, direction)


@every_kernel
@pytest.mark.parametrize("kind", FUSED_KINDS)
def test_every_count_of_live_rows(kind, implementation):
    """Row b ends after b steps, so one call meets every height of tile from 26 down to 0."""
    assert_conforms(kind, implementation, problem(kind, 27, 27, 11, 37), lengths=np.arange(27))


@every_kernel
@pytest.mark.parametrize("kind", FUSED_KINDS)
def test_deep_narrow_stack_without_bias(kind, implementation):
    check(implementation, kind, (6, 5, 3, 10), "holes-and-resets", "both", layers=4, bias=False)


@every_kernel
@pytest.mark.parametrize("kind", FUSED_KINDS)
def test_one_compiled_function_on_new_data(kind, implementation):
    """No packed weight, schedule or workspace of an earlier call shows in a later one."""
    run = with_gradients(sequence_function(kind, implementation))
    for seed, density in enumerate([1.0, 0.1, 0.0, 0.9]):
        args = problem(kind, 20, 9, 21, 70, seed=seed, bidirectional=True)
        flags = random_flags(args[1], seed)
        flags["mask"] = np.random.default_rng(seed).random((20, 9)) < density
        expected = oracle.run(kind, *args, **flags)
        cotangents = cotangents_for(expected, seed)
        gradients = oracle.gradients(kind, *args, cotangents, **flags)
        assert_close(run(args, cotangents, **flags), (expected, gradients))
