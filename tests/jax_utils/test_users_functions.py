"""A user's function is seen as it is at each call, and equal traces share a compiled program."""

import gc
import types
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from harness import assert_close, compilations, problem

import jseq
from jseq._src.jax_utils import activations, fingerprints, jaxprs, trace_cache

ARGS = PARAMS, X, STATE = problem("rnn", 3)
MODULE = types.ModuleType("settings")


class Config:
    gain = 1.0


def helper():
    return 1.0


READERS = {
    "class attribute": (lambda: Config.gain, lambda value: setattr(Config, "gain", value)),
    "module's variable": (lambda: MODULE.gain, lambda value: setattr(MODULE, "gain", value)),
    "redefined helper": (lambda: helper(), lambda value: globals().update(helper=lambda: value)),
}


def through(entry, activation):
    def step(cell, x, h):
        return jseq.rnn_step(cell, x, h, activation=activation)

    return {
        "rnn": lambda: jseq.rnn(*ARGS, activation=activation)[0],
        "unroll": lambda: jseq.unroll(step, *ARGS)[0],
        "step": lambda: step(PARAMS["l0"], X[0], STATE[0])[0][None],
    }[entry]


def expected(gain, steps=3):
    x = X[:steps].astype(np.result_type(gain))
    return oracle.run("rnn", PARAMS, x, STATE, activation=lambda a: gain * np.tanh(a))[0]


@pytest.mark.parametrize(
    "entry, reader", list(zip(["rnn", "unroll", "step"], READERS, strict=True))
)
def test_what_a_function_reads_is_never_stale_and_gets_its_gradient(entry, reader):
    read, write = READERS[reader]
    call, steps = through(entry, lambda a: read() * jnp.tanh(a)), 1 if entry == "step" else 3

    def total(gain):
        write(gain)
        return call().sum()

    for gain in (1.0, 0.5, np.array(0.25, "f4"), jnp.float32(2), 1.0):
        assert_close(total(gain), expected(float(gain), steps).sum())
    for gain in (0.7, 0.3):
        slope = oracle.derivative(lambda g: expected(g, steps).sum(), (gain,), (1,))
        assert_close(jax.grad(total)(gain), slope)


@pytest.mark.parametrize("entry", ["rnn", "unroll", "step"])
def test_new_lambdas_over_new_arrays_compile_once(entry):
    gains = [jnp.full(6, gain) for gain in (1.0, 0.5, 0.25)]
    counts = []
    for gain in gains:
        with compilations() as compiled:
            y = through(entry, lambda a, gain=gain: gain * jnp.tanh(a) * 1.125)()
        counts.append(len(compiled))
        assert_close(y, expected(1.125 * np.asarray(gain, float), len(y)))
    assert counts[0] and not any(counts[1:])


@pytest.mark.parametrize("activation", [jax.nn.relu, jax.nn.softplus])
def test_eager_gradients_of_a_scan_with_an_ordinary_rule_compile_once(activation):
    def total(x):
        return jseq.scan(lambda h, x: (activation(h + x) / 3, None), x[0], x)[0].sum()

    def gradient():
        with compilations() as compiled:
            jax.grad(total)(X)
        return len(compiled)

    assert gradient() and not gradient()


def test_gradients_outside_jit_compile_once_too():
    def gradient():
        run = lambda p: jseq.rnn(p, X, activation=lambda a: jax.nn.relu(a) / 2)[0].sum()  # noqa: E731
        with compilations() as compiled:
            jax.grad(run)(PARAMS)
        return len(compiled)

    assert gradient() and not gradient()


@pytest.mark.parametrize("rule", ["jvp", "vjp"])
@pytest.mark.parametrize("entry", ["rnn", "unroll"])
@pytest.mark.quick(2)
def test_a_changed_derivative_rule_is_seen(rule, entry):
    def identity_with(slope):
        if rule == "jvp":
            function = jax.custom_jvp(lambda a: a)
            function.defjvps(lambda tangent, *_: slope * tangent)
        else:
            function = jax.custom_vjp(lambda a: a)
            function.defvjp(lambda a: (a, None), lambda _, cotangent: (slope * cotangent,))
        return function

    def total(x, activation):
        if entry == "rnn":
            return jseq.rnn(PARAMS, x, activation=activation)[0].sum()
        step = lambda *args: jseq.rnn_step(*args, activation=activation)  # noqa: E731
        return jseq.unroll(step, PARAMS, x, STATE)[0].sum()

    for slope in (1.0, 3.0, jnp.float32(2), jnp.float32(4), np.full(6, 5, "f4")):
        wanted = np.broadcast_to((slope * PARAMS["l0"]["kernel"]).sum(1), X[:1].shape)
        assert_close(jax.grad(total)(X[:1], identity_with(slope)), wanted)


def sine_with(slope, order, rule):
    """Its derivatives are sines too, up to that of this order, which is `slope`."""
    inner = sine_with(slope, order - 1, rule) if order > 1 else lambda a: slope
    if rule == "jvp":
        function = jax.custom_jvp(jnp.sin)
        function.defjvp(lambda p, t: (function(p[0]), t[0] * inner(p[0])))
    else:
        function = jax.custom_vjp(jnp.sin)
        function.defvjp(lambda a: (function(a), a), lambda a, d: (d * inner(a),))
    return function


@pytest.mark.parametrize(
    "entry, order, rule",
    [
        ("scan", 2, "jvp"),
        ("jitted", 2, "jvp"),
        *(
            pytest.param(*case, marks=pytest.mark.full)
            for case in [("scan", 3, "vjp"), ("unroll", 2, "vjp"), ("unroll", 3, "jvp")]
        ),
    ],
)
def test_a_changed_rule_within_a_rule_is_seen(entry, order, rule):
    def total(activation, a):
        x, h = jnp.full((2, 1, 1), a), jnp.zeros((1, 1))
        if entry == "scan":
            return jseq.scan(lambda h, x: (h + activation(x), None), h, x)[0].sum()
        step = lambda _, x, h: (h + activation(x),) * 2  # noqa: E731
        return jseq.unroll(step, {"l0": {}}, x, h[None], implementation="native")[1].sum()

    # In reverse mode, an older JAX's own scan drops a `custom_jvp` that a rule calls.
    differentiate = jax.jacfwd if rule == "jvp" and jax.__version_info__ < (0, 12) else jax.grad
    for slope in (1.0, 2.0):
        derivative = partial(total, sine_with(slope, order, rule))
        derivative = jax.jit(derivative) if entry == "jitted" else derivative
        for _ in range(order):
            derivative = differentiate(derivative)
        assert_close(derivative(0.5), 2 * slope)


@pytest.mark.parametrize("rule", ["jvp", "vjp"])
@pytest.mark.parametrize("order", [2, 5, 12])
def test_rules_are_told_apart_at_any_depth(order, rule):
    functions = [sine_with(slope, order, rule) for slope in (1.0, 1.0, 2.0)]
    first, same, other = (fingerprints.rules_in(jax.make_jaxpr(f)(0.5)) for f in functions)
    assert first is None if order == 12 else first == same != other
    assert not activations.same_function(*functions[1:])


@pytest.mark.parametrize("name", ["relu", "relu6", "softplus", "log_sigmoid", "softmax"])
def test_jaxs_own_rules_come_to_an_end(name):
    assert fingerprints.rules_in(jax.make_jaxpr(getattr(jax.nn, name))(X)) is not None


def test_an_array_changed_in_place_or_held_by_an_inner_jit_is_seen():
    gain = np.ones(6, "f4")
    for value in (1.0, 0.5):
        gain[:] = value
        assert_close(through("rnn", lambda a: gain * jnp.tanh(a))(), expected(value))
        inner = jax.jit(lambda a, held=jnp.array(gain): held * jnp.tanh(a))  # noqa: B008
        assert_close(through("rnn", inner)(), expected(value))


def test_a_callback_is_no_reason_to_compile_and_reaches_its_own_list():
    def call(seen):
        def activation(a):
            jax.debug.callback(seen.append, a)
            return a

        with compilations() as compiled:
            through("step", activation)()
        jax.effects_barrier()
        return bool(compiled)

    first, second = [], []
    assert [call(first), call(first), call(second)] == [True, False, True]
    assert (len(first), len(second)) == (2, 1)


def test_jaxs_own_activations_with_options_are_not_traced_again(monkeypatch):
    for slope in (0.1, 0.3):
        through("rnn", partial(jax.nn.leaky_relu, negative_slope=slope))()
    monkeypatch.delattr(jaxprs, "traced")
    for slope in (0.1, 0.3):
        y = through("rnn", partial(jax.nn.leaky_relu, negative_slope=slope))()
        leaky = partial(lambda slope, a: np.maximum(a, slope * a), slope)
        assert_close(y, oracle.run("rnn", *ARGS, activation=leaky)[0])


def test_a_call_transfers_nothing_to_the_device():
    args = jax.device_put(ARGS)
    with jax.transfer_guard_host_to_device("disallow"):
        y, _ = jseq.rnn(*args, activation=lambda a: jnp.tanh(a) / 4)
    assert_close(y, expected(0.25))


def test_only_so_many_programs_are_kept():
    def live():
        gc.collect()
        return len(jax.devices()[0].client.live_executables())

    def call_with(gains):
        for gain in gains:
            through("step", lambda a, gain=gain: a * float(gain))().block_until_ready()

    call_with(range(trace_cache._KEPT_PROGRAMS))
    before = live()
    call_with(range(-10, 0))
    assert live() <= before


def test_without_jit_a_step_sees_values():
    seen = []

    def step(cell, x, h):
        if not isinstance(x, jax.core.Tracer):
            seen.append(np.asarray(x))
        return x, h

    with jax.disable_jit():
        jseq.unroll(step, *ARGS, lengths=[3, 3, 3])
    assert_close(np.stack(seen), X)
