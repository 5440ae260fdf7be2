"""Compiles calls whose options may hold a user's functions, and says when a program is reused.

What such a function reads cannot be known without running it. So it is traced on every call, and a
program is reused when the trace is the same. The arrays that it reads become arguments.
"""

import dataclasses
import functools
import hashlib
import inspect
import os
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jseq._src.jax_utils import activations

_KEPT_PROGRAMS = 64


def jit_on_options(function: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.jit` for `function(options, *arrays)`, with `options` static."""
    cached = jax.jit(function, static_argnums=0)

    @functools.wraps(function)
    def call(options: Any, *arrays: Any) -> Any:
        if all(map(is_fixed, filter(callable, jax.tree.leaves(options, is_leaf=callable)))):
            return cached(options, *arrays)
        fresh = inlined(functools.partial(function, options))
        # Within a program that is being traced, nothing is compiled here.
        staged = isinstance(jax.lax.iota(np.int32, 1), jax.core.Tracer)
        if staged or jit_is_disabled():
            return fresh(*arrays)
        run, captured = traced(fresh, *arrays)
        return run.compiled_for(captured, arrays)(captured, *arrays)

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
    own = inspect.isfunction(function) and _module_of(function).startswith("jseq.")
    return (own and not function.__closure__) or activations.is_jaxs_own(function)


def _module_of(function: Any) -> str:
    return function.__globals__.get("__name__", "")


def traced(function: Callable[..., Any], *arguments: Any) -> tuple["Traced", list[Any]]:
    """`function` as it is now, for arguments of these types, and the arrays that it reads."""
    # JAX caches traces by the function's identity, hence a new function.
    closed, shapes = jax.make_jaxpr(lambda *a: function(*a), return_shape=True)(*arguments)
    # The arrays become its first arguments, so that a kept program does not keep them too.
    old, info = closed.jaxpr, closed.jaxpr.debug_info.with_unknown_names()
    jaxpr = core.Jaxpr((), (*old.constvars, *old.invars), old.outvars, old.eqns, old.effects, info)
    return Traced(jaxpr, jax.tree.structure(shapes)), list(closed.consts)


@dataclasses.dataclass(frozen=True, eq=False)
class Traced:
    """A function of the arrays that it read, and of its own arguments."""

    jaxpr: Any
    results: Any  # their structure

    def __call__(self, captured: list[Any], *arguments: Any) -> Any:
        values = jax.core.eval_jaxpr(self.jaxpr, (), *captured, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(self.results, values)

    def compiled_for(self, captured: list[Any], arguments: Any) -> Callable[..., Any]:
        key: tuple[Hashable, ...] = self.results, fingerprint(self.jaxpr)
        leaves = jax.tree.leaves((captured, arguments))
        if any(isinstance(a, jax.core.Tracer) for a in leaves) and has_users_rule(self.jaxpr):
            # A derivative rule is code that this trace has not run.
            try:
                pull_back, reads = traced(self._pull_back, captured, *arguments)
                key += fingerprint(pull_back.jaxpr), value_of(reads)
            except (TypeError, ValueError, NotImplementedError):
                # It has no reverse derivative, or a rule reads a tracer.
                return jax.jit(self.__call__)
        return _compiled(_Keyed(key, self))

    def _pull_back(self, *arguments: Any) -> Any:
        def floats(*arguments: Any) -> list[Any]:
            results = jax.tree.leaves(self(*arguments))
            return [a for a in results if jnp.issubdtype(a.dtype, jnp.inexact)]

        results, pull_back = jax.vjp(floats, *arguments)
        return [a for a in jax.tree.leaves(pull_back(results)) if a.dtype != jax.dtypes.float0]


@dataclasses.dataclass(frozen=True)
class _Keyed:
    key: Hashable
    program: Traced = dataclasses.field(compare=False)


@functools.lru_cache(_KEPT_PROGRAMS)
def _compiled(keyed: _Keyed) -> Callable[..., Any]:
    return jax.jit(keyed.program.__call__)


def _has_rule(equation: Any) -> bool:
    return equation.primitive.name in ("custom_jvp_call", "custom_vjp_call") or _is_own(equation)


def _is_own(equation: Any) -> bool:
    """Whether it calls one of jseq's functions with a rule of their own."""
    if equation.primitive.name not in ("custom_jvp_call", "custom_vmap_call"):
        return False
    (called,) = core.jaxprs_in_params(equation.params)
    return str(called.debug_info.func_filename).startswith(
        os.path.dirname(os.path.dirname(__file__))
    )


def has_users_rule(jaxpr: Any) -> bool:
    """Whether it has a derivative rule that is not jseq's, which a fingerprint does not show."""
    return any(
        (_has_rule(equation) and not _is_own(equation))
        or any(map(has_users_rule, core.jaxprs_in_params(equation.params)))
        for equation in jaxpr.eqns
    )


def fingerprint(jaxpr: Any) -> Hashable:
    """Equal for programs with the same operations, types and constants."""
    numbers = {var: n for n, var in enumerate((*jaxpr.constvars, *jaxpr.invars))}

    def name(atom: Any) -> Hashable:
        return (atom.aval, value_of(atom.val)) if isinstance(atom, core.Literal) else numbers[atom]

    lines: list[Any] = [tuple(var.aval for var in numbers)]
    for equation in jaxpr.eqns:
        # A rule is a new function in every trace.
        settings = {
            key: value
            for key, value in equation.params.items()
            if not _has_rule(equation) or isinstance(value, core.Jaxpr | core.ClosedJaxpr | int)
        }
        operands = tuple(map(name, equation.invars))
        lines.append((equation.primitive, operands, value_of(settings), equation.ctx))
        for var in equation.outvars:
            numbers[var] = len(numbers)
    return *lines, tuple(map(name, jaxpr.outvars))


def value_of(value: Any) -> Hashable:
    """Equal for equal settings or constants. A tracer raises TypeError."""
    if isinstance(value, core.ClosedJaxpr):
        return fingerprint(value.jaxpr), value_of(list(value.consts))
    if isinstance(value, core.Jaxpr):
        return fingerprint(value)
    if isinstance(value, dict):
        return tuple((key, value_of(part)) for key, part in value.items())
    if isinstance(value, tuple | list):
        return tuple(map(value_of, value))
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        return value.dtype, value_of(jax.random.key_data(value))
    if hasattr(type(value), "__array__") or isinstance(value, float | complex):
        array = np.asarray(value)  # By its bits, which tell 0.0 from -0.0.
        return array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()
    if inspect.isfunction(value) and _module_of(value).startswith("jax.") and value.__closure__:
        # JAX wraps a user's callback anew in every trace.
        return value.__code__, value_of([cell.cell_contents for cell in value.__closure__])
    return value if isinstance(value, Hashable) else object()
