"""One race: prepare every entry, check that they agree, then time them in turn."""

import contextlib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from bench.cases import Arrays, Case
from bench.pool import Pool, Withdrawn

# The largest difference allowed, as a share of the largest value in the same array.
TOLERANCES = {"float32": 2e-4, "float16": 1e-2, "mixed": 5e-2, "bfloat16": 5e-2, "int8": 5e-2}
# On AVX2 the peers' int8 saturates or rounds to 7 bits. They race as they come all the same.
PEERS_INT8_TOLERANCE = 0.75
FLAX_GRADIENT_TOLERANCE = 0.25  # in bfloat16, in which it sums over time
# There float32 products are TF32 or bfloat16, and the peers carry their state in bfloat16.
ACCELERATOR_TOLERANCES = {"float32": 3e-2, "float16": 0.25, "mixed": 0.25, "bfloat16": 0.25}
# The others are checked against the first of these that ran: never jseq if there is a peer.
REFERENCES = ("pytorch", "flax", "onnxruntime", "openvino", "linear-scan", "jseq-xla", "jseq")


class Entry(NamedTuple):
    contender: str
    case: Case


@dataclass
class Result:
    """The best figures of an entry. With any status but "done" they do not count."""

    status: str = "done"
    reason: str | None = None
    seconds: float | None = None
    compile_seconds: float | None = None
    peak_bytes: int | None = None
    error: float | None = None  # against the reference

    def keep_best(self, **figures: float | None) -> None:
        for name, value in figures.items():
            old = getattr(self, name)
            setattr(self, name, value if old is None or value is None else min(old, value))


@dataclass(frozen=True)
class Rules:
    rounds: int = 6
    budget: float = 0.04  # seconds of calls, for each entry in each round
    accelerator: bool = False


def relative_error(outputs: Arrays, reference: Arrays) -> float:
    """The worst array's largest difference over its largest value. Infinite if not comparable."""
    if {k: v.shape for k, v in outputs.items()} != {k: v.shape for k, v in reference.items()}:
        return math.inf
    errors = [
        float(np.abs(outputs[key] - expected).max()) / max(float(np.abs(expected).max()), 1e-30)
        for key, expected in reference.items()
    ]
    return max(errors) if np.isfinite(errors).all() else math.inf


def check_agreement(
    outputs: Mapping[Entry, Arrays],
    results: Mapping[Entry, Result],
    tolerances: Mapping[str, float],
) -> None:
    """Fails each entry that is not finite, or differs from the reference for its workload."""

    def tolerance(entry: Entry) -> float:
        if (entry.contender, entry.case.dtype, entry.case.task) == ("flax", "bfloat16", "training"):
            return FLAX_GRADIENT_TOLERANCE
        is_loose = entry.case.dtype == "int8" and not entry.contender.startswith("jseq")
        return PEERS_INT8_TOLERANCE if is_loose else tolerances[entry.case.dtype]

    def trust(entry: Entry) -> tuple:
        rank = [*REFERENCES, entry.contender].index(entry.contender)
        return tolerance(entry), rank

    references: dict[Case, Entry] = {}
    for entry in sorted(outputs, key=trust):
        result, case = results[entry], entry.case
        if not all(np.isfinite(array).all() for array in outputs[entry].values()):
            result.status, result.reason = "failed", "its outputs are not finite"
            continue
        reference = references.setdefault(replace(case, dtype="float32"), entry)
        if reference == entry:
            continue
        error = relative_error(outputs[entry], outputs[reference])
        if error <= tolerance(entry):
            result.error = error
        else:
            result.status = "failed"
            result.reason = f"disagrees with {reference.contender} by {error:.1e}"


def _each(action: Callable, items: Iterable, *, at_once: bool) -> None:
    if not at_once:
        for item in items:
            action(item)
        return
    threads = ThreadPoolExecutor()
    try:
        list(threads.map(action, items))
    finally:  # without waiting, so that an interrupt reaches the pool, which ends the workers
        threads.shutdown(wait=False, cancel_futures=True)


def start(pool: Pool, names: Iterable[str]) -> None:
    """Starts these contenders side by side. The races report any that cannot start."""

    def load(name: str) -> None:
        with contextlib.suppress(Withdrawn):
            pool.load(name)

    _each(load, names, at_once=True)


def build_ahead(pool: Pool, entries: Sequence[Entry]) -> None:
    """Has JAX's contenders compile all their cases side by side. The races report any failure."""

    def build(name: str) -> None:
        contender, cases = pool.contenders[name], [e.case for e in entries if e.contender == name]
        with contextlib.suppress(Withdrawn):
            pool.ask(name, "build_all", name, cases, contender.module, dict(contender.options))

    names = {entry.contender for entry in entries if pool.contenders[entry.contender].builds_ahead}
    _each(build, names, at_once=True)


def race(pool: Pool, entries: Sequence[Entry], rules: Rules) -> dict[Entry, Result]:
    """Measures entries whose cases are of one family."""
    results = {entry: Result() for entry in entries}
    outputs: dict[Entry, Arrays] = {}
    names = dict.fromkeys(entry.contender for entry in entries)
    measure = entries[0].case.measure

    def attempt(action: Callable[[Entry], None]) -> Callable[[Entry], None]:
        def guarded(entry: Entry) -> None:
            try:
                if results[entry].status == "done":
                    action(entry)
            except Withdrawn as withdrawn:
                results[entry].status, results[entry].reason = withdrawn.status, withdrawn.reason

        return guarded

    @attempt
    def prepare(entry: Entry) -> None:
        contender = pool.contenders[entry.contender]
        figures, outputs[entry] = pool.ask(
            entry.contender, "prepare", *entry, contender.module, dict(contender.options)
        )
        results[entry].keep_best(**figures)

    @attempt
    def sample(entry: Entry) -> None:
        method = "sample_back_to_back" if rules.accelerator else "sample"
        results[entry].keep_best(seconds=pool.ask(entry.contender, method, *entry, rules.budget))

    if measure == "memory":  # a used process has freed memory and workspace to draw on
        for name in names:
            pool.retire(name)
        start(pool, names)
    # An accelerator's compilers are too slow to take turns within the deadline.
    _each(prepare, entries, at_once=rules.accelerator)
    check_agreement(outputs, results, ACCELERATOR_TOLERANCES if rules.accelerator else TOLERANCES)

    if measure == "time":
        for turn in range(rules.rounds):
            _each(sample, entries[:: -1 if turn % 2 else 1], at_once=False)
    elif measure == "compile":  # It takes seconds, so it gets half the rounds.
        _each(prepare, list(entries) * ((rules.rounds - 1) // 2), at_once=False)
    for name in names:
        with contextlib.suppress(Withdrawn):
            pool.ask(name, "clear")
    return results
