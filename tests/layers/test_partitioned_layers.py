"""Partitioned initialisers shard a layer's weights and leave its values alone."""

import jax
import numpy as np
import oracle
import pytest
from dispatch.sharding.meshes import mesh_of
from flax import linen, nnx
from harness import assert_close, problem
from jax.sharding import AxisType, PartitionSpec

import jseq

pytestmark = pytest.mark.cpu
_, X, _ = problem("lstm", batch=4)
COLUMNS = (None, "model")
SPECS = {
    "kernel": PartitionSpec(*COLUMNS),
    "recurrent_kernel": PartitionSpec(*COLUMNS),
    "bias": PartitionSpec("model"),
}


def options(framework):
    init = framework.with_partitioning(jax.nn.initializers.normal(0.4), COLUMNS)
    bias_init = framework.with_partitioning(jax.nn.initializers.ones, ("model",))
    initializers = {"kernel_init": init, "recurrent_kernel_init": init, "bias_init": bias_init}
    return initializers | {"batch_first": False}


def check(params, grads):
    """`grads` is the gradient of half the sum of the squares of y."""
    for leaf in ("kernel", "recurrent_kernel"):
        assert params["l0"][leaf].addressable_shards[0].data.shape[1] == 24 // 2
    assert_close(params["l0"]["bias"], np.repeat([1, 2, 1, 1], 6))
    y, last = oracle.run("lstm", params, X)
    zeros = jax.tree.map(np.zeros_like, last)
    assert_close(grads, oracle.gradients("lstm", params, X, zeros, (y, zeros))[0])


@pytest.fixture
def mesh():
    with jax.set_mesh(mesh := mesh_of(AxisType.Auto, data=2, model=2)):
        yield mesh


def test_nnx(mesh):
    layer = jseq.nnx.LSTM(4, 6, rngs=nnx.Rngs(0), **options(nnx))
    state = nnx.state(layer, nnx.Param)
    assert nnx.to_pure_dict(nnx.get_partition_spec(state)) == {"l0": SPECS}
    grads = nnx.jit(nnx.grad(lambda layer: 0.5 * (layer(X)[0] ** 2).sum()))(layer)
    check(nnx.to_pure_dict(state), nnx.to_pure_dict(grads))


def test_linen(mesh):
    layer, key = jseq.linen.LSTM(6, **options(linen)), jax.random.key(0)
    shapes = jax.eval_shape(layer.init, key, X)
    assert linen.get_partition_spec(shapes) == {"params": {"l0": SPECS}}
    variables = jax.jit(layer.init, out_shardings=linen.get_sharding(shapes, mesh))(key, X)
    grads = jax.jit(jax.grad(lambda v: 0.5 * (layer.apply(v, X)[0] ** 2).sum()))(variables)
    check(linen.unbox(variables)["params"], linen.unbox(grads)["params"])
