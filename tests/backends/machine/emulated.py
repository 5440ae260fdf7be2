"""Runs generated code as an Arm CPU would, under QEMU."""

import contextlib
import functools
import shutil
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest

from jseq._src.backends.machine import call, ir, linker

COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"
needed = pytest.mark.skipif(
    not (shutil.which(COMPILER) and shutil.which(EMULATOR)),
    reason="needs g++-aarch64-linux-gnu and qemu-user",
)


@functools.cache
def _folder_with_driver():
    folder = tempfile.TemporaryDirectory()
    source, table = Path(__file__).with_name("driver.c"), f"-DLIBRARY={','.join(ir.LIBRARY)}"
    subprocess.run(
        [COMPILER, "-static", table, source, "-lm", "-o", Path(folder.name, "driver")], check=True
    )
    return folder


def run_text(text, buffers, *, tasks=1, scratch_bytes=0):
    """What the buffers hold afterwards. Touching memory past the end of one raises."""
    driver, buffers = Path(_folder_with_driver().name, "driver"), list(map(np.asarray, buffers))
    with tempfile.TemporaryDirectory() as folder:
        code, *files = (Path(folder, str(n)) for n in range(1 + len(buffers)))
        code.write_bytes(linker.compiled(text, "neon"))
        for file, buffer in zip(files, buffers, strict=True):
            buffer.tofile(file)
        command = [EMULATOR, "-cpu", "cortex-a53", driver, str(tasks), str(scratch_bytes), code]
        subprocess.run([*command, *files], check=True, cwd=folder, timeout=600)
        return [
            np.fromfile(f, b.dtype).reshape(b.shape) for f, b in zip(files, buffers, strict=True)
        ]


def run(code, operands, result_types, *, tasks, threads, scratch_bytes):
    """`call.run`, emulated. A result that is not written has all its bits set."""
    count, types = len(operands), [jax.ShapeDtypeStruct(t.shape, t.dtype) for t in result_types]
    text = linker.module_text(code, count + len(types))

    def on_host(*arrays):
        arrays = [*map(np.asarray, arrays)]
        arrays += [
            np.full(t.size * t.dtype.itemsize, 255, "u1").view(t.dtype).reshape(t.shape)
            for t in types
        ]
        return run_text(text, arrays, tasks=tasks, scratch_bytes=scratch_bytes)[count:]

    # As bytes, since a callback's thread may not share this one's setting of 64 bits.
    def on_bytes(*arrays):
        typed = (
            np.asarray(a).view(o.dtype).reshape(o.shape) for a, o in zip(arrays, given, strict=True)
        )
        return [result.flatten().view("u1") for result in on_host(*typed)]

    given = [jax.typeof(a) for a in operands]
    sizes = [jax.ShapeDtypeStruct((t.size * t.dtype.itemsize,), "u1") for t in types]
    results = jax.pure_callback(on_bytes, sizes, *(jax.numpy.ravel(a).view("u1") for a in operands))
    return [r.view(t.dtype).reshape(t.shape) for r, t in zip(results, types, strict=True)]


@contextlib.contextmanager
def on_arm():
    """Code that is generated within has Arm's vectors, and runs emulated."""
    jax.clear_caches()
    try:
        with (
            mock.patch.object(call, "run", run),
            mock.patch.object(linker, "vector_bytes", lambda: 16),
        ):
            yield
    finally:
        jax.clear_caches()
