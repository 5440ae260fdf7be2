"""`linear_recurrence` on sharded arrays."""

import jax
import linear_problems as linear
import numpy as np
import oracle
import pytest
from dispatch.sharding.meshes import ROWS, SPECS, assert_rows_stay_put, both_meshes, mesh_of, place
from harness import (
    assert_close,
    random_flags,
    stack,
)
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jseq

pytestmark = pytest.mark.cpu


def linear_problem(constant):
    """The arguments of `linear.training`, how to split their rows, and its results."""
    args = linear.problem(4, (8,), constant=constant)
    flags = random_flags(args[1]) | {"lengths": np.array([4, 0, 2, 4, 4, 1, 3, 4])}
    args = (*args[:2], args[2] if constant else None, args[3])
    outputs = linear.run(*args, **flags)
    cotangents = linear.cotangents_for(outputs, np.float32)
    specs = (P() if constant else ROWS, ROWS, P("data") if constant else None, P())
    expected = outputs, linear.gradients(args, cotangents, **flags)
    return (args, cotangents, flags), (specs, (ROWS, P("data")), SPECS[3]), expected


@both_meshes
@pytest.mark.parametrize("constant", [False, True])
def test_linear_recurrence_keeps_rows_on_their_devices(axis_type, constant):
    args, specs, expected = linear_problem(constant)
    with jax.set_mesh(mesh := mesh_of(axis_type)):
        args = place(args, mesh, specs)
        assert_rows_stay_put(linear.training, args, expected)
        if constant:
            assert_rows_stay_put(linear.in_form("parallel", linear.training), args, expected)


@pytest.mark.parametrize("constant", [False, True])
def test_linear_recurrence_under_shard_map(constant):
    args, specs, expected = linear_problem(constant)
    with jax.set_mesh(mesh := mesh_of(AxisType.Explicit)):
        function = jax.shard_map(linear.training, in_specs=specs, out_specs=(specs[1], specs[0]))
        assert_rows_stay_put(function, place(args, mesh, specs), expected)


@pytest.mark.parametrize("sharded", ["units of a", "mask", "time", "vmap of a"])
def test_linear_recurrence_with_one_array_sharded(sharded):
    a, b, *_ = linear.problem(4, (4,), 8, constant=True)
    mask = random_flags(b)["mask"]

    def gradient(a, b, mask):
        def loss(a, b):
            outputs = jseq.linear_recurrence(a, b, mask=mask)
            return oracle.dot(outputs, outputs)

        return jax.grad(loss, (0, 1))(a, b)

    cotangents = tuple(2 * y for y in linear.run(a, b, None, None, mask=mask))
    expected = linear.gradients((a, b, None, None), cotangents, mask=mask)[:2]
    specs = {"mask": (P(), P(), ROWS), "time": (P(), P("data"), P())}
    if sharded == "vmap of a":
        gradient = jax.vmap(gradient, (0, None, None))
        a, expected = stack([a] * 4), stack([expected] * 4)
    with jax.set_mesh(mesh := mesh_of(AxisType.Explicit)):
        args = place((a, b, mask), mesh, specs.get(sharded, (P("data"), P(), P())))
        assert_close(jax.jit(gradient)(*args), expected)


def test_parameters_split_over_the_rows_axis_are_gathered():
    a, b, _, reset_state = linear.problem(4, (8,), 8, constant=True)
    resets = random_flags(b)["resets"]

    def gradient(a, b, reset_state):
        def loss(a, reset_state):
            outputs = jseq.linear_recurrence(a, b, resets=resets, reset_state=reset_state)
            return oracle.dot(outputs, outputs)

        return jax.grad(loss, (0, 1))(a, reset_state)

    cotangents = tuple(2 * y for y in linear.run(a, b, None, reset_state, resets=resets))
    expected = linear.gradients((a, b, None, reset_state), cotangents, resets=resets)[::3]
    with jax.set_mesh(mesh := mesh_of(AxisType.Explicit)):
        args = place((a, b, reset_state), mesh, (P("data"), ROWS, P("data")))
        assert_close(jax.jit(gradient)(*args), expected)
