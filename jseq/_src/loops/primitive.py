"""`jseq_scan`: JAX's scan with the same parameters, whose back end is picked as late as it can be.

Its rules are those of JAX's scan, so `vmap` and the rest mean what they always did. The back end of
a gradient is picked when the loop is differentiated, and that of inference when it is lowered.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import core
from jax.extend.core.primitives import scan_p
from jax.interpreters import ad, batching, mlir
from jax.interpreters import partial_eval as pe

from jseq._src.backends.costs import Way
from jseq._src.backends.interface import EXPORTED
from jseq._src.backends.xla import one_function
from jseq._src.dispatch import notes
from jseq._src.dispatch.choose import Refusal
from jseq._src.dispatch.notes import Note
from jseq._src.dispatch.sharding import partition
from jseq._src.jax_utils import jaxprs, sharded_types, trace_cache
from jseq._src.loops.loop import Loop
from jseq._src.loops.ways import Plan, plan_for
from jseq._src.rowir.obstacles import Unsupported

# Which ways a loop may take. Those of a stage, or of a derivative, are not split any further.
FASTEST, NATIVE, AS_IT_IS = "fastest", "native", "as it is"
ONLY_ON_CPU = "jseq.fuse gains only on a CPU"
_HOLDS_SCANS = (*jaxprs.CALLS, "cond", "scan", "while", "shard_map", jaxprs.FUSED_SCAN)

fused_scan_p = core.Primitive(jaxprs.FUSED_SCAN)
fused_scan_p.multiple_results = True


def way_for(
    plan: Plan,
    choice: Any,
    moving: Sequence[bool] | None,
    on_one_device: bool = True,
    strict: bool = True,
) -> Way:
    """`choice` is one of the three above, or a `Way` that a test or a benchmark insists on."""
    ways = [Way.ONE_FUNCTION] * on_one_device + [Way.KERNEL]
    if choice == FASTEST:
        return plan.fastest(moving, ways)
    ways = ways[::-1] if choice == NATIVE else [way for way in ways if way is choice]
    if found := next((way for way in ways if not plan.obstacles(way, moving)), None):
        return found
    # A loop round other loops has done its part if those are fused.
    if (
        not ways
        or not strict
        or not plan.length
        or jaxprs.has_primitive(plan.body, jaxprs.FUSED_SCAN, "jseq_forward")
    ):
        return Way.SCAN
    raise Refusal(str(Unsupported(*plan.obstacles(ways[0], moving))))


def with_fused_scans(jaxpr: Any, choice: Any) -> Any:
    """The same jaxpr, open or closed, or that one itself if it has no scan."""
    if jaxprs.opened(jaxpr) is not jaxpr:
        inner = with_fused_scans(jaxpr.jaxpr, choice)
        return jaxpr if inner is jaxpr.jaxpr else jaxpr.replace(jaxpr=inner)
    equations = [_fused(equation, choice) for equation in jaxpr.eqns]
    return (
        jaxpr
        if all(a is b for a, b in zip(equations, jaxpr.eqns, strict=True))
        else jaxpr.replace(eqns=equations)
    )


def _fused(equation: Any, choice: Any) -> Any:
    # jseq's own calls have chosen already, and an inner `fuse` has.
    if equation.primitive.name not in _HOLDS_SCANS or any(
        note.is_settled for note in notes.notes_on(equation)
    ):
        return equation

    def inside(value: Any) -> Any:
        if type(value) is tuple:
            parts = tuple(map(inside, value))
            return value if all(a is b for a, b in zip(parts, value, strict=True)) else parts
        return (
            with_fused_scans(value, choice)
            if isinstance(value, core.Jaxpr | core.ClosedJaxpr)
            else value
        )

    settings = {k: inside(a) for k, a in equation.params.items()}
    if any(settings[key] is not a for key, a in equation.params.items()):
        equation = equation.replace(params=settings)
    if equation.primitive is not scan_p:
        return equation
    plan = plan_for(settings)
    if choice != FASTEST:
        way_for(plan, choice, None)
    if not (plan.obstacles(Way.ONE_FUNCTION) and plan.obstacles(Way.KERNEL)):
        return equation.replace(primitive=fused_scan_p, params=settings | {"choice": choice})
    source = equation.source_info
    return equation.replace(
        source_info=source.replace(name_stack=source.name_stack.extend(Note(plan=plan).name))
    )


def _with_scans_as(choice: Any, function: Callable[..., Any], *arguments: Any) -> Any:
    """`function`, whose own scans become fused ones. Those within them are left as they are."""
    program, captured = jaxprs.traced(function, *arguments)

    def apply(equation: Any, operands: list[Any]) -> Sequence[Any]:
        if equation.primitive is scan_p and not equation.effects:
            return fused_scan_p.bind(*operands, **equation.params, choice=choice)
        return jaxprs.bind(equation, operands)

    return program(captured, *arguments, apply=apply)


def _stage(loop: Loop, operands: Sequence[Any]) -> list[Any]:
    return _with_scans_as(AS_IT_IS, lambda: loop.scanned(operands))


def is_one_function(settings: dict[str, Any]) -> bool:
    """Whether a loop that is to run as it is can be compiled so."""
    body = jaxprs.opened(settings["jaxpr"])
    is_empty = not (settings["length"] and any(atom.aval.size for atom in body.outvars))
    has_keys = any(
        str(a.aval.dtype).startswith("key<") and str(a.aval.dtype) != "key<fry>"
        for a in (*body.invars, *body.outvars)
    )
    return one_function.is_available() and not (
        is_empty or has_keys or any(map(one_function.obstacle_in, body.eqns))
    )


def _lower(context: Any, *operands: Any, choice: Any, **settings: Any) -> Any:
    platforms = tuple(context.platforms or context.module_context.platforms)
    reason = None if platforms == ("cpu",) else ONLY_ON_CPU
    reason = EXPORTED if context.module_context.lowering_parameters.for_export else reason
    on_one_device = not partition.is_needed(context)
    notes.record(jaxprs.FUSED_SCAN, notes.Target(platforms, reason, on_one_device))

    def run(*arrays: Any) -> Sequence[Any]:
        if not reason and choice == AS_IT_IS:
            if on_one_device and is_one_function(settings):
                return one_function.scanned(settings, arrays)
        elif (
            not reason
            and (way := way_for(plan := plan_for(settings), choice, None, on_one_device))
            is not Way.SCAN
        ):
            return _typed_like(context.avals_out, plan.run(way, arrays, _stage))
        return scan_p.bind(*arrays, **settings)

    with jax.disable_jit(False):
        return mlir.lower_fun(run)(context, *operands)


def _typed_like(avals: Sequence[Any], arrays: Sequence[Any]) -> list[Any]:
    return [
        sharded_types.resharded(a, aval.sharding) for a, aval in zip(arrays, avals, strict=True)
    ]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, choice: Any, **settings: Any) -> Any:
    moving = [not isinstance(tangent, ad.Zero) for tangent in tangents]
    if choice == AS_IT_IS:
        return _by_linearizing(primals, tangents, settings)
    plan = plan_for(settings)
    way = way_for(plan, choice, moving)
    with Note(plan=plan, way=way, moving=tuple(moving), is_settled=way is not Way.SCAN).scope():
        if way is Way.SCAN:
            return ad.primitive_jvps[scan_p](primals, tangents, **settings)
        avals = scan_p.abstract_eval(*map(jax.typeof, primals), **settings)[0]

        def run(*some: Any) -> list[Any]:
            operands = jaxprs.merged(moving, some, primals)

            def planned() -> list[Any]:
                return _typed_like(avals, plan.run(way, operands, _stage, moving))

            if way is Way.ONE_FUNCTION and not plan.has_stages(way):
                return fused_scan_p.bind(*operands, **settings, choice=AS_IT_IS)
            return lax.platform_dependent(
                cpu=planned, default=lambda: scan_p.bind(*operands, **settings)
            )

        results, pushed = jax.jvp(run, _those(moving, primals), _those(moving, tangents))
    return results, _with_zeros(_moving_results(primals, tangents, settings), pushed, results)


def _moving_results(
    primals: Sequence[Any], tangents: Sequence[Any], settings: dict[str, Any]
) -> list[bool]:
    """Which results JAX gives a tangent. Zeros for the others could meet an infinite slope."""
    found: list[bool] = []

    def trace() -> None:
        _, pushed = ad.primitive_jvps[scan_p](primals, tangents, **settings)
        found.extend(not isinstance(tangent, ad.Zero) for tangent in pushed)

    jax.make_jaxpr(trace)()
    return found


def _by_linearizing(
    primals: Sequence[Any], tangents: Sequence[Any], settings: dict[str, Any]
) -> Any:
    """JAX's own two loops, one that saves residuals and one that is linear, each as a fused one."""
    moving = [not isinstance(tangent, ad.Zero) for tangent in tangents]

    def both() -> Any:
        def scan(*some: Any) -> Any:
            return scan_p.bind(*jaxprs.merged(moving, some, primals), **settings)

        results, linear = jax.linearize(scan, *_those(moving, primals))
        return results, linear(*_those(moving, tangents))

    results, pushed = _with_scans_as(AS_IT_IS, both)
    return results, _with_zeros(_moving_results(primals, tangents, settings), pushed, results)


def _transpose(
    cotangents: Sequence[Any], *operands: Any, choice: Any, **settings: Any
) -> list[Any]:
    linear = list(map(ad.is_undefined_primal, operands))
    used = [not isinstance(cotangent, ad.Zero) for cotangent in cotangents]

    def scan(*some: Any) -> list[Any]:
        return _those(used, scan_p.bind(*jaxprs.merged(linear, some, operands), **settings))

    def transposed() -> Any:
        types = [operand.aval for operand in _those(linear, operands)]
        return jax.linear_transpose(scan, *types)(_those(used, cotangents))

    return jaxprs.merged(linear, _with_scans_as(AS_IT_IS, transposed), [None] * len(operands))


def _batch(
    axis_data: Any, operands: Sequence[Any], axes: Sequence[Any], *, choice: Any, **settings: Any
) -> Any:
    found: list[Any] = []

    def batched() -> Any:
        results, found[:] = batching.fancy_primitive_batchers[scan_p](
            axis_data, operands, axes, **settings
        )
        return results

    return _with_scans_as(choice, batched), found


def _without_dead_code(used: list[bool], *context: Any) -> Any:
    *more, equation = context  # What comes before it depends on JAX's version.
    settings = dict(equation.params)
    choice = settings.pop("choice")
    rule: Any = pe.dce_rules[scan_p]
    needed, pruned = rule(used, *more, equation.replace(primitive=scan_p, params=settings))
    if all(used) and all(needed):
        return needed, equation  # whose plan is known
    return needed, pruned and pruned.replace(
        primitive=fused_scan_p, params=pruned.params | {"choice": choice}
    )


def _run_eagerly(*operands: Any, **settings: Any) -> Any:
    with jax.disable_jit(False):
        program, captured = jaxprs.traced(lambda *a: fused_scan_p.bind(*a, **settings), *operands)
        if jaxprs.holds_arrays(program.jaxpr):
            return jax.jit(program.__call__)(captured, *operands)
        return trace_cache.compiled(program, captured, operands)(captured, *operands)


def _those(flags: Sequence[bool], items: Sequence[Any]) -> list[Any]:
    return [item for item, flag in zip(items, flags, strict=True) if flag]


def _with_zeros(
    flags: Sequence[bool], tangents: Sequence[Any], results: Sequence[Any]
) -> list[Any]:
    zeros = [ad.Zero(jax.typeof(a).to_tangent_aval()) for a in results]
    return jaxprs.merged(flags, _those(flags, tangents), zeros)


def _to_lojax(*operands: Any, choice: Any, **settings: Any) -> Any:
    """Before lowering, JAX writes out the hijax calls in a body."""

    def scan() -> list[Any]:
        return scan_p.to_lojax(*operands, **settings)

    return _with_scans_as(choice, scan)


fused_scan_p.to_lojax = _to_lojax  # type: ignore[method-assign]
fused_scan_p.def_impl(_run_eagerly)
fused_scan_p.def_effectful_abstract_eval(
    lambda *avals, choice, **settings: scan_p.abstract_eval(*avals, **settings)
)
mlir.register_lowering(fused_scan_p, _lower)
ad.primitive_jvps[fused_scan_p] = _jvp
ad.primitive_transposes[fused_scan_p] = _transpose
batching.fancy_primitive_batchers[fused_scan_p] = _batch
pe.dce_rules[fused_scan_p] = _without_dead_code


def fused(function: Callable[[], Any], choice: Any) -> tuple[jaxprs.Traced, list[Any]]:
    """The trace of `function`, with its scans fused, and the arrays that it reads."""
    program, captured = jaxprs.traced(function)
    return jaxprs.Traced(with_fused_scans(program.jaxpr, choice), program.results), captured
