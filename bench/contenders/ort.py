"""ONNX Runtime, fully optimised, with its inputs and its output bound in advance."""

import os
import time

import numpy as np
import onnxruntime

from bench.cases import Case
from bench.contenders import Trial, onnx_graph
from bench.machine import usable_cores

onnxruntime.disable_telemetry_events()


def build(case: Case, padded: bool = False, threads: int = 0) -> Trial:
    graph = onnx_graph.build_graph(case, padded=padded)
    options = onnxruntime.SessionOptions()
    # Its default, 0, takes every core of the machine, even those closed to this process.
    restricted = usable_cores() != os.cpu_count()
    options.intra_op_num_threads = threads or (usable_cores() if restricted else 0)
    start = time.perf_counter()
    session = onnxruntime.InferenceSession(graph.model, options, ["CPUExecutionProvider"])
    seconds = time.perf_counter() - start
    outputs = session.get_outputs()

    binding = session.io_binding()
    for name, array in graph.feeds.items():
        binding.bind_cpu_input(name, array)
    y = onnxruntime.OrtValue.ortvalue_from_shape_and_type(outputs[0].shape, np.float32)
    binding.bind_ortvalue_output(outputs[0].name, y)

    def run() -> object:
        session.run_with_iobinding(binding)
        return graph.feeds  # the binding only points at them, so this closure keeps them alive

    return Trial(run, lambda _: onnx_graph.read_y(y.numpy()), seconds)
