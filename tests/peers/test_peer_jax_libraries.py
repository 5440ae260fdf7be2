"""Real Flax, Haiku and Equinox objects, with every weight and bias random."""

import equinox
import haiku
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from harness import assert_close, normal, random_like

import jseq
from jseq import convert

RNG = np.random.default_rng(0)
X = normal(RNG, 5, 3, 7)
KEY = jax.random.key(0)
FLAX_CELLS = ["LSTMCell", "OptimizedLSTMCell", "GRUCell", "SimpleCell"]
pytestmark = pytest.mark.filterwarnings("error:.*(assumed|ignored|Only the)")


def randomised(tree):
    return jax.tree.map(lambda a: jnp.asarray(0.5 * a), random_like(np.random.default_rng(1), tree))


@pytest.mark.parametrize("cell", FLAX_CELLS)
@pytest.mark.parametrize("bidirectional", [False, True])
def test_linen(cell, bidirectional):
    def rnn():
        return linen.RNN(getattr(linen, cell)(4), time_major=True)

    model = linen.Bidirectional(rnn(), rnn(), time_major=True) if bidirectional else rnn()
    variables = randomised(jax.eval_shape(model.init, KEY, X))
    layer = convert.from_flax(model.bind(variables))
    with pytest.warns(UserWarning, match="assumed activation=tanh"):
        assert_close(convert.from_flax(linen.FrozenDict(variables)).params, layer.params)
    assert_close(layer(X)[0], model.apply(variables, X))


def test_linen_model_with_inline_cells_and_partitioned_weights():
    class Model(linen.Module):
        @linen.compact
        def __call__(self, x):
            init = linen.with_partitioning(linen.initializers.normal(0.5), (None, None))
            x = linen.RNN(linen.GRUCell(4, kernel_init=init), time_major=True)(x)
            return linen.RNN(linen.LSTMCell(4), time_major=True)(x)

    variables = randomised(jax.eval_shape(Model().init, KEY, X))
    with pytest.raises(ValueError, match=r"\['GRUCell_0', 'LSTMCell_0'\]"):
        convert.from_flax(variables)
    with pytest.warns(UserWarning, match="assumed"):
        first, second = (convert.from_flax(variables, prefix=f"{p}Cell_0") for p in ("GRU", "LSTM"))
    assert_close(second(first(X)[0])[0], Model().apply(variables, X))


def nnx_rnn(cell, **options):
    cell = getattr(nnx, cell)(7, 4, activation_fn=jax.nn.soft_sign, rngs=nnx.Rngs(0))
    return nnx.RNN(cell, time_major=True, **options)


@pytest.mark.parametrize("cell", FLAX_CELLS)
@pytest.mark.parametrize("form", ["forward", "reverse", "bidirectional"])
def test_nnx(cell, form):
    if form == "bidirectional":
        model = nnx.Bidirectional(nnx_rnn(cell), nnx_rnn(cell), time_major=True)
    else:
        model = nnx_rnn(cell, reverse=form == "reverse", keep_order=True)
    nnx.update(model, randomised(nnx.state(model, nnx.Param)))
    layer = convert.from_flax(nnx.Sequential(nnx.Linear(7, 7, rngs=nnx.Rngs(0)), model))
    assert_close(layer(X)[0], model(X))
    with pytest.warns(UserWarning, match="assumed"):
        bare = convert.from_flax(nnx.state(model))
    assert_close(bare.params, layer.params)


def test_nnx_features_that_jseq_lacks_are_refused():
    with pytest.raises(ValueError, match="residual"):
        convert.from_flax(nnx.SimpleCell(4, 4, residual=True, rngs=nnx.Rngs(0)))
    merged = nnx.Bidirectional(nnx_rnn("GRUCell"), nnx_rnn("GRUCell"), merge_fn=jnp.add)
    with pytest.raises(ValueError, match="merge_fn"):
        convert.from_flax(merged)


@pytest.mark.parametrize(
    ("core", "prefix"),
    [
        (lambda: haiku.LSTM(4), ""),
        (lambda: haiku.LSTM(4, name="memory"), "memory"),
        (lambda: haiku.GRU(4), ""),
        (lambda: haiku.VanillaRNN(4), ""),
        (lambda: haiku.VanillaRNN(4, double_bias=False), ""),
    ],
)
def test_haiku(core, prefix):
    @haiku.transform
    def model(x):
        module = core()
        y, _ = haiku.dynamic_unroll(module, x, module.initial_state(3))
        return y, haiku.Linear(2)(y)

    params = randomised(jax.eval_shape(model.init, KEY, X))
    assert_close(convert.from_haiku(params, prefix=prefix)(X)[0], model.apply(params, KEY, X)[0])


@pytest.mark.parametrize("use_bias", [True, False])
@pytest.mark.parametrize("cell", [equinox.nn.LSTMCell, equinox.nn.GRUCell])
def test_equinox(cell, use_bias):
    module = cell(7, 4, use_bias=use_bias, key=KEY)
    layer = convert.from_equinox(module)
    state = jax.tree.map(lambda a: a[0], jseq.zero_state(layer.params))
    for x in X[:, 0]:
        state = module(x, state)
    assert_close(jax.tree.map(lambda a: a[0], layer(X[:, 0])[1]), state)


def final_state(cell):
    state = jnp.zeros(4)
    for x in X[:, 0]:
        state = cell(x, state)
    return state


class Model(equinox.Module):
    head: equinox.nn.MLP
    cells: list


def test_equinox_model():
    class Plain(equinox.nn.GRUCell):
        def describe(self):
            return "a GRU"

    cells = [equinox.nn.GRUCell(7, 4, key=KEY), Plain(7, 4, key=jax.random.key(1))]
    head = equinox.nn.MLP(4, 2, 3, 1, key=KEY)
    with pytest.raises(ValueError, match=r"\['cells.0', 'cells.1'\]"):
        convert.from_equinox(Model(head, cells))
    for layer in (
        convert.from_equinox(Model(head, cells[1:])),
        convert.from_equinox(Model(head, cells), prefix="cells.1"),
        convert.from_equinox({"net": Model(head, cells)}, prefix="['net'].cells[1]"),
    ):
        assert_close(layer(X[:, 0])[1][0], final_state(cells[1]))
    with pytest.raises(ValueError, match="no recurrent layer"):
        convert.from_equinox(head)


def test_equinox_ensemble():
    cells = equinox.filter_vmap(lambda key: equinox.nn.GRUCell(7, 4, key=key))(
        jax.random.split(KEY, 3)
    )
    layer = convert.from_equinox(cells)
    _, h = jax.vmap(lambda params: jseq.gru(params, X[:, 0], **layer.options))(layer.params)
    assert_close(h[:, 0], equinox.filter_vmap(final_state)(cells))


def test_equinox_cell_that_computes_something_else():
    class Doubled(equinox.nn.GRUCell):
        def __call__(self, x, h):
            return super().__call__(2 * x, h)

    with pytest.raises(ValueError, match="Doubled overrides __call__"):
        convert.from_equinox([Doubled(7, 4, key=KEY)])
    with pytest.raises(ValueError, match="WeightNorm"):
        convert.from_equinox(equinox.nn.WeightNorm(equinox.nn.GRUCell(7, 4, key=KEY), "weight_hh"))
