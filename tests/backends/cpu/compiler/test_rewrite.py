"""The rewriter makes fewer instructions of a graph, and they compute the same."""

import numpy as np
import pytest

from jseq._src.backends.cpu.compiler import rewrite
from jseq._src.backends.cpu.compiler.program import Program, in_order
from jseq._src.rowir.nodes import Node
from jseq._src.rowir.operations import PAIRS, Op

RNG = np.random.default_rng(0)
FUNCTIONS = {
    "add": np.add,
    "sub": np.subtract,
    "from": lambda a, b: b - a,
    "mul": np.multiply,
    "tanh": np.tanh,
    "logistic": lambda a: 1 / (1 + np.exp(-a)),
}
ONE = Node(Op.number, 4, detail=np.ones(4), uniform=True)
SLOPES = {Op.tanh_slope: lambda y: 1 - y * y, Op.logistic_slope: lambda y: y * (1 - y)}


def source(op=Op.place, **flags):
    return Node(op, 4, detail=RNG.standard_normal(4), **flags)


def made(op, *operands, detail=None):
    refs = tuple(a.whole if isinstance(a, Node) else a for a in operands)
    return Node(op, 4, refs, detail, carried=any(ref.node.carried for ref in refs))


def product(factor):
    return made(Op.product, factor, detail=RNG.standard_normal((4, 4)))


def value_of(node):
    operands = [value_of(ref.node) for ref in node.operands]
    if not operands:
        return node.detail
    if node.op is Op.product:
        return operands[0] @ node.detail + sum(operands[1:])
    if node.op in SLOPES:
        return operands[0] * operands[1] * SLOPES[node.op](operands[2])
    for name in node.op.name.split("_"):
        count = 1 if name in ("tanh", "logistic") else 2
        operands[:count] = [FUNCTIONS[name](*operands[:count])]
    return operands[0]


def program_of(roots, is_small=False):
    return Program(roots, [], [], [], {}, ONE, rows=1 if is_small else 1000, state_width=4)


def rewritten(rule, roots, is_small=False):
    """The names of the instructions that are left."""
    after = rule(program_of(roots, is_small)).roots
    np.testing.assert_allclose(list(map(value_of, after)), list(map(value_of, roots)), atol=1e-12)
    return [node.op.name for node in in_order(after) if node.operands]


def test_a_sum_of_products_and_a_bias_needs_no_addition_and_takes_the_state_last():
    state = source(carried=True)
    root = made(Op.add, made(Op.add, product(state), source(Op.fixed)), product(source()))
    assert rewritten(rewrite.fold_sums_into_products, [root]) == ["product"] * 2
    (root,) = rewrite.fold_sums_into_products(program_of([root])).roots
    assert root.operands[0].node is state


def test_a_product_that_is_read_twice_is_not_overwritten():
    shared = product(source())
    roots = [made(Op.add, shared, source(Op.fixed)), made(Op.tanh, shared)]
    assert rewritten(rewrite.fold_sums_into_products, roots) == ["product", "add", "tanh"]


@pytest.mark.parametrize("first", [Op.add, Op.sub, Op.mul])
@pytest.mark.parametrize("second", [Op.add, Op.sub, Op.mul])
@pytest.mark.parametrize("order", [1, -1])
def test_any_two_of_add_sub_and_mul_are_one_instruction(first, second, order):
    root = made(second, *[made(first, source(), source()), source()][::order])
    (name,) = rewritten(rewrite.fuse_pairs, [root])
    assert name in PAIRS


def test_a_value_that_is_read_twice_is_computed_once():
    shared = made(Op.mul, source(), source())
    assert rewritten(rewrite.fuse_pairs, [made(Op.add, shared, shared)]) == ["mul", "add"]


@pytest.mark.parametrize("is_small, left", [(False, ["mul_add"]), (True, ["mul", "add"])])
def test_work_that_needs_no_state_can_be_kept_out_of_the_steps(is_small, left):
    root = made(Op.add, made(Op.mul, source(), source()), source(carried=True))
    assert rewritten(rewrite.fuse_pairs, [root], is_small) == left


def test_jaxs_derivatives_of_tanh_and_logistic_are_one_instruction_each():
    value = source()
    rest = made(Op.sub, ONE, value)
    part = made(Op.mul, made(Op.mul, source(), source()), rest)
    roots = [
        made(Op.add, part, made(Op.mul, part, value)),
        made(Op.mul, source(), made(Op.mul, value, rest)),
    ]
    assert rewritten(rewrite.fuse_slopes, roots) == ["tanh_slope", "logistic_slope"]
