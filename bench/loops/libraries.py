"""Other libraries' loops, unedited. Each case imports its library, which is an optional peer."""

import functools
import os

import jax
import jax.numpy as jnp
import numpy as np

from bench.loops.natural import KEY, normal

B, T, INPUTS, H = 16, 64, 48, 128


def _linen(name):
    from flax import linen

    cell = getattr(linen, name.removeprefix("bidirectional_"))
    model, x = linen.RNN(cell(H)), normal(B, T, INPUTS)
    if name.startswith("bidirectional"):
        model = linen.Bidirectional(model, linen.RNN(cell(H)))
    lengths = jnp.linspace(T // 2, T, B).astype(int)
    return lambda p: model.apply(p, x, seq_lengths=lengths), model.init(KEY, x)


def _nnx(name):
    from flax import nnx

    model, x = nnx.RNN(getattr(nnx, name)(INPUTS, H, rngs=nnx.Rngs(0))), normal(B, T, INPUTS)
    graph, params, rest = nnx.split(model, nnx.Param, ...)
    return lambda p: nnx.merge(graph, p, rest, copy=True)(x), params


def _haiku(name):
    import haiku as hk

    def forward(x):
        core = getattr(hk, name)(H)
        return hk.dynamic_unroll(core, x, core.initial_state(B))[0]

    model, x = hk.transform(forward), normal(T, B, INPUTS)
    return lambda p: model.apply(p, None, x), model.init(KEY, x)


def _equinox(name):
    import equinox as eqx

    x = normal(B, T, INPUTS)

    def one(cell, xs):
        def step(state, x):
            state = cell(x, state)
            return state, jax.tree.leaves(state)[0]

        return jax.lax.scan(step, jnp.zeros(H) if name == "GRUCell" else (jnp.zeros(H),) * 2, xs)[1]

    return lambda cell: jax.vmap(one, (None, 0))(cell, x), getattr(eqx.nn, name)(INPUTS, H, key=KEY)


def _keras(name):
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    layer, x = getattr(keras.layers, name)(H, return_sequences=True), normal(B, T, INPUTS)
    layer.build(x.shape)
    rest = [variable.value for variable in layer.non_trainable_variables]
    return lambda p: layer.stateless_call(p, rest, x)[0], [
        v.value for v in layer.trainable_variables
    ]


def optax_ctc_loss():
    import optax

    labels = np.random.default_rng(0).integers(1, 30, (B, 20))
    padding = jnp.zeros((B, 100)), jnp.zeros((B, 20))
    return lambda logits: optax.ctc_loss(logits, padding[0], labels, padding[1]), normal(B, 100, 30)


_CELLS = {
    _linen: ("OptimizedLSTMCell", "LSTMCell", "GRUCell", "MGUCell", "bidirectional_GRUCell"),
    _nnx: ("OptimizedLSTMCell", "GRUCell"),
    _haiku: ("LSTM", "GRU"),
    _equinox: ("LSTMCell", "GRUCell"),
    _keras: ("LSTM", "GRU"),
}
CASES = {
    f"{make.__name__[1:]}_{name}": functools.partial(make, name)
    for make, names in _CELLS.items()
    for name in names
} | {"optax_ctc_loss": optax_ctc_loss}
