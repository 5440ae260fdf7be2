"""Builds a step's graph of operations on the vectors of one row.

An array of the step is known by the *ids* of its elements: which node holds each, and where. So
slices, joins, transposes and broadcasts only rearrange ids. An operation on ids is cut into
*pieces*, each a range of one node. Where those would be many, the elements are first copied.
"""

import functools
import itertools
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from jseq._src.rowir import strides
from jseq._src.rowir.nodes import Node, Ref
from jseq._src.rowir.obstacles import Unsupported
from jseq._src.rowir.operations import FLOAT, INT, Op
from jseq._src.rowir.values import Supplied, constant

Ids = np.ndarray
MOST_WIDTH = 1 << 24
# The numbers of pieces above which an operation is tried as a nest of loops, and as a gather.
FEW_PIECES, MOST_PIECES = 4, 64
# A program has a word for each number that it gathers, and an instruction for each slice it adds.
_MOST_GATHERED, _MOST_SLICES = 1 << 16, 1 << 10
_ALONG_A_ROW = {Op.add: Op.sum, Op.max: Op.greatest, Op.min: Op.least}


class Graph:
    """Makes nodes, and each only once."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._made: dict[Hashable, Node] = {}

    def node(
        self,
        op: Op,
        width: int,
        operands: Sequence[Ref] = (),
        detail: Hashable = None,
        *,
        uniform: bool = False,
        carried: bool = False,
        linear: bool = False,
        dtype: np.dtype = FLOAT,
    ) -> Node:
        """`dtype` is that of a source. The table gives the others'."""
        if operands:
            dtype = op.result_type(*(ref.node.dtype for ref in operands))
        key = op, width, tuple(operands), detail
        if (key, dtype) not in self._made:
            if not width:
                raise Unsupported("has an empty operand")
            check_width(width)
            carried |= any(ref.node.carried for ref in operands)
            linear |= any(ref.node.linear for ref in operands)
            self.nodes.append(Node(*key, uniform, len(self.nodes), carried, linear, dtype))
            self._made[key, dtype] = self.nodes[-1]
        return self._made[key, dtype]

    def number(self, value: float, dtype: np.dtype = FLOAT) -> Ids:
        if dtype == INT and not -(2**31) <= value < 2**31:
            raise Unsupported(f"has the constant {value:.0f}, which needs more than 32 bits")
        with np.errstate(over="ignore"):
            bits = np.asarray(value).astype(dtype).tobytes()
        node = self.node(Op.number, 1, detail=bits, uniform=True, dtype=dtype)
        return ids_of(node.whole).reshape(())

    def integers(self, values: np.ndarray) -> Ids:
        if values.min() == values.max():
            return np.broadcast_to(self.number(values.flat[0], INT), values.shape)
        values = values.astype(INT)
        detail = Supplied(values.tobytes(), constant(values.ravel()))
        node = self.node(Op.vector, values.size, detail=detail, dtype=INT)
        return ids_of(node.whole).reshape(values.shape)

    def number_in(self, ids: Ids) -> float | None:
        """The one value of all the elements, if they are a constant."""
        return self.nodes[ids.flat[0] // MOST_WIDTH].number if _is_in_one_node(ids) else None

    def dtype_of(self, ids: Ids) -> np.dtype:
        if not ids.size:
            raise Unsupported("has an empty operand")
        return self.nodes[ids.flat[0] // MOST_WIDTH].dtype

    def pieces(self, ids: Ids) -> list[Ref]:
        """The ranges that hold the elements, in row-major order."""
        ids = self._in_few_pieces(ids.ravel())
        return [self._ref(ids, *span) for span in _spans(_cuts(ids))]

    def joined(self, ids: Ids) -> Ref:
        """One range that holds the elements side by side."""
        return self.join(self.pieces(ids))

    def join(self, pieces: Sequence[Ref]) -> Ref:
        if len(pieces) == 1 and not pieces[0].node.uniform:
            return pieces[0]
        return self.node(Op.join, sum(ref.width for ref in pieces), pieces).whole

    def each(self, op: Op, *operands: Ids | float) -> Ids:
        """An operation applied element by element, with NumPy's broadcasting. It takes numbers."""
        letters = op.value.types
        like = next(
            (a for a, n in zip(operands, letters, strict=False) if n == "*" and _is_ids(a)), None
        )
        types = {
            "f": FLOAT,
            "i": INT,
            "*": FLOAT if like is None else self.dtype_of(np.asarray(like)),
        }
        arrays = np.broadcast_arrays(
            *(
                a if _is_ids(a) else self.number(float(a), types[n])
                for a, n in zip(operands, letters, strict=False)
            )
        )
        check_width(arrays[0].size)
        if op is Op.mul and any(_piece_count(a.ravel()) > FEW_PIECES for a in arrays):
            outer = self._strided(Op.contract, *(a.reshape(-1, 1) for a in arrays))
            if outer is not None:
                return outer.reshape(arrays[0].shape)
        parts = [ids_of(self._apply(op, refs)) for refs in self._side_by_side(arrays)]
        return np.concatenate(parts).reshape(arrays[0].shape)

    def reduced(self, op: Op, ids: Ids) -> Ids:
        """Along the last axis of a matrix, by an operation on two numbers."""
        groups, size = ids.shape
        by_groups = op in _ALONG_A_ROW and (groups == 1 or size == 1 or ids[0, 1] == ids[0, 0] + 1)
        if size > 1 and (groups if by_groups else size) > FEW_PIECES:
            if op is Op.add and (sums := self._strided_sums(ids)) is not None:
                return sums
            if op is Op.max and by_groups:
                return self.strided(Op.fold_max, ids)
        if by_groups and size > 1 and groups <= MOST_PIECES:
            nodes = [
                self.node(_ALONG_A_ROW[op], 1, [self.joined(row)], uniform=True) for row in ids
            ]
            return np.concatenate([ids_of(node.whole) for node in nodes])
        if size > _MOST_SLICES:
            raise Unsupported(
                f"reduces an axis of {size} that the kernel would take slice by slice"
            )
        terms = list(ids.T)
        while len(terms) > 1:
            terms = [*terms[2:], self.each(op, *terms[:2])]
        return terms[0]

    def contracted(self, left: Ids, right: Ids) -> Ids:
        """The sums of products along the last axis, with NumPy's broadcasting."""
        shape = np.broadcast_shapes(left.shape, right.shape)
        check_width(int(np.prod(shape)))
        if shape[-1] > 1 and np.prod(shape[:-1]) > 1:
            for arranged in (lambda a: a, self.dense):
                factors = (
                    np.broadcast_to(arranged(a), shape).reshape(-1, shape[-1])
                    for a in (left, right)
                )
                if (sums := self._strided(Op.contract, *factors)) is not None:
                    return sums.reshape(shape[:-1])
        terms = self.each(Op.mul, left, right)
        return self.reduced(Op.add, terms.reshape(-1, shape[-1])).reshape(shape[:-1])

    def strided(self, op: Op, ids: Ids) -> Ids:
        """A reduction of one operand along the last axis of a matrix."""
        found = self._strided(op, ids)
        return found if found is not None else np.asarray(self._strided(op, self.dense(ids)))

    def dense(self, ids: Ids) -> Ids:
        """The same values, in one node and in row-major order."""
        return ids_of(self.joined(ids)).reshape(ids.shape)

    def _strided_sums(self, ids: Ids) -> Ids | None:
        factors = self._factors_of(ids)
        sums = self._strided(Op.contract, *factors) if factors else None
        ones = np.broadcast_to(self.number(1), ids.shape)
        return sums if sums is not None else self._strided(Op.contract, ids, ones)

    def _factors_of(self, ids: Ids) -> list[Ids]:
        """The two factors of each element, if they are all products that one node makes."""
        node, offsets = self.nodes[ids.flat[0] // MOST_WIDTH], ids % MOST_WIDTH
        if node.uniform or not _is_in_one_node(ids):
            return []
        if node.op is Op.mul:
            return [ids_of(ref)[offsets] for ref in node.operands]
        if node.op is Op.contract and node.detail[-1].size == 1:
            reads = (strides.visited(node.detail, n)[:, 0] for n in (0, 1))
            return [ids_of(ref)[at][offsets] for ref, at in zip(node.operands, reads, strict=True)]
        return []

    def _strided(self, op: Op, *operands: Ids) -> Ids | None:
        """For operands `[results, terms]`, unless no nest of loops visits them so."""
        held = list(map(self._in_one_node, operands))
        if any(a is None for a in held) or not (nest := strides.nest_for(held)):  # type: ignore[arg-type]
            return None
        starts = (divmod(int(np.asarray(a).flat[0]), MOST_WIDTH) for a in held)
        refs = [Ref(self.nodes[k], at, strides.extent(nest, n)) for n, (k, at) in enumerate(starts)]
        return ids_of(self.node(op, strides.results_of(nest), refs, nest).whole)

    def _in_one_node(self, ids: Ids) -> Ids | None:
        if _is_in_one_node(ids):
            return ids
        distinct, first, places = np.unique(ids, return_index=True, return_inverse=True)
        order = np.argsort(first)
        if _piece_count(distinct := distinct[order]) > MOST_PIECES:
            return None
        joined = self.join([self._ref(distinct, *span) for span in _spans(_cuts(distinct))])
        return ids_of(joined)[np.argsort(order)][places].reshape(ids.shape)

    def _side_by_side(self, operands: Sequence[Ids]) -> list[list[Ref]]:
        flat = [self._in_few_pieces(ids.ravel()) for ids in operands]
        cuts = np.logical_or.reduce([_cuts(ids) for ids in flat])
        return [[self._ref(ids, *span) for ids in flat] for span in _spans(cuts)]

    def _in_few_pieces(self, ids: Ids) -> Ids:
        """The same values, moved together if that saves instructions."""
        if not ids.size:
            raise Unsupported("has an empty operand")
        if (count := _piece_count(ids)) == 1:
            return ids
        if count > FEW_PIECES and (count > MOST_PIECES or _is_in_one_node(ids)):
            # Products are as cheap to make again in another order as to move.
            column = ids[:, None]
            factors = self._factors_of(column)
            moved = self._strided(Op.contract, *factors) if factors else None
            if moved is not None or (moved := self._strided(Op.spread, column)) is not None:
                return moved
        if count <= MOST_PIECES and (count <= 8 or ids.size >= 4 * count):
            pieces = [self._ref(ids, *span) for span in _spans(_cuts(ids))]
            return ids_of(self.join(pieces)) if _can_be_made_in_place(pieces) else ids
        if ids.size > _MOST_GATHERED:
            raise Unsupported(f"shuffles more than {_MOST_GATHERED} numbers in each row")
        numbers, places = np.unique(ids // MOST_WIDTH, return_inverse=True)
        sources = [self.nodes[number].whole for number in numbers]
        starts = np.cumsum([0, *(ref.width for ref in sources)])
        positions = self.joined(self.integers(starts[places] + ids % MOST_WIDTH))
        return ids_of(self.node(Op.take, ids.size, [self.join(sources), positions]).whole)

    def _ref(self, ids: Ids, begin: int, end: int) -> Ref:
        number, offset = divmod(int(ids[begin]), MOST_WIDTH)
        node = self.nodes[number]
        if end - begin > 1 and ids[begin] == ids[begin + 1] and not node.uniform:
            node, offset = self.node(Op.splat, 1, [Ref(node, offset, 1)], uniform=True), 0
        return Ref(node, offset, end - begin)

    def _apply(self, op: Op, operands: Sequence[Ref]) -> Ref:
        width = operands[0].width
        if op.value.identity is not None:  # It commutes, so either order makes the same node.
            operands = sorted(operands, key=lambda ref: (ref.node.index, ref.offset))
            for one, other in (operands, operands[::-1]):
                if one.node.number == op.value.identity:
                    return other
        if all(ref.node.uniform for ref in operands):
            operands = [ref.node.whole for ref in operands]
            return Ref(self.node(op, 1, operands, uniform=True), 0, width)
        return self.node(op, width, operands).whole

    def folded(self, op: Op, terms: Iterable[Ids]) -> Ids:
        return functools.reduce(functools.partial(self.each, op), terms)


def check_width(width: int) -> None:
    if width >= MOST_WIDTH:
        raise Unsupported(f"makes {width} numbers for each row")


def ids_of(ref: Ref) -> Ids:
    first = ref.node.index * MOST_WIDTH + ref.offset
    return np.full(ref.width, first) if ref.node.uniform else np.arange(first, first + ref.width)


def _is_ids(operand: object) -> bool:
    return isinstance(operand, np.ndarray | np.int64)


def _is_in_one_node(ids: Ids) -> bool:
    return bool(ids.min() // MOST_WIDTH == ids.max() // MOST_WIDTH)


def _cuts(ids: Ids) -> np.ndarray:
    """Between which neighbours one piece ends. A piece counts up by one, or repeats one id."""
    steps = np.diff(ids)
    repeats = steps == 0
    counts = steps == 1
    counts[1:] &= ~repeats[:-1]
    counts[:-1] &= ~repeats[1:]
    return ~(repeats | counts)


def _piece_count(ids: Ids) -> int:
    return int(np.count_nonzero(_cuts(ids))) + 1


def _spans(cuts: np.ndarray) -> Iterable[tuple[int, int]]:
    return itertools.pairwise([0, *(np.flatnonzero(cuts) + 1).tolist(), cuts.size + 1])


def _can_be_made_in_place(pieces: Sequence[Ref]) -> bool:
    """Whether joining them costs nothing, and makes none wait for the state."""
    return (
        all(ref.is_whole and ref.node.operands and not ref.node.uniform for ref in pieces)
        and len({ref.node for ref in pieces}) == len(pieces)
        and len({(ref.node.carried, ref.node.linear) for ref in pieces}) == 1
    )
