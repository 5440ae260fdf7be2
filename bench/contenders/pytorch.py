"""PyTorch: oneDNN on CPU and cuDNN on CUDA, wherever it chooses them."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from bench.cases import Arrays, Case, make_data
from bench.contenders import COMPARED_LEAVES, Trial, Unavailable, streaming

torch.set_flush_denormal(True)  # as XLA does
torch.backends.cudnn.allow_tf32 = True  # as JAX does by default
torch.backends.cuda.matmul.allow_tf32 = True

TORCH_NAMES = {"kernel": "weight_ih", "recurrent_kernel": "weight_hh", "bias": "bias_ih"}


class Stack(nn.Module):
    """The whole network as one of PyTorch's modules. Ragged input reaches it packed."""

    def __init__(self, case: Case) -> None:
        super().__init__()
        module = getattr(nn, case.cell.upper())
        self.rnn = module(case.inputs, case.hidden, case.layers, bidirectional=case.directions == 2)

    def weight(self, cell: str, name: str) -> Tensor:
        return getattr(self.rnn, f"{name}_{cell}")

    def forward(self, x: Any, state: Any) -> Any:
        return self.rnn(x, state)[0]


class PaddedStack(nn.Module):
    """Runs through the padding, which keeps oneDNN in use. Its outputs there are meaningless."""

    def __init__(self, case: Case) -> None:
        super().__init__()
        self.case = case
        module = getattr(nn, case.cell.upper())
        self.cells = nn.ModuleDict(
            (name, module(case.input_width(layer), case.hidden))
            for layer in range(case.layers)
            for name in case.cell_names(layer)
        )

    def weight(self, cell: str, name: str) -> Tensor:
        return getattr(self.cells[cell], f"{name}_l0")

    def forward(self, x: Tensor, state: Any, lengths: Tensor) -> Tensor:
        def run(name: str, x: Tensor) -> Tensor:
            row = list(self.cells).index(name)
            start = state and _as_state([leaf[row : row + 1] for leaf in state])
            return self.cells[name](x, start)[0]

        for layer in range(self.case.layers):
            forward, *backward = self.case.cell_names(layer)
            halves = [_flip(run(name, _flip(x, lengths)), lengths) for name in backward]
            x = torch.cat([run(forward, x), *halves], -1) if halves else run(forward, x)
        return x


def _as_state(leaves: list[Tensor]) -> Any:
    return tuple(leaves) if len(leaves) == 2 else leaves[0]


def _flip(x: Tensor, lengths: Tensor) -> Tensor:
    steps, batch, _ = x.shape
    source = (lengths - 1 - torch.arange(steps)[:, None]) % steps * batch + torch.arange(batch)
    return x.flatten(0, 1).index_select(0, source.flatten()).view_as(x)


def build(
    case: Case,
    device: str = "cpu",
    padded: bool = False,
    threads: int = 0,
    graph: bool = False,
    half: str | None = None,
) -> Trial:
    """`graph` replays the call from a CUDA graph. `half` replaces the case's dtype."""
    if device == "cuda" and not (torch.cuda.is_available() and torch.backends.cudnn.is_available()):
        raise Unavailable(f"PyTorch {torch.__version__} finds no CUDA device with cuDNN")
    if graph and device != "cuda":
        raise Unavailable("a CUDA graph needs a GPU")
    if threads:
        torch.set_num_threads(threads)
    is_int8 = case.dtype == "int8"
    data, dtype = make_data(case), getattr(torch, "float32" if is_int8 else half or case.dtype)

    def tensor(array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(device, dtype)

    model = (PaddedStack if padded else Stack)(case).to(device, dtype)
    weights = {
        f"{cell}/{leaf}": model.weight(cell, TORCH_NAMES[leaf])
        for cell in data.params
        for leaf in COMPARED_LEAVES
    }
    with torch.no_grad():
        for cell, leaves in data.params.items():
            model.weight(cell, "bias_hh").zero_()
            for leaf in COMPARED_LEAVES:
                weights[f"{cell}/{leaf}"].copy_(tensor(leaves[leaf].T))
    if is_int8:
        model = torch.ao.quantization.quantize_dynamic(model, {nn.LSTM, nn.GRU}, torch.qint8)
    x, mask, lengths = tensor(data.x), tensor(case.mask()), torch.from_numpy(case.lengths()).long()
    state = data.state and [tensor(leaf) for leaf in data.state]
    if case.streamed:

        @torch.inference_mode()
        def step(state: Any) -> tuple[np.ndarray, Any]:
            y, state = model.rnn(tensor(data.x), state)
            return _numpy(y), state

        model.eval()
        return Trial(streaming(step, state and _as_state(state)), lambda y: {"y": y})
    packed = case.ragged and not padded
    if packed:  # once, outside the timing
        x = pack_padded_sequence(x, lengths, enforce_sorted=False)
    args = (x, state, lengths) if padded else (x, state and _as_state(state))

    def infer() -> Any:
        with torch.inference_mode():
            return model(*args)

    def read_y(y: Any) -> Arrays:
        return {"y": _numpy(pad_packed_sequence(y, total_length=case.steps)[0] if packed else y)}

    def train() -> tuple[Tensor, ...]:
        y = model(*args)
        y = y.data if packed else y * mask if padded else y
        return torch.autograd.grad(y.square().sum(), list(weights.values()))

    def read_gradients(grads: tuple[Tensor, ...]) -> Arrays:
        return {name: _numpy(grad).T for name, grad in zip(weights, grads, strict=True)}

    call, read = (train, read_gradients) if case.task == "training" else (infer, read_y)
    model.train(case.task == "training")
    enqueue = _captured(call) if graph else call

    def run() -> Any:
        result = enqueue()
        if device == "cuda":
            torch.cuda.synchronize()
        return result

    return Trial(run, read, enqueue=enqueue)


def _captured(call: Callable[[], Any]) -> Callable[[], Any]:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(
        stream
    ):  # cuDNN sets itself up in the first calls, which capture forbids
        call(), call()
    with torch.cuda.graph(graph, stream=stream):
        result = call()

    def replay(keep_alive: Any = call) -> Any:  # The graph reads the tensors that `call` holds.
        graph.replay()
        return result

    return replay


def _numpy(tensor: Tensor) -> np.ndarray:
    return tensor.to("cpu", torch.float32).numpy()
