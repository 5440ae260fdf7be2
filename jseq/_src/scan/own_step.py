"""The scan of a step that jseq knows nothing about."""

from typing import Any

import jax
import numpy as np

from jseq._src import programs
from jseq._src.layer import Flags
from jseq._src.scan import padding
from jseq._src.scan.directed import Step, Tree, checked_result, directed_scan, first_step


def scan_step(step: Step, x: Tree, state: Tree, flags: Flags, reverse: bool) -> tuple[Tree, Tree]:
    if flags.resets is None or not any(map(_is_like_old_keys, jax.tree.leaves(state))):
        return _scan(step, x, state, flags, reverse)
    # Only its use tells an old-style key, which a reset must leave alone, from other integers.
    program, _ = programs.traced(step, jax.tree.map(first_step, x), state)
    if "random_wrap" not in str(program.jaxpr):
        return _scan(step, x, state, flags, reverse)

    def converted(function: Any, tree: Tree) -> Tree:
        return jax.tree.map(
            lambda old, a: function(a) if _is_like_old_keys(old) else a, state, tree
        )

    def typed_step(x_t: Tree, typed: Tree) -> tuple[Tree, Tree]:
        y, new = checked_result(step(x_t, converted(jax.random.key_data, typed)), state)
        return y, converted(jax.random.wrap_key_data, new)

    y, final = _scan(typed_step, x, converted(jax.random.wrap_key_data, state), flags, reverse)
    return y, converted(jax.random.key_data, final)


def _is_like_old_keys(leaf: Any) -> bool:
    if leaf.dtype != np.uint32 or leaf.ndim < 2:
        return False
    return leaf.shape[-1:] == jax.eval_shape(jax.random.PRNGKey, 0).shape


def _scan(step: Step, x: Tree, state: Tree, flags: Flags, reverse: bool) -> tuple[Tree, Tree]:
    def scan(x: Tree, state: Tree, flags: Flags) -> tuple[Tree, Tree]:
        clean, spare = padding.with_a_real_step(x, state, flags, reverse)
        return directed_scan(step, clean, state, flags, reverse=reverse, spare=spare)

    if flags.mask is None or programs.jit_is_disabled():
        return scan(x, state, flags)
    program, captured = programs.traced(scan, x, state, flags)
    return program(padding.unless_all_masked(captured, flags.mask), x, state, flags)
