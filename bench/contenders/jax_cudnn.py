"""`jax.experimental.rnn`, which is cuDNN. On CPU, that module's reference stands in for it."""

import jax
import numpy as np

from bench.cases import Arrays, Case, make_data
from bench.contenders import Trial, Unavailable, jax_trials


def build(case: Case) -> Trial:
    from jax.experimental import rnn  # here, so that a process can be shared if this fails

    platform = jax.default_backend()
    if platform not in ("gpu", "cpu"):
        raise Unavailable("jax.experimental.rnn needs a GPU")
    if case.family != case or case.cell != "lstm":
        raise Unavailable("jax.experimental.rnn has only a float32 LSTM, without resets")
    data = make_data(case)
    cells = data.params.values()
    matrices = [cell[leaf].T for cell in cells for leaf in ("kernel", "recurrent_kernel")]
    biases = [bias for cell in cells for bias in (cell["bias"], np.zeros_like(cell["bias"]))]
    weights = np.concatenate([array.ravel() for array in matrices + biases])
    zeros = np.zeros((len(cells), case.batch, case.hidden), np.float32)
    state = data.state or (zeros, zeros)
    args = jax.device_put((weights, data.x.swapaxes(0, 1), *state, case.lengths()))
    sizes, bidirectional = (case.inputs, case.hidden, case.layers), case.directions == 2

    def forward(weights: jax.Array, *inputs: jax.Array) -> tuple:
        *x_and_state, lengths = inputs
        if platform == "gpu":
            return rnn.lstm(*x_and_state, weights, lengths, *sizes, 0.0, bidirectional)
        unpacked = rnn.unpack_lstm_weights(weights, *sizes, bidirectional)
        return rnn.lstm_ref(*x_and_state, *unpacked, lengths, *sizes, 0.0, bidirectional)

    def read_y(result: tuple) -> Arrays:
        return {"y": np.asarray(result[0]).swapaxes(0, 1)}

    def read_gradients(flat: jax.Array) -> Arrays:
        w_ih, w_hh, bias, _ = rnn.unpack_lstm_weights(np.asarray(flat), *sizes, bidirectional)
        return jax_trials.read_gradients(
            {
                name: {"kernel": w_ih[row].T, "recurrent_kernel": w_hh[row].T, "bias": bias[row]}
                for row, name in enumerate(data.params)
            }
        )

    if case.task == "inference":
        return jax_trials.jitted_trial(forward, *args, read=read_y)
    gradient = jax.grad(lambda *args: jax_trials.squared_sum(forward(*args)[0]))
    return jax_trials.jitted_trial(gradient, *args, read=read_gradients)
