"""The process that one contender lives in. It answers the requests of `bench.pool`."""

import ctypes
import gc
import importlib
import re
import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

from bench.cases import Arrays, Case
from bench.contenders import Trial, Unavailable
from bench.machine import usable_cores

# A call this long does not gain from the warm caches that a second one would find.
LONG_CALL_SECONDS = 0.05
# Between the calls of a stream. XLA's threads fall asleep in it, as they do between real frames.
PAUSE_SECONDS = 5e-4


class Runner:
    def __init__(self) -> None:
        self.trials: dict[tuple[str, Case], Trial] = {}
        self.built: dict[tuple[str, Case], Future[Trial]] = {}

    def load(self, module: str) -> None:
        importlib.import_module(module)
        if jax := sys.modules.get("jax"):  # starting up the compiler is no part of a compile time
            jax.jit(lambda x: x + 1)(0.0)
        gc.freeze()  # so that collecting between cases is quick

    def build_all(self, name: str, cases: list[Case], module: str, options: dict) -> None:
        _forget_programs()
        build = importlib.import_module(module).build
        with ThreadPoolExecutor(max(usable_cores() // 3, 1)) as threads:
            self.built |= {(name, case): threads.submit(build, case, **options) for case in cases}

    def prepare(self, name: str, case: Case, module: str, options: dict) -> tuple[dict, Arrays]:
        """Builds a trial and runs it once. Returns what that measured, and the outputs."""
        if (name, case) in self.built:
            trial = self.built.pop((name, case)).result()
        else:
            _forget_programs()
            trial = importlib.import_module(module).build(case, **options)
        self.trials[name, case] = trial
        figures = {"compile_seconds": trial.compile_seconds}
        resident = _reset_peak_memory() if case.measure == "memory" else None
        result = trial.run()
        if resident is not None:
            figures["peak_bytes"] = _memory("VmHWM") - resident
        outputs = trial.read(result)
        if case.ragged and "y" in outputs:  # the peers differ in what they leave in the padding
            outputs["y"] = np.where(case.mask(), outputs["y"], 0)
        return figures, outputs

    def sample(self, name: str, case: Case, budget: float) -> float:
        """The fastest of the calls that fit into `budget` seconds, or a stream's median."""
        run, times = self.trials[name, case].run, []
        if case.streamed:
            return _median_after_pauses(run, budget)
        while sum(times) < (budget if len(times) > 1 else max(budget, LONG_CALL_SECONDS)):
            start = time.perf_counter()
            run()
            times.append(time.perf_counter() - start)
        return min(times)

    def sample_back_to_back(self, name: str, case: Case, budget: float) -> float:
        """The mean of calls that wait only at the end, as those of a training loop do."""
        trial, start = self.trials[name, case], time.perf_counter()
        trial.run()
        count = int(np.clip(budget / (time.perf_counter() - start), 2, 200))
        start = time.perf_counter()
        for _ in range(count - 1):
            (trial.enqueue or trial.run)()
        trial.run()
        return (time.perf_counter() - start) / count

    def clear(self) -> None:
        self.trials.clear()
        gc.collect()


def _median_after_pauses(run: Callable[[], Any], budget: float) -> float:
    end, times = time.perf_counter() + budget, []
    while len(times) < 3 or time.perf_counter() < end:
        resumed = time.perf_counter() + PAUSE_SECONDS
        while (start := time.perf_counter()) < resumed:  # A server has other work, and stays awake.
            pass
        run()
        times.append(time.perf_counter() - start)
    return float(np.median(times))


def _forget_programs() -> None:
    if jax := sys.modules.get("jax"):
        jax.clear_caches()


def _memory(field: str) -> int:
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+) kB", status)[0]) * 1024


def _reset_peak_memory() -> int:
    """Restarts the high-water mark from the bytes resident now, and returns them."""
    try:
        ctypes.CDLL(None).malloc_trim(0)  # or memory freed by the compiler would be used unseen
        Path("/proc/self/clear_refs").write_text("5")
    except (AttributeError, OSError) as error:
        raise Unavailable("measuring peak memory needs Linux with glibc") from error
    return _memory("VmRSS")


def serve(connection: Connection, runner: object) -> None:
    while True:
        try:
            method, args = connection.recv()
        except EOFError:
            return
        reply: tuple[str, Any]
        try:
            reply = "done", getattr(runner, method)(*args)
        except (Unavailable, ModuleNotFoundError) as error:
            reply = "skipped", str(error)
        except Exception as error:
            traceback.print_exc()
            reply = "failed", f"{type(error).__name__}: {error}".splitlines()[0]
        connection.send(reply)


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])), Runner())
