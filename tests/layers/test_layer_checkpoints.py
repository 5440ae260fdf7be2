"""Parameter format 1: stored checkpoints keep their meaning, and new ones come back whole."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization
from flax_layers import bound, params_of
from harness import assert_close, assert_same, problem

import jseq

FORMAT_1 = Path(__file__).parent.resolve() / "format_1"
STRUCTURES = {
    "lstm": {"num_layers": 2, "bidirectional": True},
    "lstm_projected": {"proj_size": 2, "use_peepholes": True, "use_bias": False},
    "gru": {"num_layers": 2, "bidirectional": True},
    "rnn": {"num_layers": 2},
}


@pytest.fixture(scope="module")
def checkpointer():
    with ocp.StandardCheckpointer() as checkpointer:
        yield checkpointer


@pytest.fixture(scope="module", params=["msgpack", "orbax"])
def stored(request, checkpointer):
    if request.param == "orbax":
        return checkpointer.restore(FORMAT_1 / "orbax")
    return serialization.msgpack_restore((FORMAT_1 / "params.msgpack").read_bytes())


@pytest.mark.parametrize("name", STRUCTURES)
def test_a_stored_checkpoint_gives_its_stored_outputs(stored, name):
    kind, params = name.partition("_")[0], stored[name]
    with np.load(FORMAT_1 / "outputs.npz") as arrays:
        x, lengths, y, h = (arrays[key] for key in ("x", "lengths", f"{name}/y", f"{name}/h"))
        expected = y, (h, arrays[f"{name}/c"]) if kind == "lstm" else h
    assert_close(getattr(jseq, kind)(params, x, lengths=lengths), expected)
    for framework in ("nnx", "linen"):
        layer = bound(framework, kind, params, {"hidden_size": 3, **STRUCTURES[name]})
        assert_close(layer(x, lengths=lengths), expected)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_linen_variables_come_back_whole(dtype, checkpointer, tmp_path):
    params, x, _ = problem("gru", layers=11, bidirectional=True)
    variables = {"params": jax.tree.map(lambda a: jax.device_put(a.astype(dtype)), params)}
    layer = jseq.linen.GRU(6, num_layers=11, bidirectional=True, batch_first=False)
    target = jax.eval_shape(layer.init, jax.random.key(0), x)
    assert_same(serialization.from_bytes(target, serialization.to_bytes(variables)), variables)
    checkpointer.save(tmp_path / "variables", variables)
    checkpointer.wait_until_finished()
    assert_same(checkpointer.restore(tmp_path / "variables"), variables)


def test_an_nnx_state_comes_back_whole_with_its_stream(checkpointer, tmp_path):
    params, x, _ = problem("lstm", layers=2)
    layer = jseq.nnx.LSTM.from_params(params, batch_first=False, dropout=0.5, rngs=nnx.Rngs(0))
    layer(x)
    checkpointer.save(tmp_path / "state", nnx.state(layer))
    checkpointer.wait_until_finished()

    fresh = jseq.nnx.LSTM(4, 6, num_layers=2, batch_first=False, dropout=0.5, rngs=nnx.Rngs(1))
    nnx.update(fresh, checkpointer.restore(tmp_path / "state", nnx.state(fresh)))
    assert_same(params_of(fresh), params)
    assert_same(fresh(x), layer(x))
    assert_close(fresh(x, deterministic=True), oracle.run("lstm", params, x))
