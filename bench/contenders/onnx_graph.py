"""A case as an ONNX model with static shapes and its weights as initializers."""

from typing import NamedTuple

import numpy as np
from onnx import helper, numpy_helper

from bench.cases import GATES, Arrays, Case, make_data

# ONNX orders the gates i, o, f, g and z, r, n.
GATE_ORDER = {"lstm": [0, 3, 1, 2], "gru": [1, 0, 2]}
OPSET, IR_VERSION = 17, 8


class Graph(NamedTuple):
    model: bytes
    feeds: Arrays  # `x` is the first


def build_graph(case: Case, *, padded: bool) -> Graph:
    """The output is `y` as `[T, D, B, H]`, and in a stream then the next value of each other feed.

    With `padded`, the recurrent nodes are not told the lengths: they run through the padding, and
    the backward direction is a forward node between two reversals.
    """
    data = make_data(case)
    nodes, constants, feeds = [], {}, {"x": data.x}
    if case.ragged and not (padded and case.directions == 1):
        feeds["lengths"] = case.lengths().astype(np.int64 if padded else np.int32)
    finals: Arrays = {}
    leaves = ["h", "c"] if case.cell == "lstm" else ["h"]

    def add(op: str, *inputs: str | np.ndarray, **attributes: object) -> str:
        prefix = f"{op}{len(nodes)}"
        names = [v if isinstance(v, str) else f"{prefix}_in{i}" for i, v in enumerate(inputs)]
        constants.update((n, v) for n, v in zip(names, inputs, strict=True) if n is not v)
        nodes.append(helper.make_node(op, names, [f"{prefix}_out"], **attributes))
        return f"{prefix}_out"

    def recurrent(x: str, cells: list[str]) -> str:
        def stacked(leaf: str) -> np.ndarray:
            array = np.stack([data.params[cell][leaf].T for cell in cells])
            gates = np.split(array, GATES[case.cell], axis=1)
            return np.concatenate([gates[index] for index in GATE_ORDER[case.cell]], axis=1)

        rows = [list(data.params).index(cell) for cell in cells]
        state = {
            f"{leaf}_{cells[0]}": array[rows]
            for leaf, array in zip(leaves, data.state or (), strict=False)
        }
        feeds.update(state)
        bias = np.concatenate([stacked("bias"), np.zeros_like(stacked("bias"))], axis=1)
        lengths = "lengths" if case.ragged and not padded else ""
        y = add(
            case.cell.upper(),
            *(x, stacked("kernel"), stacked("recurrent_kernel"), bias, lengths, *state),
            hidden_size=case.hidden,
            direction="bidirectional" if len(cells) == 2 else "forward",
            **({"linear_before_reset": 1} if case.cell == "gru" else {}),
        )
        if case.streamed:
            following = {f"next_{name}": array for name, array in state.items()}
            nodes[-1].output.extend(following)
            finals.update(following)
        return y

    def reverse(x: str) -> str:
        return add("ReverseSequence", x, "lengths", time_axis=0, batch_axis=1)

    def reshape(x: str, *shape: int) -> str:
        return add("Reshape", x, np.array([case.steps, *shape], np.int64))

    y = "x"
    for layer in range(case.layers):
        if layer:
            y = add("Transpose", y, perm=[0, 2, 1, 3]) if case.directions == 2 else y
            y = reshape(y, case.batch, -1)
        cells = case.cell_names(layer)
        if padded and len(cells) == 2:
            backward = reverse(reshape(recurrent(reverse(y), cells[1:]), case.batch, -1))
            halves = recurrent(y, cells[:1]), reshape(backward, 1, case.batch, -1)
            y = add("Concat", *halves, axis=1)
        else:
            y = recurrent(y, cells)

    def described(name: str, array: np.ndarray) -> object:
        element = helper.np_dtype_to_tensor_dtype(array.dtype)
        return helper.make_tensor_value_info(name, element, array.shape)

    output = np.empty((case.steps, case.directions, case.batch, case.hidden), np.float32)
    graph = helper.make_graph(
        nodes,
        case.cell,
        [described(*item) for item in feeds.items()],
        [described(*item) for item in ({y: output} | finals).items()],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    opsets = [helper.make_opsetid("", OPSET)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)
    return Graph(model.SerializeToString(), feeds)


def read_y(y: np.ndarray) -> Arrays:
    steps, _, batch, _ = y.shape
    return {"y": y.transpose(0, 2, 1, 3).reshape(steps, batch, -1)}
