"""Rewrites a step's graph into fewer instructions, in place."""

import collections
from collections.abc import Iterable

from jseq._src.rows.graph import Node, Ref

_CHAINED = ("add", "sub", "mul")


def in_order(roots: Iterable[Node]) -> list[Node]:
    """The roots in their order, each after whatever it needs that has not yet come."""
    done: dict[Node, None] = {}
    waiting = list(roots)[::-1]
    while waiting:
        if missing := [ref.node for ref in waiting[-1].operands if ref.node not in done]:
            waiting += missing[::-1]
        else:
            done[waiting.pop()] = None
    return list(done)


def _read_once(nodes: list[Node]) -> set[Ref]:
    """The computed nodes that one instruction reads, whole, and no other."""
    readers = collections.Counter(ref.node for node in nodes for ref in node.operands)
    return {node.whole for node in nodes if node.operands and readers[node] == 1}


def fold_sums_into_products(roots: list[Node]) -> None:
    """A product starts from a second operand, if it has one: a bias, or a value that it overwrites.

    So `x W + b + h U` needs no addition, and what waits for the state comes last.
    """
    nodes = in_order(roots)
    once = _read_once(nodes)
    # 0 if it does not depend on the state, and otherwise one more than the products on the way.
    lateness: dict[Node, int] = {}

    def terms(ref: Ref) -> tuple[list[Node], list[Ref]]:
        products = []
        while ref in once and ref.node.operation == "product":
            products.append(ref.node)
            if len(ref.node.operands) == 1:
                return products, []
            ref = ref.node.operands[1]
        return products, [ref]

    def factor_lateness(product: Node) -> int:
        return lateness[product.operands[0].node]

    def can_start(product: Node, addend: Ref) -> bool:
        if addend.node.uniform or addend.node.operation in ("join", "place"):
            return False
        if addend.node.operation == "fixed":
            return True
        # It must be ready when the factor is, in a stage that there would be anyway.
        computed = bool(product.operands[0].node.operands)
        return addend in once and computed and 0 < lateness[addend.node] <= factor_lateness(product)

    for node in nodes:
        lateness[node] = max([node.carried, *(lateness[ref.node] for ref in node.operands)])
        lateness[node] += node.operation == "product" and lateness[node] > 0
        if node.operation != "add":
            continue
        (first, addends), (second, more) = map(terms, node.operands)
        products, addends = sorted(first + second, key=factor_lateness), addends + more
        if products and len(addends) <= 1 and all(can_start(products[0], a) for a in addends):
            for product in products:
                product.operands, addends = (product.operands[0], *addends), [product.whole]
            node.operation, node.operands, node.detail = "product", product.operands, product.detail


def fuse_pairs(roots: list[Node]) -> None:
    """Two operations become one wherever the kernel has it, and nothing else reads the first."""
    nodes = in_order(roots)
    once = _read_once(nodes)
    for node in nodes:
        for place, ref in enumerate(node.operands):
            first, second = ref.node.operation, node.operation
            if ref not in once:
                continue
            if first == "mul" and second in ("sum", "total") and not ref.node.uniform:
                node.operation, node.operands = f"mul_{second}", ref.node.operands
                break
            if first in _CHAINED and second in _CHAINED and ref.node.uniform == node.uniform:
                node.operation = f"{first}_{'from' if second == 'sub' and place else second}"
                node.operands = (*ref.node.operands, node.operands[1 - place])
                break
