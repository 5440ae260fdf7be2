"""Scenarios that need a process to themselves. `test_unbreakable.py` runs `scenarios.py NAME`."""

import gc
import mmap
import re
import resource
import sys
import time
from pathlib import Path

import jax
import numpy as np
import oracle
import psutil
from harness import (
    FUSED_KINDS,
    assert_close,
    assert_same,
    cotangents_for,
    problem,
    random_flags,
    sequence_function,
    with_gradients,
)

MIB = 2**20


def training_step(kind, *size, **structure):
    """A call of both kernels on data that is already on the device, checked once."""
    args = problem(kind, *size, **structure)
    flags = random_flags(args[1])
    outputs = oracle.run(kind, *args, **flags)
    cotangents = cotangents_for(outputs)
    expected = outputs, oracle.gradients(kind, *args, cotangents, **flags)
    args, cotangents, flags = jax.device_put((args, cotangents, flags))
    run = with_gradients(sequence_function(kind, "native"))

    def step():
        return jax.block_until_ready(run(args, cotangents, **flags))

    assert_close(step(), expected)
    return step


def every_split():
    """Sizes that invite a split by hidden unit, by row and by direction, each run repeatedly."""
    for kind in FUSED_KINDS:
        for size, bidirectional in [
            ((24, 2, 40, 530), False),
            ((10, 101, 20, 70), False),
            ((20, 13, 50, 200), True),
        ]:
            step = training_step(kind, *size, bidirectional=bidirectional)
            first = step()
            for _ in range(3):
                assert_same(step(), first)


def contention():
    """Workers that lose their core at any point still give the same bits."""
    step = training_step("lstm", 100, 2, 16, 400)
    first = step()
    for _ in range(10):
        assert_same(step(), first)


def many_devices():
    """Every device's call wants the whole thread pool at once."""
    count = jax.device_count()
    params, x, _ = problem("lstm", 20, (count, 2), 16, 400)
    zeros = oracle.zero_state("lstm", params, (count * 2,))
    merged = x.reshape(20, count * 2, 16)
    expected = oracle.gradients(
        "lstm", params, merged, zeros, (np.ones((20, count * 2, 400)), zeros)
    )
    gradient = jax.grad(lambda *args: sequence_function("lstm", "native")(*args)[0].sum(), 1)
    on_each = jax.pmap(gradient, in_axes=(None, 1), out_axes=1)
    for _ in range(3):
        assert_close(on_each(params, x), expected[1].reshape(x.shape))


def no_leak():
    process = psutil.Process()
    small, threaded = training_step("gru", 3, 2, 4, 6), training_step("lstm", 6, 16, 32, 128)

    def after(calls):
        for call in range(calls):
            small() if call % 4 else threaded()
        gc.collect()
        return process.memory_info().rss, process.num_threads(), process.num_fds()

    memory, *handles = after(2000)
    memory_later, *handles_later = after(10_000)
    assert memory_later - memory < 4 * MIB, (memory, memory_later)
    assert handles_later == handles


def peak_memory():
    # Not getrusage, whose peak includes that of the process which started this one.
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def bounded_workspace():
    """Inference needs its output and little more. The gates of all steps would be four outputs."""
    params, x, _ = problem("lstm", 400_000, 2, 2, 32)
    compiled = jax.jit(sequence_function("lstm", "native")).lower(params, x).compile()
    before = psutil.Process().memory_info().rss
    y, _ = jax.block_until_ready(compiled(params, x))
    assert peak_memory() - before < y.nbytes + 48 * MIB, (before, peak_memory())
    # The state forgets its start long before 300 steps are over.
    assert_close(np.asarray(y)[-5:], oracle.run("lstm", params, x[-300:])[0][-5:])


def memory_cap():
    """Under a rising cap each call raises or is right, whichever allocation is the one to fail."""
    training_step("lstm", 8, 8, 32, 256)  # Starts the threads, whose stacks also count.
    # Steps enough to pack the weights whole, and so many of those that the kernel keeps no
    # workspace from one call to the next.
    args = jax.block_until_ready(jax.device_put(problem("lstm", 24, 8, 8, 3000)))
    function = sequence_function("lstm", "native")
    cotangents = cotangents_for(jax.eval_shape(function, *args))
    calls = [
        (jax.jit(function).lower(*args).compile(), args),
        (with_gradients(function).lower(args, cotangents).compile(), (args, cotangents)),
    ]
    unlimited = resource.getrlimit(resource.RLIMIT_AS)
    for compiled, operands in calls:
        errors, result = [], None
        for room in range(16 * MIB, 1024 * MIB, 48 * MIB):
            cap = psutil.Process().memory_info().vms + room
            resource.setrlimit(resource.RLIMIT_AS, (cap, unlimited[1]))
            try:
                result = jax.block_until_ready(compiled(*operands))
                break
            except (jax.errors.JaxRuntimeError, MemoryError, ValueError) as error:
                errors.append(str(error))
            finally:
                resource.setrlimit(resource.RLIMIT_AS, unlimited)
        assert any("jseq" in message and "memory" in message for message in errors), errors
        assert_same(result, compiled(*operands))


def mask_overwritten():
    """JAX may share a NumPy array's memory, and runs while the caller goes on to reuse it."""
    args = problem("lstm", 300, 16, 8, 128)
    mask = np.frombuffer(mmap.mmap(-1, 300 * 16), bool).reshape(300, 16)
    function = sequence_function("lstm", "native")
    run = jax.jit(lambda mask: function(*args, mask=mask)[0] @ np.eye(128, dtype="f4"))
    for delay in np.linspace(0, 0.005, 10):
        mask[:] = True
        y = run(mask)
        time.sleep(delay)
        mask[:] = False
        y.block_until_ready()
    assert_same(run(mask), np.zeros(y.shape, "f4"))


if __name__ == "__main__":
    globals()[sys.argv[1]]()
