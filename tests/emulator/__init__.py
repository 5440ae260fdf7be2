"""An NVIDIA GPU on a CPU, for the GPU back end's own source, handlers and calls of the driver.

Only NVRTC is replaced, by the host's C++ compiler. `EMULATOR_SANITIZE=address` adds a sanitizer.
"""

import contextlib
import ctypes
import functools
import hashlib
import importlib.util
import os
import subprocess
import sys
import threading
from pathlib import Path

import jax

from jseq._src.backends import library
from jseq._src.backends.cuda import gpu
from jseq._src.backends.cuda.backend import Cuda
from jseq._src.backends.cuda.errors import Unavailable
from jseq._src.backends.cuda.kernel import Cubin

HERE = Path(__file__).parent
BUILD = HERE.parents[1] / "build/emulator"
COMPILER = "g++"
TARGET = "jseq_launch_emulated"
# Those of an H100.
SETTINGS = {
    "version": 13000, "major": 9, "minor": 0, "multiprocessors": 132, "shared_bytes": 227 << 10,
    "cooperative": 1, "largest_cluster": 16,
}  # fmt: skip
NAME = "emulated GPU"


def can_run():
    """The stand-in takes the driver's name, so it cannot share a process with the real one."""
    return sys.platform == "linux" and jax.default_backend() == "cpu"


def _built(source, *options):
    """A shared library, kept under a hash of all that goes into it."""
    headers = (HERE / "hardware.h").read_text()
    digest = hashlib.sha256(repr((COMPILER, headers, source, options)).encode()).hexdigest()
    path = BUILD / f"{digest[:24]}.so"
    if not path.exists():
        BUILD.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{os.getpid()}-{threading.get_ident()}")
        command = [COMPILER, "-std=c++20", "-shared", "-fPIC", "-fno-strict-aliasing", f"-I{HERE}"]
        command += ["-x", "c++", "-", "-x", "none", *options, "-o", draft]
        result = subprocess.run(command, input=source, capture_output=True, text=True)
        if result.returncode:
            raise Unavailable(f"{COMPILER} does not compile it: {result.stderr}")
        draft.replace(path)
    return path


@functools.cache
def _driver_path():
    wheels = importlib.util.find_spec("nvidia").submodule_search_locations
    header = next(path for folder in wheels for path in Path(folder).glob("*/include/cuda.h"))
    source = "".join((HERE / name).read_text() for name in ("fibers.cc", "driver.cc", "xla.cc"))
    includes = f"-I{header.parent}", f"-I{jax.ffi.include_dir()}", f"-DJAX={jax.__version__}"
    # Fibers change stacks behind the back of both protections.
    options = (
        "-O2",
        "-fno-semantic-interposition",
        "-U_FORTIFY_SOURCE",
        "-fno-stack-protector",
        "-Wl,-soname,libcuda.so.1",
    )
    return _built(source, *includes, *options)


@functools.cache
def stand_in():
    """Loads the stand-in driver, which from then on is what `libcuda.so.1` means."""
    driver, handlers = ctypes.CDLL(str(_driver_path())), library.load().symbols
    driver.stand_in_take_log.restype = ctypes.c_char_p
    driver.stand_in_handlers(handlers.jseq_cuda_prepare, handlers.jseq_cuda_launch)
    jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(driver.stand_in_call), platform="cpu")
    _apply(driver, NAME, SETTINGS)
    return driver


def _apply(driver, name, settings):
    driver.stand_in_name(name.encode())
    for key, value in settings.items():
        driver.stand_in_set(key.encode(), value)


@contextlib.contextmanager
def changed(name=NAME, **settings):
    """Another GPU for a while. A function of the driver may be given the error to return."""
    _apply(stand_in(), name, settings)
    try:
        yield
    finally:
        _apply(stand_in(), NAME, {key: SETTINGS.get(key, 0) for key in settings})


@contextlib.contextmanager
def logged():
    """Gives a list, which afterwards holds the driver's calls: each a name, and some numbers."""
    calls = []
    stand_in().stand_in_set(b"logging", 1)
    try:
        yield calls
    finally:
        stand_in().stand_in_set(b"logging", 0)
        lines = stand_in().stand_in_take_log().decode().splitlines()
        calls += [(name, *map(int, numbers)) for name, *numbers in map(str.split, lines)]


def compile_kernel(source, capability):
    sanitizer = os.environ.get("EMULATOR_SANITIZE")
    options = [f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all", "-g1"] if sanitizer else []
    text = f'#include "hardware.h"\n{source}EXPORT_KERNEL\n'
    return Cubin(bytes(_built(text, "-Og", *options, str(_driver_path()))))


def describe(compile=compile_kernel, devices=None):
    """The GPU that the stand-in driver now says it has."""
    stand_in()
    return gpu.describe(devices or jax.devices("cpu")[:1], lambda: compile)._replace(target=TARGET)


# The tests themselves check each kernel, against an oracle.
BACKEND = Cuda("cpu", functools.cache(describe), proven=True)
