"""`reset_state`: what each episode starts from, and its gradient."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from harness import (
    assert_close,
    assert_same,
    cotangents_for,
    kernels_called,
    kernels_in,
    problem,
    random_flags,
    random_like,
    sequence_function,
    stack,
)
from implementations import CPU, DEFINITION, GPU, SCAN, marked

import jseq

full = pytest.mark.full
SERVING = [DEFINITION, SCAN, marked(CPU, pytest.mark.kernel)]


def with_reset_state(kind, *sizes, seed=0, **structure):
    """Random `(params, x, state, reset_state)`."""
    params, x, state = problem(kind, *sizes, seed=seed, **structure)
    rng = np.random.default_rng([seed, 4])
    return params, x, state, random_like(rng, oracle.zero_state(kind, params, ()))


def positional(function, **options):
    return lambda params, x, state, first, **flags: function(
        params, x, state, reset_state=first, **options, **flags
    )


def assert_gradients(gradients, expected, args, cotangents):
    """Each argument's gradient, along a random direction, is the slope of `expected`."""
    for n, gradient in enumerate(oracle.widen(gradients)):
        direction = list(jax.tree.map(np.zeros_like, args))
        direction[n] = random_like(np.random.default_rng(n), args[n])
        slope = oracle.dot(oracle.derivative(expected, args, tuple(direction)), cotangents)
        margin = 1e-5 * np.sqrt(1 + oracle.dot(gradient, gradient))
        assert oracle.dot(gradient, direction[n]) == pytest.approx(slope, abs=margin), n


def assert_follows_the_oracle(function, kind, args, **options):
    @jax.jit
    def run(args, cotangents, flags):
        outputs, pull_back = jax.vjp(partial(positional(function, **options), **flags), *args)
        return outputs, pull_back(cotangents)

    for seed in range(4):
        flags = random_flags(args[1], seed)
        flags["resets"][seed] = True
        flags["mask"][:, 0] &= bool(seed)
        expected = positional(partial(oracle.run, kind), **options, **flags)
        cotangents = cotangents_for(expected(*args), seed)
        padded = np.where(flags["mask"][..., None], args[1], np.float32(np.nan))
        outputs, gradients = run((args[0], padded, *args[2:]), cotangents, flags)
        assert_close(outputs, expected(*args))
        assert_gradients(gradients, expected, args, cotangents)


@pytest.mark.parametrize("implementation", SERVING)
@pytest.mark.parametrize(
    "kind, pass_state, structure",
    [
        ("lstm", True, {"bidirectional": True}),
        pytest.param("gru", False, {"layers": 2, "bidirectional": True}, marks=full),
        pytest.param("gru", True, {"batch": (2, 65)}, marks=full),
    ],
)
def test_values_and_gradients(kind, pass_state, structure, implementation):
    params, x, state, first = with_reset_state(kind, **structure)
    args = params, x, state if pass_state else None, first
    assert_follows_the_oracle(sequence_function(kind, implementation), kind, args)


@pytest.mark.parametrize(
    "function, kind, structure, options",
    [
        (partial(jseq.unroll, jseq.gru_step), "gru", {"layers": 2}, {"reverse": True}),
        pytest.param(jseq.lstm, "lstm", {"projection": 3, "peepholes": True}, {}, marks=full),
        pytest.param(jseq.rnn, "rnn", {}, {}, marks=full),
    ],
)
def test_other_cells_start_from_it_when_given_no_state(function, kind, structure, options):
    params, x, _, first = with_reset_state(kind, **structure)
    assert_follows_the_oracle(function, kind, (params, x, None, first), **options)


@pytest.mark.parametrize("implementation", [marked(DEFINITION, full), CPU])
def test_forward_mode_second_order_and_vmap(implementation):
    params, x, state, first = with_reset_state("gru", 4, 3, 2, 3)
    flags, other = random_flags(x) | {"reverse": True}, first[:, ::-1]
    flags["resets"][2] = True

    def run(first, x=x):
        return sequence_function("gru", implementation)(
            params, x, state, reset_state=first, **flags
        )

    def expected(first, x=x):
        return oracle.run("gru", params, x, state, reset_state=first, **flags)

    def gradient(first, x=x):
        return jax.grad(lambda first: run(first, x)[0].sum())(first)

    def expected_gradient(first, x=x):
        directions = np.eye(3)[:, None]
        slopes = [oracle.derivative(partial(expected, x=x), (first,), (d,)) for d in directions]
        return np.array([[y.sum() for y, _ in slopes]])

    @jax.jit
    def transformed(first, firsts, xs):
        return {
            "jvp": jax.jvp(run, (first,), (other,))[1],
            "vmap": jax.vmap(run)(firsts),
            "per example": jax.vmap(gradient, (None, 0))(first, xs),
            "grad of vmap": jax.grad(lambda f: jax.vmap(run, (None, 0))(f, xs)[0].sum())(first),
            "curvature": jax.jvp(gradient, (first,), (other,))[1],
        }

    each = stack([expected_gradient(first, one) for one in (x, -x)])
    above, below = (expected_gradient(first + step * oracle.widen(other)) for step in (1e-5, -1e-5))
    assert_close(
        transformed(first, stack([first, other]), stack([x, -x])),
        {
            "jvp": oracle.derivative(expected, (first,), (other,)),
            "vmap": stack([expected(first), expected(other)]),
            "per example": each,
            "grad of vmap": each.sum(0),
            "curvature": (above - below) / 2e-5,
        },
    )


@pytest.mark.parametrize("implementation", [marked(DEFINITION, full), marked(SCAN, full), CPU])
def test_a_masked_flag_does_not_read_it(implementation):
    params, x, state, first = with_reset_state("lstm")
    mask = random_flags(x)["mask"]

    @jax.jit
    @partial(jax.grad, argnums=(0, 1))
    def gradients(params, first):
        run = sequence_function("lstm", implementation, mask=mask, resets=~mask)
        return run(params, x, state, reset_state=first)[0].sum()

    d_params, d_first = gradients(params, jax.tree.map(lambda a: a * np.float32(np.nan), first))
    assert_same((d_params, d_first), gradients(params, first))
    assert not np.any(d_first)


def test_it_is_carried_in_full_precision():
    params, x, _, first = with_reset_state("lstm")
    # Not bfloat16, whose products may round `h`.
    params, x, first = jax.tree.map(lambda a: a.astype(np.float16), (params, x, first))
    options = {"resets": random_flags(x)["resets"], "reset_state": first}
    y, final = jseq.lstm(params, x, **options)
    assert (y.dtype, final[1].dtype) == (np.float16, np.float32)
    assert_close(final, oracle.run("lstm", params, x, **options)[1])
    unrolled = jax.eval_shape(partial(jseq.unroll, jseq.lstm_step, **options), params, x)
    assert unrolled[1][1].dtype == np.float32


@pytest.mark.parametrize("steps, batch", [(0, 3), pytest.param(5, 0, marks=full)])
def test_empty_input(steps, batch):
    params, x, _, first = with_reset_state("gru", steps, batch)
    flags = {"resets": np.ones((steps, batch), bool)}
    (_, h), pull_back = jax.vjp(
        lambda first: jseq.gru(params, x, reset_state=first, **flags), first
    )
    assert_same(h, first[:, None].repeat(batch, 1))
    assert_close(pull_back((np.ones((steps, batch, 6), "f4"), h))[0], batch * first)


def test_a_masked_step_of_a_singular_cell_sees_it_and_not_zeros():
    def total(w, first):
        flags = {"mask": np.array([[0], [1], [0]]), "resets": np.array([[0], [1], [0]])}
        x, state = np.ones((3, 1, 1)), np.zeros((1, 1, 1))

        def step(cell, x, h):
            return (cell["w"] * jnp.log(h),) * 2

        return jseq.unroll(step, {"l0": {"w": w}}, x, state, reset_state=first, **flags)[0].sum()

    gradients = jax.jit(jax.grad(total, (0, 1)))(3.0, np.full((1, 1), 2, "f4"))
    assert_close(gradients, (np.log(2), np.array([[1.5]])))


@pytest.mark.parametrize("style", [pytest.param(jax.random.key, marks=full), jax.random.PRNGKey])
def test_keys_and_integers_are_replaced_and_none_is_the_default(style):
    def advanced(key):
        return jax.vmap(jax.random.fold_in, (0, None))(key, 1)

    def step(_, x, state):
        return x, (advanced(state[0]), advanced(state[1]), state[2] + 1, state[3] + 1)

    old, new, counts = style(0)[None], style(1)[None], np.array([[5]])
    x, flags = np.ones((3, 1, 1), "f4"), {"resets": [[0], [1], [0]], "lengths": [2]}
    state, first = (old[None], old[None], counts, counts), (new, None, np.array([20], "i1"), None)
    _, final = jseq.unroll(step, {"l0": {}}, x, state, reset_state=first, **flags)
    assert (final[0][0] == advanced(new)).all() and (final[1][0] == advanced(advanced(old))).all()
    assert (final[2].item(), final[3].item()) == (21, 1)


@pytest.mark.parametrize("implementation", [GPU])
def test_the_gpu_kernel_refuses_it(implementation):
    params, x, state, first = with_reset_state("gru")
    with pytest.raises(NotImplementedError, match="reset_state"):
        sequence_function("gru", implementation)(
            params, x, state, reset_state=first, **random_flags(x)
        )


@pytest.mark.cpu
def test_the_default_runs_it_on_the_kernel_and_exports_without():
    args = with_reset_state("lstm")
    run = positional(jseq.lstm, **random_flags(args[1]))
    gradient = jax.grad(lambda *args: run(*args)[0].sum(), 3)
    assert kernels_called(gradient, *args) == {"forward", "backward"}
    assert not kernels_in(jax.export.export(jax.jit(gradient))(*args).mlir_module())
