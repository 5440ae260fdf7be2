"""The GPU kernel compiles for real GPUs, with the NVRTC of CUDA 12 and of CUDA 13."""

import functools
import types
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest

from bench.suites import GPU_CASES, ODD_GPU_CASES
from jseq._src.backends.cuda import gpu, plan
from jseq._src.backends.cuda.errors import Unavailable
from jseq._src.backends.cuda.kernel import Kernel, first_that_fits
from jseq._src.backends.cuda.nvrtc import Nvrtc
from jseq._src.core.cells import KINDS

GPUS = {
    "sm_80": plan.Limits("A100", (8, 0), 108, 163 << 10),
    "sm_89": plan.Limits("RTX 4090", (8, 9), 128, 99 << 10),
    "sm_90": plan.Limits("H100", (9, 0), 132, 227 << 10, tuple(112 // n for n in range(2, 17))),
    "sm_120": plan.Limits("RTX 5090", (12, 0), 170, 99 << 10, tuple(160 // n for n in range(2, 9))),
}
MODES = [(jnp.float32, 1), (jnp.bfloat16, 1), (jnp.float32, 2), (jnp.float16, 1)]
SMALL = Kernel(
    KINDS["gru"], plan.Plan(3, 8, 1, False, 16, 1, False), 1, np.dtype("f4"), False, False
)
compiler = functools.cache(Nvrtc)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JSEQ_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.parametrize("target", GPUS)
@pytest.mark.parametrize("number, case", list(enumerate(GPU_CASES + ODD_GPU_CASES)))
def test_the_benchmarks_layers_compile_without_spills(number, case, target):
    """Dtypes, flags and compilers take turns, so that each shape meets all of them."""
    turn, limits, kind = number + list(GPUS).index(target), GPUS[target], KINDS[case.cell]
    dtype, terms = MODES[turn % 4] if case.hidden <= 512 else MODES[turn % 2]
    compile = functools.partial(compiler(12 + number % 2).cubin, capability=limits.capability)
    for backward in (False, True):
        task = plan.Task(kind.gates, case.hidden, terms, backward, case.batch, case.directions)
        kernels = [
            Kernel(kind, one, case.directions, np.dtype(dtype), turn % 3 > 0, True)
            for one in plan.ranked(task, limits)
        ]
        kernel, cubin = first_that_fits(kernels, compile)
        assert cubin.image.startswith(b"\x7fELF")
        assert cubin.spilled_bytes == 0, kernel.plan


@pytest.mark.parametrize("major", [12, 13])
def test_spills_are_seen(major):
    too_large = SMALL._replace(plan=plan.Plan(3, 512, 1, False, 128, 1, False))
    assert compiler(major).cubin(too_large.source(), (8, 0)).spilled_bytes > 100
    assert compiler(major).version.startswith(f"{major}.")


@pytest.mark.parametrize("minor, uncached", [(8, False), (9, True)])
def test_nvrtcs_own_cache_is_off_where_it_has_one(minor, uncached, monkeypatch):
    """A hit in it has no log, and so no spills. It is in use only where there is a driver."""
    library = mock.Mock(wraps=compiler(12)._library)

    def version(*numbers):
        for number, value in zip(numbers, (12, minor), strict=True):
            number._obj.value = value

    library.nvrtcVersion = version
    monkeypatch.setattr("ctypes.CDLL", lambda _: library)
    assert Nvrtc(12).cubin(SMALL.source(), (9, 0)).image
    assert (b"--no-cache" in library.nvrtcCompileProgram.call_args.args[2]) == uncached


def test_cubins_are_kept_and_a_damaged_one_is_made_again(cache, monkeypatch):
    first = Nvrtc(13).cubin(SMALL.source(), (9, 0))
    (file,) = cache.iterdir()
    with monkeypatch.context() as patch:
        patch.delattr(Nvrtc, "_compile")
        assert Nvrtc(13).cubin(SMALL.source(), (9, 0)) == first
    file.write_bytes(file.read_bytes()[:1000])
    assert Nvrtc(13).cubin(SMALL.source(), (9, 0)) == first
    others = Nvrtc(13).cubin(SMALL.source(), (8, 0)), Nvrtc(12).cubin(SMALL.source(), (9, 0))
    assert len({first, *others}) == len(list(cache.iterdir())) == 3


def test_a_cache_that_cannot_be_written_is_done_without(cache):
    cache.write_text("a file, not a folder")
    assert compiler(13).cubin(SMALL.source(), (9, 0)).image


@pytest.mark.parametrize(
    "source, capability, cause",
    [("KERNEL recurrence() { wrong; }", (9, 0), "wrong"), ("", (99, 0), "sm_990")],
)
def test_a_failed_compilation_gives_its_cause(source, capability, cause):
    with pytest.raises(Unavailable, match=f"(?s)NVRTC 13.*{cause}"):
        compiler(13).cubin(source, capability)


@pytest.mark.parametrize("version, major", [("PJRT C API\ncuda 12090", "12"), ("cuda 13000", "13")])
def test_the_compiler_is_that_of_jaxs_cuda(version, major):
    client = types.SimpleNamespace(platform_version=version)
    assert gpu._compiler_of(client).version.startswith(f"{major}.")
