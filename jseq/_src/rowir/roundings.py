"""Which results in bfloat16 the kernel may leave in float32, as XLA may too.

Rounding after each operation would cost more than the narrower products gain. A cast always rounds.
"""

from jseq._src.rowir.nodes import Node, ancestors
from jseq._src.rowir.operations import Op
from jseq._src.rowir.traced_step import Reading

# A last bit of an operand can change these by any amount.
_JUMPS = Op.lt, Op.le, Op.eq, Op.ne, Op.round, Op.round_away, Op.rem, Op.to_int, Op.as_int
_MOVES = Op.join, Op.select, Op.splat, Op.spread, Op.take, Op.put
_CHOICES = Op.max, Op.min, Op.greatest, Op.least, Op.fold_max


def dispensable(reading: Reading) -> set[Node]:
    """Both passes of a gradient get the same answer, so what they compare is rounded alike."""
    nodes = ancestors(ref for pieces in (*reading.y, *reading.state) for ref in pieces)
    # A derivative's test against a threshold, as relu's is, only picks the side of a kink.
    compared = (node for node in reading.nodes if not _is_threshold(node))
    jumping = [node for node in (*nodes, *compared) if node.op in (*_JUMPS, Op.fold_argmax)]
    kept = set(ancestors(ref for node in jumping for ref in node.operands))
    # Compensated sums, and rounding by adding a large number, count on what these lose.
    waiting = [ref.node for pieces in reading.state for ref in pieces]
    for node in nodes:
        may_cancel = node.op is Op.add and any(a.uniform or _negates(a) for a in node.reads)
        if node.op is Op.sub or may_cancel:
            waiting += node.reads
    seen = set()
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += node.reads if _negates(node) or node.op in (*_MOVES, *_CHOICES) else ()
    every = ancestors([*(node.whole for node in reading.nodes), *reading.tape])
    return {node for node in every if node.op is Op.held_as_bfloat16} - kept - seen


def _is_threshold(node: Node) -> bool:
    return node.op in (Op.lt, Op.le) and any(a.number is not None for a in node.reads)


def _negates(node: Node) -> bool:
    return node.op is Op.mul and any(a.number == -1 for a in node.reads)
