"""The passes that make fewer instructions of a step's graph."""

import collections
import itertools
from collections.abc import Iterator
from dataclasses import replace

from jseq._src.backends.cpu.compiler.program import Program, in_order
from jseq._src.rowir.nodes import Node, Ref
from jseq._src.rowir.operations import PAIRS, Form, Op


def mark_carried(program: Program) -> Program:
    carried: set[Node] = set()
    for node in in_order(program.roots):
        if node.carried or not carried.isdisjoint(node.reads):
            carried.add(node)
    return program.edited({a: replace(a, carried=True) for a in carried if not a.carried})


def _read_once(nodes: list[Node]) -> set[Ref]:
    """The computed nodes that one instruction reads, whole, and no other."""
    readers = collections.Counter(ref.node for node in nodes for ref in node.operands)
    return {node.whole for node in nodes if node.operands and readers[node] == 1}


def fold_sums_into_products(program: Program) -> Program:
    """A product starts from a second operand, if it has one: a bias, or a value that it overwrites.

    So `x W + b + h U` needs no addition, and what waits for the state comes last.
    """
    nodes = in_order(program.roots)
    once, now = _read_once(nodes), {node: node for node in nodes}
    # 0 if it does not depend on the state, and otherwise one more than the products on the way.
    lateness: dict[Node, int] = {}

    def terms(ref: Ref) -> tuple[list[Node], list[Ref]]:
        products = []
        while ref in once and now[ref.node].op is Op.product:
            products.append(ref.node)
            if len(now[ref.node].operands) == 1:
                return products, []
            ref = now[ref.node].operands[1]
        return products, [ref]

    def factor_lateness(product: Node) -> int:
        return lateness[now[product].operands[0].node]

    def can_start(product: Node, addend: Ref) -> bool:
        if addend.node.uniform or addend.node.op in (Op.join, Op.place):
            return False
        if addend.node.op is Op.fixed:
            return True
        # It must be ready when the factor is, in a stage that there would be anyway.
        computed = bool(now[product].operands[0].node.operands)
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
                last = replace(now[product], operands=(now[product].operands[0], *addends))
                now[product], addends = last, [product.whole]
            now[node] = replace(node, op=Op.product, operands=last.operands, detail=last.detail)
    return program.edited(now)


def fuse_slopes(program: Program) -> Program:
    """JAX's derivatives of tanh and of the logistic function become one instruction each."""
    nodes = in_order(program.roots)
    once, now = _read_once(nodes), {node: node for node in nodes}
    readers = collections.Counter(ref.node for node in nodes for ref in node.operands)

    def pairs(ref: Ref, op: Op) -> list[tuple[Ref, ...]]:
        node = now[ref.node]
        matches = ref.is_whole and node.op is op and not node.uniform
        return [node.operands, node.operands[::-1]] if matches else []

    def is_one_minus(ref: Ref, value: Ref) -> bool:
        return (Ref(program.one, 0, ref.width), value) in pairs(ref, Op.sub)[:1]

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
            operands = (
                *(factors[0] if factors else (given, Ref(program.one, 0, node.width))),
                value,
            )
            if addends:
                slope = replace(node, op=name, operands=operands)
                name, operands = Op.add, (*addends, slope.whole)
            now[node] = replace(node, op=name, operands=operands)
    return program.edited(now)


def fuse_pairs(program: Program) -> Program:
    """Two operations become one where the kernel has it, and nothing else reads the first.

    In a small step, what can be done before the steps is not drawn into them.
    """
    nodes = in_order(program.roots)
    once, now = _read_once(nodes), {node: node for node in nodes}
    for node in nodes:
        for place, ref in enumerate(node.operands):
            first, others = now[ref.node], node.operands[:place] + node.operands[place + 1 :]
            second = "from" if node.op is Op.sub and place else node.op.name
            if (
                ref in once
                and (fused := PAIRS.get(f"{first.op.name}_{second}"))
                and first.uniform == (node.uniform and node.op is not Op.sum)
                and not (fused.form is Form.STRIDED and others[0].node.uniform)
                and not (program.is_small and first.carried != node.carried)
            ):
                detail = (first if fused.form is Form.STRIDED else node).detail
                operands = *first.operands, *others
                now[node] = replace(node, op=fused, operands=operands, detail=detail)
                break
    return program.edited(now)
