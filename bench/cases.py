"""A case is one workload. Every contender derives the same random inputs from it."""

import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

Arrays = dict[str, np.ndarray]
Task = Literal["inference", "training"]
Measure = Literal["time", "compile", "memory"]

GATES = {"lstm": 4, "gru": 3}
RESET_PROBABILITY = 0.05
# Each is a standard cell and a change to it. The plain RNN is set against the LSTM.
VARIANTS = [
    *(("lstm", name) for name in ("plain", "projection", "peepholes", "dropout", "hard")),
    *(("gru", name) for name in ("reset-first", "relu")),
]
OWN_CELLS = [("lstm", "layer-norm"), ("gru", "layer-norm"), ("lstm", "exponential")]

# The words that may follow a shape on the command line, and the field that each one sets.
WORDS: dict[str, dict] = {
    "gru": {"cell": "gru"},
    "training": {"task": "training"},
    **{flag: {flag: True} for flag in ("ragged", "resets", "stateful")},
    "streamed": {"stateful": True, "streamed": True},
    **{dtype: {"dtype": dtype} for dtype in ("bfloat16", "float16", "mixed", "int8")},
}


@dataclass(frozen=True)
class Case:
    steps: int
    batch: int
    inputs: int
    hidden: int
    layers: int = 1
    directions: int = 1
    cell: str = "lstm"
    task: Task = "inference"
    measure: Measure = "time"
    ragged: bool = False  # lengths uniform in 1..T
    resets: bool = False
    stateful: bool = False  # starts from a random state
    # As a server calls it: with pauses, NumPy in and out, and the state that the last call left.
    streamed: bool = False
    # "mixed" is float32 parameters with a bfloat16 input, and "int8" is quantised from float32.
    dtype: str = "float32"
    complex: bool = False  # for the cell "linear"
    constant: bool = False  # likewise: `a` is `[H]`
    variant: str = ""  # how the cell is changed: one of `VARIANTS` or `OWN_CELLS`

    @classmethod
    def parse(cls, text: str) -> "Case":
        """Reads `T,B,I,H[,layers[,directions]]`, followed by any of `WORDS`."""
        parts = text.split(",")
        shape = [int(part) for part in parts if part.isdecimal()]
        words = parts[len(shape) :]
        if not 4 <= len(shape) <= 6 or 0 in shape or math.prod(shape[5:]) > 2:
            raise ValueError(
                f"expected positive T,B,I,H[,layers[,directions]] with 1 or 2 directions, "
                f"got {text!r}"
            )
        if unknown := [word for word in words if word not in WORDS]:
            raise ValueError(f"expected any of {', '.join(WORDS)} after the shape, got {unknown}")
        if "streamed" in words and {"training", "ragged", "resets"} & set(words):
            raise ValueError(f"a streamed case is inference on whole chunks, got {text!r}")
        return cls(*shape, **{key: value for w in words for key, value in WORDS[w].items()})

    @property
    def shape(self) -> tuple[int, ...]:
        return self.steps, self.batch, self.inputs, self.hidden, self.layers, self.directions

    @property
    def label(self) -> str:
        words = [*filter(None, [self.variant]), self.cell, self.task]
        flags = (
            "ragged",
            "resets",
            "streamed" if self.streamed else "stateful",
            "complex",
            "constant",
        )
        words += [flag for flag in flags if getattr(self, flag)]
        words += [self.dtype] * (self.dtype != "float32")
        return f"{','.join(map(str, self.shape))} {' '.join(words)}"

    @property
    def family(self) -> "Case":
        """Cases of one family are compared with each other, so they are timed in one race."""
        variant = self.variant if self.is_own else ""
        return replace(self, resets=False, dtype="float32", variant=variant)

    @property
    def is_own(self) -> bool:
        return (self.cell, self.variant) in OWN_CELLS

    @property
    def output_width(self) -> int:
        return self.hidden // 2 if self.variant == "projection" else self.hidden

    def cell_names(self, layer: int) -> list[str]:
        return [f"l{layer}", f"l{layer}_reverse"][: self.directions]

    def input_width(self, layer: int) -> int:
        return self.directions * self.output_width if layer else self.inputs

    def lengths(self) -> np.ndarray:
        if not self.ragged:
            return np.full(self.batch, self.steps, np.int32)
        return np.random.default_rng(1).integers(1, self.steps + 1, self.batch, np.int32)

    def mask(self) -> np.ndarray:
        """`[T, B, 1]`, true on real steps."""
        return (np.arange(self.steps)[:, None] < self.lengths())[..., None]

    def flops(self) -> int:
        """Operations in the matrix products of the real steps."""
        if self.cell == "linear":
            return 0
        units = self.hidden * (1 if self.variant == "plain" else GATES[self.cell])
        weights = units * sum(self.input_width(n) + self.output_width for n in range(self.layers))
        weights += self.layers * self.hidden * self.output_width * (self.variant == "projection")
        if self.task == "training":
            weights = 3 * weights - self.inputs * units  # nobody asks for the gradient of x
        return 2 * int(self.lengths().sum()) * self.directions * weights


class Data(NamedTuple):
    """A case's inputs in float32, laid out as jseq takes them."""

    params: dict[str, Arrays]
    x: np.ndarray
    state: tuple[np.ndarray, ...] | None  # (h, c) or (h,)
    lengths: np.ndarray | None
    resets: np.ndarray | None


def make_data(case: Case) -> Data:
    rng = np.random.default_rng(0)

    def uniform(*shape: int, bound: float = case.hidden**-0.5) -> np.ndarray:
        return (rng.random(shape, np.float32) - 0.5) * (2 * bound)

    def make_cell(layer: int) -> Arrays:
        width = GATES[case.cell] * case.hidden
        cell = {
            "kernel": uniform(case.input_width(layer), width),
            "recurrent_kernel": uniform(case.hidden, width),
            "bias": uniform(width),
        }
        if case.cell == "gru":  # zero, because Flax's GRU has no such bias
            cell["candidate_bias"] = np.zeros(case.hidden, np.float32)
        return cell

    params = {
        name: make_cell(layer) for layer in range(case.layers) for name in case.cell_names(layer)
    }
    x = rng.standard_normal((case.steps, case.batch, case.inputs), np.float32)
    state_shape = case.layers * case.directions, case.batch, case.hidden
    state = tuple(uniform(*state_shape, bound=1.0) for _ in range(2 if case.cell == "lstm" else 1))
    return Data(
        params,
        x,
        state if case.stateful else None,
        case.lengths() if case.ragged else None,
        rng.random((case.steps, case.batch)) < RESET_PROBABILITY if case.resets else None,
    )
