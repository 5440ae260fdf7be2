"""Holds a sharded program to a NumPy reference, and to the kernels that it should call."""

import re
from functools import partial

import jax
import numpy as np
import oracle
import pytest
from dispatch.sharding.meshes import place
from harness import (
    assert_close,
    kernels_in,
    normal,
)
from jax.sharding import AxisType

import jseq

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
MOVES = "all-gather", "all-to-all", "collective-permute"
STANDARD, TRACED = {"forward", "backward"}, {"interpret"}
native = partial(partial, implementation="native")
# Each kind of cell: the oracle's name for it, its structure, the call, and the kernels that run it.
CELLS = {
    "lstm": ("lstm", {}, jseq.lstm, STANDARD),
    "gru": ("gru", {"bidirectional": True}, jseq.gru, STANDARD),
    "variant": ("lstm", {"peepholes": True, "projection": 4}, native(jseq.lstm), TRACED),
    "own": ("gru", {}, native(jseq.unroll, jseq.gru_step), TRACED),
}


def cells(*quick, more=()):
    marked = [pytest.param(name, marks=pytest.mark.full) for name in more]
    return pytest.mark.parametrize("cell", [*quick, *marked])


def training(function):
    def loss(*args):
        outputs = function(*args)
        return oracle.dot(outputs, outputs), outputs

    return lambda *args: jax.grad(loss, range(len(args)), has_aux=True)(*args)


def assert_trains(function, reference, args, mesh, specs, kernels, moves=()):
    """Values and each leaf's gradient are the NumPy `reference`'s. Returns the compiled text."""
    with jax.set_mesh(mesh):
        placed = place(args, mesh, specs)
        compiled = jax.jit(training(function)).lower(*placed).compile()
        gradients, outputs = jax.device_get(compiled(*placed))
    assert_close(outputs, reference(*args))

    def loss(*args):
        outputs = reference(*args)
        return oracle.dot(outputs, outputs)

    leaves, structure = jax.tree.flatten(gradients)
    for n, leaf in enumerate(leaves):
        direction = [np.zeros_like(a) for a in leaves]
        direction[n] = normal(np.random.default_rng(n), *leaf.shape)
        slope = oracle.derivative(loss, args, structure.unflatten(direction))
        assert abs(np.vdot(leaf, direction[n]) - slope) < 1e-5 * (1 + np.abs(leaf).sum()), n
    text = compiled.as_text()
    assert kernels_in(text) == kernels
    assert not [name for name in MOVES if name in text and name not in moves]
    return text


def first_operands(text):
    """The shapes of `x` in the calls of the standard kernel."""
    return set(re.findall(r'"jseq_\w+ward\w+", operand_layout_constraints={f32\[([\d,]+)', text))
