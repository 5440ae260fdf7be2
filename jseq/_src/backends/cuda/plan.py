"""How a recurrence is spread over a GPU's blocks. The sizes mirror those in csrc/."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

THREADS, WARPS = 256, 8
# The fragments that leave a thread registers enough, by the rows of its unit that it has.
_MOST_FRAGMENTS = {1: 48, 2: 40, 4: 32}
_MOST_TEAMS = 65535  # a grid's limit


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


class Limits(NamedTuple):
    """What the driver says of a GPU."""

    name: str
    capability: tuple[int, int]
    multiprocessors: int
    shared_bytes: int  # the most that a block may have
    # How many clusters of 2, 3, ... blocks can run at once, as far as any can.
    clusters: tuple[int, ...] = ()


class Task(NamedTuple):
    """What is to be planned."""

    gates: int
    hidden: int
    terms: int  # float16 terms of each operand
    backward: bool
    batch: int
    cells: int  # directions times the members of an ensemble


class Plan(NamedTuple):
    """A *team* of blocks runs `rows` rows of one cell, and each block owns `units` hidden units."""

    gates: int
    hidden: int
    terms: int
    backward: bool
    units: int
    rows: int
    clustered: bool

    @property
    def team(self) -> int:
        return ceil_div(self.hidden, self.units)

    @property
    def cooperative(self) -> bool:
        return self.team > 1 and not self.clustered

    @property
    def tiles(self) -> tuple[int, int]:
        """A warp's tiles of 16 outputs, and its steps of 16 inputs."""
        padded, groups = self.team * self.units // 16, self.units // 16
        if self.backward:
            return ceil_div(padded, WARPS), groups * self.gates
        return self.gates, ceil_div(padded, WARPS // groups)

    @property
    def fragments(self) -> int:
        """How many fragments of the weights each thread keeps, in four registers apiece."""
        return self.tiles[0] * self.tiles[1] * self.terms

    @property
    def message_words(self) -> int:
        return self.team * self.units * self.rows if self.team > 1 else 0

    @property
    def shared_bytes(self) -> int:
        groups, splits = self.units // 16, 16 * WARPS // self.units
        k = self.tiles[1] * 16 * (1 if self.backward else splits)
        staged = 2 * self.terms * self.rows * (k + (80 - k % 64) % 64)
        if self.backward:
            sums = self.rows * (self.units + 4) if self.team == 1 else 4 * THREADS
            floats = groups * 8 * ceil_div(self.rows, 8) + sums
        else:
            floats = splits * self.rows * (self.gates * self.units + 4)
        return 8 * self.message_words * self.clustered + staged + 4 * floats

    def teams_at_once(self, limits: Limits) -> int:
        if self.clustered:
            return limits.clusters[self.team - 2] if self.team - 2 < len(limits.clusters) else 0
        return limits.multiprocessors // self.team

    def teams(self, jobs: int, limits: Limits) -> int:
        """How many to launch. Each takes job after job."""
        return min(jobs, self.teams_at_once(limits) if self.cooperative else _MOST_TEAMS)

    def scratch_words(self, teams: int) -> int:
        boxes = self.team if self.backward else 1
        return teams * 2 * boxes * self.message_words * self.cooperative

    def cost(self, task: Task, limits: Limits) -> float:
        """Nanoseconds for one step. The constants are estimates: no GPU has been timed."""
        waves = ceil_div(task.cells * ceil_div(task.batch, self.rows), self.teams_at_once(limits))
        products = self.fragments * (1.5 if self.terms == 2 else 1) * ceil_div(self.rows, 8)
        exchange = (250 if self.clustered else 600) * (self.team > 1) + 0.1 * self.message_words
        return waves * (200 + 8 * products + 0.5 * self.rows * self.units + exchange)


def plans(task: Task, limits: Limits) -> Iterator[Plan]:
    """All that fit the GPU, and have no block or row to spare."""
    choices = (16, 32, 64, 128), (1, 2, 4, 8, 16, 32, 64), (False, True)
    for units, rows, clustered in itertools.product(*choices):
        plan = Plan(*task[:4], units, rows, clustered)
        if (
            rows < 2 * task.batch
            and (units == 16 or units < 2 * task.hidden)
            and (plan.team > 1 or not clustered)
            and plan.fragments <= _MOST_FRAGMENTS.get(ceil_div(rows * units, THREADS), 0)
            and plan.shared_bytes <= limits.shared_bytes
            and plan.teams_at_once(limits)
        ):
            yield plan


def ranked(task: Task, limits: Limits) -> list[Plan]:
    return sorted(plans(task, limits), key=lambda plan: plan.cost(task, limits))
