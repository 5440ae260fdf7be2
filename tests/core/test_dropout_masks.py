"""Dropout. The masks are recovered by trying every possible one on the oracle."""

from functools import partial
from itertools import product

import jax
import numpy as np
import oracle
import pytest
from harness import (
    FUSED_KINDS,
    KINDS,
    assert_close,
    assert_same,
    cotangents_for,
    problem,
    random_flags,
    sequence_function,
    with_gradients,
)
from implementations import KERNELS, MAIN_IMPLEMENTATIONS

import jseq

RATE, WIDTH, ROWS = 0.25, 3, 64
CANDIDATES = np.array(list(product([0, 1], repeat=WIDTH)))


def masks_behind(y, run_with):
    """For each row of `y`, the mask under which the oracle gives that row. There must be one."""
    errors = [np.abs(run_with(keep / (1 - RATE)) - y).max((0, 2)) for keep in CANDIDATES]
    assert np.min(errors, 0).max() < 1e-5
    masks = CANDIDATES[np.argmin(errors, 0)]
    assert masks.mean() == pytest.approx(1 - RATE, abs=0.13)  # Four standard deviations.
    return masks


@pytest.mark.parametrize("implementation", MAIN_IMPLEMENTATIONS)
@pytest.mark.parametrize("kind", FUSED_KINDS)
def test_dropout_acts_between_layers_only(kind, implementation):
    params, x, _ = problem(kind, 1, ROWS, 4, WIDTH, layers=2)
    run = jax.jit(sequence_function(kind, implementation, dropout=RATE))
    below, below_state = oracle.run(kind, {"l0": params["l0"]}, x)

    def masks(seed):
        y, state = run(params, x, key=jax.random.key(seed))
        assert_close(jax.tree.map(lambda leaf: np.asarray(leaf)[:1], state), below_state)
        return masks_behind(y, lambda keep: oracle.run(kind, {"l0": params["l1"]}, keep * below)[0])

    assert (masks(0) == masks(0)).all()
    assert (masks(0) != masks(1)).any()


def test_dropout_draws_afresh_for_each_layer_and_time():
    copy = {"kernel": np.eye(8, dtype="f4"), "recurrent_kernel": np.zeros((8, 8), "f4")}
    params, x = dict.fromkeys(["l0", "l1", "l2"], copy), np.ones((50, 20, 8), "f4")
    y, _ = jseq.rnn(params, x, activation=jax.nn.relu, dropout=0.5, key=jax.random.key(0))
    assert set(np.unique(y)) == {0, 4}
    assert np.mean(y > 0) == pytest.approx(0.25, abs=0.02)
    assert np.mean(y[1:] * y[:-1] > 0) == pytest.approx(0.25**2, abs=0.02)


@pytest.mark.parametrize(
    "kind, options", [("lstm", {}), ("gru", {}), ("gru", {"reset_after": False}), ("rnn", {})]
)
@pytest.mark.quick(2)
def test_recurrent_dropout_keeps_one_mask_per_row_and_cell_across_resets(kind, options):
    params, x, state = problem(kind, 5, ROWS, 4, WIDTH, bidirectional=True)
    resets = np.broadcast_to(np.arange(5)[:, None] == 2, (5, ROWS))
    run = sequence_function(kind, recurrent_dropout=RATE, resets=resets, **options)
    y, _ = run(params, x, state, key=jax.random.key(0))
    expected = {
        tuple(keep): oracle.run(kind, params, x, state, resets=resets, keep=keep, **options)[0]
        for keep in CANDIDATES / (1 - RATE)
    }
    forward, backward = (
        masks_behind(y[..., half], lambda keep, half=half: expected[tuple(keep)][..., half])
        for half in (slice(WIDTH), slice(WIDTH, None))
    )
    assert (forward != backward).any()
    assert not np.allclose(run(params, x, state, key=jax.random.key(1))[0], y)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("kind", FUSED_KINDS)
@pytest.mark.quick(1)
def test_one_key_gives_the_same_masks_on_every_implementation(kind, kernel):
    args = problem(kind, layers=2, bidirectional=True)
    cotangents = cotangents_for(oracle.run(kind, *args))
    traced = random_flags(args[1]) | {"key": jax.random.key(3)}
    native, scan = (
        with_gradients(sequence_function(kind, name, dropout=0.4))(args, cotangents, **traced)
        for name in (kernel, "xla")
    )
    assert_close(native, scan)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.quick(1)
def test_unroll_of_a_built_in_step_equals_its_sequence_function(kind):
    params, x, state = problem(kind, layers=2, bidirectional=True)
    x = x.swapaxes(0, 1)
    options = {"batch_first": True, "dropout": 0.4, "key": jax.random.key(3), "lengths": [5, 0, 3]}
    options |= random_flags(x)
    unrolled = jseq.unroll(getattr(jseq, f"{kind}_step"), params, x, state, **options)
    assert_close(unrolled, getattr(jseq, kind)(params, x, state, **options))


def test_both_dropouts_with_an_old_style_key_and_nan_padding():
    params, x, state = args = problem("lstm", layers=2)
    mask = random_flags(x)["mask"]
    cotangents = cotangents_for(oracle.run("lstm", *args))
    function = partial(jseq.lstm, dropout=0.3, recurrent_dropout=0.3, mask=mask)
    run = partial(with_gradients(function), key=jax.random.PRNGKey(0))
    padded = np.where(mask[..., None], x, np.float32(np.nan))
    assert_same(run((params, padded, state), cotangents), run(args, cotangents))


@pytest.mark.parametrize(
    "function, names",
    [
        (jseq.gru, ["dropout"]),
        pytest.param(jseq.gru, ["dropout", "recurrent_dropout"], marks=pytest.mark.full),
        pytest.param(partial(jseq.unroll, jseq.gru_step), ["dropout"], marks=pytest.mark.full),
    ],
)
def test_a_sweep_over_rates_is_one_vmap(function, names):
    params, x, state = problem("gru", layers=2)

    @partial(jax.grad, has_aux=True)
    def run(params, rate):
        y, _ = function(params, x, state, key=jax.random.key(0), **dict.fromkeys(names, rate))
        return y.sum(), y

    # Those outside 0..1 are clamped.
    rates = np.array([0.3, 0, -1, 1, 2], "f4")
    swept = jax.jit(jax.vmap(run, (None, 0)))(params, rates)
    some, none, negative, every, too_many = (
        jax.tree.map(lambda a, n=n: np.asarray(a)[n], swept) for n in range(5)
    )
    assert_close(some, jax.jit(run, static_argnums=1)(params, 0.3))
    assert_close(none[1], oracle.run("gru", params, x, state)[0])
    assert_same((negative, too_many), (none, every))


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.full)])
def test_a_key_gives_the_masks_that_it_always_has(dtype):
    """A run that is resumed or repeated depends on how masks are drawn from the key."""
    eye, key = np.eye(8, dtype=dtype), jax.random.key(5)
    params = {name: {"kernel": eye, "recurrent_kernel": eye} for name in ("l0", "l1")}
    x, state = np.ones((1, 50, 8), dtype), np.full((2, 50, 8), 2, dtype)

    def scaled_mask(stream, layer):
        stream_key = jax.random.fold_in(jax.random.fold_in(key, stream), layer)
        return 2 * np.asarray(jax.random.bernoulli(stream_key, np.float32(0.5), x.shape))

    expected = (1 + 2 * scaled_mask(1, 0)) * scaled_mask(0, 1) + 2 * scaled_mask(1, 1)
    run = partial(jseq.rnn, params, x, state, activation=jax.nn.relu, key=key)
    for function in (run, jax.jit(run)):
        assert_same(function(dropout=0.5, recurrent_dropout=0.5)[0], expected.astype(dtype))


def test_a_key_alone_drops_nothing():
    args = problem("lstm", layers=2)
    assert_close(jseq.lstm(*args, key=jax.random.key(0)), oracle.run("lstm", *args))


@pytest.mark.parametrize("kind", KINDS)
def test_dropout_on_one_layer_warns_and_drops_nothing(kind):
    args = problem(kind)
    with pytest.warns(UserWarning, match="dropout"):
        outputs = getattr(jseq, kind)(*args, dropout=0.5, key=jax.random.key(0))
    assert_close(outputs, oracle.run(kind, *args))
