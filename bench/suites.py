"""The suites: which cases, and against whom. Each gives a figure in the manual."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

from bench.cases import OWN_CELLS, VARIANTS, Case
from bench.contenders import UNROLLS, Contender
from bench.race import Entry


@dataclass(frozen=True)
class Suite:
    """Each case gives one ratio: the best peer's figure over ours, or its inverse for a `cost`."""

    name: str
    title: str
    cases: Sequence[Case]
    peers: Sequence[str]
    ours: str = "jseq"
    metric: str = "seconds"  # a field of `Result`
    cost: bool = False  # lower ratios are better
    baseline: Mapping[str, Any] = field(default_factory=dict)  # how the peers' case differs
    beside: Sequence[str] = ()  # shown, but in no ratio
    per_operation: bool = False  # compares the time for each multiply-add

    def columns(self, case: Case, contenders: Mapping[str, Contender]) -> dict[str, Entry]:
        """What is measured for one case, by column heading."""
        columns = {name: Entry(name, case) for name in (self.ours, *self.beside)}
        if case.dtype == "int8" and not self.baseline:  # What the outputs are checked against.
            columns["onnxruntime float32"] = Entry("onnxruntime", replace(case, dtype="float32"))
        columns |= {
            self.heading(name): Entry(name, replace(case, **self.baseline)) for name in self.peers
        }
        return {
            heading: entry
            for heading, entry in columns.items()
            if entry.contender not in contenders or contenders[entry.contender].enters(entry.case)
        }

    def heading(self, peer: str) -> str:
        return " ".join([peer, *(f"{key}={value}" for key, value in self.baseline.items())])


def plan(suites: Iterable[Suite], contenders: Mapping[str, Contender]) -> list[list[Entry]]:
    """The races for these suites. A measurement that several suites need is made once."""
    races: dict[Case, dict[Entry, None]] = {}
    for suite in suites:
        for case in suite.cases:
            for entry in suite.columns(case, contenders).values():
                if entry.contender in contenders:
                    races.setdefault(entry.case.family, {})[entry] = None
    return [list(entries) for entries in races.values()]


def _cases(*shapes: tuple[int, ...], **options: Any) -> list[Case]:
    return [Case(*shape, **options) for shape in shapes]


def _vary(cases: Iterable[Case], **choices: Any) -> list[Case]:
    """The cases with these fields changed. A tuple of values gives a case for each."""
    values = [value if isinstance(value, tuple) else (value,) for value in choices.values()]
    return [
        replace(case, **dict(zip(choices, chosen, strict=True)))
        for chosen in product(*values)
        for case in cases
    ]


# Shapes are T, B, I, H, layers, directions.
DENSE = _cases(
    (1000, 1, 32, 64, 1, 1),
    (200, 1, 128, 256, 1, 1),
    (100, 1, 640, 256, 1, 2),
    (150, 4, 256, 256, 1, 1),
    (25, 4, 1024, 1024, 1, 1),
    (100, 32, 64, 64, 1, 1),
    (28, 256, 32, 64, 1, 2),
    (50, 32, 128, 128, 1, 1),
    (160, 16, 40, 256, 3, 1),
    (25, 64, 512, 512, 1, 1),
)
RAGGED = _cases(
    (100, 32, 128, 128, 1, 2), (28, 256, 32, 64, 1, 2), (200, 16, 256, 256, 1, 1), ragged=True
)
STREAMED: dict[str, Any] = {"stateful": True, "streamed": True}
# With a state, or a one-step call could skip the recurrent product altogether.
SHORT = [
    Case(steps, batch, 256, 512, 1, directions, **STREAMED)
    for directions, steps, batch in product((1, 2), (1, 5, 8), (1, 8, 16))
]
# Sizes that fit no tile, and deep narrow stacks: they show whether rules were tuned, or shapes.
ODD_DENSE = _cases(
    (300, 3, 13, 24, 1, 1),
    (80, 7, 50, 100, 1, 2),
    (35, 50, 100, 100, 2, 1),
    (35, 3, 650, 650, 1, 1),
    (20, 50, 200, 650, 1, 1),
    (60, 7, 24, 24, 8, 1),
    (40, 50, 10, 24, 5, 2),
)
ODD_RAGGED = _cases(
    (120, 7, 50, 100, 2, 2),
    (90, 21, 60, 150, 2, 2),
    (30, 50, 100, 650, 1, 1),
    (60, 50, 24, 24, 6, 1),
    ragged=True,
)
ODD_SHORT = _cases(
    (2, 1, 300, 650), (1, 3, 100, 100), (3, 7, 50, 100, 2, 2), (6, 50, 100, 300), **STREAMED
)
# One frame through a small model, as in voice detection or keyword spotting.
FRAMES = _cases((1, 1, 40, 64), (1, 1, 64, 128), (1, 1, 40, 64, 3), (1, 1, 128, 256), **STREAMED)
FUSED = _cases(
    (20, 4, 32, 32), (64, 16, 48, 96), (50, 32, 128, 128), (35, 20, 200, 200, 2), (25, 64, 512, 512)
)
# Where the kernel waits for its weights.
FEW_ROWS = _cases(
    (1, 1, 256, 512),
    (8, 4, 512, 512, 1, 2),
    (100, 1, 512, 512),
    (100, 2, 256, 512),
    (35, 3, 650, 650),
    (25, 1, 1024, 1024),
    (25, 4, 1024, 1024),
    stateful=True,
)
GRID = [
    Case(steps, batch, inputs, hidden)
    for steps, hidden in ((64, 24), (128, 96), (32, 300))
    for inputs in (13, hidden)
    for batch in (1, 7, 24, 50, 64, 200)
]
LINEAR = _cases(
    (128, 4, 32, 32),
    (128, 64, 128, 128),
    (500, 32, 256, 256),
    (1000, 1, 64, 64),
    (4096, 7, 100, 100),
    (10_000, 1, 16, 16),
    (10_000, 4, 64, 64),
    cell="linear",
    task="training",
)
ROLLOUT = Case(128, 64, 128, 128, resets=True)
LONG = Case(100_000, 1, 128, 128, task="training")

CELLS = ("lstm", "gru")
PYTORCH = ("pytorch", "pytorch-padded", "pytorch-1thread")
ONNX_RUNTIME = ("onnxruntime", "onnxruntime-padded", "onnxruntime-1thread")
OPENVINO = ("openvino", "openvino-padded", "openvino-1thread")
PYTORCH_ON_GPU = ("pytorch", "pytorch-graph", "pytorch-float16", "pytorch-graph-float16")
PEERS = (*ONNX_RUNTIME, *OPENVINO, *PYTORCH, "flax")


def _both_tasks(
    name: str, title: str, cases: Sequence[Case], peers: Sequence[str], **options: Any
) -> list[Suite]:
    """`name` and `name-training`."""
    return [
        Suite(name + suffix, f"{title}, {task}", _vary(cases, task=task), peers, **options)
        for task, suffix in (("inference", ""), ("training", "-training"))
    ]


def _against_peers(name: str, title: str, cases: Sequence[Case]) -> list[Suite]:
    """The runtimes hold their weights, so in inference ours are constants too."""
    inference, training = _both_tasks(name, title, cases, PEERS)
    return [replace(inference, ours="jseq-constant", beside=["jseq"]), training]


def _fused_flax() -> list[Suite]:
    cases, title = _vary(FUSED, cell=CELLS), "Flax's cells under fuse"
    wide = [case for case in cases if case.hidden >= 96]
    return [
        *_both_tasks("fused", f"{title} against jseq's", cases, ["jseq"], ours="flax-fused"),
        Suite(
            "fused-bfloat16-training",
            f"{title}, bfloat16 against float32, training",
            _vary(wide, dtype="bfloat16", task="training"),
            ["flax-fused"],
            "flax-fused",
            baseline={"dtype": "float32"},
        ),
        Suite(
            "fused-constant",
            f"{title}, with constant weights, against jseq.prepare",
            _vary(SHORT[:6], cell=CELLS),
            ["jseq-prepared"],
            "flax-fused-constant",
        ),
    ]


def _half_precision(dtype: str) -> list[Suite]:
    dense, few = (_vary(cases, dtype=dtype) for cases in (DENSE + ODD_DENSE, FEW_ROWS))
    title, baseline = f"{dtype} against float32", {"dtype": "float32"}
    return [
        *_both_tasks(dtype, title, dense, ["jseq"], baseline=baseline),
        *(
            Suite(
                f"{dtype}-{name}",
                f"{title}, few rows, {ours}",
                few,
                [ours],
                ours,
                baseline=baseline,
            )
            for name, ours in (("few", "jseq"), ("prepared", "jseq-prepared"))
        ),
    ]


def _by_shape(dense: list[Case], ragged: list[Case], short: list[Case]) -> list[Suite]:
    """The suites that run on the usual sizes and on the odd ones."""
    return [
        *_against_peers("dense", "Dense LSTM", dense),
        *_against_peers("ragged", "Ragged LSTM", ragged),
        Suite("short", "Short sequences, inference", short, PEERS),
        Suite("prepared", "Short sequences, with jseq.prepare", short, PEERS, "jseq-prepared"),
        Suite("constant", "Short sequences, with constant weights", short, PEERS, "jseq-constant"),
    ]


def _int8() -> list[Suite]:
    def wide(least: int) -> list[Case]:
        return [case for case in DENSE if case.hidden >= least]

    def against_peers(name: str, title: str, cases: list[Case]) -> Suite:
        peers = (*ONNX_RUNTIME, *PYTORCH)
        return Suite(name, title, _vary(cases, dtype="int8"), peers, "jseq-constant")

    return [
        against_peers("int8", "Dense LSTM in int8", wide(128)),
        against_peers("int8-short", "Short sequences in int8", SHORT),
        against_peers("odd-int8", "LSTM in int8, at other sizes", ODD_DENSE + ODD_SHORT),
        Suite(
            "int8-gru",
            "Dense GRU in int8 against float32",
            _vary(wide(256), cell="gru", dtype="int8"),
            ["jseq-constant"],
            "jseq-constant",
            baseline={"dtype": "float32"},
            beside=["pytorch"],
        ),
    ]


def _changed_cells() -> list[Suite]:
    def cases(shapes: list[Case], cells: list[tuple[str, str]]) -> list[Case]:
        return [case for cell, name in cells for case in _vary(shapes, cell=cell, variant=name)]

    own, variants = (cases(DENSE + ODD_DENSE, cells) for cells in (OWN_CELLS, VARIANTS))
    standard = {"baseline": {"variant": ""}, "per_operation": True}
    return [
        *_both_tasks("own", "Own cells against a plain lax.scan", own, ["plain-scan"]),
        Suite(
            "own-compile",
            "Time to compile an own cell's gradient over a plain lax.scan's",
            _vary(own, task="training"),
            ["plain-scan"],
            metric="compile_seconds",
            cost=True,
        ),
        Suite(
            "own-memory",
            "Peak memory of an own cell's gradient over a plain lax.scan's",
            cases(_vary([ROLLOUT], resets=False, task="training", measure="memory"), OWN_CELLS),
            ["plain-scan"],
            metric="peak_bytes",
            cost=True,
        ),
        *_both_tasks(
            "variants", "Variants against the standard cell", variants, ["jseq"], **standard
        ),
    ]


def for_cpu() -> list[Suite]:
    return [
        *_by_shape(DENSE, RAGGED, SHORT),
        *(
            replace(suite, name=f"odd-{suite.name}", title=f"{suite.title}, at other sizes")
            for suite in _by_shape(ODD_DENSE, ODD_RAGGED, ODD_SHORT)
        ),
        *_both_tasks("xla", "The scan against Flax", DENSE, ["flax"], ours="jseq-xla"),
        *_both_tasks("grid", "The scan against Flax, on a grid", GRID, ["flax"], ours="jseq-xla"),
        *_both_tasks("exported", "An exported scan against Flax", GRID, ["flax"], ours="jseq-scan"),
        *_half_precision("bfloat16"),
        *_against_peers("peers-bfloat16", "Dense LSTM in bfloat16", _vary(DENSE, dtype="bfloat16")),
        *_half_precision("float16"),
        *_int8(),
        *_against_peers("gru", "Dense GRU", _vary(DENSE, cell="gru")),
        *_fused_flax(),
        *_changed_cells(),
        *(
            Suite(
                f"linear-{numbers}",
                f"Training a {numbers} linear recurrence",
                _vary(LINEAR, complex=numbers == "complex", constant=(False, True)),
                ["linear-scan", "linear-associative"],
            )
            for numbers in ("real", "complex")
        ),
        Suite(
            "frames",
            "One frame through a small model, with constant weights",
            _vary(FRAMES, cell=CELLS),
            PEERS,
            "jseq-constant",
            beside=["jseq-prepared"],
        ),
        Suite(
            "rollout",
            "Training on a rollout with resets",
            _vary([ROLLOUT], cell=CELLS, task="training"),
            ["flax"],
        ),
        Suite(
            "compile",
            "Time to compile the gradient of 8 bidirectional layers over Flax's",
            [Case(50, 8, 64, 64, 8, 2, task="training", measure="compile")],
            ["flax"],
            metric="compile_seconds",
            cost=True,
        ),
        Suite(
            "memory",
            "Peak memory of a gradient over the smaller peer's",
            _vary([LONG], steps=(10_000, 100_000), measure="memory"),
            ["pytorch", "flax"],
            metric="peak_bytes",
            cost=True,
        ),
    ]


def for_accelerator(cases: Sequence[Case], odd_cases: Sequence[Case] = ()) -> list[Suite]:
    """The most telling first, in case the deadline comes."""
    peers = {"cudnn": ("PyTorch", PYTORCH_ON_GPU), "flax": ("Flax", ["flax"])}
    suites, dtypes = [], ("float32", "bfloat16")
    for prefix, shapes in (("", cases), ("odd-", odd_cases)):
        for (name, (title, rivals)), dtype in product(peers.items(), dtypes):
            suites += _both_tasks(
                f"{prefix}{name}-{dtype}",
                f"The kernel against {title}, {dtype}",
                _vary(shapes, dtype=dtype),
                rivals,
                ours="jseq-native",
                beside=["jax-cudnn"] if name == "cudnn" else ["jseq"],
            )
    for dtype in dtypes:
        suites += _both_tasks(
            f"scan-{dtype}",
            f"The scan against Flax, {dtype}",
            _vary(cases, dtype=dtype),
            ["flax"],
            beside=["jseq-xla", *(f"jseq-unroll{unroll}" for unroll in UNROLLS)],
        )
    return [suite for suite in suites if suite.cases]


GPU_CASES = [
    Case(1000, 1, 32, 64),
    Case(28, 256, 32, 64, 1, 2),
    Case(128, 64, 128, 128, cell="gru"),
    Case(128, 512, 128, 128),
    Case(100, 1024, 64, 128, 1, 2),
    Case(50, 32, 300, 256, 1, 2),
    Case(365, 256, 32, 256),
    Case(200, 32, 256, 512, cell="gru"),
    Case(400, 32, 512, 512, 1, 2),
    Case(35, 20, 650, 650, 2),
    Case(1024, 16, 768, 768),
    Case(25, 64, 1024, 1024),
]
ODD_GPU_CASES = [
    Case(77, 3, 50, 100, 2, 2, cell="gru"),
    Case(64, 50, 13, 24),
    Case(90, 21, 60, 150, 2, 2),
    Case(60, 200, 80, 300, cell="gru"),
    Case(200, 256, 512, 512, 1, 2),
    Case(16, 4096, 64, 64, cell="gru"),
    Case(1, 64, 256, 256),
    Case(100, 8, 512, 1024, cell="gru"),
]
REHEARSAL_CASES = [Case(32, 4, 32, 32)]


def ad_hoc(cases: Sequence[Case], named: Iterable[str]) -> Suite:
    """The user's own cases against the usual peers, beside any other contender that they named."""
    beside = [name for name in named if name not in ("jseq", *PEERS)]
    return Suite("ad-hoc", "Cases from the command line", cases, PEERS, beside=beside)
