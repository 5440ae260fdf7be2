"""ONNX's LSTM, GRU and RNN nodes, and ONNX Runtime's quantised LSTM."""

import functools
import re
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from jseq._src.core.checks import warn
from jseq._src.core.params import cell_name
from jseq.convert.common.activations import Activation, describe, from_onnx_form
from jseq.convert.common.arrays import GATE_ORDER, Cell, as_weight, make_cell, reorder
from jseq.convert.common.draft import Draft
from jseq.convert.common.found import Found, add_layer, import_layers
from jseq.convert.common.guards import Budget, Damaged, parsing, require
from jseq.convert.imported import Imported
from jseq.convert.onnx.constants import Constants
from jseq.convert.onnx.graph import STANDARD_DOMAINS, Scope, attribute_value, operators_within, walk
from jseq.convert.onnx.states import States

ONNX_GATE_ORDER = {"lstm": "iofg", "gru": "zrn", "rnn": "h"}
# The option that each of a direction's activations stands for.
ONNX_ACTIVATIONS = {
    "lstm": ("gate_activation", "activation", "activation"),
    "gru": ("gate_activation", "activation"),
    "rnn": ("activation",),
}
_QUANTISED = ("com.microsoft", "DynamicQuantizeLSTM")
_KINDS = {(domain, kind.upper()): kind for domain in STANDARD_DOMAINS for kind in GATE_ORDER}
_KINDS[_QUANTISED] = "lstm"
_INPUTS = (
    *("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P"),
    *("W_scale", "W_zero_point", "R_scale", "R_zero_point"),
)
# With the field that holds each one's value.
_ATTRIBUTES = {
    **dict.fromkeys(("activation_alpha", "activation_beta"), "floats"),
    **dict.fromkeys(("hidden_size", "layout", "output_sequence"), "i"),
    **{"activations": "strings", "direction": "s"},
}
_OWN_ATTRIBUTES = {"lstm": {"input_forget"}, "gru": {"linear_before_reset"}, "rnn": set()}
# Default alpha and beta. None where ONNX has no default, or ONNX Runtime takes another.
_ACTIVATION_ARGUMENTS: dict[str, tuple[float | None, ...]] = {
    **dict.fromkeys(("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"), ()),
    "Affine": (None, None),
    "Elu": (1.0,),
    "HardSigmoid": (0.2, 0.5),
    "LeakyRelu": (0.01,),
    "ScaledTanh": (None, None),
    "ThresholdedRelu": (None,),
}
_MAX_MODEL_BYTES = 2**31  # Protobuf's own limit.
_RECURRENT = re.compile("LSTM|GRU|RNN|Lstm|Gru|Rnn")
_WRITTEN_OUT = (
    "A cell that is written out as separate operations in a loop, as tf2onnx writes a masked "
    "Keras layer, is unsupported: load the file that the model was exported from"
)


def from_onnx(model: Any) -> dict[str, Imported]:
    """Imports every `LSTM`, `GRU` and `RNN` node of an ONNX model, subgraphs included.

    Args:
      model: An `onnx.ModelProto`. Each node's W [D, G*H, I], R [D, G*H, H] and B [D, 2*G*H] must
        be constants, or computed from constants.

    Returns:
      One layer for each node, by the node's name. Its `y` is [T, B, D*H], where the node's is
      [T, D, B, H]. A stored initial state becomes the option `reset_state`.

    >>> import jax, jseq
    >>> model = jseq.convert.to_onnx(jseq.init_lstm(jax.random.key(0), 7, 3, num_layers=2))
    >>> jseq.convert.from_onnx(model)
    {'l0': <Imported lstm 7 -> 3>, 'l1': <Imported lstm 3 -> 3>}
    """
    onnx = require("onnx", "Reading an ONNX model")
    if not isinstance(model, onnx.ModelProto):
        raise TypeError(
            f"model must be an onnx.ModelProto, got {type(model).__name__}; "
            "jseq.convert.load reads files"
        )
    # By tensor, since protobuf cannot measure a whole model of over 2 GiB.
    size = sum(part.ByteSize() for part in (*model.graph.initializer, *model.graph.node))
    found = _find(model, None, Budget(size))
    if not found:
        raise ValueError("found no recurrent layer: the model has no LSTM, GRU or RNN node")
    return import_layers(found)


def find_onnx_file(path: Path, budget: Budget) -> Found:
    onnx = require("onnx", "Reading an ONNX model")
    if path.stat().st_size >= _MAX_MODEL_BYTES:
        raise ValueError(f"{path} is over the limit of 2 GiB for an ONNX model")
    content = path.read_bytes()
    with parsing(require("google.protobuf.message", "ONNX", "protobuf").DecodeError):
        model = onnx.ModelProto.FromString(content)
    # Opsets came with version 3 of the format.
    if not model.HasField("graph") or (not model.opset_import and model.ir_version >= 3):
        raise Damaged("it has no graph or opset")
    return _find(model, path.parent.resolve(), budget)


def _find(model: Any, folder: Path | None, budget: Budget) -> Found:
    constants = Constants(model, folder, budget)
    states = States(constants)
    found: Found = {}
    loops: dict[str, set[str]] = {}
    for node, scope in walk(model, budget):
        operator = str(node.op_type)  # Protobuf gives bytes where a string is not UTF-8.
        name = str(node.name or next(filter(None, node.output), operator))
        if _RECURRENT.search(operator):
            add_layer(found, name, functools.partial(_read_node, node, scope, constants, states))
        elif operator in ("Loop", "Scan"):
            loops[f"the {operator} {name!r}"] = operators_within(node)
    cells = [loop for loop, operators in loops.items() if _could_be_a_cell(operators)]
    if loops and not found:
        raise ValueError(
            "found no recurrent layer: the model has no LSTM, GRU or RNN node, only "
            f"{', '.join(list(cells or loops)[:4])}. {_WRITTEN_OUT}"
        )
    if cells:
        warn(f"skipped {', '.join(cells[:4])}, which may be a recurrent layer. {_WRITTEN_OUT}")
    return found


def _could_be_a_cell(operators: set[str]) -> bool:
    return (
        bool(operators & {"MatMul", "Gemm", "Einsum"})
        and bool(operators & {"Sigmoid", "HardSigmoid", "Tanh", "Relu"})
        and not any(map(_RECURRENT.search, operators))
    )


def _read_node(node: Any, scope: Scope, constants: Constants, states: States) -> Draft:
    kind = _KINDS.get((node.domain, node.op_type))
    if kind is None:
        raise ValueError(f"the operator {node.domain}::{node.op_type} is unsupported")
    attributes = _read_attributes(kind, scope.attributes(node))
    direction = attributes.get("direction", b"forward").decode(errors="replace")
    if direction not in ("forward", "reverse", "bidirectional"):
        raise ValueError(f"direction={direction!r} is unsupported")
    directions = 2 if direction == "bidirectional" else 1
    options = _read_activations(kind, directions, attributes) | {"reverse": direction == "reverse"}
    if kind == "gru":
        options["reset_after"] = bool(attributes.get("linear_before_reset", 0))

    quantised = (node.domain, node.op_type) == _QUANTISED
    most = 12 if quantised else 8 if kind == "lstm" else 6
    if len(node.input) > most:
        raise ValueError(f"it has {len(node.input)} inputs, but a {node.op_type} takes {most}")
    # Within a function, an input is also absent if the caller left it out.
    named = zip(_INPUTS, node.input, strict=False)
    inputs = {role: name for role, name in named if scope.look_up(name)[1]}
    weights = {
        role: constants.value(scope, name) for role, name in inputs.items() if role[0] in "WRBP"
    }
    for role in "WR":
        if role not in weights:
            raise ValueError(f"its input {role} is missing")
        if quantised:
            weights[role] = _dequantise(role, weights)
    params = _read_cells(kind, directions, attributes.get("hidden_size"), weights)

    draft = Draft(kind, params, options)
    zeros = np.zeros((directions, len(params["l0"]["recurrent_kernel"])), np.float32)
    first = {"initial_h": zeros} | ({"initial_c": zeros} if kind == "lstm" else {})
    for role in first:
        if role in inputs and (remark := states.remark(scope, inputs[role])):
            row = states.shared_row(scope, inputs[role], 0 if attributes.get("layout") else 1)
            if row is not None and row.shape == zeros.shape:
                first[role] = as_weight(row, role)
            else:
                draft.departures.append(
                    f"its initial state {role} ({inputs[role]!r}) {remark}, and is not one "
                    f"{list(zeros.shape)} for every row, so you would have to pass it as `state`"
                )
    if any(map(np.any, first.values())):
        state = tuple(map(jnp.asarray, first.values()))
        draft.options["reset_state"] = state if kind == "lstm" else state[0]
    if quantised:
        draft.notes.append(
            "dequantised its 8-bit weights. ONNX Runtime also rounds x and h to 8 bits as it runs, "
            "so its results differ a little"
        )
    return draft


def _read_attributes(kind: str, attributes: dict[str, Any]) -> dict[str, Any]:
    if strangers := sorted(
        map(str, attributes.keys() - _ATTRIBUTES.keys() - _OWN_ATTRIBUTES[kind])
    ):
        raise ValueError(f"the attribute {', '.join(strangers)} is unsupported")
    values = {
        name: attribute_value(a, _ATTRIBUTES.get(name, "i")) for name, a in attributes.items()
    }
    if values.get("input_forget"):
        raise ValueError("input_forget=1, which couples the two gates, is unsupported")
    return values


def _read_activations(kind: str, directions: int, attributes: dict[str, Any]) -> dict[str, Any]:
    roles = ONNX_ACTIVATIONS[kind] * directions
    names = [name.decode(errors="replace") for name in attributes.get("activations", [])]
    if not names:
        return {}
    # The RNN's default lists two even for one direction, and some exporters copy that.
    if len(names) != len(roles) and (kind, len(names)) != ("rnn", 2):
        raise ValueError(f"activations must have {len(roles)} entries, got {names}")
    functions = _bind_activations(names, attributes)
    options: dict[str, Any] = {}
    for index, (role, function) in enumerate(zip(roles, functions, strict=False)):
        if options.setdefault(role, function) != function:
            clash = (
                "a candidate activation that differs from the output's is"
                if index < len(ONNX_ACTIVATIONS[kind])
                else "activations that differ between the two directions are"
            )
            raise ValueError(
                f"{clash} unsupported: activations={names} "
                f"has {describe(options[role])} and {describe(function)}"
            )
    return options


def _bind_activations(names: list[str], attributes: dict[str, Any]) -> list[Activation]:
    """Alphas and betas go, in order, to the activations that take them."""
    spellings = {name.lower(): name for name in _ACTIVATION_ARGUMENTS}
    if strangers := [name for name in names if name.lower() not in spellings]:
        raise ValueError(f"the activation {strangers[0]} is unsupported")
    names = [spellings[name.lower()] for name in names]
    arguments: list[list[float]] = [[] for _ in names]
    for slot, key in enumerate(("activation_alpha", "activation_beta")):
        given = attributes.get(key, [])
        takers = [i for i, name in enumerate(names) if len(_ACTIVATION_ARGUMENTS[name]) > slot]
        if len(given) == len(names) and given[: len(takers)] != [given[i] for i in takers]:
            raise ValueError(
                f"{key} is ambiguous: it has a value for each of {names}, but ONNX hands values "
                "only to the activations that take one"
            )
        for turn, index in enumerate(takers):
            value = given[turn] if turn < len(given) else _ACTIVATION_ARGUMENTS[names[index]][slot]
            if value is None:
                raise ValueError(f"{names[index]} needs {key}: runtimes disagree on its default")
            arguments[index].append(float(np.float32(value)))
    return [from_onnx_form(name, tuple(a)) for name, a in zip(names, arguments, strict=True)]


def _dequantise(role: str, weights: dict[str, np.ndarray]) -> np.ndarray:
    """From integers [D, in, 4H], with a scale for each direction or each column, to [D, 4H, in]."""
    integers = weights[role]
    factors = []
    for name in (f"{role}_scale", f"{role}_zero_point"):
        fitting = integers.shape[:1], integers.shape[::2]
        if integers.ndim != 3 or name not in weights or weights[name].shape not in fitting:
            raise ValueError(f"{name} is missing, or does not fit {role} {list(integers.shape)}")
        factors.append(weights[name].astype(np.float32).reshape(len(integers), 1, -1))
    scale, zero_point = factors
    return ((integers.astype(np.float32) - zero_point) * scale).swapaxes(1, 2)


def _read_cells(
    kind: str, directions: int, hidden: int | None, given: dict[str, np.ndarray]
) -> dict[str, Cell]:
    ranks = {"W": 3, "R": 3, "B": 2, "P": 2}
    weights = {role: as_weight(given[role], role, ranks[role]) for role in ranks if role in given}
    hidden = weights["R"].shape[2] if hidden is None else hidden
    width = len(GATE_ORDER[kind]) * hidden
    shapes = {
        "W": [directions, width, weights["W"].shape[2]],
        "R": [directions, width, hidden],
        "B": [directions, 2 * width],
        "P": [directions, 3 * hidden],
    }
    for role, array in weights.items():
        if list(array.shape) != shapes[role]:
            raise ValueError(
                f"{role} must have shape {shapes[role]}, by hidden_size and direction, "
                f"got {list(array.shape)}"
            )
    params = {}
    for d in range(directions):
        biases = np.split(weights["B"][d], 2) if "B" in weights else []
        cell = make_cell(
            kind, weights["W"][d].T, weights["R"][d].T, *biases, order=ONNX_GATE_ORDER[kind]
        )
        if "P" in weights:
            cell["peephole"] = reorder(weights["P"][d], "iof", "ifo").reshape(3, hidden)
        params[cell_name(0, d)] = cell
    return params
