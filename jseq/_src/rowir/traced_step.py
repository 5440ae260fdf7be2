"""A traced step, with the graphs of its values and of its derivative."""

import dataclasses
import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from jseq._src.core.checks import Shape
from jseq._src.jax_utils import trace_cache
from jseq._src.rowir import tape as tapes
from jseq._src.rowir.from_jaxpr import Reader
from jseq._src.rowir.graph import Ref, Unsupported
from jseq._src.rowir.values import Outer, Outside, Refused, given_in

Pieces = tuple[Ref, ...]
_KEPT_STEPS = 64


class Arguments(NamedTuple):
    """Of a step, each a list. All but the first are of float32 arrays `[*batch, width]`."""

    fixed: Any
    keep: Any  # the same at every step
    x: Any
    state: Any


class Reading(NamedTuple):
    """A step as a graph. Its `inputs` are "keep", "x", "state", "dy" and "d_state"."""

    refusal: str | None  # If there is one, there is nothing else.
    parameters: Sequence[Outside] = ()
    inputs: Mapping[str, list[Ref]] = {}
    y: Sequence[Pieces] = ()
    state: Sequence[Pieces] = ()
    # Each is `Refused`, or else `Pieces`, or for a parameter an `Outside`, or None for integers.
    gradients: Arguments = Arguments((), (), (), ())
    tape: Pieces = ()


@dataclasses.dataclass(frozen=True)
class TracedStep:
    """`program` takes the leaves of `Arguments`, and returns the lists `(y, state)`."""

    key: Hashable  # equal for steps that compute the same, and have the same derivative
    program: trace_cache.Traced = dataclasses.field(compare=False, repr=False)
    types: Arguments = dataclasses.field(compare=False, repr=False)
    pull_back: Any = dataclasses.field(compare=False, repr=False, default=None)

    def __repr__(self) -> str:
        return f"TracedStep({len(self.program.jaxpr.eqns)} equations)"

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self.key)

    @property
    def batch(self) -> Shape:
        return self.types.x[0].shape[:-1]

    @property
    def y_widths(self) -> list[int]:
        results = self.program.jaxpr.outvars
        return [var.aval.shape[-1] for var in results[: len(results) - len(self.types.state)]]

    @property
    def tape_width(self) -> int:
        return tapes.width_of(self.training.tape)

    @functools.cached_property
    def inference(self) -> Reading:
        return self._read(Reader(self.batch), self.program.jaxpr, differentiated=False)

    @functools.cached_property
    def training(self) -> Reading:
        pull_back = self.pull_back or _pull_back(self.program, self.types)
        if isinstance(pull_back, Refused):
            return Reading(pull_back.reason)
        reader = Reader(self.batch, linear_rules=not _has_reverse_rule(self.program.jaxpr))
        return self._read(reader, pull_back, differentiated=True)

    def _read(self, reader: Reader, jaxpr: Any, differentiated: bool) -> Reading:
        widths = {
            name: [a.shape[-1] for a in getattr(self.types, name)] for name in Arguments._fields[1:]
        }
        if differentiated:
            widths |= {"dy": self.y_widths, "d_state": widths["state"]}
        parameters = [Outside(a.shape) for a in self.types.fixed]
        inputs = {
            name: [
                reader.graph.node(
                    "input", width, (), (name, n), carried=name == "state", linear=name[0] == "d"
                ).whole
                for n, width in enumerate(widths[name])
            ]
            for name in widths
        }
        rows = [reader.as_array(ref) for refs in inputs.values() for ref in refs]
        of_rows = [True] * (len(self.y_widths) + len(self.types.state))
        if differentiated:
            of_rows += [False for a in self.types.fixed if _is_smooth(a)]
            of_rows += [True for part in self.types[1:] for _ in part]
        results = iter(reader.call(jaxpr, [*parameters, *rows], of_rows))

        def pieces(count: int) -> list[Any]:
            return [reader.as_pieces(next(results)) for _ in range(count)]

        y, state = pieces(len(self.y_widths)), pieces(len(self.types.state))
        if refused := [result for result in y + state if isinstance(result, Refused)]:
            return Reading(refused[0].reason)
        if not differentiated:
            return Reading(None, parameters, inputs, y, state)
        d_fixed = [
            reader.as_total(next(results), a.shape) if _is_smooth(a) else None
            for a in self.types.fixed
        ]
        gradients = Arguments(d_fixed, *(pieces(len(part)) for part in self.types[1:]))
        needed = [ref for part in gradients for one in part for ref in refs_in(one)]
        return Reading(
            None, parameters, inputs, y, state, gradients, tuple(tapes.chosen_for(needed))
        )


def traced_step(program: trace_cache.Traced, types: Arguments) -> TracedStep:
    """An equal step that is already known, if there is one, since that has its graphs."""
    key, pull_back = (tuple(map(len, types)), trace_cache.fingerprint(program.jaxpr)), None
    if trace_cache.has_users_rule(program.jaxpr):  # A rule is code that has not been run yet.
        pull_back = _pull_back(program, types)
        try:
            rules = object() if isinstance(pull_back, Refused) else trace_cache.value_of(pull_back)
        except TypeError:
            raise Unsupported("a derivative rule in the step reads a traced array") from None
        return _known(TracedStep((key, rules), program, types, pull_back))
    return _known(TracedStep(key, program, types))


@functools.lru_cache(_KEPT_STEPS)
def _known(step: TracedStep) -> TracedStep:
    return step


def refs_in(gradient: Any) -> list[Ref]:
    """What the loop must compute for it."""
    if not isinstance(gradient, Outside):
        return [] if isinstance(gradient, Refused | None) else list(gradient)
    totals = [value.total for value in given_in([gradient]) if value.total]
    return [
        ref for t in totals for ref in ((*t.left, t.right) if isinstance(t, Outer) else t.pieces)
    ]


def _is_smooth(array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.inexact))


def _pull_back(program: trace_cache.Traced, types: Arguments) -> Any:
    """The jaxpr from a step's arguments and cotangents to its results and gradients."""

    def both_ways(arguments: Arguments, cotangents: Any) -> Any:
        def step(smooth: Arguments) -> Any:
            fixed = [
                a if b is None else b for a, b in zip(arguments.fixed, smooth.fixed, strict=True)
            ]
            return program([], smooth._replace(fixed=fixed))

        smooth = arguments._replace(fixed=[a if _is_smooth(a) else None for a in arguments.fixed])
        results, pull_back = jax.vjp(step, smooth)
        return results, pull_back(cotangents)

    results = [jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in program.jaxpr.outvars]
    try:
        jaxpr = jax.make_jaxpr(both_ways)(types, program.results.unflatten(results))
    except Exception as error:  # A user's rule may raise anything. It will again on the scan.
        return Refused(f"tracing raises {type(error).__name__}")
    return Refused("there is a side effect") if jaxpr.effects else jaxpr


def _has_reverse_rule(jaxpr: Any) -> bool:
    return any(
        equation.primitive.name in ("custom_vjp_call", "custom_transpose_call", "linear_call")
        or any(map(_has_reverse_rule, core.jaxprs_in_params(equation.params)))
        for equation in jaxpr.eqns
    )
