"""Flax's msgpack files and Orbax folders, of Flax's cells and of jseq's own layers."""

import contextlib
import functools
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracle
import orbax.checkpoint as ocp
import pytest
from flax import linen, nnx, serialization
from flax.training.train_state import TrainState
from harness import assert_close, assert_same, normal, problem, random_like
from saved_models import FLAX_DEFAULTS, Vector

import jseq
from jseq import convert

X = normal(np.random.default_rng(0), 5, 3, 4)
KEY = jax.random.key(0)
GRU = Vector("flax_linen/GRUCell")
assumes = functools.partial(pytest.warns, UserWarning, match="assumed activation=tanh")


def randomised(tree):
    return jax.tree.map(lambda a: jnp.asarray(0.5 * a), random_like(np.random.default_rng(1), tree))


def run(layer, x=X):
    return oracle.run(layer.kind, layer.params, x, **layer.options)[0]


def save_msgpack(path, tree):
    path.write_bytes(serialization.to_bytes(tree))
    return path


def save_orbax(path, tree):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, tree)
    return path


@pytest.fixture(params=[save_msgpack, save_orbax])
def save(request, tmp_path):
    return functools.partial(request.param, tmp_path / "model")


def test_linen_train_state(save):
    init = linen.with_partitioning(linen.initializers.normal(), (None, None))
    model = linen.RNN(linen.GRUCell(6, kernel_init=init), time_major=True)
    variables = randomised(jax.eval_shape(model.init, KEY, X))
    tx = optax.chain(optax.trace(0.9), optax.scale_by_adam())
    state = TrainState.create(apply_fn=model.apply, params=variables["params"], tx=tx)
    with assumes():
        layers = convert.load(save(state))
    assert list(layers) == ["params"]
    assert_close(run(layers["params"]), model.apply(variables, X))


def test_optimiser_state_with_no_name_of_its_own(save):
    with assumes():
        layers = convert.load(save([GRU.weights, optax.adam(0.1).init(GRU.weights)]))
    assert list(layers) == ["0"]


def test_msgpack_in_chunks_and_with_bookkeeping(tmp_path, monkeypatch):
    monkeypatch.setattr(serialization, "MAX_CHUNK_SIZE", 32)
    tree = {"model": dict(GRU.weights), "words": np.array(["a"]), "rate": np.float32(1), "z": 1j}
    path = save_msgpack(tmp_path / "model", tree)
    assert b"chunked" in path.read_bytes()
    with assumes():
        GRU.check(convert.load(path)["model"])


def test_nnx_state(tmp_path):
    rnn = nnx.RNN(nnx.OptimizedLSTMCell(4, 6, rngs=nnx.Rngs(0)), time_major=True)
    model = nnx.Sequential(rnn)
    nnx.update(model, randomised(nnx.state(model, nnx.Param)))
    state, wanted = nnx.state(model, nnx.Param), rnn(X)
    # With the list's keys as integers, which Flax writes but cannot read.
    (tmp_path / "file").write_bytes(serialization.msgpack_serialize(nnx.to_pure_dict(state)))
    for path in (tmp_path / "file", save_orbax(tmp_path / "folder", nnx.state(model))):
        with assumes():
            assert_close(run(convert.load(path)["layers/0"]), wanted)
    with ocp.StandardCheckpointer() as checkpointer:
        restored = checkpointer.restore(save_orbax(tmp_path / "params", state))
    for source in (restored, {"model": state}):
        assert_close(run(convert.from_flax(source, **FLAX_DEFAULTS)), wanted)


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_jseqs_own_layers(save, kind, tmp_path):
    params, _, _ = problem(kind, layers=2, bidirectional=True)
    layer = getattr(jseq.nnx, kind.upper()).from_params(
        params, batch_first=False, dropout=0.1, rngs=nnx.Rngs(0)
    )
    variables = {"params": {"encoder": params, "head": {"kernel": np.ones((12, 2))}}}
    with assumes():
        assert_same(convert.load(save(variables))["params/encoder"].params, params)
    with assumes():
        folder = save_orbax(tmp_path / "nnx", nnx.state(nnx.Dict(rnn=layer)))
        assert_same(convert.load(folder)["rnn"].params, params)
    for source in (variables, nnx.state(layer)):
        with assumes():
            assert_same(convert.from_flax(source).params, params)
    assert_same(convert.from_flax(layer).params, params)


def test_jseqs_nnx_layer_records_its_options():
    params, _, _ = problem("gru")
    options = {"activation": jax.nn.relu, "reverse": True, "reset_after": False}
    layer = jseq.nnx.GRU.from_params(params, batch_first=False, **options)
    assert convert.from_flax(layer).options == options
    assert convert.from_flax(params, gate_activation="sigmoid", **options).options == options


def test_checkpoint_manager(tmp_path):
    with ocp.CheckpointManager(tmp_path) as manager:
        for step, weights in ((9, jax.tree.map(np.zeros_like, GRU.weights)), (10, GRU.weights)):
            items = {"state": ocp.args.StandardSave(weights), "notes": ocp.args.JsonSave({})}
            manager.save(step, args=ocp.args.Composite(**items))
    with assumes(), pytest.warns(UserWarning, match="latest of 2 steps") as caught:
        GRU.check(convert.load(tmp_path)["state"])
    assert caught[0].filename == __file__
    with assumes():
        GRU.check(convert.load(tmp_path / "10" / "state")[""])


def test_folders_of_separate_runs_are_not_steps(tmp_path):
    shutil.copytree(save_orbax(tmp_path / "seed_0", GRU.weights), tmp_path / "seed_1")
    with assumes():
        assert list(convert.load(tmp_path)) == ["seed_0", "seed_1"]


@pytest.mark.parametrize("pattern", ["_METADATA", "manifest.ocdbt", "ocdbt.process_0/d/*"])
def test_damaged_orbax_folder(tmp_path, pattern):
    # One array, since Orbax leaves the reads of the others running when one fails.
    weights = {"weight_ih": normal(np.random.default_rng(0), 120, 70)}
    folder = save_orbax(tmp_path / "model", weights)
    for file in folder.glob(pattern):
        file.write_bytes(file.read_bytes()[:20])
    with pytest.raises(ValueError, match="truncated or damaged"):
        convert.load(folder)


class Compact(linen.Module):
    @linen.compact
    def __call__(self, x):
        rnns = [linen.RNN(linen.GRUCell(6)) for _ in range(2)]
        return linen.Bidirectional(*rnns, time_major=True)(x)


def test_bidirectional_made_inside_compact(tmp_path):
    variables = randomised(jax.eval_shape(Compact().init, KEY, X))
    wanted, cells = Compact().apply(variables, X), variables["params"]
    with pytest.raises(ValueError, match=r"'backward_rnn'.*reverse=True"):
        convert.from_flax(variables)
    both = {"forward_rnn": cells["GRUCell_0"], "backward_rnn": cells["GRUCell_1"]}
    assert_close(run(convert.from_flax(both, **FLAX_DEFAULTS)), wanted)
    backward = convert.from_flax(variables, prefix="GRUCell_1", **FLAX_DEFAULTS | {"reverse": True})
    assert_close(run(backward), wanted[..., 6:])
    with pytest.warns(UserWarning, match="assumed .* reverse=False"):
        convert.load(save_msgpack(tmp_path / "model", variables))


def members_of(weights, count=3):
    members = [random_like(np.random.default_rng(seed), weights) for seed in range(count)]
    return members, jax.tree.map(lambda *leaves: np.stack(leaves), *members)


def test_checkpoint_stacked_over_seeds_runs_under_vmap(save):
    model = linen.RNN(linen.LSTMCell(6), time_major=True)
    _, stacked = members_of(jax.eval_shape(model.init, KEY, X))
    with assumes():
        (layer,) = convert.load(save(stacked)).values()
    assert repr(layer) == "<Imported lstm 4 -> 6, stacked over [3]>"
    y, _ = jax.vmap(lambda params: jseq.lstm(params, X, **layer.options))(layer.params)
    assert_close(y, jax.vmap(lambda variables: model.apply(variables, X))(stacked))
    with pytest.raises(ValueError, match=r"stacked over \[3\].*jax.vmap"):
        layer(X)


@pytest.mark.parametrize(
    "name",
    [
        *("flax_linen/GRUCell", "flax_linen/OptimizedLSTMCell_bi_lengths", "flax_nnx/GRUCell"),
        *("flax_nnx/SimpleCell", "haiku/gru", "haiku/lstm", "haiku/rnn", "equinox/gru", "own"),
    ],
)
def test_each_member_of_a_stack_is_what_it_is_alone(name):
    weights = problem("gru", layers=2)[0] if name == "own" else Vector(name).weights
    importers = {"haiku": convert.from_haiku, "equinox": convert.from_equinox}
    importer = importers.get(name.partition("/")[0], convert.from_flax)
    members, stacked = members_of(weights, 6)
    with assumes() if importer is convert.from_flax else contextlib.nullcontext():
        grid = importer(jax.tree.map(lambda a: a.reshape(2, 3, *a.shape[1:]), stacked))
        alone = importer(members[5])
    assert_same(jax.tree.map(lambda a: np.asarray(a)[1, 2], grid.params), alone.params)


def test_convolutions_are_no_stack():
    cell = {k: v if v.ndim == 1 else np.stack([v] * 3) for k, v in GRU.weights.items()}
    with pytest.raises(ValueError, match="not a matrix, nor stacked"):
        convert.from_flax(cell)


def test_importing_under_vmap_says_what_to_do():
    with pytest.raises(TypeError, match="stacked over seeds import as they are"):
        jax.vmap(lambda cell: convert.from_flax(cell).params)(members_of(GRU.weights)[1])


def test_model_beside_orbax_steps_is_mentioned(tmp_path):
    save_orbax(tmp_path / "7", GRU.weights)
    save_msgpack(tmp_path / "best.msgpack", GRU.weights)
    with pytest.warns(UserWarning, match="best.msgpack lies beside Orbax's steps"):
        GRU.check(convert.load(tmp_path, options={"": FLAX_DEFAULTS})[""])
