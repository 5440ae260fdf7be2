"""The values that an ONNX graph stores, or computes from those that it stores."""

import copy
import importlib
import itertools
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jseq.convert.common.guards import MAX_AXES, Budget, Damaged, check_depth, parsing, require
from jseq.convert.onnx.graph import STANDARD_DOMAINS, Scope, attribute_value

# These only move the values of their first input, or Concat those of all.
MOVING = {
    *("Cast", "CastLike", "Concat", "Expand", "Flatten", "Gather", "Identity", "Reshape"),
    *("Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
}
# The last two were experimental, but exporters used them until opset 9.
FILLING = {"ConstantOfShape", "ConstantFill", "ConstantLike"}
_BROADCASTING = {"Add", "Div", "Equal", "Mul", "Pow", "Sub", "Where"}
_QUANTISING = {"DequantizeLinear", "QuantizeLinear"}
# The operators that are evaluated: those whose result's size `_size_bound` knows beforehand.
_FOLDED = MOVING | _BROADCASTING | _QUANTISING | {"Neg", "ReduceL2", "ReduceSum", "Shape", "Sqrt"}
_FOLDED |= {"Abs", "Relu", "Sigmoid", "Tanh"}
# The first opset for which onnx.reference has both quantising operators. Older ones are subsets.
_QUANTISING_OPSET = 19
_NUMBERS = {"value_float": "f", "value_floats": "floats", "value_int": "i", "value_ints": "ints"}


class Constants:
    """Evaluates values on demand, so that the rest of a large model costs nothing."""

    def __init__(self, model: Any, folder: Path | None, budget: Budget) -> None:
        self._onnx = require("onnx", "Reading an ONNX model")
        versions = [o.version for o in model.opset_import if o.domain in STANDARD_DOMAINS]
        self._opset = min(
            [
                *(versions or [1] * (model.ir_version in (1, 2))),
                self._onnx.defs.onnx_opset_version(),
            ]
        )
        self._folder = folder
        self._budget = budget
        self._external_files: set[Path] = set()
        self._known: dict[tuple[Scope, str], np.ndarray | str] = {}
        self._size: int | None = None

    def with_sizes(self, size: int) -> "Constants":
        """As if every axis that is known only at run time had this size."""
        other = copy.copy(self)
        other._known, other._size = {}, size
        return other

    def value(self, scope: Scope, name: str) -> np.ndarray:
        result = self._evaluate(scope, name, 0)
        if isinstance(result, str):
            raise ValueError(f"the weight {name!r} is not a constant: it depends on {result}")
        self._budget.spend(name, result.shape, result.itemsize)  # Many nodes may each copy it.
        return result

    def value_if_known(self, scope: Scope, name: str, depth: int = 0) -> np.ndarray | None:
        try:
            result = self._evaluate(scope, name, depth)
        except Damaged:
            raise
        except ValueError:  # Such as a long chain of operators on the model's input.
            return None
        return None if isinstance(result, str) else result

    def fill_value(self, scope: Scope, node: Any) -> np.ndarray:
        """What one of the `FILLING` operators fills its result with."""
        attribute = scope.attributes(node).get("value")
        if attribute is None:
            return np.zeros((), np.float32)
        if node.op_type != "ConstantOfShape":
            return np.array(attribute_value(attribute, "f"), np.float32)
        value = self._tensor(attribute_value(attribute, "t"))
        if value.size != 1:
            raise ValueError(f"ConstantOfShape must have one value, got {value.size}")
        return value.reshape(())

    def _evaluate(self, scope: Scope, name: str, depth: int) -> np.ndarray | str:
        """The value, or what keeps it from being constant."""
        check_depth(depth, f"the computation of {name!r}")
        scope, name, source = scope.look_up(name)
        if (scope, name) not in self._known:
            if source is None:
                return f"the input {name!r}; bind that as an initializer"
            if isinstance(source, self._onnx.NodeProto):
                results = self._run(scope, source, depth)
                if not isinstance(results, str) and len(results) < len(source.output):
                    raise ValueError(f"{source.op_type} has more outputs than it computes")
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
            return [self._constant(attributes)]
        inputs = {}
        for name in filter(None, node.input):
            if operator == "Shape" and self._size:
                measured = self.value_if_known(scope, name, depth + 1)
                inputs[name] = np.zeros([self._size] * 3) if measured is None else measured
                continue
            value = self._evaluate(scope, name, depth + 1)
            if isinstance(value, str):
                return value
            inputs[name] = value
        arrays = [inputs[name] for name in node.input if name]
        bound = _size_bound(operator, arrays, attributes)
        self._budget.spend(f"the result of {operator}", [size or 1 for size in bound], 8)
        if operator == "ConstantOfShape":
            return [np.full(bound, self.fill_value(scope, node))]
        return self._run_reference(node, attributes, inputs)

    def _constant(self, attributes: dict[str, Any]) -> np.ndarray:
        match list(attributes.items()):
            case [("value", attribute)]:
                return self._tensor(attribute_value(attribute, "t"))
            case [(name, attribute)] if name in _NUMBERS:
                dtype = np.float32 if "float" in name else np.int64
                return np.array(attribute_value(attribute, _NUMBERS[name]), dtype)
        raise ValueError(f"a Constant with the attributes {list(attributes)} is unsupported")

    def _run_reference(
        self, node: Any, attributes: dict[str, Any], inputs: dict[str, np.ndarray]
    ) -> list[np.ndarray]:
        helper, operator = self._onnx.helper, node.op_type
        # Other names than the model's, which may be anything.
        feeds = {f"in{index}": inputs[name] for index, name in enumerate(node.input) if name}
        sources = [f"in{index}" if name else "" for index, name in enumerate(node.input)]
        outputs = [f"out{index}" for index in range(len(node.output))]
        plain = helper.make_node(operator, sources, outputs)
        for name, attribute in attributes.items():
            # The evaluator would follow a tensor's external data, and trusts num_outputs.
            if (
                attribute.type not in (attribute.INT, attribute.INTS, attribute.STRING)
                or not isinstance(name, str)
                or (name == "num_outputs" and attribute.i != len(outputs))
            ):
                raise ValueError(f"{operator} has the invalid attribute {name}")
            plain.attribute.append(attribute)
            plain.attribute[-1].name, plain.attribute[-1].ref_attr_name = name, ""
        opset = max(self._opset, _QUANTISING_OPSET if operator in _QUANTISING else 0)
        reference = importlib.import_module("onnx.reference")
        # Given a bare node, the evaluator would take the newest opset.
        ends = (map(helper.make_empty_tensor_value_info, names) for names in (feeds, outputs))
        graph = helper.make_graph([plain], operator, *map(list, ends))
        try:
            results = reference.ReferenceEvaluator(graph, opsets={"": opset}).run(None, feeds)
        except Exception as error:  # The fault may be the model's or the evaluator's.
            raise ValueError(
                f"onnx {self._onnx.__version__} cannot evaluate the {operator} that computes "
                f"{node.output[0]!r} ({type(error).__name__}: {str(error)[:200]})"
            ) from error
        return [np.asarray(result) for result in results]

    def _tensor(self, tensor: Any) -> np.ndarray:
        if not isinstance(tensor, self._onnx.TensorProto) or tensor.data_type == tensor.STRING:
            raise ValueError("sparse and string constants are unsupported")
        if tensor.data_type not in self._onnx.helper.get_all_tensor_dtypes():
            raise ValueError(
                f"the tensor {tensor.name!r} has the data type {tensor.data_type}, "
                f"which onnx {self._onnx.__version__} does not know"
            )
        itemsize = np.dtype(self._onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)).itemsize
        if tensor.data_location == tensor.EXTERNAL:
            data = self._external_data(tensor, itemsize)
            tensor = type(tensor)(dims=tensor.dims, data_type=tensor.data_type, raw_data=data)
        else:
            self._budget.spend(f"the tensor {tensor.name!r}", tensor.dims, itemsize)
        with parsing(ValueError, TypeError):
            return self._onnx.numpy_helper.to_array(tensor)

    def _external_data(self, tensor: Any, itemsize: int) -> bytes:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        what = f"the external data {entries.get('location', '')!r} of {tensor.name!r}"
        if self._folder is None:
            raise ValueError(f"{what} is not loaded: pass the model's path to jseq.convert.load")
        location, offset = entries.get("location", ""), entries.get("offset", "0")
        numbers = (offset, entries.get("length", "0"))
        if (
            not isinstance(location, str)
            or "\0" in location
            or not all(re.fullmatch("[0-9]{1,19}", str(number)) for number in numbers)
        ):
            raise Damaged(f"{what} has an impossible location, offset or length")
        path = Path(os.path.realpath(self._folder / location))
        if not path.is_relative_to(self._folder):
            raise ValueError(f"{what} is outside the model's folder, or a link that leads outside")
        if not os.path.isfile(path):
            raise ValueError(f"{what} is missing: it belongs beside the model")
        stored = path.stat().st_size
        if path not in self._external_files:
            self._external_files.add(path)
            self._budget.earn(stored)
        self._budget.spend(what, tensor.dims, itemsize)
        # Types of under a byte are packed, so the itemsize does not tell.
        named = re.search(r"\d+", tensor.DataType.Name(tensor.data_type))
        bits = int(named[0]) if named else 8 * itemsize
        offset, size = int(offset), (math.prod(tensor.dims) * bits + 7) // 8
        if int(entries.get("length", size)) != size or offset > stored - size:
            raise Damaged(f"{what} lacks {size:,} bytes at {offset:,}")
        with path.open("rb") as file:
            file.seek(offset)
            return file.read(size)


def _size_bound(operator: str, inputs: list[np.ndarray], attributes: dict[str, Any]) -> list[int]:
    """A shape with at least as many elements as the operator's results."""
    if len(inputs) < 1 + (operator in ("Expand", "Gather", "Tile", *_QUANTISING)):
        raise ValueError(f"{operator} lacks an input")

    def integer(name: str, default: int) -> int:
        return attribute_value(attributes[name], "i") if name in attributes else default

    def length_of_axis(default: int) -> int:
        axis = integer("axis", default)
        if not -inputs[0].ndim <= axis < inputs[0].ndim:
            raise ValueError(f"{operator} has axis={axis}, but its input has no such axis")
        return inputs[0].shape[axis]

    if operator == "ConstantOfShape":
        return _sizes(operator, inputs[0])
    if operator == "Expand":
        return _widest(inputs[0].shape, _sizes(operator, inputs[1]))
    if operator == "Tile":
        return [inputs[0].size, *_sizes(operator, inputs[1])]
    if operator == "Gather":
        return [inputs[1].size, inputs[0].size // max(length_of_axis(0), 1)]
    if operator in _BROADCASTING:
        return _widest(*(array.shape for array in inputs))
    if operator in _QUANTISING:
        if integer("block_size", 0) or any(array.ndim > 1 for array in inputs[1:]):
            raise ValueError("weights that are quantised in blocks are unsupported")
        if any(array.size != 1 and array.size != length_of_axis(1) for array in inputs[1:]):
            raise ValueError(f"{operator} has scales or zero points that do not fit its input")
    if operator.startswith("Reduce"):  # Over an empty axis, the result is larger than the input.
        return list(inputs[0].shape)
    return [sum(array.size for array in inputs)]


def _sizes(operator: str, array: np.ndarray) -> list[int]:
    if array.ndim != 1 or array.dtype.kind not in "iu" or len(array) > MAX_AXES:
        raise ValueError(f"{operator} needs a list of sizes, got {array.dtype} {list(array.shape)}")
    return array.tolist()


def _widest(*shapes: Sequence[int]) -> list[int]:
    """What the shapes broadcast to, if they do."""
    return [max(sizes) for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1)]
