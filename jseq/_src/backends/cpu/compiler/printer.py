"""Bytecode as text. It reads the words as csrc/vm/bytecode.cc does."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jseq._src.backends import library
from jseq._src.backends.cpu.compiler.call import LAYOUTS, MATRIX_DTYPES
from jseq._src.backends.cpu.compiler.program import FIRST_STREAM, TOTALS, Phase
from jseq._src.rowir.operations import Form, Op
from jseq._src.rowir.printer import nest_text
from jseq._src.rowir.strides import Level

_SPACES = "band", "step", "slot", "fixed", "totals"
_ROUNDS = " in bfloat16"


def bytecode_in(lowered: Any) -> list[str]:
    """The first direction's program, for each call of the interpreter in `jit(f).lower(...)`."""
    # MLIR prints a long array in hexadecimal, and a short one as a list.
    programs = re.findall(r'\bfirst = dense<(?:"0x(\w+)"|\[(.*?)\])>', lowered.as_text())
    return [
        bytecode_text(
            np.frombuffer(bytes.fromhex(digits), "<i8").tolist() or map(int, listed.split(","))
        )
        for digits, listed in programs
    ]


def bytecode_text(words: Iterable[int]) -> str:
    return "\n".join(_Disassembler(words).lines())


class _Disassembler:
    def __init__(self, words: Iterable[int]) -> None:
        self._words, self._names = iter(words), library.text("jseq_operations").split()

    def _take(self, count: int) -> list[int]:
        return [next(self._words) for _ in range(count)]

    def _times(self) -> range:
        return range(next(self._words))

    def _place(self) -> str:
        space, offset, is_uniform = self._take(3)
        name = _SPACES[space] if space < FIRST_STREAM else f"stream{space - FIRST_STREAM}"
        return f"{name}[{offset}]" + "*" * is_uniform

    def lines(self) -> Iterator[str]:
        widths = self._take(FIRST_STREAM)
        self._take(4 if widths[TOTALS] else 2)
        yield "spaces: " + ", ".join(f"{name} {n}" for name, n in zip(_SPACES, widths, strict=True))
        for number in self._times():
            width, _, by_step, is_written, _, array, _ = self._take(7)
            use = f"{'written' if is_written else 'read'} for each {'step' if by_step else 'row'}"
            yield f"stream{number}: array {array}, {width} wide, {use}"
        for phase in Phase:
            for stage in self._times():
                yield f"{phase.name.lower()}, stage {stage}:"
                line = self._product if next(self._words) else self._instruction
                yield from (f"  {line()}" for _ in self._times())
        for _ in self._times():
            (rows, columns), left, right = self._take(2), self._place(), self._place()
            rounds, array, _ = self._take(3)
            yield f"outer: array {array} += {left} x {right} ({rows}x{columns}){_ROUNDS * rounds}"

    def _instruction(self) -> str:
        code, width = self._take(2)
        op, result, detail = Op[self._names[code]], self._place(), ""
        if op.form is Form.STRIDED:
            loops = (self._take(3) for _ in range(4))
            detail = " " + nest_text(tuple(Level(size, (a, b)) for size, a, b in loops))
        elif op.form is Form.INDEXED:
            self._take(2)
        operands = ", ".join(self._place() for _ in op.value.types.partition(">")[0])
        return f"{result} = {op.name} {operands}{detail} ({width})"

    def _product(self) -> str:
        (depth, columns), result, factor = self._take(2), self._place(), self._place()
        (start,) = self._take(1)
        addend = f"fixed[{self._take(1)[0]}] + " if start == 2 else f"{result} + " * start
        rounds, layout, dtype, is_constant, _, array, _ = self._take(7)
        self._take(9 * (MATRIX_DTYPES[dtype] == np.uint8))
        matrix = f"{'constant ' * is_constant}array {array}"
        matrix += f" in {LAYOUTS[layout]}" * bool(layout) + f" of {MATRIX_DTYPES[dtype]}" * bool(
            dtype
        )
        return f"{result} = {addend}{factor} @ {matrix} ({depth}x{columns}){_ROUNDS * rounds}"
