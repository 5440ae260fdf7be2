"""Wrote layers_COMMIT.pickle with the jseq of that commit. They are frozen.

PYTHONPATH=THAT_CHECKOUT:tests python tests/release/old_pickles/write_layers.py NEW_FILE
"""

import pickle
import sys
from pathlib import Path

import jax
from harness import KINDS, problem

import jseq

KERAS_NAMES = "linear", "keras2_hard_sigmoid", "gelu", "leaky_relu", "relu", "tanh"


def layers():
    """`(layer, params, x)`, with every class and function of jseq's that a layer can hold."""
    for kind in KINDS:
        params, x, _ = problem(kind, 3, 2, 2, 3)
        in_nnx = getattr(jseq.nnx, kind.upper()).from_params(params, batch_first=False)
        in_linen = getattr(jseq.linen, kind.upper())(3, batch_first=False)
        for layer in in_nnx, in_linen, jseq.convert.Imported(kind, params, {}):
            yield layer, params, x
        if kind != "rnn" and hasattr(in_nnx, "_params_and_options"):
            yield jseq.prepare(in_nnx), params, x
    weights = [params["l0"][leaf] for leaf in ("kernel", "recurrent_kernel", "bias")]
    for name in KERAS_NAMES:
        imported = jseq.convert.from_keras(weights, activation=name, reverse=False)
        options = {"batch_first": False, **imported.options}
        yield imported, params, x
        yield jseq.nnx.RNN.from_params(params, **options), params, x


def run(layer, params, x):
    if isinstance(layer, jseq.linen.LSTM | jseq.linen.GRU | jseq.linen.RNN):
        return layer.apply({"params": params}, x)
    return layer(x) if callable(layer) else getattr(jseq, layer.layout.kind)(layer, x)


def can_be_pickled(case):
    try:
        return bool(pickle.dumps(case))
    except pickle.PicklingError:  # e6161ce could not pickle JAX's compiled functions.
        return False


if __name__ == "__main__":
    cases = [(*case, jax.device_get(run(*case))) for case in layers() if can_be_pickled(case)]
    Path(sys.argv[1]).write_bytes(pickle.dumps(cases))
    print(*(type(layer).__name__ for layer, *_ in cases))
