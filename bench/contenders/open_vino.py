"""OpenVINO, tuned for latency and held to float32, with no copy of its inputs or outputs."""

import time

import openvino

from bench.cases import Case
from bench.contenders import Trial, onnx_graph

CONFIG = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32"}

core = openvino.Core()


def build(case: Case, padded: bool = False, threads: int = 0) -> Trial:
    graph = onnx_graph.build_graph(case, padded=padded)
    config = CONFIG | {"INFERENCE_NUM_THREADS": threads}  # 0 leaves the choice to OpenVINO
    start = time.perf_counter()
    request = core.compile_model(core.read_model(graph.model), "CPU", config).create_infer_request()
    seconds = time.perf_counter() - start
    for name, array in graph.feeds.items():
        request.set_tensor(name, openvino.Tensor(array))
    return Trial(
        lambda: request.infer(share_outputs=True),
        lambda outputs: onnx_graph.read_y(outputs[0]),
        seconds,
    )
