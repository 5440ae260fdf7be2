"""The values that an ONNX graph stores, or computes from those that it stores."""

import importlib
import math
from pathlib import Path
from typing import Any

import numpy as np

from jseq.convert.common.guards import Budget, check_depth, require
from jseq.convert.onnx.graph import STANDARD_DOMAINS, Scope

# These only move the values of their first input, or Concat those of all.
_MOVING = {
    *("Cast", "CastLike", "Concat", "Expand", "Flatten", "Gather", "Identity", "Reshape"),
    *("Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
}
_BROADCASTING = {"Add", "Div", "Equal", "Mul", "Pow", "Sub", "Where"}
_QUANTISING = {"DequantizeLinear", "QuantizeLinear"}
# The operators that are evaluated: those whose result's size `_size_bound` knows beforehand.
_FOLDED = _MOVING | _BROADCASTING | _QUANTISING | {"Neg", "ReduceL2", "ReduceSum", "Shape", "Sqrt"}
# The first opset for which onnx.reference has both quantising operators. Older ones are subsets.
_QUANTISING_OPSET = 19


class Constants:
    """Evaluates values on demand, so that the rest of a large model costs nothing."""

    def __init__(self, model: Any, folder: Path | None, budget: Budget) -> None:
        self._onnx = require("onnx", "Reading an ONNX model")
        versions = [o.version for o in model.opset_import if o.domain in STANDARD_DOMAINS]
        self._opset = min([*versions, self._onnx.defs.onnx_opset_version()])
        self._folder = folder
        self._budget = budget
        self._external_files: set[Path] = set()
        self._known: dict[tuple[Scope, str], np.ndarray | str] = {}

    def value(self, scope: Scope, name: str) -> np.ndarray:
        result = self._evaluate(scope, name, 0)
        if isinstance(result, str):
            raise ValueError(f"the weight {name!r} is not a constant: it depends on {result}")
        self._budget.spend(name, result.shape, result.itemsize)  # Many nodes may each copy it.
        return result

    def holds_nonzero_constant(self, scope: Scope, name: str) -> bool:
        """Also where the constant is expanded to a batch size that is known only at run time."""
        pending, seen = [(scope, name)], set()
        while pending:
            scope, name = pending.pop()
            scope, name, node = scope.look_up(name)
            operator = getattr(node, "op_type", None)
            if node is None or (scope, name) in seen:
                continue
            seen.add((scope, name))
            if operator == "ConstantOfShape":
                value: Any = self._fill_value(scope, node)
            elif operator in (None, "Constant") or self._is_constant(scope, name):
                value = self._evaluate(scope, name, 0)
            else:
                if operator in _MOVING:
                    inputs = node.input if operator == "Concat" else node.input[:1]
                    pending += [(scope, source) for source in inputs]
                elif not _reads_an_input(scope, node):
                    return True
                continue
            if isinstance(value, str) or np.any(value != 0):
                return True
        return False

    def _is_constant(self, scope: Scope, name: str) -> bool:
        try:
            return not isinstance(self._evaluate(scope, name, 0), str)
        except ValueError:  # Such as a long chain of operators on the model's input.
            return False

    def _evaluate(self, scope: Scope, name: str, depth: int) -> np.ndarray | str:
        """The value, or what keeps it from being constant."""
        check_depth(depth, f"the computation of {name!r}")
        scope, name, source = scope.look_up(name)
        if (scope, name) not in self._known:
            if source is None:
                return f"the input {name!r}; bind that as an initializer"
            if isinstance(source, self._onnx.NodeProto):
                results = self._run(scope, source, depth)
                for index, output in enumerate(source.output):
                    self._known[scope, output] = (
                        results if isinstance(results, str) else results[index]
                    )
            else:
                self._known[scope, name] = self._tensor(source)
        return self._known[scope, name]

    def _run(self, scope: Scope, node: Any, depth: int) -> list[np.ndarray] | str:
        operator, attributes = node.op_type, scope.attributes(node)
        known = operator in _FOLDED or operator in ("Constant", "ConstantOfShape")
        if not known or (node.domain not in STANDARD_DOMAINS and operator not in _QUANTISING):
            return f"the operator {operator}, which is not evaluated"
        if operator == "Constant":
            (attribute,) = attributes.values()
            value = self._onnx.helper.get_attribute_value(attribute)
            if attribute.name.startswith(("value_float", "value_int")):
                return [np.array(value, np.float32 if "float" in attribute.name else np.int64)]
            return [self._tensor(value)]
        inputs = {}
        for name in filter(None, node.input):
            value = self._evaluate(scope, name, depth + 1)
            if isinstance(value, str):
                return value
            inputs[name] = value
        arrays = [inputs[name] for name in node.input if name]
        bound = _size_bound(operator, arrays, attributes)
        self._budget.spend(f"the result of {operator}", bound, 8)
        if operator == "ConstantOfShape":
            return [np.full(bound, self._fill_value(scope, node))]
        return self._run_reference(node, attributes, inputs)

    def _run_reference(
        self, node: Any, attributes: dict[str, Any], inputs: dict[str, np.ndarray]
    ) -> list[np.ndarray]:
        helper = self._onnx.helper
        plain = helper.make_node(node.op_type, node.input, node.output)
        for name, attribute in attributes.items():
            # The evaluator would follow a tensor's external data, and trusts num_outputs.
            if attribute.type not in (attribute.INT, attribute.INTS) or (
                name == "num_outputs" and attribute.i != len(node.output)
            ):
                raise ValueError(f"{node.op_type} has the invalid attribute {name}")
            plain.attribute.append(attribute)
            plain.attribute[-1].name, plain.attribute[-1].ref_attr_name = name, ""
        opset = max(self._opset, _QUANTISING_OPSET if node.op_type in _QUANTISING else 0)
        reference = importlib.import_module("onnx.reference")
        # Given a bare node, the evaluator would take the newest opset.
        ends = (map(helper.make_empty_tensor_value_info, names) for names in (inputs, node.output))
        graph = helper.make_graph([plain], node.op_type, *map(list, ends))
        results = reference.ReferenceEvaluator(graph, opsets={"": opset}).run(None, inputs)
        return [np.asarray(result) for result in results]

    def _fill_value(self, scope: Scope, node: Any) -> np.ndarray:
        value = scope.attributes(node).get("value")
        return np.zeros((), np.float32) if value is None else self._tensor(value.t).reshape(())

    def _tensor(self, tensor: Any) -> np.ndarray:
        if not isinstance(tensor, self._onnx.TensorProto) or tensor.data_type == tensor.STRING:
            raise ValueError("sparse and string constants are unsupported")
        itemsize = np.dtype(self._onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)).itemsize
        if tensor.data_location != tensor.EXTERNAL:
            self._budget.spend(f"the tensor {tensor.name!r}", tensor.dims, itemsize)
            return self._onnx.numpy_helper.to_array(tensor)
        inline = self._onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type)
        inline.raw_data = self._external_data(tensor, itemsize)
        return self._onnx.numpy_helper.to_array(inline)

    def _external_data(self, tensor: Any, itemsize: int) -> bytes:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        what = f"the external data {entries.get('location', '')!r} of {tensor.name!r}"
        if self._folder is None:
            raise ValueError(f"{what} is not loaded: pass the model's path to jseq.convert.load")
        path = (self._folder / entries.get("location", "")).resolve()
        if not path.is_relative_to(self._folder):
            raise ValueError(f"{what} is outside the model's folder, or a link that leads outside")
        if not path.is_file():
            raise ValueError(f"{what} is missing: it belongs beside the model")
        stored = path.stat().st_size
        if path not in self._external_files:
            self._external_files.add(path)
            self._budget.earn(stored)
        self._budget.spend(what, tensor.dims, itemsize)
        offset, size = int(entries.get("offset", 0)), math.prod(tensor.dims) * itemsize
        if int(entries.get("length", size)) != size or not 0 <= offset <= stored - size:
            raise ValueError(
                f"{what} is truncated or damaged: it lacks {size:,} bytes at {offset:,}"
            )
        with path.open("rb") as file:
            file.seek(offset)
            return file.read(size)


def _reads_an_input(scope: Scope, node: Any) -> bool:
    """Whether a node depends on the values, and not just the shape, of an input of the graph."""
    pending, seen = [(scope, node)], set()
    while pending:
        scope, node = pending.pop()
        if any(attribute.HasField("g") for attribute in node.attribute):
            return True  # A subgraph may read any name.
        for name in filter(None, () if node.op_type in ("Shape", "Size") else node.input):
            owner, name, source = scope.look_up(name)
            if source is None:
                return True
            if hasattr(source, "op_type") and (owner, name) not in seen:
                seen.add((owner, name))
                pending.append((owner, source))
    return False


def _size_bound(operator: str, inputs: list[np.ndarray], attributes: dict[str, Any]) -> list[int]:
    """A shape with at least as many elements as the operator's results."""
    if operator == "ConstantOfShape":
        return inputs[0].tolist()
    if operator == "Expand":
        return list(np.broadcast_shapes(inputs[0].shape, tuple(inputs[1].tolist())))
    if operator == "Tile":
        return [inputs[0].size, *inputs[1].tolist()]
    if operator == "Gather":
        axis = attributes["axis"].i if "axis" in attributes else 0
        return [inputs[1].size, inputs[0].size // max(inputs[0].shape[axis], 1)]
    if operator in _BROADCASTING:
        return list(np.broadcast_shapes(*(array.shape for array in inputs)))
    if operator in _QUANTISING:
        block = attributes["block_size"].i if "block_size" in attributes else 0
        if block or any(array.ndim > 1 for array in inputs[1:]):
            raise ValueError("weights that are quantised in blocks are unsupported")
        axis = attributes["axis"].i if "axis" in attributes else 1
        if any(a.size != 1 and a.size != inputs[0].shape[axis] for a in inputs[1:]):
            raise ValueError(f"{operator} has scales or zero points that do not fit its input")
    if operator.startswith("Reduce"):  # Over an empty axis, the result is larger than the input.
        return [max(size, 1) for size in inputs[0].shape]
    return [sum(array.size for array in inputs)]
