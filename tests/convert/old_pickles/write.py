"""Wrote the pickle beside it with jseq 0.1.0 (commit e6161ce). It is frozen.

PYTHONPATH=THAT_CHECKOUT python tests/convert/old_pickles/write.py NEW_FOLDER
"""

import pickle
import sys
from pathlib import Path

import numpy as np
import onnx

from jseq import convert

RNG = np.random.default_rng(0)
WEIGHTS = [RNG.standard_normal(shape, np.float32) for shape in ((2, 3), (3, 3), (3,))]
KERAS_NAMES = [
    *("relu", "relu6", "sigmoid", "linear", "elu", "selu", "silu", "mish", "softplus", "softsign"),
    *("hard_tanh", "keras2_hard_sigmoid", "keras3_hard_sigmoid", "exponential", "gelu"),
    *("leaky_relu", "log_sigmoid", "tanh"),
]
ONNX_FORMS = {
    "Affine": (0.5, 0.1),
    "Elu": (0.5,),
    "HardSigmoid": (0.4, 0.3),
    "LeakyRelu": (0.01,),
    "ScaledTanh": (1.5, 0.6),
    "ThresholdedRelu": (0.2,),
}


def layers():
    for name in KERAS_NAMES:
        yield name, convert.from_keras(WEIGHTS, activation=name, reverse=False)
    plain = convert.from_keras(WEIGHTS, activation="tanh", reverse=False)
    for name, arguments in ONNX_FORMS.items():
        model = convert.to_onnx(plain.params)
        node = model.graph.node[0]
        next(a for a in node.attribute if a.name == "activations").strings[:] = [name.encode()]
        for key, value in zip(("activation_alpha", "activation_beta"), arguments, strict=False):
            node.attribute.append(onnx.helper.make_attribute(key, [value]))
        yield name, convert.from_onnx(model)["l0"]


def can_be_pickled(layer):
    try:
        return bool(pickle.dumps(layer))
    except pickle.PicklingError:  # That version could not pickle JAX's compiled functions.
        return False


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    kept = {name: layer for name, layer in layers() if can_be_pickled(layer)}
    (folder / "layers.pickle").write_bytes(pickle.dumps((WEIGHTS, kept)))
    print(*kept)
