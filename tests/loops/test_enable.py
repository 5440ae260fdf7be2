"""`enable`, and `fuse` as a context: they act where a loop is made, and change only the time."""

import copy
import dataclasses
import inspect
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import assert_close, compilations, kernels_in, normal, problem, run_python
from jax import lax
from jax.experimental import checkify
from loops.small_loops import H, W, X, each_way, gradient_of, numpy_rnn, rnn, run_on, ways_in

import jseq
from jseq._src.backends import costs
from jseq._src.backends.costs import Way
from jseq._src.loops import analysis, derivative

pytestmark = pytest.mark.cpu
_RNG = np.random.default_rng(2)
WIDE = normal(_RNG, 96, 96) / 10, normal(_RNG, 30, 16, 96), normal(_RNG, 16, 96)


@pytest.fixture
def enabled():
    jseq.enable()
    yield
    jseq.enable(False)


def text_of(f, *args, platform="cpu"):
    return jax.jit(f).trace(*args).lower(lowering_platforms=(platform,)).as_text()


def test_a_jitted_function_follows_the_switch():
    f, found = jax.jit(rnn), []
    for on in (False, True, False):
        jseq.enable(on)
        assert_close(f(*WIDE), numpy_rnn(*WIDE))
        found.append(ways_in(f.lower(*WIDE)))
    assert found == [set(), {Way.KERNEL}, set()]


def test_it_holds_in_every_thread(enabled):
    found = []
    thread = threading.Thread(target=lambda: found.append(ways_in(jax.jit(rnn).lower(*WIDE))))
    thread.start()
    thread.join()
    assert found == [{Way.KERNEL}]


def test_importing_changes_nothing():
    run_python(
        "-c",
        "from jax.extend.core.primitives import scan_p; from jax.interpreters import mlir;"
        "state = lambda: (dict(vars(scan_p)), mlir._lowerings[scan_p]); before = state();"
        "import jseq; assert state() == before",
    )


def test_a_bad_switch_is_named():
    with pytest.raises(TypeError, match="on must be"):
        jseq.enable("off")


def own_step(w, x, h):
    return (jnp.tanh(x + h @ w),) * 2


ASKING_FOR_THE_SCAN = {
    "fuse": jseq.fuse(rnn, implementation="xla"),
    "unroll": lambda w, x, h: jseq.unroll(own_step, {"l0": w}, x, h[None], implementation="xla")[0],
    **{
        kind: lambda w, x, h, kind=kind: getattr(jseq, kind)(
            problem(kind, 2, 2, inputs=96, hidden=96)[0], x * w[0], implementation="xla"
        )[0]
        for kind in ("lstm", "rnn")
    },
}


@pytest.mark.parametrize("name", ASKING_FOR_THE_SCAN)
def test_xla_still_means_the_plain_scan(name, enabled):
    for f in (ASKING_FOR_THE_SCAN[name], gradient_of(ASKING_FOR_THE_SCAN[name])):
        assert not ways_in(jax.jit(jax.vmap(jax.jit(f), axis_size=1, in_axes=None)).lower(*WIDE))


def test_a_second_derivative_ends(enabled):
    def curvature(w, x, h):
        return jax.grad(lambda w: (gradient_of(rnn)(w, x, h)[0] ** 2).sum())(w)

    got = jax.jit(curvature)(*WIDE)
    assert_close(got, jax.jit(jseq.fuse(curvature, implementation="xla"))(*WIDE), 1e-4)


def per_example(w, x):
    return jax.vmap(rnn, (None, 1, 0), 1)(w, x, H)


PLACEMENTS = {
    "outside grad": lambda fuse: fuse(gradient_of(per_example)),
    "inside grad": lambda fuse: gradient_of(fuse(per_example)),
    "inside jit": lambda fuse: gradient_of(jax.jit(fuse(per_example))),
    "outside jit": lambda fuse: fuse(gradient_of(jax.jit(per_example))),
    "outside a checkpoint": lambda fuse: fuse(gradient_of(jax.checkpoint(per_example))),
    "inside a checkpoint": lambda fuse: gradient_of(jax.checkpoint(fuse(per_example))),
}


@each_way
@pytest.mark.parametrize("place", PLACEMENTS)
def test_it_does_not_matter_where_the_transforms_stand(way, place):
    f = PLACEMENTS[place](lambda f: jseq.fuse(f, implementation=way))
    assert_close(run_on(way, f, W, X), gradient_of(rnn)(W, X))
    if way is Way.KERNEL:  # Only the scan's transpose would still have a loop.
        assert "stablehlo.while" not in text_of(f, W, X)


@each_way
def test_forward_mode_and_its_transpose(way):
    def both(f):
        def pushed(dw):
            return jax.jvp(lambda w: f(w, X), (W,), (dw,))[1]

        return pushed(-W), jax.linear_transpose(jax.linearize(pushed, W)[1], W)(X)

    assert_close(jax.jit(lambda: both(jseq.fuse(rnn, implementation=way)))(), both(rnn))


def test_f_is_called_as_it_is(capsys):
    @dataclasses.dataclass
    class Result:
        states: jax.Array

    def f(x):
        states = rnn(W, x)
        if states.max() < 1:
            print(type(states).__name__)
        return Result(states)

    assert_close(jseq.fuse(f, implementation="native")(X).states, numpy_rnn(W, X))
    assert capsys.readouterr().out == "ArrayImpl\n"


def test_a_pytree_keeps_its_leaves():
    model = jax.tree_util.Partial(rnn, W)
    fused = copy.deepcopy(jseq.fuse(model, implementation="native"))
    assert_close(jax.tree.leaves(fused), [W])
    assert fused.func is rnn
    grads = run_on(Way.KERNEL, jax.grad(lambda f: (f(X) ** 2).sum()), fused)
    assert_close(jax.tree.leaves(grads), [gradient_of(rnn)(W, X)[0]])


def test_it_decorates_a_method():
    class Model:
        w = W

        @jseq.fuse
        def __call__(self, x):
            return rnn(self.w, x)

    assert_close(Model()(X), numpy_rnn(W, X))


def test_scan_has_the_arguments_of_jaxs():
    *own, _ = inspect.signature(jseq.scan).parameters.values()
    jaxs = inspect.signature(lax.scan).parameters.values()
    assert [(a.name, a.default) for a in own] == [(a.name, a.default) for a in jaxs]


def test_native_runs_a_while_loop_and_a_samplers():
    native = jseq.fuse(lambda f: f(), implementation="native")
    settle = lambda h: lax.while_loop(lambda h: h.max() > 0.2, lambda h: jnp.tanh(h @ W), h)  # noqa: E731
    assert "jseq_machine" in text_of(lambda h: native(lambda: settle(h)), H)
    assert_close(native(lambda: settle(H)), settle(H))
    draw = lambda: jax.random.gamma(jax.random.key(0), 0.7, (3,))  # noqa: E731
    assert_close(native(draw), draw())


@pytest.mark.parametrize("f", [lambda f: f, gradient_of], ids=["values", "gradients"])
def test_an_eager_loop_is_compiled_once(f, enabled):
    first = f(rnn)(*WIDE)
    with compilations() as found:
        assert_close(f(rnn)(*WIDE), first, 0)
    assert not found


def test_the_jaxpr_and_a_gpus_program_are_the_plain_ones():
    def describe():
        return str(jax.make_jaxpr(lambda *a: rnn(*a))(*WIDE)), text_of(rnn, *WIDE, platform="cuda")

    assert jseq.fuse(describe)() == describe()


def test_on_a_host_with_a_gpu_a_gradient_is_the_plain_one(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    plain, fused = (text_of(gradient_of(f), *WIDE, platform="cuda") for f in (rnn, jseq.fuse(rnn)))
    assert plain == fused


def looking_up(w, table, tokens):
    return lax.scan(lambda h, t: (jnp.tanh(h @ w + jnp.log(table[t])), None), H, tokens)[0]


@each_way
@pytest.mark.parametrize("f", [lambda f: f, gradient_of], ids=["values", "gradients"])
@pytest.mark.parametrize("token", [0, 1, 9], ids=["no error", "NaN", "out of range"])
@pytest.mark.quick(6)
def test_checkify_sees_inside_a_loop(way, f, token):
    args = W, np.float32([[2] * 6, [-1] * 6]), np.full((5, 4), token)
    plain, fused = (
        jax.jit(checkify.checkify(f(g), checkify.automatic_checks))(*args)[0].get()
        for g in (looking_up, jseq.fuse(looking_up, implementation=way))
    )
    assert plain == fused and bool(plain) == bool(token)


def test_a_loop_over_epochs_is_not_analysed(monkeypatch, enabled):
    def train(w, xs):
        def update(w, x):
            return w - jax.grad(lambda w: jnp.tanh(jnp.tanh(x @ w) @ w).sum())(w), None

        return lax.scan(lambda w, _: lax.scan(update, w, xs), w, length=10)[0]

    monkeypatch.setattr(analysis, "_ROUTES", {})
    assert not kernels_in(text_of(train, normal(_RNG, 256, 256), normal(_RNG, 50, 128, 256)))


def with_slope(kind, slope):
    """A loop whose activation has a rule that gives `slope()`, and does not call the function."""
    activation = kind(lambda a: jnp.tanh(a))
    if kind is jax.custom_jvp:
        activation.defjvp(lambda a, d: (jnp.tanh(*a), d[0] * slope()))
    else:
        activation.defvjp(lambda a: (jnp.tanh(a), None), lambda _, d: (d * slope(),))
    return lambda w, x: lax.scan(lambda h, x: (activation(x + h @ w),) * 2, H, x)[1]


def transposed_gradient(f):
    return lambda w, x: jax.linear_transpose(jax.vjp(f, w, x)[1], x)((w, x))


TWICE = {
    "grad of grad": lambda f: gradient_of(lambda *a: gradient_of(f)(*a)[0]),
    "jvp of grad": lambda f: lambda *a: jax.jvp(gradient_of(f), a, a),
    "through a checkpoint": lambda f: TWICE["grad of grad"](jax.checkpoint(f)),
    "a transposed gradient": transposed_gradient,
}


@pytest.mark.parametrize("kind", [jax.custom_jvp, jax.custom_vjp], ids=["jvp", "vjp"])
@pytest.mark.parametrize("twice", TWICE)
def test_a_second_derivative_is_that_of_a_rules_own_code(kind, twice):
    f = with_slope(kind, lambda: 0.5)
    fused = jseq.fuse(f, implementation=Way.KERNEL)
    assert_close(jax.jit(TWICE[twice](fused))(W, X), TWICE[twice](f)(W, X), 1e-4)


@pytest.mark.parametrize("jit", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_a_rule_may_close_over_a_tracer(jit, monkeypatch):
    def gradient(slope):
        return gradient_of(with_slope(jax.custom_jvp, lambda: slope))(W, X)

    monkeypatch.setattr(costs, "may_pay", lambda *_: True)
    monkeypatch.setattr(costs, "pays", lambda *_: True)
    plain, fused = (jit(jax.vmap(f))(np.float32([1, 2])) for f in (gradient, jseq.fuse(gradient)))
    assert_close(fused, plain)


def test_a_rule_that_is_not_needed_may_raise():
    def refuse():
        raise RuntimeError("no derivative")

    fused = jax.vmap(jseq.fuse(with_slope(jax.custom_jvp, refuse)), (None, 0))
    assert_close(fused(W, X[None])[0], numpy_rnn(W, X))


def test_explain_says_that_forward_mode_is_on_the_scan(enabled):
    (row,) = jseq.explain(lambda *a: jax.jvp(rnn, a, a), *WIDE)
    assert not ways_in(jax.jit(lambda *a: jax.jvp(rnn, a, a)).lower(*WIDE))
    assert row.forward.runs_on == "scan" and "forward-mode" in row.forward.reason


def test_explain_finds_a_while_loop_that_is_called_under_a_name():
    named = jax.named_call(lax.while_loop, name="as diffrax does")
    (row,) = jseq.explain(lambda h: named(lambda h: h.max() > 1, lambda h: h @ W, h), H)
    assert row.sizes == "while, state f32[4,6]"


@each_way
def test_a_gradient_needs_no_forward_mode(way, monkeypatch):
    def refuse(*_):
        raise NotImplementedError("Differentiation rule for a primitive of the user's")

    monkeypatch.setattr(derivative, "_jvp_of", refuse)
    f = gradient_of(lambda w, x: looking_up(w, jnp.exp(x[0]), np.ones((5, 4), int)))
    assert_close(jax.jit(jseq.fuse(f, implementation=way))(W, X), f(W, X))
