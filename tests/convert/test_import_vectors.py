"""Every reference vector, through its framework's importer and then through jseq."""

import jax
import numpy as np
import pytest
from harness import assert_close, kernels_called
from implementations import CPU
from saved_models import VECTORS, Vector, join_directions, onnx_of

import jseq
from jseq import convert

REFUSED = {
    "onnx/lstm_clip": "clip",
    "onnx/gru_clip": "clip",
    "onnx/lstm_input_forget": "input_forget",
    "onnx/lstm_hard_sigmoid": "candidate activation that differs",
    "mindspore/ops_lstm_flat_uni": "flat `weight`",
}
CELLS = [f"megengine/cell_bias_{form}" for form in ("vector", "row", "per_example")]
# The first only documents cuDNN's layout; the second is a file's, and tested with those.
NOT_LAYERS = ["jax_experimental_rnn/lstm_ref_bi_lengths", "keras/stack"]
ALL = sorted(f"{path.parent.name}/{path.stem}" for path in VECTORS.glob("*/*.npz"))
LAYERS = [name for name in ALL if name not in (*REFUSED, *CELLS, *NOT_LAYERS)]


def import_vector(vector):
    meta, weights = vector.meta, vector.weights
    nonlinearity = meta.get("nonlinearity", "tanh") if meta["cell"] == "rnn" else None
    match meta["framework"]:
        case "torch":
            return convert.from_torch(weights, nonlinearity=nonlinearity)
        case "mindspore":
            return convert.from_mindspore(weights, nonlinearity=nonlinearity)
        case "megengine":
            sizes = ("input_size", "hidden_size", "num_layers", "bidirectional")
            return convert.from_megengine(
                weights["_flatten_weights"],
                use_bias=meta["bias"],
                nonlinearity=nonlinearity,
                **{key: meta[key] for key in sizes},
            )
        case "onnx":
            return convert.from_onnx(onnx_of(vector))["rnn"]
        case "keras":
            gate = meta.get("recurrent_activation", "sigmoid").replace("hard", "keras3_hard")
            return convert.from_keras(
                vector.keras_weights(),
                activation=meta.get("activation", "tanh"),
                gate_activation=None if meta["cell"] == "rnn" else gate,
                reverse=meta.get("go_backwards", False),
            )
        case "flax_linen" | "flax_nnx":
            gate = None if meta["cell"] == "rnn" else "sigmoid"
            return convert.from_flax(
                weights, activation=nonlinearity or "tanh", gate_activation=gate, reverse=False
            )
        case "haiku":
            return convert.from_haiku(weights)
        case "equinox":
            return convert.from_equinox(weights)


@pytest.mark.parametrize("name", LAYERS)
def test_layer_gives_its_frameworks_results(name):
    vector = Vector(name)
    meta, arrays = vector.meta, vector.arrays
    layer = import_vector(vector)
    assert layer.kind == meta["cell"]
    assert "batch_first" not in layer.options
    x, wanted_y, lengths = arrays["x"], arrays["y"], arrays.get("lengths")
    state, wanted_state = vector.state("0"), vector.state("n")
    if meta.get("layout"):
        x, wanted_y = x.swapaxes(0, 1), wanted_y.transpose(1, 2, 0, 3)
        state, wanted_state = jax.tree.map(lambda a: a.swapaxes(0, 1), (state, wanted_state))
    wanted_y = join_directions(wanted_y)
    batch_first = meta.get("batch_first", False)

    y, final = jax.tree.map(np.array, layer(x, state, lengths=lengths, batch_first=batch_first))

    # Where a framework differs on purpose, compare the rest.
    if meta.get("go_backwards"):
        y = y[:, ::-1]
    if meta.get("merge_mode") == "sum":
        y = sum(np.split(y, 2, -1))
    if lengths is not None and meta["framework"].startswith(("flax", "keras")):
        wanted_y = np.where((np.arange(x.shape[1]) < lengths[:, None])[..., None], wanted_y, 0)
    if lengths is not None and meta["framework"] == "onnx":
        ran = (lengths > 0)[:, None]
        wanted_state = jax.tree.map(lambda a, b: np.where(ran, a, b), wanted_state, state)
    tolerance = 1e-4 if name == "mindspore/rnn_tanh_bi" else 1e-5
    assert_close((y, final), (wanted_y, wanted_state), tolerance)


@pytest.mark.parametrize("name", CELLS)
def test_megengine_cell(name):
    vector = Vector(name)
    cell = convert.from_torch(vector.weights).params["l0"]
    results = jseq.lstm_step(cell, vector.arrays["x"], vector.state("0"))
    assert_close(results, (vector.arrays["y"], vector.state("n")))


@pytest.mark.parametrize(("name", "cause"), REFUSED.items())
def test_refusal_names_what_is_unsupported(name, cause):
    with pytest.raises(ValueError, match=cause):
        import_vector(Vector(name))


@pytest.mark.parametrize("implementation", [CPU])
@pytest.mark.parametrize(
    "name", ["torch/gru_bi_lengths", "onnx/lstm", "keras/lstm", "flax_nnx/GRUCell"]
)
def test_default_activations_leave_the_kernel_in_use(name, implementation):
    vector = Vector(name)
    layer = import_vector(vector)
    assert not any(map(callable, layer.options.values()))
    assert kernels_called(layer, vector.arrays["x"]) == {"forward"}


def test_two_imports_share_one_compiled_program():
    vector = Vector("onnx/lstm")
    model = onnx_of(vector, activations=["HardSigmoid", "Elu", "Elu"], activation_alpha=[0.3])
    traces = []

    @jax.jit(static_argnames=["activation", "gate_activation"])
    def run(params, **options):
        traces.append(options)
        return jseq.lstm(params, vector.arrays["x"], **options)

    for _ in range(2):
        layer = convert.from_onnx(model)["rnn"]
        run(layer.params, **layer.options)
    assert len(traces) == 1
