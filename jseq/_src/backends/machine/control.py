"""Writes a jaxpr for one block of rows: its equations in order, its loops and its branches.

An array in memory is updated in place if it is the body's own, and nothing reads it afterwards.
"""

import dataclasses
import itertools
import math
from collections.abc import Hashable, Sequence

import numpy as np

from jseq._src.backends.costs import INNER_WHILE_STEPS, WHILE_STEPS
from jseq._src.backends.machine import arrays, elementwise, ir, patterns, rules
from jseq._src.backends.machine.arrays import SMALL, Kind, Tensor
from jseq._src.backends.machine.ir import Value
from jseq._src.backends.machine.memory import Memory
from jseq._src.backends.machine.rows import CONTROL_FLOW, Rows, additive_operands
from jseq._src.jax_utils import jaxprs
from jseq._src.jax_utils.jaxpr_types import Atom, Body, Equation

Values = dict[Atom, Tensor]
_MOST_FUSED_WORK = 150  # for an element of a large array, beyond which it is stored
_CACHED_BYTES = 1 << 17
_MOST_SELECTS = 64  # for an update in registers
_SHORTEST_RING = 12  # that is faster in memory than with a select for each element


class Home:
    """Where control flow leaves an array: in registers that change, or in memory."""

    def __init__(self, like: Kind, memory: Memory | None = None) -> None:
        self.like, self.memory, self._variables = like, memory, []
        if math.prod(like.shape) > SMALL or memory:
            self.memory = memory or Memory.in_scratch(*like)
        else:
            zero = ir.constant(0, like.dtype)
            self._variables = [ir.Variable(zero, like.lanes) for _ in np.ndindex(like.shape)]

    def get(self) -> Tensor:
        if self.memory:
            return arrays.in_memory(self.memory)
        return arrays.of_values([one.get() for one in self._variables], self.like)

    def set(self, array: Tensor) -> None:
        if self.memory:
            array.write(self.memory.store, self.like.lanes)
        else:
            array = array.settled()
            for one, index in zip(self._variables, np.ndindex(array.shape), strict=True):
                one.set(array.at(index))


def assign(homes: Sequence[Home], values: Sequence[Tensor]) -> None:
    """All at once: each value may read any of the homes."""
    moves = [
        (home, a)
        for home, a in zip(homes, values, strict=True)
        if not home.memory or home.memory != a.memory
    ]
    changed = {home.memory.pointer for home, _ in moves if home.memory}

    def is_safe(home: Home, a: Tensor) -> bool:
        own = home.memory and home.memory.pointer
        return all(
            pointer == own and is_aligned
            for pointer, is_aligned in a.reads.items()
            if pointer in changed
        )

    for home, a in [(home, a if is_safe(home, a) else _apart(a)) for home, a in moves]:
        home.set(a)


def _at_hand(a: Tensor) -> Tensor:
    """For every step to read. Spread over a buffer, its elements would share few of L1's sets."""
    is_spread = a.memory and a.memory.is_constant and a.lanes > 1
    is_cached = SMALL < a.size <= _CACHED_BYTES // (a.lanes * a.dtype.itemsize)
    return a.copied() if is_spread and is_cached else a.settled()


def _apart(a: Tensor) -> Tensor:
    """The same, in a place of its own."""
    return settled if a.size <= SMALL and not (settled := a.settled()).reads else a.copied()


@dataclasses.dataclass
class Block:
    rows: Rows
    lanes: int
    first: Value  # the number of its first row
    # Where a scan's ys go, if they are results of the program.
    stores: dict[Atom, arrays.Store] = dataclasses.field(default_factory=dict)

    def kind_of(self, atom: Atom) -> Kind:
        axis = None if jaxprs.is_literal(atom) else self.rows.axes.get(atom)
        shape = tuple(1 if n == axis else size for n, size in enumerate(atom.aval.shape))
        lanes = self.lanes if axis is not None or self.rows.holds_shares(atom) else 1
        return Kind(shape, atom.aval.dtype, lanes)

    def handed(self, a: Tensor, source: Atom, target: Atom) -> Tensor:
        """As shares, if its target holds those and it does not. The first row has it all."""
        if not self.rows.holds_shares(target) or self.rows.holds_shares(source):
            return a
        is_first = ir.counting(self.first, self.lanes) == 0
        like = Kind(a.shape, a.dtype, self.lanes)
        return arrays.computed(like, lambda i: ir.where(is_first, a.at(i), 0), 1, [a], True)

    def read(self, values: Values, atom: Atom) -> Tensor:
        if not jaxprs.is_literal(atom):
            return values[atom]
        numbers = np.asarray(atom.val, atom.aval.dtype)  # type: ignore[attr-defined]
        return arrays.of_values(
            [ir.constant(a, numbers.dtype) for a in numbers.flat], self.kind_of(atom)
        )

    def run(
        self,
        equations: Sequence[Equation],
        values: Values,
        kept: Sequence[Atom],
        own: Sequence[Home] = (),
    ) -> None:
        """Adds the equations' results to `values`. Only `kept` are read afterwards.

        `own` has the homes of a loop's carry. Its next values come first in `kept`, and may be
        computed straight into them.
        """
        uses = jaxprs.uses_in(equations, kept)
        borrowed = {pointer for a in values.values() for pointer in a.reads}
        borrowed -= {home.memory.pointer for home in own if home.memory}

        homes = {a: home for a, home in zip(kept, own, strict=False) if not jaxprs.is_literal(a)}

        def readers(memory: Memory) -> int:
            return sum(uses[var] for var, a in values.items() if memory.pointer in a.reads)

        def settled(var: Atom, a: Tensor) -> Tensor:
            """Straight into its home, if nothing else still reads what is there."""
            home = homes.get(var)
            if not (home and home.memory and a.work and home.like == self.kind_of(var)):
                return a.settled()
            if readers(home.memory) or not a.reads.get(home.memory.pointer, True):
                return a.settled()
            home.set(a)
            return home.get()

        def may_overwrite(atom: Atom) -> bool:
            memory = None if jaxprs.is_literal(atom) else values[atom].memory
            if not memory or memory.is_constant or memory.pointer in borrowed:
                return False
            return readers(memory) == 1

        for group in patterns.in_groups(equations, self._sort_of):
            if len(group) > 1:
                given = [self.read(values, one.invars[0]) for one in group]
                made = rules.applied_together(group[0].primitive.name, given)
                values.update(zip((one.outvars[0] for one in group), made, strict=True))
                uses.subtract(jaxprs.uses_in(group, ()))
                continue
            (equation,) = group
            if equation.primitive.name in rules.WRITES:
                # An update that is made of the array is computed first, so that it can go in place.
                array, *others = (self.read(values, atom) for atom in equation.invars)
                for atom, a in zip(equation.invars[1:], others, strict=True):
                    if a is not array and not a.reads.keys().isdisjoint(array.reads):
                        values[atom] = _apart(a)
            operands = [self.read(values, atom) for atom in equation.invars]
            takes_over = equation.primitive.name in (*rules.WRITES, *CONTROL_FLOW)
            spare = [takes_over and may_overwrite(atom) for atom in equation.invars]
            values.update(
                zip(equation.outvars, self._results(equation, operands, spare), strict=True)
            )
            uses.subtract(a for a in equation.invars if not jaxprs.is_literal(a))
            for var in equation.outvars:
                a = values.pop(var)
                is_shared = uses[var] > 1 or a.work > _MOST_FUSED_WORK
                values[var] = settled(var, a) if uses[var] and (a.size <= SMALL or is_shared) else a

    def _sort_of(self, equation: Equation) -> tuple[Hashable, int] | None:
        """For a long function: what others must share with it, and how many fill a vector."""
        name = equation.primitive.name
        if len(equation.invars) > 1 or elementwise.COSTS.get(name, 1) < arrays.LONG_CHAIN:
            return None
        like = self.kind_of(equation.outvars[0])
        count = ir.code().vector_bytes // (math.prod(like.shape) * like.lanes * like.dtype.itemsize)
        return ((name, like), count) if count > 1 else None

    def _results(
        self, equation: Equation, operands: list[Tensor], spare: list[bool]
    ) -> list[Tensor]:
        """`spare` says of each operand whether its memory may be overwritten."""
        name, settings, result = equation.primitive.name, equation.params, equation.outvars[0]
        likes = list(map(self.kind_of, equation.outvars))
        if name in CONTROL_FLOW:
            return getattr(self, f"_{name}")(equation, operands, spare)
        if name == "iota":
            return [self._iota(result, settings["dimension"])]
        for n in additive_operands(equation):
            if jaxprs.is_literal(atom := equation.invars[n]) or atom not in self.rows.axes:
                operands[n] = self.handed(operands[n], atom, result)
        if name in elementwise.RULES:
            return rules.applied(name, likes, operands, **settings)
        if name in rules.WRITES:
            operands[0] = _to_update(likes[0], name, operands, spare[0])
        return [rules.RULES[name](likes[0], *operands, **settings)]

    def _iota(self, var: Atom, axis: int) -> Tensor:
        row = ir.counting(self.first, self.lanes) if self.rows.axes.get(var) == axis else None
        like = self.kind_of(var)
        return Tensor(
            *like, lambda i: arrays.as_value(i[axis] if row is None else row).astype(like.dtype)
        )

    def _homes(
        self, loop: Equation, start: int, first: Sequence[Tensor], spare: Sequence[bool]
    ) -> list[Home]:
        """For a loop's carry, whose place among the operands is `start`."""
        given = list(map(self.handed, first, loop.invars[start:], loop.outvars))
        homes, are_rings = [], patterns.rings(loop.params, self.rows.axes)
        for var, a, flag, is_ring in zip(
            loop.outvars, given, spare[start:], are_rings, strict=False
        ):
            like = self.kind_of(var)
            memory = a.memory if flag and a.lanes == like.lanes else None
            if is_ring and _SHORTEST_RING <= a.size <= SMALL:
                memory = dataclasses.replace(Memory.in_scratch(*like), is_pinned=True)
            homes.append(Home(like, memory))
        assign(homes, given)
        for home in itertools.compress(homes, patterns.read_back(loop.params)):
            home.memory = home.memory and home.memory.remembering()
        return homes

    def _hoisted(
        self, body: Body, constants: Sequence[Tensor], is_sure: bool = True
    ) -> tuple[Values, list[Equation]]:
        """Writes what is the same at every step. Returns its values, and the other equations."""
        # Unless the step is sure to run, a `while` in it need not end.
        endless = (
            var for one in body.eqns if not is_sure and _holds_a_while(one) for var in one.outvars
        )
        varying = jaxprs.computed_from(body, [*body.invars[len(constants) :], *endless])
        rest = [one for one in body.eqns if not varying.isdisjoint(one.outvars)]
        values = dict(zip(body.invars, (_at_hand(a) for a in constants), strict=False))
        kept = [*body.outvars, *(a for one in rest for a in one.invars)]
        # Counted twice, they are computed here.
        self.run([one for one in body.eqns if varying.isdisjoint(one.outvars)], values, kept * 2)
        return values, rest

    def _step(
        self,
        body: Body,
        hoisted: tuple[Values, list[Equation]],
        given: Sequence[Tensor],
        own: Sequence[Home],
        targets: Sequence[Atom],
    ) -> list[Tensor]:
        values = hoisted[0] | dict(
            zip(body.invars[len(body.invars) - len(given) :], given, strict=True)
        )
        self.run(hoisted[1], values, body.outvars, own)
        return [
            self.handed(self.read(values, a), a, target)
            for a, target in zip(body.outvars, targets, strict=True)
        ]

    def _scan(self, equation: Equation, operands: list[Tensor], spare: list[bool]) -> list[Tensor]:
        settings, (fixed, carried) = equation.params, jaxprs.scan_counts(equation.params)
        body, steps = jaxprs.opened(settings["jaxpr"]), settings["length"]
        constants, first, xs = jaxprs.cut(operands, fixed, carried)
        hoisted, xs = self._hoisted(body, constants, steps > 0), [a.settled() for a in xs]
        homes = self._homes(equation, fixed, first, spare)
        stacks = {
            var: Memory.in_scratch(*self.kind_of(var))
            for var in equation.outvars[carried:]
            if var not in self.stores
        }
        for _ in range(bool(steps)):
            with ir.counted(steps) as n:
                time = arrays.known(steps - 1 - n if settings["reverse"] else n)
                now = [a.viewed(a.shape[1:], lambda i: (time, *i)) for a in xs]  # noqa: B023
                given = [*(home.get() for home in homes), *(a.settled() for a in now)]
                results = self._step(body, hoisted, given, homes, equation.outvars)
                for var, y in zip(equation.outvars[carried:], results[carried:], strict=True):
                    store = self.stores.get(var) or stacks[var].store
                    y.write(lambda i, value: store((time, *i), value), self.kind_of(var).lanes)  # noqa: B023
                assign(homes, results[:carried])
        ys = (
            arrays.in_memory(stacks[var]) if var in stacks else _stored(self.kind_of(var))
            for var in equation.outvars[carried:]
        )
        return [*(home.get() for home in homes), *ys]

    def _while(self, equation: Equation, operands: list[Tensor], spare: list[bool]) -> list[Tensor]:
        settings, made = equation.params, equation.outvars
        test, body = (jaxprs.opened(settings[key]) for key in ("cond_jaxpr", "body_jaxpr"))
        for_test, for_body, first = jaxprs.cut(
            operands, settings["cond_nconsts"], settings["body_nconsts"]
        )
        before_test = self._hoisted(test, for_test)
        before_body = self._hoisted(body, for_body, False)
        homes = self._homes(equation, -len(made), first, spare)
        with ir.repeating(INNER_WHILE_STEPS if ir.code().is_in_loop else WHILE_STEPS) as go_on_if:
            old = [home.get() for home in homes]
            flags = self._step(test, before_test, old, [], test.outvars)[0].settled()
            rank = len(flags.shape)
            some = rules.RULES["reduce_or"](
                Kind((), flags.dtype, flags.lanes), flags, axes=range(rank)
            )
            go_on_if(ir.any_lane(some.at(())))
            new = self._step(body, before_body, old, [] if rank else homes, made)

            def chosen(home: Home, new: Tensor, old: Tensor) -> Tensor:
                """Under `vmap`, a row that has ended keeps its carry."""
                at = lambda i: ir.where(flags.at(i[:rank]), new.at(i), old.at(i))  # noqa: E731
                return arrays.computed(home.like, at, 1, [flags, new, old], True)

            assign(homes, list(map(chosen, homes, new, old)) if rank else new)
        return [home.get() for home in homes]

    def _cond(self, equation: Equation, operands: list[Tensor], spare: list[bool]) -> list[Tensor]:
        choice, given = operands[0].at(()), [a.settled() for a in operands[1:]]
        free, homes = [a.memory for a, flag in zip(operands, spare, strict=True) if flag], []
        for like in map(self.kind_of, equation.outvars):
            fitting = (one for one in free if one and like == (one.shape, one.dtype, one.lanes))
            homes.append(Home(like, memory := next(fitting, None)))
            free = [one for one in free if one is not memory]
        branches = jaxprs.bodies_of(equation)
        for n, branch in enumerate(branches):
            # An index that is out of range takes the last branch.
            is_last = n == len(branches) - 1
            with ir.when(choice.astype(ir.U32) >= n if is_last else choice == n, 1 / len(branches)):
                assign(
                    homes,
                    self._step(branch, ({}, list(branch.eqns)), given, homes, equation.outvars),
                )
        return [home.get() for home in homes]


def _holds_a_while(equation: Equation) -> bool:
    inner = (one for body in jaxprs.bodies_of(equation) for one in jaxprs.equations_in(body))
    return any(one.primitive.name == "while" for one in (equation, *inner))


def _stored(like: Kind) -> Tensor:
    """Stands for ys that have gone straight to a result, and that nothing else reads."""
    return Tensor(*like, NotImplemented, elements=np.empty(0))


def _to_update(like: Kind, name: str, operands: Sequence[Tensor], is_spare: bool) -> Tensor:
    """The first operand of a write, in registers or in memory of its own."""
    a, updates = operands[0], operands[1 if name == "dynamic_update_slice" else 2]
    indices = (one.settled().elements for one in operands[1:] if one is not updates)
    is_static = all(
        one is not None and all(i.number is not None for i in one.flat) for one in indices
    )
    is_short = is_static or a.size * updates.size <= _MOST_SELECTS
    if a.suits_registers and updates.size <= SMALL and is_short:
        a = a.settled()
        return arrays.of_values([a.at(index) for index in np.ndindex(a.shape)], like)
    return a if is_spare and a.memory and a.lanes == like.lanes else a.copied(like.lanes)
