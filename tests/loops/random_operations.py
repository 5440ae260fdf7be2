"""What a random step is made of. Each operation gives a new value, with the rows of the others.

Each is smooth, or branches on something that rounding cannot change, so that any back end must
agree with the float64 scan. It takes the step's `Writer` and two values of one shape.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, nn
from jax.scipy import linalg

# XLA hands an operation on this many elements to a library.
LARGE = 4096


def squashed(a):
    return a / jnp.sqrt(1 + a * a)


OF_ONE = [
    *(jnp.tanh, nn.sigmoid, nn.softplus, nn.gelu, jnp.sin, jnp.arctan, jnp.arcsinh, lax.erf),
    *(
        nn.softmax,
        nn.log_softmax,
        jax.checkpoint(jnp.cos),
        jax.jit(jnp.negative),
        lax.stop_gradient,
    ),
    *(lambda a, f=f: f(0.9 * squashed(a)) for f in (jnp.tan, jnp.arcsin, jnp.arccos, jnp.arctanh)),
    *(lambda a, f=f: f(2 + squashed(a)) / 4 for f in (jnp.sinh, jnp.cosh, jnp.cbrt, jnp.arccosh)),
    lambda a: jnp.arctan2(a, 1.5),
    lambda a: jnp.cumsum(a, -1) / a.shape[-1],
    lambda a: lax.cumprod(squashed(a), a.ndim - 1, reverse=True),
    lambda a: a - nn.logsumexp(a, -1, keepdims=True),
    lambda a: a * jnp.prod(squashed(a), -1, keepdims=True),
    lambda a: a - a.mean(0),
    lambda a: jnp.roll(a, 1, -1),
    lambda a: a.at[..., 0].add(a[..., -1]),
    lambda a: a.at[(-1,) * a.ndim].set(0.5),
    lambda a: jnp.flip(a, 0),
    lambda a: jnp.concatenate([a[..., :0], a], -1) + jnp.cos(a[..., :0]).sum(-1, keepdims=True),
    lambda a: a * jnp.diagonal(squashed(a)[..., None] + a[..., None, :], 0, -2, -1),
]


def identity_like(a):
    return jnp.eye(a.shape[-1], dtype=a.dtype)


def positive_matrix(a):
    return squashed(a)[..., :, None] * squashed(a)[..., None, :] + identity_like(a)


def solve(matrix, b):
    return jnp.linalg.solve(matrix[..., ::-1], b[..., None])[..., 0]


def solve_positive(matrix, b):
    return linalg.cho_solve((jnp.linalg.cholesky(matrix), True), b[..., None])[..., 0]


def for_each_row(f, a, *others):
    return functools.reduce(lambda f, _: jax.vmap(f), a.shape[:-1], f)(a, *others)


def within_rows(w, a, b):
    width, other = a.shape[-1], w.choose(w.sizes)
    outer = a[..., :, None] * w.resized(b, other)[..., None, :] + w.parameter(width, other)
    return w.one_of(
        lambda: jnp.einsum("...ij,...i->...j", jnp.tanh(outer), b) / width,
        lambda: jnp.einsum("...ij,...j->...i", outer, jnp.tanh(outer[..., 0, :])) / other,
        lambda: jnp.einsum("...ij,ij->...j", outer, w.parameter(width, other)),
        lambda: nn.softmax(outer).mean(-2),
    )


def inner_scan(w, a, b):
    matrix = w.parameter(a.shape[-1], a.shape[-1])
    step, xs = lambda c, x: (jnp.tanh(c @ matrix + x),) * 2, jnp.stack([a, b])
    return w.one_of(
        lambda: lax.fori_loop(0, 3, lambda n, c: c + 0.1 * n * jnp.tanh(c @ matrix + b), a),
        lambda: lax.scan(step, b, xs, reverse=True)[1].sum(0),
    )


def branches(w, a, b):
    matrix = w.parameter(a.shape[-1], a.shape[-1])
    # The root has no finite slope, or value, at the steps that do not take it.
    taken = lambda a: jnp.tanh(a @ matrix) * jnp.sqrt(w.time - 1.5 + 0.1 * squashed(a))  # noqa: E731
    return lax.cond(w.time > 1, taken, lambda a: a * b, a)


def common(w, a, b):
    (*rows, width), other = a.shape, w.choose(w.sizes)
    time, token, key, parameter = w.time, w.token, w.key, w.parameter
    is_odd = ((token * 7 + time) // 3 % 2).astype(a.dtype)
    return w.one_of(
        *[lambda: w.choose(OF_ONE)(a)] * 5,
        *[lambda: w.resized(a, other)] * 2,
        *[lambda: w.choose([jnp.add, jnp.multiply, jnp.logaddexp])(a, b)] * 3,
        lambda: a * parameter(*w.choose([(), (width,), a.shape])),
        lambda: jnp.concatenate([a, b], -1)[..., 1:],
        lambda: jnp.tanh(a @ (shared := parameter(width, other))) * (b @ shared),
        lambda: a + b[..., :0] @ parameter(0, width) + parameter(7, 0)[time].sum(),
        lambda: a + parameter(7, *w.choose([(width,), a.shape]))[time],
        lambda: jnp.where(time < jnp.arange(a.size).reshape(a.shape) % 5, a, b),
        lambda: a + parameter(5, width)[token % 5],
        lambda: a.at[..., time - 2].set(b[..., 0], mode=w.choose(["drop", "clip"])),
        lambda: a * jnp.take(parameter(3, width), token - 1, 0, mode="fill", fill_value=0.5),
        lambda: a + jnp.take_along_axis(b, (token % width)[..., None], -1),
        lambda: a + nn.one_hot(token, width, dtype=a.dtype) * is_odd[..., None],
        lambda: a + 0.3 * jax.random.normal(key, (*rows, width), np.float32),
        lambda: a * jax.random.bernoulli(key, np.float32(0.7), (width,)),
        *[lambda: within_rows(w, a, b)] * 2,
        lambda: inner_scan(w, a, b),
        lambda: branches(w, a, b),
        lambda: w.choose([solve, solve_positive])(positive_matrix(a[..., :5]), b[..., :5]),
    )


def while_loop(w, a, b):
    """It has no reverse derivative."""
    matrix = lax.stop_gradient(w.parameter(a.shape[-1], a.shape[-1]))

    def repeated(a, count):
        body = lambda c: (jnp.tanh(c[0] @ matrix + a), c[1] + 1)  # noqa: E731
        return lax.while_loop(lambda c: c[1] < count % 4, body, (a, 0))[0]

    def root(a):
        square = 2 + squashed(a)
        is_far = lambda r: abs(r * r - square).max() > 1e-5  # noqa: E731
        return lax.while_loop(is_far, lambda r: (r + square / r) / 2, square)

    fixed = lax.stop_gradient(a)
    return b * w.one_of(
        lambda: repeated(fixed, w.choose([w.time, w.token.sum()])),
        lambda: for_each_row(repeated, fixed, w.token),
        lambda: root(fixed),
        lambda: for_each_row(root, fixed),
    )


def indexed(w, a, b):
    """Every method of `.at[]`, with indices that may be negative, repeated or out of range."""
    rare = ["subtract", "multiply", "divide", "power", "min", "max"]
    name = w.choose(["set", "add", "get"] * 2 + ["apply"] * 2 + rare)
    width, mode = a.shape[-1], w.choose([None, "clip", "fill"])
    options = {"mode": mode, "wrap_negative_indices": w.choose([True, True, False])}
    form = w.choose(["one", "whole", "slice", "distinct", "several", "pairs"])

    def of_row(row, other, token):
        at = w.choose([token, w.time]) - 2
        index = {
            "one": at,
            "whole": np.s_[:],
            "slice": np.s_[::-2],
            "distinct": (at + np.arange(min(width, 3))) % width,
            "several": at * np.array([1, -1, 0, 1, 9]),
            "pairs": (at + np.array([0, 1, 1]), at - np.array([0, 3, 3])),
        }[form]
        array = 1.5 + squashed(jnp.stack([row, other]) if form == "pairs" else row)
        part, shape = array.at[index], jax.eval_shape(lambda: array[index]).shape
        if name == "get":
            read = part.get(**options, fill_value=0.5)
            return row * jnp.resize(read, width)
        if name == "apply":
            return part.apply(jnp.cos, **options).reshape(-1, width).mean(0)
        # Which of several writes to one place wins is not defined.
        are_equal = name == "set" and form in ("several", "pairs")
        updates = 1 + 0.4 * jnp.resize(jnp.sin(other[: 1 if are_equal else None]), shape)
        return getattr(part, name)(updates, **options).reshape(-1, width).mean(0)

    if name in ("apply", "multiply", "divide", "power"):  # JAX cannot differentiate them all.
        return b * for_each_row(of_row, *lax.stop_gradient((a, b)), w.token)
    return for_each_row(of_row, a, b, w.token)


def must_not_run(a):
    raise AssertionError("the untaken side of a cond has run")


def guarded_hazard(w, a, b):
    """A `cond` whose untaken side would give an infinity, a NaN or an error."""
    hazard = w.choose([jnp.reciprocal, jnp.log, jnp.sqrt, lax.rsqrt])
    zero, scale = w.parameter(scale=0), w.parameter()
    is_on = w.choose([w.time, w.token.sum()]) % 2
    state, shared = is_on * (1.5 + squashed(a)), 1 + scale**2

    def per_row(row, token):
        gate = token % 2 * (1.5 + squashed(row))
        return lax.cond(token % 2, lambda: hazard(gate), lambda: row)

    def call_back():
        given = lax.stop_gradient(w.choose([a, w.given]))
        host = lambda: jax.pure_callback(must_not_run, given, given, vmap_method="sequential")  # noqa: E731
        return a + lax.cond(w.time < 0, host, lambda: given)[..., :1]

    return w.one_of(
        lambda: lax.cond(zero > 0, lambda: a / zero, lambda: a),
        lambda: lax.cond(zero > 0, lambda: a * hazard(zero), lambda: a * b),
        lambda: lax.cond(is_on, lambda: b * hazard(state), lambda: a),
        lambda: lax.cond(is_on, lambda s: a * hazard(s), lambda _: b, is_on * shared),
        lambda: lax.switch(is_on * 2, [lambda: a, lambda: b * hazard(zero), lambda: b / state]),
        lambda: for_each_row(per_row, a, w.token),
        call_back,
    )


SPECIAL = np.float32([0.0, -0.0, np.inf, -np.inf, np.nan, 1, -1])
OF_SPECIAL = [
    *(jnp.exp, jnp.expm1, jnp.log, jnp.log1p, jnp.sqrt, lax.rsqrt, jnp.cbrt, jnp.reciprocal),
    *(jnp.tanh, jnp.sin, jnp.arctan, jnp.arcsinh, jnp.sinh, lax.erf, nn.sigmoid, nn.softplus),
    *(jnp.negative, jnp.abs, jnp.sign, jnp.floor, jnp.ceil, jnp.trunc, jnp.square, nn.relu),
    *(
        lambda a, f=f: f(a, jnp.roll(a, 1, -1))
        for f in (jnp.add, jnp.multiply, jnp.divide, jnp.maximum, jnp.arctan2, jnp.logaddexp)
    ),
    lambda a: a.max(-1, keepdims=True),
    lambda a: lax.cummin(a, a.ndim - 1),
]


def special_values(w, a, b):
    """They are made from the state, and turned back into ordinary numbers."""
    fixed, width = squashed(lax.stop_gradient(a)), a.shape[-1]
    places = w.token[..., None] + w.time + np.arange(width)

    def kind_of_result():
        c = w.choose(OF_SPECIAL)(jnp.asarray(SPECIAL)[places % 7] * (1.5 + 0.25 * fixed))
        sign = jnp.where(jnp.signbit(c), -1, 1)
        kind = jnp.select([jnp.isnan(c), jnp.isinf(c), c == 0], [0, 3 * sign, 2 * sign], sign)
        return a + kind.astype(a.dtype) / 4

    def infinite_variance():
        small, is_missing = fixed[..., :4], places[..., :4, None] % 3 == 0
        is_infinite = is_missing & (identity_like(small) > 0)
        return b[..., :4] * solve_positive(
            jnp.where(is_infinite, np.inf, positive_matrix(small)), small
        )

    is_hidden = (places % 2 == 0) & (np.arange(width) > 0)
    return w.one_of(
        *[kind_of_result] * 4,
        lambda: nn.softmax(jnp.where(is_hidden, -np.inf, a)),
        lambda: b * (w.choose([jnp.exp, nn.sigmoid])(0.2 * fixed - 87.1) * 6e37),
        lambda: b * (jnp.exp2(0.2 * fixed - 125.7) * 6e37),
        infinite_variance,
    )


def with_parameters(w, a, b):
    """A back end that ignored the primitive's parameter would be far out."""
    width = a.shape[-1]
    small = (11 * w.token[..., None] - np.arange(width, dtype=np.int32)).astype(np.int8)

    def cancelling():
        one, large = jnp.ones_like(a[..., :1]), jnp.full((1, width), 1e6, a.dtype)
        matrix = jnp.concatenate([large, w.parameter(width, width), -large])
        return jnp.dot(jnp.concatenate([one, a, one], -1), matrix, precision="F64_F64_F64")

    def widened():
        matrix = np.int8(np.arange(width**2).reshape(width, width) % 7)
        return a + jnp.sin(jnp.dot(small, matrix, preferred_element_type=np.int32).astype(a.dtype))

    return w.one_of(
        *[lambda: a + lax.mul(small, small, out_dtype=a.dtype) / 5000] * 2,
        cancelling,
        widened,
        lambda: jnp.dot(a, w.parameter(width, width), precision="highest"),
        lambda: a + lax.round(small.astype(a.dtype) / 2, w.choose(list(lax.RoundingMethod))) % 2,
    )


def large(w, a, b):
    def spread(size):
        return jnp.linspace(0, 1, LARGE // size + w.choose([0, 1, 1, 9]) + 1, dtype=a.dtype)[1:]

    def long_dot():
        whole = w.choose([a, a.ravel()])
        long = (whole[..., None] * spread(whole.shape[-1])).reshape(*whole.shape[:-1], -1)
        return b + jnp.vecdot(long, jnp.cos(long))[..., None] / LARGE

    def many_solves():
        matrix = positive_matrix(a[..., :4])[..., None, :, :]
        matrices = matrix + spread(matrix.size)[:, None, None] * identity_like(matrix)
        return w.choose([solve, solve, solve_positive])(matrices, b[..., None, :4]).mean(-2)

    return w.one_of(long_dot, many_solves)


# A loop has only one of these, since with several it would nearly always stay on the scan.
THEMES = [common, indexed, guarded_hazard, special_values, with_parameters, while_loop, large]
