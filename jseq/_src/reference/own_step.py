"""The scan of a step that jseq knows nothing about."""

import itertools
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jseq._src.core.operands import Flags
from jseq._src.jax_utils import jaxprs, trace_cache
from jseq._src.reference.directed import Step, Tree, checked_result, directed_scan, first_step
from jseq._src.reference.guard import unless_all_masked


def scan_step(
    step: Step, x: Tree, state: Tree, flags: Flags, reverse: bool, reset_state: Tree = None
) -> tuple[Tree, Tree]:
    """`reset_state` is as in `directed_scan`."""
    is_key = None if flags.resets is None else _old_style_keys(step, x, state)
    if not any(jax.tree.leaves(is_key)):
        return _scan(step, x, state, flags, reverse, reset_state)

    def converted(function: Any, tree: Tree) -> Tree:
        return jax.tree.map(
            lambda key, a: function(a) if key and a is not None else a, is_key, tree
        )

    def typed_step(x_t: Tree, typed: Tree) -> tuple[Tree, Tree]:
        y, new = checked_result(step(x_t, converted(jax.random.key_data, typed)), state)
        return y, converted(jax.random.wrap_key_data, new)

    if reset_state is not None:
        reset_state = converted(jax.random.wrap_key_data, reset_state)
    typed = converted(jax.random.wrap_key_data, state)
    y, final = _scan(typed_step, x, typed, flags, reverse, reset_state)
    return y, converted(jax.random.key_data, final)


def _old_style_keys(step: Step, x: Tree, state: Tree) -> Tree:
    """Which leaves of the state are such keys. Only their use tells them from other integers."""
    leaves, structure = jax.tree.flatten(state)
    if not any(leaf.dtype == np.uint32 for leaf in leaves):
        return None
    key_shape = jax.eval_shape(jax.random.PRNGKey, 0).shape
    program, captured = jaxprs.traced(lambda s, x: step(x, s), state, jax.tree.map(first_step, x))
    jaxpr = program.jaxpr
    found = [
        leaf.ndim > 1 and leaf.shape[-1:] == key_shape and _becomes_a_key(jaxpr, {variable})
        for leaf, variable in zip(leaves, jaxpr.invars[len(captured) :], strict=False)
    ]
    return jax.tree.unflatten(structure, found)


def _becomes_a_key(jaxpr: Any, words: set[Any]) -> bool:
    """Whether the variables in `words`, or other words made of them, are read as a key."""

    def is_word(atom: Any) -> bool:
        return not jaxprs.is_literal(atom) and atom in words and atom.aval.dtype == np.uint32

    for equation in jaxpr.eqns:
        name, given = equation.primitive.name, list(map(is_word, equation.invars))
        if name == "random_wrap" and given[0]:
            return True
        inner = list(core.jaxprs_in_params(equation.params))
        for one in inner if any(given) else ():  # Its arguments are the last of the operands.
            if _becomes_a_key(one, set(itertools.compress(one.invars[::-1], given[::-1]))):
                return True
        if any(given) and not name.startswith("random_"):
            words = words | set(equation.outvars)
    return False


def _scan(
    step: Step, x: Tree, state: Tree, flags: Flags, reverse: bool, reset_state: Tree
) -> tuple[Tree, Tree]:
    def scan(x: Tree, state: Tree, flags: Flags, reset_state: Tree) -> tuple[Tree, Tree]:
        return directed_scan(
            step, x, state, flags, reverse=reverse, guarded=True, reset_state=reset_state
        )

    arrays = x, state, flags, reset_state
    if flags.mask is None or trace_cache.jit_is_disabled():
        return scan(*arrays)
    program, captured = jaxprs.traced(scan, *arrays)
    return program(unless_all_masked(captured, flags.mask), *arrays)
