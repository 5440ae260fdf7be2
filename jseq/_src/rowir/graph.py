"""A step as a graph of operations on the vectors of one row.

An array of the step is known by the *ids* of its elements: which node holds each, and where. So
slices, joins, transposes and broadcasts only rearrange ids, and cost nothing when the step runs.
"""

import dataclasses
import itertools
from collections.abc import Container, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

Ids = np.ndarray
MOST_WIDTH = 1 << 24
# An operation on more pieces than this gathers them first.
MOST_PIECES = 64
# A program has a word for each number that it gathers, and an instruction for each slice it adds.
_MOST_GATHERED, _MOST_SLICES = 1 << 16, 1 << 10


class Unsupported(Exception):
    """What a graph cannot express. The argument goes on from the operation's name."""


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    """A vector of floats. Without operands it comes from outside, and `detail` says from where."""

    operation: str
    width: int
    operands: tuple["Ref", ...] = ()
    detail: Any = None
    uniform: bool = False  # It is one number, which stands for any width.
    index: int = 0  # greater than those of its operands
    carried: bool = False  # It depends on the state.
    linear: bool = False  # It depends on a cotangent.

    @property
    def whole(self) -> "Ref":
        return Ref(self, 0, self.width)


class Ref(NamedTuple):
    """A range of a node's elements."""

    node: Node
    offset: int
    width: int

    @property
    def is_whole(self) -> bool:
        return self.width == self.node.width

    @property
    def span(self) -> slice:
        return slice(self.offset, self.offset + (1 if self.node.uniform else self.width))


class Matrix(NamedTuple):
    """The `detail` of a product: element (k, j) is `array[offset + k * down + j * along]`."""

    array: Any
    offset: int
    down: int
    along: int


class Graph:
    """Makes nodes, and each only once."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._made: dict[Hashable, Node] = {}

    def node(
        self,
        operation: str,
        width: int,
        operands: Sequence[Ref] = (),
        detail: Hashable = None,
        *,
        uniform: bool = False,
        carried: bool = False,
        linear: bool = False,
    ) -> Node:
        key = operation, width, tuple(operands), detail
        if key not in self._made:
            if not width:
                raise Unsupported("has an empty operand")
            check_width(width)
            carried |= any(ref.node.carried for ref in operands)
            linear |= any(ref.node.linear for ref in operands)
            self._made[key] = Node(*key, uniform, len(self.nodes), carried, linear)
            self.nodes.append(self._made[key])
        return self._made[key]

    def number(self, value: float) -> Ids:
        with np.errstate(over="ignore"):
            bits = np.float32(value).tobytes()
        return ids_of(self.node("number", 1, detail=bits, uniform=True).whole).reshape(())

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
        return self.node("join", sum(ref.width for ref in pieces), pieces).whole

    def each(self, operation: str, *operands: Ids) -> Ids:
        """An operation applied element by element, with NumPy's broadcasting."""
        operands = np.broadcast_arrays(*operands)
        check_width(operands[0].size)
        parts = [ids_of(self._apply(operation, refs)) for refs in self._side_by_side(operands)]
        return np.concatenate(parts).reshape(operands[0].shape)

    def reduced(self, operation: str, pairwise: str, ids: Ids) -> Ids:
        """`operation` along the last axis of a matrix. `pairwise` is the same for two numbers."""
        groups, size = ids.shape
        if groups > MOST_PIECES < size:
            raise Unsupported(f"reduces more than {MOST_PIECES} groups of more than as many")
        # Along a leading axis, whole slices are combined.
        if size == 1 or groups > MOST_PIECES or (groups > 1 and ids[0, 1] != ids[0, 0] + 1):
            if size > _MOST_SLICES:
                raise Unsupported(f"reduces more than {_MOST_SLICES} slices")
            terms = list(ids.T)
            while len(terms) > 1:
                terms = [*terms[2:], self.each(pairwise, *terms[:2])]
            return terms[0]
        nodes = [self.node(operation, 1, [self.joined(row)], uniform=True) for row in ids]
        return np.concatenate([ids_of(node.whole) for node in nodes])

    def _side_by_side(self, operands: Sequence[Ids]) -> list[list[Ref]]:
        flat = [self._in_few_pieces(ids.ravel()) for ids in operands]
        cuts = np.logical_or.reduce([_cuts(ids) for ids in flat])
        return [[self._ref(ids, *span) for ids in flat] for span in _spans(cuts)]

    def _in_few_pieces(self, ids: Ids) -> Ids:
        """The same values, moved together if that saves instructions."""
        if not ids.size:
            raise Unsupported("has an empty operand")
        cuts = _cuts(ids)
        count = np.count_nonzero(cuts) + 1
        if count == 1:
            return ids
        if count <= MOST_PIECES and (count <= 8 or ids.size >= 4 * count):
            pieces = [self._ref(ids, *span) for span in _spans(cuts)]
            return ids_of(self.join(pieces)) if _can_be_made_in_place(pieces) else ids
        if ids.size > _MOST_GATHERED:
            raise Unsupported(f"rearranges more than {_MOST_GATHERED} numbers for each row")
        numbers, places = np.unique(ids // MOST_WIDTH, return_inverse=True)
        sources = [self.nodes[number].whole for number in numbers]
        starts = np.cumsum([0, *(ref.width for ref in sources)])
        indices = (starts[places] + ids % MOST_WIDTH).tobytes()
        return ids_of(self.node("gather", ids.size, [self.join(sources)], indices).whole)

    def _ref(self, ids: Ids, begin: int, end: int) -> Ref:
        number, offset = divmod(int(ids[begin]), MOST_WIDTH)
        node = self.nodes[number]
        if end - begin > 1 and ids[begin] == ids[begin + 1] and not node.uniform:
            node, offset = self.node("sum", 1, [Ref(node, offset, 1)], uniform=True), 0
        return Ref(node, offset, end - begin)

    def _apply(self, operation: str, operands: Sequence[Ref]) -> Ref:
        width = operands[0].width
        if operation in ("add", "mul"):  # They commute, so either order makes the same node.
            operands = sorted(operands, key=lambda ref: (ref.node.index, ref.offset))
            for one, other in (operands, operands[::-1]):
                if number_in(one.node) == {"add": 0, "mul": 1}[operation]:
                    return other
        if all(ref.node.uniform for ref in operands):
            operands = [ref.node.whole for ref in operands]
            return Ref(self.node(operation, 1, operands, uniform=True), 0, width)
        return self.node(operation, width, operands).whole


def check_width(width: int) -> None:
    if width >= MOST_WIDTH:
        raise Unsupported(f"makes {width} numbers for each row")


def ids_of(ref: Ref) -> Ids:
    first = ref.node.index * MOST_WIDTH + ref.offset
    return np.full(ref.width, first) if ref.node.uniform else np.arange(first, first + ref.width)


def number_in(node: Node) -> float | None:
    return float(np.frombuffer(node.detail, np.float32)[0]) if node.operation == "number" else None


def ancestors(refs: Iterable[Ref], known: Container[Node] = ()) -> list[Node]:
    """The nodes of `refs` and all that they are made of, short of those `known`, operands first."""
    found, waiting = set(), [ref.node for ref in refs]
    while waiting:
        if (node := waiting.pop()) not in found and node not in known:
            found.add(node)
            waiting += [ref.node for ref in node.operands]
    return sorted(found, key=lambda node: node.index)


def _cuts(ids: Ids) -> np.ndarray:
    """Between which neighbours one piece ends. A piece counts up by one, or repeats one id."""
    steps = np.diff(ids)
    repeats = steps == 0
    counts = steps == 1
    counts[1:] &= ~repeats[:-1]
    counts[:-1] &= ~repeats[1:]
    return ~(repeats | counts)


def _spans(cuts: np.ndarray) -> Iterable[tuple[int, int]]:
    return itertools.pairwise([0, *(np.flatnonzero(cuts) + 1).tolist(), cuts.size + 1])


def _can_be_made_in_place(pieces: Sequence[Ref]) -> bool:
    """Whether joining them costs nothing, and makes none wait for the state."""
    return (
        all(ref.is_whole and ref.node.operands and not ref.node.uniform for ref in pieces)
        and len({ref.node for ref in pieces}) == len(pieces)
        and len({(ref.node.carried, ref.node.linear) for ref in pieces}) == 1
    )
