"""Which implementation runs."""

import copy
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import (
    FUSED_KINDS,
    KINDS,
    compilations,
    kernels_called,
    problem,
    random_flags,
    run_python,
    sequence_function,
)

import jseq
from jseq._src.backends import library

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
def test_the_named_kernel_refuses_float64():
    params, x, _ = problem("lstm")
    with jax.enable_x64(), pytest.raises(NotImplementedError, match="float64"):
        jseq.lstm(params, x.astype(np.float64), implementation="native")


@pytest.mark.parametrize("kind", KINDS)
def test_a_second_eager_call_compiles_nothing(kind):
    function, sizes = getattr(jseq, kind), (5, 3, 4, 13)
    with compilations() as first:
        function(*problem(kind, *sizes), lengths=[5, 0, 2])
    with compilations() as second:
        function(*problem(kind, *sizes, seed=1), lengths=[1, 2, 3])
    assert first and not second


@pytest.mark.cpu
@pytest.mark.parametrize(
    "activation, gate_activation, kernels",
    [
        (copy.deepcopy(jnp.tanh), copy.deepcopy(jax.nn.sigmoid), {"forward"}),
        (lambda v: jnp.tanh(v), jax.lax.logistic, {"forward"}),
        (lambda v: jnp.tanh(jnp.clip(v, -20, 20)), jax.nn.sigmoid, {"interpret"}),
        (lambda v: v + jax.lax.stop_gradient(jnp.tanh(v) - v), jax.nn.sigmoid, {"interpret"}),
        (lambda v: jnp.tanh(v) if v.shape[-1] != 6 else v, jax.nn.sigmoid, {"interpret"}),
    ],
)
def test_activations_are_known_by_what_they_compute(activation, gate_activation, kernels):
    function = sequence_function(
        "lstm", "native", activation=activation, gate_activation=gate_activation
    )
    assert kernels_called(function, *problem("lstm")) == kernels


REFUSED_BY_XLA = """
import ctypes, sys, warnings
real = ctypes.CDLL
ctypes.CDLL = lambda path, *a, **k: real(sys.argv[1] if "libjseq" in str(path) else path, *a, **k)
import harness, jseq, oracle

args = harness.problem("lstm")
with warnings.catch_warnings(record=True) as caught:
    harness.assert_close(jseq.lstm(*args), oracle.run("lstm", *args))
print(*(f"{warning.filename}: {warning.message}" for warning in caught))
"""
FROM_THE_FUTURE = """
#include "xla/ffi/api/c_api.h"
extern "C" XLA_FFI_Error* jseq_forward(XLA_FFI_CallFrame* frame) {
  auto* asked = reinterpret_cast<XLA_FFI_Metadata_Extension*>(frame->extension_start);
  asked->metadata->api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, 0, 999};
  return nullptr;
}
"""


def test_a_kernel_that_xla_refuses_gives_a_warning_and_the_scan(tmp_path):
    command = ["c++", "-shared", "-fPIC", f"-I{jax.ffi.include_dir()}", "-xc++", "-", "-o"]
    subprocess.run([*command, tmp_path / "new.so"], input=FROM_THE_FUTURE, text=True, check=True)
    output = run_python("-c", REFUSED_BY_XLA, tmp_path / "new.so")
    assert "<string>: jseq runs its scan, since this XLA refuses the kernel" in output


def test_on_windows_no_compiler_is_advised(monkeypatch):
    monkeypatch.setattr("sys.platform", "win32")
    missing = library.load.__wrapped__().missing
    assert missing == "the kernel does not support Windows, only Linux and macOS"


@pytest.mark.cpu
def test_the_instruction_set_can_be_forced_and_is_reported():
    report = run_python("-m", "jseq", JSEQ_ISA="baseline")
    assert "baseline" in report
    assert jax.__version__ in report
