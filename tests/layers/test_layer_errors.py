"""Mistakes with the layers get an error that names the cause."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import core, errors, linen, nnx
from flax_layers import bound, every_framework, layer_class, params_of
from harness import KINDS, assert_same, problem

import jseq

PARAMS, X, STATE = problem("lstm")
PLAIN = {"hidden_size": 6}


def construct(framework, kind, *sizes, **options):
    if framework == "nnx":
        return layer_class("nnx", kind)(4, *sizes, **{"rngs": nnx.Rngs(0), **options})
    return layer_class("linen", kind)(*sizes, **options)


@every_framework
@pytest.mark.parametrize("kind", KINDS)
def test_batch_first_is_a_required_keyword(framework, kind):
    with pytest.raises(TypeError, match="batch_first"):
        construct(framework, kind, 6)
    with pytest.raises(TypeError, match="positional"):
        construct(framework, kind, 6, 2, batch_first=True)


@every_framework
@pytest.mark.parametrize(
    "options",
    [
        {"dropout": True},
        {"dropout": 1.5, "deterministic": True},
        {"recurrent_dropout": -0.1},
        {"batch_first": None},
        {"deterministic": "no"},
        {"dtype": jnp.int32},
        {"reverse": True, "bidirectional": True},
        {"proj_size": 2},
    ],
    ids=str,
)
def test_a_bad_option_is_named_by_the_constructor(framework, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        construct(framework, "gru", 6, **{"batch_first": True, "num_layers": 2, **options})


def test_a_cell_in_place_of_a_size_points_to_fuse():
    cell = nnx.GRUCell(4, 6, rngs=nnx.Rngs(0))
    for make in (
        lambda: jseq.linen.RNN(linen.GRUCell(6)),
        lambda: jseq.linen.RNN(cell=linen.LSTMCell(6), time_major=True),
        lambda: jseq.nnx.RNN(cell),
        lambda: jseq.nnx.RNN(cell=cell, rngs=nnx.Rngs(0)),
    ):
        with pytest.raises(TypeError, match=r"not a cell.*jseq\.fuse.*jseq\.nnx\.fuse"):
            make()


def test_an_imported_first_state_is_not_dropped():
    with pytest.raises(TypeError, match="pass it to each call"):
        jseq.nnx.LSTM.from_params(PARAMS, batch_first=True, reset_state=STATE)


def test_rngs_must_be_an_rngs():
    with pytest.raises(TypeError, match=r"nnx\.Rngs"):
        construct("nnx", "gru", 6, batch_first=True, rngs=jax.random.key(0))
    with pytest.raises(TypeError, match=r"nnx\.Rngs"):
        jseq.nnx.LSTM.from_params(PARAMS, batch_first=True, rngs=0)


@every_framework
def test_dtype_does_not_turn_token_ids_into_floats(framework):
    with pytest.raises(TypeError, match="Token ids"):
        bound(framework, "lstm", PARAMS, PLAIN, dtype=jnp.float32)(np.ones((5, 3, 4), np.int32))


@every_framework
def test_a_flax_carry_and_a_wrong_width_are_refused(framework):
    layer = bound(framework, "lstm", PARAMS, PLAIN)
    with pytest.raises(ValueError, match="Flax"):
        layer(X, (STATE[1][0], STATE[0][0]))
    with pytest.raises(ValueError, match=r"\(5, 3, 2\)"):
        layer(X[..., :2])


@every_framework
def test_a_traced_deterministic_mentions_static_argnames(framework):
    with pytest.raises(TypeError, match=r"(?s)deterministic.*static_argnames"):
        jax.jit(lambda flag: bound(framework, "lstm", PARAMS, PLAIN)(X, deterministic=flag))(True)


@pytest.mark.parametrize(
    "option, structure",
    [
        ("num_layers", {"layers": 2}),
        ("bidirectional", {"bidirectional": True}),
        ("use_bias", {"bias": False}),
        ("hidden_size", {"hidden": 5}),
        ("proj_size", {"projection": 2}),
        ("use_peepholes", {"peepholes": True}),
    ],
)
def test_linen_refuses_the_variables_of_another_network(option, structure):
    params, x, _ = problem("lstm", **structure)
    with pytest.raises(ValueError, match=option):
        jseq.linen.LSTM(6, batch_first=False).apply({"params": params}, x)


def test_linen_without_variables_or_without_a_sequence():
    layer = jseq.linen.LSTM(6, batch_first=False)
    with pytest.raises(errors.ScopeParamNotFoundError):
        layer.apply({}, X)
    with pytest.raises((TypeError, ValueError), match=r"\bx\b"):
        layer.init(jax.random.key(0), jnp.float32(1))


def test_nnx_notices_an_update_with_other_shapes():
    layer = bound("nnx", "lstm", PARAMS, PLAIN)
    nnx.update(layer, problem("lstm", hidden=5)[0])
    with pytest.raises(ValueError, match="hidden_size"):
        layer(X)


@pytest.mark.parametrize(
    "params, options, message",
    [
        (problem("gru")[0], {}, "GRU|gru"),
        ({"params": PARAMS}, {}, "params"),
        ({"l0": {**PARAMS["l0"], "bias": np.zeros(6, np.float32)}}, {}, "bias"),
        (PARAMS, {"num_layers": 2}, "num_layers"),
        (PARAMS, {"bias_init": jax.nn.initializers.ones}, "bias_init"),
        (PARAMS, {"forget_bias": 2.0}, "forget_bias"),
        (PARAMS, {"reset_after": False}, "reset_after"),
        (PARAMS, {"param_dtype": jnp.int8}, "param_dtype"),
    ],
)
def test_from_params_validates(params, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jseq.nnx.LSTM.from_params(params, batch_first=True, **options)


def test_from_params_adopts_any_mapping_and_casts_only_when_asked():
    half = jax.tree.map(lambda a: a.astype(jnp.bfloat16), PARAMS)
    adopted = jseq.nnx.LSTM.from_params(core.freeze(half), batch_first=True)
    cast = jseq.nnx.LSTM.from_params(PARAMS, batch_first=True, param_dtype=jnp.bfloat16)
    for layer in (adopted, cast):
        assert_same(params_of(layer), half)
        assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(layer))
        assert layer.param_dtype == jnp.bfloat16
