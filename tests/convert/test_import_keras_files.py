"""Keras 2 and 3 files, whole and weights only."""

import zipfile

import h5py
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import assert_close, assert_same
from saved_models import VECTORS, Vector, keras2_weights, keras_spec, write_keras2, write_keras3

from jseq import convert

LSTM, BILSTM = Vector("keras/lstm"), Vector("keras/lstm_bi")
GRU, OLD_GRU = Vector("keras/gru_reset_after"), Vector("keras/gru_reset_before")
RELU = Vector("keras/lstm_relu")
STACK_NAMES = ["my_bi", "zeta", "alpha", "my_gru"]
X = np.linspace(-4, 4, 17)
GATES = {
    "Keras 2's hard": np.clip(0.2 * X + 0.5, 0, 1),
    "Keras 3's hard": np.clip(X / 6 + 0.5, 0, 1),
    "sigmoid": 1 / (1 + np.exp(-X)),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model"


def one_layer(path, arrays, spec=None, version="2.10.0"):
    return write_keras2(path, {"rnn": keras2_weights("rnn_1", arrays)}, version, spec and [spec])


def both_directions(scope):
    weights = BILSTM.keras_weights()
    forward = keras2_weights(f"{scope}/forward_lstm/lstm_cell_1", weights[:3])
    return forward | keras2_weights(f"{scope}/backward_lstm/lstm_cell_2", weights[3:])


def check_stack(layers):
    vector = Vector("keras/stack")
    y = vector.arrays["x"]
    for name in STACK_NAMES:
        y, _ = layers[name](y, batch_first=True)
    assert_close(y, vector.arrays["y"])


def test_keras3_archive_has_the_users_names_in_the_models_order():
    layers = convert.load(VECTORS / "keras/stack.keras")
    assert list(layers) == STACK_NAMES
    check_stack(layers)


def test_keras3_weights_only(tmp_path):
    path = zipfile.ZipFile(VECTORS / "keras/stack.keras").extract("model.weights.h5", tmp_path)
    with pytest.warns(UserWarning, match="assumed activation=tanh, gate_activation=sigmoid"):
        check_stack(convert.load(path))


@pytest.mark.parametrize(
    "layout", ["layers/{}/cell", "_layer_checkpoint_dependencies/{}/cell", "layers\\{}\\cell"]
)
def test_archives_without_name_attributes(path, layout):
    folders = ["lstm", *(f"lstm_{n}" for n in range(1, 12))]
    cells = {layout.format(f): LSTM.keras_weights() for f in folders}
    cells[layout.format("lstm_10")] = RELU.keras_weights()
    specs = [
        keras_spec("LSTM", f"n{n}", activation="relu" if n == 10 else "tanh") for n in range(12)
    ]
    layers = convert.load(write_keras3(path, cells, specs))
    assert list(layers) == [f"n{n}" for n in range(12)]
    RELU.check(layers["n10"])
    LSTM.check(layers["n2"])


def test_archive_that_lacks_a_layers_weights(path):
    specs = [keras_spec("LSTM", "first"), keras_spec("LSTM", "second")]
    with pytest.raises(ValueError, match="'second': it has no weights"):
        convert.load(write_keras3(path, {"layers/lstm/cell": LSTM.keras_weights()}, specs))


def test_stacked_cells_keep_their_order(path):
    folder = "layers/rnn/cell/cells"
    cells = {f"{folder}/lstm_cell": LSTM.keras_weights(), f"{folder}/gru_cell": GRU.keras_weights()}
    stack = [keras_spec("LSTMCell", "a"), keras_spec("GRUCell", "b", reset_after=True)]
    spec = keras_spec("RNN", "deep", cell=keras_spec("StackedRNNCells", "s", cells=stack))
    layers = convert.load(write_keras3(path, cells, [spec]))
    LSTM.check(layers["deep/0"])
    GRU.check(layers["deep/1"])


def test_bfloat16_variables(path):
    narrow = [array.astype(jnp.bfloat16) for array in LSTM.keras_weights()]
    file = write_keras3(path, {"layers/lstm/cell": [array.view("V2") for array in narrow]})
    with h5py.File(file, "a") as store:
        for dataset in store["layers/lstm/cell/vars"].values():
            dataset.attrs["dtype"] = "bfloat16"
    with pytest.warns(UserWarning, match="assumed"):
        assert_same(convert.load(file)["lstm"].params["l0"]["kernel"], np.float32(narrow[0]))


def test_keras2_whole_model(path):
    nested = [keras_spec("LSTM", "inner_a", activation="relu"), keras_spec("LSTM", "inner_b")]
    specs = [
        keras_spec("Bidirectional", "z", layer=keras_spec("LSTM", "lstm")),
        keras_spec("Dense", "dense"),
        keras_spec("GRU", "old"),  # From before there was a reset_after.
        keras_spec("Sequential", "nested", layers=nested),
        keras_spec("TimeDistributed", "each", layer=keras_spec("GRU", "gru", reset_after=True)),
    ]
    specs[3] |= {"name": "nested", "config": nested}  # As Keras wrote a Sequential before 2.2.3.
    weights = {
        "z": both_directions("z"),
        "dense": {"dense/kernel:0": np.ones((3, 3))},
        "old": keras2_weights("old", OLD_GRU.keras_weights()),
        # Frozen weights come last.
        "nested": keras2_weights("inner_b", LSTM.keras_weights())
        | keras2_weights("inner_a/lstm_cell", RELU.keras_weights()),
        "each": keras2_weights("each", GRU.keras_weights()),
    }
    layers = convert.load(write_keras2(path, weights, specs=specs))
    wanted = {"z": BILSTM, "old": OLD_GRU, "inner_a": RELU, "inner_b": LSTM, "gru": GRU}
    assert list(layers) == list(wanted)
    for name, vector in wanted.items():
        vector.check(layers[name])


def test_keras2_weights_only_bidirectional(path):
    with pytest.warns(UserWarning, match="assumed activation=tanh, gate_activation=sigmoid,"):
        BILSTM.check(convert.load(write_keras2(path, {"bi": both_directions("bi_1")}))["bi"])


@pytest.mark.parametrize(("version", "gate"), [("2.15.0", "Keras 2's"), ("3.1.0", "Keras 3's")])
def test_hard_sigmoid_follows_the_version(path, version, gate):
    spec = keras_spec("LSTM", "rnn", recurrent_activation="hard_sigmoid")
    for file in (
        one_layer(path, LSTM.keras_weights(), spec, version),
        write_keras3(
            path.with_name("m"), {"layers/lstm/cell": LSTM.keras_weights()}, [spec], version
        ),
    ):
        assert_close(convert.load(file)["rnn"].options["gate_activation"](X), GATES[f"{gate} hard"])


@pytest.mark.parametrize(("version", "gate"), [("2.2.4", "Keras 2's hard"), ("2.3.0", "sigmoid")])
def test_weights_only_assumes_that_versions_default_gate(path, version, gate):
    with pytest.warns(UserWarning, match="gate_activation=.*" + gate.split()[-1]):
        layer = convert.load(one_layer(path, LSTM.keras_weights(), version=version))["rnn"]
    assert_close(layer.options.get("gate_activation", jax.nn.sigmoid)(X), GATES[gate])


@pytest.mark.parametrize(
    "options",
    [
        {"activation": jax.nn.relu, "gate_activation": jax.nn.sigmoid, "reverse": False},
        {"activation": "relu", "recurrent_activation": "sigmoid", "go_backwards": False},
    ],
)
def test_caller_overrides_the_assumptions(path, options):
    file = one_layer(path, RELU.keras_weights(), version="2.1.5")
    RELU.check(convert.load(file, options={"rnn": options})["rnn"])


@pytest.mark.parametrize("whole", [True, False])
@pytest.mark.parametrize("vector", [LSTM, GRU], ids=["CuDNNLSTM", "CuDNNGRU"])
def test_cudnn_layers(path, vector, whole):
    *kernels, bias = vector.keras_weights()
    gates = kernels[0].shape[1] // 3
    arrays = [np.hstack([b.T.reshape(b.shape) for b in np.hsplit(k, gates)]) for k in kernels]
    arrays.append(bias.ravel() if vector is GRU else np.concatenate([0.25 * bias, 0.75 * bias]))
    if whole:
        spec = keras_spec(f"CuDNN{vector.meta['layer']}", "rnn")
        vector.check(convert.load(one_layer(path, arrays, spec, "2.1.5"))["rnn"])
    else:
        with pytest.warns(UserWarning, match="gate_activation=sigmoid"):
            vector.check(convert.load(one_layer(path, arrays, version="2.1.5"))["rnn"])


def test_go_backwards(path):
    spec = keras_spec("LSTM", "rnn", go_backwards=True, return_sequences=True)
    with pytest.warns(UserWarning, match="time reversed"):
        layer = convert.load(one_layer(path, LSTM.keras_weights(), spec))["rnn"]
    assert layer.options == {"reverse": True}


def test_merge_mode_is_refused_unless_the_caller_takes_it_on(path):
    spec = keras_spec("Bidirectional", "bi", layer=keras_spec("LSTM", "lstm"), merge_mode="sum")
    write_keras2(path, {"bi": both_directions("bi")}, specs=[spec])
    with pytest.raises(ValueError, match=r"merge_mode='sum'.*plain=True"):
        convert.load(path)
    BILSTM.check(convert.load(path, options={"bi": {"plain": True}})["bi"])


@pytest.mark.parametrize(
    ("vector", "spec", "version", "cause"),
    [
        (LSTM, None, "2.2.4-tf", "TensorFlow 1"),
        (LSTM, keras_spec("LSTM", "rnn", recurrent_activation="hard_sigmoid"), None, "version"),
        (LSTM, keras_spec("LSTM", "rnn", activation="my_own"), "2.4.0", "my_own"),
        (LSTM, keras_spec("LSTM", "rnn", units=4), "2.4.0", "do not fit its configuration"),
        (LSTM, keras_spec("ZoneoutLSTM", "rnn", units=3), "2.4.0", "ZoneoutLSTM"),
        (LSTM, keras_spec("ConvLSTM2D", "rnn"), "2.4.0", "ConvLSTM2D"),
        (LSTM, keras_spec("RNN", "rnn", cell=keras_spec("NASCell", "c")), "2.4.0", "NASCell"),
        (GRU, keras_spec("GRU", "rnn", reset_after=False), "2.4.0", "contradicts reset_after"),
    ],
)
def test_refused_layer(path, vector, spec, version, cause):
    with pytest.raises(ValueError, match=cause):
        convert.load(one_layer(path, vector.keras_weights(), spec, version))


def test_cell_with_more_weights(path):
    weights = keras2_weights("rnn", LSTM.keras_weights()) | {"rnn/peephole:0": np.ones(3)}
    with pytest.raises(ValueError, match="custom cell with 4 weights"):
        convert.load(write_keras2(path, {"rnn": weights}))


def test_keras1(path):
    weights = {"lstm_1_W_i": np.ones((7, 3)), "lstm_1_U_i": np.ones((3, 3))}
    with pytest.raises(ValueError, match="Keras 1"):
        convert.load(write_keras2(path, {"lstm_1": weights}, version=None))


KERNEL = "layers/lstm/cell/vars/0"


def add_external_link(file, other):
    file[KERNEL] = h5py.ExternalLink(other, KERNEL)


def add_external_storage(file, other):
    file.create_dataset(KERNEL, (7, 12), "f4", external=[(other, 0, 336)])


def add_virtual_dataset(file, other):
    layout = h5py.VirtualLayout((7, 12), "f4")
    layout[:] = h5py.VirtualSource(other, KERNEL, (7, 12))
    file.create_virtual_dataset(KERNEL, layout)


def add_cycle(file, other):
    file["layers/again"] = file["layers"]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (add_external_link, "external link"),
        (add_external_storage, "external file"),
        (add_virtual_dataset, "external file"),
        (add_cycle, "linked twice"),
        (lambda file, _: file.create_group("a/" * 100), "deeper than the limit"),
        (lambda file, _: file.create_dataset(KERNEL, (2**36, 12), "f4"), "over the limit"),
    ],
)
def test_hdf5_guards(path, damage, cause):
    other, file = (
        write_keras3(path.with_name(name), {"layers/lstm/cell": LSTM.keras_weights()})
        for name in ("other", "model")
    )
    with h5py.File(file, "a") as store:
        del store[KERNEL]
        damage(store, str(other))
    with pytest.raises(ValueError, match=cause):
        convert.load(file)


def test_configuration_nested_too_deep(path):
    spec = keras_spec("LSTM", "rnn")
    for _ in range(100):
        spec = keras_spec("Sequential", "s", layers=[spec])
    with pytest.raises(ValueError, match="deeper than the limit"):
        convert.load(write_keras3(path, {}, [spec]))
