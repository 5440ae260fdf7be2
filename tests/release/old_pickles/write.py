"""Wrote the pickle beside it with jseq 0.1.0 (commit e6161ce). It is frozen.

PYTHONPATH=THAT_CHECKOUT:tests python tests/release/old_pickles/write.py NEW_FOLDER
"""

import pickle
import sys
from pathlib import Path

import jax
import numpy as np
from harness import problem

import jseq

if __name__ == "__main__":
    params, x, _ = problem("gru", hidden=16)
    stored = {
        "params": params,
        "x": x,
        "prepared": jax.tree.map(np.asarray, jseq.prepare(params)),
        "functions": {name: getattr(jseq, name) for name in jseq.__all__},
        "classes": [jseq.nnx.LSTM, jseq.linen.GRU],
        "initializers": [jseq.linen.GRU.kernel_init, jseq.linen.GRU.recurrent_kernel_init],
    }
    (Path(sys.argv[1]) / "core.pickle").write_bytes(pickle.dumps(stored))
