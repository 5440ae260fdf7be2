"""The recurrent cells in plain float64 NumPy: one row, one episode and one step at a time.

Nothing here uses jseq's code. Masks and resets are not arithmetic: a row's real steps are cut
into episodes, and each episode runs alone. Every function is analytic and accepts complex input,
so `derivative` differentiates any of them, `gradients` included, to machine precision.
"""

import numpy as np
from jax import tree

GATES = {"lstm": 4, "gru": 3, "rnn": 1}


def sigmoid(x):
    return 0.5 + 0.5 * np.tanh(0.5 * x)


def widen(arrays):
    """The same tree in float64, or in complex128 where it is complex."""
    return tree.map(lambda a: np.asarray(a, complex if np.iscomplexobj(a) else float), arrays)


def lstm_gates(cell, x, h):
    return np.split(x @ cell["kernel"] + h @ cell["recurrent_kernel"] + cell.get("bias", 0), 4, -1)


def lstm_step(cell, x, state, activation=np.tanh, gate_activation=sigmoid, keep=1):
    h, c = state
    i, f, g, o = lstm_gates(cell, x, keep * h)
    peep_i, peep_f, peep_o = cell.get("peephole", (0, 0, 0))
    c = gate_activation(f + peep_f * c) * c + gate_activation(i + peep_i * c) * activation(g)
    h = gate_activation(o + peep_o * c) * activation(c)
    if "projection" in cell:
        h = h @ cell["projection"]
    return h, (h, c)


def gru_step(cell, x, h, activation=np.tanh, gate_activation=sigmoid, reset_after=True, keep=1):
    x_r, x_z, x_n = np.split(x @ cell["kernel"] + cell.get("bias", 0), 3, -1)
    u_r, u_z, u_n = np.split(cell["recurrent_kernel"], 3, -1)
    seen, candidate_bias = keep * h, cell.get("candidate_bias", 0)
    r, z = gate_activation(x_r + seen @ u_r), gate_activation(x_z + seen @ u_z)
    if reset_after:
        n = activation(x_n + r * (seen @ u_n + candidate_bias))
    else:
        n = activation(x_n + (r * seen) @ u_n + candidate_bias)
    h = (1 - z) * n + z * h
    return h, h


def rnn_step(cell, x, h, activation=np.tanh, keep=1):
    h = activation(x @ cell["kernel"] + (keep * h) @ cell["recurrent_kernel"] + cell.get("bias", 0))
    return h, h


STEPS = {"lstm": lstm_step, "gru": gru_step, "rnn": rnn_step}


def layers_of(params):
    """For each layer, its cells as (row of the state, name)."""
    suffixes = ("", "_reverse") if "l0_reverse" in params else ("",)
    return [
        [(layer * len(suffixes) + d, f"l{layer}{suffix}") for d, suffix in enumerate(suffixes)]
        for layer in range(len(params) // len(suffixes))
    ]


def zero_state(kind, params, batch_shape):
    width, gate_units = params["l0"]["recurrent_kernel"].shape
    h = np.zeros((len(params), *batch_shape, width))
    return (h, np.zeros((len(params), *batch_shape, gate_units // 4))) if kind == "lstm" else h


def episodes(real, resets, backwards=False):
    """One row's episodes, as lists of times, in the order in which they run.

    The passed state starts the first, and the last gives the final state. The list opens with an
    empty episode when the first real step is flagged: the passed state ends there.
    """
    found = [[]]
    for t in np.flatnonzero(real):
        if resets[t]:
            found.append([])
        found[-1].append(t)
    if backwards:
        return [times[::-1] for times in found[::-1] if times] or [[]]
    return found


def _flags(shape, lengths, mask, resets):
    real = np.ones(shape, bool) if mask is None else np.array(mask)
    if lengths is not None:
        real &= np.arange(shape[0]).reshape(-1, *[1] * (len(shape) - 1)) < np.asarray(lengths)
    return real, np.zeros(shape, bool) if resets is None else np.asarray(resets)


def _at(arrays, *index):
    if isinstance(arrays, np.ndarray):
        return arrays[index]
    return tree.map(lambda a: a[index], arrays)


def _store(arrays, index, values):
    for array, value in zip(tree.leaves(arrays), tree.leaves(values), strict=True):
        array[index] = value


def _zeros(arrays, dtype=None):
    return tree.map(lambda a: np.zeros(a.shape, dtype or a.dtype), arrays)


def _forward(step, params, x, state, real, resets, reverse, reset_state=None):
    """Returns y, the final state, and each layer's input with each step's incoming state."""
    dtype = np.result_type(*tree.leaves((params, x, state, reset_state)))
    final, tape = _zeros(state, dtype), []
    for layer in layers_of(params):
        halves, incoming = [], {}
        for index, name in layer:
            trial, _ = step(
                params[name], np.zeros(x.shape[-1]), _at(state, index, *[0] * (x.ndim - 2))
            )
            y = np.zeros(x.shape[:-1] + trial.shape, dtype)
            backwards = reverse or name.endswith("_reverse")
            for row in np.ndindex(x.shape[1:-1]):
                column = (slice(None), *row)
                carry = _at(state, index, *row)
                for number, times in enumerate(episodes(real[column], resets[column], backwards)):
                    if number:
                        carry = _zeros(carry) if reset_state is None else _at(reset_state, index)
                    for t in times:
                        incoming[name, t, *row] = carry
                        y[t, *row], carry = step(params[name], x[t, *row], carry)
                _store(final, (index, *row), carry)
            halves.append(y)
        tape.append((x, incoming))
        x = np.concatenate(halves, -1)
    return x, final, tape


def run(
    kind, params, x, state=None, *,
    lengths=None, mask=None, resets=None, reset_state=None, batch_first=False, reverse=False,
    **cell_options,
):  # fmt: skip
    """What `jseq.lstm`, `gru` or `rnn` must return. `kind` is that name, or a NumPy step."""
    params, x, state, reset_state = widen((params, x, state, reset_state))
    if batch_first:
        x = np.moveaxis(x, -2, 0)
        mask, resets = (None if a is None else np.moveaxis(a, -1, 0) for a in (mask, resets))
    if state is None and reset_state is not None:
        state = reset_state
        for size in x.shape[-2:0:-1]:
            state = tree.map(lambda a, size=size: a[:, None].repeat(size, 1), state)
    if state is None:
        state = zero_state(kind, params, x.shape[1:-1])

    def step(cell, x, carry):
        return STEPS.get(kind, kind)(cell, x, carry, **cell_options)

    flags = _flags(x.shape[:-1], lengths, mask, resets)
    y, final, _ = _forward(step, params, x, state, *flags, reverse, reset_state)
    return np.moveaxis(y, 0, -2) if batch_first else y, final


def _lstm_step_back(cell, x, state, dy, dstate):
    """Cotangents of the input product, the recurrent product and the incoming state."""
    (h, c), dh, dc = state, dstate[0] + dy, dstate[1]
    i, f, g, o = lstm_gates(cell, x, h)
    i, f, g, o = sigmoid(i), sigmoid(f), np.tanh(g), sigmoid(o)
    squashed = np.tanh(f * c + i * g)
    dc = dc + dh * o * (1 - squashed**2)
    dgates = np.concatenate(
        [
            dc * g * i * (1 - i),
            dc * c * f * (1 - f),
            dc * i * (1 - g**2),
            dh * squashed * o * (1 - o),
        ]
    )
    return dgates, dgates, (cell["recurrent_kernel"] @ dgates, dc * f)


def _gru_step_back(cell, x, h, dy, dh):
    dh = dh + dy
    x_r, x_z, x_n = np.split(x @ cell["kernel"] + cell.get("bias", 0), 3)
    h_r, h_z, h_n = np.split(h @ cell["recurrent_kernel"], 3)
    h_n = h_n + cell.get("candidate_bias", 0)
    r, z = sigmoid(x_r + h_r), sigmoid(x_z + h_z)
    n = np.tanh(x_n + r * h_n)
    dn = dh * (1 - z) * (1 - n**2)
    dr, dz = dn * h_n * r * (1 - r), dh * (h - n) * z * (1 - z)
    drecurrent = np.concatenate([dr, dz, dn * r])
    return np.concatenate([dr, dz, dn]), drecurrent, cell["recurrent_kernel"] @ drecurrent + dh * z


def gradients(
    kind, params, x, state, cotangents, *, lengths=None, mask=None, resets=None, reverse=False
):
    """Pulls the cotangents of `(y, state)` back to `(params, x, state)`.

    For the cells that the kernel serves, the plain LSTM and the `reset_after` GRU, on `[T, B, I]`.
    """
    params, x, state, (dy, dfinal) = everything = widen((params, x, state, cotangents))
    dtype = np.result_type(*tree.leaves(everything))
    real, resets = _flags(x.shape[:-1], lengths, mask, resets)
    _, _, tape = _forward(STEPS[kind], params, x, state, real, resets, reverse)
    step_back = {"lstm": _lstm_step_back, "gru": _gru_step_back}[kind]
    dparams, dstate = {}, _zeros(state, dtype)
    for layer, (x, incoming) in zip(layers_of(params)[::-1], tape[::-1], strict=True):
        dx = 0
        for (index, name), dy_half in zip(layer, np.split(dy, len(layer), -1), strict=True):
            cell, backwards = params[name], reverse or name.endswith("_reverse")
            width, gate_units = cell["recurrent_kernel"].shape
            h = np.zeros((*real.shape, width), dtype)
            dinput, drecurrent = np.zeros((2, *real.shape, gate_units), dtype)
            for b in range(x.shape[1]):
                dcarry = _at(dfinal, index, b)
                for number, times in enumerate(episodes(real[:, b], resets[:, b], backwards)[::-1]):
                    if number:
                        dcarry = _zeros(dcarry)
                    for t in times[::-1]:
                        carry = incoming[name, t, b]
                        h[t, b] = carry[0] if kind == "lstm" else carry
                        dinput[t, b], drecurrent[t, b], dcarry = step_back(
                            cell, x[t, b], carry, dy_half[t, b], dcarry
                        )
                _store(dstate, (index, b), dcarry)
            every_leaf = {
                "kernel": x[real].T @ dinput[real],
                "recurrent_kernel": h[real].T @ drecurrent[real],
                "bias": dinput[real].sum(0),
                "candidate_bias": drecurrent[real].sum(0)[-width:],
            }
            dparams[name] = {leaf: every_leaf[leaf] for leaf in cell}
            dx = dx + dinput @ cell["kernel"].T
        dy = dx
    return dparams, dy, dstate


def derivative(function, point, direction):
    """The derivative of a NumPy `function(*point)` along `direction`, by a complex step."""
    tiny = 1e-30
    moved = tree.map(lambda p, d: p + 1j * tiny * d, widen(point), widen(direction))
    return tree.map(lambda a: np.imag(a) / tiny, function(*moved))


def dot(left, right):
    """The inner product of two trees of arrays, NumPy's or JAX's."""
    return sum(tree.leaves(tree.map(lambda a, b: (a * b).sum(), left, right)))
