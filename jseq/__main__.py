"""`python -m jseq`: versions, devices, the kernels that run on them, and a quick self-check."""

import importlib.metadata
import platform
import sys
from typing import Any

import jax
import numpy as np

import jseq
from jseq._src.backends import library
from jseq._src.backends.cpu.backend import instruction_set
from jseq._src.backends.cuda.backend import CUDA
from jseq._src.dispatch.choose import Refusal

_TOLERANCE = 1e-4


def _self_check(device: Any, implementation: Any) -> float:
    """The largest difference from a step-by-step loop, in values and gradients."""
    params = jseq.init_lstm(jax.random.key(0), 5, 20)
    x = np.random.default_rng(0).standard_normal((3, 2, 5), np.float32)

    def by_steps(params: Any) -> jax.Array:
        h, c = (leaf[0] for leaf in jseq.zero_state(params, (2,)))
        for x_t in x:
            _, (h, c) = jseq.lstm_step(params["l0"], x_t, (h, c), precision="highest")
        return (h * c).sum()

    def in_one_call(params: Any) -> jax.Array:
        _, (h, c) = jseq.lstm(params, x, precision="highest", implementation=implementation)
        return (h * c).sum()

    params = jax.device_put(params, device)
    actual, expected = (jax.jit(jax.value_and_grad(f))(params) for f in (in_one_call, by_steps))
    errors = jax.tree.map(lambda a, b: np.abs(a - b).max(), expected, actual)
    return float(np.max(jax.tree.leaves(errors)))


def cpu_kernel() -> str:
    missing = library.load().missing
    return f"none, since {missing}. The scan serves." if missing else instruction_set()


def accelerator_error(device: Any) -> float:
    """Says whether the kernel runs on the device, and checks whatever does."""
    heading = f"{device.platform.upper()} kernel on the {device.device_kind}:"
    try:
        error = _self_check(device, "native")
    except Refusal as refusal:
        print(heading, f"none, since {refusal.args[0]}. The scan serves.")
        return _self_check(device, None)
    when = "by default" if CUDA.proven else "when named, with implementation='native'"
    print(heading, f"runs {when}")
    return error


def main() -> int:
    print(f"jseq {jseq.__version__}, Python {platform.python_version()}, {platform.platform()}")
    packages = ("jax", "jaxlib", "flax", "numpy")
    print(", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages))
    print("Devices:", ", ".join(f"{d.platform}:{d.id} ({d.device_kind})" for d in jax.devices()))
    try:
        print("CPU kernel:", cpu_kernel())
    except ValueError as mistake:
        print(f"CPU kernel: {mistake}")
        return 1
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        print("GPU kernel: none, since JAX finds no GPU.")
        error = _self_check(device, "xla" if library.load().missing else "native")
    else:
        error = accelerator_error(device)
    passed = error < _TOLERANCE
    print(f"Self-check: {'passed' if passed else 'FAILED'} (largest error {error:.0e})")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
