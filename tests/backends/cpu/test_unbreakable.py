"""The kernel under threads, contention and scarce memory. A hang ends in a timeout."""

import mmap
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import oracle
import psutil
import pytest
from harness import (
    assert_close,
    assert_same,
    cotangents_for,
    finish,
    problem,
    random_flags,
    run_python,
    sequence_function,
    start_python,
    with_gradients,
)

pytestmark = pytest.mark.cpu
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's process controls")
SCENARIOS = Path(__file__).with_name("scenarios.py")
ON_CORES = """
import os, sys
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:int(sys.argv[1])])
from backends.cpu import scenarios
scenarios.contention()
"""


def test_sixteen_threads_get_the_same_bits_as_one():
    runs = {kind: with_gradients(sequence_function(kind, "native")) for kind in ("lstm", "gru")}
    shapes = [("lstm", (12, 3, 40, 300)), ("gru", (12, 40, 20, 70))]
    barrier = threading.Barrier(16)

    def prepare(seed):
        kind, size = shapes[seed % 2]
        args = problem(kind, *size, seed=seed)
        cotangents = cotangents_for(jax.eval_shape(sequence_function(kind), *args), seed)
        flags = random_flags(args[1], seed)
        return lambda: jax.device_get(runs[kind](args, cotangents, **flags))

    def repeat(call, alone):
        barrier.wait()
        for _ in range(10):
            assert_same(call(), alone)

    calls = [prepare(seed) for seed in range(16)]
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(repeat, calls, [call() for call in calls]))


@pytest.mark.parametrize(
    "workers", [5, *(pytest.param(n, marks=pytest.mark.full) for n in (1, 2, 3, 8, 32, 64))]
)
def test_work_splits_over_any_number_of_workers(workers):
    run_python(SCENARIOS, "every_split", JSEQ_NUM_THREADS=str(workers))


@linux_only
def test_four_workers_on_one_core():
    run_python("-c", ON_CORES, 1, JSEQ_NUM_THREADS="4")


@pytest.mark.full
@linux_only
def test_several_processes_on_the_same_cores():
    processes = [start_python("-c", ON_CORES, 2) for _ in range(3)]
    try:
        for process in processes:
            finish(process)
    finally:
        for process in processes:
            process.kill()


@pytest.mark.full
def test_many_virtual_devices():
    run_python(SCENARIOS, "many_devices", JAX_NUM_CPU_DEVICES="16")


@pytest.mark.full
def test_ten_thousand_calls_leak_nothing():
    run_python(SCENARIOS, "no_leak")


@linux_only
def test_the_workspace_does_not_grow_with_the_sequence():
    run_python(SCENARIOS, "bounded_workspace")


@pytest.mark.full
@linux_only
def test_a_failed_allocation_is_an_exception():
    run_python(SCENARIOS, "memory_cap")


def test_a_mask_overwritten_during_the_call_does_not_crash():
    run_python(SCENARIOS, "mask_overwritten")


@pytest.mark.full
@linux_only
def test_indexing_past_two_to_the_31_elements():
    steps, batch, inputs = 2**17 + 40, 4, 4096
    size = 4 * steps * batch * inputs
    if psutil.virtual_memory().available < 1.2 * size:
        pytest.skip("needs 10 GiB of free memory")
    # Untouched pages cost nothing, and JAX takes page-aligned memory without a copy.
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    x = np.frombuffer(memory, np.float32).reshape(steps, batch, inputs)
    params, x[-20:], _ = problem("lstm", 20, batch, inputs, 2)
    resets = np.zeros((steps, batch), bool)
    resets[-20] = True

    def loss(params, x):
        y, _ = sequence_function("lstm", "native")(params, x, resets=resets)
        return y[-20:].sum(), y[-20:]

    gradient, y = jax.jit(jax.grad(loss, has_aux=True))(params, jax.device_put(x, may_alias=True))
    zeros = oracle.zero_state("lstm", params, (batch,))
    assert_close(y, oracle.run("lstm", params, x[-20:])[0])
    assert_close(
        gradient, oracle.gradients("lstm", params, x[-20:], zeros, (np.ones(y.shape), zeros))[0]
    )
