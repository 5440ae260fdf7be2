"""The kernels on each way to shard rows, ensembles and parameters under `jit`."""

import re
from functools import partial

import jax
import numpy as np
import oracle
import pytest
from dispatch.sharding.kernel_checks import (
    AUTO,
    CELLS,
    EXPLICIT,
    MOVES,
    STANDARD,
    TRACED,
    assert_trains,
    cells,
    first_operands,
    training,
)
from dispatch.sharding.meshes import ROWS, both_meshes, mesh_of, place
from harness import (
    assert_close,
    problem,
    random_flags,
    run_python,
    sequence_function,
    stack,
)
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jseq

pytestmark = pytest.mark.cpu
full = pytest.mark.full


def first_row(state):
    return jax.tree.map(lambda a: a[:, 0], state)


@both_meshes
@cells("gru", "variant", "own")
@pytest.mark.quick(4)
def test_each_device_runs_its_own_rows(cell, axis_type):
    kind, structure, run, kernels = CELLS[cell]
    params, x, state = problem(kind, 5, 8, **structure)
    flags = random_flags(x) | {"lengths": np.array([0, 0, 2, 4, 5, 1, 3, 5])}

    def call(run, params, x, state, fresh):
        return run(params, x, state, reset_state=fresh, **flags)

    args, specs = (params, x, state, first_row(state)), (P(), ROWS, ROWS, P())
    functions = partial(call, run), partial(call, partial(oracle.run, kind))
    text = assert_trains(*functions, args, mesh_of(axis_type), specs, kernels)
    assert first_operands(text) == ({"5,2,4"} if kernels == STANDARD else set())


@both_meshes
@pytest.mark.parametrize(
    "batch, rows, local",
    [
        ((4, 6), ("more", "data"), "5,2,3,4"),
        pytest.param((8,), (("more", "data"),), "5,2,4", marks=full),
        pytest.param((3, 8), (None, "more"), "5,3,4,4", marks=full),
    ],
)
def test_two_axes_of_a_mesh(batch, rows, local, axis_type):
    args, mesh = problem("lstm", 5, batch)[:2], mesh_of(axis_type, data=2, more=2)
    functions = partial(jseq.lstm, implementation="native"), partial(oracle.run, "lstm")
    text = assert_trains(*functions, args, mesh, (P(), P(None, *rows)), STANDARD)
    assert first_operands(text) == {local}


@full
@cells("lstm", "own")
def test_a_mesh_of_both_types_with_its_devices_in_another_order(cell):
    kind, structure, run, kernels = CELLS[cell]
    devices = np.array(jax.devices("cpu"))[[[2, 0], [3, 1]]]
    mesh = jax.sharding.Mesh(devices, ("data", "more"), axis_types=(EXPLICIT, AUTO))
    args, rows = problem(kind, 5, 8, **structure), P(None, ("data", "more"))
    assert_trains(run, partial(oracle.run, kind), args, mesh, (P(), rows, rows), kernels)


@full
def test_one_axis_of_a_mesh_over_two_of_the_batch():
    def folded(run, params, x):
        return run(params, x.reshape(5, 2, 6, 4))[0].reshape(5, 12, -1)

    functions = partial(folded, jseq.gru), partial(folded, partial(oracle.run, "gru"))
    text = assert_trains(
        *functions, problem("gru", 5, 12)[:2], mesh_of(AUTO), (P(), ROWS), STANDARD
    )
    assert first_operands(text) == {"5,1,3,4"}


def ensemble(kind, structure, members=4):
    return stack([problem(kind, 3, 4, seed=seed, **structure) for seed in range(members)])


def looped(function, axes):
    """`jax.vmap` for NumPy."""

    def member(n, args):
        pairs = zip(args, axes, strict=True)
        return [a if axis is None else jax.tree.map(lambda b: b[n], a) for a, axis in pairs]

    def run(*args):
        size = len(jax.tree.leaves(args[axes.index(0)])[0])
        return stack([function(*member(n, args)) for n in range(size)])

    return run


@both_meshes
@cells("lstm", more=["variant"])
def test_an_ensemble_over_one_axis_and_its_shared_rows_over_another(cell, axis_type):
    kind, structure, run, kernels = CELLS[cell]
    params, *rest = ensemble(kind, structure)
    args, axes = (params, *jax.tree.map(lambda a: a[0], rest)), (0, None, None)
    functions = jax.vmap(run, axes), looped(partial(oracle.run, kind), axes)
    mesh = mesh_of(axis_type, data=2, members=2)
    text = assert_trains(*functions, args, mesh, (P("members"), ROWS, ROWS), kernels)
    assert first_operands(text) == ({"1,3,2,4"} if kernels == STANDARD else set())


@full
@both_meshes
@pytest.mark.parametrize(
    "cell, axes", [("gru", (0, 0, 0)), ("lstm", (None, None, 0)), ("own", (None, 0, None))]
)
def test_vmap_over_a_sharded_axis(cell, axes, axis_type):
    kind, structure, run, kernels = CELLS[cell]
    pairs = zip(ensemble(kind, structure), axes, strict=True)
    args = tuple(a if axis == 0 else jax.tree.map(lambda b: b[0], a) for a, axis in pairs)
    specs = tuple(P("data") if axis == 0 else P() for axis in axes)
    functions = jax.vmap(run, axes), looped(partial(oracle.run, kind), axes)
    assert_trains(*functions, args, mesh_of(axis_type), specs, kernels)


@full
@both_meshes
def test_a_gradient_for_each_example(axis_type):
    params, x, _ = problem("gru", 5, 8)
    x = x.reshape(5, 4, 2, 4).swapaxes(0, 1)

    def gradients(implementation):
        run = training(sequence_function("gru", implementation))
        return jax.jit(jax.vmap(run, (None, 0)))

    expected = gradients("xla")(params, x)
    with jax.set_mesh(mesh := mesh_of(axis_type)):
        args = place((params, x), mesh, (P(), P("data")))
        compiled = gradients("native").lower(*args).compile()
        assert_close(compiled(*args), expected)
    assert not re.search("|".join((*MOVES, "all-reduce")), compiled.as_text())


def stored(params, over, axis):
    """Specs that shard one axis of each parameter, where it divides."""

    def spec(a):
        return P(*[None] * (axis % a.ndim), over) if a.shape[axis] % 2 == 0 else P()

    return jax.tree.map(spec, params)


@both_meshes
@pytest.mark.parametrize(
    "over, cell",
    [
        ("data", "lstm"),
        pytest.param("data", "own", marks=full),
        pytest.param("model", "gru", marks=full),
    ],
)
def test_parameters_that_are_stored_sharded(over, cell, axis_type):
    kind, structure, run, kernels = CELLS[cell]
    args = problem(kind, 5, 8, **structure)
    mesh, specs = mesh_of(axis_type, data=2, model=2), (stored(args[0], over, -1), ROWS, ROWS)
    text = assert_trains(run, partial(oracle.run, kind), args, mesh, specs, kernels, MOVES)
    assert not re.search(r"\[5,8,\d+\]\S* all-gather", text)


@full
@pytest.mark.parametrize(
    "cell, implementation, over, axis",
    [
        ("lstm", "xla", "data", -1),
        ("lstm", "xla", "model", 0),
        ("variant", None, "model", -1),
        ("own", "native", "model", 0),
        ("own", None, "model", 0),
    ],
)
def test_stored_shardings_that_no_product_could_take(cell, implementation, over, axis):
    kind, structure, run, kernels = CELLS[cell]
    args = problem(kind, 3, 8, hidden=8, layers=1 + (cell == "variant"), **structure)
    functions = partial(run, implementation=implementation), partial(oracle.run, kind)
    mesh, specs = mesh_of(EXPLICIT, data=2, model=2), (stored(args[0], over, axis), ROWS, ROWS)
    assert_trains(
        *functions, args, mesh, specs, set() if implementation == "xla" else kernels, MOVES
    )


def test_a_variants_state_may_be_sharded_over_its_units():
    args, specs = problem("rnn", 3, 4, hidden=8), (P(), P(), P(None, None, "data"))
    functions = jseq.rnn, partial(oracle.run, "rnn")
    assert_trains(*functions, args, mesh_of(EXPLICIT), specs, TRACED, MOVES)


def test_sharded_units_give_the_kernels_results_the_scans_types():
    params, x, _ = problem("lstm", 3, 8, hidden=8)
    with jax.set_mesh(mesh := mesh_of(EXPLICIT, data=2, model=2)):
        args = place((params, x), mesh, (stored(params, "model", -1), ROWS))
        outputs = jax.jit(sequence_function("lstm", "native"))(*args)
    assert_close(outputs, oracle.run("lstm", params, x))
    assert {a.sharding.spec for a in jax.tree.leaves(outputs)} == {P(None, "data", "model")}


@full
@both_meshes
@pytest.mark.parametrize("spec", [P("data"), P(None, None, "data")], ids=["time", "features"])
def test_other_axes_are_gathered(spec, axis_type):
    args, specs = problem("lstm", 4, 3, hidden=8), (P(), spec, P(None, None, "data"))
    functions = jseq.lstm, partial(oracle.run, "lstm")
    assert_trains(*functions, args, mesh_of(axis_type), specs, STANDARD, MOVES)


@cells("lstm", more=["own"])
def test_rows_that_divide_unevenly(cell):
    kind, structure, run, kernels = CELLS[cell]
    mesh = mesh_of(AUTO)

    def function(params, x, state):
        # The rows that fill up the last shards start as zeros, and then are infinite.
        x = 1 / jax.lax.with_sharding_constraint(x, NamedSharding(mesh, ROWS))
        return run(params, x, state)

    def reference(params, x, state):
        return oracle.run(kind, params, 1 / x, state)

    params, x, state = problem(kind, 3, 5, **structure)
    args = params, x + np.sign(x), state
    text = assert_trains(function, reference, args, mesh, P(), kernels, MOVES)
    assert first_operands(text) == ({"3,2,4"} if kernels == STANDARD else set())


@full
def test_members_that_divide_unevenly():
    params, x, _ = ensemble("gru", {}, members=6)
    mesh, axes = mesh_of(AUTO), (0, None)

    def function(params, x):
        params = jax.lax.with_sharding_constraint(params, NamedSharding(mesh, P("data")))
        return jax.vmap(jseq.gru, axes)(params, x)

    reference = looped(partial(oracle.run, "gru"), axes)
    assert_trains(function, reference, (params, x[0]), mesh, P(), STANDARD, MOVES)


@both_meshes
@cells("lstm", "own")
def test_shards_so_small_that_the_scan_would_be_faster(cell, axis_type):
    kind, structure, run, _ = CELLS[cell]
    args = problem(kind, 1, 4, **structure)
    placed = place(args, mesh_of(axis_type), (P(), ROWS, ROWS))
    assert_close(jax.jit(partial(run, implementation=None))(*placed), oracle.run(kind, *args))


@pytest.mark.parametrize("cell, check_vma", [("lstm", True), ("gru", False), ("own", True)])
@pytest.mark.usefixtures("kernel_is_fastest")
def test_shard_map_over_some_axes_of_an_explicit_mesh(cell, check_vma):
    kind, structure, run, kernels = CELLS[cell]
    mesh, rows = mesh_of(EXPLICIT, data=2, more=2), P(None, ("data", "more"))
    specs = {"in_specs": (P(), ROWS, ROWS), "out_specs": ROWS}
    run = partial(run, implementation=None)
    function = jax.shard_map(run, mesh=mesh, axis_names={"data"}, check_vma=check_vma, **specs)
    args, reference = problem(kind, 5, 8, **structure), partial(oracle.run, kind)
    # JAX itself gathers what enters such a `shard_map`, so only the kernel's operands can tell.
    text = assert_trains(
        function, reference, args, mesh, (P(), rows, rows), kernels - TRACED, MOVES
    )
    assert first_operands(text) == ({"5,2,4"} if kernels == STANDARD else set())


UNEQUAL_AXES = """
import jax, oracle, jseq
from harness import assert_close, problem
from dispatch.sharding.meshes import AxisType, P, mesh_of, place

params, x, _ = problem("lstm", 3, 12)
for sizes, rows in ((3, 2), "a"), ((3, 2), ("b", "a")), ((2, 3), "b"), ((6, 2), "b"):
    mesh = mesh_of(AxisType.Auto, a=sizes[0], b=sizes[1])
    args = place((params, x), mesh, (P(), P(None, rows)))
    compiled = jax.jit(lambda *args: jseq.lstm(*args)).lower(*args).compile()
    assert_close(compiled(*args), oracle.run("lstm", params, x))
    print(compiled.as_text())
"""


@full
def test_meshes_whose_sizes_are_not_powers_of_two():
    text = run_python("-c", UNEQUAL_AXES, JAX_NUM_CPU_DEVICES="12")
    assert first_operands(text) == {"3,4,4", "3,2,4", "3,6,4"}
    assert not [name for name in MOVES if name in text]
