"""Whole programs of other libraries, which `jseq.enable()` must leave the same."""

import jax
import pytest
from harness import kernels_in

import jseq
from bench import programs
from bench.race import relative_error

# Even at their tiny sizes, these are wide enough for the default to choose the kernel.
NETWORKS = {
    "keras_fit",
    "keras_predict",
    "nnx_training",
    "linen_unjitted",
    "equinox_training",
    "ppo",
    "ppo_seeds",
}


@pytest.fixture(autouse=True)
def _restore_settings():
    dumps = jax.config.read("jax_dump_ir_to")
    # Nearly all the time goes on compiling. The next module sets this again.
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jseq.enable(False)
    jax.config.update("jax_dump_ir_to", dumps)


def results_and_kernels(name, folder):
    """The libraries call `jit` themselves, so what they compile is read from JAX's dumps."""
    run = programs.load(name)(tiny=True)
    jax.config.update("jax_dump_ir_to", str(folder))
    results = programs.arrays_of(run())
    jax.config.update("jax_dump_ir_to", "")
    return results, kernels_in("".join(path.read_text() for path in folder.glob("*.mlir")))


@pytest.mark.parametrize("name", programs.MODULES)
def test_results_are_the_same_and_networks_run_on_the_kernel(name, tmp_path):
    expected, kernels = results_and_kernels(name, tmp_path / "plain")
    assert not kernels
    jseq.enable()
    results, kernels = results_and_kernels(name, tmp_path / "enabled")
    assert relative_error(results, expected) < 1e-3
    assert kernels or name not in NETWORKS
