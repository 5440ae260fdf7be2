"""Wrote `torch/lstm_bi*.pt`: the weights of `torch/lstm_bi.npz`, as PyTorch saves them."""

import argparse
import collections
from pathlib import Path

import numpy as np
import torch

FOLDER = Path(__file__).parent / "torch"

if __name__ == "__main__":
    arrays = np.load(FOLDER / "lstm_bi.npz")
    weights = {key[2:]: torch.tensor(arrays[key]) for key in arrays if key.startswith("w/")}
    # A view with an offset and strides of its own, and a parameter.
    weights["weight_ih_l0"] = torch.stack([weights["weight_ih_l0"].T] * 2)[1].T
    weights["weight_hh_l0"] = torch.nn.Parameter(weights["weight_hh_l0"])
    arguments = argparse.Namespace(rate=0.1, steps=range(3))
    arguments.parent = arguments
    checkpoint = {
        "arguments": arguments,
        "model": collections.OrderedDict(weights),
        "losses": collections.deque([np.float32(0.5), torch.tensor(3)]),
        "version": torch.__version__,
    }
    torch.save(checkpoint, FOLDER / "lstm_bi.pt")
    torch.save(checkpoint, FOLDER / "lstm_bi_old.pt", _use_new_zipfile_serialization=False)
