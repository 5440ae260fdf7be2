"""Law 2 for cells that are finite on their real steps, and perhaps nowhere else."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import assert_close, normal, problem

import jseq

T = 5
MASKS = {
    "right": np.arange(T)[:, None] < [3, 5, 1],
    "left and holes": np.array([[0, 0, 1, 0, 1], [0, 1, 1, 1, 0], [0, 0, 0, 1, 1]], bool).T,
    "empty rows": np.arange(T)[:, None] < [0, 2, 0],
    "all empty": np.zeros((T, 3), bool),
}
every_mask = pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)


def filter_step(cell, x, belief):
    """Undefined at a zero state, and wherever x is 1 or less."""
    joint = (belief @ jax.nn.softmax(cell["transition"])) * jnp.log(x - 1) ** 2
    evidence = joint.sum(-1, keepdims=True)
    return jnp.log(evidence), joint / evidence


def filter_problem(mask):
    rng = np.random.default_rng(0)
    mask = mask if mask.ndim == 2 else np.arange(T)[:, None] < mask
    x = np.where(mask[..., None], 3 + rng.random((*mask.shape, 4), "f4"), np.float32(np.nan))
    # A row with no real step may hold any state.
    state = rng.random((1, mask.shape[1], 4), "f4") * mask.any(0)[:, None]
    return {"l0": {"transition": normal(rng, 4, 4)}}, x, state, mask


def by_rows(step, cell, x, state, mask, reverse):
    """The loss of the real steps alone, in a Python loop."""
    total = 0.0
    for row in range(mask.shape[1]):
        h = state[0, row : row + 1]
        for time in np.flatnonzero(mask[:, row])[:: -1 if reverse else 1]:
            y, h = step(cell, x[time, row : row + 1], h)
            total += y.sum()
        total += (h**2).sum()
    return total


def loss_of(outputs):
    return outputs[0].sum() + (outputs[1] ** 2).sum()


@every_mask
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.quick(4)
def test_a_step_of_the_users_own(mask, reverse):
    params, x, state, _ = filter_problem(mask)

    def step_with(gain):
        return lambda cell, x, h: filter_step(cell, x * gain, h)

    def actual(params, x, state, gain):
        return loss_of(jseq.unroll(step_with(gain), params, x, state, mask=mask, reverse=reverse))

    def expected(params, x, state, gain):
        return by_rows(step_with(gain), params["l0"], x, state, mask, reverse)

    args = params, x, state + 0.1 * (not mask.any()), np.float32(1.1)
    assert_close(*(jax.jit(jax.grad(f, (0, 1, 2, 3)))(*args) for f in (actual, expected)))


@every_mask
@pytest.mark.parametrize("activation", [jnp.sqrt, lambda v: jnp.log(v) ** 2])
@pytest.mark.quick(4)
def test_an_activation_of_the_users_own(mask, activation):
    params, x, state = jax.tree.map(np.abs, problem("rnn", T, bias=False))
    x[~mask] = np.nan

    def step(cell, x, h):
        return jseq.rnn_step(cell, x, h, activation=activation)

    def actual(params, x, state):
        return loss_of(jseq.rnn(params, x, state, mask=mask, activation=activation))

    def expected(params, x, state):
        return by_rows(step, params["l0"], x, state, mask, False)

    assert_close(*(jax.jit(jax.grad(f, (0, 1, 2)))(params, x, state) for f in (actual, expected)))


@every_mask
@pytest.mark.parametrize("shared", [True, False], ids=["shared", "ensemble"])
@pytest.mark.quick(4)
def test_the_gradient_of_a_vmap_over_rows(mask, shared):
    params, x, state, _ = filter_problem(mask)
    state = state + 0.1 * (not mask.any())

    def one_row(params, x, state, mask):
        return loss_of(
            jseq.unroll(filter_step, params, x[:, None], state[:, None], mask=mask[:, None])
        )

    def actual(params):
        each = params if shared else jax.tree.map(lambda a: jnp.stack([a] * 3), params)
        return jax.vmap(one_row, (None if shared else 0, 1, 1, 1))(each, x, state, mask).sum()

    expected = jax.grad(lambda p: by_rows(filter_step, p["l0"], x, state, mask, False))
    # Under jit, the vmap comes before the derivative.
    assert_close(jax.grad(jax.jit(actual))(params), jax.jit(expected)(params))


@pytest.mark.parametrize("dtype", [jnp.int4, bool, jnp.float8_e4m3fn, np.complex64])
def test_inputs_of_any_dtype_and_a_step_that_reads_a_reference(dtype):
    gain = jax.new_ref(jnp.float32(2))

    def step(_, x, h):
        return gain[...] * (x != jnp.zeros_like(x)), h

    y, _ = jseq.unroll(step, {"l0": {}}, jnp.ones((2, 2), dtype), (), lengths=[1, 0])
    assert y.tolist() == [[2, 0], [0, 0]]


def with_rule(rule):
    """The identity on its first operand, with `rule(a, gain, cotangent)` as its derivative."""
    function = jax.custom_vjp(lambda a, gain: a)
    function.defvjp(lambda *operands: (operands[0], operands), lambda saved, g: rule(*saved, g))
    return function


def unit(g):
    return g / jnp.linalg.norm(g, axis=-1, keepdims=True)


PENALISED = with_rule(lambda a, gain, g: (g + 0.1 * a, None))
NORMALISED = with_rule(lambda a, gain, g: (unit(g), None))
SUMMING = with_rule(lambda a, gain, g: (g, (unit(g) + 0.1 * a).sum(0)))
# Of (cell, sums, the row's own constant), which is NaN in a row that has no real step.
HAZARDS = {
    "a penalty in a rule": lambda cell, a, own: PENALISED(a, cell["bias"]),
    "a rule that is not finite at zero": lambda cell, a, own: NORMALISED(a, cell["bias"]),
    "a rule that sums over rows": lambda cell, a, own: SUMMING(a, cell["bias"]),
    "a constant for each row": lambda cell, a, own: a * own,
    "such a constant by a matrix": lambda cell, a, own: a + own @ cell["recurrent_kernel"],
    "rows merged with another axis": lambda cell, a, own: (
        (a * own).reshape(-1, 2) @ cell["kernel"][:2, :2]
    ).reshape(a.shape),
    "an inner loop": lambda cell, a, own: jax.lax.fori_loop(
        0, 2, jax.checkpoint(lambda _, b: jnp.tanh((b + own) @ cell["recurrent_kernel"])), a
    ),
}


@pytest.mark.parametrize("implementation", ["xla", "native"])
@pytest.mark.parametrize("hazard", HAZARDS)
def test_a_masked_step_reaches_no_gradient(hazard, implementation):
    if implementation == "native" and hazard.startswith(("rows merged", "a rule that sums")):
        implementation = None  # The kernel refuses these.
    params, x, state = problem("rnn", T)
    mask = MASKS["left and holes"] & [True, False, True]
    own = np.where(mask.any(0)[:, None], normal(np.random.default_rng(1), 3, 6), np.float32("nan"))

    def step(own, cell, x, h):
        sums = x @ cell["kernel"] + h @ cell["recurrent_kernel"]
        return (jnp.tanh(HAZARDS[hazard](cell, sums, own)),) * 2

    def actual(params, own):
        options = {"mask": mask, "implementation": implementation}
        return loss_of(jseq.unroll(functools.partial(step, own), params, x, state, **options))

    def expected(params, own):
        return sum(
            by_rows(
                functools.partial(step, own[n : n + 1]),
                params["l0"],
                x[:, [n]],
                state[:, [n]],
                mask[:, [n]],
                False,
            )
            for n in range(3)
        )

    assert_close(*(jax.jit(jax.grad(f, (0, 1)))(params, own) for f in (actual, expected)))


def centred(x):
    """Not finite at zeros, nor at ones."""
    return unit(x - x.mean(-1, keepdims=True))


@jax.custom_jvp
def gained(gain, a):
    return gain * a


gained.defjvps(lambda d, _, gain, a: d * centred(a), lambda d, _, gain, a: gain * d)

# Of (a shared matrix, rows). From the fourth on, no axis of the result leads back to the rows.
ODD_WAYS = {
    "a solve": lambda w, a: jnp.linalg.solve(w + 4 * jnp.eye(4), a.T).T,
    "a rule that is not finite at ones": lambda w, a: gained(w[0], a),
    "a tiled parameter": lambda w, a: jnp.tile(w[0], (len(a), 1)) * a,
    "indexed by arange": lambda w, a: (a @ w).at[jnp.arange(len(a)), a.argmax(-1)].set(0),
    "a loop over rows": lambda w, a: jax.lax.map(lambda row: w @ row, a),
    "joined along the batch": lambda w, a: sum(jnp.split(jnp.concatenate([a, -2 * a]) @ w, 2)),
}


@pytest.mark.parametrize("way", ODD_WAYS)
@pytest.mark.parametrize("context", ["alone", "vmap", "shard_map"])
@pytest.mark.quick(5)
def test_rows_that_are_hard_to_follow(way, context):
    mask = np.arange(T)[:, None] < [0, 3, 0, 0]
    params, x, state, _ = filter_problem(mask)

    def step(cell, x, h):
        return (jnp.tanh(h + ODD_WAYS[way](cell["transition"], centred(x))),) * 2

    def run(params, x, state, mask):
        return loss_of(jseq.unroll(step, params, x, state, mask=mask, implementation="xla"))[None]

    expected = jax.grad(lambda p: by_rows(step, p["l0"], x, state, mask, False))
    arrays, rows = (x, state, mask), jax.P(None, "rows")
    if context == "vmap":
        arrays = [a.reshape(len(a), 2, 2, *a.shape[2:]) for a in arrays]
        run = jax.vmap(run, (None, 1, 1, 1))
    elif context == "shard_map":
        mesh = jax.sharding.Mesh(jax.devices()[:2], ("rows",))
        specs = {"in_specs": (jax.P(), rows, rows, rows), "out_specs": jax.P("rows")}
        run = jax.shard_map(run, mesh=mesh, **specs)
    actual = jax.jit(jax.grad(lambda *a: run(*a).sum()))(params, *arrays)
    assert_close(actual, jax.jit(expected)(params))


def test_an_activation_of_jaxs_that_is_not_finite_at_zero():
    params, x, state = jax.tree.map(lambda a: 1 + abs(a), problem("rnn", T, bias=False))
    params["l0"]["recurrent_kernel"] *= 0.01

    def gradient(x, **flags):
        run = functools.partial(jseq.rnn, activation=jax.nn.log1mexp, implementation="xla", **flags)
        return jax.grad(lambda params: run(params, x, state)[0].sum())(params)

    assert_close(gradient(x, lengths=[2] * 3), gradient(x[:2]))


def test_a_state_that_is_finite_only_after_its_reset():
    def step(cell, x, h):
        return (cell["w"] * x + jnp.sqrt(1 - h**2) * cell["w"],) * 2

    def total(w):
        flags = {"mask": np.array([[0], [1], [0]]), "resets": np.array([[0], [1], [0]])}
        return jseq.unroll(
            step, {"l0": {"w": w}}, np.ones((3, 1, 1)), np.full((1, 1, 1), 9.0), **flags
        )[0].sum()

    assert jax.grad(total)(3.0) == 2


def test_a_masked_batch_of_no_rows():
    params, x, state, mask = filter_problem(np.zeros((T, 0), bool))
    grads = jax.grad(lambda p: loss_of(jseq.unroll(filter_step, p, x, state, mask=mask)))(params)
    assert not grads["l0"]["transition"].any()


@jax.custom_vjp
def penalised(a, strength):
    """An activity penalty, which the backward pass adds whatever the cotangent."""
    return a


penalised.defvjp(
    lambda a, strength: (a, (a, strength)),
    lambda saved, d: (d + saved[1] * saved[0], (saved[0] ** 2).sum() / 2),
)

LOSING_THE_ROWS = {
    "a look-up": lambda cell, h: h[jnp.arange(len(h)), 1][:, None] * cell["gain"] * h,
    "a map": lambda cell, h: jax.lax.map(lambda row: jnp.sin(row * cell["gain"]), h),
}


def assert_rows_are_apart(step, mask, own):
    """`step(cell, own, x, h)`, where `own` has a constant for each row."""
    rng = np.random.default_rng(0)
    cell = {"w": normal(rng, 4, 4) / 2, "gain": np.float32(0.7), "strength": np.float32(0.1)}
    x, state = normal(rng, *mask.shape, 4), normal(rng, 1, mask.shape[1], 4)

    def actual(cell, own):
        results = jseq.unroll(lambda c, x, h: step(c, own, x, h), {"l0": cell}, x, state, mask=mask)
        return loss_of(results)

    def expected(cell, own):
        return sum(
            by_rows(
                lambda c, x, h, n=n: step(c, own[n], x, h),
                cell,
                x[:, n],
                state[:, n],
                mask[:, n],
                False,
            )
            for n in (slice(row, row + 1) for row in range(mask.shape[1]))
        )

    assert_close(*(jax.jit(jax.grad(f, (0, 1)))(cell, own) for f in (actual, expected)))


@pytest.mark.parametrize("way", LOSING_THE_ROWS)
@pytest.mark.parametrize("mask", ["left and holes", "empty rows"])
@pytest.mark.quick(2)
def test_a_rule_before_the_rows_are_lost(way, mask):
    def step(cell, own, x, h):
        h = penalised(jnp.tanh(h @ cell["w"] + x * own), cell["strength"])
        return (LOSING_THE_ROWS[way](cell, h),) * 2

    assert_rows_are_apart(step, MASKS[mask], np.ones((3, 4), np.float32))


USES_OF_A_CONSTANT = {
    "elementwise": lambda cell, own, h: h * jnp.log(own),
    "in a product": lambda cell, own, h: h * (own @ cell["w"]),
    "looked up": lambda cell, own, h: h * own[jnp.arange(len(h)), h.argmax(-1)][:, None],
    "in a map": lambda cell, own, h: jax.lax.map(lambda a: a[0] * (a[1] @ cell["w"]), (h, own)),
}


@pytest.mark.parametrize("way", LOSING_THE_ROWS)
@pytest.mark.parametrize("use", USES_OF_A_CONSTANT)
@pytest.mark.quick(4)
def test_an_empty_rows_constant_before_the_rows_are_lost(way, use):
    def step(cell, own, x, h):
        h = jnp.tanh(USES_OF_A_CONSTANT[use](cell, own, h + x) @ cell["w"])
        return (LOSING_THE_ROWS[way](cell, h),) * 2

    own = np.float32([[np.nan] * 4, [1.5, 2, 0.5, 3], [np.inf, 0, -1, np.nan]])
    assert_rows_are_apart(step, MASKS["empty rows"], own)


def test_a_rule_that_the_rows_cannot_be_followed_to():
    doubled = jax.custom_vjp(lambda a, _: a)
    doubled.defvjp(lambda a, _: (a, None), lambda _, d: (2 * d, None))

    def step_with(rule):
        def step(cell, own, x, h):
            sums = h @ cell["w"] + x * own
            return (jax.lax.map(lambda row: rule(jnp.tanh(row), cell["strength"]), sums),) * 2

        return step

    own = np.ones((3, 4), np.float32)
    assert_rows_are_apart(step_with(doubled), MASKS["right"], own)
    with pytest.raises(ValueError, match=r"custom_vjp of penalised, at .*test_padding\.py"):
        assert_rows_are_apart(step_with(penalised), MASKS["right"], own)


def with_a_backward_pass(function):
    identity = jax.custom_vjp(lambda a: a)
    identity.defvjp(lambda a: (a, None), lambda _, d: (function(d),))
    return identity


def norms(d):
    return jnp.linalg.norm(d, axis=-1, keepdims=True)


NORMALISING = {
    "a quotient": lambda d: d / norms(d),
    "a product": lambda d: d * jax.lax.rsqrt((d**2).sum(-1, keepdims=True)),
}
CLIPPING = {
    "by value": lambda d: jnp.clip(d, -0.1, 0.1),
    "by norm": lambda d: d * jnp.minimum(1, 0.1 / norms(d)),
    "by a norm that is never zero": lambda d: d / (norms(d) + 0.1),
}


@pytest.mark.parametrize("rule", NORMALISING)
def test_a_rule_that_makes_nan_of_a_zero_cotangent(rule):
    def step(cell, own, x, h):
        h = with_a_backward_pass(NORMALISING[rule])(jnp.tanh(h @ cell["w"] + x * own))
        return (LOSING_THE_ROWS["a look-up"](cell, h),) * 2

    assert_rows_are_apart(step, MASKS["right"], np.ones((3, 4), np.float32))


@pytest.mark.parametrize("rule", CLIPPING)
def test_a_gradient_may_be_clipped_where_the_rows_are_lost(rule):
    def step(cell, own, x, h):
        clipped = with_a_backward_pass(CLIPPING[rule])
        return (jax.lax.map(lambda row: clipped(jnp.tanh(row @ cell["w"])), h + x * own),) * 2

    assert_rows_are_apart(step, MASKS["right"], np.ones((3, 4), np.float32))


def test_a_rule_on_each_rows_constant_before_the_rows_are_lost():
    def step(cell, own, x, h):
        h = jnp.tanh(h @ cell["w"] + x * penalised(own, cell["strength"]))
        return (LOSING_THE_ROWS["a look-up"](cell, h),) * 2

    assert_rows_are_apart(step, MASKS["right"], np.ones((3, 4), np.float32))
