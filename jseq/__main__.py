"""`python -m jseq`: versions, devices, the kernel in use, and a quick self-check."""

import importlib.metadata
import platform
import sys
from typing import Any

import jax
import numpy as np

import jseq
from jseq._src.native import library

_TOLERANCE = 1e-4


def _self_check(has_kernel: bool) -> float:
    """The largest difference from a step-by-step loop, in values and gradients."""
    params = jseq.init_lstm(jax.random.key(0), 5, 20)
    x = jax.random.normal(jax.random.key(1), (3, 2, 5))

    def by_steps(params: Any) -> jax.Array:
        h, c = (leaf[0] for leaf in jseq.zero_state(params, (2,)))
        for x_t in x:
            _, (h, c) = jseq.lstm_step(params["l0"], x_t, (h, c), precision="highest")
        return (h * c).sum()

    def in_one_call(params: Any) -> jax.Array:
        name: Any = "native" if has_kernel else "xla"
        _, (h, c) = jseq.lstm(params, x, precision="highest", implementation=name)
        return (h * c).sum()

    if has_kernel:
        params = jax.device_put(params, jax.devices("cpu")[0])
    expected, actual = (jax.jit(jax.value_and_grad(f))(params) for f in (by_steps, in_one_call))
    errors = jax.tree.map(lambda a, b: np.abs(a - b).max(), expected, actual)
    return float(np.max(jax.tree.leaves(errors)))


def main() -> int:
    print(f"jseq {jseq.__version__}, Python {platform.python_version()}, {platform.platform()}")
    packages = ("jax", "jaxlib", "flax", "numpy")
    print(", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages))
    print("Devices:", ", ".join(f"{d.platform}:{d.id} ({d.device_kind})" for d in jax.devices()))
    try:
        isa, reason = library.status()
    except ValueError as mistake:
        print(f"CPU kernel: {mistake}")
        return 1
    print(f"CPU kernel: {isa}" if isa else f"CPU kernel: none, since {reason}. The scan serves.")
    error = _self_check(isa is not None)
    passed = error < _TOLERANCE
    print(f"Self-check: {'passed' if passed else 'FAILED'} (largest error {error:.0e})")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
