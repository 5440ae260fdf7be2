"""A forecaster in Keras."""

import os

os.environ["KERAS_BACKEND"] = "jax"  # Keras reads this when it is first imported.

import keras

from bench.programs.data import sequences


def forecaster(layer, tiny):
    count, steps, features, hidden = (64, 32, 8, 128) if tiny else (512, 100, 16, 128)
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((steps, features)), layer(hidden), keras.layers.Dense(1)])
    model.compile(optimizer="adam", loss="mse")
    return model, *sequences(count, steps, features)


def keras_fit(tiny):
    model, x, y = forecaster(keras.layers.LSTM, tiny)
    return lambda: (model.fit(x, y, batch_size=32, verbose=0).history, model.get_weights())


def keras_predict(tiny):
    model, x, _ = forecaster(keras.layers.GRU, tiny)
    return lambda: model.predict(x, verbose=0)
