"""`linear_recurrence` against its oracle, in both forms: the laws, extreme values and dtypes."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import assert_same, random_flags, sampled
from linear_problems import (
    FORMS,
    assert_conforms,
    assert_near,
    cotangents_for,
    gradients,
    in_form,
    problem,
    recurrence,
    run,
    training,
)

import jseq

BOTH = (False, True)
# Every pair of a dtype, whether `a` is constant, and a direction.
KINDS = [
    (np.float32, False, False),
    (np.float32, True, True),
    (np.complex64, False, True),
    (np.complex64, True, False),
]
both_forms = pytest.mark.parametrize("form", FORMS)


def all_flags(b, seed=0):
    steps, *batch, _ = b.shape
    return random_flags(b, seed) | {"lengths": np.resize([steps, 0, steps - 1, steps], batch)}


@pytest.mark.parametrize(
    "form, dtype, constant, reverse",
    sampled([(form, *case) for form in FORMS for case in KINDS], 3),
)
def test_masks_and_resets_with_nan_in_the_padding(form, dtype, constant, reverse):
    a, b, state, reset_state = problem(7, (8,), dtype=dtype, constant=constant)
    flags = all_flags(b)
    padding = ~flags["mask"] | (np.arange(7)[:, None] >= flags["lengths"])
    b[padding] = np.inf
    if not constant:
        a[padding] = np.nan
    results = assert_conforms(form, (a, b, state, reset_state), flags, reverse)
    (y, final), (_, db, *_) = jax.device_get(results)
    assert not y[padding].any() and not db[padding].any()
    assert_same(final[1], state[1])


OPTIONS = [
    (1, (3,), "state resets"),
    (2, (), "reset_state"),
    (5, (2, 3), "reset_state resets"),
    (6, (3,), "lengths"),
    (19, (2,), ""),
]


@pytest.mark.parametrize("form, case", sampled(itertools.product(FORMS, OPTIONS), 3))
def test_each_argument_may_be_left_out(form, case):
    steps, batch, given = case[0], case[1], case[2].split()
    a, b, *states = problem(steps, batch)
    states = [
        s if n in given else None for n, s in zip(("state", "reset_state"), states, strict=True)
    ]
    flags = {name: value for name, value in all_flags(b).items() if name in given}
    assert_conforms(form, (a, b, *states), flags, reverse=steps % 2 == 0)


@pytest.mark.parametrize("form, reverse", sampled(itertools.product(FORMS, BOTH), 2))
@np.errstate(invalid="ignore")
def test_nan_and_infinity_come_through_but_cross_no_reset(form, reverse):
    a, b, state, reset_state = problem(6, (5,))
    resets = np.zeros((6, 5), bool)
    resets[[2, 4]] = True
    a[2, 0], a[3, 1], b[2, 2], b[3, 3], state[4] = np.nan, np.nan, np.inf, -np.inf, np.nan
    args = a, b, state, reset_state
    (y, _), _ = jax.device_get(assert_conforms(form, args, {"resets": resets}, reverse))
    assert np.isfinite(y[[0, 1, 4, 5], :4]).all() and not np.isfinite(y[2:4, :4]).all(0).any()
    from_zeros = in_form(form, functools.partial(recurrence, resets=resets, reverse=reverse))
    assert_near(from_zeros(*args[:3], None), run(*args[:3], None, resets=resets, reverse=reverse))


@both_forms
def test_a_nan_cotangent_stays_in_its_episode(form):
    args, resets = problem(4, ()), np.arange(4) == 2
    dy, dfinal = cotangents_for(run(*args), np.float32)
    dfinal[:] = np.nan
    _, grads = in_form(form, training)(args, (dy, dfinal), {"resets": resets})
    assert_near(grads, gradients(args, (dy, dfinal), resets=resets))
    assert np.isfinite(grads[2]).all()


@pytest.mark.parametrize(
    "form, dtype",
    [
        *((form, np.float32) for form in FORMS),
        *(pytest.param("parallel", t, marks=pytest.mark.full) for t in (np.complex64, np.float64)),
    ],
)
def test_products_of_a_may_leave_the_range_of_floats(form, dtype):
    big = 2.0 ** (jnp.finfo(dtype).maxexp // 2 - 4)
    up, down = [big] * 4, [1 / big] * 4
    columns = [
        (0, [-big] * 16),  # Nothing grows from zero.
        (1, [0, *[big] * 15]),
        (big**-2, up + down + up + down),
        (-(big**2), down + up + down + up),
        (big**-2, [big, big, -big, big, 0, *[big] * 11]),
        (3, [-2] * 16),
    ]
    state, a = (np.array(part, dtype).T for part in zip(*columns, strict=True))
    a *= 1j if dtype == np.complex64 else 1
    b = np.zeros_like(a)
    b[-1] = 1
    with jax.enable_x64(dtype == np.float64):
        y, _ = in_form(form, recurrence)(a, b, state, None)
    np.testing.assert_array_equal(y, run(a, b, state, None)[0].astype(dtype))


@pytest.mark.full
@both_forms
def test_long_sequences(form):
    a, b, *states = problem(1001, (2,), dtype=np.complex64)
    a = 0.99 * np.exp(1j * a.real).astype(np.complex64)
    assert_conforms(form, (a, b, *states), {})


def test_chunks_equal_the_whole_and_calls_repeat():
    a, b, state, reset_state = problem(6)
    flags, pieces, h = random_flags(b), [], state
    for part in (slice(0, 3), slice(3, 3), slice(3, 6)):
        some = {name: value[part] for name, value in flags.items()}
        y, h = recurrence(a[part], b[part], h, reset_state, **some)
        pieces.append(y)
    whole = functools.partial(recurrence, a, b, state, reset_state, **flags)
    assert_near((np.concatenate(pieces), h), whole())
    assert_same(whole(), whole())


@pytest.mark.parametrize("constant", BOTH)
def test_batch_first(constant):
    a, b, *states = args = problem(5, (2, 4), constant=constant)
    flags = all_flags(b)
    later = functools.partial(np.moveaxis, source=0, destination=2)
    moved = flags | {name: later(flags[name]) for name in ("mask", "resets")}
    got = recurrence(a if constant else later(a), later(b), *states, **moved, batch_first=True)
    y, final = run(*args, **flags)
    assert_near(got, (later(y), final))


@both_forms
@pytest.mark.parametrize("steps, rows", [(0, 2), (3, 0)])
def test_no_steps_or_no_rows(form, steps, rows):
    a, b, _, reset_state = problem(steps, (rows,))
    args = a, b, None, reset_state
    cotangents = np.ones_like(b), np.ones((rows, 3), np.float32)
    (y, final), grads = in_form(form, training)(args, cotangents, random_flags(b))
    assert y.shape == b.shape
    assert_near((final, grads[3]), (np.tile(reset_state, (rows, 1)), np.full(3, rows)))


@pytest.mark.parametrize(
    "form, dtype", sampled([("sequential", "bfloat16"), ("parallel", "float16")], 1)
)
def test_half_precision_is_carried_and_summed_in_float32(form, dtype):
    a, b = jnp.ones(1, dtype), jnp.full((8, 1), 1, dtype).at[0].set(4096)
    cotangents = jnp.zeros_like(b), jnp.ones(1)
    (y, final), (da, *_) = in_form(form, training)((a, b, None, None), cotangents, {})
    exact = 4096 + np.arange(8, dtype=np.float32)[:, None]
    assert_same((y, final, da), (exact.astype(dtype), exact[-1], exact[:-1].sum(0).astype(dtype)))


@pytest.mark.parametrize(
    "a, b, state, y, final",
    [
        ("bfloat16", "float16", None, "float32", "float32"),
        ("bfloat16", "bfloat16", "float32", "bfloat16", "float32"),
        ("float32", "float32", "bfloat16", "float32", "bfloat16"),
        ("complex64", "bfloat16", "float32", "complex64", "complex64"),
        ("float32", "float32", "complex64", "complex64", "complex64"),
        ("float64", "complex64", None, "complex128", "complex128"),
        ("complex64", "float32", "float64", "complex64", "complex128"),
    ],
)
def test_dtypes_whatever_jax_promotes(a, b, state, y, final):
    shapes = (3,), (4, 2, 3), (2, 3)
    types = [d and jax.ShapeDtypeStruct(s, d) for s, d in zip(shapes, (a, b, state), strict=True)]
    function = functools.partial(jseq.linear_recurrence, resets=np.eye(4, 2), lengths=[4, 1])
    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert [r.dtype for r in jax.eval_shape(function, *types)] == [y, final]
        jax.export.export(jax.jit(function), platforms=["cpu", "cuda"])(*types)


@pytest.mark.parametrize("form, real", sampled([("sequential", 1), ("parallel", 0)], 1))
def test_real_and_complex_mix(form, real):
    args = list(problem(4, dtype=np.complex64))
    args[real], args[3] = args[real].real, args[3].real
    assert_conforms(form, tuple(args), random_flags(args[1]))


@pytest.mark.full
@both_forms
def test_float64(form):
    args = problem(dtype=np.complex128)
    with jax.enable_x64():
        assert_conforms(form, args, all_flags(args[1]), tolerance=1e-13)


@pytest.mark.parametrize(
    "change, error, message",
    [
        ({"a": 0.9}, TypeError, "a must be a JAX or NumPy array, got 0.9"),
        ({"b": np.ones((5, 2, 3), int)}, TypeError, "b must be floating-point or complex"),
        ({"b": np.ones(3)}, ValueError, r"b must be \[T, \*batch, H\], got shape \(3,\)"),
        ({"a": np.ones((5, 2, 2))}, ValueError, r"broadcast to it.*\(5, 2, 2\)"),
        ({"a": np.ones((2, 3))}, ValueError, r"the rank of b.*got shape \(2, 3\)"),
        ({"state": np.ones(3)}, ValueError, r"state must be \[\*batch, H\] = \(2, 3\)"),
        ({"state": np.ones((1, 2, 3))}, ValueError, "no axis of layers"),
        ({"reset_state": np.ones((2, 3))}, ValueError, r"reset_state must be \[H\] = \(3,\)"),
        ({"mask": np.ones((2, 5), bool)}, ValueError, "mask must be.*batch_first=False"),
        ({"resets": np.full((5, 2), 2)}, ValueError, "resets must be boolean"),
        ({"lengths": [5, 6]}, ValueError, "row 1 has length 6"),
        ({"reverse": 1}, TypeError, "reverse must be True or False"),
    ],
)
def test_bad_input_is_named(change, error, message):
    with pytest.raises(error, match=message):
        jseq.linear_recurrence(**{"a": np.ones(3), "b": np.ones((5, 2, 3))} | change)


def test_a_traced_option_is_named_and_traced_lengths_are_clamped():
    a, b, *_ = problem(4, (2,))
    with pytest.raises(TypeError, match="static_argnames"):
        jax.jit(jseq.linear_recurrence)(a, b, batch_first=False)
    got = jax.jit(jseq.linear_recurrence)(a, b, lengths=np.array([9, -1]))
    assert_near(got, run(a, b, None, None, lengths=np.array([4, 0])))


@pytest.mark.parametrize("shape", [(), (1,), (4, 1, 1), (1, 4, 1), (1, 1, 4), (4, 1, 4)], ids=str)
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.quick(3)
def test_a_broadcasts_to_b(shape, batch_first):
    rng = np.random.default_rng(0)
    a, b = (rng.uniform(-1, 1, one).astype(np.float32) for one in (shape, (4, 4, 4)))
    swapped = lambda a: a.swapaxes(0, int(batch_first))  # noqa: E731
    y, h = run(swapped(np.broadcast_to(a, b.shape)), swapped(b), None, None)
    assert_near(jseq.linear_recurrence(a, b, batch_first=batch_first), (swapped(y), h))
