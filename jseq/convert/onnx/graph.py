"""Walks an ONNX model's nodes, through subgraphs and local functions, with the names in scope."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from jseq.convert.common.guards import Budget, check_depth

STANDARD_DOMAINS = ("", "ai.onnx")
# Functions that call functions can expand without bound. This is about what a node costs here.
_NODE_BYTES = 1024
_VALUE_FIELDS = {"f", "i", "s", "t", "g", "floats", "ints", "strings", "tensors", "graphs"}


@dataclasses.dataclass(eq=False)
class Scope:
    """The values of one graph, or of one call of a function."""

    parent: "Scope | None" = None
    # By name: the node that computes it, its initializer, None for an input, or a Reference.
    values: dict[str, Any] = dataclasses.field(default_factory=dict)
    # The attributes of the enclosing function call.
    arguments: dict[str, Any] = dataclasses.field(default_factory=dict)

    def look_up(self, name: str) -> tuple["Scope", str, Any]:
        """The scope that defines a value, its name there, and its definition."""
        if name not in self.values:
            return self.parent.look_up(name) if self.parent else (self, name, None)
        value = self.values[name]
        return (
            value.scope.look_up(value.name) if isinstance(value, Reference) else (self, name, value)
        )

    def attributes(self, node: Any) -> dict[str, Any]:
        resolved = {
            a.name: self.arguments.get(a.ref_attr_name) if a.ref_attr_name else a
            for a in node.attribute
        }
        return {name: attribute for name, attribute in resolved.items() if attribute is not None}


@dataclasses.dataclass(frozen=True)
class Reference:
    """A function's input, which is a value of its caller."""

    scope: Scope
    name: str


def attribute_value(attribute: Any, field: str) -> Any:
    """The value of an attribute that must be in `field`, such as "i", "s" or "floats"."""
    filled = {described.name for described, _ in attribute.ListFields()} & _VALUE_FIELDS
    if field == "floats" and filled == {"ints"}:
        field = "ints"
    if filled - {field}:
        raise ValueError(f"the attribute {attribute.name} has a value of the wrong type")
    value = getattr(attribute, field)
    return list(value) if field in ("floats", "ints", "strings") else value


def operators_within(node: Any) -> set[str]:
    """The operators in a node's subgraphs, at any depth."""
    operators, pending = set(), [node]
    while pending:
        inner = [child for attribute in pending.pop().attribute for child in attribute.g.node]
        operators |= {str(child.op_type) for child in inner}
        pending += inner
    return operators


def walk(model: Any, budget: Budget) -> Iterator[tuple[Any, Scope]]:
    """Every node in file order, except calls of local functions, which are entered."""
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}

    def visit_graph(graph: Any, parent: Scope | None, depth: int) -> Iterator[tuple[Any, Scope]]:
        scope = Scope(parent, {value.name: None for value in graph.input})
        scope.arguments = parent.arguments if parent else {}
        scope.values |= {tensor.name: tensor for tensor in graph.initializer}
        scope.values |= {tensor.values.name: tensor for tensor in graph.sparse_initializer}
        return visit(graph.node, scope, depth)

    def visit(nodes: Any, scope: Scope, depth: int) -> Iterator[tuple[Any, Scope]]:
        check_depth(depth, "the ONNX graph")
        scope.values |= {name: node for node in nodes for name in node.output if name}
        for node in nodes:
            if function := functions.get((node.domain, node.op_type, node.overload)):
                size = _NODE_BYTES * (len(function.node) + 1) + function.ByteSize()
                budget.spend(f"expanding the function {function.name}", [size])
                call = Scope(arguments={a.name: a for a in function.attribute_proto})
                call.arguments |= scope.attributes(node)
                given = [*node.input, *[""] * len(function.input)]
                for inner, outer in zip(function.input, given, strict=False):
                    call.values[inner] = Reference(scope, outer)
                yield from visit(function.node, call, depth + 1)
                continue
            yield node, scope
            for attribute in scope.attributes(node).values():
                for graph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                    yield from visit_graph(graph, scope, depth + 1)

    return visit_graph(model.graph, None, 0)
