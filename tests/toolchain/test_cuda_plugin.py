"""XLA's own compiler for GPUs takes the handlers, and the programs round them."""

import re
import sys
from pathlib import Path

from harness import run_python

PLUGIN = Path(sys.prefix, "cuda-plugin")  # The Makefile installs it.


def test_layers_compile_for_an_h100(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(PLUGIN))
    output = run_python(
        Path(__file__).with_name("compile_for_h100.py"),
        JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1",
        JSEQ_CACHE_DIR=str(tmp_path),
        XLA_FLAGS=f"--xla_gpu_autotune_level=0 --xla_gpu_cuda_data_dir={PLUGIN}/nvidia/cu13",
    )
    on_kernel, on_scan = "2 launches, 0 loops, merged False", "0 launches, 4 loops, merged False"
    assert re.findall(r"compiled: (.*)", output) == [on_kernel, on_kernel, on_scan]
