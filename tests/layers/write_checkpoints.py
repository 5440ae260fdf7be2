"""Wrote the folder `format_1`, which is frozen: later versions must read it as it is.

    PYTHONPATH=tests python tests/layers/write_checkpoints.py NEW_FOLDER

The weights are random, and pass through NNX layers on their way to disk. The outputs come from
the float64 oracle.
"""

import sys
from pathlib import Path

import jax
import numpy as np
import oracle
import orbax.checkpoint as ocp
from flax import serialization
from flax_layers import layer_class, params_of
from harness import problem

# Between them these have every leaf of the format, and each optional leaf is absent from one.
NETWORKS = {
    "lstm": {"layers": 2, "bidirectional": True},
    "lstm_projected": {"projection": 2, "peepholes": True, "bias": False},
    "gru": {"layers": 2, "bidirectional": True},
    "rnn": {"layers": 2},
}


def write(folder):
    folder.mkdir()
    trees, arrays = {}, {"x": problem("rnn")[1], "lengths": np.array([5, 2, 4])}
    for name, structure in NETWORKS.items():
        kind = name.partition("_")[0]
        params, _, _ = problem(kind, hidden=3, **structure)
        trees[name] = params_of(layer_class("nnx", kind).from_params(params, batch_first=False))
        outputs = oracle.run(kind, params, arrays["x"], lengths=arrays["lengths"])
        for part, array in zip("yhc", jax.tree.leaves(outputs), strict=False):
            arrays[f"{name}/{part}"] = array
    np.savez(folder / "outputs.npz", **arrays)
    (folder / "params.msgpack").write_bytes(serialization.msgpack_serialize(trees))
    with ocp.StandardCheckpointer() as checkpointer:
        # As NumPy arrays, so that the checkpoint names no device.
        checkpointer.save(folder / "orbax", jax.device_get(trees))
    (folder / "orbax/commit_success.txt").write_text("")  # It held the absolute path.


if __name__ == "__main__":
    write(Path(sys.argv[1]).resolve())
