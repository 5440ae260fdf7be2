"""Every JAX transform gives the oracle's derivatives, alone and with `lax.scan` and `lax.cond`."""

from functools import cache, cached_property, partial
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from harness import (
    FUSED_KINDS,
    assert_close,
    cotangents_for,
    kernels_called,
    normal,
    problem,
    random_flags,
    random_like,
    sampled,
    sequence_function,
    stack,
)
from implementations import BACKENDS, DEFINITION, IMPLEMENTATIONS, SCAN, marked
from jax import lax

import jseq
from jseq._src.backends.costs import Way
from jseq._src.backends.cpu.backend import INTERPRETER
from jseq._src.backends.interface import Backend
from jseq._src.backends.xla.step_scan import STEP_SCAN

ARGUMENTS = (0, 1, 2)
# Row 0 has a hole and a reset after it, row 1 left padding, row 2 right padding.
FLAGS = {
    "mask": np.array([[1, 0, 1], [0, 1, 1], [1, 1, 1], [1, 1, 0]], bool),
    "resets": np.array([[0, 1, 0], [1, 0, 0], [1, 0, 0], [0, 1, 0]], bool),
}


def along(args, directions, amounts):
    """`args` moved along a few directions, which keeps Jacobians and Hessians small."""
    return jax.tree.map(lambda a, d: a + d[0] * amounts[0] + d[1] * amounts[1], args, directions)


class Case:
    """A problem and the oracle's answers. The loss is `sum(weights * outputs**2) / 2`."""

    def __init__(self, kind, **structure):
        self.kind = kind
        self.args, self.other, self.tangents = (
            problem(kind, 4, 3, 2, 3, seed=seed, **structure) for seed in range(3)
        )
        self.directions = [self.tangents, self.other]
        self.weights = cotangents_for(self.outputs(*self.args))

    def outputs(self, *args):
        return oracle.run(self.kind, *args, **FLAGS)

    def pull_back(self, cotangents, *args):
        return oracle.gradients(self.kind, *args, cotangents, **FLAGS)

    def gradient(self, *args):
        return self.pull_back(jax.tree.map(np.multiply, self.weights, self.outputs(*args)), *args)

    def push_forward(self, tangents):
        return oracle.derivative(self.outputs, self.args, tangents)

    def hessian_times(self, tangents):
        return oracle.derivative(self.gradient, self.args, tangents)

    @cached_property
    def jacobian(self):
        return jax.tree.map(lambda *c: np.stack(c, -1), *map(self.push_forward, self.directions))

    def loss(self, function):
        return lambda *args: oracle.dot(self.weights, jax.tree.map(jnp.square, function(*args))) / 2

    def restricted(self, function, args):
        return lambda amounts: function(*along(args, stack(self.directions), amounts))

    def mapped(self, function, oracle_function, *axes):
        """`function` under `vmap` over the arguments numbered `axes`, and the oracle's answer."""
        second = [(self.other if n in axes else self.args)[n] for n in ARGUMENTS]
        in_axes = [0 if n in axes else None for n in ARGUMENTS]

        def transformed(*args):
            pairs = [
                jax.tree.map(lambda *two: jnp.stack(two), arg, second[n]) if n in axes else arg
                for n, arg in enumerate(args)
            ]
            return jax.vmap(function, in_axes)(*pairs)

        return transformed, stack([oracle_function(*self.args), oracle_function(*second)])


@cache
def case_for(kind, stacked=False):
    return Case(kind, layers=2, bidirectional=True) if stacked else Case(kind)


TRANSFORMS = {}


def transform(build):
    """Registers `build(function, case) -> (transformed function of the arguments, its answer)`."""
    TRANSFORMS[build.__name__] = build
    return build


@transform
def grad(f, case):
    return jax.grad(case.loss(f), ARGUMENTS), case.gradient(*case.args)


@transform
def vjp(f, case):
    return lambda *a: jax.vjp(f, *a)[1](case.weights), case.pull_back(case.weights, *case.args)


@transform
def jvp(f, case):
    expected = case.outputs(*case.args), case.push_forward(case.tangents)
    return lambda *args: jax.jvp(f, args, case.tangents), expected


@transform
def linearize(f, case):
    def both_ways(*args):
        _, linear = jax.linearize(f, *args)
        return linear(*case.tangents), jax.linear_transpose(linear, *args)(case.weights)

    return both_ways, (case.push_forward(case.tangents), case.pull_back(case.weights, *case.args))


@transform
def jacfwd(f, case):
    return lambda *args: jax.jacfwd(case.restricted(f, args))(jnp.zeros(2)), case.jacobian


@transform
def jacrev(f, case):
    return lambda *args: jax.jacrev(case.restricted(f, args))(jnp.zeros(2)), case.jacobian


@transform
def hessian(f, case):
    columns = [case.hessian_times(direction) for direction in case.directions]
    expected = np.array([[oracle.dot(d, column) for column in columns] for d in case.directions])
    return lambda *args: jax.hessian(case.restricted(case.loss(f), args))(jnp.zeros(2)), expected


@transform
def hessian_vector_product(f, case):
    gradient = jax.grad(case.loss(f), ARGUMENTS)
    return lambda *a: jax.jvp(gradient, a, case.tangents)[1], case.hessian_times(case.tangents)


@transform
def grad_of_jvp(f, case):
    def slope(*args):
        return jax.jvp(case.loss(f), args, case.tangents)[1]

    return jax.grad(slope, ARGUMENTS), case.hessian_times(case.tangents)


@transform
def gradient_penalty(f, case):
    def penalty(*args):
        return jnp.sum(jax.grad(case.loss(f), 1)(*args) ** 2) / 2

    dparams, dx, dstate = case.gradient(*case.args)
    no_params, no_state = jax.tree.map(np.zeros_like, (dparams, dstate))
    return jax.grad(penalty, ARGUMENTS), case.hessian_times((no_params, dx, no_state))


@transform
def vmap_over_inputs(f, case):
    return case.mapped(f, case.outputs, 1)


@transform
def vmap_over_parameters(f, case):
    return case.mapped(f, case.outputs, 0)


@transform
def per_example_gradients(f, case):
    return case.mapped(jax.grad(case.loss(f), ARGUMENTS), case.gradient, 1, 2)


@transform
def ensemble_gradients(f, case):
    return case.mapped(jax.grad(case.loss(f), ARGUMENTS), case.gradient, 0)


@transform
def grad_of_vmap(f, case):
    losses, gradients = case.mapped(case.loss(f), case.gradient, 1)
    dparams, dstate = jax.tree.map(lambda pair: pair.sum(0), (gradients[0], gradients[2]))
    return jax.grad(lambda *a: losses(*a).sum(), ARGUMENTS), (dparams, gradients[1][0], dstate)


@transform
def grad_of_vmap_over_biases(f, case):
    """The members share the matrices and `x`, whose gradients are then sums."""

    def with_biases(params, donor):
        return {name: cell | {"bias": donor[name]["bias"]} for name, cell in params.items()}

    def total(params, x, state):
        both = jax.tree.map(lambda *two: jnp.stack(two), params, case.other[0])
        return jax.vmap(lambda donor: case.loss(f)(with_biases(params, donor), x, state))(
            both
        ).sum()

    first = case.gradient(*case.args)
    second = case.gradient(with_biases(case.args[0], case.other[0]), *case.args[1:])
    summed = jax.tree.map(np.add, first, second)
    return jax.grad(total, ARGUMENTS), (with_biases(summed[0], first[0]), *summed[1:])


@transform
def ensemble_of_per_example_gradients(f, case):
    inner, _ = case.mapped(jax.grad(case.loss(f), ARGUMENTS), case.gradient, 1)

    def expected(params, x, state):
        return stack([case.gradient(params, one, state) for one in (x, case.other[1])])

    return case.mapped(inner, expected, 0)


@transform
def grad_of_per_example_gradients(f, case):
    """As in MAML."""
    gradients, _ = case.mapped(jax.grad(case.loss(f), 0), case.gradient, 1)
    direction = case.tangents[0], *jax.tree.map(np.zeros_like, case.args[1:])
    parts = [
        oracle.derivative(case.gradient, (case.args[0], x, case.args[2]), direction)[0]
        for x in (case.args[1], case.other[1])
    ]
    slope = jax.grad(lambda *args: oracle.dot(gradients(*args), direction[0]))
    return slope, jax.tree.map(np.add, *parts)


@transform
def checkpoint(f, case):
    return grad(jax.checkpoint(f), case)


def inside_scan(function):
    def scanned(*args):
        once = jax.tree.map(lambda a: a[None], args[1:])
        _, results = lax.scan(lambda params, rest: (params, function(params, *rest)), args[0], once)
        return jax.tree.map(lambda a: a[0], results)

    return scanned


def inside_cond(function):
    def branched(*args):
        def zeros(*args):
            return jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *args))

        return lax.cond(jnp.isfinite(args[1]).all(), function, zeros, *args)

    return branched


def check(name, kind, implementation, *, stacked=False, traced=False, inner=None, outer=None):
    case = case_for(kind, stacked)
    function = sequence_function(kind, implementation, **FLAGS)
    if traced:
        step = getattr(jseq, f"{kind}_step")
        function = partial(jseq.unroll, step, implementation=implementation, **FLAGS)
    transformed, expected = TRANSFORMS[name](inner(function) if inner else function, case)
    assert_close(jax.jit(outer(transformed) if outer else transformed)(*case.args), expected)


both_kinds = pytest.mark.parametrize("kind", FUSED_KINDS)


def in_turn():
    """Every transform on every back end. Without --full, kinds and slow back ends take turns."""
    for (m, name), (n, backend) in product(enumerate(TRANSFORMS), enumerate(IMPLEMENTATIONS)):
        waits = {"xla": m % 3 != 0, "emulated": m % 3 != 1}.get(backend.id, backend is SCAN)
        for k, kind in enumerate(FUSED_KINDS):
            marks = [*backend.marks, *[pytest.mark.full] * ((k + m + n) % 2 or waits)]
            label = f"{backend.id}-{kind}-{name}"
            yield pytest.param(name, kind, *backend.values, id=label, marks=marks)


@pytest.mark.parametrize("name, kind, implementation", list(in_turn()))
def test_alone(name, kind, implementation):
    check(name, kind, implementation)


@pytest.mark.cpu
@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize(
    "kind, implementation", [("gru", "native"), pytest.param("lstm", None, marks=pytest.mark.full)]
)
@pytest.mark.quick(10)
def test_of_a_traced_step(name, kind, implementation):
    check(name, kind, implementation, traced=True)


class Forced(Backend):
    """Each pass of a traced step on a back end of its own. The default mixes them in all ways."""

    platform, for_traced_steps = "cpu", property(lambda self: self)

    def __init__(self, forward, backward):
        self.passes = forward, backward

    def refuses(self, job):
        return None

    def forward(self, job, layer):
        return self.passes[0].forward(job, layer)

    def backward(self, job, *operands):
        return self.passes[1].backward(job, *operands)


BOTH = {"scan": STEP_SCAN, "kernel": INTERPRETER}


@pytest.mark.cpu
@pytest.mark.parametrize(
    "name, forward, backward",
    [
        ("checkpoint", "scan", "scan"),
        *sampled(
            list(product(TRANSFORMS, BOTH, ["scan"]))
            + list(product(TRANSFORMS, ["scan"], ["kernel"])),
            6,
        ),
    ],
)
def test_with_each_pass_on_each_back_end(name, forward, backward):
    check(name, "gru", Forced(BOTH[forward], BOTH[backward]), traced=True)


def as_a_scan(implementation, params, x, state):
    """The GRU of `FLAGS` as someone would write it for `lax.scan`."""

    def step(h, now):
        x, real, reset = now
        new = jseq.gru_step(params["l0"], x, jnp.where((reset & real)[:, None], 0, h))[0]
        return jnp.where(real[:, None], new, h), jnp.where(real[:, None], new, 0)

    scan = (
        lax.scan if implementation == "plain" else partial(jseq.scan, implementation=implementation)
    )
    h, y = scan(step, state[0], (x, *FLAGS.values()))
    return y, h[None]


@pytest.mark.cpu
@pytest.mark.parametrize("name, way", sampled(list(product(TRANSFORMS, Way)), 14))
def test_around_fuse(name, way):
    case = case_for("gru")
    transformed, expected = TRANSFORMS[name](partial(as_a_scan, way), case)
    assert_close(jax.jit(transformed)(*case.args), expected)


@pytest.mark.cpu
@pytest.mark.parametrize("name", sampled(TRANSFORMS, 4))
def test_inside_fuse(name):
    case = case_for("gru")
    transformed, expected = TRANSFORMS[name](partial(as_a_scan, "plain"), case)
    assert_close(jax.jit(jseq.fuse(transformed))(*case.args), expected)


@pytest.mark.parametrize("name", sampled(TRANSFORMS, 5))
@pytest.mark.quick(2)
def test_inside_cond_inside_scan(name):
    check(name, "lstm", None, outer=lambda function: inside_scan(inside_cond(function)))


@pytest.mark.parametrize("name", sampled(TRANSFORMS, 5))
@pytest.mark.quick(2)
def test_around_scan_and_cond(name):
    check(name, "gru", None, inner=lambda function: inside_scan(inside_cond(function)))


@pytest.mark.full
@pytest.mark.parametrize(
    "name, kind, implementation",
    [(name, "lstm", None) for name in TRANSFORMS]
    + [(name, "gru", "xla") for name in list(TRANSFORMS)[::3]],
)
def test_on_a_bidirectional_stack(name, kind, implementation):
    check(name, kind, implementation, stacked=True)


@both_kinds
def test_grad_without_jit(kind):
    case = case_for(kind)
    gradient, expected = grad(sequence_function(kind, **FLAGS), case)
    assert_close(gradient(*case.args), expected)


@pytest.mark.cpu
@both_kinds
@pytest.mark.parametrize(
    "name, kernels",
    [
        ("grad", {"forward", "backward"}),
        ("checkpoint", {"forward", "backward"}),
        ("grad_of_vmap", {"forward", "backward"}),
        ("vmap_over_inputs", {"forward"}),
    ],
)
def test_the_default_really_runs_the_kernel(kind, name, kernels):
    case = case_for(kind)
    transformed, _ = TRANSFORMS[name](sequence_function(kind, **FLAGS), case)
    text = jax.jit(transformed).lower(*case.args).as_text()
    assert kernels_called(transformed, *case.args) == kernels
    assert "stablehlo.while" not in text


@both_kinds
@pytest.mark.parametrize("implementation", [marked(DEFINITION, pytest.mark.full), *BACKENDS])
@pytest.mark.quick(3)
def test_any_part_of_the_gradient(kind, implementation):
    """Gradients that nobody asks for are skipped, and unused outputs have no cotangent."""
    case = case_for(kind)
    function = sequence_function(kind, implementation, **FLAGS)
    leaves, structure = jax.tree.flatten(case.args)
    weights, output_structure = jax.tree.flatten(case.weights)
    # Each leaf alone, the outputs taking turns; then each output alone.
    pairs = [(leaf, leaf % len(weights)) for leaf in range(len(leaves))]
    pairs += product([len(leaves) - 1], range(len(weights)))
    for leaf, output in sorted(set(pairs)):

        def loss(value, leaf=leaf, output=output):
            args = structure.unflatten([*leaves[:leaf], value, *leaves[leaf + 1 :]])
            return jnp.sum(jax.tree.leaves(function(*args))[output] * weights[output])

        cotangents = output_structure.unflatten([w * (n == output) for n, w in enumerate(weights)])
        expected = jax.tree.leaves(case.pull_back(cotangents, *case.args))[leaf]
        assert_close(jax.jit(jax.grad(loss))(leaves[leaf]), expected)


@both_kinds
@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.quick(4)
def test_vmap_over_flags_alone(kind, implementation):
    args = problem(kind, bidirectional=True)
    lengths = np.array([[5, 0, 2], [1, 4, 5]])
    each = [random_flags(args[1], n) | {"lengths": lengths[n]} for n in range(2)]
    mapped = jax.vmap(partial(sequence_function(kind, implementation), *args))
    assert_close(
        jax.jit(mapped)(**stack(each)), stack([oracle.run(kind, *args, **f) for f in each])
    )


@both_kinds
@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.quick(4)
def test_nested_vmap_over_inner_axes_equals_batch_axes(kind, implementation):
    params, x, state = problem(kind, batch=(2, 3))
    flags = random_flags(x)

    def run(x, state, flags):
        return sequence_function(kind, implementation)(params, x, state, **flags)

    mapped = jax.vmap(jax.vmap(run, 1, 1), 2, 2)
    assert_close(jax.jit(mapped)(x, state, flags), oracle.run(kind, params, x, state, **flags))


@pytest.mark.parametrize(
    "kind, structure, options",
    [
        ("lstm", {"layers": 2, "bidirectional": True}, {}),
        ("lstm", {"projection": 3, "peepholes": True}, {"reverse": True}),
        ("gru", {}, {}),
        ("gru", {}, {"reset_after": False}),
        ("rnn", {}, {}),
    ],
)
@pytest.mark.quick(2)
def test_float64_gradients_match_finite_differences(kind, structure, options):
    args = oracle.widen(problem(kind, **structure))
    function = sequence_function(kind, "xla", **random_flags(args[1]), **options)
    rng, step = np.random.default_rng(1), 1e-6

    def loss(args):
        return sum(jnp.sum(jnp.sin(leaf)) for leaf in jax.tree.leaves(function(*args)))

    with jax.enable_x64():
        value_and_grad = jax.jit(jax.value_and_grad(loss))
        _, gradients = value_and_grad(args)
        for _ in range(3):
            d = oracle.widen(random_like(rng, args))
            above, _ = value_and_grad(jax.tree.map(lambda a, d: a + step * d, args, d))
            below, _ = value_and_grad(jax.tree.map(lambda a, d: a - step * d, args, d))
            slope = oracle.dot(oracle.widen(gradients), d)
            assert slope == pytest.approx(float(above - below) / (2 * step), rel=1e-6, abs=1e-7)


@both_kinds
def test_an_activation_may_close_over_what_is_differentiated(kind):
    args, gain = problem(kind), normal(np.random.default_rng(1), 6)

    def run(gain):
        return sequence_function(kind)(*args, activation=lambda a: jnp.tanh(gain * a))

    def expected(gain):
        x = args[1].astype(gain.dtype)  # The oracle turns complex only when an argument is.
        return oracle.run(kind, args[0], x, args[2], activation=lambda a: np.tanh(gain * a))

    cotangents = cotangents_for(expected(gain))
    gradient = jax.jit(jax.grad(lambda gain: oracle.dot(run(gain), cotangents)))(gain)
    slopes = [oracle.dot(oracle.derivative(expected, (gain,), (d,)), cotangents) for d in np.eye(6)]
    assert_close(gradient, np.array(slopes))
