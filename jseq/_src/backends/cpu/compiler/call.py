"""One call of the interpreter: its arrays, and a program for each direction."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jseq._src.backends import library
from jseq._src.backends.cpu.compiler.assemble import Assembler, Block
from jseq._src.backends.ensemble import over_members
from jseq._src.backends.interface import Job
from jseq._src.core import dtypes
from jseq._src.core.operands import StepLayer
from jseq._src.core.packing import STRIP
from jseq._src.core.quantization import Quantized
from jseq._src.rowir import roundings
from jseq._src.rowir.nodes import Matrix, Ref
from jseq._src.rowir.operations import FLOAT, held_as
from jseq._src.rowir.traced_step import Reading
from jseq._src.rowir.values import Outside, computed, given_in

# Compiled programs outlive a release, so any change to the words' meaning needs a new name.
TARGET = "jseq_interpret_cpu4"
library.register(TARGET, "cpu", {"instantiate": "jseq_parse", "execute": "jseq_interpret"})
TAPE = np.dtype(np.uint32)
# As in csrc/kernel_api.h.
LAYOUTS = "rows", "columns", "strips"
MATRIX_DTYPES = FLOAT, np.dtype(jnp.bfloat16), np.dtype(np.float16), np.dtype(np.uint8)


@functools.cache
def _codes() -> dict[str, int]:
    return {name: code for code, name in enumerate(library.text("jseq_operations").split())}


class Call:
    """Each array is known by an `Outside`, which has the shape of one member's."""

    def __init__(self, job: Job, layer: StepLayer) -> None:
        self.job, self.layer, self.rank = job, layer, len(job.members)
        self.arrays: dict[Outside, Any] = {}  # After `run`, the results are among them.
        self.matrices: set[Outside] = set()  # which keep their dtypes
        self._results: dict[Outside, Any] = {}  # their dtypes
        self._programs: list[list[Any]] = []
        self.x, self.keep = (list(map(self.operand, part)) for part in (layer.x, layer.keep))

    def operand(self, array: Array) -> Outside:
        self.arrays[value := Outside(array.shape[self.rank :])] = array
        return value

    def result(self, *shape: int, dtype: Any = np.float32) -> Outside:
        self._results[value := Outside(shape)] = dtype
        return value

    def for_each_step(self, width: int, dtype: Any = np.float32) -> Outside:
        return self.result(self.job.steps, *self.job.batch, width, dtype=dtype)

    def value(self, outside: Outside, given: Mapping[Outside, Any]) -> Array:
        """Members that share all that it is made of share it too."""
        sources = given_in([outside])
        arrays = [given[a] if a in given else self.arrays[a] for a in sources]
        members = np.broadcast_shapes((1,) * self.rank, *(a.shape[: self.rank] for a in arrays))

        def compute(arrays: list[Array]) -> Array:
            return jnp.asarray(computed([outside], dict(zip(sources, arrays, strict=True)))[0])

        return over_members(compute, members)(arrays)

    def add(self, words: list[Any]) -> None:
        """The next direction's program."""
        self._programs.append(words)

    def has(self, array: Outside) -> bool:
        return array in self.arrays or array in self._results

    def run(self) -> None:
        if not self._results:
            return
        job, programs = self.job, self._programs
        used = {word.array for words in programs for word in words if isinstance(word, Block)}
        operands = {value: a for value, a in self.arrays.items() if value in used}
        numbers = {value: n for n, value in enumerate((*operands, *self._results))}

        def numbered(words: list[Any]) -> np.ndarray:
            parts = ((numbers[w.array], w.offset) if isinstance(w, Block) else (w,) for w in words)
            return np.array([number for part in parts for number in part], np.int64)

        types = [
            jax.ShapeDtypeStruct((*job.members, *a.shape), t) for a, t in self._results.items()
        ]
        arrays = (
            a if a.dtype == TAPE or value in self.matrices else a.astype(held_as(a.dtype))
            for value, a in operands.items()
        )
        results = library.ffi_call(
            TARGET,
            [*self.layer.flags, *arrays],
            types,
            rank=np.int32(self.rank),
            directions=np.int32(len(programs)),
            reverse=job.spec.reversed[0],
            steps=np.int64(job.steps),
            rows=np.int64(job.rows),
            unwind=job.is_backward,
            first=numbered(programs[0]),
            second=numbered(programs[1] if programs[1:] else [0]),
        )
        self.arrays.update(zip(self._results, results, strict=True))


class Direction(Assembler):
    """A direction's program, which knows where its parameters, `x` and `keep` are."""

    def __init__(self, call: Call, number: int, reading: Reading) -> None:
        super().__init__(_codes(), call.job.batch, roundings.dispensable(reading))
        self.call, self.number = call, number
        cell, spec = jax.tree.leaves(call.layer.cells[number]), call.job.spec
        self.parameters = dict(zip(reading.parameters, cell, strict=True))
        self._operands: dict[Outside, Outside] = {}
        flags = jax.tree.leaves(call.job.constant and call.job.constant.cells[number])
        self._constants = set(itertools.compress(reading.parameters, flags))
        self._packed: dict[Outside, Any] = {}
        if call.layer.packed:
            _, own = jax.tree.unflatten(
                jax.tree.structure(call.layer.cells[number]), reading.parameters
            )
            self._packed = {
                a: b for a, b in zip(own, call.layer.packed[number], strict=True) if b is not None
            }
        # A built-in cell rounds the operands of its products as the standard ones do.
        self.all_round = bool(spec.equations) and all(
            a.dtype == jnp.bfloat16 for a in (*cell, *call.layer.x)
        )
        for ref, x in zip(reading.inputs["x"], call.x, strict=True):
            self.supply(ref, self.stream(Block(x), ref.width))
        for ref, keep in zip(reading.inputs["keep"], call.keep, strict=True):
            self.supply(ref, self.rows_of(keep))

    def rows_of(self, array: Outside, role: str = "read") -> Ref:
        """Its part of an array `[D, *batch, width]`."""
        width = array.shape[-1]
        block = Block(array, self.number * self.call.job.rows * width)
        return self.stream(block, width, by_row=True, role=role)

    def steps_of(self, array: Outside, role: str = "read") -> Ref:
        """Its part of an array `[T, *batch, D * width]`."""
        width = array.shape[-1] // len(self.call.job.spec.reversed)
        return self.stream(Block(array, self.number * width), width, array.shape[-1], role=role)

    def finish(self) -> Outside | None:
        """Adds the program to the call, and returns the array of its totals."""
        totals = self.call.result(self.totals_width) if self.totals_width else None
        self.call.add(
            [
                word._replace(array=self._in_call(word.array)) if isinstance(word, Block) else word
                for word in self.words(totals)
            ]
        )
        return totals

    def matrix_words(self, matrix: Matrix, width: int) -> list[tuple[slice, list[Any]]]:
        array, offset, down, along, rounds = matrix
        rounds = rounds or self.all_round
        if array in self._packed:
            runs = self._in_strips(self._packed[array], array.shape[1], offset, width)
            return [(run, [rounds, *words]) for run, words in runs]
        if (dtype := self.call.arrays[own := self._in_call(array)].dtype) in dtypes.HALF:
            self.call.matrices.add(own)
        layout = LAYOUTS.index("rows" if along == 1 else "columns")
        code = MATRIX_DTYPES.index(dtype if dtype in dtypes.HALF else FLOAT)
        is_constant = self._constants.issuperset(given_in([array]))
        words = [rounds, layout, code, is_constant, max(down, along), Block(own, offset)]
        return [(slice(0, width), words)]

    def _in_strips(
        self, packed: Any, columns: int, first: int, width: int
    ) -> Iterator[tuple[slice, list[Any]]]:
        """A built-in cell multiplies by whole gates. A padded one is a run of its own."""
        is_int8 = isinstance(packed, Quantized)
        operands = jax.tree.map(self.call.operand, packed)
        strips, own = (packed.integers, operands.integers) if is_int8 else (packed, operands)
        self.call.matrices.add(own)
        gates, count = own.shape[:2]
        hidden, padded = columns // gates, count * STRIP
        size = width if hidden == padded else hidden
        for start in range(0, width, size):
            column = (first + start) // hidden * padded
            words: list[Any] = [LAYOUTS.index("strips"), MATRIX_DTYPES.index(strips.dtype), False]
            words += [gates * padded, Block(own, column * math.prod(own.shape[2:]) // STRIP)]
            if is_int8:  # Unlike a standard cell's h, a variant's may have outliers too.
                words += [True, Block(operands.rows), Block(operands.columns, 2 * column)]
                words += [Block(operands.offsets), Block(operands.products, column)]
            yield slice(start, start + size), words

    def _in_call(self, array: Outside) -> Outside:
        """Directions may have one reading, but not one cell."""
        if not self.call.has(array) and array not in self._operands:
            self._operands[array] = self.call.operand(self.call.value(array, self.parameters))
        return self._operands.get(array, array)
