"""Runs a layer in PyTorch or ONNX Runtime, and returns its results in jseq's form."""

import jax
import numpy as np
import onnxruntime
import torch


def run_torch(module, x, state=None, lengths=None):
    x, state = jax.tree.map(lambda a: torch.tensor(np.asarray(a)), (x, state))
    packing = torch.nn.utils.rnn
    with torch.no_grad():
        if lengths is None:
            y, final = module(x, state)
        else:
            packed, final = module(packing.pack_padded_sequence(x, lengths, False, False), state)
            y, _ = packing.pad_packed_sequence(packed, total_length=len(x))
    return jax.tree.map(torch.Tensor.numpy, (y, final))


def run_onnx(model, **feeds):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    providers = ["CPUExecutionProvider"]
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=providers)
    return session.run(None, feeds)
