"""Meets JAX's loops at three moments: as they are made, differentiated and lowered.

Everything else that JAX does to a loop, such as `vmap`, is left to JAX's own rules.
"""

import functools
import inspect
import itertools
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend import core
from jax.extend.core.primitives import scan_p, while_p
from jax.interpreters import ad, mlir

from jseq._src.core import requests
from jseq._src.core.requests import Ask, Request, Way, passing_over_failure
from jseq._src.dispatch import constant_weights, notes
from jseq._src.dispatch.notes import Target
from jseq._src.dispatch.sharding import partition
from jseq._src.jax_utils import jaxprs, onnx_tracing, source_lines, trace_cache, traces
from jseq._src.jax_utils.jaxpr_types import Parameters
from jseq._src.loops import derivative
from jseq._src.loops.analysis import analysis_of
from jseq._src.loops.decision import decide
from jseq._src.loops.derivative import Function

LOOPS = scan_p, while_p
_MANY_WEIGHTS = 4096  # Fewer take no time to pack.


@functools.cache
def install() -> str | None:
    """Does so on the first call. If this JAX lacks something, it does not, and says what."""
    needs = {
        "make_user_context": requests.can_ask(),
        "a table of lowerings": all(p in getattr(mlir, "_lowerings", ()) for p in LOOPS),
        "JVPTrace.to_primal_tangent_pair": hasattr(ad.JVPTrace, "to_primal_tangent_pair"),
        "Primitive.bind_with_trace": all(map(_binds_as_expected, LOOPS)),
    }
    if lacking := [name for name, is_there in needs.items() if not is_there]:
        return f"this version of JAX lacks {' and '.join(lacking)}, so its loops stay plain"
    for primitive in LOOPS:
        entry = mlir._lowerings[primitive]
        # A rule that JAX caches cannot see which of its operands are constants.
        rule = functools.partial(_lower, entry.rule)
        mlir.register_lowering(primitive, rule, inline=entry.inline, cacheable=primitive is while_p)
        primitive.def_bind_with_trace(
            functools.partial(_bind, primitive, primitive.bind_with_trace)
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
    primitive: core.Primitive,
    jaxs_own: Function,
    trace: traces.Trace,
    operands: Sequence[Array],
    avals: Sequence[object],
    settings: Parameters,
) -> list[Array]:
    """JAX calls this once for each transform that is under way, innermost first."""
    mark = jaxprs.mark_on(body := jaxprs.loop_body(settings))
    request = mark or requests.current()
    if request is None or why_plain():
        return jaxs_own(trace, operands, avals, settings)
    if not mark:
        request = _for_this_caller(request)
        settings = requests.on_loop(settings, request)
    elif mark is Ask.DERIVED_IF_MAPPED and traces.kind_of(trace) == traces.MAPPING:
        settings = requests.on_loop(settings, request := Ask.DERIVED)
    hints = jaxprs.hints_on(body)
    if primitive is scan_p and request not in requests.SETTLED:
        moving = derivative.moving_in(trace, operands)
        with core.set_current_trace(trace):
            is_apart = (any(moving) or not mark) and _can_compile_apart(trace, body)
            if is_apart and (program := _compiled(settings, operands)):
                return program(*operands)
            if any(moving):
                return derivative.differentiated(trace, operands, settings, request, moving)
            is_new = not mark and traces.kind_of(trace) == traces.STAGING
            if is_new and (embedded := _with_embedded_matrices(operands, settings, request)):
                operands, hints = embedded, hints._replace(has_constant_matrices=True)
    if primitive is scan_p and request not in requests.PLAIN:
        pairs = list(zip(jaxprs.opened(body).invars, operands, strict=True))
        xs = pairs[sum(jaxprs.scan_counts(settings)) :]
        swapped = frozenset(var for var, a in xs if traces.is_swapped(a))
        if (hints := hints._replace(swapped=swapped or hints.swapped)) != jaxprs.hints_on(body):
            settings = requests.on_loop(settings, request, hints)
    return jaxs_own(trace, operands, avals, settings)


def _for_this_caller(request: Request) -> Request:
    if request in requests.SETTLED:
        return request
    if not source_lines.is_jaxs_loop(files := source_lines.calling_files()):
        return request
    if mlir.lower_fun.__code__.co_filename in files:  # It is how JAX writes out an operation.
        return Way.SCAN
    return Ask.FASTEST if request is Ask.NATIVE else request  # No user can rewrite it.


def _with_embedded_matrices(
    operands: Sequence[Array], settings: Parameters, request: Request
) -> list[Array] | None:
    """So that the kernel can pack them once. A long loop would not repay the slower compiling."""
    are_known = constant_weights.constant_matrices(operands[: jaxprs.scan_counts(settings)[0]])
    weights = sum(a.size for a in itertools.compress(operands, are_known))
    if weights >= _MANY_WEIGHTS and (scan := analysis_of(settings)).is_short:
        with passing_over_failure(request):
            if scan.work.products + scan.work.by_vector and not scan.obstacles(Way.KERNEL):
                matrices = scan.route(Way.KERNEL).matrices
                if any(matrices) and all(itertools.compress(are_known, matrices)):
                    pairs = itertools.zip_longest(operands, matrices)
                    return [constant_weights.embedded(a) if flag else a for a, flag in pairs]
    return None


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


def _lower(jaxs_own: mlir.LoweringRule, context: Any, *operands: Any, **settings: Any) -> Any:
    request, target = jaxprs.mark_on(jaxprs.loop_body(settings)), Target.of(context)
    notes.record(scan_p, target)
    is_plain = request in (None, *requests.PLAIN)
    if is_plain or not (route := decide(analysis_of(settings), request, None, target).route):
        return jaxs_own(context, *operands, **settings)

    def run(*arrays: Array) -> list[Array]:
        return route.run(arrays, context.avals_out)

    if route.way is Way.MACHINE_CODE:
        with passing_over_failure(request):  # LLVM sees the code only now.
            return partition.lower_whole(context, run, *operands)
        return jaxs_own(context, *operands, **settings)
    with jax.disable_jit(False):
        return mlir.lower_fun(run)(context, *operands)
