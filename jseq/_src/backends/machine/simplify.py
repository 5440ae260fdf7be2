"""The first pass: a loop, rewritten into the few primitives on real arrays that the rest knows.

Most equations are only copied. The others are replaced by the trace of a rewrite, which is
simplified in its turn. A key or a complex array is held as two real arrays, its parts.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend import core
from jax.extend.core.primitives import broadcast_in_dim_p, scan_p, while_p
from jax.interpreters import partial_eval as pe

from jseq._src.backends.machine import elementwise, rewrites, rules
from jseq._src.backends.machine.indexing import added_in_place, with_batches
from jseq._src.backends.machine.parts import COMPLEX, KEYS, dtypes_of, parts_of, whole
from jseq._src.backends.machine.rows import CONTROL_FLOW
from jseq._src.core import requests
from jseq._src.jax_utils import jaxprs, primitives
from jseq._src.jax_utils.jaxpr_types import Atom, Body, Equation, Parameters
from jseq._src.jax_utils.primitives import Kind
from jseq._src.rowir.obstacles import Obstacle, Unsupported

__all__ = ["LEFT", "parts_of", "simplified", "whole"]

LEFT = {*elementwise.RULES, *rules.RULES, *CONTROL_FLOW, "iota"}
_IDENTITIES = {
    *primitives.names_of(Kind.IDENTITY),
    *("pvary", "reshard", "sharding_constraint", "random_clone"),
}
# These do the same to each part.
_PARTWISE = {
    *primitives.names_of(Kind.LAYOUT, Kind.READ),
    *("dynamic_update_slice", "scatter", "select_n"),
    *("add", "add_any", "sub", "neg", "reduce_sum", "cumsum"),
}

# It stands for an equation that cannot be rewritten, which matters only if it is not dead.
_refused_p = core.Primitive("refused")
_refused_p.multiple_results = True

Parts = list[Atom]


def simplified(settings: Parameters) -> tuple[jaxprs.Traced, list[Any]]:
    """A loop as a function of its operands' parts, and the arrays that it reads besides."""
    body, (fixed, carried) = jaxprs.loop_body(settings), jaxprs.loop_counts(settings)
    takes, gives = body.in_avals, body.out_avals
    if "length" in settings:
        takes = jaxprs.stacked(takes, fixed + carried, settings["length"])
        gives = jaxprs.stacked(gives, carried, settings["length"])
    else:
        takes = [*settings["cond_jaxpr"].in_avals[: settings["cond_nconsts"]], *takes]
    given = [core.Var(ShapedArray(a.shape, a.dtype)) for a in takes]
    primitive, body = scan_p if "length" in settings else while_p, jaxprs.opened(body)
    loop = core.new_jaxpr_eqn(given, list(map(core.Var, gives)), primitive, settings, frozenset())
    scope = _Scope([])
    with requests.plain():
        jaxpr = scope.traced(jaxprs.assembled(body, loop.invars, [loop], loop.outvars), None)
    refused = (one for one in jaxprs.equations_in(jaxpr) if one.primitive is _refused_p)
    if obstacles := [*scope.effects, *(one.params["obstacle"] for one in refused)]:
        raise Unsupported(*dict.fromkeys(obstacles))
    program = jaxprs.Traced(jaxpr, jax.tree.structure([0] * len(jaxpr.outvars)))
    return program, [array for array, _ in scope.constants.values()]


class _Scope:
    """One jaxpr of the result, while it is written."""

    def __init__(self, effects: list[Obstacle]) -> None:
        self.effects = effects  # of the whole loop
        self.equations: list[core.JaxprEqn] = []
        self.constants: dict[int, tuple[Any, Any]] = {}  # by the array's identity

    def traced(self, jaxpr: Any, caller: Any) -> Any:
        """A simplified copy, which takes `constants` first."""
        arguments = [_variables(atom.aval) for atom in jaxprs.opened(jaxpr).invars]
        results = _flat(self.inline(jaxpr, arguments, caller))
        invars = [*(variable for _, variable in self.constants.values()), *_flat(arguments)]
        equations = added_in_place(with_batches(self.equations), results)
        return jaxprs.assembled(jaxprs.opened(jaxpr), invars, equations, results)

    def constant(self, array: Any) -> Any:
        aval = ShapedArray(array.shape, array.dtype)
        if isinstance(array, np.ndarray | np.generic) and not array.shape:
            return core.Literal(array[()], aval)
        return self.constants.setdefault(id(array), (array, core.Var(aval)))[1]

    def known(self, value: Any, aval: ShapedArray) -> Parts:
        if dtypes_of(aval) is None:
            return _variables(aval)  # Whatever reads it is refused.
        if not isinstance(value, jax.Array):
            value = np.asarray(value, aval.dtype)
        return list(map(self.constant, parts_of(value)))

    def inline(self, jaxpr: Any, arguments: Sequence[Parts], caller: Any) -> list[Parts]:
        constants, jaxpr = getattr(jaxpr, "consts", ()), jaxprs.opened(jaxpr)
        values = dict(zip(jaxpr.invars, arguments, strict=True))
        for variable, constant in zip(jaxpr.constvars, constants, strict=True):
            values[variable] = self.known(constant, variable.aval)

        def read(atom: Any) -> Parts:
            return self.known(atom.val, atom.aval) if jaxprs.is_literal(atom) else values[atom]

        for equation in jaxpr.eqns:
            # A traceback ends where its jaxpr's trace began.
            if caller and (outer := caller.source_info.traceback):
                inner = equation.source_info.traceback
                source = equation.source_info.replace(traceback=inner + outer if inner else outer)
                equation = equation.replace(source_info=source)
            results = self.rewrite(equation, list(map(read, equation.invars)))
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def emit(
        self, old: Any, operands: Parts, primitive: Any = None, **settings: Any
    ) -> list[Parts]:
        """An equation with the results of `old`, and its other parameters if it is of its kind."""
        if primitive is None:
            dropped = {"sharding": None, "out_sharding": None, "weak_type": False}
            settings = {name: dropped.get(name, a) for name, a in old.params.items()} | settings
        results = [_variables(atom.aval) for atom in old.outvars]
        self.equations.append(
            core.new_jaxpr_eqn(
                operands,
                _flat(results),
                primitive or old.primitive,
                settings,
                frozenset(),
                old.source_info,
            )
        )
        return results

    def rewrite(self, equation: Any, operands: list[Parts]) -> list[Parts]:
        try:
            return self.rewrite_or_raise(equation, operands)
        except Unsupported as error:
            obstacle = Obstacle.at(equation, str(error))
            if equation.effects:
                self.effects.append(obstacle)
            return self.emit(equation, _flat(operands), _refused_p, obstacle=obstacle)

    def rewrite_or_raise(self, equation: Any, operands: list[Parts]) -> list[Parts]:
        name, settings = jaxprs.name_of(equation), equation.params
        if call := rewrites.called_by(equation):
            return self.inline(call[0], operands[call[1]], equation)
        if obstacle := Obstacle.in_parameters(equation):
            raise Unsupported(obstacle.problem)
        if not primitives.is_listed(equation):
            raise Unsupported(rewrites.UNKNOWN)
        takes, gives = ([a.aval for a in atoms] for atoms in (equation.invars, equation.outvars))
        for aval in (*takes, *gives):
            if dtypes_of(aval) is None:
                raise Unsupported(f"works on {aval.str_short()}")
        if name in _IDENTITIES:
            return operands
        if name in CONTROL_FLOW:
            return self.control(equation, operands)
        if not any(aval.size and dtypes_of(aval) for aval in gives):
            return [[self.nothing(equation, part) for part in _variables(a)] for a in gives]
        if name in ("real", "imag"):
            return [[operands[0][name == "imag"]]]
        if name == "complex":
            jaxpr = _trace(rewrites.broadcast_together, equation, takes)
            return [_flat(self.inline(jaxpr, operands, equation))]

        has_parts = any(len(dtypes_of(aval)) != 1 for aval in (*takes, *gives))
        if has_parts and name in _PARTWISE:
            each = [self.rewrite_or_raise(*_part(equation, operands, n)) for n in range(2)]
            return [[*first, *second] for first, second in zip(*each, strict=True)]
        if name in KEYS:
            # The context has the setting as an attribute only in some versions of JAX.
            with equation.ctx.manager:
                if (
                    name in ("random_bits", "random_split")
                    and not jax.config.jax_threefry_partitionable
                ):
                    raise Unsupported("is made with jax_threefry_partitionable off")
            words = _flat(operands)
            jaxpr = _trace(KEYS[name], equation, [word.aval for word in words])
            results = self.inline(jaxpr, [[word] for word in words], equation)
            return results if len(results) == len(gives) else [_flat(results)]
        if rule := rewrites.rule_for(equation) or (has_parts and COMPLEX.get(name)):
            return self.inline(_trace(rule, equation, takes), operands, equation)
        if has_parts or name not in LEFT:
            is_known = name in LEFT and takes
            raise Unsupported(f"works on {takes[0].str_short()}" if is_known else rewrites.UNKNOWN)
        if name == "convert_element_type" and takes[0].dtype == gives[0].dtype:
            return operands
        if update := settings.get("update_jaxpr"):
            update = _Scope(self.effects).traced(update, equation)
            return self.emit(equation, _flat(operands), update_jaxpr=update)
        return self.emit(equation, _flat(operands))

    def nothing(self, old: Any, part: Atom) -> Atom:
        """An empty array."""
        zero = self.constant(np.zeros((), part.aval.dtype))
        settings = {"shape": part.aval.shape, "broadcast_dimensions": (), "sharding": None}
        return self.emit(old.replace(outvars=[part]), [zero], broadcast_in_dim_p, **settings)[0][0]

    def bodies(self, caller: Any, *originals: Any) -> tuple[list[Any], Parts]:
        """Simplified copies, and the constants that each of them now takes first."""
        copies = []
        constants: dict[int, tuple[Any, Atom]] = {}
        for original in originals:
            scope = _Scope(self.effects)
            jaxpr, count = scope.traced(original, caller), len(scope.constants)
            is_kept = [n >= count for n in range(len(jaxpr.invars))]
            jaxpr, is_used = pe.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), is_kept)
            own = dict(itertools.compress(scope.constants.items(), is_used))
            copies.append((jaxpr, own))
            constants |= own
        closed = []
        for jaxpr, own in copies:
            first = [own[n][1] if n in own else core.Var(a.aval) for n, (_, a) in constants.items()]
            invars = [*first, *jaxpr.invars[len(own) :]]
            copy = jaxprs.assembled(jaxpr, invars, jaxpr.eqns, jaxpr.outvars)
            # Else it would keep the original's request, and be simplified again if JAX ran it.
            closed.append(core.ClosedJaxpr(jaxprs.marked(copy, requests.Way.SCAN), ()))
        return closed, [self.constant(array) for array, _ in constants.values()]

    def control(self, equation: Any, operands: list[Parts]) -> list[Parts]:
        settings = equation.params
        if "branches" in settings:
            branches, constants = self.bodies(equation, *settings["branches"])
            flat = [*operands[0], *constants, *_flat(operands[1:])]
            return self.emit(equation, flat, branches=tuple(branches))
        if "body_jaxpr" in settings:
            counts = settings["cond_nconsts"], settings["body_nconsts"]
            of_test, of_body, carry = map(_flat, jaxprs.cut(operands, *counts))
            (test,), for_test = self.bodies(equation, settings["cond_jaxpr"])
            (body,), for_body = self.bodies(equation, settings["body_jaxpr"])
            of_test, of_body = for_test + of_test, for_body + of_body
            new = {"cond_nconsts": len(of_test), "body_nconsts": len(of_body)}
            return self.emit(
                equation, of_test + of_body + carry, cond_jaxpr=test, body_jaxpr=body, **new
            )
        shared, carry, xs = map(_flat, jaxprs.cut(operands, *jaxprs.scan_counts(settings)))
        (body,), constants = self.bodies(equation, settings["jaxpr"])
        sizes = len(constants + shared), len(carry), len(xs), len(body.out_avals) - len(carry)
        new = jaxprs.with_scan_counts(settings, *sizes) | {"jaxpr": body}
        return self.emit(equation, constants + shared + carry + xs, **new)


def _flat(values: Sequence[Parts]) -> Parts:
    return [part for parts in values for part in parts]


def _variables(aval: ShapedArray) -> list[Any]:
    dtypes = dtypes_of(aval)
    if dtypes is None:
        return [core.Var(aval)]
    return [core.Var(ShapedArray(aval.shape, dtype)) for dtype in dtypes]


def _part(equation: Any, operands: list[Parts], n: int) -> tuple[Equation, list[Parts]]:
    """The equation for one part of the results, and its operands. Indices serve both parts."""
    atoms = [parts[n % len(parts)] for parts in operands]
    results = [_variables(atom.aval)[n] for atom in equation.outvars]
    settings = equation.params
    if (fill := settings.get("fill_value")) is not None and results[0].aval.dtype.kind == "f":
        settings = {**settings, "fill_value": (complex(fill).real, complex(fill).imag)[n]}
    return equation.replace(atoms, results, params=settings), [[atom] for atom in atoms]


def _trace(rule: Callable[..., Any], equation: Equation, takes: Sequence[ShapedArray]) -> Body:
    types = tuple((aval.shape, aval.dtype) for aval in takes)
    # Someone may have turned on 64-bit types for a part of a program alone.
    dtypes = (d for a in (*equation.invars, *equation.outvars) for d in dtypes_of(a.aval))
    x64 = jax.config.jax_enable_x64 or any(dtype.itemsize == 8 for dtype in dtypes)
    return _cached_trace(rule, tuple(equation.params.items()), types, x64)


@functools.lru_cache(1024)
def _cached_trace(rule: Callable[..., Any], settings: Any, types: Any, x64: bool) -> Any:
    with (
        jax.enable_x64(x64),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        trace = jax.make_jaxpr(lambda *operands: rule(*operands, **dict(settings)))
        return trace(*itertools.starmap(jax.ShapeDtypeStruct, types))
