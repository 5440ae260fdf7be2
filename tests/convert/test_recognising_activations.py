"""Telling activations apart by what they compute, and pickling JAX's own."""

import copy
import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jseq._src.jax_utils.activations import picklable, same_function

JAXS_OWN = [jnp.tanh, jax.nn.sigmoid, jax.nn.relu, jax.nn.relu6, jax.nn.softplus, jax.nn.gelu]
JAXS_OWN += [jax.nn.hard_sigmoid, jax.nn.leaky_relu, jax.nn.elu, jax.nn.silu, jnp.exp]


def with_slope(function, slope):
    custom = jax.custom_jvp(lambda x: function(x))
    custom.defjvps(lambda tangent, y, x: slope * tangent)
    return custom


def with_backward_rule(function):
    custom = jax.custom_vjp(lambda x: function(x))
    custom.defvjp(lambda x: (function(x), None), lambda _, cotangent: (cotangent,))
    return custom


@pytest.mark.parametrize("function", JAXS_OWN, ids=lambda f: f.__name__)
def test_copies_and_wrappers_are_the_same_and_others_are_not(function):
    for alias in (copy.deepcopy(function), lambda v: function(v), jax.jit(jax.jit(function))):
        assert [known for known in JAXS_OWN if same_function(alias, known)] == [function]


def test_spelling_does_not_matter():
    assert same_function(jax.lax.tanh, jnp.tanh)
    assert same_function(jax.lax.logistic, jax.nn.sigmoid)
    assert same_function(lambda v: 0.5 + v * 2, lambda v: np.float32(2) * v + jnp.asarray(0.5))
    with jax.disable_jit():
        assert same_function(lambda v: jax.nn.relu(v), jax.nn.relu)


@pytest.mark.parametrize(
    "other",
    [
        lambda v: jnp.tanh(jnp.clip(v, -50, 50)),
        lambda v: jnp.where(v == 1234.5, 0, jnp.tanh(v)),
        lambda v: jnp.tanh(v) * (1 + 2**-22),
        lambda v: jnp.tanh(v.astype(jnp.bfloat16)).astype(v.dtype),
        lambda v: jnp.tanh(jax.lax.stop_gradient(v)),
        lambda v: (jnp.tanh(v),),
        lambda v: jax.debug.print("{}", v) or jnp.tanh(v),
        lambda v: jnp.tanh(v + jax.random.normal(jax.random.key(0))),
        lambda v: jnp.tanh(v @ jnp.eye(17)),
        np.tanh,
        with_slope(jnp.tanh, 1),
        with_backward_rule(jnp.tanh),
        "tanh",
    ],
)
def test_not_tanh(other):
    assert not same_function(other, jnp.tanh)
    assert not same_function(jnp.tanh, other)
    assert same_function(other, other)


def test_derivative_rules_are_compared():
    assert same_function(with_slope(jnp.tanh, 2), with_slope(jnp.tanh, 2))
    assert not same_function(with_slope(jnp.tanh, 2), with_slope(jnp.tanh, 3))
    assert not same_function(with_slope(lambda v: jnp.maximum(v, 0), 1), jax.nn.relu)


def test_constants_inside_control_flow_are_not_overlooked():
    def scaled(scale):
        return lambda v: jax.lax.fori_loop(0, 2, lambda _, x: x * scale, v)

    assert not same_function(scaled(np.full(5, 2.0)), scaled(np.full(5, 3.0)))


def test_a_function_that_reads_a_tracer():
    def answers(scale):
        assert same_function(lambda v: jnp.tanh(v), jnp.tanh)
        assert not same_function(lambda v: scale * v, lambda v: 1.0 * v)
        return scale

    for transform in (jax.jit, jax.grad):
        transform(answers)(1.0)


def test_a_function_that_changes_is_traced_again():
    chosen = [jnp.tanh]

    def activation(v):
        return chosen[0](v)

    assert same_function(activation, jnp.tanh)
    chosen[0] = jnp.sin
    assert not same_function(activation, jnp.tanh)


def test_probe_has_the_callers_shape():
    def when_narrow(v):
        return jnp.tanh(v) if v.shape[-1] < 64 else v

    assert same_function(when_narrow, jnp.tanh, jax.ShapeDtypeStruct((2, 8), jnp.float32))
    assert not same_function(when_narrow, jnp.tanh, jax.ShapeDtypeStruct((2, 64), jnp.float32))


@pytest.mark.parametrize("function", JAXS_OWN, ids=lambda f: f.__name__)
def test_jaxs_own_come_back_as_themselves(function):
    for stand_in in map(picklable, (function, copy.deepcopy(function))):
        assert pickle.loads(pickle.dumps(stand_in)) is function
        assert copy.deepcopy(stand_in) is function


def test_partial_is_pickled_and_other_values_are_left():
    leaky = functools.partial(jax.nn.leaky_relu, negative_slope=0.25)
    assert pickle.loads(pickle.dumps(picklable(leaky)))(-4.0) == -1
    for other in (True, np.tanh, jax.custom_jvp(jnp.tanh), lambda v: v):
        assert picklable(other) is other
