"""Nests of loops over a row's elements, for broadcasts, transposes and products within a row.

A strided operation has four loops. The first three run over its result, densely, and the last is
reduced. Each of its one or two operands is read at the sum of the counters times its own strides.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

RESULT_LOOPS = 3


class Level(NamedTuple):
    size: int = 1
    strides: tuple[int, ...] = (0, 0)


Nest = tuple[Level, ...]


def nest_for(operands: Sequence[np.ndarray]) -> Nest | None:
    """The loops that visit these positions `[results, terms]`, if there are such."""
    positions = np.stack([a - a.flat[0] for a in operands])
    outer, inner = _loops(positions[:, :, 0]), _loops(positions[:, 0])
    if outer is None or inner is None or len(outer) > RESULT_LOOPS or len(inner) > 1:
        return None
    if inner and not any(inner[0].strides):
        return None
    nest = (*[Level()] * (RESULT_LOOPS - len(outer)), *outer, *(inner or [Level()]))
    fits = all((visited(nest, n) == own).all() for n, own in enumerate(positions))
    return nest if fits else None


def visited(nest: Nest, operand: int) -> np.ndarray:
    """An operand's positions, as `[results, terms]`."""
    steps = np.ix_(*(np.arange(loop.size) * loop.strides[operand] for loop in nest))
    return sum(steps[1:], steps[0]).reshape(-1, nest[-1].size)


def extent(nest: Nest, operand: int) -> int:
    return 1 + sum((loop.size - 1) * loop.strides[operand] for loop in nest)


def results_of(nest: Nest) -> int:
    return math.prod(loop.size for loop in nest[:-1])


def _loops(positions: np.ndarray) -> list[Level] | None:
    """Candidates for `[operands, n]`, outermost first. Each is as long as its strides hold."""
    loops: list[Level] = []
    while (count := positions.shape[1]) > 1:
        steps = np.diff(positions)
        breaks = np.flatnonzero((steps != steps[:, :1]).any(0))
        size = int(breaks[0]) + 1 if breaks.size else count
        if count % size or (steps[:, 0] < 0).any():
            return None
        loops.insert(0, Level(size, (*steps[:, 0].tolist(), 0)[:2]))
        positions = positions[:, ::size]
    return loops
