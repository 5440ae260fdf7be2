"""The cost model: how long each back end takes over a loop on a CPU, from counts of its work.

`python -m bench.loops.fit_costs` fits the rates. Nothing is timed at run time, so that a program
always gets the same back end, and gives the same bits.
"""

import enum
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from jseq._src.jax_utils import axes, jaxprs
from jseq._src.rowir import strides
from jseq._src.rowir.operations import FLOAT, OF_PRIMITIVE, Form, Op
from jseq._src.rowir.rules import dot_general, layouts
from jseq._src.rowir.traced_step import TracedStep

# Another back end must be expected to take no more than this share of the scan's time.
MARGIN = 0.85
_RANDOM_BITS_COST = 40
_FREE = layouts.IDENTITIES | {"broadcast_in_dim", "reshape", "squeeze", "slice", "split", "pvary"}
_LARGE_STATE = 1 << 11  # floats in one array of a step, whose stack for a gradient leaves the cache


class Way(enum.Enum):
    SCAN = "scan"
    ONE_FUNCTION = "one function"
    KERNEL = "kernel"


class XlaWork(NamedTuple):
    """Of one step, as XLA runs it."""

    operations: float = 0
    launches: float = 0  # results and operations that XLA does not fuse with their neighbours
    elements: float = 0  # each counted by its operation's cost
    large_elements: float = 0  # plain counts, of large arrays
    products: float = 0
    multiply_adds: float = 0
    weights: float = 0  # the elements of the products' operands


class KernelWork(NamedTuple):
    """Of one step on the kernel."""

    instructions: float = 0
    row_instructions: float = 0  # each counted once for each row
    elements: float = 0
    streamed: float = 0  # the elements of x, y and the state
    products: float = 0
    multiply_adds: float = 0
    weights: float = 0
    # These are made once for the call, and shared out over its steps.
    calls: float = 0
    packed: float = 0


# Nanoseconds for each unit, in inference and in training.
RATES: dict[Way, tuple[Any, Any]] = {
    Way.SCAN: (
        XlaWork(5, 60, 0.05, 0.05, 500, 0.02, 0.05),
        XlaWork(20, 200, 0.15, 0.5, 1500, 0.06, 0.4),
    ),
    Way.ONE_FUNCTION: (
        XlaWork(0.5, 3, 0.1, 0.1, 5, 0.15, 0.05),
        XlaWork(2, 10, 0.3, 0.5, 20, 0.45, 0.3),
    ),
    Way.KERNEL: (
        KernelWork(10, 2, 0.03, 0.05, 50, 0.015, 0.02, 15000, 0.2),
        KernelWork(30, 6, 0.1, 0.2, 150, 0.04, 0.05, 40000, 0.6),
    ),
}


def nanoseconds(way: Way, work: XlaWork | KernelWork, training: bool) -> float:
    """For one step."""
    return float(np.dot(RATES[way][training], work))


def total(works: Iterable[XlaWork]) -> XlaWork:
    return XlaWork(*np.sum([XlaWork(), *works], 0).tolist())


def work_in(body: Any, varying: Iterable[Any]) -> XlaWork:
    """That of a loop's body. XLA moves out of the loop what none of `varying` reaches."""
    varying = list(varying)
    reached = jaxprs.computed_from(body, varying)
    moved = sum(var.aval.size for var in (*varying, *jaxprs.variables_in(body.outvars)))
    ends = XlaWork(launches=1 + len(body.outvars), elements=moved)
    return total(
        [ends, *(_work_of(one) for one in body.eqns if not reached.isdisjoint(one.outvars))]
    )


def _work_of(equation: Any) -> XlaWork:
    name, settings = equation.primitive.name, equation.params
    size = max((getattr(a.aval, "size", 1) for a in equation.outvars), default=0)
    if name in _FREE:
        return XlaWork()
    if name in jaxprs.CALLS:
        return total(map(_work_of, jaxprs.opened(jaxprs.body_of(equation)).eqns))
    if name == "custom_linear_solve":
        return total(map(_work_of, settings["jaxprs"].solve.jaxpr.eqns))
    if name == "cond":  # Which branch will run is not known, so none is counted on.
        return total(
            [
                XlaWork(launches=2),
                min(total(map(_work_of, b.jaxpr.eqns)) for b in settings["branches"]),
            ]
        )
    if name == "while" or jaxprs.is_scan(equation):
        body = jaxprs.opened(settings.get("jaxpr") or settings["body_jaxpr"])
        return XlaWork(
            *(np.multiply(work_in(body, body.invars), settings.get("length", 4))).tolist()
        )
    given = [getattr(a.aval, "size", 1) for a in equation.invars]
    if name == "dot_general":
        terms = dot_general.sides_of(equation)[0].sizes(equation.invars[0].aval.shape)[2]
        return XlaWork(1, 0, size, size * (size >= _LARGE_STATE), 1, size * terms, sum(given))
    if name in axes.OF_MATRICES:
        order = equation.invars[0].aval.shape[-1]
        return XlaWork(3 * order, 0, size * order, 0, 2, size * order, sum(given))
    if name in axes.REDUCTIONS | axes.CUMULATIVE:
        return XlaWork(1, 1, 2 * given[0], given[0] * (given[0] >= _LARGE_STATE))
    if name.startswith("random_") and "wrap" not in name:
        return XlaWork(20, 4, size * _RANDOM_BITS_COST)
    cost = op.value.cost if (op := OF_PRIMITIVE.get((name, FLOAT))) else 1
    return XlaWork(1, name not in axes.ELEMENTWISE, size * cost, size * (size >= _LARGE_STATE))


def work_on_kernel(step: TracedStep, steps: int, rows: int) -> KernelWork:
    nodes = step.inference.nodes
    products = [node for node in nodes if node.op is Op.product]
    others = [node for node in nodes if node.operands and node.op is not Op.product]
    weights = sum(node.width * node.operands[0].width for node in products)

    def elements(node: Any) -> float:
        if node.op.form is Form.STRIDED:
            line, terms = node.detail[-2:]
            is_vectorised = max(line.strides) <= 1 or (max(terms.strides) == 1 and terms.size >= 4)
            lines = strides.results_of(node.detail) // line.size
            return (node.width * (1 if is_vectorised else 8) + 16 * lines) * terms.size
        return node.operands[0].width if node.op.form is Form.ALONG else node.width

    streamed = sum(a.shape[-1] for a in (*step.types.x, *step.types.state, *step.y_types))
    fixed = sum(
        node.width * (rows if node.op is Op.table else 1)
        for node in nodes
        if node.op in (Op.vector, Op.table)
    )
    return KernelWork(
        len(others) * math.ceil(rows / 16),
        len(others) * rows,
        rows * sum(elements(node) * node.op.value.cost for node in others),
        rows * streamed,
        sum(node.carried for node in products),
        rows * weights,
        sum(node.width * node.operands[0].width for node in products if node.carried),
        1 / steps,
        (weights + fixed) / steps,
    )
