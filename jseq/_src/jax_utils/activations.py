"""Recognises an activation by what it computes, and lets JAX's own activations be pickled."""

import dataclasses
import functools
import pkgutil
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import numpy as np

from jseq._src.jax_utils import jaxprs
from jseq._src.jax_utils.fingerprints import fingerprint, has_users_rule, rules_in, value_of
from jseq._src.jax_utils.trace_cache import JAX_MODULES, comes_from_jax, is_jaxs_own
from jseq._src.jax_utils.user_code import ChangedState

Function = Callable[..., Any]

_PROBE = jax.ShapeDtypeStruct((3, 5), np.float32)


def same_function(f: Function, g: Function, probe: jax.ShapeDtypeStruct = _PROBE) -> bool:
    """Whether `f` and `g` trace to the same operations, constants and derivative rules.

    `jit` wrappers make no difference. A function that reads a tracer, has an effect or cannot be
    traced is the same only as itself. A function may branch on its argument's shape or dtype, so
    pass those as `probe` where they are known.
    """
    if f is g:
        return True
    if is_jaxs_own(f) and is_jaxs_own(g):
        return _same_jax_function(f, g, probe)
    return _trace_alike(f, g, probe)


def scalars_in(f: Function, probe: jax.ShapeDtypeStruct = _PROBE) -> list[float]:
    """The numbers that `f` computes with, such as a leaky ReLU's slope."""
    trace = _trace(f, probe)
    operands = [a for one in jaxprs.equations_in(trace.jaxpr) for a in one.invars] if trace else []
    scalars = (a for a in operands if jaxprs.is_literal(a) and a.aval.dtype.kind == "f")
    return list(dict.fromkeys(float(np.asarray(a.val, a.aval.dtype)) for a in scalars))


def picklable(f: Any) -> Any:
    """What to put in place of `f` in the result of `__getstate__` or `__reduce__`.

    Pickle cannot find most of JAX's activations by name, and `deepcopy` and cloudpickle clone them.
    Under all three, the stand-in comes back as JAX's own function. Any other value is returned.
    """
    if type(f) is functools.partial:
        return functools.partial(picklable(f.func), *f.args, **f.keywords)
    for module, name in _possible_names(f):
        if name in vars(module) and same_function(vars(module)[name], f):
            return _ByName(f"{module.__name__}:{name}")
    return f


def by_value(f: Any) -> Any:
    """`f`, or if it is one of JAX's own with some numbers filled in, one that equals its copies."""
    if type(f) is functools.partial and is_jaxs_own(f.func) and not f.args:
        options = tuple((name, type(value), value) for name, value in sorted(f.keywords.items()))
        if all(kind in (bool, int, float) for _, kind, _ in options):
            return _WithOptions(f.func, options)
    return f


@dataclasses.dataclass(frozen=True)
class _WithOptions:
    function: Function
    options: tuple[tuple[str, type, float], ...]

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.function(x, **{name: value for name, _, value in self.options})


def _possible_names(f: Any) -> list[tuple[Any, str]]:
    if comes_from_jax(f):
        return [(module, f.__name__) for module in JAX_MODULES]
    if type(f) is type(jax.nn.sigmoid) and not hasattr(f, "__name__"):  # A copy loses its name.
        names = [name for name, own in vars(jax.nn).items() if type(own) is type(f)]
        return [(jax.numpy, "tanh"), (jax.numpy, "exp"), *((jax.nn, name) for name in names)]
    return []


@dataclasses.dataclass(frozen=True)
class _ByName:
    name: str

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return pkgutil.resolve_name(self.name)(*args, **kwargs)

    def __reduce__(self) -> tuple[Function, tuple[str]]:
        return pkgutil.resolve_name, (self.name,)


def _trace_alike(f: Function, g: Function, probe: jax.ShapeDtypeStruct) -> bool:
    first, second = _trace(f, probe), _trace(g, probe)
    if first is None or second is None or first.key != second.key:
        return False
    if not has_users_rule(first.jaxpr):
        return True
    first, second = (_trace(functools.partial(_with_tangent, h), probe, probe) for h in (f, g))
    if first is None or second is None or first.key != second.key:
        return False
    return (deeper := rules_in(first.jaxpr)) is not None and deeper == rules_in(second.jaxpr)


_same_jax_function = functools.lru_cache(maxsize=256)(_trace_alike)


def _with_tangent(f: Function, x: jax.Array, tangent: jax.Array) -> Any:
    return jax.jvp(f, (x,), (tangent,))


class _Trace(NamedTuple):
    jaxpr: Any
    key: Hashable


def _trace(f: Function, *probes: jax.ShapeDtypeStruct) -> _Trace | None:
    """None unless the trace shows all that the function does."""
    try:
        given, captured = jaxprs.traced(f, *probes)
        tidy = jaxprs.inlining(_without_idle_casts)
        program, captured = jaxprs.traced(lambda *a: given(captured, *a, apply=tidy), *probes)
        key = program.results, fingerprint(program.jaxpr), value_of(captured)
    except ChangedState:
        raise
    except Exception:  # A user's function may raise anything. It will again when it is run.
        return None
    return None if program.jaxpr.effects else _Trace(program.jaxpr, key)


def _without_idle_casts(equation: Any, operands: list[Any]) -> Any:
    """Whether these appear depends on where a constant was written, inside a `jit` or not."""
    if equation.primitive.name == "convert_element_type":
        (operand,), dtype = operands, equation.params["new_dtype"]
        if not isinstance(operand, jax.core.Tracer):
            return [np.asarray(operand).astype(dtype)]
        if operand.dtype == dtype:
            return operands
    return jaxprs.bind(equation, operands)
