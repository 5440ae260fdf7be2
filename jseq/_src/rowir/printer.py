"""A row graph as text."""

from collections.abc import Mapping, Sequence

from jseq._src.rowir.nodes import Node, Ref, ancestors
from jseq._src.rowir.operations import INT, Form, Op
from jseq._src.rowir.strides import Nest


def graph_text(results: Mapping[str, Sequence[Ref]]) -> str:
    """A line for each node that the named results need, and then one for each of those."""
    refs = [ref for pieces in results.values() for ref in pieces]
    nodes = [node for node in ancestors(refs) if node.op is not Op.number]
    numbers = {node: n for n, node in enumerate(nodes)}

    def name(ref: Ref) -> str:
        if ref.node.op is Op.number:
            return f"{ref.node.number:g}"
        is_part = not (ref.is_whole or ref.node.uniform)
        return f"%{numbers[ref.node]}" + f"[{ref.offset}:{ref.offset + ref.width}]" * is_part

    def line(node: Node) -> str:
        dtype = "i32" if node.dtype == INT else "f32"
        words = [node.op.name, ", ".join(map(name, node.operands)), _detail(node)]
        return f"%{numbers[node]}: {dtype}[{node.width}] = {' '.join(filter(None, words))}"

    ends = (f"{key} = {', '.join(map(name, pieces))}" for key, pieces in results.items())
    return "\n".join([*map(line, nodes), *ends])


def nest_text(nest: Nest) -> str:
    """Each loop as its size and its two operands' strides."""
    loops = [f"{size}:{a},{b}" for size, (a, b) in nest[:-1] if size > 1]
    size, (a, b) = nest[-1]
    return " ".join(["for", *loops, *[f"reducing {size}:{a},{b}"] * (size > 1)])


def _detail(node: Node) -> str:
    if node.op is Op.input:
        return "{}{}".format(*node.detail)
    if node.op is Op.product:
        return f"by a {node.operands[0].width}x{node.width} matrix"
    return nest_text(node.detail) if node.op.form is Form.STRIDED else ""
