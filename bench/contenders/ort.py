"""ONNX Runtime, fully optimised, with its arrays bound in advance unless it is streamed."""

import os
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnxruntime import quantization

from bench.cases import Case
from bench.contenders import Trial, Unavailable, onnx_graph, streaming
from bench.machine import usable_cores

onnxruntime.disable_telemetry_events()


def quantized(model: bytes) -> bytes:
    """By `quantize_dynamic`, with its defaults: signed 8-bit weights over their whole range."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "int8.onnx"
        quantization.quantize_dynamic(onnx.load_from_string(model), path)
        result = onnx.load(path)
    if any(node.op_type in ("LSTM", "GRU") for node in result.graph.node):
        raise Unavailable("quantize_dynamic left a recurrent node in float32")
    return result.SerializeToString()


def build(case: Case, padded: bool = False, threads: int = 0) -> Trial:
    graph = onnx_graph.build_graph(case, padded=padded)
    model = quantized(graph.model) if case.dtype == "int8" else graph.model
    options = onnxruntime.SessionOptions()
    # Its default, 0, takes every core of the machine, even those closed to this process.
    restricted = usable_cores() != os.cpu_count()
    options.intra_op_num_threads = threads or (usable_cores() if restricted else 0)
    start = time.perf_counter()
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    seconds = time.perf_counter() - start
    outputs = session.get_outputs()
    if case.streamed:
        names, (x, *first) = [output.name for output in outputs], graph.feeds.values()

        def step(state: list[np.ndarray]) -> tuple[np.ndarray, list[np.ndarray]]:
            y, *state = session.run(names, dict(zip(graph.feeds, (x, *state), strict=True)))
            return y, state

        return Trial(streaming(step, first), onnx_graph.read_y, seconds)

    binding = session.io_binding()
    for name, array in graph.feeds.items():
        binding.bind_cpu_input(name, array)
    y = onnxruntime.OrtValue.ortvalue_from_shape_and_type(outputs[0].shape, np.float32)
    binding.bind_ortvalue_output(outputs[0].name, y)

    def run() -> object:
        session.run_with_iobinding(binding)
        return graph.feeds  # the binding only points at them, so this closure keeps them alive

    return Trial(run, lambda _: onnx_graph.read_y(y.numpy()), seconds)
