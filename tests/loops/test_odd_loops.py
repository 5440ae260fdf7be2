"""Loops that are legal but unusual, against JAX's own scan."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import assert_close, normal
from jax import lax
from jax.experimental import io_callback
from loops.small_loops import H, W, X, gradient_of, rnn, run_on, ways_in

import jseq
from jseq._src.backends.costs import Way
from jseq._src.backends.machine import linker, simplify

pytestmark = pytest.mark.cpu


@jax.custom_vjp
def with_a_callback_in_its_rule(a):
    return a


with_a_callback_in_its_rule.defvjp(
    lambda a: (a, None), lambda _, d: (jax.pure_callback(np.negative, d, d),)
)


@jax.jit
def drawn_with_rbg(words):
    return jax.random.normal(jax.random.wrap_key_data(words, impl="rbg"), H.shape)


NOT_FOR_VMAP = {
    "callback": lambda x, words: jax.pure_callback(np.sort, x, x),
    "bit generator": lambda x, words: lax.rng_bit_generator(words, x.shape)[1] / 4e9,
    "a key inside a call": lambda x, words: jax.checkpoint(drawn_with_rbg)(words),
    "ragged_dot": lambda x, words: lax.ragged_dot(x, np.stack([W, -W]), np.int32([1, 3])),
}


@pytest.mark.parametrize("name", NOT_FOR_VMAP)
@pytest.mark.quick(3)
def test_work_before_the_loop_need_not_suit_vmap(name):
    def f(x, words):
        return lax.scan(
            lambda h, now: (jnp.tanh(h @ W + NOT_FOR_VMAP[name](*now)),) * 2, H, (x, words)
        )

    args = X, np.arange(20, dtype=np.uint32).reshape(5, 4)
    expected = jax.jit(f)(*args)
    assert_close(run_on(Way.KERNEL, jseq.fuse(f, implementation=Way.KERNEL), *args), expected)
    assert_close(jax.jit(jseq.fuse(f))(*args), expected)
    with pytest.raises(NotImplementedError, match=r"generator's operations|key<rbg>"):
        run_on(Way.MACHINE_CODE, jseq.fuse(f, implementation=Way.MACHINE_CODE), *args)


def test_nor_need_a_rule_after_it():
    def f(w, x):
        def step(h, x):
            return jnp.tanh(h @ w + x), with_a_callback_in_its_rule(jnp.sort(h))

        return lax.scan(step, H, x)[1]

    got = run_on(Way.KERNEL, gradient_of(jseq.fuse(f, implementation=Way.KERNEL)), W, X)
    assert_close(got, jax.jit(gradient_of(f))(W, X))


def test_float64_may_be_enabled_for_the_loop_alone():
    def f(x):
        with jax.enable_x64():
            total, _ = lax.scan(
                lambda a, x: (a + jnp.float64(x) * 1e-10, None), np.ones(H.shape), x
            )
            return jnp.float32((total - 1) * 1e10)

    assert_close(jax.jit(jseq.fuse(f, implementation="native"))(X), X.sum(0), 1e-4)


def test_a_float64_is_not_rounded_on_its_way_to_an_integer():
    def step(h, _):
        return jnp.where(h > 0, 2.0**24 + 1, 0.0).astype(np.int32), None

    with jax.enable_x64():
        last, _ = jseq.scan(step, np.ones((4, 20), np.int32), length=2, implementation="native")
    assert (last == 2**24 + 1).all()


def test_jax_can_still_check_for_reused_keys():
    def f(key):
        step = lambda h, _: (h + jax.random.normal(key), None)  # noqa: E731
        return rnn(W, X, lax.scan(step, H, length=3)[0])

    with jax.debug_key_reuse(True), pytest.raises(jax.errors.KeyReuseError):
        jax.jit(jseq.fuse(f))(jax.random.key(0))


def test_a_print_hides_no_other_obstacle():
    def step(h, x):
        jax.debug.print("{}", h)
        return lax.top_k(jnp.sort(jnp.tile(h + x, 3)), 6)[0], None

    (outer,) = jseq.explain(jseq.scan, step, H, X)
    assert [one.primitive for one in outer.obstacles][1:] == ["sort", "top_k"]


def root(a):
    return lax.while_loop(lambda r: abs(r * r - a) > 1e-4 * a, lambda r: (r + a / r) / 2, a)


def running_squares(carry, x):
    d = (jnp.tile(x, 2048) - carry[0]).ravel()
    return jnp.stack([0.9 * carry[0] + 0.1 * x[0], d @ d / 8192, *carry[2:]])


# Loops that are hard to compile whole: with the number of rows that `vmap` is to give them.
TOO_MUCH_FOR_MACHINE_CODE = {
    "a while for each row": (4, lambda h, x: h.at[0].set(root(1 + h[0] ** 2 + x[0] ** 2))),
    "a long dot": (0, running_squares),
    "many solves": (256, lambda h, x: jnp.linalg.solve(4 * jnp.eye(4) + jnp.outer(h, x) / 9, x)),
    "clamped booleans": (0, lambda h, x: h + lax.clamp(h > 0, x > 0, h < 1)),
}


@pytest.mark.parametrize("name", TOO_MUCH_FOR_MACHINE_CODE)
def test_a_narrow_loop_always_compiles(name):
    rows, update = TOO_MUCH_FOR_MACHINE_CODE[name]
    x = normal(np.random.default_rng(0), *[rows] * bool(rows), 10, 4)

    def f(x):
        return lax.scan(lambda h, x: (update(h, x),) * 2, x[0], x)[1]

    transform = jax.vmap if rows else lambda f: f
    assert_close(jax.jit(transform(jseq.fuse(f)))(x), jax.jit(transform(f))(x), 1e-4)


def test_a_rule_may_round_its_cotangent_to_integers():
    rounded = jax.custom_vjp(lambda a: a)
    rounded.defvjp(lambda a: (a, None), lambda _, d: ((8 * d).astype(np.int32) / 8,))

    def f(w, x):
        return lax.scan(lambda h, x: (rounded(jnp.tanh(h @ w + x)),) * 2, H, x)[1]

    got = run_on(Way.KERNEL, gradient_of(jseq.fuse(f, implementation=Way.KERNEL)), W, X)
    assert_close(got, gradient_of(f)(W, X))


@pytest.mark.parametrize("kind", ["custom_jvp", "custom_vjp"])
@pytest.mark.parametrize("callback", [jax.debug.callback, lambda f, a: io_callback(f, None, a)])
def test_an_effect_in_a_rule_happens_as_often_as_in_the_scan(kind, callback):
    seen = []

    def with_slope(a):
        callback(seen.append, a)
        return jnp.sin(a), jnp.cos(a)

    def jvp(primals, tangents):
        value, slope = with_slope(*primals)
        return value, slope * tangents[0]

    sine = getattr(jax, kind)(lambda a: jnp.sin(a))
    if kind == "custom_jvp":
        sine.defjvp(jvp)
    else:
        sine.defvjp(with_slope, lambda slope, d: (slope * d,))

    def f(w, x):
        return lax.scan(lambda h, x: (sine(h @ w + x),) * 2, H, x)[1]

    def outcome(f):
        seen.clear()
        gradients = jax.block_until_ready(jax.jit(gradient_of(f))(W, X))
        jax.effects_barrier()
        return gradients, np.float32(len(seen))

    assert_close(outcome(jseq.fuse(f, implementation=Way.MACHINE_CODE)), outcome(f))


def test_a_symbolic_size_in_a_condition_alone():
    def f(x):
        return lax.while_loop(lambda h: h.sum() < x.sum(), lambda h: jnp.exp(jnp.sin(h)) + h, H)

    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), np.float32)
    with pytest.raises(NotImplementedError, match="symbolic size"):
        jax.jit(jseq.fuse(f, implementation="native")).lower(x)


@pytest.mark.parametrize(("module", "name"), [(simplify, "simplified"), (linker, "compiled")])
def test_a_failure_of_the_generator_leaves_the_loop_plain(module, name, monkeypatch):
    def made():  # anew, so that nothing is cached
        return lambda x: lax.scan(lambda h, x: (jnp.sin(h * x + 1), None), x[0], x)[0]

    x = normal(np.random.default_rng(0), 5000, 16)
    assert ways_in(jax.jit(jseq.fuse(made())).lower(x)) == {Way.MACHINE_CODE}
    monkeypatch.setattr(module, name, lambda *_: 1 / 0)
    with pytest.warns(UserWarning, match="ZeroDivisionError"):
        assert_close(jax.jit(jseq.fuse(made()))(x), jax.jit(made())(x), 1e-4)
    with pytest.raises(ZeroDivisionError):
        jax.jit(jseq.fuse(made(), implementation=Way.MACHINE_CODE))(x)


def least_of_each_pair(a):
    return jnp.full_like(a, 9).at[:, np.arange(a.shape[1]) // 2].min(a) % 9


def greatest_by_its_index(a):
    return jnp.where(a == jnp.take_along_axis(a, a.argmax(1, keepdims=True), 1), a, 0)


@pytest.mark.parametrize(
    "way, choose",
    [
        (Way.MACHINE_CODE, least_of_each_pair),
        (Way.MACHINE_CODE, greatest_by_its_index),
        (Way.KERNEL, greatest_by_its_index),
    ],
)
def test_a_gradient_finds_the_element_that_was_looked_up(way, choose):
    x = np.random.default_rng(0).normal(size=(30, 48, 6)).astype(np.float32)

    def loss(x):
        def step(h, x):
            wave = jnp.sin(x + 0.1 * h)
            a = 1 + (part := 0.4 * wave)
            return 0.5 * h + part, choose(a * x + h)

        return (lax.scan(step, x[0], x)[1] ** 2).sum()

    gradient = run_on(way, jax.grad(jseq.fuse(loss, implementation=way)), x)
    assert_close(gradient, jax.grad(loss)(x), 1e-4)
