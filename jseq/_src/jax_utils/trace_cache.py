"""Compiles calls whose options may hold a user's functions, and says when a program is reused.

What such a function reads cannot be known without running it. So it is traced on every call, and a
program is reused when the trace is the same. The arrays that it reads become arguments.
"""

import contextvars
import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.extend import backend

from jseq._src.jax_utils import fingerprints, jaxprs, onnx_tracing
from jseq._src.jax_utils.fingerprints import fingerprint, has_users_rule, module_of, value_of
from jseq._src.jax_utils.jaxprs import Traced

Result = TypeVar("Result")
_KEPT_PROGRAMS = 64
JAX_MODULES = (jax.nn, jax.numpy, jax.lax)
_is_for_sharing = contextvars.ContextVar("is_for_sharing", default=False)


def recent(function: Callable[..., Result]) -> Callable[..., Result]:
    """`function`, which remembers its latest results until `jax.clear_caches()`."""
    cached = functools.lru_cache(_KEPT_PROGRAMS)(function)
    backend.register_backend_cache(cached, f"jseq's {function.__name__}")
    return cached


def jit_on_options(function: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.jit` for `function(options, *arrays)`, with `options` static."""
    cached = jax.jit(function, static_argnums=0)

    @functools.wraps(function)
    def call(options: Any, *arrays: Any) -> Any:
        if onnx_tracing.is_active():
            return function(options, *arrays)
        if all(map(is_fixed, filter(callable, jax.tree.leaves(options, is_leaf=callable)))):
            return cached(options, *arrays)
        fresh = inlined(functools.partial(function, options))
        if is_staging() or jit_is_disabled():
            return fresh(*arrays)
        token = _is_for_sharing.set(True)
        try:
            program, captured = jaxprs.traced(fresh, *arrays)
        finally:
            _is_for_sharing.reset(token)
        return compiled(program, captured, arrays)(captured, *arrays)

    return call


def inlined(function: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.jit` with no inner program, which would keep the arrays that it reads as constants."""
    # Where JAX has these choices, True means a later one.
    early: Any = getattr(getattr(jax, "Inline", None), "JAX_EARLY", True)
    return jax.jit(function, inline=early)


def jit_is_disabled() -> bool:
    """Whether the user is debugging, and wants functions run on values and not on tracers."""
    return jax.config.jax_disable_jit  # type: ignore[attr-defined]


def is_fixed(function: Any) -> bool:
    """Whether it is JAX's own or jseq's own, and so reads nothing that can change."""
    if dataclasses.is_dataclass(function):  # An activation that holds only numbers.
        return type(function).__module__.startswith("jseq.")
    own = inspect.isfunction(function) and module_of(function).startswith("jseq.")
    return (own and not function.__closure__) or is_jaxs_own(function)


def comes_from_jax(f: Any) -> bool:
    return hasattr(f, "__name__") and str(getattr(f, "__module__", "")).startswith("jax.")


def is_jaxs_own(f: Any) -> bool:
    """Whether `f` is itself a public function of JAX's, which reads nothing that can change."""
    return comes_from_jax(f) and any(vars(m).get(f.__name__) is f for m in JAX_MODULES)


def is_staging() -> bool:
    """Whether a program is being traced, within which nothing needs compiling."""
    return isinstance(jax.lax.iota(np.int32, 1), jax.core.Tracer)


def constants_become_arguments() -> bool:
    """Whether the trace goes to `compiled`, where other values of its constants are to reuse it."""
    return _is_for_sharing.get()


def compiled(program: Traced, captured: Sequence[Any], arguments: Any) -> Callable[..., Any]:
    """`program` under a `jit` that equal programs share."""
    if jaxprs.holds_arrays(program.jaxpr):
        return program
    key: tuple[Hashable, ...] = program.results, fingerprint(program.jaxpr)
    leaves = jax.tree.leaves((captured, arguments))
    if any(isinstance(a, jax.core.Tracer) for a in leaves) and has_users_rule(program.jaxpr):
        # A derivative rule is code that this trace has not run.
        try:
            both_ways = functools.partial(fingerprints.pulled_back, program)
            pull_back, reads = jaxprs.traced(both_ways, captured, *arguments)
            key += fingerprint(pull_back.jaxpr), value_of(reads)
        except Exception:  # A rule reads a tracer or raises, or there is no reverse derivative.
            return program
        if (deeper := fingerprints.rules_in(program.jaxpr)) is None:
            return program
        key += (deeper,)
    return _compiled(_Keyed(key, program))


@dataclasses.dataclass(frozen=True)
class _Keyed:
    key: Hashable
    program: Traced = dataclasses.field(compare=False)


@recent
def _compiled(keyed: _Keyed) -> Callable[..., Any]:
    return jax.jit(keyed.program.__call__)
