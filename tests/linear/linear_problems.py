"""Random linear recurrences, their float64 oracle, and both forms of jseq's on any device."""

import functools

import jax
import numpy as np
import oracle

import jseq

FORMS = ["sequential", "parallel"]


def problem(steps=9, batch=(4,), width=3, *, dtype=np.float32, constant=False, seed=0):
    """`(a, b, state, reset_state)`. Some of `a` is zero, some negative and some above 1."""
    rng = np.random.default_rng(seed)
    shape = (steps, *batch, width)
    shapes = (width,) if constant else shape, shape, shape[1:], (width,)
    a, *others = (draw(rng, shape, dtype) for shape in shapes)
    a.flat[2::7] = 0
    return a, *others


def draw(rng, shape, dtype):
    real, imaginary = rng.uniform(-1.2, 1.2, (2, *shape))
    return (real + 0.6j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)


def cotangents_for(outputs, dtype):
    return tuple(draw(np.random.default_rng(n), a.shape, dtype) for n, a in enumerate(outputs))


def _episodes(shape, lengths=None, mask=None, resets=None, reverse=False):
    """Each row's episodes in the order in which they run, as `(row, is first, is last, times)`."""
    real = np.ones(shape, bool) if mask is None else np.array(mask)
    opens = np.zeros(shape, bool) if resets is None else resets
    for row in np.ndindex(shape[1:]):
        column = (slice(None if lengths is None else lengths[row]), *row)
        found = oracle.episodes(real[column], opens[column], reverse)
        for number, times in enumerate(found):
            yield row, number == 0, number == len(found) - 1, times


def run(a, b, state, reset_state, **flags):
    """Each episode apart, one step at a time."""
    a, b, state, reset_state = oracle.widen((a, b, state, reset_state))
    a, reset_state = np.broadcast_to(a, b.shape), 0 if reset_state is None else reset_state
    y = np.zeros(b.shape, np.result_type(a, b, reset_state, 0 if state is None else state))
    final = np.zeros(b.shape[1:], y.dtype)
    for row, is_first, _, times in _episodes(b.shape[:-1], **flags):
        h = state[row] if is_first and state is not None else reset_state
        for t in times:
            h = y[t, *row] = a[t, *row] * h + b[t, *row]
        final[row] = h
    return y, final


def gradients(args, cotangents, **flags):
    """Backpropagation through each episode. As in JAX, nothing is conjugated."""
    (a, b, state, reset_state), (dy, dfinal) = oracle.widen((args, cotangents))
    y, _ = run(*args, **flags)
    da, db, dstate, dreset = (np.zeros_like(like) for like in (y, y, y[0], y[0]))
    factors = np.broadcast_to(a, b.shape)
    for row, is_first, is_last, times in _episodes(b.shape[:-1], **flags):
        passed = is_first and state is not None
        start = state[row] if passed else 0 if reset_state is None else reset_state
        seen, dh = [start, *(y[t, *row] for t in times)], dfinal[row] if is_last else 0
        for t, before in reversed(list(zip(times, seen, strict=False))):
            db[t, *row] = dh = dh + dy[t, *row]
            da[t, *row], dh = dh * before, dh * factors[t, *row]
        (dstate if passed else dreset)[row] += dh

    def like(arg, grad):
        if arg is not None:
            grad = grad.sum(tuple(range(grad.ndim - arg.ndim)))
            return grad if np.iscomplexobj(arg) else grad.real

    return tuple(map(like, (a, b, state, reset_state), (da, db, dstate, dreset)))


def recurrence(a, b, state, reset_state, **options):
    return jseq.linear_recurrence(a, b, state, reset_state=reset_state, **options)


def training(args, cotangents, flags, **options):
    outputs, pull_back = jax.vjp(functools.partial(recurrence, **flags, **options), *args)
    return outputs, pull_back(cotangents)


def in_form(form, function, *types):
    """`function` as it is lowered for the CPU or for a GPU, to run on whichever device is here."""
    platform = {"sequential": "cpu", "parallel": "cuda"}[form]
    anywhere = [jax.export.DisabledSafetyCheck.platform()]
    export = jax.export.export(jax.jit(function), platforms=[platform], disabled_checks=anywhere)
    return export(*types).call if types else lambda *args: export(*args).call(*args)


def assert_near(actual, expected, tolerance=1e-5):
    """Within `tolerance` of each array's largest value, and not finite in the same places."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for got, wanted in zip(*map(jax.tree.leaves, oracle.widen((actual, expected))), strict=True):
        finite = np.isfinite(wanted)
        np.testing.assert_array_equal(np.isfinite(got), finite, strict=True)
        scale = np.abs(wanted[finite]).max(initial=1)
        np.testing.assert_allclose(got[finite], wanted[finite], rtol=0, atol=tolerance * scale)


def assert_conforms(form, args, flags, reverse=False, tolerance=1e-5):
    """Values and all gradients are the oracle's. Returns them."""
    with np.errstate(invalid="ignore"):
        outputs = run(*args, **flags, reverse=reverse)
        cotangents = cotangents_for(outputs, np.result_type(*jax.tree.leaves(args)))
        expected = outputs, gradients(args, cotangents, **flags, reverse=reverse)
    results = in_form(form, functools.partial(training, reverse=reverse))(args, cotangents, flags)
    assert_near(results, expected, tolerance)
    return results
