"""`fuse` on Flax's own models, unedited."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import errors, linen, nnx
from harness import assert_close, assert_same, normal, random_like
from loops.small_loops import run_on

import jseq
from jseq._src.backends.costs import Way

pytestmark = pytest.mark.cpu
RNG, KEY = np.random.default_rng(0), jax.random.key(0)
X, LENGTHS = normal(RNG, 3, 5, 4), np.array([5, 2, 4])


class NoisyCell(linen.Module):
    @functools.partial(
        linen.scan,
        variable_broadcast="params",
        split_rngs={"params": False, "dropout": True},
        in_axes=1,
        out_axes=1,
    )
    @linen.compact
    def __call__(self, h, x):
        return linen.GRUCell(6)(h, linen.Dropout(0.3, deterministic=False)(x))


class Tagger(linen.Module):
    @linen.compact
    def __call__(self, x, *, train):
        both = linen.Bidirectional(linen.RNN(linen.LSTMCell(6)), linen.RNN(linen.GRUCell(6)))
        x = linen.BatchNorm(use_running_average=not train)(both(x, seq_lengths=LENGTHS))
        return NoisyCell()(jnp.zeros((3, 6)), x)[1]


def test_a_linen_model_with_dropout_and_statistics():
    shapes = jax.eval_shape(functools.partial(Tagger().init, train=False), KEY, X)
    variables = jax.tree.map(lambda a: a / 2, random_like(RNG, shapes))

    def training(apply):
        def loss(variables):
            options = {"train": True, "rngs": {"dropout": KEY}, "mutable": ["batch_stats"]}
            y, statistics = apply(variables, X, **options)
            return (y**2).sum(), (y, statistics)

        return jax.grad(loss, has_aux=True)

    fused = training(jseq.fuse(Tagger().apply, implementation="native"))
    expected = jax.jit(training(Tagger().apply))(variables)
    assert_close(run_on(Way.KERNEL, fused, variables), expected, 1e-4)


class Model(nnx.Module):
    def __init__(self, rngs):
        self.rnn = nnx.RNN(nnx.LSTMCell(4, 6, bias_init=nnx.initializers.normal(), rngs=rngs))
        self.norm, self.dropout = nnx.BatchNorm(6, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.dropout(self.norm(self.rnn(x)))


def state_of(model):
    def plain(a):
        return jax.random.key_data(a) if jnp.issubdtype(a.dtype, jax.dtypes.prng_key) else a

    return list(map(plain, jax.tree.leaves(nnx.state(model))))


FUSED = {
    "function": lambda model: jseq.nnx.fuse(lambda m, x: m(x), implementation="native")(model, X),
    "module": lambda model: jseq.nnx.fuse(model, implementation="native")(X),
    "method": lambda model: jseq.nnx.fuse(model.__call__, implementation="native")(x=X),
}


@pytest.mark.parametrize("name", FUSED)
@pytest.mark.quick(1)
def test_an_nnx_models_streams_and_statistics_advance(name):
    def trained(call):
        model = Model(nnx.Rngs(0))
        step = nnx.jit(nnx.value_and_grad(lambda model: (call(model) ** 2).sum()))
        return jax.tree.leaves([step(model), step(model)]), state_of(model)

    assert_close(trained(FUSED[name]), trained(lambda model: model(X)), 1e-4)


def test_an_nnx_module_that_is_returned_is_itself():
    def count(counter, label):
        counter[...] += jseq.scan(lambda a, x: (a + x, None), 0.0, jnp.ones(3))[0]
        return counter, label

    counter = nnx.Variable(jnp.zeros(()))
    returned, label = jseq.nnx.fuse(count)(counter, "label")
    assert returned is counter and label == "label"
    assert_same(counter[...], np.float32(3))


def test_a_module_that_jit_closes_over_may_be_read_but_not_changed():
    model = nnx.BatchNorm(4, rngs=nnx.Rngs(0))
    before, fused = state_of(model), jseq.nnx.fuse(model)
    with pytest.raises(errors.TraceContextError):
        jax.jit(fused)(X)
    got = jax.jit(functools.partial(fused, use_running_average=True))(X)
    assert_close(got, model(X, use_running_average=True))
    assert_same(state_of(model), before)


def test_explain_leaves_a_fused_module_as_it_was():
    before = state_of(model := Model(nnx.Rngs(0)))
    (row,) = jseq.explain(jseq.nnx.fuse(model, implementation="native"), X)
    assert row.forward.runs_on == "kernel"
    assert_same(state_of(model), before)


def test_an_nnx_module_may_hold_a_fused_one():
    model = nnx.Module()
    model.rnn = jseq.fuse(rnn := nnx.RNN(nnx.GRUCell(4, 6, rngs=nnx.Rngs(0))))
    assert_same(*(jax.tree.leaves(nnx.state(one, nnx.Param)) for one in (model, rnn)))
    assert_close(nnx.jit(lambda model: model.rnn(X))(model), rnn(X))


def test_ctc_loss():
    labels, padding = np.array([[1, 2], [3, 3], [2, 1]]), np.arange(5) >= LENGTHS[:, None] + 1

    def gradient(loss):
        return jax.grad(lambda x: loss(x, padding * 1.0, labels, np.zeros((3, 2))).sum())

    fused = gradient(jseq.fuse(optax.ctc_loss, implementation="native"))
    assert_close(run_on(Way.KERNEL, fused, X), jax.jit(gradient(optax.ctc_loss))(X))
