"""The functions of JAX's libraries that the manual promises run on the kernel, both ways.

What JAX makes them of changes from version to version.
"""

import contextlib
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import assert_close, kernels_in, normal
from jax import lax, nn
from jax.scipy import special

import jseq

pytestmark = pytest.mark.cpu
KNOTS = np.float32([-0.9, -0.3, 0.2, 0.7])


def named(module, names, argument=lambda a: (a,), **options):
    return {
        name: lambda a, name=name: getattr(module, name)(*argument(a), **options)
        for name in names.split()
    }


def positive(a):
    return (1.5 + a,)


def two_positive(a):
    return 1.5 + a, 1.2 + a[:, ::-1]


# Each takes numbers between -1 and 1.
FUNCTIONS = {
    **named(nn, "celu elu gelu hard_sigmoid hard_silu hard_tanh leaky_relu log_sigmoid mish relu"),
    **named(nn, "relu6 selu sigmoid silu soft_sign softplus sparse_plus sparse_sigmoid squareplus"),
    **named(nn, "log_softmax softmax standardize"),
    **named(nn, "log1mexp", positive),
    "exact gelu": lambda a: nn.gelu(a, approximate=False),
    "glu": lambda a: jnp.tile(nn.glu(a), 2),
    "one_hot": lambda a: a * nn.one_hot(a.argmax(-1), a.shape[-1]),
    **named(
        jnp, "abs arccos arcsin arcsinh arctan arctanh cbrt ceil cos cosh exp exp2 expm1 floor"
    ),
    **named(jnp, "log1p nan_to_num round sign sin sinc sinh square tan tanh trunc"),
    **named(jnp, "arccosh", lambda a: (2.5 + a,)),
    **named(jnp, "log log10 log2 reciprocal sqrt", positive),
    **named(jnp, "arctan2 copysign fmax fmod hypot logaddexp logaddexp2 mod power", two_positive),
    **named(jnp, "max mean min prod std sum var", axis=-1, keepdims=True),
    **named(jnp, "cumprod cumsum", axis=-1),
    "clip": lambda a: jnp.clip(a, -0.5, 0.5),
    "digitize": lambda a: a * jnp.digitize(a, KNOTS),
    "einsum": lambda a: jnp.einsum("bi,bi,bj->bj", a, a, a),
    "interp": lambda a: jnp.interp(a, KNOTS, KNOTS**2),
    "norm": lambda a: jnp.linalg.norm(a, axis=-1, keepdims=True),
    "polyval": lambda a: jnp.polyval(KNOTS, a),
    "searchsorted": lambda a: a * jnp.searchsorted(KNOTS, a),
    **named(special, "erf erfc expit log_ndtr ndtr"),
    **named(special, "logit", lambda a: (0.5 + 0.4 * a,)),
    **named(special, "entr", positive),
    **named(special, "kl_div rel_entr xlog1py xlogy", two_positive),
    **named(special, "logsumexp", axis=-1, keepdims=True),
}
# Many to a loop, since compiling takes the time.
GROUPS = [list(itertools.islice(FUNCTIONS, n, None, 8)) for n in range(8)]


def check(names):
    rng = np.random.default_rng(0)
    w, x = normal(rng, 8, 8) / 3, normal(rng, 3, 4, 8)

    def step(w, x, h):
        a = 0.9 * jnp.tanh(h @ w + x)
        ys = [jnp.broadcast_to(FUNCTIONS[name](a), a.shape) for name in names]
        return ys, a + 0.01 * sum(ys)

    def both(run):
        def loss(w):
            ys = run(w)
            return sum(jnp.sin(y).sum() for y in ys), dict(zip(names, ys, strict=True))

        return jax.jit(jax.grad(loss, has_aux=True))

    def on_scan(w):
        return lax.scan(lambda h, x: step(w, x, h)[::-1], x[0], x)[1]

    def on_kernel(w):
        return jseq.unroll(step, {"l0": w}, x, x[:1], implementation="native")[0]

    lowered = both(on_kernel).lower(w)
    assert kernels_in(lowered.as_text()) == {"interpret"}
    assert_close(lowered.compile()(w), both(on_scan)(w), 3e-5)


@pytest.mark.parametrize("names", GROUPS, ids=lambda names: names[0])
def test_values_and_gradients_are_the_scans(names):
    check(names)


@contextlib.contextmanager
def setting(name):
    if name not in jax.config.values:
        pytest.skip(f"this JAX has no {name}")
    jax.config.update(name, True)
    try:
        yield
    finally:
        jax.config.update(name, False)


def test_custom_jvp_as_a_hijax_primitive():
    with setting("jax_custom_jvp3"):
        check(["relu", "softplus", "exact gelu"])


def test_custom_vjp_as_a_hijax_primitive(monkeypatch):
    with setting("jax_custom_vjp3"):
        clipped = jax.custom_vjp(lambda a: a)
        clipped.defvjp(lambda a: (a, None), lambda _, d: (jnp.clip(d, -0.1, 0.1),))
        monkeypatch.setitem(FUNCTIONS, "clipped", clipped)
        check(["clipped"])


def test_a_function_of_x_alone_leaves_the_rest_on_the_kernel():
    def f(w, x):
        def step(h, x):
            return (jnp.tanh(h @ w + jnp.interp(x, KNOTS, KNOTS**2) + jnp.ldexp(x, -2)),) * 2

        return (lax.scan(step, x[0], x)[1] ** 2).sum()

    rng = np.random.default_rng(0)
    args = normal(rng, 64, 64) / 8, normal(rng, 20, 16, 64)
    for transform in (lambda f: f), jax.grad:
        lowered = jax.jit(transform(jseq.fuse(f, implementation="native"))).lower(*args)
        assert kernels_in(lowered.as_text())
        assert_close(lowered.compile()(*args), jax.jit(transform(f))(*args))
