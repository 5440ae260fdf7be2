"""Sharded kernels under other transforms, in exported programs and in the persistent cache."""

import re
from functools import partial

import emulator
import jax
import jax.numpy as jnp
import oracle
import pytest
from dispatch.sharding.kernel_checks import (
    AUTO,
    CELLS,
    EXPLICIT,
    MOVES,
    STANDARD,
    assert_trains,
    training,
)
from dispatch.sharding.meshes import ROWS, both_meshes, mesh_of, place
from harness import (
    assert_close,
    kernels_in,
    problem,
    run_python,
    sequence_function,
)
from jax.sharding import PartitionSpec as P

import jseq

pytestmark = pytest.mark.cpu
full = pytest.mark.full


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
@pytest.mark.usefixtures("kernel_is_fastest")
def test_an_exported_program_and_one_for_cuda_hold_no_kernel(cell, axis_type):
    kind, structure, run, _ = CELLS[cell]
    args = problem(kind, 5, 8, **structure)
    with jax.set_mesh(mesh := mesh_of(axis_type)):
        placed = place(args, mesh, (P(), ROWS, ROWS))
        function = jax.jit(training(partial(run, implementation=None)))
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


CACHED = """
import jax, oracle, jseq
from harness import assert_close, problem
from dispatch.sharding.meshes import ROWS, AxisType, P, mesh_of, place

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
            JAX_NUM_CPU_DEVICES="4",
            JAX_COMPILATION_CACHE_DIR=str(tmp_path),
            JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
            JAX_REMOVE_CUSTOM_PARTITIONING_PTR_FROM_CACHE_KEY="true",
        )
        return int(output.split()[-1])

    assert hits() == 0
    assert hits() >= 4
