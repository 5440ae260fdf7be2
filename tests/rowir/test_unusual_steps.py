"""Steps at the edges of what the interpreter reads. Each gives what it gives on the scan."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import assert_close, gradient_of, kernels_called, normal, problem, stack
from test_interpreted_cells import INPUTS, RNG, B, H, T, assert_as_on_the_scan, rnn_with, unrolled

pytestmark = pytest.mark.cpu
ARGS = problem("rnn", T, B, INPUTS, H)


@jax.custom_jvp
def gated(a, gate):
    return a * gate


gated.defjvp(lambda p, t: (gated(*p), t[0] * p[1]))


@jax.custom_vjp
def with_weight_decay(a, gain):
    return a * gain


with_weight_decay.defvjp(lambda a, gain: (a * gain, gain), lambda gain, d: (d * gain, 0.1 * gain))


@jax.custom_vjp
def forked(a):
    return a, 2 * a


forked.defvjp(lambda a: ((a, 2 * a), None), lambda _, d: (d[0] / (1 + abs(d[1])),))


@pytest.mark.parametrize(
    "function",
    [lambda a, cell, h: a * h[:, -1, None], lambda a, cell, h: gated(a, h > 0) + gated(a, 3)],
    ids=["an index from the end", "a rule with an integer operand"],
)
def test_a_spelling_that_the_kernel_runs(function):
    assert_as_on_the_scan(rnn_with(function), ARGS)


def test_a_choice_between_python_floats_with_x64():
    with jax.enable_x64():
        assert_as_on_the_scan(rnn_with(lambda a, cell, h: a * jnp.where(a > 0, 1.0, 0.1)), ARGS)


def test_a_single_rows_own_outer_product_is_not_a_parameters_gradient():
    def step(cell, x, memory):
        query, key, value = jnp.split(x @ cell["kernel"], 3, -1)
        memory = 0.9 * memory + value[:, :, None] @ key[:, None]
        return (memory @ query[..., None])[..., 0], memory

    params, x, _ = problem("rnn", T, 1, INPUTS, 6)
    assert_as_on_the_scan(step, (params, x, normal(RNG, 1, 1, 2, 2)))


def test_each_member_of_an_ensemble_has_a_gradient_of_an_unused_parameter():
    params, x, h = ARGS
    step = rnn_with(lambda a, cell, h: a)
    got, expected = (
        jax.jit(jax.vmap(gradient_of(unrolled(step, one)), (0, None, None)))(
            stack([params] * 2), x, h
        )
        for one in ("native", "xla")
    )
    assert_close(got, expected)


def test_a_rules_gradient_that_depends_on_no_cotangent_counts_at_every_step():
    step = rnn_with(lambda a, cell, h: with_weight_decay(a, cell["bias"]))
    assert_as_on_the_scan(step, ARGS, None)


def test_a_rule_sees_an_absent_cotangent_as_zeros():
    def step(cell, x, h):
        return forked(jnp.tanh(x @ cell["kernel"] + h @ cell["recurrent_kernel"]))[::-1]

    def gradient(implementation):
        return jax.jit(jax.grad(lambda *a: unrolled(step, implementation)(*a)[1].sum()))(*ARGS)

    assert_close(gradient("native"), gradient("xla"))


def test_an_output_that_is_one_number_for_all_rows():
    y, _ = unrolled(lambda cell, x, h: (1.0, h), None)(*ARGS)
    assert_close(y, np.ones(T))


def test_export_of_a_step_that_reads_an_array_of_any_size():
    def run(memory, implementation=None):
        step = rnn_with(lambda a, cell, h: jax.nn.softmax(a @ memory.T) @ memory)
        return unrolled(step, implementation)(*ARGS)

    shape, memory = jax.export.symbolic_shape(f"m, {H}"), normal(RNG, 7, H)
    exported = jax.export.export(jax.jit(run))(jax.ShapeDtypeStruct(shape, np.float32))
    assert_close(exported.call(memory), run(memory, "xla"))


@pytest.mark.parametrize(
    "function, reason",
    [
        (lambda a: a @ a, "makes 1073741824 numbers"),
        (lambda a: a[:, ::-1, ::-1] * a, "shuffles more than"),
    ],
)
def test_a_step_whose_program_would_be_huge_is_refused_at_once(function, reason):
    x = jax.ShapeDtypeStruct((T, B, 1024, 1024), np.float32)
    with pytest.raises(NotImplementedError, match=reason):
        kernels_called(
            unrolled(lambda cell, x, state: (function(x + state),) * 2, "native"),
            {"l0": {}},
            x,
            x.update(shape=(1, *x.shape[1:])),
        )
