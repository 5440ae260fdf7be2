"""A gallery of cells of your own, run by `jseq.unroll`.

    python examples/custom_cells.py

A cell is a function `step(cell, x, state) -> (y, state)` for one time step. `unroll` adds layers,
directions, lengths, masks and resets to it, and on a CPU runs all of these on the kernel.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

import jseq

Cell = dict[str, jax.Array]
State = tuple[jax.Array, ...]

normalise = functools.partial(jax.nn.standardize, epsilon=1e-5)


# 1. A layer-normalised LSTM: parameters of your own, in any number of layers and directions.


def init_layer_norm_cell(key: jax.Array, input_size: int, hidden_size: int) -> Cell:
    return {
        **jseq.init_lstm(key, input_size, hidden_size)["l0"],
        "input_gain": jnp.ones(4 * hidden_size),
        "recurrent_gain": jnp.ones(4 * hidden_size),
        "cell_gain": jnp.ones(hidden_size),
        "cell_bias": jnp.zeros(hidden_size),
    }


def layer_norm_step(cell: Cell, x: jax.Array, state: State) -> tuple[jax.Array, State]:
    """Normalises the two products, and `c` on its way to the output."""
    h, c = state
    gates = (
        cell["input_gain"] * normalise(x @ cell["kernel"])
        + cell["recurrent_gain"] * normalise(h @ cell["recurrent_kernel"])
        + cell["bias"]
    )
    i, f, g, o = jnp.split(gates, 4, axis=-1)
    c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
    h = jax.nn.sigmoid(o) * jnp.tanh(cell["cell_gain"] * normalise(c) + cell["cell_bias"])
    return h, (h, c)


# 2. A layer-normalised GRU. Its state is one array.


def init_layer_norm_gru(key: jax.Array, input_size: int, hidden_size: int) -> Cell:
    cell = jseq.init_gru(key, input_size, hidden_size)["l0"]
    return cell | {name: jnp.ones(3 * hidden_size) for name in ("input_gain", "recurrent_gain")}


def layer_norm_gru_step(cell: Cell, x: jax.Array, h: jax.Array) -> tuple[jax.Array, jax.Array]:
    from_input = cell["input_gain"] * normalise(x @ cell["kernel"]) + cell["bias"]
    from_state = cell["recurrent_gain"] * normalise(h @ cell["recurrent_kernel"])
    (x_r, x_z, x_n), (h_r, h_z, h_n) = jnp.split(from_input, 3, -1), jnp.split(from_state, 3, -1)
    r, z = jax.nn.sigmoid(x_r + h_r), jax.nn.sigmoid(x_z + h_z)
    n = jnp.tanh(x_n + r * (h_n + cell["candidate_bias"]))
    h = (1 - z) * n + z * h
    return h, h


# 3. The sLSTM of xLSTM (Beck et al., 2024), with an LSTM's parameters and four arrays of state.


def slstm_step(cell: Cell, x: jax.Array, state: State) -> tuple[jax.Array, State]:
    """The input gate is exponential. `n` sums the gates, and `m` is the log of their scale."""
    h, c, n, m = state
    sums = x @ cell["kernel"] + h @ cell["recurrent_kernel"] + cell["bias"]
    log_i, f, z, o = jnp.split(sums, 4, axis=-1)
    log_f = jax.nn.log_sigmoid(f) + m
    m = jnp.maximum(log_f, log_i)
    i, f = jnp.exp(log_i - m), jnp.exp(log_f - m)
    c, n = f * c + i * jnp.tanh(z), f * n + i
    h = jax.nn.sigmoid(o) * c / jnp.maximum(n, 1e-6)
    return h, (h, c, n, m)


# 4. Zoneout: `x` is a tree, which brings fresh noise to every step.


def zoneout_step(
    cell: Cell, inputs: tuple[jax.Array, State], state: State
) -> tuple[jax.Array, State]:
    """An LSTM step after which each unit keeps the share `keep` of its old value."""
    x, keep = inputs
    _, new_state = jseq.lstm_step(cell, x, state)
    h, c = jax.tree.map(lambda k, old, new: k * old + (1 - k) * new, keep, state, new_state)
    return h, (h, c)


def zoneout(
    params: dict[str, Cell], x: jax.Array, rate: float, key: jax.Array | None = None, **options: Any
) -> tuple[jax.Array, State]:
    """A stack of zoneout layers over `x [T, B, I]`. Without `key` it uses the masks' mean.

    Each cell has a call of its own, since `x` may be a tree only then. Keys could travel in the
    state instead, but a step that draws random numbers runs on the scan.
    """
    finals = []
    for layer in range(sum(not name.endswith("_reverse") for name in params)):
        ys = []
        for name in filter(params.__contains__, (f"l{layer}", f"l{layer}_reverse")):
            one = {"l0": params[name]}
            state = jseq.zero_state(one, x.shape[1:2])
            keep = jnp.full((2, *x.shape[:2], state[0].shape[-1]), rate, x.dtype)
            if key is not None:
                keep = jax.random.bernoulli(jax.random.fold_in(key, len(finals)), keep)
            inputs, reverse = (x, tuple(keep.astype(x.dtype))), name.endswith("_reverse")
            y, final = jseq.unroll(zoneout_step, one, inputs, state, reverse=reverse, **options)
            ys.append(y)
            finals.append(final)
        x = jnp.concatenate(ys, axis=-1)
    return x, jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *finals)


# 5. A look inside an LSTM: `y` is a tree, so it can hold `c` and the gates of every step.


def inspecting_step(cell: Cell, x: jax.Array, state: State) -> tuple[dict[str, jax.Array], State]:
    i, f, g, o = jseq.lstm_gates(cell, x, state[0])
    _, (h, c) = jseq.lstm_step(cell, x, state)
    gates = {"i": jax.nn.sigmoid(i), "f": jax.nn.sigmoid(f), "g": jnp.tanh(g)}
    return {**gates, "o": jax.nn.sigmoid(o), "c": c, "h": h}, (h, c)


def main() -> None:
    steps, batch, width, hidden = 6, 2, 3, 8
    x_key, init_key, noise_key = jax.random.split(jax.random.key(0), 3)
    x = jax.random.normal(x_key, (steps, batch, width))
    lengths = [6, 4]

    init_cell = functools.partial(init_layer_norm_cell, hidden_size=hidden)
    params = jseq.init_stack(init_cell, init_key, width, hidden, num_layers=2, bidirectional=True)
    zeros = jnp.zeros((len(params), batch, hidden))
    y, louder = (
        jseq.unroll(layer_norm_step, params, gain * x, (zeros, zeros), lengths=lengths)[0]
        for gain in (1, 100)
    )
    print(f"Layer normalisation, cells {', '.join(params)}: y is {y.shape}.")
    print(f"  An input 100 times larger moves y by {jnp.abs(louder - y).max():.4f} at most.")

    init_cell = functools.partial(init_layer_norm_gru, hidden_size=hidden)
    params = jseq.init_stack(init_cell, init_key, width, hidden, num_layers=2)
    y, _ = jseq.unroll(layer_norm_gru_step, params, x, zeros[:2], lengths=lengths)
    print(f"Two layer-normalised GRUs: y is {y.shape}.")

    params = jseq.init_lstm(init_key, width, hidden)
    y, (*_, m) = jseq.unroll(slstm_step, params, 1000 * x, (zeros[:1],) * 4)
    print(f"An sLSTM whose gates reach exp({m.max():.0f}): |y| is at most {jnp.abs(y).max():.2f}.")

    y, _ = zoneout(jseq.init_lstm(init_key, width, hidden, num_layers=3), x, 0.25, noise_key)
    print(f"Zoneout at 25%: {jnp.mean(y[1:] == y[:-1]):.0%} of the units kept their value.")

    state = jseq.zero_state(params, (batch,))
    trace, _ = jseq.unroll(inspecting_step, params, x, state, lengths=lengths)
    print("One unit of an LSTM, on a row of 4 steps padded to 6:")
    for name in "ifgoch":
        print(f"  {name}", *(f"{value:6.2f}" for value in trace[name][:, 1, 0].tolist()))


if __name__ == "__main__":
    main()
