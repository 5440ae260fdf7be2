"""Races `jseq.fuse` against Numba and Dr.Jit: python -m bench.loops.peers [LOOP]..."""

import functools
import importlib
import importlib.util
import sys
import time

import jax
import numpy as np

import jseq
from bench.loops import narrow, timing

LOOPS = ("garch", "lorenz", "hmm", "neuron", "heston", "biquads", "gillespie")
RANDOM_LOOPS = ("heston", "gillespie")
PAUSE = 0.2  # seconds, for an idle pool's threads to stop spinning
COLUMNS = {"JAX": min, "Numba": min, "Dr.Jit": min, "best peer": min, "compiling": max}


def loops_in(package):
    if importlib.util.find_spec(package):
        return importlib.import_module(f"bench.loops.with_{package}")
    print(f"{package} is not installed, and is skipped")
    return None


def assert_agrees(name, got, want):
    if name not in RANDOM_LOOPS:
        np.testing.assert_allclose(got, want, rtol=2e-3)
    elif want.ndim:  # The draws differ, so the means may, by a few standard errors.
        np.testing.assert_allclose(got.mean(), want.mean(), atol=8 * want.std() / want.size**0.5)


def ratios(name, problem, numba, drjit):
    """In the order of `COLUMNS`."""
    (plain, _), (fused, compiling) = map(problem.compiled, (problem.f, jseq.fuse(problem.f)))
    timing.assert_agree([plain, fused])
    want = np.asarray(plain())
    (jax_time,), (our_time,) = timing.seconds_of([plain]), timing.seconds_of([fused])
    over_numba = over_drjit = compile_ratio = None
    if numba:
        start = time.process_time()
        call = functools.partial(numba.function(name, problem.is_mapped), *problem.args)
        got = call()
        compile_ratio = compiling / (time.process_time() - start)
        assert_agrees(name, got, want)
        over_numba = timing.seconds_of([call], wait=lambda result: None)[0] / our_time
        time.sleep(PAUSE)
    if drjit and problem.is_mapped:
        got, seconds = drjit.timed(name, *problem.args)
        assert_agrees(name, got, want)
        over_drjit = seconds / our_time
        time.sleep(PAUSE)
    over_best = min(filter(None, (over_numba, over_drjit)), default=None)
    return jax_time / our_time, over_numba, over_drjit, over_best, compile_ratio


def main(names):
    if unknown := set(names) - set(LOOPS):
        sys.exit(f"the loops are {', '.join(LOOPS)}, not {', '.join(sorted(unknown))}")
    jax.config.update("jax_enable_x64", True)
    numba, drjit = loops_in("numba"), loops_in("drjit")
    if drjit and not drjit.has_llvm():
        print("drjit found no libLLVM, and is skipped: install one, or set DRJIT_LIBLLVM_PATH")
        drjit = None
    for title, cases in narrow.TABLES.items():
        rows = ((name, ratios(name, cases[name](), numba, drjit)) for name in names or LOOPS)
        timing.print_table(title, COLUMNS, rows)


if __name__ == "__main__":
    main(sys.argv[1:])
