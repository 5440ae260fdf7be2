import functools

import custom_cells
import jax
import numpy as np
import oracle
import pytest
from harness import random_params, with_gradients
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


def norm(a):
    return (a - a.mean()) / np.sqrt(((a - a.mean()) ** 2).mean() + 1e-5)


def assert_conforms(step, in_numpy, init_cell, x, arrays):
    """Values and a slope of two bidirectional layers on the kernel, with padding and resets."""
    init_cell = functools.partial(init_cell, hidden_size=H)
    structure = {"num_layers": 2, "bidirectional": True}
    stack = jax.eval_shape(
        lambda: jseq.init_stack(init_cell, jax.random.key(0), WIDTH, H, **structure)
    )
    state = np.empty((4, B, H)) if arrays == 1 else (np.empty((4, B, H)),) * arrays
    stack, state = randomise(stack, 2), jax.tree.map(np.abs, randomise(state, 3))
    flags = {"lengths": LENGTHS, "resets": np.eye(T, B, -2, dtype=bool)}
    run = functools.partial(jseq.unroll, step, x=x, state=state, implementation="native", **flags)
    expected = functools.partial(oracle.run, in_numpy, x=x, state=state, **flags)
    weights, direction = randomise(expected(stack), 4), randomise(stack, 5)
    got, (gradient,) = with_gradients(run)((stack,), weights)
    jax.tree.map(assert_close, got, expected(stack))
    slope = oracle.dot(weights, oracle.derivative(expected, (stack,), (direction,)))
    assert oracle.dot(gradient, direction) == pytest.approx(slope, 1e-3)


@pytest.mark.cpu
def test_layer_norm_lstm(x):
    def step(cell, x, state):
        from_x = norm(x @ cell["kernel"]) * cell["input_gain"]
        from_h = norm(state[0] @ cell["recurrent_kernel"]) * cell["recurrent_gain"]
        i, f, g, o = (from_x + from_h + cell["bias"]).reshape(4, H)
        c = sigmoid(f) * state[1] + sigmoid(i) * np.tanh(g)
        h = sigmoid(o) * np.tanh(norm(c) * cell["cell_gain"] + cell["cell_bias"])
        return h, (h, c)

    assert_conforms(custom_cells.layer_norm_step, step, custom_cells.init_layer_norm_cell, x, 2)


@pytest.mark.cpu
def test_layer_norm_gru(x):
    def step(cell, x, h):
        from_x = (norm(x @ cell["kernel"]) * cell["input_gain"] + cell["bias"]).reshape(3, H)
        from_h = (norm(h @ cell["recurrent_kernel"]) * cell["recurrent_gain"]).reshape(3, H)
        r, z = sigmoid(from_x[:2] + from_h[:2])
        h = z * h + (1 - z) * np.tanh(from_x[2] + r * (from_h[2] + cell["candidate_bias"]))
        return h, h

    assert_conforms(custom_cells.layer_norm_gru_step, step, custom_cells.init_layer_norm_gru, x, 1)


@pytest.mark.cpu
def test_slstm(x):
    def step(cell, x, state):
        h, c, n, m = state
        i, f, z, o = oracle.lstm_gates(cell, x, h)
        i, f = np.exp(i), sigmoid(f) * np.exp(m)  # With no care for overflow.
        scale = np.where(i.real > f.real, i, f)
        c, n = (f * c + i * np.tanh(z)) / scale, (f * n + i) / scale
        h = sigmoid(o) * c / n
        return h, (h, c, n, np.log(scale))

    def init_cell(key, input_size, hidden_size):
        return jseq.init_lstm(key, input_size, hidden_size)["l0"]

    assert_conforms(custom_cells.slstm_step, step, init_cell, x, 4)


@pytest.mark.cpu
def test_zoneout_without_a_key_blends_old_and_new_in_a_stack(x):
    def step(cell, x, state):
        h, c = 0.3 * np.array(state) + 0.7 * np.array(oracle.lstm_step(cell, x, state)[1])
        return h, (h, c)

    params = random_params(np.random.default_rng(1), "lstm", WIDTH, H, layers=3, bidirectional=True)
    expected = oracle.run(step, params, x, (np.zeros((6, B, H)),) * 2, lengths=LENGTHS)
    run = functools.partial(custom_cells.zoneout, lengths=LENGTHS, implementation="native")
    jax.tree.map(assert_close, jax.jit(run)(params, x, 0.3), expected)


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
def test_the_script_shows_them_all(capsys):
    custom_cells.main()
    printed = capsys.readouterr().out
    assert "y is (6, 2, 16)" in printed
    assert "Zoneout" in printed
    assert printed.endswith("0.00   0.00\n")
