"""The weights within a checkpoint's pickle, whatever stands beside them."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Any

from jseq.convert.common.arrays import Stored
from jseq.convert.common.found import Found, amended
from jseq.convert.common.guards import MAX_DEPTH, MAX_REPEATS
from jseq.convert.common.names import respelled
from jseq.convert.common.optimisers import only_layers
from jseq.convert.torch.pickled_modules import OPERATOR, apply_module, is_module
from jseq.convert.torch.pickles import Recipe
from jseq.convert.torch.tensors import Tensors, is_array, sole_object
from jseq.convert.torch.weights import QUANTISED, find_torch, is_recurrent_weight

# The keys and indices that lead to a value.
Path = tuple[str | int, ...]
# A module's tables, whose names its state_dict leaves out.
_TABLES = ("_parameters", "_buffers", "_modules")


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    root: Any
    tensors: Tensors
    # TorchScript's source files by path. They are only searched, as text.
    sources: dict[str, str] = dataclasses.field(default_factory=dict)

    def contents(self) -> tuple[dict[str, Stored], dict[str, Recipe]]:
        """Its arrays and its modules, by name."""
        arrays: dict[str, Stored] = {}
        modules = {}
        for path, node in _Walk().leaves(self.root, 0):
            self.tensors.budget.spend("a name", [sum(len(str(key)) for key in path)])
            name = ".".join(map(str, path))
            if not is_array(node):
                modules[name] = node
            elif name in arrays and is_recurrent_weight(name):
                raise ValueError(f"two entries are both named {name!r}")
            elif path and (isinstance(path[-1], str) or QUANTISED.search(name)):  # It has a name.
                arrays[name] = self.tensors.describe(name, node)
        return arrays, modules


def find_in_checkpoints(shards: Iterable[Checkpoint]) -> Found:
    arrays: dict[str, Stored] = {}
    amendments = {}
    for shard in shards:
        own, modules = shard.contents()
        arrays |= own
        for name, module in modules.items():
            amendments[name] = functools.partial(apply_module, module, shard.sources)
        if any(map(OPERATOR.search, shard.sources.values())) and not any(
            map(is_recurrent_weight, own)
        ):
            raise ValueError(
                "this TorchScript archive runs a recurrent layer whose weights have lost their "
                "names, as in a frozen module or a traced function: save the module as it is"
            )
    arrays = respelled(arrays, ".")
    return {
        name: amended(read, amendments[name]) if name in amendments else read
        for name, read in only_layers(find_torch(arrays), arrays).items()
    }


class _Walk:
    """Finds the arrays, and the modules that hold recurrent weights."""

    def __init__(self) -> None:
        self._known: dict[int, list[tuple[Path, Recipe]]] = {}
        self._repeats = 0

    def leaves(self, node: Any, depth: int) -> list[tuple[Path, Recipe]]:
        if (inner := sole_object(node)) is not None:
            node = inner
        if is_array(node):
            return [((), node)]
        # Bookkeeping may be of any depth, and refer to itself. Weights do neither.
        if not isinstance(node, Recipe | list | tuple) or depth > MAX_DEPTH:
            return []
        if id(node) in self._known:
            self._repeats += len(self._known[id(node)])
            if self._repeats > MAX_REPEATS:
                raise ValueError(f"the checkpoint repeats over {MAX_REPEATS:,} tensors")
            return self._known[id(node)]
        self._known[id(node)] = []
        leaves = [
            (path if key in _TABLES else (key, *path), leaf)
            for key, child in _children(node)
            for path, leaf in self.leaves(child, depth + 1)
        ]
        own = (str(path[0]) for path, _ in leaves if len(path) == 1)
        if isinstance(node, Recipe) and is_module(node) and any(map(is_recurrent_weight, own)):
            leaves.append(((), node))
        self._known[id(node)] = leaves
        return leaves


def _children(node: Recipe | list[Any] | tuple[Any, ...]) -> Iterator[tuple[str | int, Any]]:
    if not isinstance(node, Recipe):
        yield from enumerate(node)
        return
    entries: list[Any]
    entries, others = node.entries, [*node.items, *node.arguments]
    match node:
        case Recipe("collections.OrderedDict", (list(pairs),)):  # As Python 2 pickled it.
            entries, others = [p for p in pairs if isinstance(p, list | tuple) and len(p) == 2], []
    for index, (key, value) in enumerate(entries):
        yield _label(key, index), value
    if isinstance(node.state, Recipe) and node.state.name == "dict":
        for index, (key, value) in enumerate(node.state.entries):
            yield _label(key, index), value
    else:
        others.append(node.state)
    yield from enumerate(others)


def _label(key: Any, index: int) -> str | int:
    """An entry's key, or its position if the key is an object."""
    if isinstance(key, str) or (isinstance(key, int) and abs(key) < 2**63):
        return key
    if isinstance(key, tuple) and key and all(isinstance(part, str) for part in key):
        return ".".join(key[:MAX_DEPTH])
    return index
