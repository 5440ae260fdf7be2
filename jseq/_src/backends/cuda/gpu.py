"""The GPU that JAX runs on: its limits, its compiler, and the handler that launches on it."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from jseq._src.backends import library
from jseq._src.backends.cuda import driver
from jseq._src.backends.cuda.errors import Unavailable
from jseq._src.backends.cuda.kernel import Cubin
from jseq._src.backends.cuda.nvrtc import Nvrtc
from jseq._src.backends.cuda.plan import Limits

# Compiled programs outlive a release, so any change to the handler's attributes needs a new name.
TARGET = "jseq_launch_cuda1"
library.register(TARGET, "CUDA", {"prepare": "jseq_cuda_prepare", "execute": "jseq_cuda_launch"})


class Gpu(NamedTuple):
    device: Any  # JAX's
    limits: Limits
    compile: Callable[[str], Cubin]
    target: str = TARGET


@functools.cache
def find() -> Gpu:
    try:
        devices = jax.local_devices(backend="cuda")
    except RuntimeError:
        raise Unavailable("JAX finds no NVIDIA GPU") from None
    return describe(devices, lambda: _compiler_of(devices[0].client).cubin)


def describe(devices: Sequence[Any], compiler: Callable[[], Callable[..., Cubin]]) -> Gpu:
    """`compiler()` gives `compile(source, capability)`."""
    if missing := library.load().missing:
        raise Unavailable(missing)
    # A program is lowered for a platform, and may then run on any of its devices.
    limits, *others = {driver.limits(device.local_hardware_id) for device in devices}
    if others:
        names = " and ".join(sorted(gpu.name for gpu in (limits, *others)))
        raise Unavailable(f"the GPUs differ ({names}): choose one kind with CUDA_VISIBLE_DEVICES")
    compile = functools.partial(compiler(), capability=limits.capability)
    clusters = driver.clusters(devices[0].local_hardware_id, limits, compile)
    return Gpu(devices[0], limits._replace(clusters=clusters), functools.cache(compile))


def _compiler_of(client: Any) -> Nvrtc:
    """The NVRTC of the CUDA which JAX uses, since the driver is sure to take its cubins."""
    if not (version := re.search(r"cuda (\d+)\d{3}", client.platform_version)):
        raise Unavailable(f"JAX names no version of CUDA in {client.platform_version!r}")
    return Nvrtc(int(version[1]))
