"""The matrices that any step's program holds as constants are packed once, by its first call."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from harness import VARIANTS, assert_close, normal, problem, sequence_function
from jax import lax

import jseq
from jseq._src.backends.cpu.compiler.printer import bytecode_in

pytestmark = pytest.mark.cpu
RNG = np.random.default_rng(0)
H = 70
X = normal(RNG, 5, 3, H)


def matrix():
    return jnp.asarray(normal(RNG, H, H) / H**0.5)


def on_scan(w, x):
    return lax.scan(lambda h, x: (jnp.tanh(h @ w + x),) * 2, x[0], x)[1]


def closed_over(w, x):
    def step(_, x, h):
        return (jnp.tanh(h @ w + x),) * 2

    return jseq.unroll(step, {"l0": {}}, x, x[:1], implementation="native")[0]


def in_params(w, x):
    def step(cell, x, h):
        return (jnp.tanh(h @ cell["w"] + x),) * 2

    return jseq.unroll(step, {"l0": {"w": w}}, x, x[:1], implementation="native")[0]


def fused(w, x):
    return jseq.fuse(lambda x: on_scan(w, x), implementation="native")(x)


def expected(w, x):
    ys = [x[0].astype(float)]
    for x_t in x:
        ys.append(np.tanh(ys[-1] @ np.asarray(w, float) + x_t))
    return np.stack(ys[1:])


def constants_in(function, *args):
    return sum(code.count("constant array") for code in bytecode_in(jax.jit(function).lower(*args)))


each_interface = pytest.mark.parametrize("run", [closed_over, in_params, fused])


@each_interface
def test_each_program_has_its_own_weights_in_every_call(run):
    for w in (matrix(), matrix()):
        program = jax.jit(lambda x, w=w: run(w, x))
        assert constants_in(program, X) == 1
        for x in (X, -X, X[::-1]):
            assert_close(program(x), expected(w, x))


@each_interface
def test_a_matrix_that_can_change_is_read_anew(run):
    fixed, program = matrix(), jax.jit(lambda w, x: run(fixed + w, x))
    assert not constants_in(program, fixed, X)
    for _ in range(3):
        change = np.asarray(matrix())
        assert_close(program(jnp.array(change), X), expected(fixed + change, X))


@each_interface
def test_layers_of_one_shape_keep_their_weights_apart(run):
    first, second = matrix(), matrix()

    @jax.jit
    def program(which, x):
        either = lax.switch(which, [jax.jit(lambda x, w=w: run(w, x)) for w in (first, second)], x)
        return either, run(second, run(first, x))

    assert constants_in(program, 0, X) == 4
    for which in (0, 1, 0):
        own = expected((first, second)[which], X)
        assert_close(program(which, X), (own, expected(second, expected(first, X))))


@each_interface
def test_matrices_that_a_loop_goes_through_are_no_constant(run):
    stacked = jnp.stack([matrix(), matrix()])
    results = jax.jit(lambda x: lax.map(lambda w: run(w, x), stacked))(X)
    assert_close(results, np.stack([expected(w, X) for w in stacked]))


@each_interface
def test_a_transform_may_choose_between_two_constants(run):
    weights, choices = (matrix(), matrix()), np.array([[True, False], [False, True]])

    def gradients(run):
        models = [jax.jit(lambda x, w=w: run(w, x)) for w in weights]
        mapped = jax.vmap(jax.grad(lambda x, which: lax.cond(which, *models, x).sum()))
        return jax.jit(lambda x: lax.map(lambda which: mapped(x, which), choices))(
            np.stack([X, -X])
        )

    assert_close(gradients(run), gradients(on_scan))


def test_a_step_gets_jaxs_arrays_for_numpys():
    cell, tokens = (
        {"table": normal(RNG, 11, H), "w": np.array(matrix())},
        RNG.integers(11, size=(5, 3)),
    )

    def step(cell, token, h):
        return (jnp.tanh(h @ cell["w"] + cell["table"][token]),) * 2

    def run(tokens):
        first = cell["table"][:3][None]
        return jseq.unroll(step, {"l0": cell}, tokens, first, implementation="native")[0]

    assert constants_in(run, tokens) == 1
    assert_close(jax.jit(run)(tokens), run(tokens))


def test_a_loop_may_close_over_a_matrix_of_keys():
    keys = jax.random.split(jax.random.key(0), (5, 3))

    def f(h):
        def step(h, time):
            return (jnp.tanh(h + jax.vmap(jax.random.uniform)(keys[time])),) * 2

        return lax.scan(step, h, jnp.arange(5))

    assert_close(jax.jit(jseq.fuse(f))(X[0, :, 0]), f(X[0, :, 0]))


@each_interface
def test_the_gradient_in_x_and_vmap(run):
    w = matrix()

    def gradient(run):
        return jax.jit(jax.vmap(jax.grad(lambda x: (run(w, x) ** 2).sum())))(np.stack([X, -X]))

    assert_close(gradient(run), gradient(on_scan))


@pytest.mark.parametrize("cell, products", [(nn.OptimizedLSTMCell, 2), (nn.GRUCell, 6)])
def test_a_flax_model(cell, products):
    model = nn.RNN(cell(H))
    variables = model.init(jax.random.key(0), X)
    variables = jax.tree.map(lambda a: jnp.asarray(normal(RNG, *a.shape) / 8), variables)
    run = jseq.fuse(lambda x: model.apply(variables, x), implementation="native")
    assert constants_in(run, X) == products
    assert_close(jax.jit(run)(X), model.apply(variables, X))


def test_one_wide_step_takes_the_kernel_if_it_has_nothing_to_pack():
    w, x = jnp.asarray(normal(RNG, 900, 900) / 30), normal(RNG, 1, 1, 900)
    run = jseq.fuse(lambda x: on_scan(w, x))
    assert constants_in(run, x) == 1
    assert_close(jax.jit(run)(x), expected(w, x))


@pytest.mark.parametrize("kind, structure, options", VARIANTS)
def test_a_variant(kind, structure, options):
    params, x, state = problem(kind, 4, 3, 5, 46, **structure)
    run = sequence_function(kind, "native", **options)
    program = jax.jit(lambda x: run(params, x, state)).lower(x)
    assert " in strips" in bytecode_in(program)[0]
    assert_close(program.compile()(x), oracle.run(kind, params, x, state, **options))
