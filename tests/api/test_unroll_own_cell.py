"""`unroll` and `init_stack`, with cells whose parameters, state, input and output are trees."""

from functools import partial, reduce
from types import MappingProxyType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from harness import assert_close, assert_same, normal, problem, random_flags

import jseq


class Memory(NamedTuple):
    vector: jax.Array
    matrix: jax.Array


def init_cell(key, input_size):
    keys = jax.random.split(key)
    return [jax.random.normal(keys[0], (input_size, 3)), {"decay": jax.random.uniform(keys[1])}]


def fast_weights_step(xp, cell, x, state):
    kernel, extra = cell
    vector = xp.tanh(x @ kernel + (state.matrix * state.vector[..., None, :]).sum(-1))
    matrix = extra["decay"] * state.matrix + vector[..., :, None] * state.vector[..., None, :]
    return vector, Memory(vector, matrix)


@pytest.mark.parametrize("batch_first", [False, True])
def test_parameters_and_state_may_be_any_tree(batch_first):
    params = jseq.init_stack(init_cell, jax.random.key(0), 4, 3, num_layers=2, bidirectional=True)
    rng = np.random.default_rng(0)
    x = normal(rng, *((2, 5) if batch_first else (5, 2)), 4)
    state = Memory(normal(rng, 4, 2, 3), normal(rng, 4, 2, 3, 3))
    options = random_flags(x) | {"lengths": [5, 3], "batch_first": batch_first}
    outputs = jseq.unroll(partial(fast_weights_step, jnp), params, x, state, **options)
    assert_close(outputs, oracle.run(partial(fast_weights_step, np), params, x, state, **options))


@pytest.mark.parametrize("bidirectional, widths", [(False, [4, 3, 3]), (True, [4, 4, 6, 6, 6, 6])])
def test_init_stack_gives_each_cell_its_width_and_its_own_key(bidirectional, widths):
    params = jseq.init_stack(
        init_cell, jax.random.key(0), 4, 3, num_layers=3, bidirectional=bidirectional
    )
    names = [f"l{n}{suffix}" for n in range(3) for suffix in ["", "_reverse"][: 1 + bidirectional]]
    assert {name: len(cell[0]) for name, cell in params.items()} == dict(
        zip(names, widths, strict=True)
    )
    assert len({float(cell[1]["decay"]) for cell in params.values()}) == len(names)


@pytest.mark.parametrize("reverse", [False, True])
def test_a_step_may_return_c_and_the_gates(reverse):
    def step(cell, x, state):
        gates = jnp.moveaxis(jseq.lstm_gates(cell, x, state[0]), 0, 1)
        y, state = jseq.lstm_step(cell, x, state)
        return {"y": y, "c": state[1], "gates": gates}, state

    def joined_step(cell, x, state):
        y, new = oracle.lstm_step(cell, x, state)
        return np.concatenate([y, new[1], *oracle.lstm_gates(cell, x, state[0])]), new

    params, x, state = problem("lstm")
    x = x.swapaxes(0, 1)
    options = random_flags(x) | {"reverse": reverse, "batch_first": True}
    joined, final = oracle.run(joined_step, params, x, state, **options)
    parts = joined.reshape(3, 5, 6, 6)
    expected = {"y": parts[:, :, 0], "c": parts[:, :, 1], "gates": parts[:, :, 2:]}
    assert_close(jseq.unroll(step, params, x, state, **options), (expected, final))


def test_a_step_may_take_a_key_and_a_token_for_each_time():
    def step(cell, x, total):
        total = total + cell["table"][x["token"]] + jax.vmap(jax.random.normal)(x["key"])
        return total, total

    table, tokens = np.array([1, 10, 100], "f4"), np.arange(15).reshape(5, 3) % 3
    keys, lengths = jax.random.split(jax.random.key(0), (5, 3)), np.array([5, 0, 2])
    x, state = {"token": tokens, "key": keys}, np.zeros((1, 3), "f4")
    y, total = jseq.unroll(step, {"l0": {"table": table}}, x, state, lengths=lengths)

    real = np.arange(5)[:, None] < lengths
    sums = np.cumsum(real * (table[tokens] + jax.vmap(jax.vmap(jax.random.normal))(keys)), 0)
    assert_close((y, total), (sums * real, sums[-1:]))


def test_integer_state_is_held_and_reset_like_any_other():
    def count(_, x, steps):
        return steps + 1, steps + 1

    mask, resets = np.array([[1, 1, 0, 1, 1, 0]], bool).T, np.array([[0, 0, 1, 0, 1, 0]], bool).T
    x, state = np.ones((6, 1, 1), "f4"), np.full((1, 1), 10, "i4")
    outputs = jseq.unroll(count, {"l0": {}}, x, state, mask=mask, resets=resets)
    assert_same(outputs, (np.array([[11, 12, 0, 13, 1, 0]], "i4").T, np.array([[1]], "i4")))


@pytest.mark.parametrize("style", [jax.random.key, jax.random.PRNGKey])
@pytest.mark.parametrize("reverse", [False, True])
def test_keys_in_the_state_go_on_through_a_reset(style, reverse):
    def step(_, x, state):
        key, now = jax.vmap(jax.random.split, out_axes=1)(state["key"])
        total = state["total"] + jax.vmap(jax.random.normal)(now)
        return total, {"key": key, "total": total}

    keys, x = jax.random.split(style(1), (1, 3)), np.ones((5, 3, 1), "f4")
    flags = random_flags(x) | {"reverse": reverse}
    flags["resets"][2] = True
    noise, final = np.zeros((5, 3, 1)), list(keys[0])
    for time in range(5)[:: -1 if reverse else 1]:
        for row in np.flatnonzero(flags["mask"][time]):
            final[row], now = jax.random.split(final[row])
            noise[time, row] = jax.random.normal(now)
    expected, _ = oracle.run(
        lambda _, x, h: (h + x,) * 2, {"l0": {}}, noise, np.ones((1, 3, 1)), **flags
    )
    y, state = jseq.unroll(step, {"l0": {}}, x, {"key": keys, "total": jnp.ones((1, 3))}, **flags)
    assert_close(y, expected[..., 0])
    assert (state["key"] == jnp.stack(final)[None]).all()


def test_integers_that_only_look_like_keys_are_reset():
    def step(_, x, state):
        key, counts = state
        return x, (jax.vmap(jax.random.fold_in)(key, counts[:, 0]), counts + 1)

    key, counts = jax.random.PRNGKey(3), np.full((1, 1, 2), 7, np.uint32)
    x, resets = np.ones((3, 1, 1), "f4"), np.array([[0], [1], [0]])
    _, (final, counts) = jseq.unroll(step, {"l0": {}}, x, (key[None, None], counts), resets=resets)
    assert counts.tolist() == [[[2, 2]]]
    assert_same(final[0, 0], reduce(jax.random.fold_in, [7, 0, 1], key))


def test_a_step_may_close_over_what_is_differentiated():
    params, x, state = problem("rnn")

    def step(module, gain, cell, x, h):
        return module.rnn_step(cell, gain * x, h)

    def total(gain):
        return jseq.unroll(partial(step, jseq, gain), params, x, state)[0].sum()

    slope = oracle.derivative(
        lambda g: oracle.run("rnn", params, g * x, state)[0].sum(), (0.7,), (1,)
    )
    assert_close(jax.grad(total)(0.7), slope)


def test_a_cell_may_be_any_mapping_and_hold_static_leaves():
    def step(cell, x, h):
        h = cell["squash"](x.reshape(len(x), cell["heads"], -1).sum(1) @ cell["kernel"] + h)
        return h, h

    _, x, state = problem("rnn")
    cell = {"kernel": normal(np.random.default_rng(0), 2, 6), "heads": 2, "squash": jnp.tanh}
    expected, h = [], state[0]
    for x_t in x:
        expected.append(h := np.tanh((x_t[:, :2] + x_t[:, 2:]) @ cell["kernel"] + h))
    y, _ = jseq.unroll(step, {"l0": MappingProxyType(cell)}, x, state)
    assert_close(y, np.stack(expected))
    with pytest.raises(TypeError, match="leaves of params"):
        jseq.unroll(step, {"l0": cell | {"heads": object()}}, x, state)
