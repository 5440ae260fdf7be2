"""The cost model: how long each back end takes over a loop on a CPU, from counts of its work.

`python -m bench.loops.fit_costs` fits the rates. Nothing is timed at run time, so that a program
always gets the same back end, and gives the same bits.
"""

import functools
import itertools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from jseq._src.backends import library
from jseq._src.backends.machine import linker
from jseq._src.core.requests import Way
from jseq._src.jax_utils import jaxprs, primitives
from jseq._src.jax_utils.primitives import Kind
from jseq._src.rowir import strides
from jseq._src.rowir.operations import FLOAT, OF_PRIMITIVE, Form, Op
from jseq._src.rowir.rules import dot_general
from jseq._src.rowir.traced_step import TracedStep

_SCALAR_IN_XLA = {"sin", "cos", "atan", "erfc", "erf_inv", "lgamma", "digamma"}
_SCALAR_COST = 30  # An operation that costs this much is not vectorised.
_WIDEST = 16  # lanes. In narrower vectors, the kernel's elements count for more.
_XLAS_LANES = 8  # XLA vectorises a longer row in pieces of at most this many floats.
_KERNELS_LEAST_STEP = 80, 250  # nanoseconds, in inference and in training
WHILE_STEPS, INNER_WHILE_STEPS = 100, 4  # guesses
# Where machine code is expected to gain a little, it mostly does, and much on older JAX.
_LEAST_GAIN = {Way.MACHINE_CODE: 1.1, Way.KERNEL: 1.25}


class XlaWork(NamedTuple):
    """The work in one step, as XLA runs it."""

    operations: float = 0
    launches: float = 0  # results and operations that XLA does not fuse with their neighbours
    elements: float = 0
    ragged: float = 0  # those at the ends of rows, which fill no vector
    nonlinear: float = 0  # those that a gradient keeps
    series: float = 0  # elements of functions that are vectorised, each counted by its cost
    scalars: float = 0  # and of those that are not
    moved: float = 0  # the elements of x, y and the state
    reduced: float = 0
    searched: float = 0  # by argmax
    random_bits: float = 0
    products: float = 0
    multiply_adds: float = 0
    weights: float = 0  # the elements of the products' operands
    by_vector: float = 0  # the multiply-adds of a matrix by a vector, which XLA writes out itself
    # Of products with a matrix for each row: the sums along its lines, and the terms across them.
    along: float = 0
    across: float = 0
    unshared: float = 0  # the multiply-adds whose matrices both vary, as in a loop that trains


class KernelWork(NamedTuple):
    """The work in one step on the kernel."""

    instructions: float = 0
    row_instructions: float = 0  # each counted once for each row
    elements: float = 0  # each counted by its cost, of operations that are vectorised
    scalars: float = 0  # and of those that are not
    terms: float = 0  # of strided operations
    lines: float = 0  # their innermost loops
    ragged_lines: float = 0  # those that do not end with a whole vector
    alone: float = 0  # the elements and terms of a single row, which no second thread shares
    inputs: float = 0  # the elements of x and y
    state: float = 0
    products: float = 0
    multiply_adds: float = 0
    weights: float = 0
    # These are made once for the call, and shared out over its steps.
    calls: float = 0
    packed: float = 0


class MachineWork(NamedTuple):
    """The work in a whole loop as machine code."""

    # For each thread.
    instructions: float = 0
    in_products: float = 0  # more of them, which wait for nothing
    uncached: float = 0  # the vectors that those load from beyond the first level of cache
    # For the call.
    streamed: float = 0  # the bytes of its operands and results
    transposed: float = 0  # those that XLA copies, to have the rows last
    calls: float = 0
    threads: float = 0  # that are woken


Work = XlaWork | KernelWork | MachineWork

# Nanoseconds for each unit, in inference and in training.
# fmt: off
RATES: tuple[dict[Way, Any], dict[Way, Any]] = (
    {
        Way.SCAN: XlaWork(
            operations=0.68, launches=6.1, elements=0.029, ragged=0.055, nonlinear=0.16,
            series=0.14, scalars=0.67, moved=0.055, reduced=0.048, searched=1.8, random_bits=3,
            products=200, multiply_adds=0.006, weights=0.035, by_vector=0.073, along=1.3,
            across=0.07,
        ),
        Way.MACHINE_CODE: MachineWork(
            instructions=0.091, in_products=0.022, uncached=0.23, streamed=0.0063, transposed=0.037,
            calls=2300, threads=14000,
        ),
        Way.KERNEL: KernelWork(
            instructions=4.2, row_instructions=1.5, elements=0.014, scalars=2.5, terms=0.03,
            lines=1.3, ragged_lines=1.6, alone=0.015, inputs=0.068, state=0.06, products=50,
            multiply_adds=0.004, weights=0.02, calls=7000, packed=0.076,
        ),
    },
    {
        Way.SCAN: XlaWork(
            operations=5.7, launches=11, elements=0.043, ragged=0.062, nonlinear=0.87, series=0.6,
            scalars=0.25, moved=0.21, searched=2.6, products=120, multiply_adds=0.01, weights=0.51,
            by_vector=0.21, along=3.1, across=0.059,
        ),
        Way.MACHINE_CODE: MachineWork(
            instructions=0.26, in_products=0.21, uncached=0.62, streamed=0.045, transposed=0.17,
            calls=12000, threads=5500,
        ),
        Way.KERNEL: KernelWork(
            instructions=5.4, row_instructions=4.9, elements=0.025, scalars=9.7, terms=0.073,
            lines=2.7, ragged_lines=3.7, alone=0.033, inputs=0.12, state=0.29, products=120,
            multiply_adds=0.015, weights=0.028, calls=32000, packed=0.087,
        ),
    },
)
# fmt: on


@functools.cache
def _lanes() -> int:
    """The floats in one of this CPU's vectors."""
    return linker.vector_bytes() // 4 if library.load().symbols and linker.isa() else 4


def nanoseconds(way: Way, work: Work, training: bool) -> float:
    return float(np.dot(RATES[training][way], work))


def in_stages(work: XlaWork, training: bool) -> float:
    """Nanoseconds for a step's share of work that XLA does for many steps at once."""
    shared = work._replace(operations=0, launches=0, ragged=0, products=work.products / 4)
    return nanoseconds(Way.SCAN, shared._replace(random_bits=work.random_bits / 2), training)


def gain(way: Way, work: Work, on_scan: XlaWork, training: bool) -> float:
    return nanoseconds(Way.SCAN, on_scan, training) / nanoseconds(way, work, training)


def pays(way: Way, gain: float, to_beat: float) -> bool:
    """The one rule by which a way is chosen: it beats the best so far, and the scan by a margin."""
    return gain > max(to_beat, _LEAST_GAIN[way])


def may_pay(way: Way, on_scan: XlaWork, steps: int, training: bool, to_beat: float) -> bool:
    """Whether a way has a chance, by the scan's work alone."""
    if way is Way.MACHINE_CODE:
        return pays(way, best_gain_on_machine(on_scan, steps, training), to_beat)
    least = KernelWork(terms=on_scan.unshared, calls=1 / steps)
    step = _KERNELS_LEAST_STEP[training] + nanoseconds(way, least, training)
    return pays(way, nanoseconds(Way.SCAN, on_scan, training) / step, to_beat)


def best_gain_on_machine(on_scan: XlaWork, steps: int, training: bool) -> float:
    """With no lane empty, on two threads."""
    numbers = (on_scan.elements + on_scan.series + on_scan.reduced) / (2 * _lanes())
    # Each has a load and a broadcast. A loop that updates its weights has no rows to share out.
    products = 3 * (on_scan.multiply_adds + 3 * on_scan.unshared) / (2 * _lanes())
    least = MachineWork(1 + numbers, products, calls=1 / steps)
    return gain(Way.MACHINE_CODE, least, on_scan, training)


def with_more_rows(work: XlaWork, copies: float, owners: int) -> XlaWork:
    """The same operations on `copies` times the rows, which have `owners` sets of weights."""
    fixed = {name: getattr(work, name) for name in ("operations", "launches", "products")}
    more = XlaWork(*(copies * count for count in work))
    return more._replace(weights=owners * work.weights, **fixed)


def total(works: Iterable[XlaWork]) -> XlaWork:
    return XlaWork(*map(sum, zip(*works, strict=True)))


def work_in(body: Any, varying: Iterable[Any]) -> XlaWork:
    """The work in a loop's body. XLA moves out of the loop what none of `varying` reaches."""
    varying = list(varying)
    results = jaxprs.variables_in(body.outvars)
    moved = sum(var.aval.size for var in (*varying, *results))
    in_place = (one for one in body.eqns if primitives.facts_of(one).kind is Kind.WRITE)
    moved -= sum(2 * one.outvars[0].aval.size for one in in_place if one.outvars[0] in results)
    ends = XlaWork(launches=1 + len(body.outvars), moved=max(moved, 0))
    return total([ends, _work_of_all(body, varying)])


def _work_of_all(body: Any, varying: Iterable[Any]) -> XlaWork:
    reached = jaxprs.computed_from(body, varying)
    return total(
        _work_of(one, [not jaxprs.is_literal(a) and a in reached for a in one.invars])
        for one in body.eqns
        if not reached.isdisjoint(one.outvars)
    )


def work_on_xla(step: TracedStep) -> XlaWork:
    """The work in a traced step, of whose arguments only `x` and the state vary."""
    body = step.program.jaxpr
    return work_in(body, body.invars[len(step.types.fixed) + len(step.types.keep) :])


def _work_of(equation: Any, varies: list[bool]) -> XlaWork:
    name, settings, facts = jaxprs.name_of(equation), equation.params, primitives.facts_of(equation)
    size = max((getattr(a.aval, "size", 1) for a in equation.outvars), default=0)
    if facts.is_free:
        return XlaWork()
    if name in jaxprs.CALLS:
        body = jaxprs.opened(jaxprs.body_of(equation))
        return _work_of_all(body, itertools.compress(body.invars, varies))
    if name == "custom_linear_solve":
        solve = settings["jaxprs"].solve.jaxpr
        return _work_of_all(solve, solve.invars)
    if name == "cond":  # Which branch will run is not known, so none is counted on.
        branches = (_work_of_all(body, body.invars) for body in jaxprs.bodies_of(equation))
        return total([XlaWork(launches=2), min(branches)._replace(unshared=0)])
    if name in ("while", "scan"):
        body = jaxprs.opened(settings.get("jaxpr") or settings["body_jaxpr"])
        fixed = jaxprs.scan_counts(settings)[0] if name == "scan" else 0
        work = work_in(
            body, body.invars[fixed:] + list(itertools.compress(body.invars[:fixed], varies))
        )
        return XlaWork(*(count * settings.get("length", INNER_WHILE_STEPS) for count in work))
    given = [getattr(a.aval, "size", 1) for a in equation.invars]
    shape = getattr(equation.outvars[0].aval, "shape", ()) if equation.outvars else ()
    *rows, width = [n for n in shape if n > 1] or [1]
    lanes = min(_lanes(), _XLAS_LANES) if width > _XLAS_LANES else _lanes()
    ragged = math.prod(rows) * (width % lanes)
    if name == "dot_general":
        larger = int(given[1] > given[0])
        side, matrix = dot_general.sides_of(equation)[larger], equation.invars[larger].aval
        batch, _, terms = side.sizes(matrix.shape)
        product = XlaWork(1, 0, size, ragged * terms / _lanes(), products=1)
        if terms > 1 and batch > 1:
            is_along = matrix.ndim - 1 in equation.params["dimension_numbers"][0][larger]
            own = {"along": size} if is_along else {"across": size * terms}
            return product._replace(elements=size * terms, **own)
        if terms > 1:
            if min(given) == terms:
                return XlaWork(1, 1, size, by_vector=size * terms)
            product = product._replace(multiply_adds=size * terms, weights=sum(given))
            return product._replace(unshared=size * terms * all(varies))
    elif facts.kind is Kind.MATRIX:
        order = equation.invars[0].aval.shape[-1]
        return XlaWork(3 * order, order, size * order, ragged * order, products=2)
    elif facts.kind in (Kind.REDUCTION, Kind.CUMULATIVE):
        if facts.kind is Kind.REDUCTION and given[0] == size:
            return XlaWork()
        return XlaWork(1, 1, reduced=given[0], searched=given[0] * name.startswith("arg"))
    elif name.startswith("random_") and "wrap" not in name:
        return XlaWork(40, 20, ragged=10 * ragged, random_bits=size)
    elif facts.kind is Kind.WRITE:
        return XlaWork(1, 1, given[2 if "scatter" in name else 1])
    elif facts.kind is not Kind.ELEMENTWISE:
        return XlaWork(1, 1, size, ragged)
    cost = op.value.cost if (op := OF_PRIMITIVE.get((name, FLOAT))) else 1
    if name in _SCALAR_IN_XLA or cost >= _SCALAR_COST:
        return XlaWork(1, 0, scalars=size)
    return XlaWork(1, 0, size, ragged * cost, size * (not facts.is_linear), size * (cost - 1))


def work_of_cell(
    steps: int, rows: int, inputs: int, hidden: int, gates: int
) -> tuple[XlaWork, KernelWork]:
    """A standard cell's, on the scan and on its tuned code, whose call has no bytecode to read."""
    units, weights = rows * gates * hidden, (inputs + hidden) * gates * hidden
    series, steps = units * Op.tanh.value.cost, max(steps, 1)
    products = {"products": 1, "multiply_adds": rows * weights, "weights": gates * hidden**2}
    return (
        XlaWork(
            4 * gates, gates, 4 * units, nonlinear=units, series=series, moved=units, **products
        ),
        KernelWork(elements=series, calls=0.1 / steps, packed=weights / steps, **products),
    )


def work_on_kernel(step: TracedStep, steps: int, rows: int) -> KernelWork:
    nodes = step.inference.nodes
    products = [node for node in nodes if node.op is Op.product]
    others = [node for node in nodes if node.operands and node.op is not Op.product]
    weights = sum(node.width * node.operands[0].width for node in products)

    nests = [node.detail for node in others if node.op.form is Form.STRIDED]
    plain = [node for node in others if node.op.form is not Form.STRIDED]

    def elements(node: Any) -> float:
        return node.operands[0].width if node.op.form is Form.ALONG else node.width

    def terms(node: Any) -> float:
        line, terms = node.detail[-2:]
        is_vectorised = max(line.strides) <= 1 or (max(terms.strides) == 1 and terms.size >= 4)
        return node.width * terms.size * node.op.value.cost * (1 if is_vectorised else 6)

    def lines(nest: strides.Nest) -> int:
        return strides.results_of(nest) // nest[-2].size

    def width(arrays: Any) -> int:
        return sum(a.shape[-1] for a in arrays)

    vectorised = sum(elements(a) * a.op.value.cost for a in plain if a.op.value.cost < _SCALAR_COST)
    strided = sum(terms(node) for node in others if node.op.form is Form.STRIDED)
    fixed = sum(
        node.width * (rows if node.op is Op.table else 1)
        for node in nodes
        if node.op in (Op.vector, Op.table)
    )
    narrower = _WIDEST / _lanes()
    return KernelWork(
        len(others) * math.ceil(rows / 16),
        len(others) * rows,
        narrower * rows * vectorised,
        rows * sum(elements(a) for a in plain if a.op.value.cost >= _SCALAR_COST),
        narrower * rows * strided,
        rows * sum(map(lines, nests)),
        rows * sum(lines(nest) * nest[-1].size for nest in nests if nest[-2].size % _lanes()),
        narrower * (rows == 1) * (vectorised + strided),
        narrower * rows * width((*step.types.x, *step.y_types)),
        narrower * rows * width(step.types.state),
        sum(node.carried for node in products),
        rows * weights,
        sum(node.width * node.operands[0].width for node in products if node.carried),
        1 / steps,
        (weights + fixed) / steps,
    )
