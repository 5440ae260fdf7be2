"""Checks an installed jseq as a user would meet it: `python check_install.py native|xla`.

The argument is the implementation that must serve: "xla" for an install without a compiler.
"""

import importlib
import subprocess
import sys
import sysconfig
import warnings
from pathlib import Path

import jax
import numpy as np

import jseq
from jseq._src.backends.cuda.kernel import SOURCES, Kernel
from jseq._src.backends.cuda.plan import Plan
from jseq._src.core.cells import KINDS


def check_files(has_kernel: bool) -> None:
    package = Path(jseq.__file__).parent
    assert package.is_relative_to(sysconfig.get_path("platlib")), f"{package} is not installed"
    assert (package / "py.typed").exists()
    assert (package / "_src/backends/libjseq.so").exists() == has_kernel
    # The GPU kernel is compiled where it runs, from sources that must have been installed.
    plan = Plan(4, 16, 1, False, 16, 1, False)
    assert "KERNEL" in Kernel(KINDS["lstm"], plan, 1, np.dtype("f4"), False, False).source()
    assert (SOURCES / "hardware.cuh").exists()


def check_lstm(has_kernel: bool) -> None:
    params = jseq.init_lstm(jax.random.key(0), 10, 12, num_layers=2, bidirectional=True)
    x = jax.random.normal(jax.random.key(1), (5, 3, 10))

    def loss(params, implementation):
        y, _ = jseq.lstm(params, x, lengths=[5, 2, 4], implementation=implementation)
        return (y**2).sum()

    run = jax.value_and_grad(loss)
    expected = jax.tree.leaves(run(params, "xla"))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for implementation in (None, "native" if has_kernel else None):
            for got, want in zip(
                jax.tree.leaves(run(params, implementation)), expected, strict=True
            ):
                np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5)
    notices = [str(warning.message) for warning in caught if "kernel" in str(warning.message)]
    assert len(notices) == (0 if has_kernel else 1), notices


def check_submodules() -> None:
    assert jseq.linen.LSTM and jseq.convert.load
    # The newest Flax may lag behind the newest JAX.
    if subprocess.run([sys.executable, "-c", "import flax.nnx"], capture_output=True).returncode:
        with np.testing.assert_raises_regex(ImportError, "does not import on JAX"):
            importlib.import_module("jseq.nnx")
    else:
        assert jseq.nnx.LSTM


if __name__ == "__main__":
    has_kernel = {"native": True, "xla": False}[sys.argv[1]]
    check_files(has_kernel)
    check_lstm(has_kernel)
    check_submodules()
    subprocess.run([sys.executable, "-P", "-m", "jseq"], check=True)
