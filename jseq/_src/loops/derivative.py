"""Differentiates a scan on the back end that is decided on for its gradient."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.extend import core
from jax.extend.core.primitives import scan_p
from jax.interpreters import ad, mlir
from jax.interpreters import partial_eval as pe

from jseq._src.core import requests
from jseq._src.core.requests import Ask, Request, Way
from jseq._src.dispatch.notes import Note, Target
from jseq._src.jax_utils import jaxprs, traces
from jseq._src.jax_utils.jaxpr_types import Parameters
from jseq._src.loops.analysis import analysis_of
from jseq._src.loops.decision import Decision, decide

Function = Callable[..., list[Array]]
_NO_JVP = "an operation in its step has no forward-mode derivative"


def moving_in(trace: traces.Trace, operands: Sequence[Array]) -> tuple[bool, ...]:
    """Whether `trace` differentiates each operand."""
    if traces.kind_of(trace) not in (traces.FORWARD_MODE, traces.REVERSE_MODE):
        return (False,) * len(operands)
    tangents = (trace.to_primal_tangent_pair(a)[1] for a in operands)
    return tuple(not isinstance(a, ad.Zero) and jaxprs.is_differentiable(a) for a in tangents)


def differentiated(
    trace: traces.Trace,
    operands: Sequence[Array],
    settings: Parameters,
    request: Request,
    moving: tuple[bool, ...],
) -> list[Array]:
    # The platform is known only at lowering. A host with a GPU is taken to compile for that.
    platform = jax.default_backend() if request is Ask.FASTEST else "cpu"
    target = Target((platform,), is_mapped=traces.is_under_vmap(trace))
    decision = decide(analysis_of(settings), request, moving, target)
    route = decision.route
    with Note(decision=decision).scope():
        if not route:  # A scalar loop may get rows yet, from a `vmap` round a `jit`.
            may_get_rows = not decision.reason and decision.scan.is_scalar
            left = Ask.DERIVED_IF_MAPPED if may_get_rows else Way.SCAN
            return scan_p.bind(*operands, **requests.on_loop(settings, left))
        if alike := route.for_jax_to_differentiate(moving):  # Its two loops inherit the mark.
            derived = Ask.DERIVED if request is Ask.FASTEST else Ask.DERIVED_NATIVE
            return scan_p.bind(*operands, **requests.on_loop(alike, derived))

    plain = functools.partial(scan_p.bind, **requests.on_loop(settings, Way.SCAN))
    primals, tangents = zip(*map(trace.to_primal_tangent_pair, operands), strict=True)
    tangents = tuple(itertools.compress(tangents, moving))
    try:
        with core.set_current_trace(trace.parent_trace):
            # Nothing reads these, so they are compiled only if `checkify` adds checks to them.
            types = list(map(jax.typeof, plain(*primals)))
            definition, has_tangent = _jvp_of(
                requests.on_loop(settings, Way.SCAN), primals, tangents, moving
            )
    except NotImplementedError:  # A primitive may have a rule for reverse mode alone.
        with Note(decision=Decision(decision.scan, moving, reason=_NO_JVP)).scope():
            return plain(*operands)

    def fused(*operands: Array) -> list[Array]:
        results = lax.platform_dependent(
            cpu=lambda: route.run(operands, types, moving), default=lambda: plain(*operands)
        )
        # JAX gives some results no tangent. Zeros in its place could meet an infinite slope.
        return [
            a if flag else lax.stop_gradient(a)
            for a, flag in zip(results, has_tangent, strict=True)
        ]

    with Note(decision=decision).scope():
        if traces.kind_of(trace) == traces.REVERSE_MODE:
            return fused(*operands)
        with core.set_current_trace(trace.parent_trace):
            results = _jvp_p.bind(
                *primals,
                *tangents,
                jaxpr=definition,
                primal=tuple(settings.items()),
                for_a_gradient=functools.partial(_pushed, fused, moving, has_tangent),
            )
    values, pushed = results[: len(types)], iter(results[len(types) :])
    return [
        ad.JVPTracer(trace, a, next(pushed)) if flag else a
        for a, flag in zip(values, has_tangent, strict=True)
    ]


def _jvp_of(
    settings: Parameters,
    primals: Sequence[Array],
    tangents: Sequence[Array],
    moving: Sequence[bool],
) -> tuple[core.Jaxpr, list[bool]]:
    """JAX's own JVP of a scan, and which of the scan's results it gives a tangent."""
    has_tangent: list[bool] = []

    def jvp(primals: list[Array], tangents: list[Array]) -> list[Array]:
        zeros = [ad.Zero(jax.typeof(a).to_tangent_aval()) for a in primals]
        given = jaxprs.merged(moving, tangents, zeros)
        results, pushed = ad.primitive_jvps[scan_p](primals, given, **settings)
        has_tangent.extend(not isinstance(a, ad.Zero) for a in pushed)
        return [*results, *itertools.compress(pushed, has_tangent)]

    types = ([jax.typeof(a) for a in part] for part in (primals, tangents))
    return jax.make_jaxpr(jvp)(*types), has_tangent


def _pushed(
    function: Function, moving: Sequence[bool], has_tangent: Sequence[bool], *operands: Array
) -> list[Array]:
    primals, tangents = jaxprs.cut(operands, len(moving))
    results, pushed = jax.jvp(
        lambda *some: function(*jaxprs.merged(moving, some, primals)),
        list(itertools.compress(primals, moving)),
        tangents,
    )
    return [*results, *itertools.compress(pushed, has_tangent)]


# A scan's JVP may be forward mode, which must keep no tape. Or JAX may go on to split it for a
# gradient, as under `jax.checkpoint`. This primitive stands for it until that is known.
_jvp_p = core.Primitive(jaxprs.SCAN_JVP)
_jvp_p.multiple_results = True
_jvp_p.def_abstract_eval(lambda *_, jaxpr, **__: jaxpr.out_avals)


def _as_forward_mode(*operands: Array, jaxpr: core.Jaxpr, **_: object) -> list[Array]:
    return jaxprs.evaluated(jaxpr, operands)


@_jvp_p.def_bind_with_trace
def _bind(
    trace: traces.Trace, operands: Sequence[Array], _: object, settings: Parameters
) -> list[Array]:
    if traces.kind_of(trace) == traces.STAGING and not trace.requires_low:
        return trace.process_primitive(_jvp_p, operands, settings)
    unknown = [isinstance(a, pe.JaxprTracer) and not a.is_known() for a in operands]
    with core.set_current_trace(trace):
        if traces.kind_of(trace) == traces.SPLITTING and _only_tangents(unknown, settings):
            return settings["for_a_gradient"](*operands)
        return _as_forward_mode(*operands, **settings)


def _only_tangents(unknown: Sequence[bool], settings: Parameters) -> bool:
    return any(unknown) and not any(unknown[: len(dict(settings["primal"])["jaxpr"].in_avals)])


def _split_for_checkpoint(
    _: object, unknown: Sequence[bool], is_kept: Sequence[bool], equation: core.JaxprEqn
) -> tuple[Any, ...]:
    """The forward pass runs the scan for its values, and the backward pass all of this again."""
    values, count, forward = 0, len(equation.outvars), None
    if _only_tangents(unknown, equation.params):
        forward = _for_values(equation)
        values = len(forward.outvars)
    elif not any(unknown):
        values, forward = count, equation
    given = zip(equation.invars, is_kept, strict=True)
    to_keep = [atom for atom, flag in given if not (flag or jaxprs.is_literal(atom))]
    return forward, equation, [n >= values for n in range(count)], [True] * count, to_keep


def _for_values(equation: core.JaxprEqn) -> core.JaxprEqn:
    """The JVP's scan without its tangents. In it, each rule's code stands for its function."""
    body, jvp = dict(equation.params["primal"])["jaxpr"], equation.params["jaxpr"].jaxpr
    values = equation.outvars[: len(body.out_avals)]
    program, is_used = pe.dce_jaxpr(jvp, [n < len(values) for n in range(len(jvp.outvars))])
    given: dict[object, Any] = dict(
        zip(program.invars, itertools.compress(equation.invars, is_used), strict=True)
    )
    (scan,) = program.eqns
    settings = requests.on_loop(scan.params, jaxprs.mark_on(body))
    operands = [given[var] for var in scan.invars]
    return equation.replace(operands, values, scan_p, settings)


_jvp_p.to_lojax = _as_forward_mode  # type: ignore[method-assign]
mlir.register_lowering(_jvp_p, mlir.lower_fun(_as_forward_mode))
pe.partial_eval_jaxpr_custom_rules[_jvp_p] = _split_for_checkpoint
