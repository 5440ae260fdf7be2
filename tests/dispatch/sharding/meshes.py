"""Meshes of the four virtual CPU devices that conftest.py asks for, and problems to put on them."""

from functools import partial

import jax
import numpy as np
import oracle
import pytest
from harness import (
    assert_close,
    problem,
    random_flags,
    sequence_function,
)
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

ROWS = P(None, "data")
SPECS = P(), ROWS, ROWS, {"mask": ROWS, "resets": ROWS, "lengths": P("data")}
both_meshes = pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)


def mesh_of(axis_type, **sizes):
    sizes = sizes or {"data": 4}
    return jax.make_mesh(
        tuple(sizes.values()), tuple(sizes), (axis_type,) * len(sizes), devices=jax.devices("cpu")
    )


def place(arrays, mesh, specs=SPECS):
    return jax.device_put(arrays, jax.tree.map(partial(NamedSharding, mesh), specs))


def sharded_problem(kind, *, pass_state=True, seed=0, **structure):
    """`(params, x, state, flags)`, and the oracle's outputs and gradients of `sum(outputs**2)`."""
    params, x, state = problem(kind, 5, 8, seed=seed, **structure)
    flags = random_flags(x) | {"lengths": np.array([5, 0, 2, 4, 5, 1, 3, 5])}
    state = state if pass_state else jax.tree.map(np.zeros_like, state)
    outputs = oracle.run(kind, params, x, state, **flags)
    cotangents = jax.tree.map(lambda a: 2 * a, outputs)
    gradients = oracle.gradients(kind, params, x, state, cotangents, **flags)[:2]
    return (params, x, state if pass_state else None, flags), (gradients, outputs)


def forward(kind, implementation=None, **options):
    function = sequence_function(kind, implementation, **options)
    return lambda params, x, state, flags: function(params, x, state, **flags)


def training(function):
    def loss(*args):
        outputs = function(*args)
        return oracle.dot(outputs, outputs), outputs

    return jax.grad(loss, (0, 1), has_aux=True)


def assert_rows_stay_put(function, args, expected):
    compiled = jax.jit(function).lower(*args).compile()
    results = compiled(*args)
    assert_close(results, expected)
    for collective in ("all-gather", "all-to-all", "collective-permute"):
        assert collective not in compiled.as_text()
    return results, compiled.as_text()
