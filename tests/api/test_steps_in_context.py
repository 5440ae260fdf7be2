"""A step of one's own among rules, mixed precision and stateful frameworks is as in `lax.scan`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from harness import assert_close, kernels_called, normal, problem, stack
from jax import lax

import jseq

pytestmark = pytest.mark.cpu
PARAMS, X, STATE = problem("rnn", 5, 3, 4, 6)
both_ways = pytest.mark.parametrize("implementation", [None, "native"])


def rnn_with(function):
    def step(cell, x, h):
        return (jnp.tanh(function(cell, x @ cell["kernel"] + h @ cell["recurrent_kernel"])),) * 2

    return step


def outputs(step, implementation, params=PARAMS, x=X, state=STATE):
    if implementation == "lax":
        return lax.scan(lambda h, x: step(params["l0"], x, h), state[0], x)[1]
    return jseq.unroll(step, params, x, state, implementation=implementation)[0]


@pytest.mark.parametrize("implementation", [None, "native", "xla", "built in"])
def test_a_rule_may_read_a_traced_value(implementation):
    def loss(params, slope, implementation):
        spike = jax.custom_jvp(lambda v: (v > 0).astype(v.dtype))
        spike.defjvp(lambda p, t: (spike(p[0]), t[0] / (1 + slope * abs(p[0])) ** 2))
        if implementation == "built in":
            return jseq.rnn(params, X, STATE, activation=spike)[0].sum()
        return outputs(
            functools.partial(jseq.rnn_step, activation=spike), implementation, params
        ).sum()

    gradient = jax.jit(jax.grad(loss), static_argnums=2)
    assert_close(gradient(PARAMS, 2.0, implementation), gradient(PARAMS, 2.0, "lax"))


def test_a_float16_cast_of_a_weight_does_not_round_its_sum_over_time():
    params, x, state = problem("rnn", 300, 16, 4, 6)

    def step(cell, x, h):
        cell, x, h = jax.tree.map(lambda a: a.astype(np.float16), (cell, x, h))
        return (jseq.rnn_step(cell, x, h)[0].astype(np.float32),) * 2

    got, expected = (
        jax.jit(jax.grad(lambda p, i=one: 200 * outputs(step, i, p, x, state).sum()))(params)
        for one in ("native", "lax")
    )
    assert abs(expected["l0"]["bias"]).max() > np.finfo(np.float16).max
    assert_close(got, expected, 5e-3)


@pytest.mark.parametrize("dtype", [np.int8, jnp.bfloat16])
def test_a_rule_that_rounds_a_weights_gradient_does_so_at_each_step(dtype):
    rounding = jax.custom_vjp(lambda a: a)
    rounding.defvjp(lambda a: (a, None), lambda _, g: (g.astype(dtype).astype(g.dtype),))
    step = rnn_with(lambda cell, a: a + rounding(cell["bias"]))

    def gradient(implementation):
        return jax.jit(jax.grad(lambda p: outputs(step, implementation, p).sum()))(PARAMS)

    assert_close(gradient(None), gradient("lax"))
    with pytest.raises(NotImplementedError):
        gradient("native")


def test_a_rule_for_vmap_is_kept():
    centred = jax.custom_batching.custom_vmap(lambda a: a)
    centred.def_vmap(lambda size, mapped, a: (a - a.mean(0), True))
    step, xs = rnn_with(lambda cell, a: centred(a)), np.stack([X, X[::-1]])
    assert_close(*(jax.vmap(lambda x, i=one: outputs(step, i, x=x))(xs) for one in (None, "lax")))
    with pytest.raises(NotImplementedError, match="custom_vmap"):
        outputs(step, "native")


@pytest.mark.parametrize("clipped", ["bias", "x", "h"])
def test_under_vmap_a_rule_on_what_is_shared_sees_the_sum(clipped):
    clip = jax.custom_vjp(lambda a: a)
    clip.defvjp(lambda a: (a, None), lambda _, g: (jnp.clip(g, -0.3, 0.3),))
    params, x, state = problem("rnn", 20, 1, 64, 64)
    states = normal(np.random.default_rng(1), 8, *state.shape)

    def step(cell, x, h):
        given = {"bias": cell["bias"], "x": x, "h": h}
        given[clipped] = clip(given[clipped])
        return jseq.rnn_step(cell | {"bias": given["bias"]}, given["x"], given["h"])

    def loss(implementation, params, x):
        return jax.vmap(functools.partial(outputs, step, implementation, params, x))(states).sum()

    got, expected = (
        jax.jit(jax.grad(functools.partial(loss, one), (0, 1)))(params, x) for one in (None, "lax")
    )
    assert_close(got, expected, 1e-4)


def test_a_mapped_constant_travels_with_the_rows():
    contexts, xs = normal(np.random.default_rng(1), 4, 6), stack([X + n for n in range(4)])

    def loss(implementation, params, contexts):
        def one(context, x):
            return outputs(rnn_with(lambda cell, a: a * context), implementation, params, x)

        return (jax.vmap(one)(contexts, xs) ** 2).sum()

    ours, plain = (
        jax.jit(jax.grad(functools.partial(loss, one), (0, 1))) for one in ("native", "lax")
    )
    assert_close(ours(PARAMS, contexts), plain(PARAMS, contexts))
    text = ours.lower(PARAMS, contexts).as_text()
    assert text.count("rows = 12 ") == text.count("rank = 0 ") == 2


class Dropping(nnx.Module):
    def __init__(self, rngs):
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x, h):
        return (self.dropout(h + x[:, :1]),) * 2


@both_ways
def test_an_nnx_cell_that_changes_itself_is_refused(implementation):
    cell, call = Dropping(nnx.Rngs(0)), lambda cell, x, h: cell(x, h)
    with pytest.raises(TypeError, match=r"changed its cell.*count.*jseq\.fuse"):
        outputs(call, implementation, {"l0": cell})
    cell.eval()
    assert_close(outputs(call, implementation, {"l0": cell})[-1], STATE[0] + X[..., :1].sum(0))


class Linen(linen.Module):
    made: object
    first_outside: bool = False

    @linen.compact
    def __call__(self):
        module = self.made(name="inner")
        if self.first_outside:
            module(STATE[0])
        return outputs(lambda _, x, h: (jnp.tanh(module(h)),) * 2, None, {"l0": {}})


@pytest.mark.parametrize(
    "made, first_outside, cause",
    [
        (functools.partial(linen.Dense, 6), False, "params"),
        (functools.partial(linen.Dropout, 0.5, deterministic=False), True, "rngs"),
    ],
)
def test_a_linen_module_that_makes_parameters_or_draws_keys_is_refused(made, first_outside, cause):
    with pytest.raises(TypeError, match=f"linen module's.*{cause}.*outside the loop"):
        Linen(made, first_outside).init(jax.random.key(0))


@pytest.mark.parametrize(
    "use",
    [
        lambda module, h: h * module.param("gain", linen.initializers.ones, (6,)),
        lambda module, h: h * jax.random.normal(module.make_rng("noise"), h.shape),
        lambda module, h: h * module.sow("seen", "h", h),
        lambda module, h: linen.Dense(6)(h),
        lambda module, h: linen.Dropout(0.5, deterministic=False)(h),
    ],
    ids=["param", "make_rng", "sow", "a new Dense", "a new Dropout"],
)
def test_a_step_that_changes_the_linen_module_round_it_is_refused(use):
    class Model(linen.Module):
        @linen.compact
        def __call__(self):
            return outputs(lambda _, x, h: (use(self, h),) * 2, None, {"l0": {}})

    with pytest.raises(TypeError, match=r"linen module's.*outside the loop"):
        Model().init(jax.random.key(0))


def test_a_step_may_apply_a_linen_module_with_keys_of_its_own():
    inner = linen.Sequential([linen.Dropout(0.5, deterministic=False)])

    def step(_, key, h):
        return (inner.apply({}, h, rngs={"dropout": key[0]}),) * 2

    class Model(linen.Module):
        def __call__(self, implementation):
            keys = jax.random.split(jax.random.key(0), (5, 3))
            return outputs(step, implementation, {"l0": {}}, keys)

    assert_close(Model().apply({}, None), Model().apply({}, "lax"))


def test_a_linen_module_that_was_called_first_gives_real_parameters():
    model = Linen(functools.partial(linen.Dense, 6), first_outside=True)
    variables = model.init(jax.random.key(0))
    dense = jax.tree.map(np.asarray, variables["params"]["inner"])
    assert_close(model.apply(variables)[0], np.tanh(STATE[0] @ dense["kernel"] + dense["bias"]))


def test_a_linen_module_as_an_activation_is_refused_at_init():
    class Model(linen.Module):
        @linen.compact
        def __call__(self):
            return jseq.rnn(PARAMS, X, activation=linen.PReLU())

    with pytest.raises(TypeError, match="negative_slope"):
        Model().init(jax.random.key(0))


@pytest.mark.parametrize("name", ["mask", "resets"])
@pytest.mark.parametrize("bad", [-np.inf, -1e9, np.nan])
def test_a_traced_flag_that_is_negative_or_not_finite_spoils_its_row(name, bad):
    flags = np.ones((5, 3), np.float32)
    spoilt = flags.copy()
    spoilt[3, 1] = bad
    calls = [
        functools.partial(jseq.rnn, PARAMS, X),
        functools.partial(jseq.unroll, jseq.rnn_step, PARAMS, X, STATE),
        lambda **flags: jax.tree.map(
            lambda a: a.reshape(-1, 3, 4), jseq.linear_recurrence(X, X, **flags)
        ),
    ]
    for call in calls:
        run = jax.jit(lambda flags, call=call: call(**{name: flags}))
        for got, clean in zip(run(spoilt), run(flags), strict=True):
            assert np.isnan(got[:, 1]).all()
            assert_close(got[:, ::2], clean[:, ::2], 0)


def test_grad_of_checkpoint_where_only_the_gradient_is_on_the_kernel():
    def gradient(implementation):
        run = jax.checkpoint(lambda p: jseq.rnn(p, X[:1, :1], implementation=implementation)[0])
        return jax.jit(jax.grad(lambda p: (run(p) ** 2).sum()))

    assert kernels_called(gradient(None), PARAMS) == {"interpret"}
    assert_close(gradient(None)(PARAMS), gradient("xla")(PARAMS))
    assert_close(jax.export.export(gradient(None))(PARAMS).call(PARAMS), gradient("xla")(PARAMS))
