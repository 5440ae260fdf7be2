"""Random cells on the kernel's interpreter, against the scan in float64."""

import jax
import numpy as np
import pytest
from harness import assert_close, cotangents_for, normal, random_like, sampled, with_gradients
from random_steps import random_cell

import jseq


def random_call(seed):
    """`run(params, x, state, reset_state, **options)`, its arguments, and its flags."""
    rng = np.random.default_rng([seed, 2])
    steps, rows = rng.choice([1, 2, 5, 9, 40]), rng.choice([1, 2, 3, 8, 21])
    step, shapes, x_widths, state_widths = random_cell(seed, rows)
    names, reverse = ["l0", "l0_reverse"][: rng.integers(1, 3)], rng.random() < 0.4
    params = {
        name: {
            k: normal(rng, *shape) * 0.8 * max((1, *shape)) ** -0.5 for k, shape in shapes.items()
        }
        for name in names
    }
    x = [normal(rng, steps, rows, width) for width in x_widths]
    state = [normal(rng, len(names), rows, width) for width in state_widths]
    reset_state = random_like(rng, [a[:, 0] for a in state]) if rng.random() < 0.5 else None
    odds = {"mask": 0.75, "resets": 0.2}
    flags = {k: rng.random((steps, rows)) < odds[k] for k in odds if rng.random() < 0.7}
    if "mask" in flags:
        x = [np.where(flags["mask"][..., None], a, np.float32(np.nan)) for a in x]

    def joined_step(cell, x, state):
        y, state = step(cell, jax.numpy.split(x, np.cumsum(x_widths)[:-1], -1), state)
        return jax.numpy.concatenate(y, -1), state

    def run(params, x, state, reset_state, **options):
        if len(names) == 1:
            return jseq.unroll(
                step, params, x, state, reset_state=reset_state, reverse=reverse, **options
            )
        x = jax.numpy.concatenate(x, -1)
        return jseq.unroll(joined_step, params, x, state, reset_state=reset_state, **options)

    return run, (params, x, state, reset_state), flags


def check(seed):
    run, args, flags = random_call(seed)

    def on(implementation):
        return lambda *args, **flags: run(*args, implementation=implementation, **flags)

    inferred = jax.jit(on("native"))(*args, **flags)
    cotangents = cotangents_for(inferred, seed)
    trained = with_gradients(on("native"))(args, cotangents, **flags)
    with jax.enable_x64():
        wide = jax.tree.map(lambda a: np.asarray(a, np.float64), (args, cotangents))
        expected = with_gradients(on("xla"))(*wide, **flags)
    assert_close(inferred, expected[0], 1e-4)
    assert_close(trained, expected, 1e-4)


@pytest.mark.cpu
@pytest.mark.parametrize("seed", sampled(range(40), 5, pytest.mark.kernel))
def test_values_and_gradients(seed):
    check(seed)
