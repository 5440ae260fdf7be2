"""A step in bfloat16 keeps its matrices so, and rounds wherever a result could depend on it."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import assert_close, assert_same, normal
from jax import lax

import jseq
from jseq._src.backends.cpu.compiler.printer import bytecode_in

pytestmark = pytest.mark.cpu
HALF = jnp.bfloat16
RNG = np.random.default_rng(0)


def fused(function):
    return jax.jit(jseq.fuse(function, implementation="native"))


@pytest.mark.quick(3)
@pytest.mark.parametrize("stored", [np.float32, HALF])
@pytest.mark.parametrize("rows, hidden", [(3, 21), (8, 48)])
@pytest.mark.parametrize("cell", [nn.OptimizedLSTMCell, nn.GRUCell])
def test_a_flax_cell_is_no_further_from_float32_than_on_the_scan(cell, rows, hidden, stored):
    x = normal(RNG, rows, 11, 14).astype(HALF)
    exact, half = (nn.RNN(cell(hidden, dtype=dtype)) for dtype in (np.float32, HALF))
    variables = jax.tree.map(
        lambda a: (normal(RNG, *a.shape) / hidden**0.5).astype(HALF).astype(stored),
        jax.eval_shape(exact.init, jax.random.key(0), x),
    )

    def results(apply):
        def loss(variables):
            return ((y := apply(variables, x)).astype(np.float32) ** 2).sum(), y

        return jax.jit(jax.grad(loss, has_aux=True))

    def flat(function):
        gradients, y = function(variables)
        joined = np.concatenate([np.ravel(a).astype(float) for a in jax.tree.leaves(gradients)])
        return joined, np.asarray(y, float)

    ours = results(fused(half.apply))
    lines = "\n".join(bytecode_in(ours.lower(variables))).splitlines()
    assert all(line.endswith("in bfloat16") for line in lines if " @ " in line or "outer" in line)
    runs = map(flat, (results(exact.apply), results(half.apply), ours))
    for wanted, on_scan, on_kernel in zip(*runs, strict=True):
        assert np.linalg.norm(on_kernel - wanted) < 1.1 * np.linalg.norm(on_scan - wanted)


def test_smooth_arithmetic_is_not_rounded_on_the_way():
    def f(x):
        return lax.scan(lambda h, x: (jnp.tanh(jnp.exp(x) * h + x * x),) * 2, x[0], x)

    (code,) = bytecode_in(fused(f).lower(np.ones((5, 4, 20), HALF)))
    assert code.count("= bfloat16") == 3  # x, and the state on its way in and out


def compensated_sum(state, x):
    total, lost = state
    new = total + (term := x + -lost)
    return (new, (new + -total) + -term), new


def rounded_by_a_large_number(state, x):
    return (state[1], state[0]), (x * state[0] + 192) + -192


def compared(state, x):
    return (state[1], state[0]), jnp.where(x * state[0] * state[1] == state[0] * state[1] * x, x, 0)


def cast_on_the_way(state, x):
    return (state[1], state[0]), (x.astype(np.float32) * 1.001).astype(HALF) * 2


@pytest.mark.parametrize(
    "step", [compensated_sum, rounded_by_a_large_number, compared, cast_on_the_way]
)
def test_roundings_that_a_step_counts_on_are_kept(step):
    x, *state = (normal(RNG, *shape).astype(HALF) for shape in ((40, 4, 20), (4, 20), (4, 20)))
    ys, carry = [], tuple(map(jnp.asarray, state))
    for x_t in x:  # Eagerly, each result is rounded.
        carry, y = step(carry, jnp.asarray(x_t))
        ys.append(y)
    assert_same(fused(lambda x: lax.scan(step, tuple(state), x))(x), (carry, jnp.stack(ys)))


@jax.custom_vjp
def greatest(a):
    return a.astype(np.float32).max(-1, keepdims=True).astype(HALF)


greatest.defvjp(
    lambda a: (greatest(a), (a, greatest(a))), lambda kept, d: (d * (kept[0] == kept[1]),)
)


@pytest.mark.parametrize(
    "function",
    [
        lambda a: a / (abs(a).max(-1, keepdims=True) + 0.5),
        lambda a: jnp.stack([a, a[:, ::-1] * 0.7]).max(0),
        lambda a: 1 - lax.cummin(a, 1),
        lambda a: a * greatest(a) * 0.1,
    ],
)
def test_a_derivative_finds_the_element_that_was_chosen(function):
    w, x = (normal(RNG, 20, 20) / 40).astype(HALF), normal(RNG, 3, 4, 20).astype(HALF)

    def loss(x):
        y = lax.scan(lambda h, x: (function(h @ w + x),) * 2, x[0], x)[1]
        return y.astype(np.float32).sum()

    assert_close(fused(jax.grad(loss))(x), jax.jit(jax.grad(loss))(x), 3e-2)


def test_a_matrix_that_is_only_stored_in_half_precision_meets_an_exact_state():
    w, x = (normal(RNG, 40, 40) / 6).astype(HALF), normal(RNG, 6, 3, 40)

    def f(w, x):
        return lax.scan(lambda h, x: (jnp.tanh(h @ w.astype(np.float32) + x),) * 2, x[0], x)[1]

    assert "of bfloat16 (40x40)\n" in bytecode_in(fused(f).lower(w, x))[0]
    assert_close(fused(f)(w, x), f(w, x))
