"""Random scans: of arrays of any rank, with integers, keys, indices, inner loops and branches.

Sizes are drawn from a few, so that they often coincide.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from loops.random_operations import THEMES, common


class Results(NamedTuple):
    floats: Any
    integers: Any
    choices: Any  # among computed values, so rounding may change those that are near ties
    scores: Any  # of which each choice is the least


class Writer:
    """Writes a step. It makes the same choices each time, and notes what parameters it takes."""

    sizes = 1, 2, 3, 3, 5, 8, 20

    def __init__(self, seed, params):
        self.rng, self.theme = np.random.default_rng(seed), THEMES[seed % len(THEMES)]
        self.params, self.wanted = params, {}

    def choose(self, options):
        return options[self.rng.integers(len(options))]

    def one_of(self, *functions):
        return self.choose(functions)()

    def parameter(self, *shape, scale=0.8):
        self.wanted[name := f"p{len(self.wanted)}"] = shape, scale * max((1, *shape)) ** -0.5
        return jnp.zeros(shape, self.given.dtype) if self.params is None else self.params[name]

    def resized(self, a, width):
        is_kept = a.shape[-1] == width and self.rng.random() < 0.7
        return a if is_kept else a @ self.parameter(a.shape[-1], width)

    def choice_among(self, a):
        """The index of the least of some scores, and the scores."""
        scores = self.one_of(
            lambda: a,
            lambda: 0.7 * a + 0.3 * self.parameter(a.shape[-1]),
            lambda: (0.8 * a[..., None] - self.parameter(self.choose([2, 3]))) ** 2,
        )
        pick, sign = self.choose([(lax.argmax, -1), (lax.argmin, 1)])
        return pick(scores, scores.ndim - 1, np.int32), sign * lax.stop_gradient(scores)

    def step(self, layout, carry, x):
        (states, self.token, key), (self.time, self.given, shared) = carry, x
        key, self.key = jax.random.split(key)
        values = [self.given + shared, *(jnp.moveaxis(a, layout, -1) for a in states)]
        operations = [
            self.choose([common] * 3 + [self.theme]) for _ in range(self.rng.integers(1, 5))
        ]
        for operation in (*operations, self.theme):
            a = self.choose(values[-3:] * 2 + values)
            values.append(operation(self, a, self.resized(self.choose(values), a.shape[-1])))
        choice, scores = self.choice_among(values[-1])
        # The state needs the choice, which keeps it in the loop, but hardly feels a wrong one.
        nudge = 1e-9 * choice.reshape(*self.token.shape, -1)[..., :1].astype(self.given.dtype)
        new = [
            jnp.tanh(self.resized(values[-1 - n], a.shape[layout]) + nudge)
            for n, a in enumerate(states)
        ]
        # The input has no near ties, and the state makes the token depend on it all the same.
        places = jnp.arange(self.given.shape[-1]) / self.given.shape[-1]
        votes = jnp.round(4 * self.given) + 0.1 * places + 1e-5 * new[0][..., :1]
        token = (self.token + lax.argmax(votes, votes.ndim - 1, np.int32)) % 11
        y = self.choose([lambda a: a, jnp.mean, lambda a: a.sum(-1)])(values[-1])
        states = [jnp.moveaxis(a, -1, layout) for a in new]
        return (states, token, key), (y, token, choice, scores)


class RandomLoop(NamedTuple):
    under: Callable  # Given `fuse`, or the identity, it makes a function from arrays to `Results`.
    types: Any
    arrays: Callable  # draws them in a dtype, with values that float32 holds


def random_loop(seed, steps=None, rows=None):
    rng, sizes = np.random.default_rng([seed, 1]), Writer.sizes
    own_steps, reverse = int(rng.choice([1, 3, 6, 7, 7])), bool(rng.random() < 0.3)
    own_rows = tuple(rng.choice(sizes[:-1], rng.choice([0, 1, 1, 1, 2])).tolist())
    steps, rows, layout = steps or own_steps, rows or own_rows, int(rng.choice([-1, -1, 0]))
    width, *widths = rng.choice(sizes, rng.integers(2, 4)).tolist()
    has_xs, has_ys = rng.random(2) < 0.75
    mapping = rng.choice(["none", "none", "none", "inside", "outside"])

    def scan(writer, states, given, shared):
        def step(carry, x):
            own, count, total = carry
            own, ys = writer().step(layout, own, x if has_xs else (count, given, shared))
            return (own, count + 1, total if has_ys else total + (ys[0] ** 2).mean()), ys

        own = states, jnp.zeros(rows, np.int32), jax.random.key(seed)
        first = own, np.int32(0), jnp.zeros((), given.dtype)
        xs = (jnp.arange(steps, dtype=np.int32), given, shared) if has_xs else None
        ((states, token, _), _, total), ys = lax.scan(step, first, xs, steps, reverse)
        if has_ys:
            return Results((states, ys[0]), (token, ys[1]), *ys[2:])
        return Results((states, total), token, None, None)

    def of_shape(*shape):
        return jax.ShapeDtypeStruct(shape, np.float32)

    time = (steps,) * int(has_xs)
    inputs = (
        [of_shape(*((n, *rows) if layout == 0 else (*rows, n))) for n in widths],
        of_shape(*time, *rows, width),
        of_shape(*time, *[(), (width,)][rng.integers(2)]),
    )
    planner = Writer(seed, None)
    jax.eval_shape(functools.partial(scan, lambda: planner), *inputs)
    types = {name: of_shape(*shape) for name, (shape, _) in planner.wanted.items()}, *inputs
    scales = {name: scale for name, (_, scale) in planner.wanted.items()}, [1] * len(widths), 1, 1
    axes = [(None, 0, 0, None), (None, None, 0, 0), (None, 0, None, None), (0, 0, 0, 0)][
        rng.integers(4)
    ]
    if mapping != "none":
        mapped = functools.partial(jax.tree.map, lambda a: of_shape(3, *a.shape))
        types = tuple(a if axis is None else mapped(a) for a, axis in zip(types, axes, strict=True))

    def under(fuse):
        def f(arrays):  # It is new each time, so that no trace of it is reused.
            return scan(lambda: Writer(seed, arrays[0]), *arrays[1:])

        if mapping == "inside":
            return fuse(jax.vmap(f, (axes,)))
        return jax.vmap(fuse(f), (axes,)) if mapping == "outside" else fuse(f)

    def arrays(dtype):
        normal = np.random.default_rng([seed, 2]).standard_normal
        draw = lambda a, scale: np.array(scale * normal(a.shape), np.float32).astype(dtype)  # noqa: E731
        return jax.tree.map(draw, types, scales)

    return RandomLoop(under, types, arrays)
