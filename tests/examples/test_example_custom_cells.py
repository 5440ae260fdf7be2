import functools

import custom_cells
import jax
import numpy as np
import oracle
import pytest
from oracle import sigmoid

import jseq

T, B, WIDTH, H = 6, 3, 4, 5
LENGTHS = np.array([6, 2, 4])
assert_close = functools.partial(np.testing.assert_allclose, atol=2e-5)


def randomise(tree, seed):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda a: rng.uniform(-0.8, 0.8, a.shape).astype(np.float32), tree)


@pytest.fixture
def x():
    return randomise(np.empty((T, B, WIDTH)), 0)


@pytest.fixture
def params():
    return randomise(jax.eval_shape(lambda: jseq.init_lstm(jax.random.key(0), WIDTH, H)), 1)


def test_layer_norm_stack(x):
    def norm(a):
        return (a - a.mean()) / np.sqrt(a.var() + 1e-5)

    def step(cell, x, state):
        from_x = norm(x @ cell["kernel"]) * cell["input_gain"]
        from_h = norm(state[0] @ cell["recurrent_kernel"]) * cell["recurrent_gain"]
        i, f, g, o = (from_x + from_h + cell["bias"]).reshape(4, H)
        c = sigmoid(f) * state[1] + sigmoid(i) * np.tanh(g)
        h = sigmoid(o) * np.tanh(norm(c) * cell["cell_gain"] + cell["cell_bias"])
        return h, (h, c)

    init_cell = functools.partial(custom_cells.init_layer_norm_cell, hidden_size=H)
    stack = jseq.init_stack(
        init_cell, jax.random.key(0), WIDTH, H, num_layers=2, bidirectional=True
    )
    stack, state = randomise((stack, (np.empty((4, B, H)),) * 2), 2)
    flags = {"lengths": LENGTHS, "resets": np.eye(T, B, -2, dtype=bool)}
    got = jseq.unroll(custom_cells.layer_norm_step, stack, x, state, **flags)
    jax.tree.map(assert_close, got, oracle.run(step, stack, x, state, **flags))


def test_zoneout_without_a_key_blends_old_and_new(params, x):
    def step(cell, x, state):
        h, c = 0.3 * np.array(state) + 0.7 * np.array(oracle.lstm_step(cell, x, state)[1])
        return h, (h, c)

    expected = oracle.run(step, params, x, (np.zeros((1, B, H)),) * 2, lengths=LENGTHS)
    jax.tree.map(assert_close, custom_cells.zoneout(params, x, 0.3, lengths=LENGTHS), expected)


def test_zoneout_step_follows_the_noise_of_each_time(params, x):
    keep = np.random.default_rng(3).integers(0, 2, (2, T, B, H)).astype(np.float32)
    state = np.zeros((2, 1, B, H), np.float32)
    y, _ = jseq.unroll(custom_cells.zoneout_step, params, (x, tuple(keep)), tuple(state))
    state = state[:, 0]
    for t in range(T):
        state = np.where(keep[:, t], state, oracle.lstm_step(params["l0"], x[t], state)[1])
        assert_close(y[t], state[0])


def test_zoneout_holds_units_at_its_rate(params):
    y, _ = custom_cells.zoneout(
        params, randomise(np.empty((50, 20, WIDTH)), 4), 0.3, jax.random.key(0)
    )
    held = np.asarray(y[1:] == y[:-1])
    assert held.mean() == pytest.approx(0.3, abs=0.03)
    assert (held[1:] & held[:-1]).mean() == pytest.approx(0.3**2, abs=0.03)


def test_inspecting_step_returns_c_and_the_gates_of_every_time(params, x):
    state = jseq.zero_state(params, (B,))
    trace, _ = jseq.unroll(custom_cells.inspecting_step, params, x, state, lengths=LENGTHS)
    h = c = np.zeros((B, H))
    for t in range(T):
        i, f, g, o = oracle.lstm_gates(params["l0"], x[t], h)
        _, (h, c) = oracle.lstm_step(params["l0"], x[t], (h, c))
        expected = sigmoid(i), sigmoid(f), np.tanh(g), sigmoid(o), c, h
        for name, value in zip("ifgoch", expected, strict=True):
            assert_close(np.asarray(trace[name])[t], value * (t < LENGTHS)[:, None])


@pytest.mark.full
def test_the_script_shows_all_three(capsys):
    custom_cells.main()
    printed = capsys.readouterr().out
    assert "y is (6, 2, 16)" in printed
    assert "Zoneout" in printed
    assert printed.endswith("0.00   0.00\n")
