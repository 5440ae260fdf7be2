"""Rewrites a step's graph into fewer instructions, in place."""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Iterator

from jseq._src.rowir.nodes import Node, Ref
from jseq._src.rowir.operations import PAIRS, Form, Op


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
        while ref in once and ref.node.op is Op.product:
            products.append(ref.node)
            if len(ref.node.operands) == 1:
                return products, []
            ref = ref.node.operands[1]
        return products, [ref]

    def factor_lateness(product: Node) -> int:
        return lateness[product.operands[0].node]

    def can_start(product: Node, addend: Ref) -> bool:
        if addend.node.uniform or addend.node.op in (Op.join, Op.place):
            return False
        if addend.node.op is Op.fixed:
            return True
        # It must be ready when the factor is, in a stage that there would be anyway.
        computed = bool(product.operands[0].node.operands)
        return addend in once and computed and 0 < lateness[addend.node] <= factor_lateness(product)

    for node in nodes:
        lateness[node] = max([node.carried, *(lateness[ref.node] for ref in node.operands)])
        lateness[node] += node.op is Op.product and lateness[node] > 0
        if node.op is not Op.add:
            continue
        (first, addends), (second, more) = map(terms, node.operands)
        products, addends = sorted(first + second, key=factor_lateness), addends + more
        if products and len(addends) <= 1 and all(can_start(products[0], a) for a in addends):
            for product in products:
                product.operands, addends = (product.operands[0], *addends), [product.whole]
            node.op, node.operands, node.detail = Op.product, product.operands, product.detail


def fuse_slopes(roots: list[Node], one: Node) -> None:
    """JAX's derivatives of tanh and of the logistic function become one instruction each."""
    nodes = in_order(roots)
    once = _read_once(nodes)
    readers = collections.Counter(ref.node for node in nodes for ref in node.operands)

    def pairs(ref: Ref, op: Op) -> list[tuple[Ref, ...]]:
        matches = ref.is_whole and ref.node.op is op and not ref.node.uniform
        return [ref.node.operands, ref.node.operands[::-1]] if matches else []

    def is_one_minus(ref: Ref, value: Ref) -> bool:
        return (Ref(one, 0, ref.width), value) in pairs(ref, Op.sub)[:1]

    def slopes(ref: Ref) -> Iterator[tuple[Op, Ref, Ref, tuple[Ref, ...]]]:
        """The instruction, its cotangent, the function's value, and anything that is added."""
        for given, slope in pairs(ref, Op.mul):  # given * (s * (1 - s))
            for value, rest in pairs(slope, Op.mul):
                if is_one_minus(rest, value):
                    yield Op.logistic_slope, given, value, ()
        for first, last in pairs(ref, Op.add):  # (addend + p) + p * t, where p = given * (1 - t)
            for part, *addends in [(first,), *(pairs(first, Op.add) if first in once else ())]:
                for again, value in pairs(last, Op.mul) if readers[part.node] == 2 else ():
                    for given, rest in pairs(part, Op.mul):
                        if again == part and is_one_minus(rest, value):
                            yield Op.tanh_slope, given, value, tuple(addends)

    for node in nodes:
        for name, given, value, addends in itertools.islice(slopes(node.whole), 1):
            factors = pairs(given, Op.mul) if given in once else []
            operands = (*(factors[0] if factors else (given, Ref(one, 0, node.width))), value)
            if addends:
                slope = dataclasses.replace(node, op=name, operands=operands)
                name, operands = Op.add, (*addends, slope.whole)
            node.op, node.operands = name, operands


def fuse_pairs(roots: list[Node], apart: bool) -> None:
    """Two operations become one where the kernel has it, and nothing else reads the first.

    With `apart`, what can be done before the steps is not drawn into them.
    """
    nodes = in_order(roots)
    once = _read_once(nodes)
    for node in nodes:
        for place, ref in enumerate(node.operands):
            first, others = ref.node, node.operands[:place] + node.operands[place + 1 :]
            second = "from" if node.op is Op.sub and place else node.op.name
            if (
                ref in once
                and (fused := PAIRS.get(f"{first.op.name}_{second}"))
                and first.uniform == (node.uniform and node.op is not Op.sum)
                and not (fused.form is Form.STRIDED and others[0].node.uniform)
                and not (apart and first.carried != node.carried)
            ):
                if fused.form is Form.STRIDED:
                    node.detail = first.detail
                node.op, node.operands = fused, (*first.operands, *others)
                break


def mark_carried(roots: list[Node]) -> None:
    for node in in_order(roots):
        node.carried |= any(ref.node.carried for ref in node.operands)
