"""`h = a*h + b`, by jseq and in the two ways that people write it by hand."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jseq
from bench.cases import Case
from bench.contenders import Trial, jax_trials


def ours(a: jax.Array, b: jax.Array) -> jax.Array:
    return jseq.linear_recurrence(a, b)[0]


def scan(a: jax.Array, b: jax.Array) -> jax.Array:
    def step(h: jax.Array, now: tuple) -> tuple[jax.Array, jax.Array]:
        h = (a if now[0] is None else now[0]) * h + now[1]
        return h, h

    return lax.scan(step, jnp.zeros_like(b[0]), (None if a.ndim == 1 else a, b))[1]


def associative(a: jax.Array, b: jax.Array) -> jax.Array:
    def join(first: tuple, then: tuple) -> tuple:
        return first[0] * then[0], then[0] * first[1] + then[1]

    if a.ndim == 1:  # Its powers are the same for every row.
        a = jnp.broadcast_to(a, (len(b), 1, len(a)))
    return lax.associative_scan(join, (a, b))[1]


FORMS = {form.__name__: form for form in (ours, scan, associative)}


def make_inputs(case: Case) -> tuple[np.ndarray, np.ndarray]:
    rng, shape = np.random.default_rng(0), (case.steps, case.batch, case.hidden)
    a = rng.uniform(0.5, 0.99, shape[-1:] if case.constant else shape).astype(np.float32)
    b = rng.standard_normal(shape, np.float32)
    if case.complex:
        a = a * np.exp(1j * rng.random(a.shape, np.float32))
        b = b + 1j * rng.standard_normal(shape, np.float32)
    return a, b


def build(case: Case, form: str = "ours") -> Trial:
    """The gradient of `sum(|h|**2)` in `a` and `b`."""

    def loss(a: jax.Array, b: jax.Array) -> jax.Array:
        h = FORMS[form](a, b)
        return jnp.sum((h * h.conj()).real)

    return jax_trials.jitted_trial(
        jax.grad(loss, (0, 1)),
        *jax.device_put(make_inputs(case)),
        read=lambda grads: dict(zip("ab", map(np.asarray, grads), strict=True)),
    )
