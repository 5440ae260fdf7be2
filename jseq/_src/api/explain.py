"""`explain`: what runs each recurrence in a function, and why."""

import collections
import itertools
import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core
from jax.extend.core.primitives import scan_p
from jax.interpreters import partial_eval as pe

from jseq._src.api.report import BackwardOnly, ForwardOnly, Pass, Recurrence, Report
from jseq._src.backends import costs
from jseq._src.backends.cpu import cost
from jseq._src.backends.cpu.compiler import passes
from jseq._src.backends.interface import Job, Wanted
from jseq._src.backends.specs import StepSpec
from jseq._src.core import checks
from jseq._src.core.requests import Ask, Way
from jseq._src.dispatch import choose, notes
from jseq._src.dispatch.choose import Refusal
from jseq._src.dispatch.machine_code import MachineCode
from jseq._src.dispatch.notes import Note, Target
from jseq._src.jax_utils import jaxprs, source_lines
from jseq._src.linear import machine
from jseq._src.loops import hooks
from jseq._src.loops.analysis import analysis_of
from jseq._src.loops.decision import Decision, decide

_NOT_FUSED = "it is made outside jseq.fuse and without jseq.enable"
_FORWARD_MODE = "forward-mode derivatives have no kernel"
_LAYERS = "jseq_forward", "jseq_tangent", "jseq_backward"
_OWN_SHARE = 0.25  # A loop only encloses others if it has less than this of the work in its body.


def explain(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Says what runs each recurrence in `f(*args, **kwargs)`, and why. It runs nothing.

    Args:
        f: any function that JAX can trace, such as a model's `apply` or a training step.
        *args, **kwargs: its arguments. A `jax.ShapeDtypeStruct` may stand for an array.

    Returns:
        A report that prints as a table, and is a sequence of its rows. The first is the loop that
        should take longest. Each has `where`, `sizes`, `forward`, `backward` and `obstacles`.

    Example:
        >>> import jax, jax.numpy as jnp, jseq
        >>> params = jseq.init_gru(jax.random.key(0), 8, 32)
        >>> (row,) = jseq.explain(jseq.gru, params, jnp.ones((20, 4, 8)), implementation="xla")
        >>> row.sizes, row.forward.runs_on
        ('T=20, state f32[4,32]', 'scan')
    """
    checks.function("f", f)
    leaves, structure = jax.tree.flatten((f, args, kwargs))
    is_array = [isinstance(a, jax.Array | np.ndarray | jax.ShapeDtypeStruct) for a in leaves]

    def of_arrays(*arrays: Any) -> list[Any]:
        f, args, kwargs = jax.tree.unflatten(structure, jaxprs.merged(is_array, arrays, leaves))
        # What `f` changes in its arguments, as an NNX training step does, is among its results.
        results = jax.tree.leaves((f(*args, **kwargs), f, args, kwargs))
        return [a for a in results if isinstance(a, jax.core.Tracer)]

    with notes.recording() as targets:
        traced = jax.jit(of_arrays).trace(*itertools.compress(leaves, is_array))
        traced.lower()
    jaxpr = traced.jaxpr.jaxpr
    jaxpr = pe.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0]
    found = _paired(_sightings(jaxpr, _Scope(targets)))
    times: dict[str, float] = collections.defaultdict(float)  # Rows that are alike print as one.
    for one in found:
        times[str(one.row)] += one.nanoseconds
    return Report(tuple(sorted((one.row for one in found), key=lambda row: -times[str(row)])))


class _Scope(NamedTuple):
    """What the equations round one say about it."""

    targets: dict[Hashable, Target]
    transforms: frozenset[str] = frozenset()
    notes: tuple[Note, ...] = ()
    callers: tuple[Any, ...] = ()  # the equations themselves, innermost first
    path: tuple[int, ...] = ()  # tells apart the uses of one cached trace
    repeats: int = 1  # how often the loops round it run it

    @property
    def decided(self) -> Note | None:
        """The note of the differentiated scan that it is a part of."""
        return next((note for note in self.notes if note.decision), None)


class _Sighting(NamedTuple):
    """One pass of a recurrence."""

    row: Recurrence
    nanoseconds: float  # as expected, for all its runs
    steps: int
    is_backward: bool
    key: Hashable  # the same for its other pass
    once: Hashable = None  # the same for all the equations of this pass, if it has several


def _paired(sightings: Iterator[_Sighting]) -> list[_Sighting]:
    """A backward pass belongs to the last forward pass that is like it and has none yet."""
    found: list[_Sighting] = []
    for seen in {one.once or object(): one for one in sightings}.values():
        alike = [
            n
            for n, old in enumerate(found)
            if (old.key, old.row.where) == (seen.key, seen.row.where)
        ]
        if not (seen.is_backward and alike):
            found.append(seen._replace(row=BackwardOnly(*seen.row)) if seen.is_backward else seen)
        elif waiting := [n for n in alike if not found[n].is_backward]:
            row = found[waiting[-1]].row
            obstacles = tuple(dict.fromkeys(row.obstacles + seen.row.obstacles))
            row = row._replace(backward=seen.row.backward, obstacles=obstacles)
            found[waiting[-1]] = seen._replace(row=row)
    return [
        one._replace(row=one.row._replace(is_differentiated=True)) if one.is_backward else one
        for one in found
    ]


def _sightings(jaxpr: Any, outer: _Scope) -> Iterator[_Sighting]:
    for equation in jaxprs.opened(jaxpr).eqns:
        scope = outer._replace(
            transforms=outer.transforms | notes.transforms_on(equation),
            notes=(*outer.notes, *notes.notes_on(equation)),
            callers=(equation, *outer.callers),
        )
        name, bodies = equation.primitive.name, list(core.jaxprs_in_params(equation.params))
        if name == "jseq_linear_recurrence":
            yield _of_linear_recurrence(equation, scope)
        elif name in _LAYERS and not scope.decided:
            yield from _of_layer(equation, scope)
        elif name in ("scan", "while", *_LAYERS):
            yield from _of_loop(equation, scope)
        else:
            if equation.params.get("branches_platforms"):
                platform = [*scope.targets.values(), scope.targets[None]][0].platforms[0]
                bodies = [jaxprs.branch_for(platform, equation)]
            elif name == jaxprs.SCAN_JVP:  # No gradient has split it.
                scope = scope._replace(notes=(Note(_FORWARD_MODE),))
            elif name in jaxprs.PLAIN_CALLS and not scope.decided:
                scope = scope._replace(path=(*scope.path, id(equation)))
            for body in bodies:
                yield from _sightings(body, scope)


def _of_loop(equation: Any, scope: _Scope) -> Iterator[_Sighting]:
    """It, unless it only encloses others, and those in its body that are not compiled with it."""
    seen = _of_one_loop(equation, scope)
    if seen.row.forward.runs_on != Way.SCAN.value or equation.primitive not in hooks.LOOPS:
        yield seen
        return
    body, steps = jaxprs.loop_body(equation.params), _steps_of(equation, scope)
    undecided = tuple(note for note in scope.notes if not note.decision)
    inner = list(_sightings(body, scope._replace(notes=undecided, repeats=scope.repeats * steps)))
    # A loop of one step, such as an agent's network makes in a rollout, is only a call.
    inner = [one for one in inner if one.steps != 1]
    is_training = "transpose" not in scope.transforms and any(one.is_backward for one in inner)
    enclosed = sum(one.nanoseconds for one in inner)
    is_jaxs = "length" not in equation.params and source_lines.is_surely_jaxs_loop(equation)
    if not (is_jaxs or is_training or enclosed > (1 - _OWN_SHARE) * seen.nanoseconds):
        yield seen._replace(nanoseconds=seen.nanoseconds - enclosed)
    yield from inner


def _steps_of(equation: Any, scope: _Scope) -> int:
    guess = costs.WHILE_STEPS if scope.repeats == 1 else costs.INNER_WHILE_STEPS
    return equation.params.get("length", guess)


def _state_of(carry: list[Any]) -> str:
    state = " ".join(var.aval.str_short(short_dtypes=True) for var in carry[:4])
    return f"state {state or 'none'}{' ...' * (len(carry) > 4)}"


def _of_one_loop(equation: Any, scope: _Scope) -> _Sighting:
    """A loop, or a part of what one has become."""
    is_backward, note = "transpose" in scope.transforms, scope.decided
    target = scope.targets[equation.params["call"].spec if "call" in equation.params else scan_p]
    if note:
        decisions = [_with_failure(note.decision.on(target))] * 2
        passes, obstacles = [_pass_of(decisions[0])] * 2, decisions[0].obstacles
    else:
        decisions, passes, obstacles = _undifferentiated(equation, scope, target)
    scan, is_training = decisions[0].scan, bool(note) or is_backward
    row = Recurrence(
        source_lines.place_of(scope.callers),
        f"{'while' if scan.is_while else f'T={scan.length}'}, {_state_of(scan.carry)}",
        passes[0],
        passes[1],
        tuple(one for one in dict.fromkeys(obstacles) if not one.primitive.startswith("jseq_")),
    )
    steps = _steps_of(equation, scope) if scan.is_while else scan.length
    time = scan.nanoseconds(is_training) * steps * scope.repeats / passes[0].expected_gain
    once = (id(note), scope.path, is_backward) if note else None
    if scan.is_while:  # JAX cannot reverse one, so a backward pass has loops of its own.
        if "jvp" in scope.transforms and not is_backward:
            row = ForwardOnly(*row._replace(is_differentiated=True))
        return _Sighting(row, time, steps, is_backward, object())
    return _Sighting(row, time, steps, is_backward, id(note) if note else steps, once)


def _undifferentiated(equation: Any, scope: _Scope, target: Target) -> tuple[Any, Any, Any]:
    """The decisions for its values and for a gradient, their passes, and the obstacles."""
    scan, request = analysis_of(equation.params), jaxprs.mark_on(jaxprs.loop_body(equation.params))
    decisions = []
    floats = tuple(jaxprs.is_differentiable(var.aval) for var in scan.body.invars)
    for moving in (None, None if scan.is_while else floats):
        try:
            asked = Ask.FASTEST if request in (None, Way.SCAN) else request
            decisions.append(decide(scan, asked or Ask.FASTEST, moving, target))
        except Refusal:  # of a gradient that has not been taken
            decisions.append(Decision(scan, moving))
    decisions = list(map(_with_failure, decisions))
    obstacles = decisions[0].obstacles + decisions[1].obstacles
    given = [note for note in scope.notes if note.reason or note.obstacles]
    if request not in (None, Way.SCAN):
        return decisions, list(map(_pass_of, decisions)), obstacles
    if given or request:
        note = given[-1] if given else Note(notes.AS_ASKED)
        return decisions, [Pass("scan", note.reason)] * 2, note.obstacles
    if reason := hooks.why_plain():
        return decisions, [Pass("scan", reason)] * 2, ()
    if scope.transforms & {"jvp", "transpose"}:  # This is not the loop that would be fused.
        return decisions, [Pass("scan", _NOT_FUSED)] * 2, ()
    gains = ("would speed it up" if one.route else "would leave it so" for one in decisions)
    return decisions, [Pass("scan", f"{_NOT_FUSED}, which {gain}") for gain in gains], obstacles


def _with_failure(decision: Decision) -> Decision:
    """Looking for obstacles repeats any failure that `decide` passed over. That is the reason."""
    try:
        _ = decision.obstacles
    except Exception as error:
        return decision._replace(reason=f"a back end of jseq failed on it: {error!r}")
    return decision


def _pass_of(decision: Decision) -> Pass:
    is_slower = not (decision.route or decision.reason or decision.obstacles)
    reason = "it would not be faster on another back end" if is_slower else decision.reason
    return Pass(decision.way.value, reason, decision.gain)


def _of_linear_recurrence(equation: Any, scope: _Scope) -> _Sighting:
    steps, *shape = (aval := equation.outvars[0].aval).shape
    own = Pass("scan", "jseq.linear_recurrence has its own loop, which is parallel on accelerators")
    chain = equation.params["structure"].unflatten(atom.aval for atom in equation.invars)
    if machine.runs(chain, scope.targets[equation.primitive]):
        own = Pass(Way.MACHINE_CODE.value, "")
    row = Recurrence(source_lines.place_of(scope.callers), f"T={steps}, state {shape}", own, own)
    time = costs.nanoseconds(Way.SCAN, costs.XlaWork(steps, moved=3 * aval.size), False)
    return _Sighting(row, time * scope.repeats, steps, "transpose" in scope.transforms, row.sizes)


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

    def pass_of(job: Job) -> Pass:
        backend, why = choose.verdict(job)
        on_scan, on_kernel = cost.nanoseconds_of(job)
        if not (backend and backend.platform):
            return Pass("scan", why)
        if isinstance(backend, MachineCode):  # It gains at least as much as the kernel would.
            return Pass(Way.MACHINE_CODE.value, "", max(on_scan / on_kernel, 1.0))
        return Pass(Way.KERNEL.value, "", on_scan / on_kernel)

    forward, backward = pass_of(job), pass_of(back)
    if equation.primitive.name == "jseq_tangent":
        backward = Pass("scan", _FORWARD_MODE)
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
    where = source_lines.place_of(scope.callers)
    row = Recurrence(where, ", ".join(sizes), forward, backward, obstacles)
    time = cost.nanoseconds_of(job)[0] * job.steps * scope.repeats / forward.expected_gain
    yield _Sighting(row, time, job.steps, is_backward, (call.spec, row.sizes))
