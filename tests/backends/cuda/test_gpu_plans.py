"""The GPU kernel under any plan, in every dtype, and at the ends of float16's range."""

import dataclasses
import functools

import emulator
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from harness import (
    FUSED_KINDS,
    assert_close,
    assert_conforms,
    assert_same,
    cotangents_for,
    problem,
    random_flags,
    sequence_function,
    stack,
    with_gradients,
)
from implementations import HAS_GPU, ON_GPU

from jseq._src.backends.cuda import plan
from jseq._src.backends.cuda.backend import CUDA

pytestmark = pytest.mark.gpu
BACKEND = dataclasses.replace(CUDA, proven=True) if HAS_GPU else emulator.BACKEND
# Of each result's norm.
TOLERANCES = {"highest": 1e-5, "float32": 4e-3, "float16": 8e-3, "bfloat16": 4e-2}


def check_a_random_case(seed):
    rng = np.random.default_rng(seed)

    def pick(*values):
        return values[rng.integers(len(values))]

    kind, mode, both = pick(*FUSED_KINDS), pick("highest", *TOLERANCES), pick(False, True)
    steps, batch, hidden = pick(1, 6, 7), pick(1, 3, 11, 19), pick(5, 16, 33, 33, 70, 130)
    if HAS_GPU:
        hidden = pick(1, 16, 50, 64, 100, 128, 129, 256, 300, 512, 650, 1024)
        hidden = min(hidden, 650) if mode == "highest" else hidden
        steps, batch = (7, pick(1, 19, 40)) if hidden > 300 else (pick(2, 30), pick(3, 19, 150))
    dtype = jnp.dtype("float32" if mode == "highest" else mode)
    reverse, members, few = not both and pick(False, True), pick(1, 1, 2), pick(False, True)
    chosen = {backward: rng.integers(2**16) for backward in (False, True)}

    def any_plan(task, limits):
        plans = list(plan.plans(task, limits))
        return [plans[chosen[task.backward] % len(plans)]]

    @functools.cache
    def find_gpu():
        """With few multiprocessors, each team takes job after job."""
        gpu = BACKEND.find_gpu()
        count = 2 * plan.ceil_div(hidden, 16) if few else 10**6
        count = min(count, gpu.limits.multiprocessors)
        return gpu._replace(limits=gpu.limits._replace(multiprocessors=count))

    # Gradients of any size must keep their precision.
    size, flag_names = (
        1 if mode == "float16" else pick(1, 1e-20, 1e20),
        pick((), ("mask",), ("resets",), ("mask", "resets")),
    )
    cases = []
    for member in range(members):
        params, x, state = problem(kind, steps, batch, 9, hidden, seed=member, bidirectional=both)
        flags = {name: random_flags(x, seed + member)[name] for name in flag_names}
        x[~flags.get("mask", np.ones(x.shape[:-1], bool))] = np.nan
        args = *jax.tree.map(lambda a: a.astype(dtype), (params, x)), state
        outputs = oracle.run(kind, *args, reverse=reverse, **flags)
        dy, d_state = jax.tree.map(lambda a: a * np.float32(size), cotangents_for(outputs, seed))
        cotangents = dy.astype(dtype), d_state
        gradients = oracle.gradients(kind, *args, cotangents, reverse=reverse, **flags)
        cases.append((args, cotangents, flags, (outputs, gradients)))
    args, cotangents, flags, expected = stack(cases)

    backend = dataclasses.replace(BACKEND, planner=any_plan, find_gpu=find_gpu)
    precision = "highest" if mode == "highest" else "default"
    function = jax.vmap(sequence_function(kind, backend, reverse=reverse, precision=precision))
    train = with_gradients(function)
    actual = train(args, cotangents, **flags), jax.jit(function)(*args, **flags)
    errors = jax.tree.map(
        lambda a, b: np.linalg.norm(np.asarray(a, float) - b) / (np.linalg.norm(b) or 1),
        actual,
        (expected, expected[0]),
    )
    assert np.max(jax.tree.leaves(errors)) < TOLERANCES[mode], errors
    assert_same(train(args, cotangents, **flags), actual[0])


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(n, marks=[pytest.mark.full] * (n >= (16 if HAS_GPU else 4)))
        for n in range(48 if HAS_GPU else 32)
    ],
)
def test_any_plan(seed):
    check_a_random_case(seed)


@pytest.mark.parametrize("kind", FUSED_KINDS)
@pytest.mark.parametrize("size", [1e-30, 1e-6, 1e6])
def test_recurrent_weights_of_any_size(kind, size):
    params, x, state = problem(kind, 1, 3, 4, 19)
    params["l0"]["recurrent_kernel"] *= np.float32(size)
    state = jax.tree.map(lambda leaf: leaf / np.float32(max(size, 1)), state)
    assert_conforms(kind, ON_GPU, (params, x, state), tolerance=2e-5)


@pytest.mark.parametrize("kind", FUSED_KINDS)
def test_a_huge_first_state_costs_no_precision_after_a_reset(kind):
    params, x, state = problem(kind, 6, 3, 4, 19)
    resets = np.zeros((6, 3), bool)
    resets[2] = True
    huge = jax.tree.map(lambda leaf: leaf * np.float32(1e20), state)
    y, _ = sequence_function(kind, ON_GPU)(params, x, huge, resets=resets)
    assert_close(y[2:], oracle.run(kind, params, x[2:])[0])


def test_a_huge_first_h_costs_an_lstms_later_steps_no_precision():
    params, x, (h, c) = problem("lstm", 6, 3, 4, 19)
    args = params, x, (h * np.float32(1e20), c)
    assert_close(sequence_function("lstm", ON_GPU)(*args), oracle.run("lstm", *args))


def test_an_infinite_recurrent_weight_spoils_no_other_unit():
    params, x, state = args = problem("gru", 1, 3, 4, 19)
    params["l0"]["recurrent_kernel"] *= 20
    expected, _ = oracle.run("gru", *args)
    params["l0"]["recurrent_kernel"][0, 0] = np.inf
    y, _ = sequence_function("gru", ON_GPU)(params, x, state)
    assert_close(y[..., 1:], expected[..., 1:], 1e-4)


@pytest.mark.parametrize("mapped", ["params", "x", "both"])
def test_a_vmap_is_one_launch_for_each_pass(mapped):
    members = [problem("lstm", bidirectional=True, seed=seed)[:2] for seed in range(3)]
    axes = {"params": (0, None), "x": (None, 0), "both": (0, 0)}[mapped]
    args = [(members[0] if axis is None else stack(members))[n] for n, axis in enumerate(axes)]
    function = jax.vmap(sequence_function("lstm", ON_GPU), axes)
    text = jax.jit(jax.grad(lambda *a: function(*a)[0].sum())).lower(*args).as_text()
    assert text.count("custom_call @jseq_launch") == 2
    assert "stablehlo.while" not in text


def test_a_default_precision_set_inside_jit_is_honoured():
    args = problem("lstm", hidden=19)

    @jax.jit
    def function(*args):
        with jax.default_matmul_precision("highest"):
            return sequence_function("lstm", ON_GPU)(*args)

    with jax.default_matmul_precision("default"):
        assert_close(function(*args), oracle.run("lstm", *args), 2e-6)
