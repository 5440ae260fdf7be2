"""Writes a pass over one direction as the words that csrc/vm/bytecode.cc reads."""

import abc
import functools
import itertools
import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jseq._src.backends.cpu.compiler.program import (
    FIRST_STREAM,
    FIXED,
    STEP,
    TOTALS,
    Phase,
    Place,
    Program,
    room_for,
)
from jseq._src.backends.cpu.compiler.schedule import scheduled, written
from jseq._src.core.checks import Shape
from jseq._src.core.packing import STRIP
from jseq._src.rowir.nodes import Matrix, Node, Ref, ancestors
from jseq._src.rowir.operations import FLOAT, Form, Op
from jseq._src.rowir.values import Outside


class Block(NamedTuple):
    """An array of the call, from an element on. The words hold it until the arrays are numbered."""

    array: Outside
    offset: int = 0


class Assembler(abc.ABC):
    """Collects what a step reads and writes. Its own nodes are copies of those of the graph."""

    def __init__(self, codes: Mapping[str, int], batch: Shape, skipped: Container[Node]) -> None:
        self._codes, self._batch, self._skipped = codes, batch, skipped
        self._stores: dict[Node, Place] = {}
        self._totals: dict[Node, Place] = {}
        self._scatters: dict[Node, Place] = {}  # additions to the totals, at computed positions
        self._updates: dict[Node, Ref] = {}
        self._outers: list[Node] = []
        self._streams: list[list[Any]] = []
        self._fixed: list[Outside | np.ndarray] = []
        self._fixed_width = self._state_width = self.totals_width = 0
        self._copies: dict[Phase, list[tuple[Op, Ref, Place]]] = {phase: [] for phase in Phase}
        self._numbers: dict[bytes, Node] = {}
        self._own: dict[Node, Node] = {}
        self._sources: dict[Node, list[tuple[Ref, Ref]]] = {}

    @abc.abstractmethod
    def matrix_words(self, matrix: Matrix, width: int) -> list[tuple[slice, list[Any]]]:
        """How some columns are stored, for each run of them that is one product."""

    def stream(
        self, block: Block, width: int, stride: int = 0, *, by_row: bool = False, role: str = "read"
    ) -> Ref:
        """The rows of an array. `role` is "read", "written", or "zeroed" at masked steps too."""
        flags = not by_row, role != "read", role == "zeroed"
        self._streams.append([width, stride or width, *flags, block])
        return _at(Place(FIRST_STREAM + len(self._streams) - 1, 0), width)

    def fixed(self, vector: Outside | np.ndarray, uniform: bool = False) -> Ref:
        """A vector that is the same for all rows and steps."""
        (width,), place = vector.shape, Place(FIXED, self._fixed_width)
        self._fixed.append(vector)
        self._fixed_width += room_for(width)
        return Node(Op.fixed, width, detail=place, uniform=uniform).whole

    def _number(self, value: float, dtype: np.dtype = FLOAT) -> Node:
        vector = np.full(1, value, dtype)
        if vector.tobytes() not in self._numbers:
            self._numbers[vector.tobytes()] = self.fixed(vector, uniform=True).node
        return self._numbers[vector.tobytes()]

    def zeros(self, width: int) -> Ref:
        return Ref(self._number(0), 0, width)

    def state(self, width: int, first: Ref | None) -> Ref:
        """A vector that each row carries from step to step."""
        ref = _at(Place(STEP, self._state_width), width, carried=True)
        self._state_width += room_for(width)
        self.copy(Phase.START, first or self.zeros(width), ref)
        return ref

    def copy(self, phase: Phase, source: Ref, target: Ref, op: Op = Op.copy) -> None:
        """Outside the steps."""
        self._copies[phase].append((op, source, _place(target)))

    def total(self, width: int) -> Ref:
        self.totals_width += room_for(width)
        return _at(Place(TOTALS, self.totals_width - room_for(width)), width)

    def supply(self, ref: Ref, source: Ref) -> None:
        """Says where a range of the graph is to be found, so that it is not computed."""
        if ref.node.uniform and not source.node.uniform:
            source = Node(Op.splat, 1, (source,), uniform=True, index=ref.node.index).whole
        self._sources.setdefault(ref.node, []).append((ref, source))

    def compute(self, refs: Iterable[Ref]) -> list[Ref]:
        refs = list(refs)
        for node in ancestors(refs, known=self._sources.keys() | self._own.keys()):
            if node in self._skipped:
                self.supply(node.whole, self._own_ref(*node.operands))
            elif node.operands:
                operands = tuple(map(self._own_ref, node.operands))
                if node.op is Op.product or node.op.form is Form.INDEXED:
                    operands = tuple(map(_spread, operands))
                self._own[node] = Node(
                    node.op, node.width, operands, node.detail, node.uniform, node.index,
                    linear=node.linear,
                )  # fmt: skip
            elif node.op is Op.table:
                shape = (*self._batch, node.width)  # `vmap` may have added rows.
                table = node.detail.array.then(
                    functools.partial(jnp.broadcast_to, shape=shape), shape
                )
                self._own[node] = self.stream(Block(table), node.width, by_row=True).node
            elif node.number is not None:
                self._own[node] = self._number(node.number, node.dtype)
            else:
                self._own[node] = self.fixed(node.detail.array, node.uniform).node
        return list(map(self._own_ref, refs))

    def _own_ref(self, ref: Ref) -> Ref:
        for held, source in self._sources.get(ref.node, ()):
            if source.node.uniform:
                return Ref(source.node, 0, ref.width)
            if held.offset <= ref.offset < held.offset + held.width:
                return Ref(source.node, source.offset + ref.offset - held.offset, ref.width)
        return ref._replace(node=self._own[ref.node])

    def store(self, pieces: Sequence[Ref], target: Ref) -> None:
        self._stores |= {written(Op.copy, a): _place(b) for a, b in dealt(pieces, target)}

    def add_up(self, pieces: Sequence[Ref], total: Ref) -> None:
        self._totals |= {written(Op.total, a): _place(b) for a, b in dealt(pieces, total)}

    def add_at(self, updates: Ref, positions: Ref, total: Ref) -> None:
        operands = _spread(updates), _spread(positions)
        node = Node(Op.put_total, total.width, operands, index=updates.node.index, linear=True)
        self._scatters[node] = total.node.detail

    def carry(self, pieces: Sequence[Ref], state: Ref) -> None:
        self._updates |= {written(Op.copy, a): b for a, b in dealt(pieces, state) if a != b}

    def carry_sum(self, pieces: Sequence[Ref], state: Ref) -> None:
        sums = [
            Node(Op.add, new.width, (new, old), index=new.node.index, linear=True).whole
            for new, old in dealt(pieces, state)
        ]
        self.carry(sums, state)

    def add_outer_products(
        self, left: Sequence[Ref], right: Ref, total: Outside, rounds: bool
    ) -> None:
        right, offset = _spread(right), 0
        for factor in left:
            operands, detail = (_spread(factor), right), (rounds, Block(total, offset))
            self._outers.append(
                Node(Op.outer, 1, operands, detail, index=right.node.index, linear=True)
            )
            offset += factor.width * right.width

    def words(self, totals: Outside | None) -> list[Any]:
        """`totals` is the array for them, if there are any."""
        program = Program(
            list(self._stores),
            [*self._totals, *self._scatters],
            list(self._updates),
            self._outers,
            {**self._stores, **self._totals, **self._scatters, **self._updates},
            self._number(1),
            math.prod(self._batch),
            self._state_width,
        )
        program = scheduled(program)
        pool = Block(self._pool())
        words = [*program.widths, self._fixed_width, self.totals_width, pool]
        words += [*([Block(totals)] if totals else []), len(self._streams), *_flat(self._streams)]
        for phase, stages in program.stages.items():
            parts = [self._stage(stage, program.place_of) for stage in stages]
            if copies := self._copies[phase]:
                lines = [
                    [self._codes[op.name], a.width, *place, False, *_operand(a, program.place_of)]
                    for op, a, place in copies
                ]
                parts.append([False, len(lines), *_flat(lines)])
            words += [len(parts), *_flat(parts)]
        outers = [
            [
                *(a.width for a in node.operands),
                *_flat(_operand(a, program.place_of) for a in node.operands),
                *node.detail,
            ]
            for node in program.outers
        ]
        return [*words, len(outers), *_flat(outers)]

    def _pool(self) -> Outside:
        vectors = list(self._fixed)

        def joined(*arrays: Any) -> Any:
            # As floats, the bits of integers might not survive. But XLA counts a view as work.
            known = (a for a in vectors if isinstance(a, np.ndarray))
            dtype = FLOAT if all(a.dtype == FLOAT for a in (*known, *arrays)) else np.uint32
            given, parts = iter(arrays), [np.zeros(0, dtype)]
            for vector in vectors:
                xp, a = (jnp, next(given)) if isinstance(vector, Outside) else (np, vector)
                a = a if a.dtype == dtype else a.view(dtype)
                parts.append(xp.tile(a, STRIP) if a.size == 1 else xp.pad(a, (0, -a.size % STRIP)))
            runs = itertools.groupby(parts, lambda a: isinstance(a, np.ndarray))
            return jnp.concatenate(
                [a for known, run in runs for a in ([np.concatenate(list(run))] if known else run)]
            )

        return Outside(
            (self._fixed_width,), joined, tuple(a for a in vectors if isinstance(a, Outside))
        )

    def _stage(self, nodes: list[Node], place_of: Callable[[Ref], Place]) -> list[Any]:
        are_products = nodes[0].op is Op.product
        if are_products:
            lines = _flat(self._products(node, place_of) for node in nodes)
        else:
            lines = [self._instruction(node, place_of) for node in nodes]
        return [are_products, len(lines), *_flat(lines)]

    def _products(self, node: Node, place_of: Callable[[Ref], Place]) -> Iterable[list[Any]]:
        factor, *addends = node.operands
        for run, stored in self.matrix_words(node.detail, node.width):
            result = Ref(node, run.start, run.stop - run.start)
            start = [0]  # from nothing, from its own place, or from a bias
            for addend in addends:
                start = [1] if addend.node.operands else [2, place_of(addend).offset + run.start]
            places = [*_operand(result, place_of), *_operand(factor, place_of)]
            yield [factor.width, result.width, *places, *start, *stored]

    def _instruction(self, node: Node, place_of: Callable[[Ref], Place]) -> list[Any]:
        form, width = node.op.form, STRIP if node.uniform else node.width
        operands, sizes = [_operand(ref, place_of) for ref in node.operands], []
        if form is Form.ALONG:
            width = node.operands[0].width
        elif form is Form.INDEXED:
            sizes = [ref.width for ref in node.operands[:2]]
        elif form is Form.STRIDED:
            sizes = _flat((loop.size, *loop.strides) for loop in node.detail)
            # No operand is marked as uniform: the strides already read only its first element.
            operands[:2] = [[*place, False] for *place, _ in operands[:2]]
        head = [self._codes[node.op.instruction], width, *place_of(node.whole), False]
        return [*head, *sizes, *_flat(operands)]


def _spread(ref: Ref) -> Ref:
    """With each element in a place of its own."""
    if not ref.node.uniform:
        return ref
    return Node(Op.copy, ref.width, (ref,), index=ref.node.index).whole


def _at(place: Place, width: int, carried: bool = False) -> Ref:
    return Node(Op.place, width, detail=place, carried=carried, index=-1).whole


def _place(ref: Ref) -> Place:
    return ref.node.detail.plus(ref.offset)


def dealt(pieces: Sequence[Ref], target: Ref) -> list[tuple[Ref, Ref]]:
    """Each piece with its part of the target."""
    starts = itertools.accumulate((ref.width for ref in pieces), initial=target.offset)
    return [(ref, Ref(target.node, n, ref.width)) for ref, n in zip(pieces, starts, strict=False)]


def _flat(lists: Iterable[Iterable[Any]]) -> list[Any]:
    return list(itertools.chain.from_iterable(lists))


def _operand(ref: Ref, place_of: Callable[[Ref], Place]) -> list[int]:
    return [*place_of(ref), ref.node.uniform]
