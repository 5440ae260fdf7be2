"""Real Keras layers and models, live and through each file that Keras saves."""

import functools

import keras
import numpy as np
import pytest
from harness import assert_close, normal
from keras import layers

from jseq import convert

X = normal(np.random.default_rng(0), 3, 5, 4)
EVERY_STEP = {"return_sequences": True}
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "error:.*(assumed|Only the)")


def randomised(model):
    model(X)
    rng = np.random.default_rng(1)
    model.set_weights([0.5 * normal(rng, *weight.shape) for weight in model.get_weights()])
    return model


def run_in_turn(imported):
    y = X
    for layer in imported:
        y, _ = layer(y, batch_first=True)
    return y


@pytest.mark.parametrize(
    "build",
    [
        lambda: layers.LSTM(3, recurrent_activation="hard_sigmoid", dropout=0.5, **EVERY_STEP),
        lambda: layers.LSTM(3, activation="gelu", stateful=True, **EVERY_STEP),
        lambda: layers.GRU(3, activation="leaky_relu", **EVERY_STEP),
        lambda: layers.GRU(3, reset_after=False, use_bias=False, **EVERY_STEP),
        lambda: layers.SimpleRNN(3, activation=None, **EVERY_STEP),
        lambda: layers.RNN(layers.GRUCell(3, activation="selu"), **EVERY_STEP),
        lambda: layers.Bidirectional(layers.GRU(3, activation="relu", **EVERY_STEP)),
    ],
)
def test_live_layer(build):
    layer = randomised(build())
    if layer.stateful:
        layer.reset_state()
    assert_close(run_in_turn([convert.from_keras(layer)]), layer(X))


def test_live_cell():
    cell = layers.LSTMCell(3, activation="softsign")
    layer = randomised(layers.RNN(cell, **EVERY_STEP))
    assert_close(run_in_turn([convert.from_keras(cell)]), layer(X))


def whole_model(activation):
    options = EVERY_STEP | {"activation": activation}
    nested = [layers.GRU(4, name="b", **options), layers.SimpleRNN(4, name="c", **EVERY_STEP)]
    shared = layers.LSTM(4, name="d", **options)
    cells = [layers.LSTMCell(3, activation=activation), layers.LSTMCell(2)]
    y = x = keras.Input((None, 4))
    for layer in (
        layers.Bidirectional(layers.LSTM(2, **options), name="a"),
        keras.Sequential(nested),
        shared,
        shared,
        layers.RNN(cells, name="e", **EVERY_STEP),
    ):
        y = layer(y)
    return randomised(keras.Model(x, y))


@pytest.mark.parametrize("file", ["model.keras", "model.h5", None])
def test_whole_model(tmp_path, file):
    model, names = whole_model("softsign"), ["a", "b", "c", "d", "e/0", "e/1"]
    if file:
        model.save(tmp_path / file)
        imported = convert.load(tmp_path / file)
    else:
        imported = {name: convert.from_keras(model, prefix=name) for name in names}
    assert list(imported) == names
    names.insert(3, "d")
    assert_close(run_in_turn(imported[name] for name in names), model(X))


def test_unzipped_model(tmp_path):
    model = randomised(keras.Sequential([layers.GRU(4, activation="relu", **EVERY_STEP)]))
    model.save(tmp_path / "model", zipped=False)
    assert_close(run_in_turn(convert.load(tmp_path / "model").values()), model(X))


def test_shards(tmp_path):
    both = layers.Bidirectional(layers.GRU(3, **EVERY_STEP), name="b")
    model = randomised(keras.Sequential([layers.LSTM(4, name="a", **EVERY_STEP), both]))
    model.save_weights(tmp_path / "m.weights.json", max_shard_size=300 / 2**30)
    paths = list(tmp_path.iterdir())
    assert len(paths) > 3
    for path in (tmp_path, *paths):
        with pytest.warns(UserWarning, match="assumed"):
            imported = convert.load(path)
        assert_close(run_in_turn([imported["a"], imported["b"]]), model(X))


def test_weights_only(tmp_path):
    model = whole_model("tanh")
    model.save_weights(tmp_path / "model.weights.h5")
    with pytest.warns(UserWarning, match="assumed activation=tanh"):
        imported = convert.load(tmp_path / "model.weights.h5")
    names = ["a", "b", "c", "d", "d", "e/lstm_cell", "e/lstm_cell_1"]
    assert_close(run_in_turn(imported[name] for name in names), model(X))


def test_subclassed_model(tmp_path):
    class Encoder(keras.Model):
        def __init__(self):
            super().__init__()
            self.first = layers.GRU(4, name="one", **EVERY_STEP)
            self.rest = [layers.Bidirectional(layers.LSTM(3, **EVERY_STEP), name="two")]

        def call(self, x):
            return self.rest[0](self.first(x))

    model = randomised(Encoder())
    model.save(tmp_path / "model.keras")
    with pytest.warns(UserWarning, match="assumed"):
        imported = convert.load(tmp_path / "model.keras")
    assert sorted(imported) == ["one", "two"]
    assert_close(run_in_turn([imported["one"], imported["two"]]), model(X))


@pytest.mark.parametrize("file", ["model.keras", "model.h5"])
def test_subclassed_layer_and_convlstm_are_refused(tmp_path, file):
    class Doubled(layers.LSTM):
        def call(self, sequences, initial_state=None):
            return 2 * super().call(sequences, initial_state)

    stack = [Doubled(4, **EVERY_STEP), layers.Reshape((5, 4, 1)), layers.ConvLSTM1D(2, 1)]
    model = randomised(keras.Sequential(stack))
    model.save(tmp_path / file)
    with pytest.raises(ValueError, match=r"(?s)2 of 2.*Doubled.*ConvLSTM1D"):
        convert.load(tmp_path / file)
    with pytest.raises(ValueError, match="Doubled"):
        convert.from_keras(stack[0])


def test_layer_that_was_changed_after_it_was_built():
    class Doubled(layers.GRUCell):
        def call(self, inputs, states, training=False):
            return super().call(2 * inputs, states)

    swapped, patched = layers.GRU(3), randomised(layers.GRU(3))
    swapped.cell = Doubled(3)
    original = patched.cell.call
    patched.cell.call = functools.wraps(original)(lambda x, *a, **k: original(2 * x, *a, **k))
    for layer, cause in ((randomised(swapped), "Doubled"), (patched, "GRUCell")):
        with pytest.raises(ValueError, match=f"{cause} overrides call"):
            convert.from_keras(layer)
    with pytest.raises(ValueError, match="Doubled"):
        convert.from_keras(randomised(layers.RNN(Doubled(3))))


def test_unbuilt_layer():
    with pytest.raises(ValueError, match="no weights yet"):
        convert.from_keras(layers.LSTM(3))
