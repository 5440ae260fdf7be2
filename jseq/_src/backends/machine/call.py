"""Puts machine code in a JAX program. csrc/call.cc runs it."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jseq._src.backends import library
from jseq._src.backends.machine import ir, linker

# Compiled programs outlive a release, so a change to the entry or to ir.LIBRARY needs a new name.
TARGET = "jseq_machine_cpu1"
library.register(TARGET, "cpu", {"instantiate": "jseq_machine_load", "execute": "jseq_machine_run"})


def run(
    code: ir.Code,
    operands: Sequence[Any],
    result_types: Sequence[Any],
    *,
    tasks: int,
    threads: int,
    scratch_bytes: int,
) -> list[Array]:
    """Runs `code` once for each task, in any order. Each thread has its own scratch, not zeroed."""
    results = jax.ffi.ffi_call(TARGET, list(result_types))(
        *operands,
        code=linker.compiled(linker.module_text(code, len(operands) + len(result_types))),
        isa=linker.isa(),
        tasks=np.int64(tasks),
        threads=np.int64(threads),
        scratch_bytes=np.int64(scratch_bytes),
    )
    return list(results)
