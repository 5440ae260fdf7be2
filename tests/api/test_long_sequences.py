"""Training on sequences too long for memory, and accuracy over many steps."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from harness import (
    FUSED_KINDS,
    assert_close,
    problem,
    random_flags,
    sequence_function,
    with_gradients,
)
from implementations import MAIN_IMPLEMENTATIONS

both_kinds = pytest.mark.parametrize("kind", FUSED_KINDS)
every_implementation = pytest.mark.parametrize("implementation", MAIN_IMPLEMENTATIONS)


def chunked_gradient(function, chunk, *, truncate=False):
    """The gradient of `sum(y**2)`, one chunk of time after another under `jax.checkpoint`."""

    def loss(params, x, state, flags):
        @jax.checkpoint
        def run_chunk(state, inputs):
            state = jax.lax.stop_gradient(state) if truncate else state
            y, state = function(params, inputs[0], state, **inputs[1])
            return state, jnp.sum(y**2)

        chunks = jax.tree.map(lambda a: a.reshape(-1, chunk, *a.shape[1:]), (x, flags))
        return jax.lax.scan(run_chunk, state, chunks)[1].sum()

    return jax.jit(jax.grad(loss))


def exact_gradient(kind, params, x, state, **flags):
    y, final = oracle.run(kind, params, x, state, **flags)
    cotangents = 2 * y, jax.tree.map(np.zeros_like, final)
    return oracle.gradients(kind, params, x, state, cotangents, **flags)[0], (y, final)


@both_kinds
@every_implementation
@pytest.mark.quick(2)
def test_checkpointed_chunks_give_the_whole_gradient(kind, implementation):
    args = problem(kind, 12, layers=2)
    flags = random_flags(args[1])
    gradient = chunked_gradient(sequence_function(kind, implementation), 4)(*args, flags)
    assert_close(gradient, exact_gradient(kind, *args, **flags)[0])


@both_kinds
@every_implementation
@pytest.mark.quick(2)
def test_truncated_backpropagation_sums_the_chunks_own_gradients(kind, implementation):
    params, x, state = args = problem(kind, 12)
    parts = []
    for chunk in np.split(x, 3):
        part, (_, state) = exact_gradient(kind, params, chunk, state)
        parts.append(part)
    gradient = chunked_gradient(sequence_function(kind, implementation), 4, truncate=True)(
        *args, {}
    )
    assert_close(gradient, jax.tree.map(lambda *leaves: sum(leaves), *parts))


@every_implementation
@pytest.mark.quick(1)
def test_memory_is_linear_in_length_and_chunks_cut_it(implementation):
    function = sequence_function("lstm", implementation)
    whole = jax.jit(jax.grad(lambda *args: jnp.sum(function(*args[:3])[0] ** 2)))

    def scratch(gradient, steps):
        compiled = gradient.lower(*problem("lstm", steps, 1, 2, 64), {}).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    at_100_000 = scratch(whole, 100_000)
    assert at_100_000 < 10.5 * scratch(whole, 10_000)
    assert scratch(chunked_gradient(function, 1000), 100_000) < at_100_000 / 20


@cache
def ten_thousand_steps(kind):
    args = problem(kind, 10_000, 1, 8, 32)
    gradient, (y, _) = exact_gradient(kind, *args)
    return args, y, gradient


def errors_at_ten_thousand_steps(kind, run):
    """The root-mean-square errors of y and of each weight's gradient, relative to their size."""
    args, *exact = ten_thousand_steps(kind)
    errors = jax.tree.map(
        lambda got, wanted: np.linalg.norm(np.asarray(got) - wanted) / np.linalg.norm(wanted),
        list(run(*args)),
        exact,
    )
    return np.array(jax.tree.leaves(errors))


def run_jseq(kind, implementation):
    def loss(*args):
        y, _ = sequence_function(kind, implementation)(*args)
        return jnp.sum(y**2), y

    return lambda *args: jax.jit(jax.grad(loss, has_aux=True))(*args)[::-1]


@both_kinds
@every_implementation
@pytest.mark.quick(2)
def test_error_stays_small_over_ten_thousand_steps(kind, implementation):
    y_error, *gradient_errors = errors_at_ten_thousand_steps(kind, run_jseq(kind, implementation))
    assert y_error < 1e-6
    assert max(gradient_errors) < 1e-5


@pytest.mark.cpu
@both_kinds
def test_error_is_at_most_twice_pytorchs(kind):
    torch = pytest.importorskip("torch")

    def run_torch(params, x, state):
        cell, module = params["l0"], getattr(torch.nn, kind.upper())(8, 32)
        recurrent_bias = np.zeros_like(cell["bias"])
        recurrent_bias[-32:] = cell.get("candidate_bias", 0)
        values = cell["kernel"].T, cell["recurrent_kernel"].T, cell["bias"], recurrent_bias
        module.load_state_dict(
            dict(zip(module.state_dict(), map(torch.tensor, values), strict=True))
        )
        y, _ = module(torch.tensor(x), jax.tree.map(torch.tensor, state))
        y.square().sum().backward()
        kernel, recurrent_kernel, bias, recurrent_bias = (
            p.grad.numpy() for p in module.parameters()
        )
        gradient = {"kernel": kernel.T, "recurrent_kernel": recurrent_kernel.T, "bias": bias}
        gradient["candidate_bias"] = recurrent_bias[-32:]
        return y.detach().numpy(), {"l0": {leaf: gradient[leaf] for leaf in cell}}

    ours = errors_at_ten_thousand_steps(kind, run_jseq(kind, "native"))
    theirs = errors_at_ten_thousand_steps(kind, run_torch)
    np.testing.assert_array_less(ours, np.maximum(2 * theirs, np.finfo(np.float32).eps))


@both_kinds
@pytest.mark.kernel
def test_vanishing_gradients_skip_the_slow_subnormal_range(kind):
    _, _, state = args = problem(kind, 1000, 2, 8, 32)
    cotangents = np.zeros((1000, 2, 32), "f4"), state
    _, (_, dx, _) = with_gradients(sequence_function(kind, "native"))(args, cotangents)
    assert_close(dx, oracle.gradients(kind, *args, cotangents)[1])
    sizes = np.abs(np.asarray(dx))
    assert 0 < sizes[sizes > 0].min() < 1e-25
    assert sizes[sizes > 0].min() >= np.finfo(np.float32).tiny
