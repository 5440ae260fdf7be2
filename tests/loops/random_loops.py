"""Random scans: of arrays of any rank, with integers, keys, indices, inner loops and branches.

Sizes are drawn from a few, so that they often coincide. Each operation is smooth, or branches on
something that rounding cannot change, so that any back end must agree with the float64 scan.

As a program, it compiles each seed's loop as one function, and checks its results.
"""

import argparse
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, nn
from jax.scipy import linalg

import jseq
from jseq._src.backends.costs import Way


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


class Writer:
    """Writes a step. It makes the same choices each time, and notes what parameters it takes."""

    def __init__(self, seed, params, sizes):
        self.rng, self.params, self.sizes, self.shapes = (
            np.random.default_rng(seed),
            params,
            sizes,
            {},
        )

    def choose(self, options):
        return options[self.rng.integers(len(options))]

    def parameter(self, like, *shape):
        self.shapes[name := f"p{len(self.shapes)}"] = shape
        return jnp.zeros(shape, like.dtype) if self.params is None else self.params[name]

    def resized(self, a, width):
        return (
            a
            if a.shape[-1] == width and self.rng.random() < 0.7
            else a @ self.parameter(a, a.shape[-1], width)
        )

    def more(self, values, context):
        """A new value, with the leading axes of the others."""
        a, (time, token, key) = self.choose(values[-3:] * 2 + values), context
        b, width, rows = self.resized(self.choose(values), a.shape[-1]), a.shape[-1], a.shape[:-1]
        parameter, other = functools.partial(self.parameter, a), self.choose(self.sizes)

        is_odd = ((token * 7 + time) // 3 % 2).astype(a.dtype)

        def within_rows():
            outer = a[..., :, None] * self.resized(b, other)[..., None, :] + parameter(width, other)
            return self.choose([
                lambda: jnp.einsum("...ij,...i->...j", jnp.tanh(outer), b) / width,
                lambda: jnp.einsum("...ij,...j->...i", outer, jnp.tanh(outer[..., 0, :])) / other,
                lambda: jnp.einsum("...ij,ij->...j", outer, parameter(width, other)),
                lambda: nn.softmax(outer).mean(-2),
            ])()  # fmt: skip

        def solved():
            matrix = squashed(a)[..., :, None] * squashed(a)[..., None, :] + jnp.eye(
                width, dtype=a.dtype
            )
            if self.rng.random() < 0.5:
                return jnp.linalg.solve(matrix[..., ::-1], b[..., None])[..., 0]
            return linalg.cho_solve((jnp.linalg.cholesky(matrix), True), b[..., None])[..., 0]

        def inner_loop():
            matrix = parameter(width, width)
            if self.rng.random() < 0.5:
                return lax.fori_loop(0, 3, lambda n, c: c + 0.1 * n * jnp.tanh(c @ matrix + b), a)
            step, xs = lambda c, x: (jnp.tanh(c @ matrix + x),) * 2, jnp.stack([a, b])
            return lax.scan(step, b, xs, reverse=True)[1].sum(0)

        def branches():
            matrix = parameter(width, width)
            # The root has no finite slope, or value, at the steps that do not take it.
            taken = lambda a: jnp.tanh(a @ matrix) * jnp.sqrt(time - 1.5 + 0.1 * squashed(a))  # noqa: E731
            return lax.cond(time > 1, taken, lambda a: a * b, a)

        return self.choose([
            *[lambda: self.choose(OF_ONE)(a)] * 5,
            *[lambda: self.resized(a, other)] * 2,
            *[lambda: self.choose([jnp.add, jnp.multiply, jnp.logaddexp])(a, b)] * 3,
            lambda: a * parameter(*self.choose([(), (width,), a.shape])),
            lambda: jnp.concatenate([a, b], -1)[..., 1:],
            lambda: jnp.tanh(a @ (shared := parameter(width, other))) * (b @ shared),
            lambda: a + b[..., :0] @ parameter(0, width) + parameter(7, 0)[time].sum(),
            lambda: a + parameter(7, *self.choose([(width,), a.shape]))[time],
            lambda: jnp.where(time < jnp.arange(a.size).reshape(a.shape) % 5, a, b),
            lambda: a + parameter(5, width)[token % 5],
            lambda: a.at[..., time - 2].set(b[..., 0], mode=self.choose(["drop", "clip"])),
            lambda: a * jnp.take(parameter(3, width), token - 1, 0, mode="fill", fill_value=0.5),
            lambda: a + jnp.take_along_axis(b, (token % width)[..., None], -1),
            lambda: a + nn.one_hot(token, width, dtype=a.dtype) * is_odd[..., None],
            lambda: a + 0.3 * jax.random.normal(key, (*rows, width), np.float32),
            lambda: a * jax.random.bernoulli(key, np.float32(0.7), (width,)),
            within_rows,
            within_rows,
            inner_loop,
            branches,
            solved if width <= 5 else branches,
        ])()  # fmt: skip

    def step(self, layout, carry, x):
        (states, token, key), (time, given, shared) = carry, x
        key, now = jax.random.split(key)
        values = [given + shared, *(jnp.moveaxis(a, layout, -1) for a in states)]
        for _ in range(self.rng.integers(2, 7)):
            values.append(self.more(values, (time, token, now)))
        new = [
            jnp.tanh(self.resized(values[-1 - n], a.shape[layout])) for n, a in enumerate(states)
        ]
        # The input has no near ties, and the state makes the choice depend on it all the same.
        scores = (
            jnp.round(4 * given)
            + 0.1 * jnp.arange(given.shape[-1]) / given.shape[-1]
            + 1e-5 * new[0][..., :1]
        )
        token = (token + lax.argmax(scores, scores.ndim - 1, np.int32)) % 11
        y = self.choose([lambda a: a, jnp.mean, lambda a: a.sum(-1)])(values[-1])
        return ([jnp.moveaxis(a, -1, layout) for a in new], token, key), (y, token)


def random_loop(seed, sizes=(1, 2, 3, 3, 5, 8, 20)):
    """`f(arrays)`, which gives floats and integers, and its float32 arrays."""
    rng = np.random.default_rng([seed, 1])
    steps, reverse = int(rng.choice([1, 3, 6, 7])), bool(rng.random() < 0.3)
    rows = tuple(rng.choice(sizes[:-1], rng.choice([0, 1, 1, 1, 2])).tolist())
    layout, (width, *widths) = (
        int(rng.choice([-1, -1, 0])),
        rng.choice(sizes, rng.integers(2, 4)).tolist(),
    )

    def draw(*shape, scale=1.0):
        return np.float32(scale * rng.standard_normal(shape))

    def scan(writer, states, given, shared):
        first = states, jnp.zeros(rows, np.int32), jax.random.key(seed)
        xs = jnp.arange(steps, dtype=np.int32), given, shared
        (states, token, _), ys = lax.scan(
            lambda c, x: writer().step(layout, c, x), first, xs, reverse=reverse
        )
        return (states, ys[0]), (token, ys[1])

    states = [np.moveaxis(draw(*rows, n), -1, layout) for n in widths]
    arrays = states, draw(steps, *rows, width), draw(steps, *[(), (width,)][rng.integers(2)])
    planner = Writer(seed, None, sizes)
    jax.eval_shape(functools.partial(scan, lambda: planner), *arrays)
    params = {
        name: draw(*shape, scale=0.8 * max((1, *shape)) ** -0.5)
        for name, shape in planner.shapes.items()
    }
    return lambda a: scan(lambda: Writer(seed, a[0], sizes), *a[1:]), (params, *arrays)


def with_gradient(f):
    def loss(arrays):
        floats, integers = f(arrays)
        return sum(jnp.sin(a).sum() for a in jax.tree.leaves(floats)), (floats, integers)

    return jax.grad(loss, has_aux=True)


def assert_agree(got, expected, tolerance):
    got, expected = jax.tree.map(np.asarray, (got, expected))
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        exact = np.issubdtype(b.dtype, np.integer)
        assert a.shape == b.shape and np.isfinite(b).all()
        np.testing.assert_allclose(
            a, b, rtol=0, atol=0 if exact else tolerance * abs(b).max(initial=1)
        )


def check_as_one_function(seed, compile_only):
    """Seeds take turns at values and gradients, and at dtypes. Returns the marked loops' count."""
    f, arrays = random_loop(seed)
    transform = with_gradient if seed % 4 == 0 else lambda f: f
    with jax.enable_x64(seed % 3 == 0):
        arrays = jax.tree.map(lambda a: jnp.asarray(a, float), arrays)
        try:
            lowered = jax.jit(transform(jseq.fuse(f, implementation=Way.ONE_FUNCTION))).lower(
                arrays
            )
        except NotImplementedError:
            return 0
        # This turns off only LLVM's passes. XLA's own, where a compile fails, are the same.
        quick = {"xla_backend_optimization_level": 0}
        program = lowered.compile(quick if compile_only else None)
        if not compile_only:
            expected = jax.jit(transform(f), compiler_options=quick)(arrays)
            # The normal draws are float32 in both dtypes, and XLA rounds them as it fuses them.
            assert_agree(program(arrays), expected, 1e-7 if seed % 3 == 0 else 2e-4)
    return lowered.as_text().count("xla_cpu_small_call")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("--compile-only", action="store_true")
    options = parser.parse_args()
    for seed in range(options.first, options.first + options.count):
        print("seed", seed, end=" ", flush=True)
        print("marked", check_as_one_function(seed, options.compile_only), flush=True)
