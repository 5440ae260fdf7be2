import functools
import re

import jax
import long_sequences as example
import numpy as np
import optax
import oracle
import pytest

T, B, H, CHUNK = 23, 2, 6, 10  # the last chunk is partly padding
assert_close = functools.partial(np.testing.assert_allclose, atol=1e-5)


def model_shapes(hidden_size):
    return jax.eval_shape(lambda: example.init_model(jax.random.key(0), hidden_size))


@pytest.fixture
def problem():
    rng = np.random.default_rng(0)
    params, x, targets = jax.tree.map(
        lambda a: rng.uniform(-0.8, 0.8, a.shape).astype(np.float32),
        (model_shapes(H), np.empty((T, B, 1)), np.empty((T, B))),
    )
    return params, example.Sequences(x, targets, np.arange(T)[:, None] < [T, 14])


def numpy_gradient(params, state, data):
    """The mean squared error, its gradient through `data` alone, and the last state."""
    y, last = oracle.run("lstm", params["lstm"], data.x, state, mask=data.mask)
    errors = (y @ params["head"] - data.targets) * data.mask
    derrors = 2 * errors[..., None] / data.mask.sum()
    cotangents = derrors * params["head"], jax.tree.map(np.zeros_like, last)
    dlstm, _, _ = oracle.gradients(
        "lstm", params["lstm"], data.x, state, cotangents, mask=data.mask
    )
    grads = {"lstm": dlstm, "head": (derrors * y).sum(axis=(0, 1))}
    return (errors**2).sum() / data.mask.sum(), grads, last


def test_checkpointed_chunks_give_the_gradient_of_the_whole(problem):
    params, data = problem
    loss, grads, _ = numpy_gradient(params, (np.zeros((1, B, H)),) * 2, data)
    chunked = functools.partial(example.checkpointed_loss, chunk_size=CHUNK)
    jax.tree.map(assert_close, jax.jit(jax.value_and_grad(chunked))(params, data), (loss, grads))


def test_checkpointed_chunks_need_a_fraction_of_the_memory():
    data = jax.eval_shape(lambda: example.echo_task(jax.random.key(0), 100_000, 1))
    whole, chunked = (
        jax.jit(jax.grad(loss)).lower(model_shapes(128), data).compile().memory_analysis()
        for loss in (
            example.whole_loss,
            functools.partial(example.checkpointed_loss, chunk_size=500),
        )
    )
    assert chunked.temp_size_in_bytes < whole.temp_size_in_bytes / 20


def test_truncation_carries_the_state_and_cuts_the_gradient(problem):
    params, data = problem
    got = example.train_truncated(params, data, CHUNK, optax.sgd(0.5))
    state, losses = (np.zeros((1, B, H)),) * 2, []
    for start in range(0, T, CHUNK):
        chunk = example.Sequences(*(field[start : start + CHUNK] for field in data))
        loss, grads, state = numpy_gradient(params, state, chunk)
        params = jax.tree.map(lambda p, g: p - 0.5 * g, params, grads)
        losses.append(loss)
    jax.tree.map(assert_close, got, (params, np.array(losses)))


@pytest.mark.full
def test_the_script_learns_the_echo(capsys):
    example.main()
    printed = capsys.readouterr().out
    whole, chunked = map(float, re.findall(r"norm ([\d.]+)", printed))
    assert chunked == pytest.approx(whole, abs=2e-4)
    errors = [float(error) for error in re.findall(r"error ([\d.]+)", printed)]
    assert errors[-1] < 0.05 < errors[0]
