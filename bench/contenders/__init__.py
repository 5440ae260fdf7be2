"""Who races. The sibling modules import their frameworks, so only workers import them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from bench.cases import Arrays, Case

UNROLLS = (1, 4, 8, 16)
# The gradients that every contender has.
COMPARED_LEAVES = ("kernel", "recurrent_kernel", "bias")


class Unavailable(Exception):
    """This contender cannot run here. The message goes into the report."""


class Trial(NamedTuple):
    """One contender, ready for one case."""

    run: Callable[[], Any]  # what is timed; returns when the work is done
    read: Callable[[Any], Arrays]  # its result as "y" [T,B,D*H], or gradients as "l0/kernel" ...
    compile_seconds: float | None = None
    enqueue: Callable[[], Any] | None = None  # `run`, without waiting for the device


def streaming(step: Callable[[Any], tuple[Any, Any]], state: Any) -> Callable[[], Any]:
    """A trial's `run`, from `step(state) -> (y, state)`. Each call gets the state of the last."""

    def run() -> Any:
        nonlocal state
        y, state = step(state)
        return y

    return run


@dataclass(frozen=True)
class Contender:
    name: str
    module: str  # has `build(case, **options) -> Trial`
    options: Mapping[str, Any] = field(default_factory=dict)
    env: Mapping[str, str] = field(default_factory=dict)
    enters: Callable[[Case], bool] = lambda case: True
    shares: str | None = None  # runs in that contender's process
    builds_ahead: bool = False  # compiles all its cases at once, before the first race


_JSEQ, _FLAX, _TORCH, _ORT, _OPENVINO, _CUDNN = (
    f"bench.contenders.{module}"
    for module in ("ours", "flax_nnx", "pytorch", "ort", "open_vino", "jax_cudnn")
)
_LINEAR, _CHANGED = "bench.contenders.linear", "bench.contenders.changed_cells"


def _not_training(case: Case) -> bool:
    return case.task != "training"


def _is_linear(case: Case) -> bool:
    return case.cell == "linear"


def _torch_can(case: Case) -> bool:
    return not case.resets and case.dtype != "mixed" and _is_servable(case)


def _is_servable(case: Case) -> bool:
    return case.dtype != "int8" or _not_training(case)


def _is_float(case: Case) -> bool:
    return case.dtype != "int8"


def _onnx_can(case: Case) -> bool:
    return case.task != "training" and not case.resets and case.dtype == "float32"


def _onnx_runtime_can(case: Case) -> bool:
    has_int8 = case.dtype == "int8" and case.cell == "lstm"
    return _onnx_can(replace(case, dtype="float32") if has_int8 else case)


def _openvino_can(case: Case) -> bool:
    return _onnx_can(replace(case, dtype="float32") if case.dtype == "bfloat16" else case)


def _serves(case: Case) -> bool:
    return _is_float(case) and _not_training(case)


def _with_variants(name: str, module: str, can: Callable[[Case], bool]) -> list[Contender]:
    """A peer as it comes, and set up in the other ways that are sometimes faster."""

    def ragged(case: Case) -> bool:
        return can(case) and case.ragged

    def small_steps(case: Case) -> bool:
        return can(case) and (case.batch == 1 or case.batch * case.hidden < 1024)

    return [
        Contender(name, module, enters=can),
        Contender(f"{name}-padded", module, {"padded": True}, enters=ragged),
        Contender(f"{name}-1thread", module, {"threads": 1}, enters=small_steps),
    ]


def for_cpu() -> dict[str, Contender]:
    on_cpu = {"JAX_PLATFORMS": "cpu"}
    contenders = [
        Contender("jseq", _JSEQ, env=on_cpu, enters=_is_servable),
        Contender("jseq-constant", _JSEQ, {"constant": True}, on_cpu, _not_training),
        Contender("jseq-prepared", _JSEQ, {"prepared": True}, on_cpu, _not_training),
        Contender("jseq-xla", _JSEQ, {"implementation": "xla"}, on_cpu),
        Contender("jseq-scan", _JSEQ, {"implementation": "scan"}, on_cpu),
        Contender("flax", _FLAX, env=on_cpu, enters=_is_float),
        Contender("flax-fused", _FLAX, {"fused": True}, on_cpu, _is_float),
        Contender("flax-fused-constant", _FLAX, {"fused": True, "constant": True}, on_cpu, _serves),
        *(
            Contender(f"linear-{form}", _LINEAR, {"form": form}, on_cpu, _is_linear)
            for form in ("scan", "associative")
        ),
        Contender("plain-scan", _CHANGED, {"plain": True}, on_cpu, lambda case: case.is_own),
        *_with_variants("pytorch", _TORCH, _torch_can),
        *_with_variants("onnxruntime", _ORT, _onnx_runtime_can),
        *_with_variants("openvino", _OPENVINO, _openvino_can),
    ]
    return {contender.name: contender for contender in contenders}


def for_accelerator(platform: str) -> dict[str, Contender]:
    """The accelerator's field. On platform "cpu" it is a rehearsal, with stand-ins for cuDNN."""

    def on_jax(name: str, module: str, **options: Any) -> Contender:
        # Several processes can share a GPU if none reserves its memory. A TPU admits only one.
        env = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        shares = "jseq" if platform == "tpu" else None
        return Contender(name, module, options, env, shares=shares, builds_ahead=True)

    def on_torch(name: str, **options: Any) -> Contender:
        def enters(case: Case) -> bool:
            return case.dtype == "bfloat16" or "half" not in options

        options["device"] = "cpu" if platform == "cpu" else "cuda"
        return Contender(name, _TORCH, options, enters=enters, shares="pytorch")

    contenders = [
        on_jax("jseq", _JSEQ),
        on_jax("jseq-native", _JSEQ, implementation="native"),
        on_jax("jseq-xla", _JSEQ, implementation="xla"),
        *(on_jax(f"jseq-unroll{n}", _JSEQ, unroll=n) for n in UNROLLS),
        on_jax("flax", _FLAX),
        on_jax("jax-cudnn", _CUDNN),
        on_torch("pytorch"),
        on_torch("pytorch-graph", graph=True),
        # cuDNN has faster kernels for float16 than for bfloat16 on some shapes.
        on_torch("pytorch-float16", half="float16"),
        on_torch("pytorch-graph-float16", graph=True, half="float16"),
    ]
    return {contender.name: contender for contender in contenders}
