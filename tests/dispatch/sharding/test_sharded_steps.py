"""A user's step under `jit` on sharded arrays."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from dispatch.sharding.kernel_checks import AUTO, EXPLICIT, TRACED, assert_trains, training
from dispatch.sharding.meshes import ROWS, both_meshes, mesh_of, place
from harness import (
    assert_close,
    normal,
    problem,
)
from jax.sharding import PartitionSpec as P

import jseq

pytestmark = pytest.mark.cpu
full = pytest.mark.full


def step_problem(step, cell, implementation="native"):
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
    return partial(jseq.unroll, partial(step, jnp), implementation=implementation), reference, args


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


@full
@both_meshes
def test_a_step_with_nothing_to_record(axis_type):
    def step(xp, cell, x, h):
        return x * cell["scale"], h + x

    assert_trains(
        *step_problem(step, {"scale": (4,)}), mesh_of(axis_type), (P(), ROWS, ROWS), TRACED
    )


@both_meshes
@pytest.mark.usefixtures("kernel_is_fastest")
def test_a_step_with_parameters_for_each_row_stays_on_the_scan(axis_type):
    def step(xp, cell, x, h):
        return (xp.tanh(h * cell["own"] + x),) * 2

    run, reference, args = step_problem(step, {"own": (8, 4)}, None)
    mesh, specs = mesh_of(axis_type), (P("data"), ROWS, ROWS)
    assert_trains(run, reference, args, mesh, specs, set())
    with jax.set_mesh(mesh), pytest.raises(NotImplementedError, match="same for every row"):
        jax.jit(partial(run, implementation="native")).lower(*place(args, mesh, specs))


@full
@both_meshes
@pytest.mark.usefixtures("kernel_is_fastest")
def test_a_step_that_closes_over_its_parameters(axis_type):
    def function(params, x, state):
        return jseq.unroll(lambda _, x, h: jseq.gru_step(params["l0"], x, h), {"l0": {}}, x, state)

    kernels = TRACED if axis_type == AUTO else set()
    args, reference = problem("gru", 5, 8), partial(oracle.run, "gru")
    assert_trains(function, reference, args, mesh_of(axis_type), (P(), ROWS, ROWS), kernels)


@full
@pytest.mark.usefixtures("kernel_is_fastest")
def test_a_step_that_names_the_explicit_mesh():
    def step(xp, cell, x, h):
        x = x if xp is np else jax.sharding.reshard(x, P("data"))
        return (xp.tanh(h @ cell["w"] + x),) * 2

    parts = step_problem(step, {"w": (4, 4)}, None)
    assert_trains(*parts, mesh_of(EXPLICIT), (P(), ROWS, ROWS), set())


@pytest.mark.usefixtures("kernel_is_fastest")
def test_a_reduced_parameter_is_left_to_the_scan():
    def step(xp, cell, x, h):
        return (xp.tanh((h + x) @ cell["w"]),) * 2

    run, reference, args = step_problem(step, {"w": (4, 4)}, None)
    with jax.set_mesh(mesh := mesh_of(EXPLICIT)):
        placed = place(args, mesh, (P(reduced={"data"}), ROWS, ROWS))
        assert_close(jax.jit(run)(*placed), reference(*args))
        with pytest.raises(NotImplementedError, match="reduced"):
            run(*placed, implementation="native")
