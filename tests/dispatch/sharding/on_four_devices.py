"""Sharding, `shard_map` and `pmap`. `test_many_devices.py` runs this on four virtual devices."""

from functools import partial

import jax
import jax.numpy as jnp
import linear_problems as linear
import numpy as np
import oracle
import pytest
import test_padding
from harness import (
    FUSED_KINDS,
    assert_close,
    kernels_in,
    problem,
    random_flags,
    sequence_function,
    stack,
)
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jseq
from jseq._src.backends.xla.taped_scan import SCAN

ROWS = P(None, "data")
SPECS = P(), ROWS, ROWS, {"mask": ROWS, "resets": ROWS, "lengths": P("data")}
both_kinds = pytest.mark.parametrize("kind", FUSED_KINDS)
both_meshes = pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)


def mesh_of(axis_type, **sizes):
    sizes = sizes or {"data": 4}
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), (axis_type,) * len(sizes))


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


@both_meshes
@pytest.mark.parametrize(
    "kind, pass_state, implementation",
    [("lstm", True, None), ("gru", False, "native"), ("lstm", False, "xla"), ("gru", True, SCAN)],
)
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
    args = jax.device_put(args, jax.devices()[2])
    _, text = assert_rows_stay_put(training(forward("lstm")), args, expected)
    assert kernels_in(text) == {"forward", "backward"}


@both_kinds
@pytest.mark.parametrize(
    "implementation, pass_state, check_vma",
    [(None, False, True), (None, True, False), ("native", True, True), ("xla", False, True)],
)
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
def test_shard_map_keeps_a_traced_step_on_the_kernel(implementation, check_vma):
    args, expected = sharded_problem("lstm", bidirectional=True)
    mesh = mesh_of(AxisType.Explicit if check_vma else AxisType.Auto)
    options = {"mesh": mesh, "in_specs": SPECS, "out_specs": ROWS, "check_vma": check_vma}
    function = jax.shard_map(traced_lstm(implementation), **options)
    with jax.set_mesh(mesh):
        _, text = assert_rows_stay_put(training(function), place(args, mesh), expected)
    assert kernels_in(text) == {"interpret"}


@pytest.mark.parametrize("function", [forward("lstm"), traced_lstm("native")])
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
        ("shard_map", partial(jseq.unroll, jseq.gru_step)),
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


def test_a_shard_with_no_real_step_runs_a_closure_on_ones():
    x, lengths = np.full((3, 4, 1), 4, "f4"), np.array([3, 0, 1, 0])

    @partial(
        jax.shard_map, mesh=mesh_of(AxisType.Auto), in_specs=(P(), ROWS, P("data")), out_specs=P()
    )
    def total(w, x, lengths):
        y, _ = jseq.unroll(lambda _, x, h: (w * jnp.log(x), h), {"l0": {}}, x, (), lengths=lengths)
        return jax.lax.psum(y.sum(), "data")

    assert_close(jax.jit(jax.grad(total))(1.0, x, lengths), 4 * np.log(4))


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
