"""What the hooks on JAX's loops rely on. If a new JAX fails here, `fuse` gains nothing on it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import assert_close, run_python
from jax import lax
from jax.extend import core
from loops.small_loops import H, W, X, gradient_of, rnn, ways_in

import jseq
from jseq._src.core import requests
from jseq._src.core.requests import Ask, Way
from jseq._src.jax_utils import jaxprs, source_lines, traces
from jseq._src.loops import hooks


def test_the_hooks_can_be_installed():
    assert hooks.install() is None


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jax.vmap(f, (None, None), axis_size=2),
        lambda f: lambda w, x: jax.vmap(f, (0, None))(w[None], x),
        lambda f: lambda w, x: jax.jvp(f, (w, x), (w, x)),
        gradient_of,
        lambda f: gradient_of(jax.checkpoint(f)),
    ],
)
def test_every_loop_that_jax_derives_from_another_keeps_its_mark(transform):
    hooks.install()
    with requests.asking(Ask.DERIVED):
        marked = jax.make_jaxpr(rnn)(W, X)
    jaxpr = jax.make_jaxpr(transform(lambda *a: jaxprs.evaluated(marked, a)[0]))(W, X)
    scans = [one for one in jaxprs.equations_in(jaxpr) if one.primitive.name == "scan"]
    assert {jaxprs.mark_on(one.params["jaxpr"]) for one in scans} == {Ask.DERIVED}


@pytest.mark.parametrize(
    "run, kind, is_eager",
    [
        (lambda f: f(H), traces.EVALUATING, True),
        (lambda f: jax.jit(f)(H), traces.STAGING, False),
        (lambda f: jax.vmap(f)(H), traces.MAPPING, True),
        (lambda f: jax.jvp(f, (H,), (H,)), traces.FORWARD_MODE, True),
        (lambda f: jax.vjp(f, H), traces.REVERSE_MODE, True),
        (lambda f: jax.jit(lambda h: jax.vjp(f, h)[0])(H), traces.REVERSE_MODE, False),
    ],
)
def test_transforms_are_told_apart(run, kind, is_eager):
    found = []

    def f(h):
        with core.take_current_trace() as trace:
            found.append((traces.kind_of(trace), traces.is_eager(trace)))
        return h

    run(f)
    assert found == [(kind, is_eager)]


def test_a_users_fori_loop_is_told_from_jaxs_own_loops():
    def is_jaxs(f):
        equations = jaxprs.equations_in(jax.make_jaxpr(f)(3))
        (loop,) = (one for one in equations if one.primitive.name == "while")
        return source_lines.is_jaxs_loop(source_lines.files_of(loop))

    assert not is_jaxs(lambda n: lax.fori_loop(0, n, lambda _, h: jnp.tanh(h), H))
    assert is_jaxs(lambda n: jnp.gcd(n, 12))


@pytest.mark.parametrize("name", ["jax.make_user_context", "jax.interpreters.mlir._lowerings"])
@pytest.mark.quick(1)
def test_without_one_of_them_loops_stay_plain_and_explain_says_so(name):
    program = f"""
import jax, jax.interpreters.mlir, jax.numpy as jnp
del {name}
import jseq
jseq.enable()
f = lambda x: jax.lax.scan(lambda h, x: (h + x, None), 0.0, x)[0]
print(jseq.fuse(f)(jnp.ones(9)), jseq.explain(f, jnp.ones(9)))
"""
    printed = run_python("-c", program)
    assert "9.0 Recurrence" in printed and "this version of JAX lacks" in printed


def test_a_vmap_round_a_jit_reaches_the_loops_of_a_scalar_gradient():
    def loss(a, x):
        return lax.scan(lambda h, x: (jnp.tanh(a * h + x),) * 2, 0.0, x)[1].sum()

    x = np.random.default_rng(0).normal(size=(256, 500)).astype(np.float32)
    one = jax.jit(jax.grad(jseq.fuse(loss)))
    many = jax.jit(jax.vmap(one, (None, 0)))
    assert ways_in(one.lower(0.5, x[0])) == set()
    assert ways_in(many.lower(0.5, x)) == {Way.MACHINE_CODE}
    assert_close(many(0.5, x), jax.vmap(jax.grad(loss), (None, 0))(0.5, x), 1e-4)
