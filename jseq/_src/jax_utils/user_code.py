"""Makes a user's step or activation safe to trace into a loop."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend import core

from jseq._src.jax_utils import jaxprs, trace_cache


class ChangedState(TypeError):
    """The function changed something that a loop would not carry. The argument says what."""

    def __str__(self) -> str:
        return (
            f"A step or an activation changed {self.args[0]}, which jseq cannot carry from one "
            "step to the next. Create parameters first, by calling the module once outside the "
            "loop. Pass random keys or masks in x, and counters and statistics in the state. Or "
            "write the loop with your framework's own scan, and put jseq.fuse round the model."
        )


def isolated(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, which may not change its framework's state, and whose rules may read tracers."""

    def watched(*arguments: Any) -> Any:
        with _linen_unchanged(), _haiku_unchanged():
            return function(*arguments)

    def call(*arguments: Any) -> Any:
        if trace_cache.jit_is_disabled():
            return function(*arguments)
        program, captured = jaxprs.traced(lambda: watched(*arguments))
        apply = functools.partial(_with_closed_rule, {})
        # Written out, a call's constants are arguments of the program that is kept.
        holds_arrays = jaxprs.holds_arrays(program.jaxpr)
        return program(captured, apply=jaxprs.inlining(apply) if holds_arrays else apply)

    return call


@contextlib.contextmanager
def unchanged(read: Callable[[], Any], what: str) -> Iterator[None]:
    """Raises if the tree that `read` gives has other leaves afterwards."""
    before = dict(jax.tree.leaves_with_path(read()))
    yield
    for path, leaf in jax.tree.leaves_with_path(read()):
        if before.get(path) is not leaf and not (type(leaf) is int and leaf == before.get(path, 0)):
            raise ChangedState(f"{what}{jax.tree_util.keystr(path)}")


@contextlib.contextmanager
def _linen_unchanged() -> Iterator[None]:
    if not (linen := sys.modules.get("flax.linen")):
        yield
        return

    def watching(module: Any) -> contextlib.AbstractContextManager[Any]:
        scope = getattr(module, "scope", None)
        trace = core.get_opaque_trace_state(convention="flax")
        # A module that the function itself binds, as `apply` does, goes with its trace.
        if scope is None or scope.root.trace_level == trace:
            return contextlib.nullcontext()

        def state() -> Any:
            draws = {name: n for name, n in scope.rng_counters.items() if isinstance(n, int)}
            return {**scope.root.variables(), "rngs": draws}

        return unchanged(state, "a linen module's ")

    def intercept(method: Any, arguments: Any, options: Any, context: Any) -> Any:
        with watching(context.module):
            return method(*arguments, **options)

    # `param`, `sow` and `make_rng` are not intercepted, so the module that is running is watched
    # too. Flax has no public name for it.
    running = getattr(getattr(linen.module, "_context", None), "module_stack", [None])[-1]
    with linen.intercept_methods(intercept), watching(running):
        yield


def _haiku_unchanged() -> contextlib.AbstractContextManager[Any]:
    def state() -> Any:
        haiku = sys.modules["haiku"]
        rngs = haiku.maybe_get_rng_sequence_state()
        return {"params": haiku.get_params(), "state": haiku.get_current_state(), "rngs": rngs}

    try:
        state()
    except (KeyError, ValueError):  # Haiku is not imported, or not transforming.
        return contextlib.nullcontext()
    return unchanged(state, "Haiku's ")


def _with_closed_rule(known: dict[int, Any], equation: Any, operands: list[Any]) -> Sequence[Any]:
    """Tracers that a `custom_jvp` rule reads become operands, or `jit` and `cond` would lose them.

    `known` has, by the tracers' ids, those that are already the operands of an outer rule.
    """
    if equation.primitive.name != "custom_jvp_call":
        return jaxprs.bind(equation, operands)
    moving = [n for n, a in enumerate(operands) if jaxprs.is_differentiable(jax.typeof(a))]
    with_tangents = functools.partial(jaxprs.jvp_of, equation)
    try:
        rule, reads = jaxprs.traced(with_tangents, operands, [operands[n] for n in moving])
    except Exception:  # A rule may raise anything. It will again if it is needed.
        reads = []
    if not any(isinstance(a, jax.core.Tracer) for a in reads):
        return jaxprs.bind(equation, operands)
    closed = jax.custom_jvp(lambda _, a: jaxprs.evaluated(jaxprs.body_of(equation), a))

    @closed.defjvp
    def closed_rule(primals: Any, tangents: Any) -> Any:
        inner = functools.partial(
            _with_closed_rule, dict(zip(map(id, reads), primals[0], strict=True))
        )
        return rule(primals[0], primals[1], [tangents[1][n] for n in moving], apply=inner)

    return closed([known.get(id(a), a) for a in reads], operands)
