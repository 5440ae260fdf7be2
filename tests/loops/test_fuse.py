"""`fuse(f)` computes what `f` does."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import assert_close, assert_same, compilations, normal
from jax import lax
from loops.small_loops import (
    H,
    W,
    X,
    each_way,
    gradient_of,
    numpy_rnn,
    rnn,
    run_on,
    ways_in,
)

import jseq
from jseq._src.backends.costs import Way

pytestmark = pytest.mark.cpu
RNG = np.random.default_rng(1)


def assert_unchanged(way, f, *args, tolerance=1e-5):
    def both(f):
        return lambda *a: (f(*a), gradient_of(f)(*a))

    got = run_on(way, both(jseq.fuse(f, implementation=way)), *args)
    expected = jax.jit(both(f))(*args)
    assert jax.tree.map(jax.typeof, got) == jax.tree.map(jax.typeof, expected)
    assert_close(got, expected, tolerance)


@each_way
def test_values_are_numpys(way):
    assert_close(run_on(way, jseq.fuse(rnn, implementation=way), W, X), numpy_rnn(W, X))


ROUND_A_SCAN = {
    "jit": jax.jit(rnn),
    "checkpoint": jax.checkpoint(rnn),
    "cond": lambda w, x: lax.cond(x[0, 0, 0] < 9, rnn, lambda w, x: x, w, x),
    "vmap of weights": lambda w, x: jax.vmap(rnn, (0, None))(jnp.stack([w, -w]), x),
    "vmap of one example": lambda w, x: jax.vmap(rnn, (None, 1, 0))(w, x, H),
    "scan": lambda w, x: lax.map(functools.partial(rnn, w), jnp.stack([x, -x])),
    "fuse": jseq.fuse(rnn, implementation="native"),
}


@each_way
@pytest.mark.parametrize("name", ROUND_A_SCAN)
@pytest.mark.quick(5)
def test_a_scan_is_found_at_any_depth(way, name):
    assert_unchanged(Way.KERNEL if name == "fuse" else way, ROUND_A_SCAN[name], W, X)


# Every size is 6, so that only the step's structure can tell which axis holds the rows.
STEPS = {
    "rows first": lambda w, h, x: jnp.tanh(h @ w + x),
    "rows last": lambda w, h, x: jnp.tanh(w @ h + x),
    "no rows": lambda w, h, x: jnp.tanh(w @ h @ w + x),
    "transposed at each step": lambda w, h, x: jnp.tanh(h @ w + x).T,
    "x shared by rows": lambda w, h, x: jnp.tanh(h @ w + x[0]),
    "a constant for each row": lambda w, h, x: jnp.tanh(h @ w + w * x),
    "a mean over rows": lambda w, h, x: jnp.tanh((h - h.mean(0)) @ w + x),
}


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.quick(3)
def test_rows_are_found_though_all_sizes_coincide(name):
    def f(w, x):
        return lax.scan(lambda h, x: (STEPS[name](w, h, x),) * 2, x[0], x)[1]

    assert_unchanged(Way.KERNEL, f, W, normal(RNG, 6, 6, 6))


@each_way
def test_with_no_xs_and_in_reverse(way):
    def f(w, h):
        step = lambda h, _: (jnp.tanh(h @ w), h)  # noqa: E731
        return lax.scan(step, h, length=7, reverse=True, unroll=2)[1]

    assert_unchanged(way, f, W, H)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16])
def test_a_half_precision_carry_is_rounded_at_each_step(dtype):
    def f(x):
        return lax.scan(lambda h, x: (h + x,) * 2, jnp.full((4, 20), 2048, dtype), x)

    last, _ = run_on(Way.KERNEL, jseq.fuse(f, implementation="native"), np.ones((50, 4, 20), dtype))
    assert_same(last, np.full((4, 20), 2048, dtype))


@each_way
def test_integers_wrap_exactly(way):
    def f(x):
        return lax.scan(lambda n, x: (n * 1103515245 + x, n // 7), jnp.ones((4, 20), np.int32), x)

    x = RNG.integers(-(2**31), 2**31, (9, 4, 20), np.int32)
    assert_same(run_on(way, jseq.fuse(f, implementation=way), x), f(x))


@each_way
@pytest.mark.parametrize("kind", ["threefry2x32", pytest.param("rbg", marks=pytest.mark.full)])
def test_draws_are_the_scans(way, kind):
    def f(w, key):
        def step(carry, _):
            key, now = jax.random.split(carry[1])
            noise = jax.random.uniform(now, H.shape)
            return (jnp.tanh(carry[0] @ w + noise), key), noise

        (h, key), noise = lax.scan(step, (H, key), length=5)
        return h, (jax.random.key_data(key), noise)

    key = jax.random.key(3, impl=kind)
    if (way, kind) == (Way.MACHINE_CODE, "rbg"):  # Only XLA has this generator.
        with pytest.raises(NotImplementedError, match="key<rbg>"):
            run_on(way, jseq.fuse(f, implementation=way), W, key)
        got = jax.jit(jseq.fuse(f))(W, key)
    else:
        got = run_on(way, jseq.fuse(f, implementation=way), W, key)
    expected = jax.jit(f)(W, key)
    assert_close(got[0], expected[0])
    assert_same(got[1], expected[1])


@each_way
def test_work_that_is_done_in_chunks_joins_up(way):
    def f(w, table):
        def step(carry, t):
            key, now = jax.random.split(carry[1])
            noise = jax.random.normal(now, (3000, 4, 6))[t]
            return (jnp.tanh(carry[0] @ w + noise + table[t]), key), carry[0]

        return lax.scan(step, (H, jax.random.key(0)), jnp.arange(17), reverse=True)[1]

    assert_unchanged(way, f, W, normal(RNG, 17, 6))


def test_float64_stays_float64():
    with jax.enable_x64():
        args = jax.tree.map(np.float64, (W, X, H))
        got = run_on(Way.MACHINE_CODE, jseq.fuse(rnn, implementation="native"), *args)
        assert got.dtype == np.float64
        assert_close(got, numpy_rnn(*args), 1e-13)
        with pytest.raises(NotImplementedError, match="float64"):
            jseq.fuse(rnn, implementation=Way.KERNEL)(*args)


def test_effects_keep_their_order():
    seen = []

    def step(total, x):
        jax.debug.callback(lambda a: seen.append(int(a)), total, ordered=True)
        return total + x, None

    jseq.scan(step, 0.0, jnp.arange(5.0))
    jax.effects_barrier()
    assert seen == [0, 0, 1, 3, 6]


@each_way
def test_a_rule_round_a_scan_is_kept(way):
    clipped = jax.custom_vjp(rnn)
    clipped.defvjp(
        lambda w, x, h: jax.vjp(rnn, w, x, h),
        lambda pull_back, dy: jax.tree.map(lambda a: jnp.clip(a, -0.1, 0.1), pull_back(dy)),
    )
    assert_unchanged(way, lambda w, x: rnn(w, clipped(w, x, H)), W, X)


@pytest.mark.parametrize("where", ["the step", "chunks"])
def test_a_checkpoint_still_saves_memory(where):
    def f(checkpoint, w, x):
        def step(h, x):
            return jnp.tanh(jnp.tanh(h @ w + x) @ w.T), None

        def chunk(h, x):
            return lax.scan(step, h, x)

        if where == "chunks":
            return lax.scan(checkpoint(chunk), jnp.zeros((16, 32)), x.reshape(40, 10, 1))[0]
        return lax.scan(checkpoint(step), jnp.zeros((16, 32)), x)[0]

    def memory(f):
        lowered = jax.jit(gradient_of(f)).lower(np.zeros((32, 512), np.float32), np.zeros(400))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    saving = functools.partial(f, jax.checkpoint)
    kept = memory(jseq.fuse(functools.partial(f, lambda g: g), implementation=Way.KERNEL))
    assert memory(jseq.fuse(saving, implementation=Way.KERNEL)) < kept / 4


def test_a_gradient_does_not_keep_every_matrix_state():
    def f(k, v):
        def step(s, x):
            s = 0.9 * s + x[0][:, :, None] * x[1][:, None]
            return s, jnp.einsum("bi,bij->bj", x[0], s)

        return lax.scan(step, jnp.zeros((4, 32, 32)), (k, v))[1]

    args = normal(RNG, 2, 143, 4, 32) / 4
    plain, fused = (
        jax.jit(gradient_of(g)).lower(*args).compile()
        for g in (f, jseq.fuse(f, implementation=Way.KERNEL))
    )
    assert_close(fused(*args), plain(*args))
    sizes = [one.memory_analysis().temp_size_in_bytes for one in (fused, plain)]
    assert sizes[0] < sizes[1] / 2


def test_what_is_not_an_array_passes_through():
    @jseq.fuse
    def f(x, train, names, *, steps):
        """Its own words."""
        return {"y": rnn(W, x[:steps]) if train else x, "names": names, "steps": steps}

    result = f(X, True, ["a", "b"], steps=3)
    assert_close(result.pop("y"), numpy_rnn(W, X[:3]))
    assert result == {"names": ["a", "b"], "steps": 3} and type(result["steps"]) is int
    assert f.__doc__ == "Its own words."


def test_an_eager_call_compiles_once_and_sees_what_has_changed():
    weights = [W]
    f = jseq.fuse(lambda x: rnn(weights[0], x))
    f(X)
    weights[0] = -W
    with compilations() as found:
        assert_close(f(X), numpy_rnn(-W, X))
    assert not found


def test_a_function_with_no_loop_is_the_same_program():
    def f(w, x):
        return jax.jit(jax.nn.softmax)(lax.cond(x.sum() < 9, jnp.exp, jnp.sin, x @ w))

    assert jax.jit(jseq.fuse(f)).lower(W, X).as_text() == jax.jit(f).lower(W, X).as_text()


def test_xla_leaves_every_scan():
    assert not ways_in(jax.jit(gradient_of(jseq.fuse(rnn, implementation="xla"))).lower(W, X))


@each_way
@pytest.mark.parametrize("f", [lambda f: f, gradient_of], ids=["values", "gradients"])
def test_an_export_and_other_platforms_get_the_scan(way, f):
    fused = jax.jit(f(jseq.fuse(rnn, implementation=way)))
    exported = jax.export.export(fused)(W, X)
    assert "@jseq_" not in exported.mlir_module()
    assert_close(exported.call(W, X), f(rnn)(W, X))
    assert not ways_in(fused.trace(W, X).lower(lowering_platforms=("cuda",)))


def test_a_symbolic_length_exports():
    x = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("T"), 4, 6), np.float32)
    exported = jax.export.export(jax.jit(gradient_of(jseq.fuse(rnn))))(W, x)
    assert_close(exported.call(W, X), gradient_of(rnn)(W, X))


def test_native_names_every_operation_that_is_lacking():
    def step(h, x):
        return jnp.sort(jnp.fft.irfft(jnp.fft.rfft(h)) @ W + x), None

    with pytest.raises(NotImplementedError, match=r"(?s)fft.*test_fuse\.py:\d+.*sort"):
        jseq.scan(step, H, X, implementation="native")
    assert_close(jseq.scan(step, H, X), lax.scan(step, H, X))


@pytest.mark.parametrize(
    "arguments",
    [
        (lambda h, x: (h[0], x), H, X),
        (lambda h, x: h, H, X),
        (lambda h, x: (h, x), H, (X, X[1:])),
        (lambda h, x: (h, x), H, X, 3),
        (lambda h, x: (h, x), H),
        ("step", H, X),
    ],
)
def test_scan_has_the_errors_of_jaxs(arguments):
    with pytest.raises((TypeError, ValueError)) as expected:
        lax.scan(*arguments)
    with pytest.raises(expected.type) as got:
        jseq.scan(*arguments)
    assert str(got.value) == str(expected.value)


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="f must be"):
        jseq.fuse(W)
    with pytest.raises(ValueError, match="implementation"):
        jseq.fuse(rnn, implementation="fast")


@pytest.mark.parametrize("shape", [(0, 4, 6), (5, 0, 6)], ids=str)
def test_an_empty_loop(shape):
    args = W, np.zeros(shape, np.float32), np.zeros(shape[1:], np.float32)
    assert_close(gradient_of(jseq.fuse(rnn))(*args), gradient_of(rnn)(*args))


def test_rows_are_followed_through_a_reshape_that_permutes():
    def f(w, x):
        def step(h, x):
            parts = lax.reshape(x + h @ w, (2, 3, 4), dimensions=(1, 0))
            return (jnp.tanh(lax.reshape(parts[::-1], (4, 6), dimensions=(2, 0, 1))),) * 2

        return lax.scan(step, H, x)[1]

    assert_unchanged(Way.KERNEL, f, W, X)
    lowered = jax.jit(jseq.fuse(f, implementation=Way.KERNEL)).lower(W, X)
    assert "rows = 4 : i64" in lowered.as_text()
