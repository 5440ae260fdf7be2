"""A traced step, with the graphs of its values and of its derivative."""

import dataclasses
import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jseq._src.core.checks import Shape
from jseq._src.jax_utils import fingerprints, jaxprs, trace_cache
from jseq._src.jax_utils.jaxprs import Traced, is_differentiable
from jseq._src.rowir import tape as tapes
from jseq._src.rowir.from_jaxpr import Reader
from jseq._src.rowir.nodes import Node, Ref, ancestors
from jseq._src.rowir.obstacles import RULE_READS_A_TRACER, Obstacle, Unsupported
from jseq._src.rowir.operations import Op, held_as
from jseq._src.rowir.printer import graph_text
from jseq._src.rowir.values import Outside, Refused, Total, given_in

Pieces = tuple[Ref, ...]
_REVERSE_RULES = ("custom_vjp_call", "custom_transpose_call", "linear_call")


class Arguments(NamedTuple):
    """A step's arguments, as lists. All but the first hold 32-bit arrays `[*batch, width]`."""

    fixed: Any
    keep: Any  # the same at every step
    x: Any
    state: Any


class Reading(NamedTuple):
    """A step as a graph. Its `inputs` are "keep", "x", "state", "dy" and "d_state"."""

    obstacles: tuple[Obstacle, ...] = ()  # If there are any, there is nothing else.
    parameters: Sequence[Outside] = ()
    inputs: Mapping[str, list[Ref]] = {}
    y: Sequence[Pieces] = ()
    state: Sequence[Pieces] = ()
    # Each is `Refused`, or else `Pieces`, or for a parameter an `Outside`, or None for integers.
    gradients: Arguments = Arguments((), (), (), ())
    tape: Pieces = ()

    @property
    def nodes(self) -> list[Node]:
        """The nodes that the results need, and the gradients if it has them."""
        results = (*self.y, *self.state, *(one for part in self.gradients for one in part))
        return ancestors(ref for one in results for ref in refs_in(one))

    def __str__(self) -> str:
        named = {"y": self.y, "state": self.state}
        return graph_text({f"{key}{n}": one for key in named for n, one in enumerate(named[key])})


@dataclasses.dataclass(frozen=True)
class TracedStep:
    """`program` takes the leaves of `Arguments`, and returns the lists `(y, state)`."""

    key: Hashable  # equal for steps that compute the same, and have the same derivative
    program: Traced = dataclasses.field(compare=False, repr=False)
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
    def y_types(self) -> list[Any]:
        results = self.program.jaxpr.outvars
        return [var.aval for var in results[: len(results) - len(self.types.state)]]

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
            return Reading(pull_back.obstacles)
        reader = Reader(
            self.batch, linear_rules=not jaxprs.has_primitive(self.program.jaxpr, *_REVERSE_RULES)
        )
        return self._read(reader, pull_back, differentiated=True)

    def is_tied_to_its_batch(self, differentiated: bool) -> bool:
        """Whether it has an array, or a gradient, for each row of its trace's batch.

        Otherwise its graph is that of any one row, and runs on any number of them.
        """
        reading = self.training if differentiated else self.inference
        totals = given_in(one for one in reading.gradients.fixed if isinstance(one, Outside))
        return any(node.op is Op.table for node in reading.nodes) or any(
            isinstance(value.total, Total) and value.total.by_row for value in totals
        )

    def _read(self, reader: Reader, jaxpr: Any, differentiated: bool) -> Reading:
        fixed, *of_rows = self.types
        types = dict(zip(Arguments._fields[1:], of_rows, strict=True))
        if differentiated:
            types |= {"dy": self.y_types, "d_state": self.types.state}

        def source(name: str, n: int, aval: Any) -> Ref:
            is_cotangent = name in ("dy", "d_state")
            dtype = held_as(np.float32 if is_cotangent else aval.dtype)
            flags = {"carried": name == "state", "linear": is_cotangent}
            return reader.graph.node(
                Op.input, aval.shape[-1], (), (name, n), dtype=dtype, **flags
            ).whole

        parameters = [Outside(a.shape) for a in fixed]
        inputs = {name: [source(name, *pair) for pair in enumerate(types[name])] for name in types}
        rows = [reader.as_array(ref) for refs in inputs.values() for ref in refs]
        is_of_rows = [True] * (len(self.y_types) + len(self.types.state))
        if differentiated:
            is_of_rows += [False for a in fixed if is_differentiable(a)]
            is_of_rows += [True for part in of_rows for a in part if is_differentiable(a)]
        results = iter(reader.call(jaxpr, [*parameters, *rows], is_of_rows))
        y, state = (
            [reader.as_pieces(next(results), a.dtype) for a in part]
            for part in (self.y_types, self.types.state)
        )
        if refused := [result for result in y + state if isinstance(result, Refused)]:
            return Reading(Refused.merged(refused).obstacles)
        reading = Reading((), parameters, inputs, y, state)  # type: ignore[arg-type]
        if not differentiated:
            return reading
        gradients = Arguments(
            [
                reader.as_total(next(results), a.shape) if is_differentiable(a) else None
                for a in fixed
            ],
            *(
                [
                    reader.as_pieces(next(results), a.dtype) if is_differentiable(a) else None
                    for a in part
                ]
                for part in of_rows
            ),
        )
        needed = [ref for part in gradients for one in part for ref in refs_in(one)]
        return reading._replace(gradients=gradients, tape=tuple(tapes.chosen_for(needed)))


def traced_step(program: Traced, types: Arguments) -> TracedStep:
    """An equal step that is already known, if there is one, since that has its graphs."""
    key: Hashable = tuple(map(len, types)), fingerprints.fingerprint(program.jaxpr)
    pull_back = None
    if fingerprints.has_users_rule(program.jaxpr):  # A rule is code that has not been run yet.
        pull_back = _pull_back(program, types)
        try:
            if isinstance(pull_back, Refused):
                key = object()
            else:
                rules = fingerprints.rules_in(program.jaxpr) or object()
                key = key, fingerprints.value_of(pull_back), rules
        except TypeError:
            raise Unsupported(RULE_READS_A_TRACER) from None
    known = _known(step := TracedStep(key, program, types, pull_back))
    return step if known.inference.obstacles else known  # whose lines are another function's


@trace_cache.recent
def _known(step: TracedStep) -> TracedStep:
    return step


def refs_in(gradient: Any) -> list[Ref]:
    """What the loop must compute for it."""
    if not isinstance(gradient, Outside):
        return [] if isinstance(gradient, Refused | None) else list(gradient)
    return [ref for value in given_in([gradient]) if value.total for ref in value.total.pieces]


def _pull_back(program: Traced, types: Arguments) -> Any:
    """The jaxpr from a step's arguments and cotangents to its results and gradients.

    An integer has no gradient. As a result it is given a cotangent, which is ignored.
    """

    def floats(tree: Any) -> Any:
        return jax.tree.map(lambda a: a if is_differentiable(a) else None, tree)

    def both_ways(arguments: Arguments, cotangents: Any) -> Any:
        def step(smooth: Arguments) -> Any:
            results = program(
                [], jax.tree.map(lambda a, b: a if b is None else b, arguments, smooth)
            )
            return floats(results), results

        _, pull_back, results = jax.vjp(step, floats(arguments), has_aux=True)
        return results, pull_back(
            jax.tree.map(lambda a, d: d if is_differentiable(a) else None, results, cotangents)
        )

    results = [jax.ShapeDtypeStruct(v.aval.shape, np.float32) for v in program.jaxpr.outvars]
    try:
        jaxpr = jax.make_jaxpr(both_ways)(types, program.results.unflatten(results))
    except Exception as error:  # A user's rule may raise anything. It will again on the scan.
        return Refused.because(f"tracing raises {type(error).__name__}")
    return Refused.because("there is a side effect") if jaxpr.effects else jaxpr
