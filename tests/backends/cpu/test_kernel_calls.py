"""The handlers check their own operands, and do only the work that is asked for."""

import jax
import numpy as np
import oracle
import pytest
from harness import FUSED_KINDS, assert_close, kernels_called, problem, sequence_function

from jseq._src.backends.cpu.backend import FORWARD, FORWARD_INT8
from jseq._src.backends.cpu.compiler.call import TARGET
from jseq._src.backends.cpu.compiler.program import FIRST_STREAM, STEP

pytestmark = pytest.mark.cpu
T, B, INPUTS, H = 5, 3, 4, 6


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


NOTHING = zeros(0)
OPERANDS = {
    "x": zeros(T, B, INPUTS), "mask": NOTHING, "resets": NOTHING, "h": NOTHING, "c": NOTHING,
    "kernel": zeros(INPUTS, 4 * H), "recurrent_kernel": zeros(H, 4 * H), "bias": NOTHING,
    "candidate_bias": NOTHING, "reset_h": NOTHING, "reset_c": NOTHING,
}  # fmt: skip
PACKED = {"kernel": zeros(4, 1, INPUTS, 16), "recurrent_kernel": zeros(4, 1, H, 16)}
RESULTS = {"y": zeros(T, B, H), "hn": zeros(1, B, H), "cn": zeros(1, B, H), "tape": NOTHING}
RESULTS["second tape"] = NOTHING


def call_forward(changes, cell="lstm", rank=0, directions=1, packed=False):
    operands, results = (
        [array for name in table if (array := changes.get(name, table[name])) is not None]
        for table in (OPERANDS, RESULTS)
    )
    types = [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in results]
    attributes = {"cell": cell, "rank": np.int32(rank), "directions": np.int32(directions)}
    return jax.block_until_ready(
        jax.ffi.ffi_call(FORWARD, types)(*operands, **attributes, reverse=False, packed=packed)
    )


def test_well_formed_operands_pass():
    assert_close(call_forward({}), list(RESULTS.values()))
    assert_close(call_forward(PACKED, packed=True), list(RESULTS.values()))


def test_the_int8_handler_checks_its_matrices_and_scales():
    columns, products = zeros(4, 1, 2, 16), zeros(2, 4, 1, 16)
    operands = OPERANDS | {
        "kernel": zeros(4, 1, 1, 16, 4, dtype="u1"),
        "recurrent_kernel": zeros(4, 1, 2, 16, 4, dtype="u1"),
        "columns": columns, "offsets": zeros(2, INPUTS), "products": products,
        "rows": zeros(INPUTS),
        "h columns": columns, "h offsets": zeros(2, H), "h products": products, "h rows": zeros(H),
    }  # fmt: skip
    types = [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in RESULTS.values()]
    attributes = {"cell": "lstm", "rank": np.int32(0), "directions": np.int32(1), "packed": True}

    def call(changes):
        arrays = (operands | changes).values()
        run = jax.ffi.ffi_call(FORWARD_INT8, types)
        return jax.block_until_ready(run(*arrays, **attributes, reverse=False))

    assert_close(call({}), list(RESULTS.values()))
    for changes, cause in [
        (PACKED, "kernel has the wrong"),
        ({"rows": zeros(INPUTS - 1)}, "scales has the wrong"),
        ({"offsets": zeros(1, INPUTS)}, "offsets has the wrong"),
        ({"h products": columns}, "products has the wrong"),
        ({"x": zeros(T, B, INPUTS, dtype="f2")}, "x is not float32"),
    ]:
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=f"jseq: .*{cause}"):
            call(changes)


@pytest.mark.parametrize(
    "changes, attributes, cause",
    [
        ({"x": zeros(T)}, {}, "too few axes"),
        ({"x": zeros(T, B, INPUTS, dtype="i4")}, {}, "x has the wrong"),
        ({"kernel": zeros(INPUTS - 1, 4 * H)}, {}, "kernel has the wrong"),
        ({"kernel": NOTHING}, {}, "kernel has the wrong"),
        ({"mask": zeros(B, T, dtype=bool)}, {}, "mask has the wrong"),
        ({"h": zeros(1, B - 1, H)}, {}, "h has the wrong"),
        ({"candidate_bias": zeros(H)}, {}, "candidate_bias has the wrong"),
        ({"reset_c": zeros(1, B, H)}, {}, "reset_c has the wrong"),
        ({"y": zeros(T - 1, B, H)}, {}, "y has the wrong"),
        ({"tape": zeros(T, B, 1, H, dtype="u4")}, {}, "tape has the wrong"),
        ({"tape": None}, {}, "wrong number"),
        ({"candidate_bias": None}, {}, "wrong"),
        ({}, {"packed": True}, "too few axes"),
        (PACKED | {"kernel": zeros(4, 1, INPUTS, 8)}, {"packed": True}, "kernel has the wrong"),
        ({"x": zeros(T, B, INPUTS, dtype="f2")}, {}, "y has the wrong"),
        ({"second tape": zeros(T, B, 4 * H, dtype="u4")}, {}, "tape has the wrong"),
        ({}, {"cell": "rnn"}, "no cell is named rnn"),
        ({}, {"rank": 1}, "too few axes"),
        ({}, {"rank": -1}, "too few axes"),
        ({}, {"directions": 3}, "directions"),
    ],
)
def test_a_malformed_call_is_an_exception(changes, attributes, cause):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=f"jseq: .*{cause}"):
        call_forward(changes, **attributes)


# The words of a program that copies array 0 to array 1 at each step.
PROGRAM = {
    "spaces": [0] * 5, "fixed": [0, 0], "streams": [2],
    "x": [H, H, True, False, False, 0, 0], "y": [H, H, True, True, True, 1, 0],
    "start and before": [0, 0], "each step": [1, False, 1],
    "copy": [0, H], "to": [FIRST_STREAM + 1, 0, False], "from": [FIRST_STREAM, 0, False],
    "later phases": [0, 0, 0], "outer products": [0],
}  # fmt: skip
X = np.ones((T, B, H), np.float32)


def call_program(words=(), x=X, y=X, mask=NOTHING, steps=T, rank=0, directions=1):
    program = np.array([n for part in (PROGRAM | dict(words)).values() for n in part], np.int64)
    call = jax.ffi.ffi_call(TARGET, jax.ShapeDtypeStruct(y.shape, y.dtype))
    return call(
        mask, NOTHING, x, rank=np.int32(rank), directions=np.int32(directions), reverse=False,
        steps=np.int64(steps), rows=np.int64(B), unwind=False, first=program, second=program[:1],
    ).block_until_ready()  # fmt: skip


def test_a_well_formed_program_runs():
    mask = np.eye(T, B, dtype=bool)
    assert_close(call_program(mask=mask), X * mask[..., None])


@pytest.mark.parametrize(
    "changes, cause",
    [
        ({"words": {"outer products": []}}, "cut short"),
        ({"words": {"outer products": [0, 0]}}, "after its end"),
        ({"words": {"copy": [1000, H]}}, "out of range"),
        ({"words": {"copy": [0, H + 1]}}, "overruns a row"),
        ({"words": {"from": [STEP, 0, False]}}, "overruns a row"),
        ({"words": {"to": [FIRST_STREAM, 0, False]}}, "may only read"),
        ({"words": {"y": [H, H, True, True, True, 0, 0]}}, "writes to an operand"),
        ({"words": {"y": [H, H, True, True, True, 2, 0]}}, "an array that the call lacks"),
        ({"x": X[1:]}, "overruns an array"),
        ({"y": X[1:]}, "overruns an array"),
        ({"x": X.astype("f2")}, "another dtype"),
        ({"x": X.astype("i2")}, "wrong shape or dtype"),
        ({"mask": zeros(T, B + 1, dtype=bool)}, "mask or resets has the wrong"),
        ({"steps": 0}, "steps or rows"),
        ({"rank": 4}, "too few axes"),
        ({"directions": 2}, "cut short"),
    ],
)
def test_a_malformed_program_or_array_is_an_exception(changes, cause):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=f"jseq: .*{cause}"):
        call_program(**changes)


@pytest.mark.parametrize("kind", FUSED_KINDS)
def test_y_is_not_made_when_only_the_state_is_used(kind):
    args, lengths = problem(kind, 500, 3, 4, 40, bidirectional=True), np.array([500, 0, 7])
    function = sequence_function(kind, "native", lengths=lengths)
    compiled = jax.jit(lambda *args: function(*args)[1]).lower(*args).compile()
    y, state = oracle.run(kind, *args, lengths=lengths)
    assert_close(compiled(*args), state)
    assert compiled.memory_analysis().temp_size_in_bytes < y.size


def test_one_small_streamed_step_is_left_to_xla_unless_the_kernel_is_named():
    args = problem("lstm", 1, 1)
    assert not kernels_called(sequence_function("lstm"), *args)
    assert kernels_called(sequence_function("lstm", "native"), *args) == {"forward"}
    assert kernels_called(sequence_function("lstm"), *problem("lstm", 1, 2)) == {"forward"}
