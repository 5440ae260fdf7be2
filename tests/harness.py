"""Random problems, comparisons and subprocesses for the tests of the core functions."""

import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import oracle
import pytest

import jseq

TESTS = Path(__file__).parent
FUSED_KINDS = ["lstm", "gru"]
KINDS = [*FUSED_KINDS, "rnn"]
# Of each, the kind, the structure of its parameters, and the options of a call.
VARIANTS = [
    ("rnn", {}, {}),
    ("lstm", {"projection": 19}, {}),
    ("lstm", {"peepholes": True, "bias": False}, {}),
    ("gru", {}, {"reset_after": False}),
    ("gru", {}, {"activation": jax.nn.relu}),
]


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def random_like(rng, arrays):
    return jax.tree.map(lambda a: normal(rng, *a.shape), arrays)


def random_params(
    rng, kind, inputs, hidden, *,
    layers=1, bidirectional=False, bias=True, projection=None, peepholes=False,
):  # fmt: skip
    """A format 1 tree in which every leaf is random, so that no mix-up goes unseen."""
    suffixes = ("", "_reverse") if bidirectional else ("",)
    gate_units, width = oracle.GATES[kind] * hidden, projection or hidden

    def matrix(rows, columns):
        return normal(rng, rows, columns) * rows**-0.5

    params = {}
    for layer in range(layers):
        for suffix in suffixes:
            cell = params[f"l{layer}{suffix}"] = {
                "kernel": matrix(width * len(suffixes) if layer else inputs, gate_units),
                "recurrent_kernel": 0.8 * matrix(width, gate_units),
            }
            if bias:
                cell["bias"] = 0.5 * normal(rng, gate_units)
            if bias and kind == "gru":
                cell["candidate_bias"] = 0.5 * normal(rng, hidden)
            if projection:
                cell["projection"] = matrix(hidden, projection)
            if peepholes:
                cell["peephole"] = 0.5 * normal(rng, 3, hidden)
    return params


def problem(kind, steps=5, batch=3, inputs=4, hidden=6, *, seed=0, **structure):
    """Random `(params, x, state)`. `batch` is a size or a shape."""
    rng = np.random.default_rng(seed)
    batch = batch if isinstance(batch, tuple) else (batch,)
    params = random_params(rng, kind, inputs, hidden, **structure)
    state = random_like(rng, oracle.zero_state(kind, params, batch))
    return params, normal(rng, steps, *batch, inputs), state


def random_flags(x, seed=0):
    """A mask with holes, and resets, for the leading axes of `x`."""
    rng = np.random.default_rng([seed, 1])
    return {"mask": rng.random(x.shape[:-1]) < 0.75, "resets": rng.random(x.shape[:-1]) < 0.2}


def cotangents_for(outputs, seed=0):
    return random_like(np.random.default_rng([seed, 2]), outputs)


def sequence_function(kind, implementation=None, **options):
    """`jseq.lstm`, `gru` or `rnn` with some options fixed."""

    def run(params, x, state=None, **more):
        function = getattr(jseq, kind)
        return function(params, x, state, implementation=implementation, **options, **more)

    return run


def with_gradients(function):
    """Compiles `(args, cotangents, **flags) -> (outputs, gradients)`."""

    @jax.jit
    def run(args, cotangents, **flags):
        outputs, pull_back = jax.vjp(lambda *a: function(*a, **flags), *args)
        return outputs, pull_back(cotangents)

    return run


def gradient_of(function):
    return jax.grad(lambda *args: (function(*args)[0] ** 2).sum(), (0, 1, 2))


def stack(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def _leaf_pairs(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    leaves = zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True)
    for (path, got), wanted in leaves:
        where = f"at leaf {jax.tree_util.keystr(path)}"
        assert np.shape(got) == np.shape(wanted), where
        yield where, np.asarray(got), np.asarray(wanted)


def assert_close(actual, expected, tolerance=1e-5, *, equal_nan=False):
    """Same tree and shapes, and each leaf within `tolerance` times its largest value, or 1."""
    for where, got, wanted in _leaf_pairs(actual, expected):
        got, wanted = got.astype(float), wanted.astype(float)
        scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
        np.testing.assert_allclose(
            got, wanted, rtol=0, atol=tolerance * scale, equal_nan=equal_nan, err_msg=where
        )


def assert_same(actual, expected):
    """Same tree, shapes, dtypes and values, and no NaN."""
    for where, got, wanted in _leaf_pairs(actual, expected):
        assert got.dtype == wanted.dtype, where
        assert (got == wanted).all(), where


def assert_conforms(kind, implementation, args, *, reverse=False, tolerance=1e-5, **flags):
    """Inference, and training's values and gradients, are the oracle's."""
    function = sequence_function(kind, implementation, reverse=reverse)
    expected = oracle.run(kind, *args, reverse=reverse, **flags)
    assert_close(jax.jit(function)(*args, **flags), expected, tolerance)
    cotangents = cotangents_for(expected)
    outputs, gradients = with_gradients(function)(args, cotangents, **flags)
    assert_close(outputs, expected, tolerance)
    wanted = oracle.gradients(kind, *args, cotangents, reverse=reverse, **flags)
    assert_close(gradients, wanted, tolerance)


def kernels_in(text):
    """Which of the CPU's "forward", "backward" and "interpret", or the GPU's "launch", it calls."""
    names = re.findall(r'(?:custom_call @|custom_call_target=")jseq_([a-z]+)', text)
    # "replay" is in a lowered gradient until XLA drops it.
    return set(names) - {"replay", "machine"}


def kernels_called(function, *args, **kwargs):
    return kernels_in(jax.jit(function).lower(*args, **kwargs).as_text())


@contextlib.contextmanager
def compilations():
    """Gives a list, which gets an entry for each program that XLA compiles."""
    found = []

    def listen(event, *_, **__):
        if event.endswith("backend_compile_duration"):
            found.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield found
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def ranks(count):
    """A seeded order of cases: a sample of n has those whose rank is below n."""
    return np.argsort(np.random.default_rng(0).permutation(count)).tolist()


def sampled(cases, few, *marks, most=None):
    """Parameters for `most` of the cases, or all. `few` bear `marks`, and the rest are `full`."""
    cases = [case if isinstance(case, tuple) else (case,) for case in cases]
    return [
        pytest.param(*case, marks=marks if rank < few else pytest.mark.full)
        for case, rank in zip(cases, ranks(len(cases)), strict=True)
        if most is None or rank < most
    ]


def start_python(*arguments, **environment):
    """Starts an interpreter on the CPU that can import this jseq and the tests' modules."""
    path = [TESTS, Path(jseq.__file__).parents[1], *filter(None, [os.environ.get("PYTHONPATH")])]
    defaults = {
        "JAX_PLATFORMS": "cpu",
        "JAX_DISABLE_MOST_OPTIMIZATIONS": str(jax.config.values["jax_disable_most_optimizations"]),
        "PYTHONPATH": os.pathsep.join(map(str, path)),
    }
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=os.environ | defaults | environment,
        cwd=TESTS,  # At the root, the source tree would hide an installed jseq and its kernel.
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process):
    """The output of a process that must succeed. The timeout is there only to end a hang."""
    try:
        output, _ = process.communicate(timeout=900)
    finally:
        process.kill()
    assert process.returncode == 0, output
    return output


def run_python(*arguments, **environment):
    return finish(start_python(*arguments, **environment))
