"""The layers under JAX's transforms, Flax's transforms and Optax."""

import jax
import numpy as np
import optax
import oracle
from flax import linen, nnx
from flax_layers import bound, every_framework, params_of
from harness import assert_close, problem

import jseq

PARAMS, X, STATE = problem("lstm", layers=2)
STRUCTURE = {"hidden_size": 6, "num_layers": 2}
EXPECTED = oracle.run("lstm", PARAMS, X, STATE)


def loss_of(outputs):
    return 0.5 * (outputs[0] ** 2).sum()


def true_gradients(params=PARAMS):
    y, last = oracle.run("lstm", params, X, STATE)
    return oracle.gradients("lstm", params, X, STATE, (y, jax.tree.map(np.zeros_like, last)))


def nnx_layer(**options):
    return bound("nnx", "lstm", PARAMS, STRUCTURE, **options)


def test_plain_transforms_close_over_an_nnx_layer():
    layer = nnx_layer(dropout=0.5, deterministic=True, rngs=nnx.Rngs(0))
    assert_close(jax.jit(layer)(X, STATE), EXPECTED)
    assert_close(jax.grad(lambda x: loss_of(layer(x, STATE)))(X), true_gradients()[1])
    last, y = jax.lax.scan(lambda state, x: layer(x, state)[::-1], STATE, X[:, None])
    assert_close((y[:, 0], last), EXPECTED)


def test_plain_transforms_take_an_nnx_layer_as_an_argument():
    gradient = jax.jit(jax.grad(lambda layer: loss_of(layer(X, STATE))))
    assert_close(params_of(gradient(nnx_layer(rngs=nnx.Rngs(0)))), true_gradients()[0])


def test_dropout_takes_a_key_under_plain_transforms():
    keys = jax.random.split(jax.random.key(0))
    expected = jax.jit(
        jax.value_and_grad(lambda p, key: loss_of(jseq.lstm(p, X, dropout=0.5, key=key)))
    )

    stateless = nnx_layer(dropout=0.5, rngs=nnx.Rngs(0), keep_rngs=False)
    grads = jax.jit(jax.grad(lambda layer, key: loss_of(layer(X, key=key))))(stateless, keys[0])
    assert_close(params_of(grads), expected(PARAMS, keys[0])[1])

    stateful = nnx_layer(dropout=0.5, rngs=nnx.Rngs(0))
    _, losses = jax.lax.scan(lambda _, key: (None, loss_of(stateful(X, key=key))), None, keys)
    assert_close(list(losses), [expected(PARAMS, key)[0] for key in keys])


@every_framework
def test_two_steps_of_optax(framework):
    if framework == "nnx":
        layer = nnx_layer(dropout=0.5, deterministic=True, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(layer, optax.sgd(0.1), wrt=nnx.Param)

        @nnx.jit
        def learn(layer, optimizer):
            optimizer.update(layer, nnx.grad(nnx.remat(lambda m: loss_of(m(X, STATE))))(layer))

        learn(layer, optimizer), learn(layer, optimizer)
        params = params_of(layer)
    else:
        layer = linen.jit(linen.remat(jseq.linen.LSTM))(**STRUCTURE, batch_first=False)
        optimizer, params = optax.sgd(0.1), PARAMS
        gradient = jax.jit(jax.grad(lambda p: loss_of(layer.apply({"params": p}, X, STATE))))
        for _ in range(2):
            updates, _ = optimizer.update(gradient(params), optimizer.init(params))
            params = optax.apply_updates(params, updates)

    expected = PARAMS
    for _ in range(2):
        expected = jax.tree.map(lambda p, g: p - 0.1 * g, expected, true_gradients(expected)[0])
    assert_close(params, expected)


@every_framework
def test_an_ensemble_made_and_run_by_flax_vmap(framework):
    if framework == "nnx":
        make = nnx.vmap(lambda key: jseq.nnx.GRU(4, 6, batch_first=False, rngs=nnx.Rngs(key)))
        ensemble = nnx.jit(make)(jax.random.split(jax.random.key(0)))
        outputs, params = nnx.vmap(lambda layer: layer(X))(ensemble), params_of(ensemble)
    else:
        lifted = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
        ensemble = linen.vmap(jseq.linen.GRU, in_axes=None, axis_size=2, **lifted)
        init = jax.jit(ensemble(6, batch_first=False).init_with_output)
        outputs, variables = init(jax.random.key(0), X)
        params = variables["params"]
    members = [jax.tree.map(lambda a, i=i: np.asarray(a)[i], (params, outputs)) for i in (0, 1)]
    for member, output in members:
        assert_close(output, oracle.run("gru", member, X))
    assert not np.allclose(*outputs[0])


@every_framework
def test_streaming_inside_flax_scan(framework):
    def step(layer, state, x):
        return layer(x, state)[::-1]

    if framework == "nnx":
        scan = nnx.scan(step, in_axes=(None, nnx.Carry, 0))
        last, y = scan(nnx_layer(), STATE, X[:, None])
        params = PARAMS
    else:
        scan = linen.scan(step, variable_broadcast="params", split_rngs={"params": False})
        layer = jseq.linen.LSTM(**STRUCTURE, batch_first=False)
        init = jax.jit(lambda key: layer.init_with_output(key, STATE, X[:, None], method=scan))
        (last, y), variables = init(jax.random.key(0))
        params = variables["params"]
    assert_close((y[:, 0], last), oracle.run("lstm", params, X, STATE))


def test_a_nested_linen_layer_keeps_its_tree_under_its_name():
    class Model(linen.Module):
        @linen.compact
        def __call__(self, x):
            layer = jseq.linen.LSTM(**STRUCTURE, batch_first=False, name="encoder")
            return layer(x, layer(x, STATE)[1])

    shapes = jax.eval_shape(Model().init, jax.random.key(0), X)
    variables = {"params": {"encoder": PARAMS}}
    assert jax.tree.map(np.shape, shapes) == jax.tree.map(np.shape, variables)
    assert_close(Model().apply(variables, X), oracle.run("lstm", PARAMS, X, EXPECTED[1]))


def test_a_linen_subclass_may_add_parameters_of_its_own():
    class Scaled(jseq.linen.LSTM):
        @linen.compact
        def __call__(self, x):
            return self.param("scale", linen.initializers.ones, ()) * super().__call__(x, STATE)[0]

    layer = Scaled(**STRUCTURE, batch_first=False)
    shapes = jax.eval_shape(layer.init, jax.random.key(0), X)
    assert sorted(shapes["params"]) == ["l0", "l1", "scale"]
    assert_close(layer.apply({"params": {**PARAMS, "scale": 2.0}}, X), 2 * EXPECTED[0])


def test_nnx_tabulate_counts_the_parameters():
    count = sum(leaf.size for leaf in jax.tree.leaves(PARAMS))
    assert f"Total Parameters: {count} " in nnx.tabulate(nnx_layer(), X)


def test_nnx_layers_built_alike_share_a_graph_definition():
    def build():
        init = jax.nn.initializers.normal()
        return jseq.nnx.GRU(4, 6, batch_first=True, kernel_init=init, rngs=nnx.Rngs(0))

    assert nnx.graphdef(nnx.eval_shape(build)) == nnx.graphdef(nnx.eval_shape(build))
