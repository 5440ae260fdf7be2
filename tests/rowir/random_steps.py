"""Random cells, made of everything that the kernel's interpreter claims to run."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, nn

WIDTHS = (1, 2, 3, 5, 8, 12, 16, 17, 24, 33, 40)


@jax.custom_jvp
def doubled_slope(a):
    return jnp.tanh(a)


doubled_slope.defjvp(lambda p, t: (doubled_slope(*p), 2 * jnp.cos(p[0]) * t[0]))


@jax.custom_vjp
def squashed_cotangent(a):
    return a


squashed_cotangent.defvjp(lambda a: (a, None), lambda _, d: (jnp.tanh(d),))

OF_ONE = [
    *(jnp.tanh, nn.sigmoid, nn.relu, nn.softplus, nn.gelu, nn.silu, nn.elu, nn.leaky_relu),
    *(nn.hard_sigmoid, nn.log_sigmoid, nn.soft_sign, nn.mish, nn.hard_tanh, nn.squareplus),
    *(jnp.sin, jnp.cos, jnp.abs, jnp.negative, lax.erf, doubled_slope, squashed_cotangent),
    *(nn.softmax, nn.log_softmax, lax.stop_gradient, jax.checkpoint(jnp.tanh)),
    functools.partial(nn.gelu, approximate=False),
    functools.partial(nn.standardize, epsilon=0.1),
    lambda a: a * lax.rsqrt(jnp.mean(a**2, -1, keepdims=True) + 0.1),
    lambda a: (a - a.mean(-1, keepdims=True)) / jnp.sqrt(a.var(-1, keepdims=True) + 0.1),
    lambda a: a - a.max(-1, keepdims=True) + 0.5 * a.min(-1)[:, None],
    lambda a: jnp.log(1.5 + jnp.tanh(a)) + jnp.exp(-(a**2)),
    lambda a: jnp.tanh(a) ** 3 + (1 + a * a) ** -0.75,
    lambda a: a + lax.stop_gradient(jnp.sign(a - 0.123) - a),
    lambda a: jnp.clip(a, -0.7, 0.9),
    lambda a: jnp.roll(a, 2, -1),
    lambda a: a[:, ::-1],
    lambda a: a[:, :1] * a,
    lambda a: jnp.where(a > 0.21, 1, -2) * a,
]
OF_TWO = [
    *(jnp.add, jnp.subtract, jnp.multiply, jnp.add, jnp.multiply, jnp.logaddexp),
    lambda a, b: jnp.maximum(a, b + 0.11),
    lambda a, b: jnp.minimum(a, b - 0.13),
    lambda a, b: a / (1 + b * b),
    lambda a, b: jnp.where((a > b + 0.17) | ~(b <= 0.37), a * 0.5, b),
    lambda a, b: (1 - nn.sigmoid(a)) * b + nn.sigmoid(a) * a,
    lambda a, b: jnp.einsum("bi,bi->b", jnp.tanh(a), jnp.tanh(b))[:, None] * a / a.shape[-1],
    lambda a, b: jnp.stack([a, b], 1).sum(1),
]


class Writer:
    """Writes a step. It makes the same choices each time, and notes what parameters it takes."""

    def __init__(self, seed, cell):
        self.rng, self.cell, self.shapes = np.random.default_rng(seed), cell, {}

    def choose(self, options):
        return options[self.rng.integers(len(options))]

    def parameter(self, *shape):
        name = f"p{len(self.shapes)}"
        self.shapes[name] = shape
        return jnp.zeros(shape) if self.cell is None else self.cell[name]

    def product(self, a, width):
        depth, way = a.shape[-1], self.rng.integers(7)
        if way == 0:
            result = a @ self.parameter(width, depth).T
        elif way == 1:
            result = jnp.einsum("ji,bi->bj", self.parameter(width, depth), a)
        elif way == 2:
            result = a @ self.parameter(2, depth + 1, width + 3)[1, 1:, 2:-1]
        elif way == 3:
            matrix = self.parameter(depth, width)
            result = a @ (matrix * lax.rsqrt(1 + (matrix**2).mean(0)))
        elif way == 4 and depth % 2 == width % 2 == 0:
            heads = a.reshape(len(a), 2, -1), self.parameter(2, depth // 2, width // 2)
            result = jnp.einsum("bhd,hde->bhe", *heads).reshape(len(a), width)
        else:
            result = a @ self.parameter(depth, width)
        return result + self.parameter(width) if self.rng.random() < 0.5 else result

    def of_width(self, values, width):
        a, way = self.choose(values[-4:] * 2 + values), self.rng.random()
        if a.shape[-1] >= width and way < 0.7:
            start = self.rng.integers(a.shape[-1] - width + 1)
            return a[:, start : start + width]
        if a.shape[-1] < width and way < 0.3:
            return jnp.concatenate([a, self.of_width(values, width - a.shape[-1])], -1)
        return self.product(a, width)

    def more(self, values):
        a, way = self.choose(values[-3:] * 2 + values), self.rng.integers(12)
        width = a.shape[-1]
        if way < 3:
            return [self.choose(OF_ONE)(a)]
        if way < 6:
            return [self.choose(OF_TWO)(a, self.of_width(values, width))]
        if way == 6:
            gain = self.parameter(*self.choose([(width,), (), (1, width)]))
            return [self.choose(OF_TWO[:3])(a, self.choose([jnp.exp, jnp.asarray])(gain))]
        if way == 7:
            joined = jnp.concatenate([a, self.choose(values)], -1)
            return jnp.split(self.product(joined, 2 * self.choose(WIDTHS)), 2, -1)
        if way == 8:
            width = self.choose(WIDTHS)
            return [sum(self.product(self.choose(values), width) for _ in range(3))]
        if way == 9 and width % 2 == 0:
            groups = a.reshape(len(a), *self.choose([(2, -1), (-1, 2)]))
            return [nn.softmax(groups, self.choose([1, 2])).reshape(a.shape)]
        return [self.product(a, self.choose(WIDTHS))]

    def step(self, x, state, y_widths):
        values = [*x, *state]
        for _ in range(self.rng.integers(3, 12)):
            values += self.more(values)
        new = [self.of_width(values, leaf.shape[-1]) for leaf in state]
        new = [jnp.tanh(a) if self.rng.random() < 0.7 else a for a in new]
        return [self.of_width(values + new, width) for width in y_widths], new


def random_cell(seed, rows):
    """A step, the shapes of its parameters, and the widths of its inputs and of its state."""
    rng = np.random.default_rng([seed, 1])
    x, state, y = (rng.choice(WIDTHS, rng.integers(*n)).tolist() for n in ((1, 3), (4,), (1, 3)))
    writer = Writer(seed, None)
    arrays = [[jax.ShapeDtypeStruct((rows, n), np.float32) for n in part] for part in (x, state)]
    jax.eval_shape(lambda *parts: writer.step(*parts, y), *arrays)

    def step(cell, x, state):
        return Writer(seed, cell).step(x, state, y)

    return step, writer.shapes, x, state
