"""Meets JAX's loops at three moments: as they are made, differentiated and lowered.

Everything else that JAX does to a loop, such as `vmap`, is left to JAX's own rules.
"""

import functools
import inspect
import traceback
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend import core
from jax.extend.core.primitives import scan_p, while_p
from jax.interpreters import ad, mlir

from jseq._src.backends.xla import one_function
from jseq._src.core import requests
from jseq._src.core.requests import Ask, Request, Way
from jseq._src.dispatch import notes
from jseq._src.dispatch.choose import Refusal
from jseq._src.dispatch.notes import Target
from jseq._src.jax_utils import jaxprs, onnx_tracing, source_lines, trace_cache, traces
from jseq._src.jax_utils.jaxpr_types import Parameters
from jseq._src.loops import derivative
from jseq._src.loops.analysis import analysis_of
from jseq._src.loops.decision import decide, encloses_fused_loops
from jseq._src.loops.derivative import Function

NO_WHILE = "a while_loop has no other back end"
BODIES = {scan_p: "jaxpr", while_p: "body_jaxpr"}


@functools.cache
def install() -> str | None:
    """Does so on the first call. If this JAX lacks something, it does not, and says what."""
    needs = {
        "make_user_context": requests.can_ask(),
        "a table of lowerings": all(p in getattr(mlir, "_lowerings", ()) for p in BODIES),
        "JVPTrace.to_primal_tangent_pair": hasattr(ad.JVPTrace, "to_primal_tangent_pair"),
        "Primitive.bind_with_trace": all(map(_binds_as_expected, BODIES)),
    }
    if lacking := [name for name, is_there in needs.items() if not is_there]:
        return f"this version of JAX lacks {' and '.join(lacking)}, so its loops stay plain"
    for primitive, lower in ((scan_p, _lower_scan), (while_p, _lower_while)):
        entry = mlir._lowerings[primitive]
        mlir.register_lowering(primitive, functools.partial(lower, entry.rule), inline=entry.inline)
        primitive.def_bind_with_trace(
            functools.partial(_bind, BODIES[primitive], primitive.bind_with_trace)
        )
    return None


def _binds_as_expected(primitive: core.Primitive) -> bool:
    bind = getattr(primitive, "bind_with_trace", None)
    return bind is not None and len(inspect.signature(bind).parameters) == 4


def why_plain() -> str | None:
    """Why no loop can be fused just now."""
    if jax.config.jax_debug_key_reuse:  # type: ignore[attr-defined]
        return "jax_debug_key_reuse is on, and it can follow keys only through a plain scan"
    if trace_cache.jit_is_disabled():
        return "jit is disabled"
    return onnx_tracing.REASON if onnx_tracing.is_active() else install()


def _bind(
    name: str,
    jaxs_own: Function,
    trace: traces.Trace,
    operands: Sequence[Array],
    avals: Sequence[object],
    settings: Parameters,
) -> list[Array]:
    """JAX calls this once for each transform that is under way, innermost first."""
    mark = jaxprs.mark_on(body := settings[name])
    request = mark or requests.current()
    if request is None or why_plain():
        return jaxs_own(trace, operands, avals, settings)
    if not mark:
        request = _for_this_caller(request)
        settings = settings | {name: requests.marked(body, request)}
    if name == "jaxpr" and request not in (Way.SCAN, Ask.AS_IT_IS):
        moving = derivative.moving_in(trace, operands)
        with core.set_current_trace(trace):
            is_apart = (any(moving) or not mark) and _can_compile_apart(trace, body)
            if is_apart and (program := _compiled(settings, operands)):
                return program(*operands)
            if any(moving):
                return derivative.differentiated(trace, operands, settings, request, moving)
    return jaxs_own(trace, operands, avals, settings)


def _for_this_caller(request: Request) -> Request:
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(inspect.currentframe())]
    if request is Ask.AS_IT_IS or not source_lines.is_jaxs_loop(files):
        return request
    if mlir.lower_fun.__code__.co_filename in files:  # It is how JAX writes out an operation.
        return Way.SCAN
    return Ask.FASTEST if request is Ask.NATIVE else request  # No user can rewrite it.


def _can_compile_apart(trace: traces.Trace, body: core.Jaxpr) -> bool:
    """To find a NaN, `jit` calls its function again eagerly, which would come back here."""
    finds_nans = jax.config.jax_debug_nans or jax.config.jax_debug_infs  # type: ignore[attr-defined]
    return traces.is_eager(trace) and not (body.effects or finds_nans)


_programs: weakref.WeakKeyDictionary[core.Jaxpr, dict[Hashable, Function]]
_programs = weakref.WeakKeyDictionary()


def _compiled(settings: Parameters, operands: Sequence[Array]) -> Function | None:
    """An eager loop, under a `jit` that equal loops share. Flax, for one, traces each anew."""
    known = _programs.setdefault(settings["jaxpr"], {})
    is_traced = any(isinstance(a, jax.core.Tracer) for a in operands)
    key = jaxprs.other_settings(settings), is_traced, tuple(map(jax.typeof, operands))
    if key not in known:
        own = settings | {"jaxpr": jaxprs.replaced(settings["jaxpr"])}  # so that the key can die
        program, _ = jaxprs.traced(lambda *a: scan_p.bind(*a, **own), *key[2])
        shared = trace_cache.compiled(program, [], operands)
        if shared is not program:
            known[key] = functools.partial(shared, [])
        elif is_traced and jaxprs.has_rule_with_tracer(program.jaxpr):
            return None
        else:
            known[key] = functools.partial(jax.jit(program.__call__), [])
    return known[key]


def _lower_scan(jaxs_own: mlir.LoweringRule, context: Any, *operands: Any, **settings: Any) -> Any:
    request, target = jaxprs.mark_on(settings["jaxpr"]), Target.of(context)
    notes.record(scan_p, target)
    run: Callable[[Sequence[Array]], list[Array]] | None = None
    if request is Ask.AS_IT_IS:
        if target.is_one_device and not target.why_plain and one_function.can_run(settings):
            run = functools.partial(one_function.scanned, settings)
    elif request not in (None, Way.SCAN):
        decision = decide(analysis_of(settings), request, None, target)
        if decision.route:
            run = functools.partial(decision.route.run, types=context.avals_out)
    if run is None:
        return jaxs_own(context, *operands, **settings)
    with jax.disable_jit(False), requests.plain():
        return mlir.lower_fun(lambda *arrays: run(arrays))(context, *operands)


def _lower_while(jaxs_own: mlir.LoweringRule, context: Any, *operands: Any, **settings: Any) -> Any:
    body, target = settings["body_jaxpr"], Target.of(context)
    is_asked = jaxprs.mark_on(body) is Ask.NATIVE and not target.why_plain
    if is_asked and not encloses_fused_loops(body):
        raise Refusal(NO_WHILE)
    return jaxs_own(context, *operands, **settings)
