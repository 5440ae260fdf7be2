"""A loop as machine code. The passes are, in order:

simplify.py   rewrites it into a few primitives on real arrays, with indexing.py
rows.py       finds an axis whose slices can go through it apart
control.py    writes LLVM IR that takes a block of those rows through all the steps
linker.py     compiles that, for call.py to run on XLA's threads
"""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core.primitives import scan_p

from jseq._src.backends import costs
from jseq._src.backends.costs import MachineWork
from jseq._src.backends.machine import arrays, call, elementwise, ir, linker, simplify
from jseq._src.backends.machine.control import Block
from jseq._src.backends.machine.ir import I64, Value
from jseq._src.backends.machine.memory import (
    Index,
    Memory,
    order_with_last,
    strides_of,
    vector_axis,
)
from jseq._src.backends.machine.parts import dtypes_of
from jseq._src.backends.machine.rows import Rows, rows_of
from jseq._src.core.requests import DERIVED, Way
from jseq._src.jax_utils import jaxprs
from jseq._src.jax_utils.jaxpr_types import Atom, Body, Parameters
from jseq._src.rowir.obstacles import Unsupported

_MOST_LINES = 60_000  # of IR
_LONG_STEP = 600  # equations, which would take too long to compile for several vectors
_FEW_REGISTERS = 5
_MOST_TASKS = 256
_MOST_SUMS = 8  # Each task adds up shares of its own, so that threads cannot change the order.
_WORK_OF_A_THREAD = 400_000  # instructions, below which waking one does not pay


class MachineLoop:
    """Making one writes the IR for a scan or a while loop, or raises `Unsupported`."""

    def __init__(self, settings: Parameters, spare_bytes: int) -> None:
        """`spare_bytes` is what transposed copies of its operands and results may take."""
        if reason := linker.missing():
            raise Unsupported(reason)
        program, self.captured = simplify.simplified(settings)
        self.body: Body = program.jaxpr
        self.spare_bytes, self.swapped = spare_bytes, self._swapped(settings)
        self.is_derived = jaxprs.mark_on(jaxprs.loop_body(settings)) in DERIVED
        made = (var.aval.dtype for one in jaxprs.equations_in(self.body) for var in one.outvars)
        widest = max((dtype.itemsize for dtype in made if dtype.kind == "f"), default=4)
        self.width = linker.vector_bytes() // widest
        options = rows_of(self.body, self.is_derived)
        found = [first := _Written(self, next(options, Rows()))]
        if 1 < first.rows.size <= self.width // 4:  # A wide state may fill the lanes better.
            found.append(_Written(self, Rows()))
        if first.work.transposed and not _is_long(self.body):  # Another axis may be last already.
            found += (_Written(self, rows) for rows in itertools.islice(options, 1))
        self.written = min(found, key=lambda a: costs.nanoseconds(Way.MACHINE_CODE, a.work, False))
        self.work, self.extra_bytes = self.written.work, self.written.extra_bytes

    def __str__(self) -> str:
        return "\n".join(filter(None, (*self.written.code.start, *self.written.code.lines)))

    def _swapped(self, settings: Parameters) -> set[Atom]:
        """The xs that XLA has with their first two axes the other way round."""
        body = jaxprs.opened(jaxprs.loop_body(settings))
        flags = [a in jaxprs.hints_on(body).swapped for a in body.invars for _ in dtypes_of(a.aval)]
        # From the end, since the arrays that simplifying has captured come first.
        return set(itertools.compress(self.body.invars[::-1], flags[::-1]))

    def __call__(self, operands: Sequence[Array], types: Sequence[ShapedArray]) -> list[Array]:
        parts = [part for a in operands for part in simplify.parts_of(a)]
        results = iter(self.written.run([*self.captured, *parts]))
        counts = (len(dtypes_of(aval)) for aval in types)
        return [
            simplify.whole(aval, list(itertools.islice(results, n)))
            for aval, n in zip(types, counts, strict=True)
        ]


class _Written:
    """The code of a task, which takes some blocks of rows in turn."""

    def __init__(self, loop: MachineLoop, rows: Rows) -> None:
        self._body = body = loop.body
        self.rows = rows
        self.lanes = min(rows.size, loop.width * _vectors_for(body, rows, loop.width))
        blocks = math.ceil(rows.size / self.lanes)
        self.tasks = min(blocks, _MOST_SUMS if rows.shares else _MOST_TASKS)
        ends = [a for a in (*body.invars, *body.outvars) if not jaxprs.is_literal(a)]
        long_axis = 0 if rows.axes else _long_axis(body, loop.width)
        # A block transposes its own rows of the xs and ys that fit the cache.
        self._exchanged = _within(loop.spare_bytes // 8 * blocks, _to_exchange(loop, rows))
        # XLA moves other arrays' rows last. One that is too large to copy is read where it lies.
        fastest = {a: vector_axis(a.aval.shape, long_axis) for a in ends} | rows.axes
        apart = (a for a in ends if fastest[a] != vector_axis(a.aval.shape, 0))
        copied = _within(2 * loop.spare_bytes, (a for a in apart if a not in self._exchanged))
        self._orders = {a: order_with_last(a.aval.shape, fastest[a]) for a in copied}
        # Swapping these back undoes `vmap`'s transposition, so XLA copies nothing.
        self._orders |= {a: [1, 0, *range(2, a.aval.ndim)] for a in self._exchanged & loop.swapped}
        with ir.Code(linker.vector_bytes(), long_axis) as self.code:
            largest = max(_sizes_made_in(body), default=0)
            self.code.hides_latency = (self.lanes if rows.axes else largest // 2) > loop.width
            # On single numbers, the library's tables beat a long series.
            sizes = _sizes_made_in(body, "log", "pow")
            self.code.calls_library = not rows.axes and max(sizes, default=0) == 1
            task = Value("%task", I64)
            start, end = (n * blocks / self.tasks for n in (task, task + 1))
            with ir.counted(end, start) as block:
                self._write(loop.captured, block, block == start)
        if len(self.code.lines) > _MOST_LINES:
            raise Unsupported("the step is too long to compile")
        vectors = math.ceil(self.lanes / loop.width) * blocks
        counts = {name: n * vectors for name, n in self.code.work.items()}
        instructions = counts.get("instructions", 0) + counts.get("in_products", 0) / 4
        self.threads = min(self.tasks, math.isqrt(int(instructions / _WORK_OF_A_THREAD)) + 1)
        if exchanged := _bytes(*self._exchanged):  # Each thread has its own copies.
            self.threads = min(self.threads, loop.spare_bytes * blocks // exchanged)
        sharers = min(self.threads, 2)
        self.work = MachineWork(
            **{name: n / sharers for name, n in counts.items() if name in MachineWork._fields},
            streamed=_bytes(*ends),
            transposed=_bytes(*copied) + _bytes(*self._exchanged - loop.swapped) / 3,
            calls=1,
            threads=sharers - 1,
        )
        self.extra_bytes = _bytes(*copied) + self.tasks * _bytes(*rows.shares.intersection(ends))
        # XLA's own count leaves this out, and a share has a copy in it for each lane.
        self.extra_bytes += self.threads * self.code.scratch

    def _write(self, captured: Sequence[Any], number: Value, is_first_of_task: Value) -> None:
        body, lanes, count = self._body, self.lanes, self.rows.size
        # The last block overlaps the one before it, so that every lane has a real row.
        first = ir.intrinsic("smin", number * lanes, count - lanes)
        block, is_new = Block(self.rows, lanes, first), ir.counting(first, lanes) >= number * lanes
        last: list[Callable[[], None]] = []

        def buffer(n: int, atom: Atom) -> Memory:
            like, shape = block.kind_of(atom), atom.aval.shape
            strides = strides_of(shape, self._order_of(atom))
            memory = Memory(f"%buffer{n}", shape, like.dtype, 1, strides, n < len(body.invars))
            if self.rows.holds_shares(atom):
                return memory.moved_by(Value("%task", I64) * atom.aval.size)
            if jaxprs.is_literal(atom) or (axis := self.rows.axes.get(atom)) is None:
                return memory
            own = arrays.replaced(strides, axis, 0)
            memory = Memory(memory.pointer, *like, own, memory.is_constant, strides[axis])
            memory = memory.moved_by(first * strides[axis])
            if atom not in self._exchanged:
                return memory
            packed = Memory.in_scratch(*like, is_row_major=True)
            if memory.is_constant:
                memory.exchange(packed)
            else:
                last.append(functools.partial(memory.exchange, packed))
            return packed

        def add_shares(memory: Memory, index: Index, shares: Value) -> None:
            add = elementwise.RULES["add"]
            earlier = ir.where(is_first_of_task, 0, memory.load(index))
            memory.store(index, add(earlier, ir.across(add, ir.where(is_new, shares, 0))))

        values = {var: arrays.in_memory(buffer(n, var)) for n, var in enumerate(body.invars)}
        for var, a in zip(body.invars, captured, strict=False):
            if isinstance(a, np.ndarray) and a.size <= arrays.SMALL and var not in self.rows.axes:
                values[var] = arrays.of_values(
                    [ir.constant(x, var.aval.dtype) for x in a.flat], block.kind_of(var)
                )
        stores = [
            functools.partial(add_shares, memory) if self.rows.holds_shares(atom) else memory.store
            for n, atom in enumerate(body.outvars, len(body.invars))
            for memory in [buffer(n, atom)]
        ]
        uses = jaxprs.uses_in(body.eqns, body.outvars)
        ys = {
            var
            for one in body.eqns
            if one.primitive.name == "scan"
            for var in one.outvars[jaxprs.scan_counts(one.params)[1] :]
            if uses[var] == 1
        }
        block.stores = {
            a: store
            for a, store in zip(body.outvars, stores, strict=True)
            if not jaxprs.is_literal(a) and a in ys
        }
        block.run(body.eqns, values, body.outvars)
        for atom, store in zip(body.outvars, stores, strict=True):
            if jaxprs.is_literal(atom) or atom not in block.stores:
                block.read(values, atom).write(store, block.kind_of(atom).lanes)
        for write in last:
            write()

    def _order_of(self, atom: Atom) -> list[int]:
        """Of its axes in its buffer."""
        usual = list(range(atom.aval.ndim))
        return usual if jaxprs.is_literal(atom) else self._orders.get(atom, usual)

    def run(self, operands: Sequence[Array]) -> list[Array]:
        def type_of(atom: Atom) -> jax.ShapeDtypeStruct:
            shape = [atom.aval.shape[axis] for axis in self._order_of(atom)]
            shares = [self.tasks] * self.rows.holds_shares(atom)
            return jax.ShapeDtypeStruct((*shares, *shape), atom.aval.dtype)

        def restored(atom: Atom, a: Array) -> Array:
            a = lax.reduce_sum(a, (0,)) if self.rows.holds_shares(atom) else a
            return lax.transpose(a, np.argsort(self._order_of(atom)).tolist())

        results = call.run(
            self.code,
            list(map(lax.transpose, operands, map(self._order_of, self._body.invars))),
            list(map(type_of, self._body.outvars)),
            tasks=self.tasks,
            threads=self.threads,
            scratch_bytes=self.code.scratch,
        )
        return list(map(restored, self._body.outvars, results))


def _to_exchange(loop: MachineLoop, rows: Rows) -> list[Atom]:
    """The xs and ys that a block should transpose for itself.

    Those of a gradient's two loops are left to XLA, where one's transposition undoes the other's.
    """
    (scan,) = loop.body.eqns
    fixed, carried = jaxprs.loop_counts(scan.params)
    stacks = (*scan.invars[fixed + carried :], *scan.outvars[carried:])
    return [
        a
        for a in stacks
        if scan.primitive is scan_p and rows.axes.get(a) == 1 and a.aval.size
        if a in loop.swapped or (not loop.is_derived and math.prod(a.aval.shape[2:]) > 1)
    ]


def _within(room: int, atoms: Iterable[Atom]) -> set[Atom]:
    """The smallest of them, up to that many bytes."""
    atoms = sorted(atoms, key=_bytes)
    sizes = itertools.accumulate(map(_bytes, atoms))
    return {a for a, size in zip(atoms, sizes, strict=True) if size <= room}


def _vectors_for(body: Body, rows: Rows, lanes: int) -> int:
    """For a block. More hide the latency of a step, as long as its carry fits the registers."""
    (loop,) = body.eqns
    carry = loop.outvars[: jaxprs.loop_counts(loop.params)[1]]
    held = sum(var.aval.size / (rows.size if var in rows.axes else 1) for var in carry)
    most = 1 if _is_long(body) else 4 if held <= _FEW_REGISTERS else 2
    steps = loop.params.get("length", costs.WHILE_STEPS)
    # If a second thread would pay, it needs a block of its own.
    blocks = 2 if steps * sum(_sizes_made_in(body)) / lanes > _WORK_OF_A_THREAD / 10 else 1
    return next((n for n in (4, 2) if n <= most and rows.size >= blocks * n * lanes), 1)


def _long_axis(body: Body, lanes: int) -> int:
    """The size of the axes that fill vectors best, or 0 if last axes do nearly as well.

    It serves rows that meet at each step, as particles do, or solves that must end together.
    """
    step = jaxprs.loop_body(body.eqns[0].params)
    made = (var for one in jaxprs.equations_in(step) for var in one.outvars)
    shapes = collections.Counter(var.aval.shape for var in made if var.aval.size > arrays.SMALL)

    def vectors_for_each_element(long_axis: int) -> float:
        sizes = ((s[vector_axis(s, long_axis) or 0], count) for s, count in shapes.items())
        return sum(count / min(size, lanes) for size, count in sizes)

    options = sorted({size for shape in shapes for size in shape if size >= lanes})
    best = min(options, key=vectors_for_each_element, default=0)
    return best if 1.25 * vectors_for_each_element(best) < vectors_for_each_element(0) else 0


def _sizes_made_in(body: Body, *names: str) -> list[int]:
    """By the step's equations of these names, or by all."""
    step = jaxprs.equations_in(jaxprs.loop_body(body.eqns[0].params))
    chosen = (one for one in step if not names or one.primitive.name in names)
    return [var.aval.size for one in chosen for var in one.outvars]


def _is_long(body: Body) -> bool:
    return sum(1 for _ in jaxprs.equations_in(body)) > _LONG_STEP


def _bytes(*atoms: Atom) -> int:
    return sum(a.aval.size * a.aval.dtype.itemsize for a in atoms)
