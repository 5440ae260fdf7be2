"""Bad input gets jseq's own ValueError or TypeError, which names the argument and the mistake."""

import re
import traceback
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import KINDS, problem

import jseq

T, B, INPUTS, H = 5, 3, 4, 6
PARAMS, X, STATE = problem("lstm", T, B, INPUTS, H, layers=2)
CELL, KEY = PARAMS["l0"], jax.random.key(0)
GRU, RNN = problem("gru")[0], problem("rnn")[0]
TRUE = np.ones((T, B), bool)


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


def shape(*sizes):
    """Matches a shape, with either kind of bracket."""
    return r"[(\[]" + ", ?".join(map(str, sizes)) + r",?[)\]]"


def assert_refused(call, *patterns, error=(ValueError, TypeError)):
    with pytest.raises(error) as caught:
        call()
    message = str(caught.value)
    raised_in = Path(traceback.extract_tb(caught.tb)[-1].filename)
    assert raised_in.is_relative_to(Path(jseq.__file__).parent), message
    assert not isinstance(caught.value, jax.errors.JAXTypeError), message
    for pattern in patterns:
        assert re.search(pattern, message), f"{pattern!r} is not in: {message}"


def cases(table):
    return pytest.mark.parametrize("case", table.values(), ids=table)


def without(mapping, key):
    return {name: value for name, value in mapping.items() if name != key}


def with_leaves(**leaves):
    return {"params": PARAMS | {"l0": CELL | leaves}}


BAD_ARGUMENTS = {
    "token ids": ({"x": zeros(T, B, dtype=int)}, r"\bx\b", "token|[eE]mbed"),
    "integer features": ({"x": X.astype(np.int32)}, r"\bx\b", "int32"),
    "complex x": ({"x": X.astype(np.complex64)}, r"\bx\b", "complex"),
    "x of rank 1": ({"x": X[0, 0]}, r"\bx\b", shape(4)),
    "x is None": ({"x": None}, r"\bx\b"),
    "x too wide": ({"x": zeros(T, B, 7)}, r"\bx\b", r"\b7\b", r"\b4\b"),
    "Flax carry": ({"state": (zeros(B, H), zeros(B, H))}, "state", "Flax", shape(2, B, H)),
    "state of one row": ({"state": (zeros(2, 1, H),) * 2}, shape(2, 1, H), shape(2, B, H)),
    "state of more rows": ({"state": (zeros(2, 4, H),) * 2}, shape(2, 4, H), shape(2, B, H)),
    "state of one layer": ({"state": (zeros(1, B, H),) * 2}, shape(1, B, H), shape(2, B, H)),
    "narrow c": ({"state": (STATE[0], zeros(2, B, 1))}, shape(2, B, 1), shape(2, B, H)),
    "h without c": ({"state": STATE[0]}, "state", r"\(h, c\)"),
    "three states": ({"state": (*STATE, STATE[0])}, "state"),
    "c is None": ({"state": (STATE[0], None)}, "state"),
    "integer state": ({"state": (zeros(2, B, H, dtype="i4"),) * 2}, "state", "int32"),
    "reset h without c": ({"reset_state": zeros(2, H)}, "reset_state", r"\(h, c\)"),
    "reset state by row": ({"reset_state": STATE}, "reset_state", shape(2, H), "no batch axes"),
    "reset state of a cell": ({"reset_state": (zeros(H),) * 2}, shape(2, H), "axis of layers"),
    "integer reset state": ({"reset_state": (zeros(2, H, dtype="i4"),) * 2}, "reset_state", "int"),
    "one length": ({"lengths": [2]}, "lengths", shape(1), shape(B)),
    "scalar length": ({"lengths": 2}, "lengths", shape(B)),
    "length T + 1": ({"lengths": [0, 0, 6]}, "lengths", r"\b2\b", r"\b6\b", r"\b5\b"),
    "length -1": ({"lengths": jnp.array([0, 0, -1])}, "lengths", r"\b2\b", "-1"),
    "length 2**32 + 1": ({"lengths": np.array([2**32 + 1, 0, 0])}, "lengths", "4294967297"),
    "batch-major mask": ({"mask": TRUE.T}, "mask", shape(B, T), shape(T, B), "batch_first"),
    "batch-major resets": ({"resets": TRUE.T}, "resets", shape(B, T), shape(T, B), "batch_first"),
    "time-major mask": ({"x": X.swapaxes(0, 1), "batch_first": True, "mask": TRUE}, shape(B, T)),
    "mask to broadcast": ({"mask": TRUE[:, :1]}, "mask", shape(T, 1), shape(T, B)),
    "mask with features": ({"mask": TRUE[..., None]}, "mask", shape(T, B, 1)),
    "additive mask": ({"mask": zeros(T, B) - np.inf}, "mask", "0s and 1s", "-inf"),
    "NaN mask": ({"mask": zeros(T, B) + np.nan}, "mask", "0s and 1s", "nan"),
    "complex mask": ({"mask": zeros(T, B, dtype="c8")}, "mask", "0s and 1s", "complex64"),
    "episode numbers as resets": ({"resets": jnp.full((T, B), 2)}, "resets", "0s and 1s", "2"),
    "dropout without key": ({"dropout": 0.5}, "dropout", "key"),
    "recurrent_dropout without key": ({"recurrent_dropout": 0.5}, "recurrent_dropout", "key"),
    "dropout=True": ({"dropout": True, "key": KEY}, "dropout", "True"),
    "recurrent_dropout=True": ({"recurrent_dropout": True, "key": KEY}, "recurrent_dropout"),
    "dropout above 1": ({"dropout": 1.5, "key": KEY}, "dropout", "1.5"),
    "negative dropout": ({"dropout": -0.1, "key": KEY}, "dropout", "-0.1"),
    "NaN dropout": ({"dropout": float("nan"), "key": KEY}, "dropout", "nan"),
    "a seed as key": ({"dropout": 0.5, "key": 0}, "key"),
    "several keys": ({"dropout": 0.5, "key": jax.random.split(KEY, 3)}, "key"),
    "activation by name": ({"activation": "relu"}, "activation", "relu"),
    "gate_activation is None": ({"gate_activation": None}, "gate_activation"),
    "unknown implementation": ({"implementation": "fast"}, "implementation", "fast", "xla"),
    "unknown precision": ({"precision": "fine"}, "precision", "fine"),
    "batch_first as text": ({"batch_first": "False"}, "batch_first"),
    "GRU parameters": ({"params": GRU}, "GRU|gru"),
    "RNN parameters": ({"params": RNN}, "RNN|rnn"),
    "a cell as params": ({"params": CELL}, "params", "l0"),
    "Flax variables": ({"params": {"params": PARAMS}}, "params", "l0"),
    "params as a list": ({"params": [CELL]}, "params", "list"),
    "params and x swapped": ({"params": X, "x": PARAMS}, r"params|\bx\b"),
    "no cells": ({"params": {}}, "params", "l0"),
    "unknown cell": ({"params": PARAMS | {"head": CELL}}, "head"),
    "a layer missing": ({"params": {"l0": CELL, "l2": PARAMS["l1"]}}, "l1|l2"),
    "a direction missing": ({"params": PARAMS | {"l0_reverse": CELL}}, "l1_reverse"),
    "layers that do not chain": ({"params": {"l0": CELL, "l1": CELL}}, "l1", "kernel"),
    "unknown leaf": (with_leaves(bais=CELL["bias"]), "bais"),
    "a GRU's leaf": (with_leaves(candidate_bias=zeros(H)), "candidate_bias"),
    "leaf missing": ({"params": {"l0": without(CELL, "recurrent_kernel")}}, "recurrent_kernel"),
    "bias is None": (with_leaves(bias=None), "bias"),
    "short bias": (with_leaves(bias=zeros(H)), "bias", shape(H), shape(4 * H)),
    "transposed kernel": (with_leaves(kernel=CELL["kernel"].T), "kernel", shape(4 * H, INPUTS)),
    "flat recurrent_kernel": (with_leaves(recurrent_kernel=zeros(144)), "recurrent_kernel"),
    "integer kernel": (with_leaves(kernel=zeros(INPUTS, 4 * H, dtype="i1")), "kernel", "int8"),
    "flat peephole": (with_leaves(peephole=zeros(3 * H)), "peephole", shape(3, H)),
    "projection that does not fit": (with_leaves(projection=zeros(H, 2)), "projection|recurrent"),
}


@cases(BAD_ARGUMENTS)
@pytest.mark.parametrize("implementation", [None, "xla", "native"])
def test_lstm_refuses(case, implementation):
    changes, *patterns = case
    arguments = {"params": PARAMS, "x": X, "implementation": implementation} | changes
    assert_refused(partial(jseq.lstm, **arguments), *patterns)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("lengths", [[5.0, 2.0, 1.0], np.ones(B, bool), jnp.ones(B)])
def test_float_or_boolean_lengths_are_a_type_error(kind, lengths):
    call = partial(getattr(jseq, kind), *problem(kind))
    for function in (call, jax.jit(call)):
        assert_refused(partial(function, lengths=lengths), "lengths", error=TypeError)


def test_closed_over_lengths_are_concrete_under_jit():
    call = jax.jit(partial(jseq.lstm, lengths=np.array([0, 6, 0])))
    assert_refused(partial(call, PARAMS, X), "lengths", r"\b6\b", error=ValueError)


@pytest.mark.parametrize(
    "option, value", [("batch_first", False), ("reverse", True), ("reset_after", True)]
)
def test_a_traced_option_mentions_static_argnames(option, value):
    call = partial(jax.jit(jseq.gru), GRU, X, **{option: value})
    assert_refused(call, option, "static_argnames")


@pytest.mark.parametrize("option", ["dropout", "recurrent_dropout"])
def test_a_traced_rate_is_one_number_and_needs_a_key(option):
    call = partial(jax.jit(jseq.lstm), PARAMS, X)
    assert_refused(partial(call, **{option: 0.0}), option, "traced", "key")
    assert_refused(partial(call, key=KEY, **{option: zeros(2)}), option, shape(2))
    assert_refused(partial(call, key=KEY, **{option: True}), option, "bool")


def unroll(step=jseq.lstm_step, params=PARAMS, x=X, state=STATE, **options):
    return partial(jseq.unroll, step, params, x, state, **options)


ROW = STATE[0][0]
BAD_CALLS = {
    "gru on LSTM parameters": (lambda: jseq.gru(PARAMS, X), "LSTM|lstm"),
    "rnn on GRU parameters": (lambda: jseq.rnn(GRU, X), "GRU|gru"),
    "gru with (h, c)": (lambda: jseq.gru(GRU, X, STATE), "state"),
    "gru with a Flax carry": (lambda: jseq.gru(GRU, X, ROW), "state", "Flax", shape(1, B, H)),
    "bias without candidate_bias": (
        lambda: jseq.gru({"l0": without(GRU["l0"], "candidate_bias")}, X),
        "candidate_bias",
    ),
    "candidate_bias without bias": (
        lambda: jseq.gru({"l0": without(GRU["l0"], "bias")}, X),
        "bias",
    ),
    "step on the whole tree": (lambda: jseq.lstm_step(PARAMS, X[0], (ROW, ROW)), "cell", "l0"),
    "step on a stacked state": (lambda: jseq.lstm_step(CELL, X[0], STATE), shape(B, H)),
    "step on one row of state": (lambda: jseq.gru_step(GRU["l0"], X[0], ROW[:1]), shape(1, H)),
    "step without c": (lambda: jseq.lstm_step(CELL, X[0], ROW), r"\(h, c\)"),
    "step on a wide x": (lambda: jseq.rnn_step(RNN["l0"], ROW, ROW), r"\bx\b", r"\b4\b"),
    "step on token ids": (lambda: jseq.rnn_step(RNN["l0"], zeros(B, dtype=int), ROW), r"\bx\b"),
    "step of another kind": (lambda: jseq.gru_step(CELL, X[0], ROW), "LSTM|lstm"),
    "step with a bias for other rows": (
        lambda: jseq.lstm_step(CELL | {"bias": zeros(2, 4 * H)}, X[0], (ROW, ROW)),
        "bias",
    ),
    "gates on a narrow h": (lambda: jseq.lstm_gates(CELL, X[0], ROW[:, :2]), shape(B, H)),
    "zero_state of a cell": (lambda: jseq.zero_state(CELL), "params"),
    "zero_state of -1 rows": (lambda: jseq.zero_state(PARAMS, (-1,)), "batch_shape"),
    "no hidden units": (lambda: jseq.init_lstm(KEY, 4, 0), "hidden_size", "0"),
    "negative input_size": (lambda: jseq.init_gru(KEY, -4, 6), "input_size", "-4"),
    "fractional size": (lambda: jseq.init_rnn(KEY, 4, 6.5), "hidden_size", "6.5"),
    "no layers": (lambda: jseq.init_lstm(KEY, 4, 6, num_layers=0), "num_layers"),
    "negative proj_size": (lambda: jseq.init_lstm(KEY, 4, 6, proj_size=-1), "proj_size"),
    "integer dtype": (lambda: jseq.init_lstm(KEY, 4, 6, dtype=jnp.int32), "dtype", "int32"),
    "a seed as key": (lambda: jseq.init_lstm(0, 4, 6), "key"),
    "a factory as initialiser": (
        lambda: jseq.init_gru(KEY, 4, 6, kernel_init=jax.nn.initializers.glorot_uniform),
        "kernel_init",
    ),
    "a number as bias_init": (lambda: jseq.init_lstm(KEY, 4, 6, bias_init=0.1), "bias_init"),
    "traced size": (lambda: jax.jit(jseq.init_lstm)(KEY, 4, 6), "static_argnames"),
    "init_stack with no layers": (
        lambda: jseq.init_stack(min, KEY, 4, 6, num_layers=0),
        "num_layers",
    ),
    "unroll without a step": (unroll(step=None), "step"),
    "unroll on a bare cell": (unroll(params=CELL), "params", "l0"),
    "unroll with a Flax carry": (unroll(state=(ROW, ROW)), "state", shape(B, H)),
    "unroll with one row of state": (unroll(state=(zeros(2, 1, H),) * 2), "state", shape(2, 1, H)),
    "unroll with neither state": (unroll(state=None), "state", "reset_state"),
    "unroll with reset_state by row": (unroll(reset_state=STATE), r"reset_state\[0\]", shape(2, H)),
    "unroll with reset_state of a cell": (unroll(state=None, reset_state=zeros(H)), r"L\*D = 2"),
    "unroll with half a reset_state": (unroll(reset_state=zeros(2, H)), "reset_state", "tree"),
    "unroll with integer reset_state": (
        unroll(reset_state=(None, zeros(2, H, dtype="i4"))),
        r"reset_state\[1\]",
        "int32",
    ),
    "unroll with one length": (unroll(lengths=[2]), "lengths", shape(1), shape(B)),
    "unroll with a batch-major mask": (unroll(mask=TRUE.T), "mask", "batch_first"),
    "unroll with dropout and no key": (unroll(dropout=0.5), "dropout", "key"),
    "unroll of a tree through layers": (unroll(x={"a": X, "b": X}), r"\bx\b", "layer"),
    "unroll of unequal inputs": (
        unroll(params={"l0": CELL}, x=(X, X[:2]), state=zeros(1, B, H)),
        r"\bx\b",
    ),
    "a step that returns only y": (unroll(step=lambda cell, x, state: x), "step"),
    "a step that drops a state": (
        unroll(step=lambda cell, x, state: (x, state[0])),
        "step",
        "state",
    ),
    "a step that narrows its state": (
        unroll(step=lambda cell, x, state: (x, (state[0][:, :1], state[1])), mask=TRUE),
        "state",
    ),
}


@cases(BAD_CALLS)
def test_other_functions_refuse(case):
    assert_refused(*case)


def swapped(array):
    return array.astype(array.dtype.newbyteorder())


STATE = (zeros(2, B, H),) * 2
ONE_STATE = (zeros(B, H),) * 2
BYTE_ORDER_CALLS = {
    "x": lambda f: jseq.lstm(PARAMS, f(X)),
    "state": lambda f: jseq.lstm(PARAMS, X, (STATE[0], f(STATE[1]))),
    "params": lambda f: jseq.lstm(PARAMS | {"l0": CELL | {"bias": f(CELL["bias"])}}, X),
    "step": lambda f: jseq.lstm_step(CELL, f(X[0]), ONE_STATE),
    "gates": lambda f: jseq.lstm_gates(CELL, X[0], f(ONE_STATE[0])),
    "prepare": lambda f: jseq.prepare(jax.tree.map(f, PARAMS)),
    "unroll's x": lambda f: jseq.unroll(jseq.lstm_step, PARAMS, f(X), STATE),
    "unroll's state": lambda f: jseq.unroll(jseq.lstm_step, PARAMS, X, tuple(map(f, STATE))),
    "unroll's params": lambda f: jseq.unroll(jseq.lstm_step, jax.tree.map(f, PARAMS), X, STATE),
    "reverse_sequence": lambda f: jseq.reverse_sequence(f(X), [1, 2, 3], seq_axis=0, batch_axis=1),
    "layer": lambda f: jseq.nnx.LSTM.from_params(PARAMS, batch_first=False, dtype="f2")(f(X)),
}


@pytest.mark.parametrize("name", BYTE_ORDER_CALLS)
def test_the_other_byte_order_is_refused(name):
    """JAX itself misreads it, but only once a program for the usual order has been compiled."""
    BYTE_ORDER_CALLS[name](lambda array: array)
    assert_refused(partial(BYTE_ORDER_CALLS[name], swapped), "byte order", "astype")
