"""The side of a `cond` that is not taken has no effect: on values, on gradients or on the host."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import assert_close
from jax import lax
from loops.small_loops import H, W, X, run_on

import jseq
from jseq._src.backends.costs import Way

pytestmark = pytest.mark.cpu

# Each has no finite value or slope at p = 0.
HAZARDS = {
    "division": lambda h, p: h / p,
    "division in a call": jax.jit(lambda h, p: h / p),
    "division in a loop": lambda h, p: lax.fori_loop(0, 2, lambda _, h: h / p, h),
    "division in a branch": lambda h, p: lax.cond(p < 9, jnp.divide, jnp.add, h, p),
    "a matrix divided": lambda h, p: h @ (W / p),
    "remainder": lambda h, p: jnp.fmod(h, p),
    "power": lambda h, p: p ** (h - 2),
    "root": lambda h, p: h * jnp.sqrt(p),
    "a rule": lambda h, p: jnp.logaddexp(h, p - np.inf) + jax.scipy.special.xlogy(h, p),
}


@pytest.mark.parametrize("name", HAZARDS)
@pytest.mark.quick(4)
def test_a_guarded_hazard_reaches_no_gradient(name):
    def loss(p, w):
        def step(h, x):
            h = jnp.tanh(h @ w + x)
            return (lax.cond(p > 0, HAZARDS[name], lambda h, _: h, h, p),) * 2

        return (lax.scan(step, H, X)[1] ** 2).sum()

    plain = jax.jit(jax.value_and_grad(loss, (0, 1)))
    fused = jax.value_and_grad(jseq.fuse(loss, implementation="native"), (0, 1))
    for p in np.float32([0, 1.7]):
        expected = plain(p, W)
        assert all(np.isfinite(a).all() for a in jax.tree.leaves(expected))
        assert_close(jax.jit(fused)(p, W), expected, 1e-4)


def test_a_matrix_in_a_branch_stays_on_the_kernel():
    def f(w, x):
        def step(h, x):
            return (lax.cond(x[0, 0] > 0, lambda: jnp.tanh(h @ w.T + x), lambda: h),) * 2

        return (lax.scan(step, H, x)[1] ** 2).sum()

    got = run_on(Way.KERNEL, jax.grad(jseq.fuse(f, implementation=Way.KERNEL)), W, X)
    assert_close(got, jax.grad(f)(W, X))


def on_the_host(calls, x):
    return jax.pure_callback(lambda a: calls.append(1) or np.nan_to_num(a), x, x)


def in_a_rule(calls, x):
    f = jax.custom_jvp(lambda x: x)
    f.defjvp(lambda x, dx: (x[0], dx[0] * on_the_host(calls, x[0])))
    return f(x)


@pytest.mark.parametrize("callback", [on_the_host, in_a_rule])
@pytest.mark.parametrize("where", ["before the state", "after it"])
def test_an_untaken_callback_is_not_called(callback, where):
    calls = []

    def repaired(a):
        is_bad = jnp.isnan(a[0, 0])
        return lax.cond(
            is_bad,
            lambda: callback(calls, a if callback is in_a_rule else lax.stop_gradient(a)),
            lambda: a,
        )

    def loss(w, x):
        def step(h, x):
            h = jnp.tanh(h @ w + (repaired(x) if where == "before the state" else x))
            return h, repaired(h) if where == "after it" else h

        return (lax.scan(step, H, x)[1] ** 2).sum()

    got = run_on(Way.KERNEL, jax.grad(jseq.fuse(loss, implementation=Way.KERNEL), (0, 1)), W, X)
    assert_close(got, jax.grad(loss, (0, 1))(W, X))
    assert not calls
