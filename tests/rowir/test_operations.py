"""The compiler's table of operations and the kernel's agree."""

import pytest

from jseq._src.backends import library
from jseq._src.rowir.operations import FLOAT, INT, Form, Op

pytestmark = pytest.mark.cpu


def test_the_kernel_has_every_instruction_and_no_other():
    instructions = {op.instruction for op in Op if op.form not in (Form.SOURCE, Form.OTHER)}
    assert instructions == set(library.text("jseq_operations").split())


def test_types_follow_from_the_table():
    assert Op.int_lt.result_type(INT, INT) == FLOAT
    assert Op.select.result_type(FLOAT, INT, INT) == INT
    for op, operands in ((Op.add, (FLOAT, INT)), (Op.select, (FLOAT, INT, FLOAT))):
        with pytest.raises(TypeError, match=f"{op.name} takes"):
            op.result_type(*operands)
