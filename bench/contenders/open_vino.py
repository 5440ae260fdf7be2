"""OpenVINO, tuned for latency in the dtype of the case, with no copies unless it is streamed."""

import time

import numpy as np
import openvino

from bench.cases import Case
from bench.contenders import Trial, onnx_graph

PRECISIONS = {"float32": "f32", "bfloat16": "bf16"}

core = openvino.Core()


def build(case: Case, padded: bool = False, threads: int = 0) -> Trial:
    graph = onnx_graph.build_graph(case, padded=padded)
    config = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": PRECISIONS[case.dtype],
        "INFERENCE_NUM_THREADS": threads,  # 0 leaves the choice to OpenVINO
    }
    start = time.perf_counter()
    request = core.compile_model(core.read_model(graph.model), "CPU", config).create_infer_request()
    seconds = time.perf_counter() - start
    for name, array in graph.feeds.items():
        request.set_tensor(name, openvino.Tensor(array))
    if case.streamed:
        x, *state = (tensor.data for tensor in request.input_tensors)
        y, *final = (tensor.data for tensor in request.output_tensors)

        def run() -> np.ndarray:
            np.copyto(x, graph.feeds["x"])
            request.infer(share_outputs=True)
            for old, new in zip(state, final, strict=True):
                np.copyto(old, new)
            return y.copy()

        return Trial(run, onnx_graph.read_y, seconds)
    return Trial(
        lambda: request.infer(share_outputs=True),
        lambda outputs: onnx_graph.read_y(outputs[0]),
        seconds,
    )
