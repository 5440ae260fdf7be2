"""The seven laws, as properties of every cell on every implementation.

Shapes are fixed and only the data varies, so each cell compiles a few programs, once.
"""

from dataclasses import dataclass, field
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from harness import (
    FUSED_KINDS,
    assert_close,
    assert_same,
    cotangents_for,
    problem,
    random_like,
    sequence_function,
    with_gradients,
)
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from implementations import IMPLEMENTATIONS, on_every_isa

import jseq

T, B, CHUNK = 6, 3, 2
EVERYWHERE, NOWHERE = np.ones((T, B), bool), np.zeros((T, B), bool)


def leaky_step(xp, cell, x, h):
    """A cell that jseq does not know, whose output is not its state, in NumPy or in JAX."""
    h = 0.5 * h + xp.sin(x @ cell["kernel"] + h @ cell["recurrent_kernel"] + cell["bias"])
    return xp.cos(h), h


@dataclass(frozen=True, eq=False)
class Cell:
    kind: str
    implementation: object
    options: dict = field(default_factory=dict)
    structure: dict = field(default_factory=dict)

    def problem(self, seed, direction):
        both = direction == "both"
        structure = {"layers": 2 if both else 1, "bidirectional": both, **self.structure}
        return problem(self.kind, T, B, 4, 5, seed=seed, **structure)

    def expected(self, direction, *args, **flags):
        kind = partial(leaky_step, np) if self.implementation == "unroll" else self.kind
        return oracle.run(kind, *args, reverse=direction == "reverse", **self.options, **flags)


@cache
def compiled(cell, direction):
    options = {"reverse": direction == "reverse", **cell.options}
    if cell.implementation == "unroll":
        return jax.jit(partial(jseq.unroll, partial(leaky_step, jnp), **options))
    return jax.jit(sequence_function(cell.kind, cell.implementation, **options))


@cache
def compiled_with_gradients(cell):
    return with_gradients(compiled(cell, "both"))


OTHER_CELLS = {
    "gru-reset-before": Cell("gru", "xla", options={"reset_after": False}),
    "lstm-projected-peepholes": Cell("lstm", "xla", structure={"projection": 3, "peepholes": True}),
    "rnn": Cell("rnn", "xla"),
    "custom": Cell("rnn", "unroll"),
}
# Without --full each back end but the CPU's has one kind of cell, and a real GPU has both.
WAITING = ("gru-xla", "lstm-scan", "gru-emulated", "lstm-projected-peepholes", "rnn")


def case(cell, name, marks=()):
    return pytest.param(cell, id=name, marks=[*marks, *[pytest.mark.full] * (name in WAITING)])


pytestmark = pytest.mark.parametrize(
    "cell",
    [
        case(Cell(kind, *backend.values), f"{kind}-{backend.id}", backend.marks)
        for backend in on_every_isa(IMPLEMENTATIONS)
        for kind in FUSED_KINDS
    ]
    + [case(cell, name) for name, cell in OTHER_CELLS.items()],
)
quick = settings(
    max_examples=20, deadline=None, derandomize=True, database=None, report_multiple_bugs=False,
    phases=[Phase.explicit, Phase.generate, Phase.shrink],
)  # fmt: skip
seeds = st.integers(0, 2**16)
flags = arrays(bool, (T, B), fill=st.nothing())
masks = flags.map(np.logical_not)  # Shrinks towards no padding.
directions = st.sampled_from(["forward", "reverse", "both"])


def rows(state, index):
    return jax.tree.map(lambda leaf: np.asarray(leaf)[:, index], state)


@quick
@given(seeds, arrays(np.int32, B, elements=st.integers(-2, T + 2)), masks, flags)
@example(0, np.array([0, T + 1, -1], np.int32), EVERYWHERE, EVERYWHERE)
def test_law_1_lengths_are_a_mask(cell, seed, lengths, mask, resets):
    """These lengths are traced, so those outside 0..T are clamped."""
    args, run = cell.problem(seed, "forward"), compiled(cell, "forward")
    y, state = run(*args, lengths=lengths, mask=mask, resets=resets)
    both = mask & (np.arange(T)[:, None] < lengths)
    assert_close((y, state), run(*args, mask=both, resets=resets), 1e-6)
    assert_close((y, state), cell.expected("forward", *args, mask=both, resets=resets))
    assert_same(rows(state, lengths <= 0), rows(args[2], lengths <= 0))


@pytest.mark.parametrize(
    "steps, batch", [(0, B), (T, 0), pytest.param(0, 0, marks=pytest.mark.full)]
)
@pytest.mark.quick(5)
def test_law_1_empty_input(cell, steps, batch):
    params, x, state = cell.problem(0, "both")
    args = params, x[:steps, :batch], rows(state, slice(batch))
    empty = {"lengths": np.zeros(batch, np.int32), "resets": EVERYWHERE[:steps, :batch]}
    expected = np.zeros((steps, batch, 2 * len(params["l0"]["recurrent_kernel"])), "f4"), args[2]
    cotangents = cotangents_for(expected)
    outputs, gradients = compiled_with_gradients(cell)(args, cotangents, **empty)
    assert_same(outputs, expected)
    assert_same(gradients, (*jax.tree.map(np.zeros_like, args[:2]), cotangents[1]))
    assert_same(compiled(cell, "both")(*args), expected)


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.quick(7)
def test_the_laws_hold_without_jit(cell, steps):
    params, x, state = cell.problem(0, "reverse")
    args, mask = (params, x[:steps], state), np.tri(steps, B, dtype=bool)
    with jax.disable_jit():
        outputs = compiled(cell, "reverse")(*args, mask=mask, resets=mask[::-1])
    assert_close(outputs, cell.expected("reverse", *args, mask=mask, resets=mask[::-1]))


@quick
@given(seeds, masks, flags, st.sampled_from([np.nan, np.inf, -np.inf, 3e38]))
@example(0, NOWHERE, EVERYWHERE, np.nan)
def test_law_2_a_masked_step_does_not_exist(cell, seed, mask, resets, junk):
    params, x, state = args = cell.problem(seed, "both")
    expected = cell.expected("both", *args, mask=mask, resets=resets)
    dy, dstate = cotangents = cotangents_for(expected, seed)
    run = compiled_with_gradients(cell)
    (y, _), (_, dx, _) = clean = run(args, cotangents, mask=mask, resets=resets)
    assert_close(clean[0], expected)
    assert not np.asarray(y)[~mask].any()
    assert not np.asarray(dx)[~mask].any()

    # A loss such as log(y) sends junk back from the padding too.
    x, dy = (np.where(mask[..., None], a, np.float32(junk)) for a in (x, dy))
    assert_same(run((params, x, state), (dy, dstate), mask=mask, resets=resets ^ ~mask), clean)


@quick
@given(seeds, masks, st.integers(0, T - 1))
def test_law_2_nan_in_a_real_step_comes_through(cell, seed, mask, time):
    params, x, state = cell.problem(seed, "forward")
    x[time, 1, 0], mask[time, 1] = np.nan, True
    y, final = compiled(cell, "forward")(params, x, state, mask=mask, resets=NOWHERE)
    assert np.isnan(y[time, 1]).all()
    expected = cell.expected("forward", params, x, state, mask=mask)
    assert_close((y, final), expected, equal_nan=True)


@quick
@given(seeds, flags, st.integers(0, T - 1))
def test_law_3_a_reset_starts_from_zeros(cell, seed, resets, time):
    """Nothing crosses a reset: not the passed state, and not a NaN."""
    params, x, state = cell.problem(seed, "forward")
    resets[time] = True
    x[:time] = np.nan
    passed = jax.tree.map(lambda leaf: np.full_like(leaf, np.nan), state)
    y, final = compiled(cell, "forward")(params, x, passed, mask=EVERYWHERE, resets=resets)
    zeros = jax.tree.map(np.zeros_like, state)
    expected = cell.expected("forward", params, x[time:], zeros, resets=resets[time:])
    assert_close((np.asarray(y)[time:], final), expected)


@quick
@given(seeds, directions, masks, flags)
@example(0, "both", EVERYWHERE, EVERYWHERE)
@example(0, "reverse", EVERYWHERE, np.eye(T, B, dtype=bool))
@example(0, "both", ~np.eye(T, B, dtype=bool), np.eye(T, B, -1, dtype=bool))
def test_law_4_a_packed_row_equals_its_episodes(cell, seed, direction, mask, resets):
    args = cell.problem(seed, direction)
    outputs = compiled(cell, direction)(*args, mask=mask, resets=resets)
    assert_close(outputs, cell.expected(direction, *args, mask=mask, resets=resets))


@quick
@given(seeds, masks, flags)
def test_law_4_holds_for_gradients(cell, seed, mask, resets):
    args = cell.problem(seed, "both")
    expected = partial(cell.expected, "both", mask=mask, resets=resets)
    cotangents = cotangents_for(expected(*args), seed)
    _, gradients = compiled_with_gradients(cell)(args, cotangents, mask=mask, resets=resets)
    tangents = random_like(np.random.default_rng([seed, 3]), args)
    slope = oracle.dot(oracle.derivative(expected, args, tangents), cotangents)
    norm = np.sqrt(oracle.dot(gradients, gradients))
    assert oracle.dot(oracle.widen(gradients), tangents) == pytest.approx(
        slope, abs=1e-5 * float(norm)
    )


@quick
@given(seeds, masks, flags)
def test_law_5_chunks_equal_the_whole(cell, seed, mask, resets):
    params, x, state = args = cell.problem(seed, "forward")
    run, chunks = compiled(cell, "forward"), []
    for times in np.arange(T).reshape(-1, CHUNK):
        y, state = run(params, x[times], state, mask=mask[times], resets=resets[times])
        chunks.append(y)
    assert_close((np.concatenate(chunks), state), run(*args, mask=mask, resets=resets), 2e-6)


@quick
@given(seeds, masks)
def test_law_6_outputs_are_in_input_order(cell, seed, mask):
    params, x, state = cell.problem(seed, "reverse")
    outputs = compiled(cell, "reverse")(params, x, state, mask=mask, resets=NOWHERE)
    y, final = compiled(cell, "forward")(params, x[::-1], state, mask=mask[::-1], resets=NOWHERE)
    assert_close(outputs, (np.asarray(y)[::-1], final), 2e-6)


def test_law_6_reverse_refuses_bidirectional_parameters(cell):
    with pytest.raises(ValueError, match=r"(?s)reverse.*bidirectional|bidirectional.*reverse"):
        compiled(cell, "reverse")(*cell.problem(0, "both"))


@quick
@given(seeds, masks, flags, masks, st.integers(0, B - 1))
def test_law_7_rows_are_independent_and_calls_repeat(cell, seed, mask, resets, other_mask, row):
    params, x, state = cell.problem(seed, "both")
    run = compiled(cell, "both")
    y, final = run(params, x, state, mask=mask, resets=resets)

    others = np.arange(B) != row
    y_beside_nan, final_beside_nan = run(
        params,
        np.where(others[:, None], np.float32(np.nan), x),
        jax.tree.map(lambda leaf: np.where(others[:, None], -leaf, leaf), state),
        mask=np.where(others, other_mask, mask),
        resets=resets ^ others,
    )
    assert_close(rows((y_beside_nan, final_beside_nan), row), rows((y, final), row), 2e-6)
    assert_same(run(params, x, state, mask=mask, resets=resets), (y, final))
