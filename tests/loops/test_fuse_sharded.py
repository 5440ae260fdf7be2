"""`fuse` on a mesh keeps each device's rows where they are."""

import inspect

import jax
import numpy as np
import pytest
from dispatch.sharding.meshes import ROWS, assert_rows_stay_put, both_meshes, mesh_of, place
from harness import assert_close, kernels_in
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from loops.small_loops import H, W, X, each_way, gradient_of, rnn

import jseq
from jseq._src.backends.costs import Way

pytestmark = pytest.mark.cpu
SPECS = P(), ROWS, P("data")


def both(f):
    return lambda *args: (f(*args), gradient_of(f)(*args))


@both_meshes
@pytest.mark.parametrize("implementation", [Way.KERNEL, None])
def test_a_sharded_batch(axis_type, implementation):
    expected, fused = both(rnn)(W, X, H), jseq.fuse(rnn, implementation=implementation)
    with jax.set_mesh(mesh := mesh_of(axis_type)):
        _, text = assert_rows_stay_put(both(fused), place((W, X, H), mesh, SPECS), expected)
    assert not implementation or kernels_in(text) == {"interpret"}


@each_way
@pytest.mark.parametrize("outside", [False, True], ids=["fuse inside", "fuse outside"])
def test_shard_map(way, outside):
    def on_shards(f):
        return jax.shard_map(f, in_specs=SPECS, out_specs=ROWS)

    expected = both(rnn)(W, X, H)
    with jax.set_mesh(mesh := mesh_of(AxisType.Explicit)):
        fused = on_shards(jseq.fuse(rnn, implementation=way))
        fused = jseq.fuse(on_shards(rnn), implementation=way) if outside else fused
        _, text = assert_rows_stay_put(both(fused), place((W, X, H), mesh, SPECS), expected)
    assert ("jseq_interpret" if way is Way.KERNEL else "jseq_machine") in text


def test_a_collective_in_the_step_is_kept():
    def f(w, x, h):
        def step(h, x):
            return (jax.numpy.tanh(x + (h - jax.lax.pmean(h, "data")) @ w),) * 2

        return jax.lax.scan(step, h, x)[1]

    with jax.set_mesh(mesh := mesh_of(AxisType.Explicit)):
        args, f = place((W, X, H), mesh, SPECS), jax.shard_map(f, in_specs=SPECS, out_specs=ROWS)
        got, expected = (jax.jit(gradient_of(g))(*args)[0] for g in (jseq.fuse(f), f))
    np.testing.assert_allclose(got, expected, atol=1e-4)


def test_a_branch_under_shard_map_may_read_a_counter():
    def f(w, x, h):
        def step(h, now):
            x, t = now
            return (jax.lax.cond(t > 1, lambda: jax.numpy.tanh(x + h @ w + w[t]), lambda: h),) * 2

        return jax.lax.scan(step, h, (x, np.arange(len(x))))[1]

    with jax.set_mesh(mesh := mesh_of(AxisType.Explicit)):
        args, f = place((W, X, H), mesh, SPECS), jax.shard_map(f, in_specs=SPECS, out_specs=ROWS)
        got, expected = (jax.jit(g)(*args) for g in (jseq.fuse(f, implementation="native"), f))
    np.testing.assert_allclose(got, expected, atol=1e-5)


def test_sharded_features_keep_a_loop_off_the_kernel():
    def f(x):
        return jax.lax.scan(lambda h, x: (jax.numpy.tanh(h + x), None), x[0], x)[0]

    with jax.set_mesh(mesh := mesh_of(AxisType.Explicit)):
        (x,) = place((np.ones((5, 3, 8), np.float32),), mesh, (P(None, None, "data"),))
        with pytest.raises(NotImplementedError, match="not its rows"):
            jseq.fuse(f, implementation="native")(x)


def test_draws_may_name_their_sharding():
    if "out_sharding" not in inspect.signature(jax.random.bits).parameters:
        pytest.skip("in this JAX they cannot")

    def f(w, x, h):
        def step(h, given):
            bits = jax.random.bits(given[1], h.shape, out_sharding=P("data", None))
            return (jax.numpy.tanh(h @ w + given[0] + bits / 4e9),) * 2

        return jax.lax.scan(step, h, (x, jax.random.split(jax.random.key(0), len(x))))[1]

    with jax.set_mesh(mesh := mesh_of(AxisType.Explicit)):
        args = place((W, X, H), mesh, SPECS)
        got = jax.jit(jseq.fuse(f, implementation=Way.KERNEL))(*args)
        assert_close(got, jax.jit(f)(*args))
