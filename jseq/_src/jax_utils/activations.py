"""Recognises an activation by what it computes, and lets JAX's own activations be pickled."""

import dataclasses
import functools
import hashlib
import pkgutil
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

Function = Callable[..., Any]

_PROBE = jax.ShapeDtypeStruct((3, 5), np.float32)
_JAX_MODULES = (jax.nn, jax.numpy, jax.lax)
_JIT = ("jit", "pjit", "closed_call")
_COMMUTATIVE = ("add", "mul", "max", "min")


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
    return list(dict.fromkeys(trace.scalars)) if trace else []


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
    if _comes_from_jax(f):
        return [(module, f.__name__) for module in _JAX_MODULES]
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


def _comes_from_jax(f: Any) -> bool:
    return hasattr(f, "__name__") and str(getattr(f, "__module__", "")).startswith("jax.")


def is_jaxs_own(f: Any) -> bool:
    """Whether `f` is itself a public function of JAX's, which reads nothing that can change."""
    return _comes_from_jax(f) and any(vars(m).get(f.__name__) is f for m in _JAX_MODULES)


def _trace_alike(f: Function, g: Function, probe: jax.ShapeDtypeStruct) -> bool:
    first, second = _trace(f, probe), _trace(g, probe)
    if first is None or second is None or first.results != second.results:
        return False
    if not first.has_derivative_rule:
        return True
    first, second = (_trace(functools.partial(_with_tangent, h), probe, probe) for h in (f, g))
    return first is not None and second is not None and first.results == second.results


_same_jax_function = functools.lru_cache(maxsize=256)(_trace_alike)


def _with_tangent(f: Function, x: jax.Array, tangent: jax.Array) -> Any:
    return jax.jvp(f, (x,), (tangent,))


def _trace(f: Function, *probes: jax.ShapeDtypeStruct) -> "_Trace | None":
    try:
        # JAX caches traces by the function's identity, hence a new function each time.
        closed, shapes = jax.make_jaxpr(lambda *xs: f(*xs), return_shape=True)(*probes)
    except Exception:  # A user's function may raise anything. It will again when it is run.
        return None
    trace = _Trace()
    try:
        results = trace.call(closed, [f"argument {n}" for n in range(len(probes))])
    except _Opaque:
        return None
    trace.results = [jax.tree.structure(shapes), *map(_name, results)]
    return trace


class _Opaque(Exception):
    """The trace does not show all that the function does."""


# A constant, or a digest of the operations that lead to a value.
_Value = np.ndarray | str


class _Trace:
    """Names each value of a program by how it is computed, so equal names mean equal values."""

    def __init__(self) -> None:
        self.results: list[Any] = []
        self.scalars: list[float] = []
        self.has_derivative_rule = False

    def call(self, closed: Any, arguments: Sequence[_Value]) -> list[_Value]:
        program = closed.jaxpr
        if program.effects:
            raise _Opaque
        values: dict[Any, _Value] = dict(zip(program.invars, arguments, strict=True))
        values |= zip(program.constvars, map(_constant, closed.consts), strict=True)

        def read(atom: Any) -> _Value:
            return _constant(atom.val, atom.aval.dtype) if hasattr(atom, "val") else values[atom]

        for equation in program.eqns:
            results = self._apply(equation, [read(atom) for atom in equation.invars])
            values |= zip(equation.outvars, results, strict=True)
        return [read(atom) for atom in program.outvars]

    def _apply(self, equation: Any, inputs: list[_Value]) -> list[_Value]:
        operation, settings = equation.primitive.name, equation.params
        if operation in _JIT:
            return self.call(settings.get("jaxpr") or settings["call_jaxpr"], inputs)
        if operation == "custom_jvp_call":
            self.has_derivative_rule = True
            return [_digest(operation, _name(v)) for v in self.call(settings["call_jaxpr"], inputs)]
        # Whether these two appear depends on where a constant was written, inside a `jit` or not.
        if operation == "convert_element_type" and isinstance(inputs[0], np.ndarray):
            return [inputs[0].astype(settings["new_dtype"])]
        if operation == "convert_element_type" and (
            equation.invars[0].aval.dtype == settings["new_dtype"]
        ):
            return inputs
        if any(hasattr(v, "eqns") or callable(v) for v in jax.tree.leaves(dict(settings))):
            raise _Opaque
        constants = [v for v in inputs if isinstance(v, np.ndarray)]
        self.scalars += [float(v) for v in constants if not v.ndim and v.dtype.kind == "f"]
        names = [_name(value) for value in inputs]
        names = sorted(names) if operation in _COMMUTATIVE else names
        described = repr(sorted(settings.items()))
        return [_digest(operation, described, n, *names) for n in range(len(equation.outvars))]


def _constant(value: Any, dtype: Any = None) -> np.ndarray:
    try:
        return np.asarray(value, dtype)
    except TypeError as error:  # A tracer or a PRNG key.
        raise _Opaque from error


def _name(value: _Value) -> str:
    return value if isinstance(value, str) else _digest(value.dtype, value.shape, value.tobytes())


def _digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()
