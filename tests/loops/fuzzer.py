"""Holds random loops under `fuse` to the plain scan in float64, and to the bound on memory.

As a program, it checks a range of seeds and prints a line for each.
"""

import argparse
import functools
import traceback

import jax
import jax.numpy as jnp
import numpy as np
from loops.random_loops import Writer, random_loop
from loops.small_loops import ways_in

import jseq
from jseq._src.backends.costs import Way

IMPLEMENTATIONS = {"default": None, "kernel": Way.KERNEL, "machine_code": Way.MACHINE_CODE}
# This turns off only LLVM's passes, on which no count of memory depends.
QUICKLY = {"xla_backend_optimization_level": 0}
TOLERANCE, NEAR_TIE = 2e-4, 1e-3
# Both are prime, so they leave a short chunk. At the second, one stacked float a row is 122 MiB.
LENGTHS, ROWS = (10_007, 1_000_003), (32,)
# Rows fill several blocks, and arrays outgrow the registers. The last is only for widths.
WIDE_SIZES = 1, 2, 3, 4, 7, 17, 17, 33, 40


def with_gradient(f):
    def loss(arrays):
        results = f(arrays)
        return sum(jnp.sin(a).sum() for a in jax.tree.leaves(results.floats)), results

    return jax.grad(loss, has_aux=True)


def transformed(f, gradient):
    """A function that gives the gradient or None, and the `Results`."""
    return jax.jit(with_gradient(f) if gradient else lambda arrays: (None, f(arrays)))


def lowered_if_accepted(loop, implementation, gradient, arrays):
    fused = loop.under(functools.partial(jseq.fuse, implementation=implementation))
    try:
        return transformed(fused, gradient).lower(arrays)
    except NotImplementedError:
        if implementation is None:
            raise
        return None


@functools.lru_cache(1)
def oracle(seed, gradient):
    loop = random_loop(seed)
    with jax.enable_x64():
        arrays = loop.arrays(np.float64)
        lowered = transformed(loop.under(lambda f: f), gradient).lower(arrays)
        return loop, jax.tree.map(np.asarray, lowered.compile(QUICKLY)(arrays))


def assert_agree(got, expected, tolerance):
    (gradient, results), (true_gradient, truth) = jax.tree.map(np.asarray, got), expected

    def close(what, a, b):
        assert a.shape == b.shape and np.isfinite(b).all(), what
        np.testing.assert_allclose(a, b, 0, tolerance * abs(b).max(initial=1), err_msg=what)

    jax.tree.map(functools.partial(close, "values"), results.floats, truth.floats)
    jax.tree.map(np.testing.assert_array_equal, results.integers, truth.integers)
    if truth.choices is not None:
        least = truth.scores.min(-1, keepdims=True)
        is_clear = (truth.scores < least + NEAR_TIE * (1 + abs(least))).sum(-1) == 1
        np.testing.assert_array_equal(results.choices[is_clear], truth.choices[is_clear], "choices")
    if gradient is not None:
        jax.tree.map(functools.partial(close, "gradient"), gradient, true_gradient)


def check_results(seed, implementation, gradient):
    """Returns the back ends that ran, or None for a refusal. Every third seed is in float64."""
    loop, expected = oracle(seed, gradient)
    is_wide = seed % 3 == 0 and implementation is not Way.KERNEL
    with jax.enable_x64(is_wide):
        arrays = loop.arrays(np.float64 if is_wide else np.float32)
        if (lowered := lowered_if_accepted(loop, implementation, gradient, arrays)) is None:
            return None
        # The normal draws are float32 in both dtypes, and XLA rounds them as it fuses them.
        assert_agree(lowered.compile()(arrays), expected, 1e-7 if is_wide else TOLERANCE)
    return ways_in(lowered)


def is_ill_conditioned(seed, gradient):
    """Whether the plain scan in float32 is itself far from the oracle."""
    loop, expected = oracle(seed, gradient)
    got = transformed(loop.under(lambda f: f), gradient)(loop.arrays(np.float32))
    try:
        assert_agree(got, expected, TOLERANCE / 2)
    except AssertionError:
        return True
    return False


def temporaries(lowered):
    return lowered.compile(QUICKLY).memory_analysis().temp_size_in_bytes / 2**20


@functools.lru_cache(len(LENGTHS))
def on_the_scan(seed, gradient, steps):
    loop = random_loop(seed, steps, ROWS)
    return loop, temporaries(transformed(loop.under(lambda f: f), gradient).lower(loop.types))


def check_memory(seed, implementation, gradient):
    """Returns as `check_results` does. Nothing is run."""
    for steps in LENGTHS:
        loop, plain = on_the_scan(seed, gradient, steps)
        if (lowered := lowered_if_accepted(loop, implementation, gradient, loop.types)) is None:
            return None
        fused = temporaries(lowered)
        assert fused <= 2 * plain + 64, f"T={steps} takes {fused:.0f} MiB, and {plain:.0f} unfused"
    return ways_in(lowered)


def outcome_of(check, seed, implementation):
    gradient = seed % 2 == 0
    try:
        ways = check(seed, implementation, gradient)
    except Exception as error:
        message = "".join(traceback.format_exception_only(error)).strip()[:800]
        is_doubtful = "to tolerance" in message and is_ill_conditioned(seed, gradient)
        return f"FAILED{', as the plain scan nearly does' * is_doubtful}: {message}"
    if ways is None:
        return "refused"
    return "ran on " + (" and ".join(sorted(way.name.lower() for way in ways)) or "scan")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("--on", nargs="+", choices=IMPLEMENTATIONS, default=list(IMPLEMENTATIONS))
    parser.add_argument("--memory", action="store_true", help="check that, and not the results")
    parser.add_argument("--wide", action="store_true", help="draw larger sizes")
    options, has_failed = parser.parse_args(), False
    if options.wide:
        Writer.sizes = WIDE_SIZES
    check = check_memory if options.memory else check_results
    for seed in range(options.first, options.first + options.count):
        for name in options.on:
            print(seed, name, end=": ", flush=True)  # first, in case XLA aborts
            print(outcome := outcome_of(check, seed, IMPLEMENTATIONS[name]))
            has_failed |= outcome.startswith("FAILED")
        if seed % 20 == 0:  # Each compiled program holds some of the process's memory maps.
            jax.clear_caches()
    return has_failed


if __name__ == "__main__":
    raise SystemExit(main())
