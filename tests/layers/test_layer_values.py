"""Every option of the layers reaches the computation, in both frameworks."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from flax import nnx
from flax_layers import bound, every_framework, layer_class, params_of
from harness import (
    KINDS,
    assert_close,
    assert_same,
    kernels_called,
    problem,
    random_flags,
)

import jseq

PLAIN = {"hidden_size": 6}
STACK = {"hidden_size": 6, "num_layers": 2, "bidirectional": True}


def softsign(x):
    """Works on NumPy's arrays and on JAX's."""
    return x / (1 + abs(x))


def new_params(framework, kind, x, seed=0, **options):
    cls = layer_class(framework, kind)
    if framework == "nnx":
        return params_of(cls(x.shape[-1], batch_first=False, rngs=nnx.Rngs(seed), **options))
    variables = cls(batch_first=False, **options).lazy_init(jax.random.key(seed), abstract(x))
    assert list(variables) == ["params"]
    return variables["params"]


def abstract(arrays):
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), arrays)


@every_framework
@pytest.mark.parametrize("kind", KINDS)
def test_a_batch_first_stack_with_state_lengths_mask_and_resets(framework, kind):
    params, x, state = problem(kind, layers=2, bidirectional=True)
    x = x.swapaxes(0, 1)
    flags = {"lengths": [5, 0, 3], **random_flags(x)}
    flags["reset_state"] = jax.tree.map(lambda leaf: -leaf[:, 0], state)
    layer = bound(framework, kind, params, STACK, batch_first=True)
    expected = oracle.run(kind, params, x, state, batch_first=True, **flags)
    assert_close(layer(x, state, **flags), expected)


@every_framework
@pytest.mark.parametrize(
    "kind, options",
    [
        ("lstm", {"activation": softsign, "gate_activation": np.sin, "reverse": True}),
        ("gru", {"gate_activation": softsign, "reset_after": False}),
        ("rnn", {"activation": softsign}),
    ],
)
def test_options_of_the_cell(framework, kind, options):
    params, x, _ = problem(kind, bias=False)
    for_jax = {name: jnp.sin if value is np.sin else value for name, value in options.items()}
    layer = bound(framework, kind, params, {**PLAIN, "use_bias": False}, **for_jax)
    assert_close(layer(x), oracle.run(kind, params, x, **options))


@every_framework
def test_projection_and_peepholes(framework):
    params, x, state = problem("lstm", projection=2, peepholes=True)
    layer = bound(framework, "lstm", params, {**PLAIN, "proj_size": 2, "use_peepholes": True})
    assert_close(layer(x, state), oracle.run("lstm", params, x, state))


@every_framework
def test_the_eleventh_layer_is_not_taken_for_the_third(framework):
    params, x, _ = problem("rnn", layers=11)
    layer = bound(framework, "rnn", jax.tree.map(jnp.asarray, params), {**PLAIN, "num_layers": 11})
    assert_close(layer(x), oracle.run("rnn", params, x))


@every_framework
@pytest.mark.parametrize("kind", KINDS)
def test_a_layer_takes_every_option_of_its_functions_with_the_same_default(framework, kind):
    options = inspect.signature(layer_class(framework, kind).__init__).parameters
    per_call = {"lengths", "mask", "resets", "reset_state", "key"}
    renamed = {"dtype": "param_dtype"}
    for function in (getattr(jseq, f"init_{kind}"), getattr(jseq, kind)):
        for name, wanted in inspect.signature(function).parameters.items():
            if wanted.kind is wanted.KEYWORD_ONLY and name not in per_call:
                option = options[renamed.get(name, name)]
                default = wanted.empty if name == "batch_first" else wanted.default
                assert (option.kind, option.default) == (wanted.kind, default), name
    positional = [name for name, o in options.items() if o.kind is not o.KEYWORD_ONLY]
    assert positional == ["self", *["input_size"] * (framework == "nnx"), "hidden_size"]


@every_framework
@pytest.mark.parametrize(
    "kind, options, structure",
    [
        ("lstm", {"proj_size": 2, "use_peepholes": True}, {"projection": 2, "peepholes": True}),
        ("gru", {"num_layers": 2, "bidirectional": True}, {"layers": 2, "bidirectional": True}),
        ("rnn", {"use_bias": False}, {"bias": False}),
    ],
)
def test_new_parameters_are_the_functional_tree(framework, kind, options, structure):
    expected, x, _ = problem(kind, **structure)
    params = jax.eval_shape(lambda: new_params(framework, kind, x, **PLAIN, **options))
    assert params == abstract(expected)


@every_framework
def test_initialisers_are_called_once_on_the_fused_shape(framework):
    shapes = []

    def counting(key, shape, dtype):
        shapes.append(shape)
        return jnp.full(shape, shape[0], dtype)

    options = {"kernel_init": counting, "recurrent_kernel_init": counting, "forget_bias": 3.0}
    options["bias_init"] = counting
    x = np.zeros((5, 3, 4), np.float32)
    cell = new_params(framework, "lstm", x, **PLAIN, **options, param_dtype=jnp.bfloat16)["l0"]
    assert sorted(shapes) == [(4, 24), (6, 24), (24,)]
    expected = {
        "kernel": np.full((4, 24), 4),
        "recurrent_kernel": np.full((6, 24), 6),
        "bias": 24 + np.repeat([0, 3, 0, 0], 6),
    }
    assert_same(cell, jax.tree.map(lambda a: a.astype(jnp.bfloat16), expected))


@every_framework
def test_the_seed_decides_the_parameters(framework):
    x = np.zeros((5, 3, 4), np.float32)
    first, again, other = (new_params(framework, "rnn", x, seed, **PLAIN) for seed in (0, 0, 1))
    assert_same(first, again)
    assert not np.any(first["l0"]["kernel"] == other["l0"]["kernel"])


@every_framework
def test_dtype_rounds_the_input_and_the_weights_but_not_the_state(framework):
    params, x, state = problem("lstm")
    y, last = bound(framework, "lstm", params, PLAIN, dtype=jnp.bfloat16)(x, state)
    assert (y.dtype, last[1].dtype) == (jnp.bfloat16, jnp.float32)
    rounded = jax.tree.map(lambda a: a.astype(jnp.bfloat16), (params, x))
    assert_same((y, last), jseq.lstm(*rounded, state))
    assert_close((y, last), oracle.run("lstm", params, x, state), 3e-2)


@every_framework
@pytest.mark.parametrize("kind", KINDS)
def test_a_layer_traces_to_the_very_program_of_its_function(framework, kind):
    params, x, _ = problem(kind, layers=2, bidirectional=True)
    options = {"precision": "highest", "implementation": "xla"}

    def program(function):
        return jax.jit(lambda params, x: function(params, x)).lower(params, x).as_text()

    through_layer = program(lambda p, x: bound(framework, kind, p, STACK, **options)(x))
    assert through_layer == program(lambda p, x: getattr(jseq, kind)(p, x, **options))
    assert "HIGHEST" in through_layer


@every_framework
@pytest.mark.cpu
@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_training_runs_on_the_kernel(framework, kind):
    params, x, _ = problem(kind)

    def gradient(**options):
        return jax.grad(lambda p: bound(framework, kind, p, PLAIN, **options)(x)[0].sum())

    assert kernels_called(gradient(), params) == {"forward", "backward"}
    assert kernels_called(gradient(implementation="xla"), params) == set()
    y, last = oracle.run(kind, params, x)
    cotangents = np.ones_like(y), jax.tree.map(np.zeros_like, last)
    expected, _, _ = oracle.gradients(kind, params, x, cotangents[1], cotangents)
    assert_close(jax.jit(gradient(implementation="native"))(params), expected)
