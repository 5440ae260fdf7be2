"""Export to an ONNX model, with one recurrent node for each layer."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from jseq._src.core.params import FlaxLayer
from jseq.convert.common.activations import describe, onnx_form
from jseq.convert.common.arrays import GATE_ORDER, Cell, reorder, split_bias
from jseq.convert.common.export import prepare
from jseq.convert.common.guards import require
from jseq.convert.onnx.nodes import ONNX_ACTIVATIONS, ONNX_GATE_ORDER

if TYPE_CHECKING:
    import onnx

# Old enough for any maintained runtime. The IR version is the one that came with this opset.
_OPSET, _IR_VERSION = 14, 7


def to_onnx(params: Mapping[str, Any] | FlaxLayer, **options: Any) -> "onnx.ModelProto":
    """Exports parameters as an ONNX model of `LSTM`, `GRU` or `RNN` nodes, for any T and B.

    Args:
      params: A jseq parameter tree, or a layer of `jseq.nnx`, which brings its own options.
      **options: Those that the layer runs with. Any that ONNX cannot hold is refused by name.
        `lengths=True` adds the input "lengths", int32 [B]. `state=True` adds "h0" and, for an
        LSTM, "c0", each [L*D, B, H].

    Returns:
      A model with the input "x" [T, B, I] and the outputs "y" [T, B, D*H], "h" [L*D, B, H] and,
      for an LSTM, "c".

    >>> import jax, jseq
    >>> model = jseq.convert.to_onnx(jseq.init_gru(jax.random.key(0), 7, 3), lengths=True)
    >>> [value.name for value in model.graph.input], [value.name for value in model.graph.output]
    (['x', 'lengths'], ['y', 'h'])
    """
    has_lengths, has_state = (_pop_switch(options, name) for name in ("lengths", "state"))
    kind, layers, options = prepare(params, options, "ONNX")
    first = layers[0][0]
    if "projection" in first:
        raise ValueError("cannot export projection weights (proj_size): ONNX's LSTM has none")
    directions, hidden = len(layers[0]), len(first["recurrent_kernel"])
    attributes = _attributes(kind, directions, hidden, options)
    dtype = np.result_type(*{a.dtype for cells in layers for cell in cells for a in cell.values()})
    states = "hc" if kind == "lstm" else "h"
    state_shape = [len(layers) * directions, "B", hidden]

    graph = _Graph()
    x = graph.input("x", dtype, ["T", "B", len(first["kernel"])])
    lengths = graph.input("lengths", np.int32, ["B"]) if has_lengths else ""
    initial = {name: [""] * len(layers) for name in states}
    for name in states if has_state else ():
        initial[name] = [f"l{layer}/{name}0" for layer in range(len(layers))]
        graph.node("Split", [graph.input(f"{name}0", dtype, state_shape)], *initial[name], axis=0)
    joined = graph.constant("joined_shape", np.array([0, 0, directions * hidden], np.int64))
    for layer, cells in enumerate(layers):
        at = f"l{layer}"
        weights = {
            role: graph.constant(f"{at}/{role}", array.astype(dtype))
            for role, array in _weights(kind, cells).items()
        }
        inputs = [x, weights["W"], weights["R"], weights.get("B", ""), lengths]
        inputs += [initial[name][layer] for name in states] + [weights.get("P", "")]
        while not inputs[-1]:
            inputs.pop()
        outputs = [f"{at}/{name}" for name in "Y" + states]
        y = graph.node(kind.upper(), inputs, *outputs, name=at, **attributes)
        y = graph.node("Transpose", [y], f"{at}/transposed", perm=[0, 2, 1, 3])
        x = graph.node("Reshape", [y, joined], "y" if cells is layers[-1] else f"{at}/y")
    graph.output("y", dtype, ["T", "B", directions * hidden])

    # ONNX Runtime returns zeros for a row of length 0, where jseq returns the state passed in.
    keeps_state = has_lengths and has_state
    if keeps_state:
        graph.node("Cast", [lengths], "has_steps", to=graph.element_type(np.bool_))
        axes = graph.constant("state_axes", np.array([0, 2], np.int64))
        graph.node("Unsqueeze", ["has_steps", axes], "ran")
    for name in states:
        parts = [f"l{layer}/{name}" for layer in range(len(layers))]
        final = graph.node("Concat", parts, f"final_{name}" if keeps_state else name, axis=0)
        if keeps_state:
            graph.node("Where", ["ran", final, f"{name}0"], name)
        graph.output(name, dtype, state_shape)
    return graph.model(kind)


def _pop_switch(options: dict[str, Any], name: str) -> bool:
    value = options.pop(name, False)
    if not isinstance(value, bool):
        raise TypeError(
            f"{name} must be True or False, for whether the model has that input, "
            f"got {type(value).__name__}"
        )
    return value


def _attributes(
    kind: str, directions: int, hidden: int, options: Mapping[str, Any]
) -> dict[str, Any]:
    by_role = {}
    for role in dict.fromkeys(ONNX_ACTIVATIONS[kind]):
        form = onnx_form(options[role], hidden)
        if form is None:
            raise ValueError(
                f"cannot export {role}={describe(options[role])}: ONNX has no such activation"
            )
        by_role[role] = form
    forms = [by_role[role] for role in ONNX_ACTIVATIONS[kind] * directions]
    attributes: dict[str, Any] = {"activations": [name for name, _ in forms], "hidden_size": hidden}
    for slot, key in enumerate(("activation_alpha", "activation_beta")):
        if values := [arguments[slot] for _, arguments in forms if len(arguments) > slot]:
            attributes[key] = values
    one_way = "reverse" if options["reverse"] else "forward"
    attributes["direction"] = "bidirectional" if directions == 2 else one_way
    if kind == "gru":
        attributes["linear_before_reset"] = int(options["reset_after"])
    return attributes


def _weights(kind: str, cells: list[Cell]) -> dict[str, np.ndarray]:
    def gates(array: np.ndarray) -> np.ndarray:
        return reorder(array, GATE_ORDER[kind], ONNX_GATE_ORDER[kind])

    weights = {
        "W": [gates(cell["kernel"]).T for cell in cells],
        "R": [gates(cell["recurrent_kernel"]).T for cell in cells],
    }
    if "bias" in cells[0]:
        weights["B"] = [np.concatenate([*map(gates, split_bias(cell))]) for cell in cells]
    if "peephole" in cells[0]:
        weights["P"] = [reorder(cell["peephole"].ravel(), "ifo", "iof") for cell in cells]
    return {role: np.stack(arrays) for role, arrays in weights.items()}


class _Graph:
    """A graph under construction. Methods return the name of the value that they add."""

    def __init__(self) -> None:
        self._onnx = require("onnx", "Exporting to ONNX")
        self._proto = self._onnx.GraphProto()

    def element_type(self, dtype: Any) -> int:
        return self._onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))

    def input(self, name: str, dtype: Any, shape: list[Any]) -> str:
        self._proto.input.append(self._typed(name, dtype, shape))
        return name

    def output(self, name: str, dtype: Any, shape: list[Any]) -> str:
        self._proto.output.append(self._typed(name, dtype, shape))
        return name

    def constant(self, name: str, array: np.ndarray) -> str:
        self._proto.initializer.append(self._onnx.numpy_helper.from_array(array, name))
        return name

    def node(self, operator: str, inputs: list[str], *outputs: str, **attributes: Any) -> str:
        self._proto.node.append(
            self._onnx.helper.make_node(operator, inputs, outputs, **attributes)
        )
        return outputs[0]

    def model(self, name: str) -> Any:
        self._proto.name = name
        opsets = [self._onnx.helper.make_opsetid("", _OPSET)]
        return self._onnx.helper.make_model(
            self._proto, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="jseq"
        )

    def _typed(self, name: str, dtype: Any, shape: list[Any]) -> Any:
        return self._onnx.helper.make_tensor_value_info(name, self.element_type(dtype), shape)
