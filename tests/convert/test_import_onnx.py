"""ONNX graphs as exporters write them, and ONNX's own node tests."""

import functools
import importlib
import pickle

import jax
import numpy as np
import onnx
import oracle
import pytest
from harness import assert_close, assert_same
from onnx import helper, numpy_helper
from onnx.helper import make_node
from saved_models import (
    VECTORS,
    Vector,
    join_directions,
    lstm_node,
    onnx_graph,
    onnx_model,
    onnx_of,
    tensors,
)

import jseq
from jseq import convert

LSTM = Vector("onnx/lstm")
W, R, B = (LSTM.weights[role] for role in "WRB")
WEIGHTS = tensors(W=W, R=R, B=B)
NODE_TESTS = 21


@functools.cache
def node_tests():
    cases = importlib.import_module("onnx.backend.test.case.node")
    for module in ("lstm", "gru", "rnn", "reversesequence"):
        importlib.import_module(f"{cases.__name__}.{module}")
    operators = ("LSTM", "GRU", "RNN", "ReverseSequence")
    return [c for c in cases._NodeTestCases if c.model.graph.node[0].op_type in operators]


def test_onnx_has_its_node_tests():
    assert len(node_tests()) >= NODE_TESTS


@pytest.mark.parametrize("case", node_tests(), ids=lambda case: case.name)
def test_onnx_node_test(case):
    graph, (node,) = case.model.graph, case.model.graph.node
    given, wanted = (
        {value.name: array for value, array in zip(values, arrays, strict=True)}
        for values, arrays in zip((graph.input, graph.output), case.data_sets[0], strict=True)
    )
    attributes = {a.name: helper.get_attribute_value(a) for a in node.attribute}
    inputs = [given.get(name) for name in node.input] + [None] * 8
    if node.op_type == "ReverseSequence":
        axes = {"seq_axis": attributes["time_axis"], "batch_axis": attributes["batch_axis"]}
        assert_close(jseq.reverse_sequence(*inputs[:2], **axes), wanted[node.output[0]])
        return
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    model.graph.initializer.extend(tensors(**{k: given[k] for k in "WRBP" if k in given}))
    (layer,) = convert.from_onnx(model).values()
    batch_first = bool(attributes.get("layout"))
    state = [a.swapaxes(0, 1) if batch_first else a for a in inputs[5:7] if a is not None]
    state = (tuple(state) if len(state) == 2 else state[0]) if state else None
    y, final = layer(inputs[0], state, lengths=inputs[4], batch_first=batch_first)
    for name, result in zip(node.output, [y, *jax.tree.leaves(final)], strict=False):
        if name and result is y:
            joined = wanted[name].reshape(y.shape) if batch_first else join_directions(wanted[name])
            assert_close(y, joined)
        elif name:
            assert_close(result.swapaxes(0, 1) if batch_first else result, wanted[name])


def test_pytorch_stack_is_one_layer_for_each_node():
    vector = Vector("torch/lstm_bi")
    layers = convert.load(VECTORS / "torch/lstm_bi.onnx")
    assert list(layers) == ["/LSTM", "/LSTM_1"]
    y = vector.arrays["x"]
    for index, layer in enumerate(layers.values()):
        y, _ = layer(y, tuple(leaf[2 * index : 2 * index + 2] for leaf in vector.state("0")))
    assert_close(y, vector.arrays["y"])


def constant(name, array):
    return make_node("Constant", [], [name], value=numpy_helper.from_array(np.asarray(array)))


def branch(nodes, initializers=()):
    graph, empty = onnx_graph(nodes, initializers, ()), onnx_graph([], (), ())
    return make_node("If", ["x"], ["chosen"], then_branch=graph, else_branch=empty)


@pytest.mark.parametrize("opset", [9, 14, 21])
def test_weights_sliced_and_joined_two_branches_deep(opset):
    def with_lists(operator, source, result, **lists):
        if opset == 9:
            return [make_node(operator, [source], [result], **lists)]
        names = [f"{result}_{key}" for key in lists]
        nodes = [constant(*pair) for pair in zip(names, lists.values(), strict=True)]
        return [*nodes, make_node(operator, [source, *names], [result])]

    inner = [
        *with_lists("Slice", "rolled", "head", starts=[3], ends=[12], axes=[0]),
        *with_lists("Slice", "rolled", "tail", starts=[0], ends=[3], axes=[0]),
        make_node("Concat", ["head", "tail"], ["joined"], axis=0),
        *with_lists("Unsqueeze", "joined", "W", axes=[0]),
        lstm_node(),
    ]
    outer = [constant("rolled", np.roll(W[0], 3, 0)), branch([constant("R", R), branch(inner)])]
    LSTM.check(convert.from_onnx(onnx_model(outer, tensors(B=B), opset=opset))["rnn"])


def test_inner_names_hide_outer_ones():
    model = onnx_model([branch([lstm_node()], tensors(W=W))], tensors(W=0 * W, R=R, B=B))
    LSTM.check(convert.from_onnx(model)["rnn"])


def test_weights_computed_by_other_operators():
    nodes = [
        make_node("Cast", ["wide"], ["narrow"], to=1),
        make_node("Transpose", ["narrow"], ["W"], perm=[2, 1, 0]),
        make_node("Split", ["pair"], ["other", "doubled"], axis=0),
        make_node("Constant", [], ["half"], value_float=0.5),
        make_node("Mul", ["doubled", "half"], ["R"]),
        make_node("Gather", ["biases", "row"], ["B"]),
        lstm_node(),
    ]
    stored = tensors(
        wide=W.T.astype(float), pair=np.vstack([R, 2 * R]), biases=np.vstack([-B, B]), row=[1]
    )
    LSTM.check(convert.from_onnx(onnx_model(nodes, stored))["rnn"])


def test_dequantize_linear():
    integers, scale = np.round(W * 50).astype(np.int8), np.linspace(0.01, 0.03, 12, dtype="f4")
    nodes = [make_node("DequantizeLinear", ["q", "scale", "zero"], ["W"], axis=1), lstm_node()]
    stored = tensors(q=integers, scale=scale, zero=np.full(12, 2, np.int8), R=R, B=B)
    plain = tensors(W=(np.float32(integers) - 2) * scale[:, None], R=R, B=B)
    assert_close(
        convert.from_onnx(onnx_model(nodes, stored, opset=13))["rnn"].params,
        convert.from_onnx(onnx_model([lstm_node()], plain))["rnn"].params,
    )


@pytest.mark.parametrize("shape", [(2,), (2, 12)], ids=["per tensor", "per column"])
@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_dynamic_quantize_lstm(shape, dtype):
    rng, limits = np.random.default_rng(0), np.iinfo(dtype)
    stored, plain = {"B": np.vstack([B, -B])}, {"B": np.vstack([B, -B])}
    for role, width in (("W", 7), ("R", 3)):
        integers = rng.integers(limits.min, limits.max, (2, width, 12), dtype)
        scale, zero = rng.random(shape, np.float32), rng.integers(0, 99, shape, dtype)
        stored |= {role: integers, f"{role}s": scale, f"{role}z": zero}
        plain[role] = np.stack([((np.float32(integers[d]) - zero[d]) * scale[d]).T for d in (0, 1)])
    node = lstm_node(direction="bidirectional")
    wanted = convert.from_onnx(onnx_model([node], tensors(**plain)))["rnn"]
    node.op_type, node.domain = "DynamicQuantizeLSTM", "com.microsoft"
    node.input.extend(["", "", "", "", "Ws", "Wz", "Rs", "Rz"])
    with pytest.warns(UserWarning, match="dequantised"):
        layer = convert.from_onnx(onnx_model([node], tensors(**stored)))["rnn"]
    assert_close(layer.params, wanted.params)


def function(name, nodes, inputs=("x",), attributes=()):
    return helper.make_function("local", name, inputs, ["y"], nodes, [], attributes)


def test_node_inside_a_local_function():
    node = lstm_node(["x", "w", "r", "b", "", "", "", "p"])
    node.attribute.add(name="direction", ref_attr_name="way", type=onnx.AttributeProto.STRING)
    calls = [
        make_node("MyLSTM", ["x", "W", "R", "B"], ["a"], domain="local"),
        make_node("MyLSTM", ["x", "W", "R"], ["b"], domain="local", way="reverse"),
    ]
    functions = [function("MyLSTM", [node], ["x", "w", "r", "b", "p"], ["way"])]
    first, second = convert.from_onnx(onnx_model(calls, WEIGHTS, functions=functions)).values()
    LSTM.check(first)
    assert second.options == {"reverse": True}
    assert "bias" not in second.params["l0"]


def test_numeric_missing_and_repeated_names():
    nodes = [lstm_node(name=name) for name in ("9", "10", "same", "same", "")]
    nodes[-1].output[:] = ["", "42"]
    assert list(convert.from_onnx(onnx_model(nodes, WEIGHTS))) == [
        "9",
        "10",
        "same",
        "same#2",
        "42",
    ]


def with_initial_state(value, form):
    nodes = {
        "stored": [constant("h", np.full((1, 4, 3), value, "f4"))],
        "expanded": [
            constant("row", np.full((1, 1, 3), value, "f4")),
            make_node("Expand", ["row", "shape"], ["rows"]),
            make_node("Concat", ["x", "rows"], ["h"], axis=0),
        ],
        "filled": [
            make_node("ConstantOfShape", ["shape"], ["h"], value=tensors(v=np.float32([value]))[0])
        ],
        "before opset 9": [
            make_node("ConstantFill", ["shape"], ["h"], input_as_shape=1, value=float(value))
        ],
        "scaled": [
            constant("scale", np.float32(value)),
            make_node("ConstantOfShape", ["shape"], ["one"], value=tensors(v=np.float32([1]))[0]),
            make_node("Mul", ["one", "scale"], ["product"]),
            make_node("Tanh", ["product"], ["h"]),
        ],
    }[form]
    node = lstm_node(["x", "W", "R", "B", "", "h"])
    return onnx_model([make_node("Shape", ["x"], ["shape"]), *nodes, node], WEIGHTS)


@pytest.mark.parametrize("form", ["stored", "expanded", "filled", "before opset 9", "scaled"])
def test_initial_state_of_zeros_is_no_option(form):
    layer = convert.from_onnx(with_initial_state(0, form))["rnn"]
    assert not layer.options
    LSTM.check(layer)


@pytest.mark.parametrize("form", ["expanded", "before opset 9"])
def test_initial_state_that_is_neither_zero_nor_one_for_all_rows_is_refused(form):
    with pytest.raises(ValueError, match=r"initial state initial_h .* not (be )?zero"):
        convert.from_onnx(with_initial_state(0.5, form))


def with_learned_state(vector, first, operator, layout=0):
    """Each state is made for the batch size of x, as PyTorch exports `expand` and `repeat`."""
    model, axis = onnx_of(vector, layout=layout), 1 - layout
    nodes = [
        make_node("Shape", ["x"], ["shape"]),
        make_node("Gather", ["shape", "axis"], ["batch"]),
        make_node("Concat", np.roll(["batch", "one", "one"], axis).tolist(), ["sizes"], axis=0),
        *(make_node(operator, [f"{name}0", "sizes"], [name]) for name in first),
    ]
    (node,) = model.graph.node
    node.input[:] = [*node.input[:4], "", *first]
    rows = {f"{name}0": np.expand_dims(row, axis) for name, row in first.items()}
    return onnx_model([*nodes, node], tensors(**vector.weights, **rows, axis=[axis], one=[1]))


@pytest.mark.parametrize(("operator", "layout"), [("Expand", 0), ("Tile", 0), ("Expand", 1)])
@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_learned_initial_state(name, operator, layout):
    vector = next(
        vector
        for path in sorted(VECTORS.glob(f"onnx/{name}*.npz"))
        if len((vector := Vector(f"onnx/{path.stem}")).weights["W"]) == 2
        and "P" not in vector.weights
    )
    rng, x = np.random.default_rng(0), vector.arrays["x"]
    first = {k: rng.standard_normal((2, 3), np.float32) for k in "hc"[: 1 + (name == "lstm")]}
    layer = convert.from_onnx(with_learned_state(vector, first, operator, layout))["rnn"]
    layer = pickle.loads(pickle.dumps(layer))
    assert "learned first state" in repr(layer)
    plain = convert.from_onnx(onnx_of(vector))["rnn"]
    state = tuple(np.repeat(row[:, None], x.shape[1], 1) for row in first.values())
    state = state if name == "lstm" else state[0]
    wanted = oracle.run(name, plain.params, x, state, **plain.options)
    assert_close(getattr(jseq, name)(layer.params, x, **layer.options), wanted)
    zeros = jax.tree.map(np.zeros_like, state)
    assert_close(layer(x, zeros), oracle.run(name, plain.params, x, **plain.options))


def test_initial_state_that_was_exported_for_one_batch_size():
    model = with_learned_state(LSTM, {"h": np.ones((1, 3), "f4")}, "Expand")
    (stored,) = (tensor for tensor in model.graph.initializer if tensor.name == "h0")
    stored.CopyFrom(*tensors(h0=np.ones((1, 5, 3), "f4")))
    h, c = convert.from_onnx(model)["rnn"].options["reset_state"]
    assert_close((h, c), (np.ones((1, 3)), np.zeros((1, 3))))


def test_initial_state_that_differs_by_row_is_refused():
    nodes = [lstm_node(["x", "W", "R", "B", "", "h"])]
    model = onnx_model(nodes, WEIGHTS + tensors(h=np.eye(3, dtype="f4")[None]))
    with pytest.raises(ValueError, match=r"not one \[1, 3\] for every row"):
        convert.from_onnx(model)


def test_initial_state_computed_from_an_input_is_the_callers():
    nodes = [make_node("Tanh", ["x"], ["h"]), lstm_node(["x", "W", "R", "B", "", "h"])]
    assert not convert.from_onnx(onnx_model(nodes, WEIGHTS))["rnn"].options


def test_initial_state_looked_up_by_an_input_is_the_callers():
    nodes = [make_node("Gather", ["B", "x"], ["h"]), lstm_node(["x", "W", "R", "B", "", "h"])]
    LSTM.check(convert.from_onnx(onnx_model(nodes, WEIGHTS))["rnn"])


@pytest.mark.parametrize("operator", ["Loop", "Scan"])
def test_cell_written_out_in_a_loop_is_named(operator):
    def loop(*nodes):
        return make_node(operator, ["x"], ["last"], "while", body=onnx_graph(nodes))

    product, gate = make_node("MatMul", ["x", "R"], ["z"]), make_node("Tanh", ["z"], ["h"])
    with pytest.raises(ValueError, match=f"only the {operator} 'while'"):
        convert.from_onnx(onnx_model([loop(product, branch([gate]))], WEIGHTS))
    with pytest.warns(UserWarning, match=f"skipped the {operator} 'while'"):
        convert.from_onnx(onnx_model([loop(product, gate), lstm_node()], WEIGHTS))
    for nodes in ([loop(product, gate, lstm_node())], [loop(product), lstm_node()]):
        LSTM.check(convert.from_onnx(onnx_model(nodes, WEIGHTS))["rnn"])


def test_cast_with_a_rounding_mode():
    nodes = [make_node("Cast", ["wide"], ["W"], to=1, round_mode="up"), lstm_node()]
    model = onnx_model(nodes, tensors(wide=W.astype(float), R=R, B=B), opset=24)
    LSTM.check(convert.from_onnx(model)["rnn"])


@pytest.mark.parametrize("dtype", [jax.numpy.int4, jax.numpy.uint4, jax.numpy.float4_e2m1fn])
def test_packed_types_in_external_data(tmp_path, dtype):
    integers = np.random.default_rng(0).integers(0, 5, (1, 3, 7))  # An odd number of them.
    nodes = [
        make_node("DequantizeLinear", ["q", "scale"], ["W"]),
        make_node("RNN", ["x", "W", "R"], ["y"], "rnn", hidden_size=3),
    ]
    stored = tensors(q=integers.astype(dtype), scale=np.float32(0.25), R=R[:, :3])
    path, model = tmp_path / "model.onnx", onnx_model(nodes, stored, opset=23)
    onnx.save(model, path, save_as_external_data=True, size_threshold=0)
    assert_close(convert.load(path)["rnn"].params["l0"]["kernel"], integers[0].T / 4)


def test_alphas_and_betas_go_to_the_activations_that_take_them():
    model = onnx_of(
        LSTM,
        activations=["hardsigmoid", "ScaledTanh", "ScaledTanh"],
        activation_alpha=[0.25, 2.0, 2.0],
        activation_beta=[0.4, 0.5, 0.5],
    )
    options, x = convert.from_onnx(model)["rnn"].options, np.linspace(-3, 3, 13)
    assert_close(options["gate_activation"](x), np.clip(0.25 * x + 0.4, 0, 1))
    assert_close(options["activation"](x), 2 * np.tanh(0.5 * x))


def test_rnn_may_list_two_activations_for_one_direction():
    vector = Vector("onnx/rnn_relu")
    vector.check(convert.from_onnx(onnx_of(vector, activations=["Relu", "Relu"]))["rnn"])


@pytest.mark.parametrize(
    ("attributes", "cause"),
    [
        ({"zoneout": 0.1}, "zoneout"),
        ({"linear_before_reset": 1}, "linear_before_reset"),
        ({"direction": "sideways"}, "sideways"),
        ({"direction": "bidirectional"}, r"W must have shape \[2, 12, 7\]"),
        ({"hidden_size": 4}, "hidden_size"),
        ({"activations": ["Sigmoid"]}, "3 entries"),
        ({"activations": ["Sigmoid", "Swish", "Swish"]}, "Swish"),
        ({"activations": ["Sigmoid", "Affine", "Affine"]}, "needs activation_alpha"),
        ({"activations": ["Sigmoid", "Elu", "Elu"], "activation_alpha": [0.0, 2, 2]}, "ambiguous"),
        (
            {
                "direction": "bidirectional",
                "activations": ["Sigmoid", "Tanh", "Tanh"] + ["Relu"] * 3,
            },
            "between the two directions",
        ),
    ],
)
def test_refused_attribute(attributes, cause):
    with pytest.raises(ValueError, match=cause):
        convert.from_onnx(onnx_of(LSTM, **attributes))


HUGE = constant("huge", [2**20, 2**20])
CHAIN = [make_node("Identity", [f"v{n + 1}"], [f"v{n}" if n else "W"]) for n in range(100)]
DOUBLINGS = [
    make_node("Concat", [f"v{n + 1}"] * 300, [f"v{n}" if n else "W"], axis=0) for n in range(9)
]


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ([], "depends on the input 'W'; bind that as an initializer"),
        ([make_node("RandomNormal", [], ["W"], shape=[1, 12, 7])], "operator RandomNormal"),
        ([make_node("Identity", ["W"], ["W"])], "deeper than the limit"),
        (CHAIN, "deeper than the limit"),
        ([constant("v9", W), *DOUBLINGS], "over the limit"),
        ([HUGE, make_node("ConstantOfShape", ["huge"], ["W"])], "over the limit"),
        ([HUGE, constant("a", 1.0), make_node("Expand", ["a", "huge"], ["W"])], "over the limit"),
        ([HUGE, make_node("Tile", ["B", "huge"], ["W"])], "over the limit"),
        (
            [make_node("Constant", [], ["W"], value=onnx.TensorProto(dims=[2**40], data_type=1))],
            "over the limit",
        ),
        ([make_node("AttnLSTM", [], ["W"], domain="com.microsoft")], "com.microsoft::AttnLSTM"),
    ],
)
def test_refused_graph(nodes, cause):
    with pytest.raises(ValueError, match=cause):
        convert.from_onnx(onnx_model([*nodes, lstm_node()], tensors(R=R, B=B)))


@pytest.mark.parametrize("recursive", [True, False])
def test_functions_that_expand_without_bound(recursive):
    def call(number):
        return make_node(f"f{number}", ["x"], ["y"], domain="local")

    padding = [make_node("Identity", ["x"], ["z"])] * 50
    functions = [function(f"f{n}", [call(n + (not recursive))] * 2 + padding) for n in range(40)]
    with pytest.raises(ValueError, match="the limit"):
        convert.from_onnx(onnx_model([call(0)], functions=functions))


@pytest.fixture
def external(tmp_path):
    """A model in a folder of its own, with its weights in `weights.bin` beside it."""
    path = tmp_path / "model" / "model.onnx"
    path.parent.mkdir()
    onnx.save(
        onnx_of(LSTM), path, save_as_external_data=True, location="weights.bin", size_threshold=0
    )
    return path


def test_external_data(external):
    LSTM.check(convert.load(external)["rnn"])
    assert_same(
        convert.from_onnx(onnx.load(external))["rnn"].params, convert.load(external)["rnn"].params
    )


def test_external_data_needs_a_folder(external):
    with pytest.raises(ValueError, match="is not loaded"):
        convert.from_onnx(onnx.load(external, load_external_data=False))


@pytest.mark.parametrize("route", ["relative", "absolute", "link"])
def test_external_data_outside_the_folder(external, route):
    outside = external.with_name("weights.bin").rename(external.parents[1] / "weights.bin")
    if route == "link":
        external.with_name("weights.bin").symlink_to(outside)
    else:
        model = onnx.load(external, load_external_data=False)
        for entry in (e for t in model.graph.initializer for e in t.external_data):
            if entry.key == "location":
                entry.value = "../weights.bin" if route == "relative" else str(outside)
        external.write_bytes(model.SerializeToString())
    with pytest.raises(ValueError, match="outside the model's folder"):
        convert.load(external)


def test_external_data_truncated_or_missing(external):
    data = external.with_name("weights.bin")
    data.write_bytes(data.read_bytes()[:-1])
    with pytest.raises(ValueError, match="truncated"):
        convert.load(external)
    data.unlink()
    with pytest.raises(ValueError, match="is missing"):
        convert.load(external)
