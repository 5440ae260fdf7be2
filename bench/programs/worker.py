"""The process that one side of a race lives in. It answers the requests of `bench.pool`."""

import sys
import time
from multiprocessing.connection import Connection

import jax

import jseq
from bench import programs
from bench.worker import serve


class Side:
    def start(self, name, enabled, tiny):
        """The seconds that the program's first call takes, and its results."""
        jax.config.update("jax_enable_compilation_cache", False)
        program = programs.load(name)
        if enabled:
            jseq.enable()
        self.run = program(tiny)
        jax.jit(lambda x: x + 1)(0.0)  # Starting up the compiler is no part of a compile time.
        seconds, results = self._call()
        return seconds, programs.arrays_of(results)

    def sample(self, budget):
        """The fastest of the calls that it takes to fill `budget` seconds."""
        times = []
        while sum(times) < budget:
            times.append(self._call()[0])
        return min(times)

    def _call(self):
        start = time.perf_counter()
        results = jax.block_until_ready(self.run())
        return time.perf_counter() - start, results


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])), Side())
