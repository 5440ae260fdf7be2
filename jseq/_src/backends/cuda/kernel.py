"""One pass, specialised for its sizes: its source, and what a compiler makes of it."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jseq._src.backends.cuda.plan import Plan
from jseq._src.core.cells import CellKind

SOURCES = Path(__file__).with_name("csrc")
_SHARED = ("../../kinds.h", "common.cuh", "cells.cuh", "mail.cuh", "products.cuh")
_IO = ("float32", "bfloat16", "float16")
_MOST_TRIES = 6


class Cubin(NamedTuple):
    image: bytes
    spilled_bytes: int = 0


class Kernel(NamedTuple):
    """All that is fixed when a pass is compiled. T, B and the ensemble's size are not."""

    kind: CellKind
    plan: Plan
    directions: int
    dtype: np.dtype  # of the products that XLA makes and takes, and of y
    flagged: bool
    taped: bool

    def source(self) -> str:
        """It needs hardware.cuh before it."""
        plan = self.plan
        numbers = {
            "HIDDEN": plan.hidden,
            "DIRECTIONS": self.directions,
            "UNITS": plan.units,
            "ROWS": plan.rows,
            "CLUSTERED": plan.clustered,
            "TERMS": plan.terms,
            "IO": _IO.index(self.dtype.name),
            "FLAGGED": self.flagged,
            "TAPED": self.taped,
            "BACKWARD": plan.backward,
        }
        lines = [f"#define CELL jseq::Cell::k{self.kind.name.capitalize()}"]
        lines += [f"#define {name} {int(value)}" for name, value in numbers.items()]
        for name in (*_SHARED, "backward.cu" if plan.backward else "forward.cu"):
            lines += [f'#line 1 "{Path(name).name}"', (SOURCES / name).read_text("utf-8")]
        lines += [f"static_assert(GATES == {plan.gates} && STATES == {len(self.kind.state)});\n"]
        return "\n".join(lines)


def first_that_fits(
    kernels: Sequence[Kernel], compile: Callable[[str], Cubin]
) -> tuple[Kernel, Cubin]:
    """Near the limit only the compiler knows whether registers spill. If all do, the least."""
    tried = []
    for kernel in kernels[:_MOST_TRIES]:
        tried.append((kernel, compile(kernel.source())))
        if not tried[-1][1].spilled_bytes:
            break
    return min(tried, key=lambda pair: pair[1].spilled_bytes)
