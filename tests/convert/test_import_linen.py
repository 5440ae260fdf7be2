"""What a bound linen module records, and what its variables alone cannot."""

import jax
import numpy as np
import oracle
import pytest
from flax import linen
from harness import assert_close, normal, random_like

import jseq
from jseq import convert

X = normal(np.random.default_rng(0), 5, 3, 4)


def bound(model):
    shapes = jax.eval_shape(model.init, jax.random.key(0), X)
    return model.bind(jax.tree.map(lambda a: a / 2, random_like(np.random.default_rng(1), shapes)))


def rnn(cell=None, **options):
    cell = cell or linen.GRUCell(3, activation_fn=linen.relu, gate_fn=linen.hard_sigmoid)
    return linen.RNN(cell, time_major=True, keep_order=True, **options)


def run(layer):
    return oracle.run(layer.kind, layer.params, X, **layer.options)[0]


class SetUp(linen.Module):
    def setup(self):
        self.blocks = [rnn(reverse=True)]

    def __call__(self, x):
        return self.blocks[0](x)


class CellsApart(linen.Module):
    def setup(self):
        self.ahead, self.back = (linen.SimpleCell(3, activation_fn=linen.relu) for _ in range(2))
        self.both = linen.Bidirectional(rnn(self.ahead), rnn(self.back), time_major=True)

    def __call__(self, x):
        return self.both(x)


class Compact(linen.Module):
    @linen.compact
    def __call__(self, x):
        return rnn(reverse=True)(x)


@pytest.mark.parametrize(
    "model",
    [
        rnn(linen.LSTMCell(3, activation_fn=linen.relu)),
        linen.Bidirectional(rnn(), rnn(), time_major=True),
        linen.Sequential([rnn(reverse=True)]),
        SetUp(),
    ],
    ids=lambda model: type(model).__name__,
)
def test_bound_module(model):
    model = bound(model)
    assert_close(run(convert.from_flax(model)), model(X))


def test_bound_submodule_and_cells_that_lie_outside_their_rnn():
    model = bound(SetUp())
    assert_close(run(convert.from_flax(model.blocks[0])), model(X))
    model = bound(CellsApart())
    halves = [run(convert.from_flax(model, prefix=name)) for name in ("ahead", "back")]
    assert_close(np.concatenate(halves, -1), model(X))


def test_jseqs_bound_layer():
    options = {"activation": jax.nn.relu, "reverse": True, "reset_after": False}
    model = bound(jseq.linen.GRU(3, batch_first=False, **options))
    assert convert.from_flax(model).options == options


def test_what_cannot_be_read_off_is_stated():
    for source in (bound(rnn(reverse=True)).variables, bound(Compact())):
        with pytest.warns(UserWarning, match="activation=tanh, gate_.*=sigmoid, reverse=False"):
            convert.from_flax(source)
        convert.from_flax(source, activation="relu", gate_activation="sigmoid", reverse=False)


class Doubling(linen.GRUCell):
    def __call__(self, h, x):
        return super().__call__(h, 2 * x)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (rnn(Doubling(3)), "custom cell Doubling"),
        (rnn(linen.SimpleCell(3, residual=True)), "residual"),
        (rnn(linen.GRUCell(3, carry_init=linen.initializers.ones)), "carry_init"),
        (linen.Bidirectional(rnn(), rnn(), merge_fn=jax.numpy.add), "merge_fn"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bound_module_that_computes_something_else(model, cause):
    with pytest.raises(ValueError, match=cause):
        convert.from_flax(bound(model))


def test_unbound_module():
    with pytest.raises(TypeError, match=r"model.bind\(variables\)"):
        convert.from_flax(rnn())
