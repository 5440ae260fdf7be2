"""Where dropout's keys come from, and what switches it off."""

import jax
import numpy as np
import oracle
import pytest
from flax import nnx
from flax_layers import bound, every_framework
from harness import assert_close, assert_same, problem

import jseq

PARAMS, X, _ = problem("lstm", layers=2)
STRUCTURE = {"hidden_size": 6, "num_layers": 2}
WITHOUT_DROPOUT = oracle.run("lstm", PARAMS, X)
RATES = {"dropout": 0.5, "recurrent_dropout": 0.25}


def nnx_layer(**options):
    return bound("nnx", "lstm", PARAMS, STRUCTURE, **RATES, **options)


def differ(first, second):
    return np.abs(first[0] - second[0]).max() > 0.01


@every_framework
def test_a_key_gives_the_masks_of_the_function(framework):
    key = jax.random.key(3)
    got = bound(framework, "lstm", PARAMS, STRUCTURE, **RATES)(X, key=key)
    assert_same(got, jseq.lstm(PARAMS, X, key=key, **RATES))
    assert differ(got, WITHOUT_DROPOUT)


@every_framework
def test_a_layer_may_be_built_with_a_traced_rate(framework):
    key = jax.random.key(3)

    def run(rate):
        return bound(framework, "lstm", PARAMS, STRUCTURE, dropout=rate)(X, key=key)[0]

    swept = jax.jit(jax.vmap(run))(np.array([0, 0.5], "f4"))
    assert_close(swept, np.stack([WITHOUT_DROPOUT[0], run(0.5)]))


@pytest.mark.full
def test_an_nnx_ensemble_holds_a_rate_for_each_member():
    def build(rate):
        rngs = nnx.Rngs(0)
        return jseq.nnx.GRU(4, **STRUCTURE, dropout=rate, batch_first=False, rngs=rngs)

    ensemble = nnx.vmap(build)(jax.numpy.array([0.25, 0.5]))
    y = nnx.jit(nnx.vmap(lambda layer: layer(X)[0]))(ensemble)
    assert_close(y, np.stack([build(rate)(X)[0] for rate in (0.25, 0.5)]))


@every_framework
def test_deterministic_in_a_call_overrides_the_layer(framework):
    key = jax.random.key(3)
    training = bound(framework, "lstm", PARAMS, STRUCTURE, **RATES)
    testing = bound(framework, "lstm", PARAMS, STRUCTURE, **RATES, deterministic=True)
    assert_close(training(X, deterministic=True), WITHOUT_DROPOUT)
    assert_close(testing(X, key=key), WITHOUT_DROPOUT)
    assert_same(testing(X, key=key, deterministic=False), training(X, key=key))


@every_framework
@pytest.mark.parametrize("rate", RATES)
def test_dropout_with_no_source_of_keys_says_what_to_pass(framework, rate):
    with pytest.raises(ValueError, match=r"(?s)dropout.*key=.*deterministic=True"):
        bound(framework, "lstm", PARAMS, STRUCTURE, **{rate: 0.5})(X)


def test_the_nnx_stream_advances_only_when_it_is_used():
    layer, twin = nnx_layer(rngs=nnx.Rngs(0)), nnx_layer(rngs=nnx.Rngs(0))
    twin(X, key=jax.random.key(3))
    twin(X, deterministic=True)
    first = layer(X)
    assert_same(twin(X), first)
    assert differ(layer(X), first)
    assert differ(nnx_layer(rngs=nnx.Rngs(0, dropout=1))(X), first)


def test_the_nnx_stream_advances_under_nnx_jit():
    layer, twin = nnx_layer(rngs=nnx.Rngs(0)), nnx_layer(rngs=nnx.Rngs(0))
    run = nnx.jit(lambda layer: layer(X))
    first, second = run(layer), run(layer)
    assert differ(first, second)
    assert_close((first, second), (twin(X), twin(X)))


def test_train_eval_and_view_reach_a_nested_layer():
    model = nnx.Sequential(nnx_layer(rngs=nnx.Rngs(0)))
    testing = nnx.view(model, deterministic=True)
    assert_close(testing(X), WITHOUT_DROPOUT)
    assert differ(model(X), WITHOUT_DROPOUT)
    assert differ(nnx.view(testing, deterministic=False)(X), WITHOUT_DROPOUT)
    model.eval()
    assert_close(model(X), WITHOUT_DROPOUT)
    model.train()
    assert differ(model(X), WITHOUT_DROPOUT)


@pytest.mark.parametrize(
    "options, streams, held",
    [
        ({}, {"default": 0}, False),
        ({"dropout": 0.5}, {"default": 0}, True),
        ({"recurrent_dropout": 0.5}, {"params": 0, "dropout": 1}, True),
        ({"dropout": 0.5, "deterministic": True}, {"default": 0}, True),
        ({"dropout": 0.5, "keep_rngs": False}, {"default": 0}, False),
        ({"dropout": 0.5}, {"params": 0}, False),
    ],
)
def test_an_nnx_layer_holds_rng_state_only_when_it_can_need_it(options, streams, held):
    layer = nnx.eval_shape(
        lambda: jseq.nnx.GRU(4, **STRUCTURE, batch_first=True, rngs=nnx.Rngs(**streams), **options)
    )
    assert bool(jax.tree.leaves(nnx.state(layer, nnx.RngState))) == held


def test_a_closed_over_stream_asks_for_a_key():
    layer = nnx_layer(rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"(?s)closed over.*key="):
        jax.jit(lambda x: layer(x))(X)
    assert_same(layer(X), nnx_layer(rngs=nnx.Rngs(0))(X))


def test_linen_draws_from_the_dropout_stream():
    layer = jseq.linen.LSTM(**STRUCTURE, **RATES, batch_first=False)

    def twice(seed):
        rngs = {"dropout": jax.random.key(seed)}
        return layer.apply({"params": PARAMS}, rngs=rngs, method=lambda m: (m(X), m(X)))

    assert_same(twice(0), twice(0))
    assert differ(*twice(0))
    assert differ(twice(0)[0], twice(1)[0])


@every_framework
def test_dropout_on_one_layer_warns(framework):
    params, x, _ = problem("lstm")
    with pytest.warns(UserWarning, match="dropout"):
        bound(framework, "lstm", params, {"hidden_size": 6}, dropout=0.5)(x, key=jax.random.key(0))
