"""The scheduler keeps work out of the steps, and never overwrites what is still to be read."""

import numpy as np
import pytest

from jseq._src.backends.cpu.compiler.program import BAND, FIRST_STREAM, STEP, Phase, Place, Program
from jseq._src.backends.cpu.compiler.schedule import scheduled, written
from jseq._src.rowir.nodes import Node
from jseq._src.rowir.operations import Op

WIDTH, MANY_ROWS = 16, 64
ONE = Node(Op.number, 1, uniform=True)
X, Y = Place(FIRST_STREAM, 0), Place(FIRST_STREAM + 1, 0)
FUNCTIONS = {Op.copy: np.array, Op.sin: np.sin, Op.max: np.maximum, Op.atan2: np.arctan2}


class Step:
    def __init__(self, parts):
        self.nodes = [Node(Op.place, WIDTH, detail=X)]
        self.nodes += [
            Node(Op.place, WIDTH, detail=Place(STEP, WIDTH * n), carried=True) for n in range(parts)
        ]
        self.x, *self.state = self.nodes

    def add(self, op, *operands, detail=None):
        refs = tuple(node.whole for node in operands)
        self.nodes.append(Node(op, WIDTH, refs, detail, index=len(self.nodes)))
        return self.nodes[-1]

    def scheduled(self, y, new, rows):
        store, pairs = written(Op.copy, y.whole), zip(new, self.state, strict=True)
        updates = {written(Op.copy, a.whole): b.whole for a, b in pairs if a is not b}
        homes = {store: Y, **updates}
        return scheduled(
            Program([store], [], list(updates), [], homes, ONE, rows, WIDTH * len(new))
        )


def computed(node, operands):
    return operands[0] @ node.detail if node.op is Op.product else FUNCTIONS[node.op](*operands)


def names_in(schedule, phase):
    return [[node.op.name for node in stage] for stage in schedule.stages[phase]]


def test_only_the_product_of_the_state_waits_for_a_step():
    step = Step(1)
    new = step.add(Op.max, step.add(Op.product, step.x), step.add(Op.product, *step.state))
    schedule = step.scheduled(step.add(Op.product, new), [new], MANY_ROWS)
    assert names_in(schedule, Phase.BEFORE) == names_in(schedule, Phase.AFTER) == [["product"]]
    assert names_in(schedule, Phase.EACH_STEP) == [["product"], ["max", "copy"]]


@pytest.mark.parametrize("rows, before", [(1, [["sin"]]), (MANY_ROWS, [])])
def test_a_small_step_leaves_other_work_on_x_to_the_chunk(rows, before):
    step = Step(1)
    new = step.add(Op.max, step.add(Op.sin, step.x), *step.state)
    assert names_in(step.scheduled(new, [new], rows), Phase.BEFORE) == before


def test_a_chain_reuses_its_places():
    step = Step(1)
    for _ in range(20):
        step.add(Op.sin, step.nodes[-1])
    assert step.scheduled(step.x, step.nodes[-1:], MANY_ROWS).widths[BAND] == 2 * WIDTH


@pytest.mark.parametrize("seed", range(200))
def test_a_random_step_computes_its_graph(seed):
    rng = np.random.default_rng(seed)
    step = Step(3)
    values = {node: rng.standard_normal(WIDTH) for node in step.nodes}
    for op in rng.choice([Op.sin, Op.max, Op.atan2, Op.product], rng.integers(1, 12)):
        operands = rng.choice(step.nodes, len(op.value.types) - 2)
        node = step.add(op, *operands, detail=rng.standard_normal((WIDTH, WIDTH)))
        values[node] = computed(node, [values[a] for a in operands])
    y, *new = rng.choice(step.nodes, 4)
    memory = {node.detail: values[node] for node in (step.x, *step.state)}

    schedule = step.scheduled(y, new, rng.choice([1, MANY_ROWS]))
    for phase in Phase:
        for stage in schedule.stages[phase]:
            for node in stage:
                operands = [memory[schedule.place_of(ref)] for ref in node.operands]
                memory[schedule.place_of(node.whole)] = computed(node, operands)
            memory = {place: a for place, a in memory.items() if place.space != BAND}
        if phase == Phase.EACH_STEP:  # Later steps write over all that a step holds.
            state = [memory[old.detail] for old in step.state]
            memory = {place: a for place, a in memory.items() if place.space != STEP}
    np.testing.assert_array_equal([memory[Y], *state], [values[a] for a in (y, *new)])
