"""`explain`: what runs each recurrence in a function, and why."""

import contextvars
import itertools
import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import partial_eval as pe

from jseq._src.api.report import Pass, Recurrence, Report
from jseq._src.backends.costs import Way
from jseq._src.backends.cpu.compiler import passes
from jseq._src.backends.interface import Job, Wanted
from jseq._src.backends.specs import StepSpec
from jseq._src.core import checks
from jseq._src.dispatch import choose, notes
from jseq._src.dispatch.notes import Note
from jseq._src.jax_utils import jaxprs, source_lines
from jseq._src.loops import primitive
from jseq._src.loops.ways import Plan, plan_for

# While it is set, nothing will run, so what a function changes need not be kept.
IS_TRACING = contextvars.ContextVar("jseq.explain", default=False)
_NOT_FUSED = "it is outside jseq.fuse. Put that round the model, inside jax.grad"
_OUTSIDE_GRAD = (
    "JAX has already split it into a forward and a backward loop, which gain little. Put jseq.fuse "
    "inside jax.grad"
)


def explain(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Says what runs each recurrence in `f(*args, **kwargs)`, and why. It runs nothing.

    Args:
        f: any function that JAX can trace: a model's `apply` under `jseq.fuse`, or a training step.
        *args, **kwargs: its arguments. A `jax.ShapeDtypeStruct` may stand for an array.

    Returns:
        A report that prints as a table, and is a sequence of its rows. Each has `where`, `sizes`,
        `forward`, `backward` and `obstacles`.

    Example:
        >>> import jax, jax.numpy as jnp, jseq
        >>> params = jseq.init_gru(jax.random.key(0), 8, 32)
        >>> (row,) = jseq.explain(jseq.gru, params, jnp.ones((20, 4, 8)), implementation="xla")
        >>> row.sizes, row.forward.runs_on
        ('T=20, state f32[4,32]', 'scan')
    """
    checks.function("f", f)
    leaves, structure = jax.tree.flatten((args, kwargs))
    is_array = [isinstance(a, jax.Array | np.ndarray | jax.ShapeDtypeStruct) for a in leaves]

    def of_arrays(*arrays: Any) -> list[Any]:
        IS_TRACING.set(True)
        args, kwargs = jax.tree.unflatten(structure, jaxprs.merged(is_array, arrays, leaves))
        # What `f` changes in its arguments, as an NNX training step does, is among its results.
        results = jax.tree.leaves((f(*args, **kwargs), args, kwargs))
        return [a for a in results if isinstance(a, jax.core.Tracer)]

    with notes.recording() as targets:
        traced = contextvars.copy_context().run(
            jax.jit(of_arrays).trace, *itertools.compress(leaves, is_array)
        )
        traced.lower()
    jaxpr = traced.jaxpr.jaxpr
    jaxpr = pe.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0]
    return Report(_paired(_sightings(jaxpr, _Scope(targets))))


class _Scope(NamedTuple):
    """What the equations round one say about it."""

    targets: dict[Any, notes.Target]
    transforms: frozenset[str] = frozenset()
    notes: tuple[Note, ...] = ()
    callers: tuple[Any, ...] = ()  # the equations themselves, innermost first
    path: tuple[int, ...] = ()  # tells apart the uses of one cached trace


class _Sighting(NamedTuple):
    """One pass of a recurrence."""

    row: Recurrence
    is_backward: bool
    key: Hashable  # the same for its other pass
    once: Hashable = None  # the same for all the equations of this pass, if it has several


def _paired(sightings: Iterator[_Sighting]) -> tuple[Recurrence, ...]:
    """A backward pass belongs to the last forward pass that is like it and has none yet."""
    found: list[_Sighting] = []
    for seen in {one.once or object(): one for one in sightings}.values():
        alike = [
            n
            for n, old in enumerate(found)
            if (old.key, old.row.where) == (seen.key, seen.row.where)
        ]
        if not (seen.is_backward and alike):
            found.append(seen)
        elif waiting := [n for n in alike if not found[n].is_backward]:
            row = found[waiting[-1]].row
            obstacles = tuple(dict.fromkeys(row.obstacles + seen.row.obstacles))
            row = row._replace(backward=seen.row.backward, obstacles=obstacles)
            found[waiting[-1]] = seen._replace(row=row)
    return tuple(one.row._replace(is_differentiated=one.is_backward) for one in found)


def _sightings(jaxpr: Any, outer: _Scope) -> Iterator[_Sighting]:
    for equation in jaxprs.opened(jaxpr).eqns:
        scope = outer._replace(
            transforms=outer.transforms | notes.transforms_on(equation),
            notes=(*outer.notes, *notes.notes_on(equation)),
        )
        name, bodies = equation.primitive.name, list(core.jaxprs_in_params(equation.params))
        planned = next((note for note in scope.notes if note.plan), None)
        is_loop = jaxprs.is_scan(equation) or name in (
            "jseq_forward",
            "jseq_tangent",
            "jseq_backward",
        )
        if name == "jseq_linear_recurrence":
            yield _of_linear_recurrence(equation, scope)
        elif is_loop and not (planned or jaxprs.is_scan(equation)):
            yield from _of_layer(equation, scope)
        elif is_loop:
            yield (seen := _of_loop(equation, scope, planned))
            # The loops in its body are others, unless they have been compiled with it.
            bodies *= seen.row.forward.runs_on == Way.SCAN.value and not (
                planned and planned.is_settled
            )
            scope = scope._replace(notes=tuple(note for note in scope.notes if not note.plan))
        elif equation.params.get("branches_platforms"):
            platform = [*scope.targets.values(), scope.targets[None]][0].platforms[0]
            bodies = [jaxprs.branch_for(platform, equation)]
        elif name in jaxprs.PLAIN_CALLS:
            scope = scope if planned else scope._replace(path=(*scope.path, id(equation)))
        for body in bodies:
            yield from _sightings(body, scope._replace(callers=(equation, *scope.callers)))


def _where(equation: Any, scope: _Scope) -> str:
    return source_lines.place_of([equation, *scope.callers])


def _of_linear_recurrence(equation: Any, scope: _Scope) -> _Sighting:
    steps, *shape = equation.outvars[0].aval.shape
    own = Pass("scan", "jseq.linear_recurrence has its own loop, which is parallel on accelerators")
    row = Recurrence(_where(equation, scope), f"T={steps}, state {shape}", own, own)
    return _Sighting(row, "transpose" in scope.transforms, row.sizes)


def _of_layer(equation: Any, scope: _Scope) -> Iterator[_Sighting]:
    """One of jseq's own calls, behind its primitives."""
    call, is_backward = equation.params["call"], equation.primitive.name != "jseq_forward"
    if "transpose" in scope.transforms and not is_backward:  # A checkpoint repeats it.
        return
    layer = call.operands.unflatten(atom.aval for atom in equation.invars)[0]
    target = scope.targets[call.spec]
    job = Job(call.spec, layer, call.members, call.wanted, target.platforms, target.reason)
    whole = jax.tree.map(
        lambda a: Wanted(a.shape[: len(call.members)]) if jaxprs.is_differentiable(a) else None,
        layer,
    )
    back = job if job.is_backward else job._replace(wanted=whole)
    verdicts = (choose.verdict(one) for one in (job, back))
    forward, backward = (
        Pass("kernel") if way and way.platform else Pass("scan", why) for way, why in verdicts
    )
    if equation.primitive.name == "jseq_tangent":
        backward = Pass("scan", "forward-mode derivatives have no kernel")
    sizes = [
        f"T={job.steps}",
        f"B={job.rows}",
        *[f"ensemble of {math.prod(job.members)}"] * bool(job.members),
    ]
    obstacles: tuple[Any, ...] = ()
    if isinstance(call.spec, StepSpec):
        sizes.append(f"state {'+'.join(str(a.shape[-1]) for a in layer.state) or 0}")
        obstacles = passes.obstacles(back)
    else:
        sizes.append(f"{call.spec.equations.kind.name.upper()} {layer.x.shape[-1]} to {job.hidden}")
    sizes += ["both directions"] * (len(call.spec.reversed) > 1)
    row = Recurrence(_where(equation, scope), ", ".join(sizes), forward, backward, obstacles)
    yield _Sighting(row, is_backward, (call.spec, row.sizes))


def _of_loop(equation: Any, scope: _Scope, note: Note | None) -> _Sighting:
    """A scan, or a part of what one has become."""
    settings, is_backward = dict(equation.params), "transpose" in scope.transforms
    choice = settings.pop("choice", None)
    plan = note.plan if note else plan_for(settings)
    target = scope.targets[jaxprs.FUSED_SCAN]
    if "call" in settings:
        target = scope.targets[settings["call"].spec]
    moving = tuple(jaxprs.is_differentiable(var.aval) for var in plan.body.invars)
    if note and note.way:
        outcomes = [_outcome(plan, note.way, note.moving, target)] * 2
    else:
        ways = (
            primitive.way_for(
                plan, choice or primitive.FASTEST, m, target.is_one_device, strict=False
            )
            for m in (None, moving)
        )
        outcomes = [
            _outcome(plan, way, m, target) for way, m in zip(ways, (None, moving), strict=True)
        ]
        given = [one for one in scope.notes if one.reason or one.obstacles]
        is_split = bool(scope.transforms & {"jvp", "transpose"})
        if is_split and not (note or choice or given):  # This is not the loop that fuse would see.
            outcomes = [(Pass("scan", _NOT_FUSED), () if is_backward else outcomes[0][1])] * 2
        elif not (note or choice):
            outcomes = [_outside_fuse(one, given[-1] if given else None) for one in outcomes]
        elif choice and is_split:
            outcomes = [(outcomes[0][0]._replace(reason=_OUTSIDE_GRAD), outcomes[0][1])] * 2
    (forward, first), (backward, second) = outcomes
    state = " ".join(var.aval.str_short(short_dtypes=True) for var in plan.carry[:4])
    sizes = f"T={plan.length}, state {state or 'none'}{' ...' * (len(plan.carry) > 4)}"
    row = Recurrence(
        _where(equation, scope), sizes, forward, backward, tuple(dict.fromkeys(first + second))
    )
    once = (id(note), scope.path, is_backward) if note and note.is_settled else None
    return _Sighting(row, is_backward, id(note) if note else str(plan.length), once)


def _outcome(
    plan: Plan, way: Way, moving: Any, target: notes.Target
) -> tuple[Pass, tuple[Any, ...]]:
    """A pass, and the obstacles that keep it on the scan."""
    if reason := target.reason or (not target.is_on_cpu and primitive.ONLY_ON_CPU):
        return Pass("scan", reason), ()
    if way is Way.KERNEL:
        return Pass(way.value), ()
    if way is Way.ONE_FUNCTION:
        if target.is_one_device:
            return Pass(way.value, "XLA compiles the whole loop, which suits a narrow one"), ()
        return Pass(
            "scan", "a narrow loop is compiled whole only on one device, or in shard_map"
        ), ()
    obstacles = plan.obstacles(Way.KERNEL, moving)
    if rest := plan.without_effects():  # An effect would hide all other obstacles.
        obstacles += tuple(one for one in rest.obstacles(Way.KERNEL, moving) if one.primitive)
    return Pass(
        "scan", "" if obstacles else "it would not be faster on another back end"
    ), obstacles


def _outside_fuse(
    outcome: tuple[Pass, tuple[Any, ...]], note: Note | None
) -> tuple[Pass, tuple[Any, ...]]:
    if note:
        return Pass("scan", note.reason), note.obstacles
    gain = "which would speed it up" if outcome[0].runs_on != "scan" else "which would leave it so"
    return Pass("scan", f"it is outside jseq.fuse, {gain}"), outcome[1]
