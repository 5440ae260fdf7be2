"""`dot_general`: of rows by a fixed matrix, of two vectors of one row, or summed over the rows."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jseq._src.rowir.graph import FEW_PIECES, MOST_PIECES, Graph, Ids, ids_of
from jseq._src.rowir.nodes import Matrix, Ref
from jseq._src.rowir.obstacles import MIXES_ROWS, Obstacle, Unsupported
from jseq._src.rowir.operations import Op
from jseq._src.rowir.values import Axes, Outer, Outside, View

_SMALL_MATRIX = 64


class Side(NamedTuple):
    """The roles of one operand's axes."""

    paired: Axes  # with an axis of the other, and kept
    summed: Axes
    free: Axes

    @property
    def order(self) -> Axes:
        return (*self.paired, *self.free, *self.summed)

    def sizes(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(
            math.prod(shape[a] for a in axes) for axes in (self.paired, self.free, self.summed)
        )

    def arranged(self, array: Any) -> Any:
        """As `[paired, free, summed]`."""
        return array.transpose(self.order).reshape(self.sizes(array.shape))


def sides_of(equation: Any) -> tuple[Side, Side]:
    summed, paired = equation.params["dimension_numbers"]

    def side(n: int) -> Side:
        named = (*paired[n], *summed[n])
        free = tuple(axis for axis in range(equation.invars[n].aval.ndim) if axis not in named)
        return Side(tuple(paired[n]), tuple(summed[n]), free)

    return side(0), side(1)


def result_axes(sides: tuple[Side, Side], n: int, axes: Axes) -> Axes:
    """Where the axes of operand `n` go."""
    if set(axes) & set(sides[n].summed):
        raise Unsupported(MIXES_ROWS)
    kept = (*sides[n].paired, *[None] * (n and len(sides[0].free)), *sides[n].free)
    return tuple(map(kept.index, axes))


class ProductReader:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        # Where `[x, h]` has cut a matrix: its array, a stride, and the first element after the cut.
        self._cuts: set[tuple[Outside, int, int]] = set()

    def by_matrix(self, equation: Any, n: int, rows: Ids, fixed: Outside) -> Ids:
        """`rows`, which is operand `n`, times `fixed`, as `[paired, left free, right free]`."""
        sides, rounds = sides_of(equation), _is_in_bfloat16(equation)
        factors, side = sides[n].arranged(rows), sides[1 - n]
        pairs, columns, _ = side.sizes(fixed.shape)
        view = fixed.in_memory()
        if not (matrices := _matrices(view, fixed.shape, side)):
            order = (*side.paired, *side.summed, *side.free)
            shape = (pairs, factors.shape[2], columns)
            copy = fixed.then(lambda a: jnp.transpose(a, order).reshape(shape), shape)
            matrices = _matrices(copy.in_memory(), shape, Side((0,), (1,), (2,)))
        result = np.array(
            [
                [self._times(vector, matrix._replace(rounds=rounds), columns) for vector in vectors]
                for vectors, matrix in zip(factors, matrices, strict=True)
            ]
        )
        return result.swapaxes(1, 2) if n else result

    def _times(self, vector: Ids, matrix: Matrix, columns: int) -> Ids:
        # The same cuts let the gradient of `x` wait until after the loop.
        edges = {0, columns}
        for array, stride, start in self._cuts:
            column, rest = divmod(start - matrix.offset, matrix.along)
            if (array, stride, rest) == (matrix.array, matrix.along, 0) and 0 < column < columns:
                edges.add(column)
        terms, depth = [], 0
        for factor in self._by_lateness(vector):
            top = matrix.offset + depth * matrix.down
            if depth:
                self._cuts.add((matrix.array, matrix.down, top))
            blocks = [
                self.graph.node(
                    Op.product,
                    end - begin,
                    [factor],
                    matrix._replace(offset=top + begin * matrix.along),
                )
                for begin, end in itertools.pairwise(sorted(edges))
            ]
            terms.append(np.concatenate([ids_of(block.whole) for block in blocks]))
            depth += factor.width
        return self.graph.folded(Op.add, terms)

    def _by_lateness(self, vector: Ids) -> list[Ref]:
        """The vector, cut apart where only one side has to wait for the state."""
        runs = itertools.groupby(
            self.graph.pieces(vector), lambda ref: ref.node.carried or ref.node.linear
        )
        return [self.graph.join(list(pieces)) for _, pieces in runs]

    def within_rows(self, sides: tuple[Side, Side], left: Ids, right: Ids) -> Ids:
        """The product of two arrays of one row, as `[paired, left free, right free]`."""
        return self.graph.contracted(
            sides[0].arranged(left)[:, :, None], sides[1].arranged(right)[:, None]
        )

    def over_rows(
        self, equation: Any, left: Ids, right: Ids, order: Axes, mixes: Obstacle
    ) -> Outside:
        """Summed over the rows, and so over time: a matrix's gradient, with its axes in `order`."""
        sides, aval = sides_of(equation), equation.outvars[0].aval
        factors = [sides[0].arranged(left), sides[1].arranged(right)]
        terms, paired = factors[0].shape[2], len(sides[0].paired)
        groups = np.split(np.arange(aval.ndim), [paired, paired + len(sides[0].free)])
        # The kernel's columns are made whichever factor's axes come last.
        if order and order[-1] in groups[1]:
            factors, groups = factors[::-1], [groups[0], groups[2], groups[1]]
        made = np.concatenate(groups).tolist()
        totals = [
            Outside(
                (len(a), len(b)),
                total=Outer(
                    tuple(self._by_lateness(a)), self.graph.joined(b), _is_in_bfloat16(equation)
                ),
                mixes=mixes,
            )
            for firsts, seconds in zip(*factors, strict=True)
            for a, b in zip(firsts.T, seconds.T, strict=True)
        ]

        def assemble(*blocks: Any) -> Any:
            sums = [sum(blocks[n + 1 : n + terms], blocks[n]) for n in range(0, len(blocks), terms)]
            whole = jnp.stack(sums).reshape([aval.shape[axis] for axis in made])
            return jnp.transpose(whole, tuple(map(made.index, order)))

        def permuted(again: Axes) -> Outside:
            return self.over_rows(equation, left, right, tuple(order[n] for n in again), mixes)

        def columns(start: int, width: int) -> Outside:
            whole: Any = totals[0].total
            part = Ref(whole.right.node, whole.right.offset + start, width)
            return Outside((shape[0], width), total=whole._replace(right=part), mixes=mixes)

        shape = tuple(aval.shape[axis] for axis in order)
        result = Outside(shape, assemble, tuple(totals), mixes=mixes, permuted=permuted)
        is_one_total = len(totals) == 1 and list(order) == made and shape == totals[0].shape
        result.columns = columns if is_one_total else None
        return result


def suits_gemm(sides: tuple[Side, Side], n: int, rows: Ids, fixed: tuple[int, ...]) -> bool:
    """Whether operand `n` times a fixed array is a few matrix products, and not many tiny ones."""
    (pairs, vectors, depth), columns = sides[n].sizes(rows.shape), sides[1 - n].sizes(fixed)[1]
    return _are_few(pairs * vectors, depth * columns)


def suits_outer_products(sides: tuple[Side, Side], left: Ids, right: Ids) -> bool:
    """The same for such a product's gradient."""
    (pairs, rows, terms), columns = sides[0].sizes(left.shape), sides[1].sizes(right.shape)[1]
    return _are_few(pairs * terms, rows * columns)


def _is_in_bfloat16(equation: Any) -> bool:
    return all(atom.aval.dtype == jnp.bfloat16 for atom in equation.invars)


def _are_few(products: int, weights: int) -> bool:
    return products <= (MOST_PIECES if weights >= _SMALL_MATRIX else FEW_PIECES)


def _matrices(view: View, shape: tuple[int, ...], side: Side) -> list[Matrix]:
    """One for each pair, unless the kernel cannot read them where they are."""
    _, columns, depth = side.sizes(shape)
    down, along = (_stride(shape, view.strides, axes) for axes in (side.summed, side.free))
    if down is None or along is None:
        return []
    if along in (0, 1) and (not down or down >= columns):
        down, along = down or columns, 1
    elif down in (0, 1) and along >= depth:
        down = 1
    else:
        return []
    steps = [[n * view.strides[axis] for n in range(shape[axis])] for axis in side.paired]
    return [
        Matrix(view.base, view.offset + sum(parts), down, along)
        for parts in itertools.product(*steps)
    ]


def _stride(shape: tuple[int, ...], strides: Sequence[int], axes: Axes) -> int | None:
    """The stride of several axes taken as one, if they have one. It is 0 for a single element."""
    axes = tuple(axis for axis in axes if shape[axis] > 1)
    if any(strides[a] != strides[b] * shape[b] for a, b in itertools.pairwise(axes)):
        return None
    return int(strides[axes[-1]]) if axes else 0
