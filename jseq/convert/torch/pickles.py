"""Reads a pickle as data. Nothing that it names is imported, built or called."""

import dataclasses
import pickletools
from collections.abc import Callable, Iterator
from typing import IO, Any

from jseq.convert.common.guards import Budget, Damaged, parsing

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_CONTAINER_BYTES = 128  # About what one costs here, though a pickle spends a byte on it.


@dataclasses.dataclass(eq=False, repr=False)
class Recipe:
    """What a pickle says of an object. A dict is one too, so that no key is ever hashed."""

    name: str  # Of the class or function, with its module.
    arguments: tuple[Any, ...] = ()
    state: Any = None
    items: list[Any] = dataclasses.field(default_factory=list)
    entries: list[tuple[Any, Any]] = dataclasses.field(default_factory=list)

    def get(self, key: str) -> Any:
        return next((v for k, v in self.entries if isinstance(k, str) and k == key), None)


def read_pickle(stream: IO[bytes], budget: Budget, persistent: Callable[[Any], Any]) -> Any:
    """The next pickle, as recipes, lists, tuples and scalars. `persistent` resolves its ids."""
    frames: list[list[Any]] = [[]]
    memo: dict[int, Any] = {}
    for opcode, argument in _instructions(stream):
        name, takes = opcode.name, opcode.stack_before
        marked: list[Any] = []
        if pickletools.markobject in takes or (name == "POP" and not frames[-1]):
            marked = frames.pop()
            takes = takes[: takes.index(pickletools.markobject)] if name != "POP" else []
        count = 1 if name.endswith("PUT") else len(takes)
        if not frames or len(frames[-1]) < count:
            raise Damaged(f"its pickle has nothing for {name} to work on")
        stack = frames[-1]
        operands = [stack.pop() for _ in range(count)][::-1] + marked
        if name == "STOP":
            return operands[0]
        if name == "MARK":
            frames.append([])
        elif name.endswith("PUT") or name == "MEMOIZE":
            memo[len(memo) if argument is None else argument] = operands[0]
            stack += operands
        elif name.endswith("GET"):
            if argument not in memo:
                raise Damaged("its pickle refers to an object that it has not defined")
            stack.append(memo[argument])
        elif name == "DUP":
            stack += operands * 2
        elif name == "BINPERSID":
            stack.append(persistent(operands[0]))
        elif opcode.stack_after:
            stack.append(_result(name, argument, operands))
            if isinstance(stack[-1], Recipe | list | tuple):
                budget.spend("the pickle", [_CONTAINER_BYTES])
    raise Damaged("its pickle has no end")


def _instructions(stream: IO[bytes]) -> Iterator[tuple[pickletools.OpcodeInfo, Any]]:
    with parsing(ValueError):
        for opcode, argument, _ in pickletools.genops(stream):
            yield opcode, argument


def _result(opcode: str, argument: Any, operands: list[Any]) -> Any:
    match opcode, operands:
        case "GLOBAL" | "INST", _:
            return Recipe(argument.replace(" ", "."), tuple(operands))
        case "STACK_GLOBAL", [str(module), str(name)]:
            return Recipe(f"{module}.{name}")
        case "EXT1" | "EXT2" | "EXT4" | "PERSID" | "NEXT_BUFFER", _:
            return Recipe("")
        case "REDUCE", [Recipe("copy_reg._reconstructor"), (Recipe(name), _, content)]:
            return Recipe(name, (content,))  # As protocols 0 and 1 make an object.
        case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX", [Recipe(name), tuple(arguments), *_]:
            return Recipe(name, arguments)
        case "OBJ", [Recipe(name), *rest]:
            return Recipe(name, tuple(rest))
        case "EMPTY_TUPLE" | "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3", _:
            return tuple(operands)
        case "EMPTY_LIST" | "LIST" | "EMPTY_SET" | "FROZENSET", _:
            return operands
        case "EMPTY_DICT" | "DICT", _:
            return Recipe("dict", entries=list(zip(operands[::2], operands[1::2], strict=False)))
        case "BUILD", [Recipe() as target, state]:
            target.state = state
        case "APPEND" | "APPENDS" | "ADDITEMS", [list(items) | Recipe(items=items), *rest]:
            items += rest
        case "SETITEM" | "SETITEMS", [Recipe() as target, *rest]:
            target.entries += zip(rest[::2], rest[1::2], strict=False)
        case _, []:
            return _CONSTANTS.get(opcode, argument)
        case _:
            raise Damaged(f"its pickle applies {opcode} to the wrong kind of object")
    return operands[0]
