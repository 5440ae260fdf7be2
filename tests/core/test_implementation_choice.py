"""Which implementation runs."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from harness import (
    FUSED_KINDS,
    KINDS,
    assert_close,
    kernels_called,
    problem,
    random_flags,
    run_python,
    sequence_function,
)

import jseq
from jseq._src.fused import library

both_kinds = pytest.mark.parametrize("kind", FUSED_KINDS)


def gradient_of(function):
    return jax.grad(lambda *args: function(*args)[0].astype(jnp.float32).sum(), (0, 1, 2))


@pytest.mark.kernel
def test_the_kernel_is_loaded():
    assert library.load().symbols, library.load().missing


@pytest.mark.cpu
@both_kinds
@pytest.mark.parametrize("implementation", [None, "native"])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_values_and_gradients_run_on_the_kernel(kind, implementation, dtype):
    args = jax.tree.map(lambda a: a.astype(dtype), problem(kind, layers=2, bidirectional=True))
    options = random_flags(args[1]) | {"dropout": 0.1, "key": jax.random.key(0)}
    function = sequence_function(kind, implementation, lengths=[5, 0, 2], **options)
    assert kernels_called(function, *args) == {"forward"}
    assert kernels_called(gradient_of(function), *args) == {"forward", "backward"}


@both_kinds
def test_the_scan_never_calls_the_kernel(kind):
    assert not kernels_called(gradient_of(sequence_function(kind, "xla")), *problem(kind))


@pytest.mark.cpu
@both_kinds
def test_inference_saves_nothing_for_the_backward_pass(kind):
    args = problem(kind, 1000, 2, 8, 16)
    compiled = jax.jit(sequence_function(kind, "native")).lower(*args).compile()
    memory = compiled.memory_analysis()
    assert memory.temp_size_in_bytes < memory.output_size_in_bytes / 2


@pytest.mark.cpu
@pytest.mark.parametrize(
    "kind, structure, options, reason",
    [
        ("lstm", {"projection": 2}, {}, "projection"),
        ("lstm", {"peepholes": True}, {}, "peephole"),
        ("lstm", {}, {"activation": jax.nn.relu}, "activation"),
        ("gru", {}, {"gate_activation": jax.nn.hard_sigmoid}, "activation"),
        ("gru", {}, {"reset_after": False}, "reset_after"),
        ("gru", {}, {"recurrent_dropout": 0.5, "key": jax.random.key(0)}, "recurrent_dropout"),
        ("rnn", {}, {}, "(?i)rnn"),
    ],
)
def test_the_named_kernel_says_what_it_cannot_do(kind, structure, options, reason):
    with pytest.raises(NotImplementedError, match=reason):
        sequence_function(kind, "native")(*problem(kind, **structure), **options)


@pytest.mark.cpu
def test_the_named_kernel_refuses_float64():
    params, x, _ = problem("lstm")
    with jax.enable_x64(), pytest.raises(NotImplementedError, match="float64"):
        jseq.lstm(params, x.astype(np.float64), implementation="native")


@pytest.mark.parametrize("kind", KINDS)
def test_a_second_eager_call_compiles_nothing(kind, caplog):
    function = getattr(jseq, kind)
    function(*problem(kind), lengths=[5, 0, 2])
    with jax.log_compiles():
        function(*problem(kind, seed=1), lengths=[1, 2, 3])
    assert "Compiling" not in caplog.text


@both_kinds
def test_without_jit_for_debugging(kind):
    args = problem(kind, 2)
    with jax.disable_jit():
        outputs = getattr(jseq, kind)(*args, lengths=[2, 0, 1])
    assert_close(outputs, oracle.run(kind, *args, lengths=[2, 0, 1]))


@pytest.mark.cpu
def test_the_instruction_set_can_be_forced_and_is_reported():
    report = run_python("-m", "jseq", JSEQ_ISA="baseline")
    assert "baseline" in report
    assert jax.__version__ in report
