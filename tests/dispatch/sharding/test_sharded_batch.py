"""A batch that is sharded under `jit` stays on its devices."""

import jax
import numpy as np
import oracle
import pytest
from dispatch.sharding.meshes import (
    ROWS,
    SPECS,
    assert_rows_stay_put,
    both_meshes,
    forward,
    mesh_of,
    place,
    sharded_problem,
    training,
)
from harness import (
    assert_close,
    kernels_in,
    problem,
)
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jseq
from jseq._src.backends.xla.taped_scan import SCAN

pytestmark = pytest.mark.cpu


@both_meshes
@pytest.mark.parametrize(
    "kind, pass_state, implementation",
    [("lstm", True, None), ("gru", False, "native"), ("lstm", False, "xla"), ("gru", True, SCAN)],
)
@pytest.mark.quick(4)
def test_a_sharded_batch(kind, axis_type, pass_state, implementation):
    args, expected = sharded_problem(kind, pass_state=pass_state, bidirectional=pass_state)
    with jax.set_mesh(mesh := mesh_of(axis_type)):
        args = place(args, mesh)
        function = forward(kind, implementation)
        (_, (y, _)), _ = assert_rows_stay_put(training(function), args, expected)
        _, text = assert_rows_stay_put(function, args, expected[1])
    assert kernels_in(text) == ({"forward"} if implementation in (None, "native") else set())
    assert y.sharding.shard_shape(y.shape)[:2] == (5, 2)


@both_meshes
def test_only_x_is_sharded_in_an_eager_batch_first_call(axis_type):
    params, x, state = problem("lstm", 5, 8, layers=2)
    x, lengths = x.swapaxes(0, 1), [5, 0, 2, 4, 5, 1, 3, 5]
    expected = oracle.run("lstm", params, x, state, batch_first=True, lengths=lengths)
    x = place(x, mesh_of(axis_type), P("data"))
    assert_close(jseq.lstm(params, x, state, batch_first=True, lengths=lengths), expected)


@both_meshes
def test_dropout_masks_do_not_depend_on_the_sharding(axis_type):
    args, _ = sharded_problem("gru", layers=2)
    function = forward("gru", dropout=0.3, recurrent_dropout=0.3, key=jax.random.key(0))
    expected = function(*args)
    with jax.set_mesh(mesh := mesh_of(axis_type)):
        assert_rows_stay_put(function, place(args, mesh), expected)


@both_meshes
def test_unroll_and_the_sequence_utilities(axis_type):
    (params, x, state, flags), (_, outputs) = sharded_problem("lstm")

    def function(params, x, state, flags):
        return (
            jseq.unroll(jseq.lstm_step, params, x, state, **flags),
            jseq.reverse_sequence(x, flags["lengths"], seq_axis=0, batch_axis=1),
            jseq.sequence_mask(flags["lengths"], 5),
        )

    expected = outputs, *function(params, x, state, flags)[1:]
    with jax.set_mesh(mesh := mesh_of(axis_type)):
        assert_rows_stay_put(function, place((params, x, state, flags), mesh), expected)


@pytest.mark.parametrize("x_spec", [ROWS, P()], ids=["x sharded", "x not"])
def test_an_explicit_mesh_of_one_device(x_spec):
    args, expected = sharded_problem("lstm")
    with jax.set_mesh(mesh := mesh_of(AxisType.Explicit, data=1)):
        args = place(args, mesh, (P(), x_spec, *SPECS[2:]))
        _, text = assert_rows_stay_put(training(forward("lstm")), args, expected)
    assert kernels_in(text) == {"forward", "backward"}


def test_arrays_made_before_the_mesh_meet_a_sharded_target():
    params, x, _ = problem("gru", 5, 8)
    target = np.ones((5, 8, 6), "f4")

    def gradient(target):
        return jax.grad(lambda params: ((jseq.gru(params, x)[0] - target) ** 2).sum())(params)

    expected = gradient(target)
    with jax.set_mesh(mesh := mesh_of(AxisType.Explicit)):
        assert_close(jax.jit(gradient)(place(target, mesh, ROWS)), expected)


def test_one_device_of_several_runs_the_kernel():
    args, expected = sharded_problem("lstm")
    args = jax.device_put(args, jax.devices("cpu")[2])
    _, text = assert_rows_stay_put(training(forward("lstm")), args, expected)
    assert kernels_in(text) == {"forward", "backward"}


def test_a_zero_state_can_be_the_carry_of_a_sharded_loop():
    (params, x, _, _), _ = sharded_problem("lstm")
    layer = jseq.linen.LSTM(6, batch_first=False)

    def in_chunks(x, first):
        return jax.lax.scan(lambda state, x: jseq.lstm(params, x, state)[::-1], first, x[:, None])

    with jax.set_mesh(mesh := mesh_of(AxisType.Explicit)):
        first = jseq.zero_state(params, (8,), out_sharding=ROWS)
        assert layer.zero_state(8, out_sharding=ROWS)[1].sharding == first[1].sharding
        last, _ = jax.jit(in_chunks)(place(x, mesh, ROWS), first)
    assert_close(last, oracle.run("lstm", params, x, jax.device_get(first))[1])
