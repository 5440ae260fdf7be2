"""The initial state of a node, if it is one that the model stores."""

from typing import Any

import numpy as np

from jseq.convert.common.guards import MAX_DEPTH
from jseq.convert.onnx.constants import FILLING, MOVING, Constants
from jseq.convert.onnx.graph import Scope

_NOT_ZERO = "is a constant that is not zero"
# These give zeros if all of their operands are zeros.
_KEEPING_ZERO = {"Abs", "Add", "Max", "Mean", "Min", "Neg", "Relu", "Sub", "Sum", "Tanh"}


class States:
    def __init__(self, constants: Constants) -> None:
        self._constants = constants
        self._known: dict[tuple[Scope, str], str | None] = {}
        self._batches = [constants.with_sizes(size) for size in (2, 3)]

    def shared_row(self, scope: Scope, name: str, batch_axis: int) -> np.ndarray | None:
        """The [D, H] that every row starts from, whatever the batch size, if there is one."""
        values = [constants.value_if_known(scope, name) for constants in self._batches]
        known = [value for value in values if value is not None and value.ndim == 3]
        inner, _, source = scope.look_up(name)
        if not known and getattr(source, "op_type", None) == "Expand" and source.input:
            # Its operand may have the one batch size that the model was exported for.
            operand = self._constants.value_if_known(inner, source.input[0])
            known = [operand] * 2 if operand is not None and operand.ndim == 3 else []
        rows = [row for value in known for row in np.moveaxis(value, batch_axis, 0)]
        is_shared = len(known) == 2 and rows and all(np.array_equal(r, rows[0]) for r in rows)
        return rows[0] if is_shared else None

    def remark(self, scope: Scope, name: str, depth: int = 0) -> str | None:
        """None if the value is zero or comes from the model's input, and otherwise what it is."""
        scope, name, source = scope.look_up(name)
        if source is not None and (scope, name) not in self._known:
            self._known[scope, name] = self._judge(scope, name, source, depth)
        return self._known.get((scope, name))

    def _judge(self, scope: Scope, name: str, source: Any, depth: int) -> str | None:
        operator = getattr(source, "op_type", None)
        value: np.ndarray | None
        if operator in FILLING:
            value = self._constants.fill_value(scope, source)
        else:
            value = self._constants.value_if_known(scope, name)
        if value is not None:
            return _NOT_ZERO if np.any(value != 0) else None
        if operator is None:
            return "is a constant that cannot be read, and may not be zero"

        def remarks(names: Any) -> list[str | None]:
            return [self.remark(scope, operand, depth + 1) for operand in names]

        # A constant may be expanded to a batch size that is known only at run time.
        looked_up = operator == "Gather" and _read_an_input(scope, source.input[1:])
        if operator in MOVING and not looked_up and depth < MAX_DEPTH:
            moved = source.input if operator == "Concat" else source.input[:1]
            return next(filter(None, remarks(moved)), None)
        if _read_an_input(scope, [name]):
            return None
        if depth < MAX_DEPTH and (
            (operator in _KEEPING_ZERO and not any(remarks(source.input)))
            or (operator in ("Mul", "MatMul") and not all(remarks(source.input)))
        ):
            return None
        return f"is computed from constants by {operator}, and may not be zero"


def _read_an_input(scope: Scope, names: Any) -> bool:
    """Whether these depend on the values, and not just the shape, of an input of the graph."""
    pending, seen = [(scope, name) for name in names if name], set()
    while pending:
        scope, name = pending.pop()
        scope, name, node = scope.look_up(name)
        if node is None:
            return True
        if hasattr(node, "op_type") and (scope, name) not in seen:
            seen.add((scope, name))
            if any(attribute.HasField("g") for attribute in node.attribute):
                return True  # A subgraph may read any name.
            if node.op_type not in ("Shape", "Size", "ConstantLike"):
                pending += [(scope, operand) for operand in node.input if operand]
    return False
