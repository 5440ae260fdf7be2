"""A fused loop needs no more than twice the scan's memory and 64 MiB, and keeps no array alive."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import assert_close, normal
from jax import lax
from loops.small_loops import H, W, X, each_way, gradient_of, run_on

import jseq
from jseq._src.backends.costs import Way
from jseq._src.loops import memory

pytestmark = pytest.mark.cpu


def noise(w, x):
    def step(carry, _):
        key, now = jax.random.split(carry[1])
        return (0.9 * carry[0] + jax.random.normal(now, x.shape[1:]), key), None

    return lax.scan(step, (x[0] @ w, jax.random.key(0)), length=len(x))[0][0]


def running_loss(w, x):
    def step(carry, x):
        h = jnp.tanh(carry[0] @ w + x[:, None])
        return (h, carry[1] + (h**2).mean()), None

    return lax.scan(step, (x[0], 0.0), x[..., 0])[0][1]


def no_xs(w, x):
    return lax.scan(lambda h, _: (h + 0.01 * jnp.tanh(h @ w), None), x[0], length=len(x))[0]


def rows_last(w, x):
    """In reverse, with xs and ys that the kernel takes transposed."""
    step = lambda h, x: (jnp.tanh(w @ h + x),) * 2  # noqa: E731
    return lax.scan(step, x[0].T, x.reshape(len(x), -1, x.shape[1]), reverse=True)[1]


def linear(w, x):
    return lax.scan(lambda h, x: (h @ lax.stop_gradient(w) + x, None), x[0] @ w, x)[0]


LOOPS = [noise, running_loss, no_xs, rows_last, linear]


def temporaries(f, *args):
    return jax.jit(f).lower(*args).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize("f", LOOPS)
@pytest.mark.parametrize("implementation", [None, Way.KERNEL])
@pytest.mark.parametrize("mode", ["values", "gradient", "forward mode"])
@pytest.mark.quick(10)
def test_the_bound_holds_on_a_long_loop(f, implementation, mode):
    transform = {
        "values": lambda f: f,
        "gradient": lambda f: jax.grad(lambda w, x: f(w, x).sum()),
        "forward mode": lambda f: lambda w, x: jax.jvp(lambda w: f(w, x), (w,), (w,)),
    }[mode]
    # A prime number of steps leaves a short chunk. Nothing is run.
    args = (jax.ShapeDtypeStruct(shape, np.float32) for shape in [(32, 32), (100_003, 256, 32)])
    plain, fused = (
        temporaries(transform(g), *args)
        for args in [list(args)]
        for g in (f, jseq.fuse(f, implementation=implementation))
    )
    assert fused <= 2 * plain + (64 << 20)


def test_the_bound_counts_the_values_of_an_inner_loop():
    def f(w, tables, x):
        def step(h, x):
            h = jnp.tanh(h @ w + x)
            return h, lax.map(lambda table: jax.nn.logsumexp(h @ table, -1), tables).sum()

        return lax.scan(step, x[0], x)[1]

    shapes = (32, 32), (40, 32, 8192), (40_009, 8, 32)
    args = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
    fused = jseq.fuse(f, implementation="native")
    assert temporaries(fused, *args) <= 2 * temporaries(f, *args) + (64 << 20)


# What each step adds to the state and gives out, and the width of its x.
WIDE = {
    "xs": (lambda x, table: x @ table.T, lambda h, table: None, 1024),
    "ys": (lambda x, table: x, lambda h, table: h @ table, 32),
}


@pytest.mark.parametrize("part", WIDE)
def test_the_bound_holds_with_values_far_wider_than_the_state(part):
    before, after, width = WIDE[part]

    def f(w, table, x):
        def step(carry, x):
            h = jnp.tanh(carry[0] @ w + before(x, table))
            return (h, carry[1] + (h**2).mean()), after(h, table)

        return lax.scan(step, (w[:8], 0.0), x)

    args = [jax.ShapeDtypeStruct(s, np.float32) for s in [(32, 32), (32, 1024), (40_009, 8, width)]]
    fused = jseq.fuse(f, implementation="native")
    assert temporaries(fused, *args) <= 2 * temporaries(f, *args) + (64 << 20)


@pytest.mark.parametrize("steps", [40_000, 40_009])
def test_the_bound_holds_for_the_gradient_of_wide_xs(steps):
    def f(w, table, x):
        def step(h, x):
            given = x @ table
            return jnp.tanh(h @ w + given - given.mean(0)), None

        return lax.scan(step, w[:8], x)[0].sum()

    args = [jax.ShapeDtypeStruct(s, np.float32) for s in [(32, 32), (1024, 32), (steps, 8, 1024)]]
    plain, fused = (temporaries(jax.grad(g, (0, 1, 2)), *args) for g in (f, jseq.fuse(f)))
    assert fused <= 2 * plain + (64 << 20)


def test_the_gradient_of_wide_xs_is_not_copied_out_of_its_chunks():
    def loss(w, kernel, xs):
        def step(h, x):
            return jnp.tanh(h @ w + lax.conv(x, kernel, (1, 1), "VALID")[:, :, 0, 0]), None

        return lax.scan(step, jnp.ones((8, 32)), xs)[0].sum()

    shapes = (32, 32), (32, 1, 32, 32), (40_000, 8, 1, 32, 32)
    args = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
    plain, fused = (temporaries(jax.grad(f, (0, 1, 2)), *args) for f in (loss, jseq.fuse(loss)))
    assert fused <= 2 * plain + (64 << 20)


@each_way
@pytest.mark.parametrize("f", LOOPS)
@pytest.mark.parametrize("steps", [12, 13])
@pytest.mark.quick(6)
def test_chunks_join_up(way, f, steps, monkeypatch):
    monkeypatch.setattr(memory, "SPARE_BYTES", 4 * H.nbytes)
    x = normal(np.random.default_rng(0), steps, *H.shape)

    def both(f):
        return lambda *a: (f(*a), gradient_of(f)(*a))

    got = run_on(way, both(jseq.fuse(f, implementation=way)), W, x)
    assert_close(got, jax.jit(both(f))(W, x), 3e-5)


def scanned(layer):
    return lambda h: lax.scan(lambda h, _: (layer(h), None), h, length=3)[0].sum()


def unrolled(layer, h):
    return jseq.unroll(
        lambda _, x, h: (layer(h),) * 2, {"l0": {}}, X, h[None], implementation="native"
    )


def with_a_rule(layer):
    ruled = jax.custom_vjp(layer)
    ruled.defvjp(lambda h: jax.vjp(layer, h), lambda pull_back, d: pull_back(d))
    return ruled


USES = {
    "jit": lambda layer: jax.jit(jseq.fuse(scanned(layer), implementation="native"))(H),
    "eager": lambda layer: jseq.fuse(scanned(layer), implementation="native")(H),
    "grad": lambda layer: jax.jit(jax.grad(jseq.fuse(scanned(layer), implementation="native")))(H),
    "eager grad": lambda layer: jax.grad(jseq.fuse(scanned(layer), implementation="native"))(H),
    "unroll": lambda layer: unrolled(layer, H),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("kind", ["jit", "a rule"])
def test_a_discarded_model_is_freed(use, kind):
    def weights_after_use():
        w = jnp.array(W)
        layer = jax.jit(lambda h: jnp.tanh(h @ w))
        jax.block_until_ready(USES[use](layer if kind == "jit" else with_a_rule(layer)))
        return weakref.ref(w)

    weights = weights_after_use()
    if kind == "a rule":  # JAX's own caches keep a rule's closure.
        jax.clear_caches()
    gc.collect()
    assert weights() is None
