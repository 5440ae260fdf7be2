"""One long-lived process per contender, frozen whenever it is not that contender's turn."""

import math
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any, Self

from bench.contenders import Contender
from bench.machine import ROOT

# Longer than any one request should take.
HANG_SECONDS = 600


class Withdrawn(Exception):
    """A contender gives no result. `status` is "skipped" or "failed"."""

    def __init__(self, status: str, reason: str) -> None:
        super().__init__(reason)
        self.status, self.reason = status, reason


class Worker:
    def __init__(self, env: Mapping[str, str], log: IO, module: str = "bench.worker") -> None:
        self.loaded: set[str] = set()
        self._turn = threading.Lock()
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            # In a process group of its own, so that the system wakes and ends it if we are killed.
            self._process = subprocess.Popen(
                [sys.executable, "-m", module, str(theirs.fileno())],
                cwd=ROOT,
                env={**os.environ, **env},
                pass_fds=[theirs.fileno()],
                process_group=0,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, method: str, args: tuple, deadline: float) -> Any:
        with self._turn:
            self._process.send_signal(signal.SIGCONT)
            try:
                self._connection.send((method, args))
                if not self._connection.poll(min(HANG_SECONDS, deadline - time.monotonic())):
                    self.close()
                    if time.monotonic() >= deadline:
                        raise Withdrawn("skipped", "out of time")
                    raise Withdrawn("failed", f"no answer in {HANG_SECONDS} s")
                status, value = self._connection.recv()
            except (EOFError, OSError):
                self.close()
                raise Withdrawn("failed", f"exited with {self._process.returncode}") from None
            # An idle thread pool spins for a while, on the cores that the next contender needs.
            self._process.send_signal(signal.SIGSTOP)
        if status != "done":
            raise Withdrawn(status, value)
        return value

    def close(self) -> None:
        self._process.kill()
        self._process.wait()


class Pool:
    def __init__(self, contenders: Mapping[str, Contender], log: Path, deadline: float = math.inf):
        self.contenders = contenders
        self.deadline = deadline  # on the clock of time.monotonic
        self._log = log.open("w")
        self._workers: dict[str, Worker] = {}
        self._unable: dict[str, Withdrawn] = {}
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self._workers.values():
            worker.close()
        self._log.close()

    def load(self, name: str) -> Worker:
        """The contender's process, started if need be, with its framework imported."""
        if time.monotonic() >= self.deadline:
            raise Withdrawn("skipped", "out of time")
        if name in self._unable:
            raise self._unable[name]
        contender = self.contenders[name]
        owner = contender.shares or name
        with self._lock:
            if owner not in self._workers or not self._workers[owner].alive:
                self._workers[owner] = Worker(contender.env, self._log)
            worker = self._workers[owner]
        if contender.module not in worker.loaded:
            try:
                worker.ask("load", (contender.module,), self.deadline)
            except Withdrawn as reason:
                self._unable[name] = reason
                raise
            worker.loaded.add(contender.module)
        return worker

    def ask(self, name: str, method: str, *args: Any) -> Any:
        return self.load(name).ask(method, args, self.deadline)

    def retire(self, name: str) -> None:
        """Ends the contender's process, so that its next request meets a new one."""
        if worker := self._workers.pop(name, None):
            worker.close()
