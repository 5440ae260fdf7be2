"""From LLVM IR to a running program, on small functions that are written by hand."""

import concurrent.futures
import gc
import math
import pickle
import subprocess
import sys
from pathlib import Path

import emulated
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import run_python
from jax.experimental import serialize_executable

from jseq._src.backends.machine import call, ir, linker
from jseq._src.rowir.obstacles import Unsupported

pytestmark = [
    pytest.mark.cpu,
    pytest.mark.skipif(bool(linker.missing()), reason=linker.missing() or ""),
]
X = np.arange(64, dtype="f4")
TASK = ir.Value("%task", ir.I64)


@pytest.fixture(params=["host", pytest.param("arm", marks=emulated.needed)])
def everywhere(request):
    if request.param == "host":
        yield
    else:
        with emulated.on_arm():
            yield


def place(name, dtype, index):
    return ir.instruction(f"getelementptr {ir.type_of(dtype)}, ptr {name}, i64 {index.name}")


def load(name, index, dtype=ir.F32, lanes=1):
    text = f"load {ir.type_of(dtype, lanes)}, ptr {place(name, dtype, index)}, align 1"
    return ir.Value(ir.instruction(text, is_pure=False), dtype, lanes)


def store(name, index, value):
    ir.code().lines.append(f"store {value}, ptr {place(name, value.dtype, index)}, align 1")


def run(code, operands, results, **options):
    defaults = {"tasks": 1, "threads": 1, "scratch_bytes": 0}
    return call.run(code, operands, results, **defaults | options)


def mapping(function, dtype=ir.F32, lanes=16):
    with ir.Code() as code:
        store("%buffer1", TASK * lanes, function(load("%buffer0", TASK * lanes, dtype, lanes)))
    return code


def mapped(function, x, lanes=16, **options):
    code = mapping(function, x.dtype, lanes)
    return run(code, [x], [x], tasks=x.size // lanes, **options)[0]


def affine(x):
    return mapped(lambda a: a * 2.5 + 0.125, x)


@pytest.mark.parametrize("lanes", [1, 2, 16])
@pytest.mark.parametrize("dtype", [ir.F32, ir.F64], ids=str)
def test_values_with_constants_of_each_size(everywhere, dtype, lanes):
    def function(a):
        return a * 1.2345 + ir.counting(ir.constant(3, ir.I32), lanes).astype(dtype) - 0.7

    with jax.enable_x64():
        x = X.astype(dtype)
        actual = jax.jit(lambda x: mapped(function, x, lanes))(x)
    np.testing.assert_array_equal(actual, x * 1.2345 + (3 + x % lanes) - 0.7)


def test_a_table_and_constants_over_several_pages(everywhere):
    table = np.arange(5000, dtype="i4") * 7
    numbers = ", ".join(f"i32 {n}" for n in table)
    with ir.Code() as code:
        for name in "@first", "@second":
            code.declarations[f"{name} = private constant [5000 x i32] [{numbers}]"] = None
        index = load("%buffer0", TASK, ir.I32).astype(ir.I64)
        store("%buffer1", TASK, load("@first", index, ir.I32) + load("@second", index + 1, ir.I32))
    x = np.array([0, 1, 2500, 4998], "i4")
    np.testing.assert_array_equal(run(code, [x], [x], tasks=4)[0], table[x] + table[x + 1])


@pytest.mark.parametrize("name", ir.LIBRARY)
def test_the_c_library(everywhere, name):
    name = name.replace("powf", "pow")
    rest = [0.75] * (name in ("fmod", "pow"))
    x = (X + 0.5 if name in ("log", "pow") else X - 20.25) / 3

    def function(a):
        return ir.from_library(name, a, *(ir.constant(b, ir.F32) for b in rest))

    expected = [getattr(math, name)(a, *rest) for a in x.tolist()]
    np.testing.assert_allclose(mapped(function, x), expected, rtol=2e-7, atol=1e-37)


@pytest.mark.parametrize("threads", [1, 4])
def test_subnormals_are_flushed(everywhere, threads):
    x = np.full(1 << 16, 1e-30, "f4")
    assert not np.asarray(mapped(lambda a: a * 1e-10, x, threads=threads)).view("u4").any()


@pytest.mark.parametrize("tasks, threads", [(0, 2), (1, 8), (1000, 1), (1000, 3), (1000, 2000)])
def test_each_task_runs_once_with_scratch_of_its_own(tasks, threads):
    with ir.Code() as code:
        with ir.counted(1001) as n:
            store("%scratch", n, TASK.astype(ir.I32))
        # The operand is counted up in place, so that a task which ran twice would show it.
        total = ir.Variable(load("%buffer0", TASK, ir.I32))
        with ir.counted(1001) as n:
            total.set(total.get() + load("%scratch", n, ir.I32))
        store("%buffer0", TASK, total.get() + 1)
    x = jnp.zeros(1001, "i4")
    jax.block_until_ready(run(code, [x], [x], tasks=tasks, threads=threads, scratch_bytes=4004))
    n = np.arange(1001)
    np.testing.assert_array_equal(x, (n < tasks) * (1001 * n + 1))


def scratches_used(threads):
    """Each thread's scratch has an address of its own."""
    with ir.Code() as code:
        slow = ir.Variable(TASK.astype(ir.F32))
        with ir.counted(2000):
            slow.set(ir.from_library("cos", slow.get()))
        store("%buffer0", TASK, ir.Value(ir.instruction("ptrtoint ptr %scratch to i32"), ir.U32))
    types = [jax.ShapeDtypeStruct((500,), "u4")]
    addresses = np.unique(run(code, [], types, tasks=500, threads=threads, scratch_bytes=1)[0])
    assert not (addresses % 64).any()
    return len(addresses)


def test_no_more_threads_than_asked_for():
    assert scratches_used(1) == 1
    assert scratches_used(2) <= 2


def in_a_fresh_process(script, *arguments, **environment):
    start = f"import sys; sys.path.append({str(Path(__file__).parent)!r})\n"
    return run_python("-c", start + script, *arguments, **environment)


@pytest.mark.skipif(linker.missing() or linker.isa() == "neon", reason="needs x86-64")
def test_the_environment_limits_threads_and_vectors():
    script = """
from test_linker import *
assert linker.vector_bytes() == 32 and scratches_used(8) == 1
np.testing.assert_array_equal(affine(X), X * 2.5 + 0.125)
"""
    in_a_fresh_process(script, JSEQ_ISA="avx2", JSEQ_NUM_THREADS="1")


@pytest.mark.parametrize("isa, register", [("avx512", "zmm"), ("avx2", "ymm"), ("neon", ".4s")])
def test_the_widest_registers_are_used(isa, register):
    text = linker.assembly(linker.module_text(mapping(lambda a: a * a), 2), isa)
    assert register in text
    assert isa == "avx512" or "zmm" not in text


def test_inside_a_loop():
    actual = jax.lax.fori_loop(0, 100, lambda _, x: mapped(lambda a: a + 1, x), X)
    np.testing.assert_array_equal(actual, X + 100)


def test_compiling_and_running_from_several_threads():
    def one(n):
        return np.asarray(mapped(lambda a: a + n, X, threads=2))

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(one, range(16))), X + X[:16, None])


def test_too_much_scratch_is_an_error():
    with pytest.raises(jax.errors.JaxRuntimeError, match="out of memory"):
        mapped(lambda a: a, X, scratch_bytes=1 << 48).block_until_ready()


@pytest.mark.parametrize("options", [{"threads": 0}, {"scratch_bytes": -1}], ids=str)
def test_numbers_out_of_range_are_an_error(options):
    with pytest.raises(jax.errors.JaxRuntimeError, match="out of range"):
        mapped(lambda a: a, X, **options).block_until_ready()


@pytest.mark.parametrize("isa", ["avx512", "avx2", "neon"])
def test_code_that_needs_a_symbol_is_refused(isa):
    with pytest.raises(Unsupported, match="needs fmodf"):
        linker.compiled(linker.module_text(mapping(lambda a: a % 3.0), 2), isa)


@pytest.mark.parametrize("isa", ["avx512", "avx2", "neon"])
def test_a_loop_of_zeros_and_a_large_frame_need_no_symbol(isa):
    with ir.Code() as code:
        code.start.append("%frame = alloca [20000 x float]")
        with ir.counted(20000) as n:
            store("%frame", n, ir.constant(0, ir.F32))
        store("%frame", TASK, ir.constant(1, ir.F32))
        with ir.counted(20000) as n:
            store("%buffer0", n, load("%frame", n))
    assert linker.compiled(linker.module_text(code, 1), isa)


@pytest.mark.parametrize("line", ["nonsense", "%a = add i32 %b, 1\n%b = add i32 %a, 1"])
def test_bad_ir_raises(line):
    code = ir.Code()
    code.lines.append(line)
    with pytest.raises(RuntimeError, match=r"parsing error|does not dominate"):
        linker.compiled(linker.module_text(code, 0))


def test_a_cpu_that_lacks_the_instructions_gets_an_error(monkeypatch):
    other = "avx2" if linker.isa() == "neon" else "neon"
    monkeypatch.setattr(linker, "isa", lambda: other)
    with pytest.raises(jax.errors.JaxRuntimeError, match=f"for {other}, which this CPU lacks"):
        mapped(lambda a: a - 17, X).block_until_ready()


def test_a_serialised_executable_runs_in_a_process_without_llvmlite(tmp_path, no_persistent_cache):
    path = tmp_path / "program"
    path.write_bytes(
        pickle.dumps(serialize_executable.serialize(jax.jit(affine).lower(X).compile()))
    )
    script = """
sys.modules["llvmlite"] = None
import pickle, jax, jseq, numpy as np
from jax.experimental.serialize_executable import deserialize_and_load
program = deserialize_and_load(*pickle.load(open(sys.argv[1], "rb")))
x = np.arange(64, dtype="f4")
np.testing.assert_array_equal(program(x), x * 2.5 + 0.125)
print(jseq._src.backends.machine.linker.missing())
"""
    assert "llvmlite is not installed" in in_a_fresh_process(script, path)


def test_the_persistent_cache_serves_a_fresh_process(tmp_path):
    script = """
import jax
jax.devices()  # The handler is registered late here, and early in other tests.
from test_linker import *
jax.monitoring.register_event_listener(lambda event, **_: print(event))
np.testing.assert_array_equal(jax.jit(affine)(X), X * 2.5 + 0.125)
"""
    settings = {
        "JAX_ENABLE_COMPILATION_CACHE": "true",
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    assert "cache_hits" not in in_a_fresh_process(script, **settings)
    assert "cache_hits" in in_a_fresh_process(script, **settings)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_code_is_freed_with_its_program():
    def executable_bytes():
        jax.clear_caches()
        gc.collect()
        rows = map(str.split, Path("/proc/self/maps").read_text().splitlines())
        spans = (row[0].split("-") for row in rows if row[1] == "r-xp" and len(row) == 5)
        return sum(int(end, 16) - int(start, 16) for start, end in spans)

    size, before = 1 << 20, executable_bytes()
    with ir.Code() as code:
        code.declarations[f'@table = private constant [{size} x i8] c"{"ab" * (size // 2)}"'] = None
        store("%buffer0", TASK, load("@table", TASK))
    program = jax.jit(lambda: run(code, [], [X])).lower().compile()
    jax.block_until_ready(program())
    held = executable_bytes()
    assert held >= before + size
    del program
    assert executable_bytes() <= held - size


@emulated.needed
def test_the_emulator_catches_an_overrun():
    with pytest.raises(subprocess.CalledProcessError):
        emulated.run_text(linker.module_text(mapping(lambda a: a), 2), [X, X[:-1]], tasks=4)
