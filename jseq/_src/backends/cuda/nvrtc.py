"""Compiles kernels with NVRTC, and keeps the cubins on disk."""

import contextlib
import ctypes
import hashlib
import importlib.util
import os
import re
import tempfile
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path

from jseq._src.backends.cuda.errors import Unavailable
from jseq._src.backends.cuda.kernel import SOURCES, Cubin

_OPTIONS = ("--std=c++17", "--device-as-default-execution-space", "--ptxas-options=--verbose")


class Nvrtc:
    """The compiler of one major version of CUDA, from its wheel or else from the system."""

    def __init__(self, major: int) -> None:
        name, wheels = f"libnvrtc.so.{major}", importlib.util.find_spec("nvidia")
        folders = (wheels and wheels.submodule_search_locations) or ()
        found = [path for folder in folders for path in Path(folder).glob(f"*/lib/{name}")]
        try:
            # NVRTC opens this by name, and the wheel's folder is on no search path.
            for builtins in found[0].parent.glob("libnvrtc-builtins.so.*") if found else ():
                ctypes.CDLL(str(builtins))
            self._library = ctypes.CDLL(str(found[0]) if found else name)
        except OSError as error:
            package = "nvidia-cuda-nvrtc" + ("-cu12" if major == 12 else f"=={major}.*")
            raise Unavailable(f"NVRTC does not load ({error}): pip install '{package}'") from None
        version = c_int(), c_int()
        self._library.nvrtcVersion(*map(byref, version))
        self.version = f"{version[0].value}.{version[1].value}"
        # From 12.9 NVRTC has a cache, and a hit in it has no log of ptxas's to show the spills.
        has_cache = (version[0].value, version[1].value) >= (12, 9)
        self._options = (*_OPTIONS, "--no-cache") if has_cache else _OPTIONS

    def cubin(self, source: str, capability: tuple[int, int]) -> Cubin:
        """From the cache if it is there. A file starts with its hash, so damage is a miss."""
        text = (SOURCES / "hardware.cuh").read_text("utf-8") + source
        key = repr((self.version, self._options, capability, text))
        path = _cache_folder() / hashlib.sha256(key.encode()).hexdigest()[:32]
        with contextlib.suppress(OSError):
            stored = path.read_bytes()
            if stored[:32] == hashlib.sha256(stored[32:]).digest():
                return Cubin(stored[36:], int.from_bytes(stored[32:36]))
        cubin = self._compile(text, f"sm_{capability[0]}{capability[1]}")
        stored = cubin.spilled_bytes.to_bytes(4) + cubin.image
        with contextlib.suppress(OSError):  # The cache only saves time.
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
                file.write(hashlib.sha256(stored).digest() + stored)
            os.replace(file.name, path)
        return cubin

    def _compile(self, text: str, target: str) -> Cubin:
        library, program = self._library, c_void_p()
        options = [option.encode() for option in (f"--gpu-architecture={target}", *self._options)]

        def fetch(what: str) -> bytes:
            size = c_size_t()
            getattr(library, f"nvrtcGet{what}Size")(program, byref(size))
            result = ctypes.create_string_buffer(size.value)
            getattr(library, f"nvrtcGet{what}")(program, result)
            return result.raw

        library.nvrtcCreateProgram(byref(program), text.encode(), b"hardware.cuh", 0, None, None)
        try:
            failed = library.nvrtcCompileProgram(
                program, len(options), (c_char_p * len(options))(*options)
            )
            log = fetch("ProgramLog").decode(errors="replace").strip("\0\n ")
            if failed:
                raise Unavailable(f"NVRTC {self.version} does not compile it for {target}: {log}")
            return Cubin(fetch("CUBIN"), sum(map(int, re.findall(r"(\d+) bytes stack frame", log))))
        finally:
            library.nvrtcDestroyProgram(byref(program))


def _cache_folder() -> Path:
    usual = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "jseq")
    return Path(os.path.expanduser(os.environ.get("JSEQ_CACHE_DIR") or usual))
