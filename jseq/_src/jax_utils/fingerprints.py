"""Hashable stand-ins for jaxprs, which are equal where the programs are."""

import functools
import gc
import hashlib
import inspect
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jseq._src.jax_utils import jaxprs
from jseq._src.jax_utils.source_lines import OWN_FILES

_COMMUTATIVE = ("add", "mul", "max", "min")
_DEEPEST_RULE = 8
_WRAPPERS = "jax.", "jseq."
# JAX's classes that hold a rule, and where.
_HOLDERS = {"WrappedFun": ["f"], "CustomJVPTraced": ["jvp_rule"], "CustomVJPTraced": ["fwd", "bwd"]}


def fingerprint(jaxpr: Any) -> Hashable:
    """Equal for programs with the same operations, types and constants. It omits custom rules."""
    numbers = {var: n for n, var in enumerate((*jaxpr.constvars, *jaxpr.invars))}

    def name(atom: Any) -> Hashable:
        if jaxprs.is_literal(atom):
            return value_of(np.asarray(atom.val, atom.aval.dtype))
        return numbers[atom]

    lines: list[Any] = [tuple(var.aval for var in numbers), jaxprs.mark_on(jaxpr)]
    for equation in jaxpr.eqns:
        # A rule is a new function in every trace.
        settings = {
            key: value
            for key, value in equation.params.items()
            if not _has_rule(equation) or isinstance(value, core.Jaxpr | core.ClosedJaxpr | int)
        }
        if jaxprs.is_hijax_call(equation):
            settings = {"class": type(equation.params["_prim"]), "body": jaxprs.body_of(equation)}
        arranged = frozenset if equation.primitive.name in _COMMUTATIVE else tuple
        operands = arranged(map(name, equation.invars))
        lines.append((equation.primitive, operands, value_of(settings), equation.ctx))
        for var in equation.outvars:
            numbers[var] = len(numbers)
    return *lines, tuple((name(atom), atom.aval) for atom in jaxpr.outvars)


def value_of(value: Any) -> Hashable:
    """Equal for equal settings or constants. A tracer raises TypeError."""
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        return fingerprint(jaxprs.opened(value)), value_of(list(getattr(value, "consts", ())))
    if isinstance(value, dict):
        return tuple((key, value_of(part)) for key, part in value.items())
    if isinstance(value, tuple | list):
        return tuple(map(value_of, value))
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        return value.dtype, value_of(jax.random.key_data(value))
    if hasattr(type(value), "__array__") or isinstance(value, float | complex):
        array = np.asarray(value)  # By its bits, which tell 0.0 from -0.0.
        return array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()
    if inspect.isfunction(value) and module_of(value).startswith("jax.") and value.__closure__:
        # JAX wraps a user's callback anew in every trace.
        return value.__code__, value_of([cell.cell_contents for cell in value.__closure__])
    return value if isinstance(value, Hashable) else object()


def module_of(function: Any) -> str:
    return function.__globals__.get("__name__", "")


def has_users_rule(jaxpr: Any) -> bool:
    """Whether it has a derivative rule that is not jseq's, which a fingerprint does not show."""
    return any(map(_has_users_rule, jaxprs.equations_in(jaxpr)))


def rules_in(jaxpr: Any) -> Hashable | None:
    """Equal where the derivative rules are, and those that they call, to any order.

    It is None if a rule raises, reads a tracer, or calls new rules without end.
    """
    numbers: dict[Hashable, tuple[int, Any]] = {}  # The equation keeps its functions' ids in use.

    def described(jaxpr: Any, depth: int) -> Iterator[Hashable]:
        if depth > _DEEPEST_RULE:
            raise RecursionError
        for one in filter(_has_users_rule, jaxprs.equations_in(jaxpr)):
            derivative = derivative_of(one)
            # Two rules that trace alike may yet call different ones, unless they are one function.
            rule = value_of(derivative), frozenset(_functions_in(one.params, set()))
            if rule in numbers:
                yield numbers[rule][0]
            else:
                numbers[rule] = len(numbers), one
                yield rule[0], *described(derivative, depth + 1)

    try:
        return tuple(described(jaxpr, 0))
    except Exception:
        return None


def pulled_back(function: Callable[..., Any], *arguments: Any) -> Any:
    """Runs every rule that a first derivative of `function` would."""

    def floats(*arguments: Any) -> list[Any]:
        return list(filter(jaxprs.is_differentiable, jax.tree.leaves(function(*arguments))))

    results, pull_back = jax.vjp(floats, *arguments)
    return [a for a in jax.tree.leaves(pull_back(results)) if a.dtype != jax.dtypes.float0]


def derivative_of(equation: Any) -> Any:
    """The trace of its `custom_jvp` or `custom_vjp` rule."""

    def derivative(*operands: Any) -> Any:
        if jaxprs.name_of(equation) == "custom_vjp_call":
            return pulled_back(lambda *a: jaxprs.bind(equation, list(a)), *operands)
        return jaxprs.jvp_of(equation, operands, list(filter(jaxprs.is_differentiable, operands)))

    with equation.ctx.manager:
        return jax.make_jaxpr(derivative)(*(atom.aval for atom in equation.invars))


def _functions_in(value: Any, seen: set[int]) -> Iterator[int]:
    """The ids of the user's functions that JAX and jseq have wrapped in an equation's settings."""
    parts: Iterable[Any] = ()
    if inspect.isfunction(value) and module_of(value).startswith(_WRAPPERS):
        if id(value) not in seen:
            seen.add(id(value))
            parts = (one for cell in value.__closure__ or () for one in gc.get_referents(cell))
    elif isinstance(value, functools.partial):
        parts = value.func, value.args
    elif isinstance(value, dict | tuple | list):
        parts = value.values() if isinstance(value, dict) else value
    elif callable(value) and not str(getattr(value, "__module__", "")).startswith(_WRAPPERS):
        yield id(value)
    elif type(value).__name__ in _HOLDERS:
        parts = (getattr(value, name, None) for name in _HOLDERS[type(value).__name__])
    for part in parts:
        yield from _functions_in(part, seen)


def is_jseqs_call(equation: Any) -> bool:
    """Whether it calls one of jseq's functions with a rule of their own."""
    if equation.primitive.name not in ("custom_jvp_call", "custom_vmap_call"):
        return False
    called = jaxprs.opened(jaxprs.body_of(equation))
    # A user's rule that jseq has wrapped anew keeps a lambda as its body.
    is_named = "<" not in called.debug_info.func_name
    return is_named and str(called.debug_info.func_filename).startswith(OWN_FILES)


def _has_rule(equation: Any) -> bool:
    name = jaxprs.name_of(equation)
    return name in ("custom_jvp_call", "custom_vjp_call") or is_jseqs_call(equation)


def _has_users_rule(equation: Any) -> bool:
    return _has_rule(equation) and not is_jseqs_call(equation)
