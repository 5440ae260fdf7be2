"""No import drops behaviour in silence. tests/peers has PyTorch's, Keras's and the others'."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from flax import linen, nnx
from harness import assert_close, normal, problem, random_like
from saved_models import Vector

import jseq
from jseq import convert

X = normal(np.random.default_rng(0), 5, 3, 4)


def gru_cell(cls=nnx.GRUCell):
    return cls(4, 4, rngs=nnx.Rngs(0))


def doubling(base, method="__call__"):
    def doubled(self, *args, **kwargs):
        return jax.tree.map(lambda a: 2 * a, getattr(base, method)(self, *args, **kwargs))

    return type("Doubling", (base,), {method: doubled})


def with_dense(dense):
    cell = gru_cell()
    cell.dense_h = dense
    return cell


@pytest.mark.parametrize(
    "build",
    [
        lambda: doubling(nnx.RNN)(gru_cell()),
        lambda: doubling(nnx.Bidirectional)(nnx.RNN(gru_cell()), nnx.RNN(gru_cell())),
        lambda: nnx.Bidirectional(nnx.RNN(gru_cell()), doubling(nnx.RNN)(gru_cell())),
        lambda: gru_cell(doubling(nnx.GRUCell, "initialize_carry")),
        lambda: with_dense(doubling(nnx.Linear)(4, 12, rngs=nnx.Rngs(0))),
        lambda: doubling(jseq.nnx.GRU).from_params(problem("gru")[0], batch_first=False),
    ],
)
def test_nnx_subclass_is_refused(build):
    with pytest.raises(ValueError, match=r"Doubling overrides (__call__|initialize_carry)\."):
        convert.from_flax(nnx.Sequential(build()))


def test_nnx_cell_that_computes_something_else_is_refused():
    with pytest.raises(ValueError, match="custom cell Doubling"):
        convert.from_flax(gru_cell(doubling(nnx.GRUCell)))


def test_nnx_initial_state_is_refused():
    cell = gru_cell()
    cell.carry_init = nnx.initializers.ones
    with pytest.raises(ValueError, match="carry_init"):
        convert.from_flax(cell)


def test_nnx_changes_that_the_weights_do_show():
    class Named(nnx.GRUCell):
        def describe(self):
            return "a GRU"

    class Halved(nnx.Param):
        def get_value(self, **options):
            return 0.5 * super().get_value(**options)

    cell = gru_cell(Named)
    nnx.update(cell, random_like(np.random.default_rng(1), nnx.state(cell, nnx.Param)))
    cell.dense_i.bias = nnx.Variable(jnp.asarray(cell.dense_i.bias[...]))  # Frozen.
    cell.dense_h.kernel = Halved(cell.dense_h.kernel[...])
    model = nnx.Bidirectional(nnx.RNN(cell), nnx.RNN(copy.deepcopy(cell)), time_major=True)
    layer = convert.from_flax(model)
    assert_close(oracle.run("gru", layer.params, X)[0], model(X))


@pytest.mark.parametrize("wrapper", ["WeightNorm", "SpectralNorm"])
def test_normalised_flax_cell_is_refused(wrapper):
    class Model(linen.Module):
        @linen.compact
        def __call__(self, x):
            flags = {"update_stats": False} if wrapper == "SpectralNorm" else {}
            return getattr(linen, wrapper)(linen.GRUCell(4))(x, x, **flags)

    shapes = jax.eval_shape(Model().init, jax.random.key(0), X[0])
    variables = random_like(np.random.default_rng(0), shapes)
    for source in (variables, getattr(nnx, wrapper)(gru_cell(), rngs=nnx.Rngs(0))):
        with pytest.raises(ValueError, match=wrapper):
            convert.from_flax(source)


def test_haiku_module_of_another_name_is_reported():
    vector = Vector("haiku/gru")
    weights = {key.replace("gru/", "my_core/"): array for key, array in vector.weights.items()}
    with pytest.warns(UserWarning, match="'my_core' is Haiku's own core renamed"):
        convert.from_haiku(weights)
    vector.check(convert.from_haiku(weights, prefix="my_core"))


class Cell:
    """What the importer uses of MindSpore's class, which no test installs."""

    __module__ = "mindspore.nn.cell"

    def __init__(self, weights=(), **cells):
        self._weights, self._cells, self._forward_hook = dict(weights), cells, {}

    def construct(self, x):
        return x

    def cells_and_names(self):
        return [("", self), *self._cells.items()]

    def parameters_dict(self):
        inner = self._cells.items()
        return self._weights | {f"{n}.{k}": v for n, c in inner for k, v in c._weights.items()}


def test_mindspore_subclasses_and_hooks():
    vector = Vector("mindspore/gru_uni")
    gru = type("GRU", (Cell,), {"__module__": "mindspore.nn.layer.rnns"})
    network = doubling(Cell, "construct")
    vector.check(convert.from_mindspore(network(rnn=gru(vector.weights))))
    hooked = gru(vector.weights)
    hooked._forward_hook[0] = print
    for cell, cause in (
        (doubling(gru, "construct")(vector.weights), "Doubling overrides construct"),
        (hooked, "GRU has hooks in _forward_hook"),
        (network(vector.weights), "Doubling is not MindSpore's own GRU"),
    ):
        with pytest.raises(ValueError, match=cause):
            convert.from_mindspore(network(rnn=cell))
