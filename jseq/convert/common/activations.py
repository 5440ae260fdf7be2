"""Activations by name. They are static under `jit`, so equal ones compare and hash equal."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jseq._src.jax_utils.activations import same_function, scalars_in

Activation = Callable[[jax.Array], jax.Array]


def identity(x: jax.Array) -> jax.Array:
    return x


def keras2_hard_sigmoid(x: jax.Array) -> jax.Array:
    """Also ONNX's default. Keras 3's, x/6 + 0.5, is `jax.nn.hard_sigmoid`."""
    return jnp.clip(0.2 * x + 0.5, 0, 1)


_FORMULAS: dict[str, Callable[..., jax.Array]] = {
    "Affine": lambda x, alpha, beta: alpha * x + beta,
    "Elu": jax.nn.elu,
    "HardSigmoid": lambda x, alpha, beta: jnp.clip(alpha * x + beta, 0, 1),
    "LeakyRelu": jax.nn.leaky_relu,
    "ScaledTanh": lambda x, alpha, beta: alpha * jnp.tanh(beta * x),
    "ThresholdedRelu": lambda x, alpha: jnp.where(x <= alpha, 0, x),
}


_WITH_BETA = ("Affine", "HardSigmoid", "ScaledTanh")
_MOST_SCALARS = 4  # In any of the formulas.


@dataclasses.dataclass(frozen=True)
class Parametric:
    """An ONNX activation with its alpha and beta."""

    name: str
    arguments: tuple[float, ...]

    def __call__(self, x: jax.Array) -> jax.Array:
        return _FORMULAS[self.name](x, *self.arguments)

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(f'{value:g}' for value in self.arguments)})"


# A function's ONNX name, then its alpha and beta. Importers return the first of two synonyms.
_ONNX_FORMS: list[tuple[Any, str, tuple[float, ...]]] = [
    (jnp.tanh, "Tanh", ()),
    (jax.nn.sigmoid, "Sigmoid", ()),
    (lambda x: 1 / (1 + jnp.exp(-x)), "Sigmoid", ()),
    (jax.nn.relu, "Relu", ()),
    (lambda x: jnp.maximum(x, 0), "Relu", ()),
    (lambda x: jnp.where(x > 0, x, 0), "Relu", ()),
    (jax.nn.soft_sign, "Softsign", ()),
    (jax.nn.softplus, "Softplus", ()),
    (jax.nn.elu, "Elu", (1.0,)),
    (jax.nn.leaky_relu, "LeakyRelu", (0.01,)),
    (jax.nn.hard_sigmoid, "HardSigmoid", (1 / 6, 0.5)),
    (keras2_hard_sigmoid, "HardSigmoid", (0.2, 0.5)),
    (identity, "Affine", (1.0, 0.0)),
]


def exact_gelu(x: jax.Array) -> jax.Array:
    return jax.nn.gelu(x, approximate=False)


# Only the names that mean one thing in every framework.
BY_NAME: dict[str, Activation] = {
    "tanh": jnp.tanh,
    "sigmoid": jax.nn.sigmoid,
    "relu": jax.nn.relu,
    "relu6": jax.nn.relu6,
    "linear": identity,
    "identity": identity,
    "elu": jax.nn.elu,
    "selu": jax.nn.selu,
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "mish": jax.nn.mish,
    "softplus": jax.nn.softplus,
    "softsign": jax.nn.soft_sign,
    "hard_tanh": jax.nn.hard_tanh,
    "keras2_hard_sigmoid": keras2_hard_sigmoid,
    "keras3_hard_sigmoid": jax.nn.hard_sigmoid,
}


def from_onnx_form(name: str, arguments: tuple[float, ...]) -> Activation:
    for function, known_name, known in _ONNX_FORMS:
        if name == known_name and np.array_equal(*np.array([arguments, known], np.float32)):
            return function
    return Parametric(name, arguments)


def onnx_form(function: Activation, width: int) -> tuple[str, tuple[float, ...]] | None:
    """The ONNX activation that computes what `function` does on `width` units, if there is one."""
    if isinstance(function, Parametric):
        return function.name, function.arguments
    probe = jax.ShapeDtypeStruct((2, width), np.float32)
    for known, name, arguments in _ONNX_FORMS:
        if same_function(function, known, probe):
            return name, arguments
    scalars = scalars_in(function, probe)[:_MOST_SCALARS]
    for name in _FORMULAS:
        for arguments in itertools.product(scalars, repeat=1 + (name in _WITH_BETA)):
            if same_function(function, Parametric(name, arguments), probe):
                return name, arguments
    return None


def describe(value: object) -> str:
    """An option's value as a message shows it."""
    return getattr(value, "__name__", None) or repr(value)
