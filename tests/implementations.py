"""Every back end that this machine has, as values of `implementation` for the conformance tests."""

import emulator
import jax
import pytest
from harness import sampled

from jseq._src.backends.xla import taped_scan

HAS_GPU = "cuda" in jax.devices()[0].client.platform_version

# None of these can fall back on another.
DEFINITION = pytest.param("xla", id="xla")
SCAN = pytest.param(taped_scan.SCAN, id="scan")
CPU = pytest.param("native", id="cpu", marks=pytest.mark.cpu)
ON_GPU = "native" if HAS_GPU else emulator.BACKEND
GPU = pytest.param(ON_GPU, id="gpu" if HAS_GPU else "emulated", marks=pytest.mark.gpu)

KERNELS = [CPU, GPU]
BACKENDS = [SCAN, *KERNELS]
IMPLEMENTATIONS = [DEFINITION, *BACKENDS]


def marked(backend, *marks):
    return pytest.param(*backend.values, id=backend.id, marks=[*backend.marks, *marks])


# For tests that are slow, or add little, on the scan and on an emulated GPU.
MAIN_IMPLEMENTATIONS = [
    DEFINITION,
    marked(SCAN, pytest.mark.full),
    CPU,
    GPU if HAS_GPU else marked(GPU, pytest.mark.full),
]


def on_every_isa(backends):
    """The same, where the CPU kernel's is repeated for each instruction set."""
    return [marked(one, pytest.mark.kernel) if one is CPU else one for one in backends]


def sampled_on(cases, **counts):
    """Parameters `(implementation, *case)`, for a seeded sample of `cases` on each back end.

    `scan=(3, 10)` runs three cases on the scan, and ten with `--full`. None means all.
    """
    backends = dict(zip(("xla", "scan", "cpu", "gpu"), IMPLEMENTATIONS, strict=True))
    return [
        pytest.param(
            *backend.values,
            *case.values,
            id="-".join(map(str, (backend.id, *case.values))).replace(" ", ""),
            marks=[*backend.marks, *case.marks],
        )
        for key, (few, most) in counts.items()
        for backend in [backends[key]]
        for case in sampled(cases, few, *[pytest.mark.kernel] * (backend is CPU), most=most)
    ]
