"""Has XLA's CUDA plugin compile layers for an H100 that is not there. Prints what each calls."""

import functools
import re
from unittest import mock

import jax
import numpy as np
from harness import problem, random_flags, sequence_function
from jax.experimental import topologies
from test_nvrtc import GPUS

from jseq._src.backends.cuda import backend, gpu, nvrtc

H100 = """
platform_name: "CUDA" device_description_str: "H100" dnn_version_info { major: 9 }
gpu_device_info {
  cuda_compute_capability { major: 9 } core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 registers_per_block_limit: 65536 registers_per_core_limit: 65536
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  l2_cache_size: 52428800 device_memory_size: 85000000000 memory_bandwidth: 3350000000000
}
"""


def compiled_gradient(device, kind, dtype, implementation):
    params, x, _ = problem(kind, 50, 32, 64, 200, bidirectional=True)
    function = sequence_function(kind, implementation, **random_flags(x))
    sharding = jax.sharding.SingleDeviceSharding(device)
    args = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(a.shape, dtype, sharding=sharding), (params, x)
    )
    gradient = jax.grad(lambda *args: (function(*args)[0] ** 2).sum(), (0, 1))
    return jax.jit(gradient).lower(*args).compile().as_text()


if __name__ == "__main__":
    jax.devices()  # Loads the plugin, which takes the handlers that importing jseq has registered.
    (device,) = topologies.get_topology_desc(
        "h100", "cuda", target_config=H100, topology="1x1x1"
    ).devices
    compile = functools.cache(functools.partial(nvrtc.Nvrtc(13).cubin, capability=(9, 0)))
    kernel = backend.Cuda(find_gpu=lambda: gpu.Gpu(device, GPUS["sm_90"], compile))
    with mock.patch.object(backend, "_fault_of", return_value=None):  # That would need the driver.
        for case in [
            ("lstm", np.float32, kernel),
            ("gru", "bfloat16", kernel),
            ("lstm", "float16", None),
        ]:
            text = compiled_gradient(device, *case)
            launches, loops = (
                text.count(f'target="{gpu.TARGET}"'),
                len(re.findall(r" while\(", text)),
            )
            # The products of both directions, 50 * 32 rows each, as one.
            merged = bool(re.search(r"\[1600,(1600|1200)\]", text)) and bool(launches)
            print(f"compiled: {launches} launches, {loops} loops, merged {merged}")
