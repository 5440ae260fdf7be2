"""Kernels under `jit` on sharded arrays. `test_many_devices.py` runs this on four devices."""

import re
from functools import partial

import emulator
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from harness import (
    assert_close,
    kernels_in,
    normal,
    problem,
    random_flags,
    run_python,
    sequence_function,
    stack,
)
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from on_four_devices import ROWS, both_meshes, mesh_of, place

import jseq

AUTO, EXPLICIT, full = AxisType.Auto, AxisType.Explicit, pytest.mark.full
MOVES = "all-gather", "all-to-all", "collective-permute"
STANDARD, TRACED = {"forward", "backward"}, {"interpret"}
# Each kind of cell: the oracle's name for it, its structure, the call, and the kernels that run it.
CELLS = {
    "lstm": ("lstm", {}, jseq.lstm, STANDARD),
    "gru": ("gru", {"bidirectional": True}, jseq.gru, STANDARD),
    "variant": ("lstm", {"peepholes": True, "projection": 4}, jseq.lstm, TRACED),
    "own": ("gru", {}, partial(jseq.unroll, jseq.gru_step), TRACED),
}


def cells(*quick, more=()):
    marked = [pytest.param(name, marks=full) for name in more]
    return pytest.mark.parametrize("cell", [*quick, *marked])


def training(function):
    def loss(*args):
        outputs = function(*args)
        return oracle.dot(outputs, outputs), outputs

    return lambda *args: jax.grad(loss, range(len(args)), has_aux=True)(*args)


def assert_trains(function, reference, args, mesh, specs, kernels, moves=()):
    """Values and each leaf's gradient are the NumPy `reference`'s. Returns the compiled text."""
    with jax.set_mesh(mesh):
        placed = place(args, mesh, specs)
        compiled = jax.jit(training(function)).lower(*placed).compile()
        gradients, outputs = jax.device_get(compiled(*placed))
    assert_close(outputs, reference(*args))

    def loss(*args):
        outputs = reference(*args)
        return oracle.dot(outputs, outputs)

    leaves, structure = jax.tree.flatten(gradients)
    for n, leaf in enumerate(leaves):
        direction = [np.zeros_like(a) for a in leaves]
        direction[n] = normal(np.random.default_rng(n), *leaf.shape)
        slope = oracle.derivative(loss, args, structure.unflatten(direction))
        assert abs(np.vdot(leaf, direction[n]) - slope) < 1e-5 * (1 + np.abs(leaf).sum()), n
    text = compiled.as_text()
    assert kernels_in(text) == kernels
    assert not [name for name in MOVES if name in text and name not in moves]
    return text


def first_operands(text):
    """The shapes of `x` in the calls of the standard kernel."""
    return set(re.findall(r'"jseq_\w+ward\w+", operand_layout_constraints={f32\[([\d,]+)', text))


def first_row(state):
    return jax.tree.map(lambda a: a[:, 0], state)


@both_meshes
@cells("gru", "variant", "own")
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
    devices = np.array(jax.devices())[[[2, 0], [3, 1]]]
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
        ("own", None, "model", 0),
    ],
)
def test_stored_shardings_that_no_product_could_take(cell, implementation, over, axis):
    kind, structure, run, kernels = CELLS[cell]
    args = problem(kind, 3, 8, hidden=8, layers=1 + (cell == "variant"), **structure)
    functions = partial(run, implementation=implementation), partial(oracle.run, kind)
    mesh, specs = mesh_of(EXPLICIT, data=2, model=2), (stored(args[0], over, axis), ROWS, ROWS)
    assert_trains(*functions, args, mesh, specs, set() if implementation else kernels, MOVES)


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


def step_problem(step, cell):
    """A step that NumPy can run too, as `unroll` and as its reference, and their arguments."""
    rng = np.random.default_rng(0)

    def reference(params, x, state):
        h, ys = state[0], []
        for x_t in x:
            y, h = step(np, params["l0"], x_t, h)
            ys.append(y)
        return np.stack(ys), h[None]

    params = {"l0": {name: normal(rng, *shape) for name, shape in cell.items()}}
    args = params, normal(rng, 3, 8, 4), normal(rng, 1, 8, 4)
    return partial(jseq.unroll, partial(step, jnp)), reference, args


@both_meshes
def test_a_step_sees_the_whole_batch_size(axis_type):
    def step(xp, cell, x, h):
        return (xp.tanh(h @ cell["w"] + cell["scale"] * x / len(x)),) * 2

    parts = step_problem(step, {"w": (4, 4), "scale": ()})
    assert_trains(*parts, mesh_of(axis_type), (P(), ROWS, ROWS), TRACED)


@pytest.mark.parametrize("dtype, axis_type", [("complex64", EXPLICIT), ("float64", AUTO)])
def test_a_gradient_is_summed_in_its_own_dtype(dtype, axis_type):
    def step(xp, cell, x, h):
        real, imaginary = (part.astype("f4") for part in (cell["w"].real, cell["w"].imag))
        return (xp.tanh(h @ real + x @ imaginary),) * 2

    run, _, (params, *rest) = step_problem(step, {"w": (4, 4)})
    w = params["l0"]["w"].astype(dtype)
    args = {"l0": {"w": w + 1j * w.T if dtype == "complex64" else w}}, *rest
    # A setting made this way is not in force where XLA partitions the kernel.
    with jax.enable_x64(dtype == "float64"):
        expected = jax.jit(training(partial(run, implementation="xla")))(*args)
        placed = place(args, mesh_of(axis_type), (P(), ROWS, ROWS))
        actual = jax.jit(training(partial(run, implementation="native")))(*placed)
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-4), actual, expected)


@both_meshes
@cells("lstm", "own")
def test_shards_so_small_that_the_scan_would_be_faster(cell, axis_type):
    kind, structure, run, _ = CELLS[cell]
    args = problem(kind, 1, 4, **structure)
    placed = place(args, mesh_of(axis_type), (P(), ROWS, ROWS))
    assert_close(jax.jit(run)(*placed), oracle.run(kind, *args))


@full
@both_meshes
def test_a_step_with_nothing_to_record(axis_type):
    def step(xp, cell, x, h):
        return x * cell["scale"], h + x

    assert_trains(
        *step_problem(step, {"scale": (4,)}), mesh_of(axis_type), (P(), ROWS, ROWS), TRACED
    )


@both_meshes
def test_a_step_with_parameters_for_each_row_stays_on_the_scan(axis_type):
    def step(xp, cell, x, h):
        return (xp.tanh(h * cell["own"] + x),) * 2

    run, reference, args = step_problem(step, {"own": (8, 4)})
    mesh, specs = mesh_of(axis_type), (P("data"), ROWS, ROWS)
    assert_trains(run, reference, args, mesh, specs, set())
    with jax.set_mesh(mesh), pytest.raises(NotImplementedError, match="same for every row"):
        jax.jit(partial(run, implementation="native")).lower(*place(args, mesh, specs))


@full
@both_meshes
def test_a_step_that_closes_over_its_parameters(axis_type):
    def function(params, x, state):
        return jseq.unroll(lambda _, x, h: jseq.gru_step(params["l0"], x, h), {"l0": {}}, x, state)

    kernels = TRACED if axis_type == AUTO else set()
    args, reference = problem("gru", 5, 8), partial(oracle.run, "gru")
    assert_trains(function, reference, args, mesh_of(axis_type), (P(), ROWS, ROWS), kernels)


@full
def test_a_step_that_names_the_explicit_mesh():
    def step(xp, cell, x, h):
        x = x if xp is np else jax.sharding.reshard(x, P("data"))
        return (xp.tanh(h @ cell["w"] + x),) * 2

    parts = step_problem(step, {"w": (4, 4)})
    assert_trains(*parts, mesh_of(EXPLICIT), (P(), ROWS, ROWS), set())


def test_a_reduced_parameter_is_left_to_the_scan():
    def step(xp, cell, x, h):
        return (xp.tanh((h + x) @ cell["w"]),) * 2

    run, reference, args = step_problem(step, {"w": (4, 4)})
    with jax.set_mesh(mesh := mesh_of(EXPLICIT)):
        placed = place(args, mesh, (P(reduced={"data"}), ROWS, ROWS))
        assert_close(jax.jit(run)(*placed), reference(*args))
        with pytest.raises(NotImplementedError, match="reduced"):
            run(*placed, implementation="native")


@pytest.mark.parametrize("cell, check_vma", [("lstm", True), ("gru", False), ("own", True)])
def test_shard_map_over_some_axes_of_an_explicit_mesh(cell, check_vma):
    kind, structure, run, kernels = CELLS[cell]
    mesh, rows = mesh_of(EXPLICIT, data=2, more=2), P(None, ("data", "more"))
    specs = {"in_specs": (P(), ROWS, ROWS), "out_specs": ROWS}
    function = jax.shard_map(run, mesh=mesh, axis_names={"data"}, check_vma=check_vma, **specs)
    args, reference = problem(kind, 5, 8, **structure), partial(oracle.run, kind)
    # JAX itself gathers what enters such a `shard_map`, so only the kernel's operands can tell.
    text = assert_trains(
        function, reference, args, mesh, (P(), rows, rows), kernels - TRACED, MOVES
    )
    assert first_operands(text) == ({"5,2,4"} if kernels == STANDARD else set())


@full
@pytest.mark.parametrize("cell, axis_type", [("lstm", EXPLICIT), ("own", EXPLICIT)])
def test_forward_mode_and_second_order(cell, axis_type):
    kind, structure, run, _ = CELLS[cell]
    args, direction = (problem(kind, 3, 8, seed=seed, **structure) for seed in (0, 1))

    def curvature(implementation):
        function = training(partial(run, implementation=implementation))
        return jax.jit(lambda args, direction: jax.jvp(function, args, direction)[1])

    expected = curvature("xla")(args, direction)
    with jax.set_mesh(mesh := mesh_of(axis_type)):
        placed = place((args, direction), mesh, ((P(), ROWS, ROWS),) * 2)
        compiled = curvature(None).lower(*placed).compile()
        assert_close(compiled(*placed), expected)
    assert not [name for name in MOVES if name in compiled.as_text()]


@full
@both_meshes
def test_in_a_loop_of_checkpointed_chunks(axis_type):
    def function(params, x, state):
        chunk = jax.checkpoint(lambda state, x: jseq.lstm(params, x, state)[::-1])
        state, y = jax.lax.scan(chunk, state, x.reshape(2, 3, 8, 4))
        return y.reshape(6, 8, -1), state

    args, reference = problem("lstm", 6, 8, layers=2), partial(oracle.run, "lstm")
    assert_trains(function, reference, args, mesh_of(axis_type), (P(), ROWS, ROWS), STANDARD)


@pytest.mark.parametrize("cell, axis_type", [("lstm", AUTO), ("lstm", EXPLICIT), ("own", EXPLICIT)])
def test_an_eager_gradient_with_no_mesh_set(cell, axis_type):
    kind, structure, run, _ = CELLS[cell]
    args = problem(kind, 5, 8, **structure)
    expected = training(partial(run, implementation="native"))(*args)
    placed = place(args, mesh_of(axis_type), (P(), ROWS, ROWS))
    outputs, pull_back = jax.vjp(partial(run, implementation="native"), *placed)
    assert_close((pull_back(jax.tree.map(lambda a: a + a, outputs)), outputs), expected)
    assert outputs[0].sharding.shard_shape(outputs[0].shape)[1] == 2


@full
@both_meshes
def test_half_precision_and_prepared_parameters(axis_type):
    params, x, _ = problem("lstm", 5, 8, hidden=16)
    half = jax.tree.map(lambda a: a.astype(jnp.bfloat16), (params, x))
    run, mesh = partial(jseq.lstm, implementation="native"), mesh_of(axis_type)
    for function, args in (training(run), half), (run, (jseq.prepare(params), x)):
        expected = jax.jit(function)(*args)
        with jax.set_mesh(mesh):
            assert_close(jax.jit(function)(*place(args, mesh, (P(), ROWS))), expected, 2**-7)


@pytest.mark.parametrize(
    "cell, axis_type",
    [("lstm", AUTO), ("lstm", EXPLICIT), pytest.param("own", EXPLICIT, marks=full)],
)
def test_an_exported_program_and_one_for_cuda_hold_no_kernel(cell, axis_type):
    kind, structure, run, _ = CELLS[cell]
    args = problem(kind, 5, 8, **structure)
    with jax.set_mesh(mesh := mesh_of(axis_type)):
        placed, function = place(args, mesh, (P(), ROWS, ROWS)), jax.jit(training(run))
        exported = jax.export.export(function)(*placed)
        for_cuda = function.trace(*placed).lower(lowering_platforms=("cuda",)).as_text()
        assert not re.search("@jseq_|CustomSPMD|manual_comp", exported.mlir_module() + for_cuda)
        compiled = jax.jit(exported.call).lower(*placed).compile()
        assert_close(compiled(*placed)[1], oracle.run(kind, *args))
    assert not [name for name in MOVES if name in compiled.as_text()]


@full
@pytest.mark.emulated
@both_meshes
def test_the_gpu_kernel_runs_on_each_shard_and_lowers_for_cuda(axis_type):
    args, specs, mesh = problem("gru", 3, 8), (P(), ROWS, ROWS), mesh_of(axis_type)
    for_cuda = type(emulator.BACKEND)("cuda", emulator.BACKEND.find_gpu, proven=True)
    with jax.set_mesh(mesh):
        placed = place(args, mesh, specs)
        traced = jax.jit(training(sequence_function("gru", for_cuda))).trace(*placed)
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
        assert ("CustomSPMDPartitioning" if axis_type == AUTO else "manual_computation") in text
        assert kernels_in(text) == {"launch"}
    functions = sequence_function("gru", emulator.BACKEND), partial(oracle.run, "gru")
    assert_trains(*functions, args, mesh, specs, {"launch"})


UNEQUAL_AXES = """
import jax, oracle, jseq
from harness import assert_close, problem
from on_four_devices import AxisType, P, mesh_of, place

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


CACHED = """
import jax, oracle, jseq
from harness import assert_close, problem
from on_four_devices import ROWS, AxisType, P, mesh_of, place

hits = []
jax.monitoring.register_event_listener(lambda name, **_: hits.append(name.endswith("cache_hits")))
args = problem("lstm", 3, 8)
for axis_type in AxisType.Auto, AxisType.Explicit:
    placed = place(args, mesh_of(axis_type), (P(), ROWS, ROWS))
    for reverse in False, True:  # Only the kernel's settings tell these two programs apart.
        outputs = jax.jit(lambda *args: jseq.lstm(*args, reverse=reverse))(*placed)
        assert_close(outputs, oracle.run("lstm", *args, reverse=reverse))
print(sum(hits))
"""


@full
def test_the_persistent_compilation_cache_tells_programs_apart(tmp_path):
    def hits():
        output = run_python(
            "-c",
            CACHED,
            JAX_COMPILATION_CACHE_DIR=str(tmp_path),
            JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
            JAX_REMOVE_CUSTOM_PARTITIONING_PTR_FROM_CACHE_KEY="true",
        )
        return int(output.split()[-1])

    assert hits() == 0
    assert hits() >= 4
