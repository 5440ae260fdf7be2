"""`shard_map` and `pmap`, and what must hold on explicit meshes as it does under them."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from dispatch.sharding.meshes import (
    ROWS,
    SPECS,
    assert_rows_stay_put,
    forward,
    mesh_of,
    place,
    sharded_problem,
    training,
)
from harness import (
    FUSED_KINDS,
    assert_close,
    kernels_in,
    problem,
)
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from reference import test_padding

import jseq

pytestmark = pytest.mark.cpu
both_kinds = pytest.mark.parametrize("kind", FUSED_KINDS)


@both_kinds
@pytest.mark.parametrize(
    "implementation, pass_state, check_vma",
    [(None, False, True), (None, True, False), ("native", True, True), ("xla", False, True)],
)
@pytest.mark.quick(4)
def test_shard_map_with_replicated_parameters(kind, implementation, pass_state, check_vma):
    args, expected = sharded_problem(kind, pass_state=pass_state, bidirectional=True)
    mesh = mesh_of(AxisType.Explicit if pass_state else AxisType.Auto)
    function = jax.shard_map(
        forward(kind, implementation),
        mesh=mesh,
        in_specs=SPECS,
        out_specs=ROWS,
        check_vma=check_vma,
    )
    with jax.set_mesh(mesh):
        _, text = assert_rows_stay_put(training(function), place(args, mesh), expected)
    assert kernels_in(text) == (set() if implementation == "xla" else {"forward", "backward"})


@pytest.mark.parametrize("implementation", [None, "xla"])
def test_grad_inside_shard_map_sums_over_the_shards(implementation):
    args, expected = sharded_problem("gru")
    mesh, out_specs = mesh_of(AxisType.Auto), ((P(), ROWS), ROWS)
    step = training(forward("gru", implementation))
    function = jax.shard_map(step, mesh=mesh, in_specs=SPECS, out_specs=out_specs)
    assert_rows_stay_put(function, place(args, mesh), expected)


@pytest.mark.parametrize("implementation", [None, "xla"])
def test_shard_map_over_an_ensemble_with_shared_input(implementation):
    members = [problem("lstm", seed=seed)[0] for seed in range(4)]
    _, x, _ = problem("lstm")

    @partial(jax.shard_map, mesh=mesh_of(AxisType.Auto), in_specs=(P("data"), P()), out_specs=P())
    def loss(stacked, x):
        y, _ = jseq.lstm(jax.tree.map(lambda a: a[0], stacked), x, implementation=implementation)
        return jax.lax.psum(y.sum(), "data")

    zeros = oracle.zero_state("lstm", members[0], (3,))
    cotangents = np.ones((5, 3, 6)), zeros
    expected = sum(oracle.gradients("lstm", params, x, zeros, cotangents)[1] for params in members)
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *members)
    assert_close(jax.jit(jax.grad(loss, 1))(stacked, x), expected)


def traced_lstm(implementation):
    run = partial(jseq.unroll, jseq.lstm_step, implementation=implementation)
    return lambda params, x, state, flags: run(params, x, state, **flags)


@pytest.mark.parametrize("implementation, check_vma", [(None, True), ("native", False)])
@pytest.mark.usefixtures("kernel_is_fastest")
def test_shard_map_keeps_a_traced_step_on_the_kernel(implementation, check_vma):
    args, expected = sharded_problem("lstm", bidirectional=True)
    mesh = mesh_of(AxisType.Explicit if check_vma else AxisType.Auto)
    options = {"mesh": mesh, "in_specs": SPECS, "out_specs": ROWS, "check_vma": check_vma}
    function = jax.shard_map(traced_lstm(implementation), **options)
    with jax.set_mesh(mesh):
        _, text = assert_rows_stay_put(training(function), place(args, mesh), expected)
    assert kernels_in(text) == {"interpret"}


@pytest.mark.parametrize("function", [forward("lstm"), traced_lstm("native")])
@pytest.mark.quick(1)
def test_second_order_under_shard_map(function):
    (params, *rest), _ = sharded_problem("lstm")
    # JAX cannot take NumPy arrays from `jvp` into `shard_map`.
    params, direction = jax.device_put((params, problem("lstm", seed=1)[0]))

    def curvature(function):
        return jax.jvp(lambda p: training(function)(p, *rest)[0], (params,), (direction,))[1]

    mesh = mesh_of(AxisType.Auto)
    sharded = jax.shard_map(function, mesh=mesh, in_specs=SPECS, out_specs=ROWS)
    expected = jax.jit(partial(curvature, forward("lstm", "xla")))()
    assert_close(jax.jit(partial(curvature, sharded))(), expected)


def test_shard_map_over_some_axes_leaves_the_rest_sharded():
    args, expected = sharded_problem("lstm")
    mesh = mesh_of(AxisType.Auto, data=2, more=2)
    function = jax.shard_map(
        forward("lstm"), mesh=mesh, in_specs=SPECS, out_specs=ROWS, axis_names={"data"}
    )
    rows = P(None, ("data", "more"))
    specs = P(), rows, rows, {"mask": rows, "resets": rows, "lengths": P(("data", "more"))}
    assert_rows_stay_put(training(function), place(args, mesh, specs), expected)
    named = jax.shard_map(
        forward("lstm", "native"), mesh=mesh, in_specs=SPECS, out_specs=ROWS, axis_names={"data"}
    )
    with pytest.raises(NotImplementedError, match="must be explicit"):
        jax.jit(named).lower(*place(args, mesh, specs))


@both_kinds
def test_pmap(kind):
    (params, x, state, flags), ((dparams, _), outputs) = sharded_problem(kind)

    def step(*args):
        (dparams, _), outputs = training(forward(kind))(*args)
        return jax.lax.psum(dparams, "data"), outputs

    def split(arrays):
        return jax.tree.map(lambda a: np.stack(np.split(a, 4, min(1, a.ndim - 1))), arrays)

    results = jax.pmap(step, "data", in_axes=(None, 0, 0, 0))(params, *split((x, state, flags)))
    assert_close(results, (jax.tree.map(lambda a: jnp.stack([a] * 4), dparams), split(outputs)))


@pytest.mark.parametrize("how", ["automatic", "explicit", "shard_map"])
@pytest.mark.quick(1)
@pytest.mark.usefixtures("kernel_is_fastest")
def test_padding_is_harmless_to_a_singular_cell_even_in_a_shard_with_no_real_step(how):
    params, x, state, mask = test_padding.filter_problem(np.array([0, 0, 5, 0, 2, 3, 1, 4]))

    def function(params, x, state, mask):
        return jseq.unroll(test_padding.filter_step, params, x, state, mask=mask)

    expected = jax.jit(training(function))(params, x, state, mask)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(expected))
    specs, mesh = (
        (P(), ROWS, ROWS, ROWS),
        mesh_of(AxisType.Explicit if how == "explicit" else AxisType.Auto),
    )
    if how == "shard_map":
        function = jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=ROWS)
    with jax.set_mesh(mesh):
        assert_rows_stay_put(
            training(function), place((params, x, state, mask), mesh, specs), expected
        )


@pytest.mark.parametrize("how", ["explicit", "shard_map"])
@pytest.mark.quick(1)
def test_an_activation_of_the_users_own(how):
    args, _ = sharded_problem("lstm", pass_state=False)
    function = forward("lstm", activation=lambda v: jnp.clip(v, -1, 0.5))
    expected, mesh = jax.jit(training(function))(*args), mesh_of(AxisType.Explicit)
    if how == "shard_map":
        function = jax.shard_map(function, mesh=mesh, in_specs=SPECS, out_specs=ROWS)
    with jax.set_mesh(mesh):
        assert_rows_stay_put(training(function), place(args, mesh), expected)


@pytest.mark.parametrize(
    "how, run",
    [
        ("explicit", jseq.gru),
        ("shard_map", jseq.gru),
        ("shard_map", partial(jseq.unroll, jseq.gru_step, implementation="native")),
    ],
)
def test_the_gradient_of_reset_state_is_summed_over_the_shards(how, run):
    (params, x, state, flags), _ = sharded_problem("gru")
    args, mesh, specs = (state[:, 0], x, flags), mesh_of(AxisType.Explicit), (*SPECS[:2], SPECS[3])

    def function(first, x, flags):
        return run(params, x, reset_state=first, **flags)

    expected = jax.jit(training(lambda a, x, f: jseq.gru(params, x, reset_state=a, **f)))(*args)
    if how == "shard_map":
        function = jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=ROWS)
    with jax.set_mesh(mesh):
        assert_rows_stay_put(training(function), place(args, mesh, specs), expected)


@pytest.mark.usefixtures("kernel_is_fastest")
def test_a_shard_with_no_real_step_runs_a_closure_on_ones():
    x, lengths = np.full((3, 4, 1), 4, "f4"), np.array([3, 0, 1, 0])

    @partial(
        jax.shard_map, mesh=mesh_of(AxisType.Auto), in_specs=(P(), ROWS, P("data")), out_specs=P()
    )
    def total(w, x, lengths):
        y, _ = jseq.unroll(lambda _, x, h: (w * jnp.log(x), h), {"l0": {}}, x, (), lengths=lengths)
        return jax.lax.psum(y.sum(), "data")

    assert_close(jax.jit(jax.grad(total))(1.0, x, lengths), 4 * np.log(4))
