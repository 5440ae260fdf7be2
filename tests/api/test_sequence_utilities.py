"""`reverse_sequence` and `sequence_mask`."""

from functools import partial
from itertools import permutations

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import assert_same, normal

import jseq

reverse_rows = partial(jseq.reverse_sequence, seq_axis=1)
X = np.arange(12, dtype=np.float32).reshape(3, 4)


def reversed_in_a_loop(x, lengths, seq_axis=1, batch_axis=0):
    result = np.array(x)
    for row, length in zip(
        np.moveaxis(result, (batch_axis, seq_axis), (0, 1)), lengths, strict=True
    ):
        row[:length] = row[:length][::-1].copy()
    return result


@pytest.mark.parametrize("seq_axis, batch_axis", [*permutations(range(3), 2), (-1, 0), (1, -4)])
def test_reverse_sequence_on_any_axes(seq_axis, batch_axis):
    x = normal(np.random.default_rng(0), 3, 4, 5, 2)
    lengths = np.resize([x.shape[seq_axis], 0, 2, 1], x.shape[batch_axis])
    result = jseq.reverse_sequence(x, lengths, seq_axis=seq_axis, batch_axis=batch_axis)
    assert_same(result, reversed_in_a_loop(x, lengths, seq_axis, batch_axis))


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int32, jnp.bfloat16, np.complex64])
def test_reverse_sequence_on_any_dtype(dtype):
    x = (X % 3).astype(dtype)
    assert_same(reverse_rows(x, [4, 0, 2]), reversed_in_a_loop(x, [4, 0, 2]))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["concrete", "traced"])
def test_reverse_sequence_with_uint8_lengths_past_255_steps(wrap):
    x, lengths = np.arange(900, dtype="i4").reshape(3, 300), np.array([0, 255, 1], np.uint8)
    assert_same(wrap(reverse_rows)(x, lengths), reversed_in_a_loop(x, lengths))


def test_reverse_sequence_clamps_traced_lengths():
    assert_same(jax.jit(reverse_rows)(X, np.array([5, -1, 99])), reversed_in_a_loop(X, [4, 0, 4]))
    huge = np.array([2**32 - 1, 0, 2**31], np.uint32)
    assert_same(jax.jit(reverse_rows)(X, huge), reversed_in_a_loop(X, [4, 0, 4]))


@pytest.mark.parametrize("shape", [(0, 4), (3, 0), (3, 4, 0)])
def test_reverse_sequence_of_nothing(shape):
    x = np.zeros(shape, np.float32)
    assert_same(reverse_rows(x, [0] * shape[0]), x)


def test_reverse_sequence_is_differentiable():
    _, pull_back = jax.vjp(lambda x: reverse_rows(x, [4, 0, 2]), X)
    assert_same(pull_back(X**2)[0], reversed_in_a_loop(X**2, [4, 0, 2]))


def test_one_gather_and_no_loop():
    lengths = np.array([4, 0, 2])
    reversing = jax.jit(reverse_rows).lower(X, lengths).as_text()
    masking = jax.jit(partial(jseq.sequence_mask, maxlen=4)).lower(lengths).as_text()
    assert reversing.count('"stablehlo.gather"') == 1
    assert "stablehlo.while" not in reversing + masking


@pytest.mark.parametrize(
    "lengths, options, error, message",
    [
        ([4, 5, 2], {}, ValueError, r"lengths.*\b1\b"),
        ([4, 0, -1], {}, ValueError, r"lengths.*\b2\b"),
        (np.array([2**32 + 1, 0, 0]), {}, ValueError, "4294967297"),
        ([4], {}, ValueError, "lengths"),
        ([[4, 0, 2]], {}, ValueError, "lengths"),
        ([4.0, 0.0, 2.0], {}, TypeError, "lengths"),
        ([True, False, True], {}, TypeError, "lengths"),
        ([1, 1, 1], {"seq_axis": 0}, ValueError, "seq_axis"),
        ([1, 1, 1], {"seq_axis": -2}, ValueError, "seq_axis"),
        ([1, 1, 1], {"seq_axis": 2}, ValueError, "seq_axis"),
        ([1, 1, 1], {"batch_axis": -3}, ValueError, "batch_axis"),
    ],
)
def test_reverse_sequence_refuses(lengths, options, error, message):
    with pytest.raises(error, match=message):
        reverse_rows(X, lengths, **options)


@pytest.mark.parametrize(
    "lengths, maxlen, counts",
    [
        (2, 3, 2),
        ([[5, -1], [0, 2]], 3, [[3, 0], [0, 2]]),
        ([1, 2], 0, [0, 0]),
        (np.array([255, 0, 44], np.uint8), 300, [255, 0, 44]),
        (np.array([127, -128], np.int8), 300, [127, 0]),
        (np.array([2**32 - 1], np.uint32), 3, [3]),
        (np.zeros(0, int), 3, []),
    ],
)
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["concrete", "traced"])
def test_sequence_mask(lengths, maxlen, counts, wrap):
    mask = wrap(partial(jseq.sequence_mask, maxlen=maxlen))(np.asarray(lengths))
    assert_same(mask, np.arange(maxlen) < np.array(counts)[..., None])


def test_sequence_mask_saturates_int64_lengths():
    mask = jseq.sequence_mask(np.array([2**32 + 1, 1 - 2**32]), 3)
    assert mask.tolist() == [[True] * 3, [False] * 3]


def test_sequence_mask_compares_before_it_casts():
    mask = jseq.sequence_mask([4095], 4096, dtype=jnp.bfloat16)
    assert_same(mask, (np.arange(4096) < 4095)[None].astype(jnp.bfloat16))


@pytest.mark.parametrize("lengths, shape", [([1, 3], (2, 3)), ([-2, -1], (2, 0)), ([], (0, 0))])
def test_sequence_mask_finds_maxlen(lengths, shape):
    assert jseq.sequence_mask(lengths).shape == shape


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: jax.jit(jseq.sequence_mask)(np.array([1, 2])), "maxlen"),
        (lambda: jax.jit(jseq.sequence_mask)(np.array([1, 2]), 3), "static_argnames"),
        (lambda: jax.jit(jseq.reverse_sequence)(X, [1, 1, 1], seq_axis=1), "static_argnames"),
        (lambda: jseq.sequence_mask([1, 2], -1), "maxlen"),
        (lambda: jseq.sequence_mask([1, 2], 2.5), "maxlen"),
    ],
)
def test_bad_static_arguments(call, message):
    with pytest.raises((ValueError, TypeError), match=message) as caught:
        call()
    assert not isinstance(caught.value, jax.errors.JAXTypeError)


@pytest.mark.parametrize("lengths", [[1.5], np.array([True]), jnp.ones(2)])
def test_sequence_mask_refuses_lengths_that_are_not_integers(lengths):
    with pytest.raises(TypeError, match="lengths"):
        jseq.sequence_mask(lengths, 3)
