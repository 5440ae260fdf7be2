"""Turns LLVM IR into one block of code and constants, which runs from the start of any page."""

import contextlib
import functools
import platform
import struct
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

from jseq._src.backends import library
from jseq._src.backends.machine import ir
from jseq._src.jax_utils import trace_cache
from jseq._src.rowir.obstacles import Unsupported


class _Target(NamedTuple):
    architecture: str
    cpu: str
    features: str
    vector_bytes: int


# No more than dispatch.cc checks for, so that the handler can tell whether a CPU runs the code.
_TARGETS = {
    "avx512": _Target("x86_64", "x86-64", "+avx512f,+avx512dq,+avx512vl,+avx512bw,+fma", 64),
    "avx2": _Target("x86_64", "x86-64", "+avx2,+fma", 32),
    "neon": _Target("aarch64", "generic", "+neon,+reserve-x18", 16),  # macOS owns x18.
}
# llvmlite's `add_..._pass`, in order. The back end moves invariants out of loops by itself.
_PASSES = "sroa", "instruction_combine", "simplify_cfg"
_FUNCTIONS_SHARE = 0.05  # of a program's lines, from which latency matters more than spills
_switch_lock = threading.Lock()  # so that the same IR always gives the same code


@functools.cache
def _llvm() -> Any:
    from llvmlite import binding

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding


def isa() -> str:
    """The instruction set to compile for, or "" if there is none. It follows JSEQ_ISA."""
    if platform.machine() in ("arm64", "aarch64"):
        return "neon"
    return next((name for name in _TARGETS if library.text("jseq_isa").startswith(name)), "")


def vector_bytes() -> int:
    return _TARGETS[isa()].vector_bytes


@functools.cache
def missing() -> str | None:
    """Why there can be no machine code here."""
    if reason := library.load().missing:
        return reason
    if not isa():
        return "machine code needs x86-64 with AVX2 and FMA, or arm64"
    try:
        version = _llvm().llvm_version_info
    except (ImportError, OSError) as error:
        return f"llvmlite is not installed, or does not load ({error})"
    return None if version >= (20,) else "llvmlite is older than 0.45"


def module_text(code: ir.Code, buffers: int) -> str:
    """The body is a function of its own, because only parameters can be `noalias`."""
    names = [f"%buffer{n}" for n in range(buffers)]
    parameters = ["i64 %task", "ptr noalias align 64 %scratch", "ptr noalias %library"]
    every = ", ".join([*parameters, *(f"ptr noalias {name}" for name in names)])
    lines = [*code.declarations, f"define void @entry(ptr %buffers, {', '.join(parameters)}) #0 {{"]
    for n, name in enumerate(names):
        lines.append(f"%place{n} = getelementptr ptr, ptr %buffers, i64 {n}")
        lines.append(f"{name} = load ptr, ptr %place{n}")
    lines += [f"call void @body({every})", "ret void", "}"]
    lines += [f"define internal void @body({every}) noinline #0 {{", *code.start, *code.lines]
    return "\n".join([*lines, "ret void", "}"])


@trace_cache.recent
def compiled(text: str, name: str | None = None) -> bytes:
    """For the instruction set of that name, or for this machine's. The entry is at offset 0."""
    return _linked(_emitted(text, name or isa()))


def assembly(text: str, name: str | None = None) -> str:
    """What `compiled` holds, to read."""
    return _emitted(text, name or isa(), "emit_assembly")


def _emitted(text: str, name: str, emit: str = "emit_object") -> Any:
    llvm, target = _llvm(), _TARGETS[name]
    is_native = (name == "neon") == (isa() == "neon")
    triple = f"{target.architecture}-unknown-linux-gnu"  # ELF, on macOS too
    machine = llvm.Target.from_triple(triple).create_target_machine(
        target.cpu, target.features, opt=2, reloc="pic", codemodel="small"
    )
    # LLVM for Arm aborts when it merges a truncation of three 64-bit lanes into a store of bytes.
    text = text.replace("store <3 x i8>", "store volatile <3 x i8>")
    text = f"""{text}
        attributes #0 = {{ nounwind "no-builtins" "no-jump-tables"="true"
        "tune-cpu"="{llvm.get_host_cpu_name() if is_native else "generic"}"
        "prefer-vector-width"="512" "min-legal-vector-width"="512" }}"""
    header = f'target triple = "{triple}" target datalayout = "{machine.target_data}" '
    # A context never frees its constants, and the global one is Numba's too.
    with (
        machine,
        _switch_lock,
        _keeping_chains_interleaved(text),
        llvm.create_context() as context,
        llvm.parse_assembly(header + text, context) as module,
        llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()) as builder,
        llvm.create_new_module_pass_manager() as passes,
    ):
        module.verify()  # Passes abort the process on what this raises for.
        for one in _PASSES:
            getattr(passes, f"add_{one}_pass")()
        passes.run(module, builder)
        return getattr(machine, emit)(module)


@contextlib.contextmanager
def _keeping_chains_interleaved(text: str) -> Iterator[None]:
    """To save registers, LLVM runs a block's vectors through a long function one after another.

    The CPU cannot look far enough ahead to overlap them. The only switch is the whole process's:
    meanwhile it also changes how Numba's code is scheduled, but not what that computes.
    """
    in_functions = text.count("@llvm.fma.") + text.count("@llvm.fshl.")
    # LLVM exits on an option that it does not know.
    if in_functions < _FUNCTIONS_SHARE * text.count("\n") or _llvm().llvm_version_info >= (23,):
        yield
        return
    _llvm().set_option("", "-misched-regpressure=false")
    try:
        yield
    finally:
        _llvm().set_option("", "-misched-regpressure=true")


class _Section(NamedTuple):
    kind: int
    flags: int
    data: bytes
    link: int
    info: int
    alignment: int


# The values that the ELF specification gives them.
_RELOCATIONS, _WRITTEN, _LOADED, _EXECUTED = 4, 1, 2, 4
_X86_RELATIVE, _ARM_PAGE = (2, 4), 275
_ARM_OFFSET_SHIFTS = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}  # by the size of the load


def _linked(elf: bytes) -> bytes:
    table, count = struct.unpack_from("<Q12xH", elf, 40)
    headers = struct.iter_unpack("<4xIQ8xQQIIQ8x", elf[table : table + 64 * count])
    sections = [_Section(k, f, elf[at : at + size], *rest) for k, f, at, size, *rest in headers]
    blob, starts = bytearray(), {}
    for n, section in sorted(enumerate(sections), key=lambda s: not s[1].flags & _EXECUTED):
        if section.flags & (_LOADED | _WRITTEN) == _LOADED:
            blob += bytes(-len(blob) % max(section.alignment, 1))
            starts[n] = len(blob)
            blob += section.data
    for section in (s for s in sections if s.kind == _RELOCATIONS):
        symbols = sections[section.link]
        for offset, kind, symbol, addend in struct.iter_unpack("<QIIq", section.data):
            name, home, value = struct.unpack_from("<I2xHQ", symbols.data, 24 * symbol)
            if home not in starts or section.info not in starts:
                needed = sections[symbols.link].data[name:].partition(b"\0")[0].decode()
                raise Unsupported(f"its machine code needs {needed or 'writable data'}")
            _relocate(blob, kind, starts[section.info] + offset, starts[home] + value + addend)
    return bytes(blob)


def _relocate(blob: bytearray, kind: int, place: int, address: int) -> None:
    (word,) = struct.unpack_from("<I", blob, place)
    if kind in _X86_RELATIVE:
        word = (address - place) % 2**32
    elif kind == _ARM_PAGE:
        pages = (address >> 12) - (place >> 12)
        word |= (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5
    elif kind in _ARM_OFFSET_SHIFTS:
        word |= (address & 0xFFF) >> _ARM_OFFSET_SHIFTS[kind] << 10
    else:
        raise Unsupported(f"its machine code has a relocation of type {kind}")
    struct.pack_into("<I", blob, place, word)
