"""What the forward pass records. The backward pass computes the rest of what it needs again."""

import itertools
from collections.abc import Iterable

import numpy as np

from jseq._src.rowir.nodes import Node, Ref, ancestors
from jseq._src.rowir.operations import Op

# A derivative compares these with their operands, so both must come from the same arithmetic.
_NEVER_TAPED = (Op.max, Op.min, Op.greatest, Op.least, Op.fold_max)


def chosen_for(needed: list[Ref]) -> list[Ref]:
    """The ranges to record, so that `needed` follow from them with no forward product.

    By default these are the state and the products' results. A value computed from them is recorded
    instead if the tape does not grow by it, so an LSTM records its gates after their activations.
    """
    nodes = ancestors(needed)
    uses = _Uses(nodes)
    uses.add(needed, 1)
    for node in nodes:
        if node.linear or node in uses.taped or node.op in _NEVER_TAPED:
            continue
        if node.operands and (size := np.count_nonzero(uses.counts[node])):
            saved = -uses.add(node.operands, -1)
            if saved >= size or _is_reduction(node):
                uses.taped.add(node)
            else:
                uses.add(node.operands, 1)
    tape = [ref for node in nodes if node in uses.taped for ref in _ranges(node, uses.counts[node])]
    # Single numbers go last, where they leave the others aligned.
    return sorted(tape, key=lambda ref: ref.width == 1)


def _is_reduction(node: Node) -> bool:
    """Such a value is small, and takes a whole pass to repeat."""
    return node.op in (Op.sum, Op.fold_argmax) or (
        node.op is Op.contract and node.detail[-1].size > 1
    )


class _Uses:
    """For each element, how many operations of the backward pass read it."""

    def __init__(self, nodes: list[Node]) -> None:
        self.counts = {node: np.zeros(node.width, np.int32) for node in nodes}
        self.taped = {
            node
            for node in nodes
            if not node.linear and (node.op is Op.product or (node.op is Op.input and node.carried))
        }

    def add(self, refs: Iterable[Ref], change: int) -> int:
        """Adds or removes a reader of each, and returns by how much the tape grows."""
        growth, waiting = 0, list(refs)
        while waiting:
            ref = waiting.pop()
            counts = self.counts[ref.node]
            before = np.count_nonzero(counts)
            counts[ref.span] += change
            after = np.count_nonzero(counts)
            if ref.node in self.taped:
                growth += int(after - before)
            elif bool(before) != bool(after):
                waiting += ref.node.operands
        return growth


def _ranges(node: Node, counts: np.ndarray) -> list[Ref]:
    edges = np.flatnonzero(np.diff(counts > 0, prepend=False, append=False)).tolist()
    return [Ref(node, a, b - a) for a, b in list(itertools.pairwise(edges))[::2]]


def width_of(tape: Iterable[Ref]) -> int:
    """In floats. Its scalars are padded to whole cache lines, so that each row stays aligned."""
    widths = [ref.width for ref in tape]
    return sum(widths) + (-widths.count(1) % 16)
