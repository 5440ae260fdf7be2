"""Other libraries' loops, which the default must put on the kernel and leave the same."""

import haiku
import jax
import jax.numpy as jnp
import pytest
from harness import assert_close
from loops.small_loops import H, X, run_on

import jseq
from bench.loops import libraries, timing
from jseq._src.backends.costs import Way


@pytest.mark.parametrize(
    "name", ["haiku_LSTM", "haiku_GRU", "equinox_LSTMCell", "keras_LSTM", "keras_GRU"]
)
def test_gradients_are_the_librarys(name):
    f, params = libraries.CASES[name]()
    leaves, structure = jax.tree.flatten(params)
    keys = jax.random.split(jax.random.key(0), len(leaves))
    params = structure.unflatten(
        0.1 * jax.random.normal(key, a.shape) for key, a in zip(keys, leaves, strict=True)
    )
    got = run_on(Way.KERNEL, timing.trained(jseq.fuse(f)), params)
    expected = jax.jit(timing.trained(f))(params)
    assert_close(*jax.tree.map(lambda a: 1e3 * a, (got, expected)), 1e-4)


def test_a_haiku_core_that_is_first_called_in_a_step_is_refused():
    def forward(first_outside):
        core = haiku.GRU(6)
        if first_outside:
            core(X[0], H)
        return jseq.unroll(lambda _, x, h: core(x, h), {"l0": {}}, X, jnp.asarray(H[None]))[0]

    model = haiku.transform(forward)
    with pytest.raises(TypeError, match="Haiku"):
        model.init(jax.random.key(0), False)
    params = model.init(jax.random.key(0), True)
    plain = haiku.transform(lambda: haiku.dynamic_unroll(haiku.GRU(6), X, H)[0])
    assert_close(model.apply(params, None, False), plain.apply(params, None))
