"""The weights within a checkpoint's pickle, whatever stands beside them."""

from collections.abc import Iterator
from typing import Any

from jseq.convert.common.arrays import Stored
from jseq.convert.common.draft import warn
from jseq.convert.common.found import Found
from jseq.convert.common.guards import MAX_DEPTH, MAX_REPEATS
from jseq.convert.common.optimisers import without_optimiser_layers
from jseq.convert.torch.pickles import Recipe
from jseq.convert.torch.tensors import Tensors, is_array
from jseq.convert.torch.weights import find_torch, is_recurrent_weight

IF_TRUSTED = "If you trust it, run torch.save({}.state_dict(), 'weights.pt') and load that"
_LOAD = "torch.load(path, weights_only=False)"

# The keys and indices that lead to a value. An object's attribute is an `_Attribute`.
Path = tuple[str | int, ...]


class _Attribute(str):
    pass


def find_in_checkpoint(root: Any, tensors: Tensors) -> Found:
    if _is_module(root):
        raise ValueError(_pickled_module((), root))
    arrays: dict[str, Stored] = {}
    modules = []
    for path, node in _Walk().leaves(root, 0):
        tensors.budget.spend("a name", [sum(len(str(key)) for key in path)])
        name = ".".join(map(str, path))
        if not is_array(node):
            modules.append(_pickled_module(path, node))
        elif name in arrays and is_recurrent_weight(name):
            raise ValueError(f"two entries are both named {name!r}")
        elif path and isinstance(path[-1], str):  # A weight has a name.
            arrays[name] = tensors.describe(name, node)
    found = without_optimiser_layers(find_torch(arrays))
    if modules and not found:
        raise ValueError(modules[0])
    for reason in modules:
        warn(f"skipped recurrent layers: {reason}")
    return found


def _pickled_module(path: Path, module: Recipe) -> str:
    where = "".join(f".{key}" if isinstance(key, _Attribute) else f"[{key!r}]" for key in path)
    return (
        f"{f'the entry {where}' if path else 'this'} is a pickled module ({module.name}), and "
        f"loading one runs its code. {IF_TRUSTED.format(_LOAD + where)}"
    )


def _is_module(node: Any) -> bool:
    return isinstance(node, Recipe) and (
        node.name.startswith("torch.nn.modules.")
        or (isinstance(node.state, Recipe) and node.state.get("_parameters") is not None)
    )


class _Walk:
    """Finds the arrays, and the modules that hold recurrent weights."""

    def __init__(self) -> None:
        self._known: dict[int, list[tuple[Path, Recipe]]] = {}
        self._repeats = 0

    def leaves(self, node: Any, depth: int) -> list[tuple[Path, Recipe]]:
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
            ((key, *path), leaf)
            for key, child in _children(node)
            for path, leaf in self.leaves(child, depth + 1)
        ]
        if isinstance(node, Recipe) and _is_module(node):
            recurrent = any(
                not is_array(leaf) or is_recurrent_weight(str(path[-1])) for path, leaf in leaves
            )
            leaves = [((), node)] * recurrent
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
            yield _Attribute(_label(key, index)), value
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
