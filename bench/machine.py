"""What a run was measured on: hardware, versions and the FMA peak."""

import importlib.metadata
import os
import platform
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGES = ("jax", "jaxlib", "flax", "numpy", "torch", "onnxruntime", "openvino")
_KERNEL_STATUS = """
from jseq.__main__ import cpu_kernel
print(cpu_kernel())
"""


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _output(*command: str, **env: str) -> str:
    """What a command prints, or nothing if it is missing."""
    try:
        done = subprocess.run(
            command, cwd=ROOT, env=os.environ | env, capture_output=True, text=True, timeout=120
        )
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout.strip()


def _cpu_field(name: str) -> str:
    cpuinfo = Path("/proc/cpuinfo")
    found = cpuinfo.exists() and re.search(rf"^{name}\s*: (.*)", cpuinfo.read_text(), re.MULTILINE)
    return found[1] if found else ""


def jax_device() -> tuple[str, str]:
    """JAX's default platform and device. Another process asks, so that this one holds no device."""
    code = "import jax; d = jax.devices()[0]; print(d.platform, d.device_kind)"
    answer = _output(sys.executable, "-c", code, XLA_PYTHON_CLIENT_PREALLOCATE="false")
    if not answer:
        raise RuntimeError(f"JAX found no device. To see why, run: python -c {shlex.quote(code)}")
    name, _, kind = answer.splitlines()[-1].partition(" ")
    return name, kind


def describe() -> dict:
    versions = {"python": platform.python_version()}
    for package in PACKAGES:
        for found in importlib.metadata.distributions(name=package):
            versions.setdefault(package, found.version)
    cpu = _cpu_field("model name") or _output("sysctl", "-n", "machdep.cpu.brand_string")
    return {
        "cpu": cpu or platform.machine(),
        "cores": usable_cores(),
        "system": f"{platform.system()} {platform.machine()}",
        "versions": versions,
        "commit": _output("git", "describe", "--always", "--dirty"),
        "environment": {k: v for k, v in os.environ.items() if k.startswith(("JSEQ_", "XLA_FL"))},
        "kernel": _output(sys.executable, "-c", _KERNEL_STATUS) or "unknown",
    }


class PeakProbe:
    """Measures the FMA peak now and then through a run, and keeps the best, as the races do."""

    INTERVAL_SECONDS = 30

    def __init__(self, folder: Path) -> None:
        self.gflops: float | None = None
        self.vector_bits: int | None = None
        self.problem: str | None = None
        self._program = str(folder.resolve() / "fma_peak")
        self._due = 0.0
        command = [*shlex.split(os.environ.get("CXX", "c++")), "-std=c++17", "-O2", "-pthread"]
        command += ["-ffp-contract=fast", str(ROOT / "bench/fma_peak.cc"), "-o", self._program]
        command += ["-march=native", "-mprefer-vector-width=512"] * (platform.machine() == "x86_64")
        try:
            subprocess.run(command, check=True, capture_output=True)
        except (OSError, subprocess.CalledProcessError) as error:
            self.problem = f"the probe did not compile: {error}"

    def measure_if_due(self) -> None:
        if self.problem or time.monotonic() < self._due:
            return
        self._due = time.monotonic() + self.INTERVAL_SECONDS
        if answer := _output(self._program, str(usable_cores())).split():
            self.gflops = max(self.gflops or 0, float(answer[0]))
            self.vector_bits = int(answer[1])
        else:
            self.problem = "the probe did not run"
