"""Tracing, walking and evaluating jaxprs."""

import collections
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeGuard, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core, source_info_util

from jseq._src.jax_utils.jaxpr_types import Atom, Body, Constant, Equation, OpenOrClosed, Parameters

# Calls that mean no more than their body, and calls that add a rule for some transform.
PLAIN_CALLS = ("jit", "closed_call", "core_call", "eval_jaxpr")
CHECKPOINTS = ("checkpoint", "remat2")
CALLS_WITH_RULES = ("custom_jvp_call", "custom_vjp_call", "custom_vmap_call")
SCAN_JVP = "jseq_scan_jvp"
CALLS = (*PLAIN_CALLS, *CHECKPOINTS, *CALLS_WITH_RULES)
# From JAX 0.11, some functions stay whole until they are lowered, as one `call_hi_primitive` each.
# These are such classes, by the older call that means the same.
_HIJAX_CALLS = {
    "CustomVJPTraced": "custom_vjp_call",
    **dict.fromkeys(
        ("CustomJVPTraced", "Einsum", "Frexp", "Ldexp", "SearchSorted"), "custom_jvp_call"
    ),
}

# (equation, the values of its operands) -> the values of its results
Apply = Callable[[Equation, list[Array]], Sequence[Array]]
Item = TypeVar("Item")


@dataclasses.dataclass(frozen=True, eq=False)
class Traced:
    """A function of the arrays that it read, and of its own arguments."""

    jaxpr: Body
    results: Any  # their structure

    def __call__(self, captured: Sequence[Any], *arguments: Any, apply: Apply | None = None) -> Any:
        leaves = [*captured, *jax.tree.leaves(arguments)]
        return self.results.unflatten(evaluated(self.jaxpr, leaves, apply or bind))


def traced(function: Callable[..., Any], *arguments: Any) -> tuple[Traced, list[Array]]:
    """`function` as it is now, for arguments of these types, and the arrays that it reads."""
    # JAX caches traces by the function's identity, hence a new function.
    closed, shapes = jax.make_jaxpr(lambda *a: function(*a), return_shape=True)(*arguments)
    # The arrays become its first arguments, so that a kept program does not keep them too.
    old = closed.jaxpr
    jaxpr = assembled(old, (*old.constvars, *old.invars), old.eqns, old.outvars, old.effects)
    return Traced(jaxpr, jax.tree.structure(shapes)), list(closed.consts)


def traced_flat(function: Callable[..., Any], *arguments: Any) -> tuple[Traced, list[Array]]:
    """`traced`, with the bodies of `jit` calls in their place."""
    program, captured = traced(function, *arguments)
    if not any(equation.primitive.name in PLAIN_CALLS for equation in program.jaxpr.eqns):
        return program, captured
    return traced(lambda *a: program(captured, *a, apply=inlining(bind)), *arguments)


def assembled(like: Any, invars: Any, equations: Any, outvars: Any, effects: Any = ()) -> Body:
    info = like.debug_info.with_unknown_names()
    parts = list(invars), list(outvars), list(equations)
    return opened(core.Jaxpr((), *parts, frozenset(effects), info))


def bind(equation: Equation, operands: list[Array]) -> Sequence[Array]:
    primitive = equation.primitive
    results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]


def inlining(apply: Apply) -> Apply:
    """`apply`, for the equations inside `jit` calls too."""

    def inline(equation: Equation, operands: list[Array]) -> Sequence[Array]:
        if equation.primitive.name in PLAIN_CALLS:
            return evaluated(body_of(equation), operands, inline)
        return apply(equation, operands)

    return inline


def evaluated(jaxpr: Any, arguments: Sequence[Array], apply: Apply = bind) -> list[Array]:
    """The results of a jaxpr, open or closed. New equations keep the old ones' source lines."""
    constants, jaxpr = getattr(jaxpr, "consts", ()), opened(jaxpr)
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*constants, *arguments), strict=True))

    def read(atom: Atom) -> Array:
        return atom.val if is_literal(atom) else values[atom]

    outer = source_info_util.current()
    for equation in jaxpr.eqns:
        source = equation.source_info
        # A traceback ends where its jaxpr's trace began.
        frames = (
            source.traceback + outer.traceback
            if source.traceback and outer.traceback
            else source.traceback
        )
        with source_info_util.user_context(frames, name_stack=outer.name_stack + source.name_stack):
            with equation.ctx.manager:
                results = apply(equation, list(map(read, equation.invars)))
            values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def opened(jaxpr: Any) -> Body:
    return getattr(jaxpr, "jaxpr", jaxpr)


def replaced(jaxpr: Any, **fields: Any) -> Any:
    """A copy of a jaxpr, open or closed as that one is."""
    copy = opened(jaxpr).replace(**fields)
    return copy if opened(jaxpr) is jaxpr else jaxpr.replace(jaxpr=copy)


class Hints(NamedTuple):
    """Where a scan's operands came from, which lowering cannot see. They change only its speed."""

    swapped: frozenset[Atom] = frozenset()  # the xs that were made by swapping two leading axes
    has_constant_matrices: bool = False


NO_HINTS = Hints()


class _Marked(str):
    mark: Hashable
    hints: Hints


def marked(jaxpr: Any, mark: Hashable, hints: Hints = NO_HINTS) -> Any:
    """A copy with a mark in its debug info, which JAX hands on to every jaxpr derived from it.

    So a marked loop is still JAX's own `scan` or `while` to whatever reads a jaxpr.
    """
    info = opened(jaxpr).debug_info
    purpose = _Marked(info.traced_for)
    purpose.mark, purpose.hints = mark, hints
    return replaced(jaxpr, debug_info=info._replace(traced_for=purpose))


def mark_on(jaxpr: Any) -> Any:
    return getattr(opened(jaxpr).debug_info.traced_for, "mark", None)


def hints_on(jaxpr: Any) -> Hints:
    return getattr(opened(jaxpr).debug_info.traced_for, "hints", NO_HINTS)


def name_of(equation: Equation) -> str:
    """The name of its primitive, or of the call that it stands for."""
    name = equation.primitive.name
    if name != "call_hi_primitive":
        return name
    kind = type(equation.params.get("_prim"))
    is_jaxs = kind.__module__.startswith("jax.") and all(
        isinstance(atom.aval, jax.core.ShapedArray)
        for atom in (*equation.invars, *equation.outvars)
    )
    return _HIJAX_CALLS.get(kind.__name__, name) if is_jaxs else name


def is_hijax_call(equation: Equation) -> bool:
    return name_of(equation) != equation.primitive.name


def body_of(equation: Equation) -> Any:
    """The jaxpr inside a call or a scan."""
    if is_hijax_call(equation):
        expand = jax.make_jaxpr(lambda *a: equation.primitive.to_lojax(*a, **equation.params))
        return expand(*(atom.aval for atom in equation.invars))
    return next(equation.params[k] for k in ("jaxpr", "call_jaxpr", "call") if k in equation.params)


def bodies_of(equation: Equation) -> list[Body]:
    """All the jaxprs inside an equation, opened."""
    if is_hijax_call(equation):
        return [opened(body_of(equation))]
    return list(map(opened, core.jaxprs_in_params(equation.params)))


def branch_for(platform: str, equation: Equation) -> Any:
    """The branch that it takes in a `lax.platform_dependent`, or None for any other equation."""
    platforms = equation.params.get("branches_platforms") or ()
    # A branch that names no platform comes last.
    chosen = (n for n, names in enumerate(platforms) if names is None or platform in names)
    return next((equation.params["branches"][n] for n in chosen), None)


def scan_counts(equation_params: Parameters) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are its carry."""
    if "num_carry" in equation_params:
        return equation_params["num_consts"], equation_params["num_carry"]
    constants, carry, _ = equation_params["ft_in"].unpack()  # as from JAX 0.11
    return len(constants), len(carry)


def with_scan_counts(
    equation_params: dict[str, Any], constants: int, carry: int, xs: int, ys: int
) -> dict[str, Any]:
    """A scan's parameters, for these numbers of operands and results."""
    if "num_carry" in equation_params:
        return {**equation_params, "num_consts": constants, "num_carry": carry}
    group, one = _flat_trees()
    shared, state, read, written = (group(*[one] * n) for n in (constants, carry, xs, ys))
    return {**equation_params, "ft_in": group(shared, state, read), "ft_out": group(state, written)}


@functools.cache
def _flat_trees() -> tuple[Any, Any]:
    """JAX's private type for a tuple of trees, and its tree of one array."""
    loop = jax.make_jaxpr(lambda a: jax.lax.scan(lambda b, _: (-b, None), a, length=2))(0.0)
    operands = next(one.params["ft_in"] for one in loop.eqns if "ft_in" in one.params)
    return type(operands), operands.unpack()[1]


def loop_body(settings: Parameters) -> Any:
    """Of a scan or a while loop with these parameters."""
    return settings.get("jaxpr") or settings["body_jaxpr"]


def with_loop_body(settings: Parameters, body: OpenOrClosed) -> Parameters:
    return settings | {"jaxpr" if "jaxpr" in settings else "body_jaxpr": body}


def loop_counts(settings: Parameters) -> tuple[int, int]:
    """How many of the arguments of its body are constants, and how many are its carry."""
    if "length" in settings:
        return scan_counts(settings)
    return settings["body_nconsts"], len(loop_body(settings).out_avals)


def stacked(types: Sequence[Any], start: int, length: int) -> list[Any]:
    """Those from `start` on become the types of a value at all the steps."""
    return [*types[:start], *(core.unmapped_aval(length, 0, a) for a in types[start:])]


def other_settings(settings: Parameters) -> Hashable:
    """A loop's parameters but its body."""
    return tuple(sorted(item for item in settings.items() if item[1] is not loop_body(settings)))


def is_literal(atom: object) -> TypeGuard[Constant]:
    return isinstance(atom, core.Literal)


def is_differentiable(value: Any) -> bool:
    """Whether an array, or its type, is of real or complex floats."""
    return hasattr(value, "dtype") and bool(jnp.issubdtype(value.dtype, jnp.inexact))


def variables_in(atoms: Iterable[Atom]) -> set[Atom]:
    return {atom for atom in atoms if not is_literal(atom)}


def uses_in(equations: Iterable[Equation], results: Iterable[Atom]) -> collections.Counter[Atom]:
    """How often each variable is an operand or a result."""
    atoms = (*results, *(a for one in equations for a in one.invars))
    return collections.Counter(a for a in atoms if not is_literal(a))


def equations_in(jaxpr: OpenOrClosed) -> Iterator[Equation]:
    """At any depth."""
    for equation in opened(jaxpr).eqns:
        yield equation
        for inner in bodies_of(equation):
            yield from equations_in(inner)


def equations_with_rules(jaxpr: OpenOrClosed) -> Iterator[Equation]:
    """`equations_in`, and those that its `custom_jvp` rules add to a derivative."""
    for equation in equations_in(jaxpr):
        yield equation
        for rule in _jvp_rule_of(equation):
            yield from equations_in(rule)


def jvp_of(equation: Equation, operands: Sequence[Array], tangents: Sequence[Array]) -> Any:
    """Its results and their tangents. Only the operands that are floats have `tangents`."""
    moving = [is_differentiable(jax.typeof(a)) for a in operands]
    floats = list(itertools.compress(operands, moving))
    return jax.jvp(lambda *a: bind(equation, merged(moving, a, operands)), floats, list(tangents))


def has_rule_with_tracer(jaxpr: OpenOrClosed) -> bool:
    """Whether a `custom_jvp` rule closes over one. JAX cannot then put it in a `cond` or `jit`."""
    rules = (rule for one in equations_in(jaxpr) for rule in _jvp_rule_of(one))
    return any(isinstance(a, jax.core.Tracer) for rule in rules for a in rule.consts)


def _jvp_rule_of(equation: Equation) -> Iterator[Any]:
    def rule(*operands: Array) -> list[Array]:
        return jvp_of(equation, operands, list(filter(is_differentiable, operands)))[1]

    if name_of(equation) == "custom_jvp_call":
        # A rule may raise anything. It will again if a derivative is taken.
        with contextlib.suppress(Exception):
            yield jax.make_jaxpr(rule)(*(atom.aval for atom in equation.invars))


def holds_arrays(jaxpr: Any) -> bool:
    """Whether a call in it closes over an array, which whoever keeps the jaxpr keeps too."""
    settings = (a for one in equations_in(jaxpr) for a in one.params.values())
    bodies = (body for a in settings for body in (a if isinstance(a, tuple) else (a,)))
    return any(isinstance(body, core.ClosedJaxpr) and body.consts for body in bodies)


def has_primitive(jaxpr: OpenOrClosed, *names: str) -> bool:
    return any(name_of(equation) in names for equation in equations_in(jaxpr))


def needed_for(jaxpr: Body, results: Iterable[Atom]) -> set[Atom]:
    """These variables, and all that they are computed from."""
    needed = variables_in(results)
    for equation in reversed(jaxpr.eqns):
        if not needed.isdisjoint(equation.outvars):
            needed |= variables_in(equation.invars)
    return needed


def needed_over_steps(
    body: Body, results: Iterable[Atom], updates: Mapping[Atom, Atom]
) -> set[Atom]:
    """`needed_for`, in a loop that has `updates` as the next values of its carry."""
    needed = needed_for(body, results)
    while more := variables_in(updates[var] for var in needed & updates.keys()) - needed:
        needed |= needed_for(body, more)
    return needed


def computed_from(jaxpr: Body, sources: Iterable[Atom]) -> set[Atom]:
    """These variables, and all that are computed from any of them."""
    found = set(sources)
    for equation in jaxpr.eqns:
        if not found.isdisjoint(variables_in(equation.invars)):
            found.update(equation.outvars)
    return found


def merged(flags: Iterable[bool], some: Iterable[Any], others: Iterable[Any]) -> list[Any]:
    """`others`, with `some` in the flagged places."""
    given = iter(some)
    return [next(given) if flag else other for flag, other in zip(flags, others, strict=True)]


def cut(items: Iterable[Item], *sizes: int) -> list[list[Item]]:
    """Consecutive parts of these sizes, and the rest."""
    items = iter(items)
    return [*(list(itertools.islice(items, size)) for size in sizes), list(items)]
