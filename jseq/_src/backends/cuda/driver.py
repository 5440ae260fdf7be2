"""What the CUDA driver says of a GPU, and whether it loads a kernel."""

import contextlib
import ctypes
import os
from collections.abc import Callable, Iterator
from ctypes import byref, c_char_p, c_int, c_uint, c_void_p
from typing import Any

from jseq._src.backends.cuda.errors import Unavailable
from jseq._src.backends.cuda.kernel import Cubin
from jseq._src.backends.cuda.plan import THREADS, Limits

# From cuda.h: attributes of a device, of a function, and of a launch.
_MULTIPROCESSORS, _MAJOR, _MINOR, _COOPERATIVE, _SHARED_BYTES, _MPS = 16, 75, 76, 95, 97, 133
_MAX_DYNAMIC_SHARED, _LARGE_CLUSTERS = 8, 14
_CLUSTER_SIZE = 4
_LARGEST_CLUSTER = 16


class _Attribute(ctypes.Structure):
    _fields_ = (("id", ctypes.c_int64), ("value", c_uint * 16))


class _Config(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("count", c_uint),
    )


def _call(name: str, *arguments: Any) -> None:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
        code = getattr(driver, name)(*arguments)
    except (OSError, AttributeError) as error:
        raise Unavailable(f"the CUDA driver is missing or too old ({error})") from None
    if code:
        text = c_char_p()
        driver.cuGetErrorString(code, byref(text))
        raise Unavailable(f"{name} failed: {(text.value or b'error %d' % code).decode()}")


def _get(name: str, *arguments: Any, kind: Any = c_int) -> Any:
    """The result of a function that writes it to its first argument."""
    result = kind()
    _call(name, byref(result), *arguments)
    return result


def limits(ordinal: int) -> Limits:
    """The limits of a whole GPU that is new enough, less its clusters."""
    _call("cuInit", 0)
    device, text = _get("cuDeviceGet", ordinal), ctypes.create_string_buffer(256)
    _call("cuDeviceGetName", text, len(text), device)
    name = text.value.decode()

    def attribute(number: int) -> int:
        return _get("cuDeviceGetAttribute", number, device).value

    capability = attribute(_MAJOR), attribute(_MINOR)
    if capability < (8, 0):
        raise Unavailable(
            f"it needs compute capability 8.0, and the {name} has {capability[0]}.{capability[1]}"
        )
    # A team's blocks wait for each other, so they must be sure of their multiprocessors.
    shared = "MIG" in name.split() or "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE" in os.environ
    if shared or (_get("cuDriverGetVersion").value >= 12030 and attribute(_MPS)):
        raise Unavailable(f"the {name} is partitioned, by MIG or MPS")
    if not attribute(_COOPERATIVE):
        raise Unavailable(f"the {name} has no cooperative launch")
    return Limits(name, capability, attribute(_MULTIPROCESSORS), attribute(_SHARED_BYTES))


def clusters(ordinal: int, gpu: Limits, compile: Callable[[str], Cubin]) -> tuple[int, ...]:
    """`Limits.clusters`, for blocks that each fill a multiprocessor."""
    if gpu.capability < (9, 0):
        return ()
    counts = []
    probe = compile("KERNEL recurrence() {}\n").image
    # The driver may refuse clusters altogether, or from some size on.
    with loaded(ordinal, probe, gpu.shared_bytes) as kernel, contextlib.suppress(Unavailable):
        for size in range(2, _LARGEST_CLUSTER + 1):
            if size == 9:
                _call("cuFuncSetAttribute", kernel, _LARGE_CLUSTERS, 1)
            together = ctypes.pointer(_Attribute(_CLUSTER_SIZE, (size, 1, 1)))
            config = _Config((size, 1, 1), (THREADS, 1, 1), gpu.shared_bytes, None, together, 1)
            counts.append(_get("cuOccupancyMaxActiveClusters", kernel, byref(config)).value)
    return tuple(counts)


@contextlib.contextmanager
def loaded(ordinal: int, image: bytes, shared_bytes: int) -> Iterator[c_void_p]:
    """The kernel of a cubin, in the context that XLA uses."""
    with contextlib.ExitStack() as undo:
        device = _get("cuDeviceGet", ordinal)
        context = _get("cuDevicePrimaryCtxRetain", device, kind=c_void_p)
        undo.callback(_call, "cuDevicePrimaryCtxRelease_v2", device)
        _call("cuCtxPushCurrent_v2", context)
        undo.callback(_get, "cuCtxPopCurrent_v2", kind=c_void_p)
        module = _get("cuModuleLoadData", image, kind=c_void_p)
        undo.callback(_call, "cuModuleUnload", module)
        kernel = _get("cuModuleGetFunction", module, b"recurrence", kind=c_void_p)
        _call("cuFuncSetAttribute", kernel, _MAX_DYNAMIC_SHARED, shared_bytes)
        yield kernel
