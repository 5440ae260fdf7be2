"""Keras's two file layouts: by weight name (`.h5`) and by position (`.keras`, `.weights.h5`)."""

import collections
import contextlib
import functools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from jseq.convert.common.draft import Draft
from jseq.convert.common.found import Found, add_layer, refusal
from jseq.convert.common.guards import Budget, Damaged, check_depth, parsing
from jseq.convert.keras.hdf5 import Hdf5
from jseq.convert.keras.layer import (
    RECURRENT_CLASSES,
    Spec,
    Version,
    add_keras_layer,
    cells_of,
    names_a_class,
)
from jseq.convert.keras.weights import find_keras, group_cells, group_layers, layer_scope
from jseq.convert.shards import shards_of

_SHARD = re.compile(r"_\d{5}\.weights\.h5\Z")
_ARCHIVED = re.compile(r"model(_\d{5})?\.weights\.h5")
_KERAS1_WEIGHT = re.compile(r"_U(_[ifcozrh])?(:\d+)?$")
_WORD_START = re.compile(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])")
_CELL_VARIABLE = re.compile(
    r"(?P<layer>.*?)(?:(?:^|/)(?P<side>forward|backward)_layer)?"
    r"(?:^|/)cell(?:/cells/(?P<cell>[^/]+))?(?:/.+)?/vars/\d+"
)
# A cell that a subclassed model holds and steps by itself.
_BARE_CELL_NAME = re.compile(r"(?:^|/)(lstm|gru|simple_rnn)_cell(_\d+)?$")
# By direction, then by the folder of a stack's cell.
Variables = dict[str, dict[str, list[Any]]]


def find_in_hdf5(shards: list[Path], budget: Budget, resources: contextlib.ExitStack) -> Found:
    store, path = Hdf5(shards, budget, resources), shards[0]
    root = "model_weights" if "model_weights" in store.groups else ""
    version = Version(store.text(root, "keras_version") or store.text("", "keras_version"))
    if store.texts(root, "layer_names"):
        config = store.text("", "model_config")
        return _find_by_name(store, root, _parse(config) if config else None, version)
    model = _beside(path, "config.json", b'"class_name"')
    metadata = _beside(path, "metadata.json", b'"keras_version"')
    version = Version(str(metadata.get("keras_version", version.text)))
    found = _find_by_position(store, model, version) or find_keras(store.arrays)
    if len(shards) == 1 and _SHARD.search(path.name) and not shards_of(path):
        return {name: functools.partial(_read_from_lone_shard, found[name]) for name in found}
    return found


def _beside(weights: Path, name: str, mark: bytes) -> dict[str, Any]:
    """A file of a `.keras` archive, zipped or not. People give their own files such names too."""
    file = weights.with_name(name)
    content = file.read_bytes() if _ARCHIVED.fullmatch(weights.name) and file.is_file() else b""
    return _parse(content) if mark in content else {}


def _read_from_lone_shard(read: Callable[[], Draft]) -> Draft:
    """Its number may also be an epoch's, so the files beside it need not be the other shards."""
    doubt = "may lie in another shard: if this file is one, put their .weights.json beside it"
    try:
        draft = read()
    except ValueError as error:
        raise ValueError(f"{error}. The rest {doubt}") from error
    if not all("bias" in cell for cell in draft.params.values()):
        draft.departures.append(f"it has no bias, which {doubt}")
    draft.notes.append(f"other layers {doubt}")
    return draft


def _parse(text: str | bytes) -> dict[str, Any]:
    with parsing(ValueError, RecursionError):
        config = json.loads(text)
    if not isinstance(config, dict):
        raise Damaged("its configuration is not a JSON object")
    return config


def _walk(spec: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Spec]]:
    """Each serialised layer in order, with the path under which Keras 3 keeps its weights."""
    check_depth(len(path), "the model's configuration")
    if not names_a_class(spec):
        return
    config = spec.get("config")
    if isinstance(config, list):  # A Sequential, before Keras 2.2.3.
        config = {"layers": config}
    if not isinstance(config, dict):
        return
    yield "/".join(path), spec | {"config": config}
    if spec["class_name"] in RECURRENT_CLASSES:
        return
    for key, value in config.items():
        children = _by_folder(value) if isinstance(value, list) else {"": value}
        for folder, child in children.items():
            yield from _walk(child, (*path, f"{key}/{folder}" if folder else key))


def _by_folder(specs: list[Any]) -> dict[str, Spec]:
    """Keras 3 stores each item of a list under its class's name, in snake case, and a counter."""
    counts: collections.Counter[str] = collections.Counter()
    folders: dict[str, Spec] = {}
    for spec in specs:
        if names_a_class(spec):
            name = _WORD_START.sub("_", spec["class_name"]).lower()
            folders[f"{name}_{counts[name]}" if counts[name] else name] = spec
            counts[name] += 1
    return folders


def _name_of(spec: Spec) -> str:
    return str(spec["config"].get("name") or spec.get("name", ""))


def _is_recurrent(spec: Spec) -> bool:
    return spec["class_name"] in RECURRENT_CLASSES


def _find_by_position(store: Hdf5, model: Spec | None, version: Version) -> Found:
    stored = _variables_by_layer(store)
    specs = dict(_walk(model))
    # A layer that a subclassed model holds is stored under its attribute, and known by its name.
    unplaced = [spec for path, spec in specs.items() if _is_recurrent(spec) and path not in stored]
    position = {path: index for index, path in enumerate(specs)}
    found: Found = {}
    for path in sorted(stored, key=lambda path: position.get(path, len(position))):
        group, sides = stored[path]
        name = store.text(f"{group}/vars".lstrip("/"), "name")
        spec = specs.get(path)
        if spec is None or "layers" in spec["config"]:
            namesakes = [spec for spec in unplaced if _name_of(spec) == name]
            spec = namesakes[0] if len(namesakes) == 1 else None
        name = _name_of(spec) if spec else name or path.removeprefix("layers/")
        stacks = [sides[side] for side in sorted(sides, reverse=True)]
        if sides.keys() not in ({""}, {"forward", "backward"}):
            add_layer(found, name, refusal("it has the weights of only one of its two directions"))
        elif "" in sides and "" not in sides[""]:
            _add_stack(found, name, sides[""], spec, version)
        else:
            add_keras_layer(found, name, [list(s.values()) for s in stacks], spec, version)
    for spec in unplaced:
        if _name_of(spec) not in found:  # A layer that is used twice is stored once.
            add_keras_layer(found, _name_of(spec), [], spec, version)
    return found


def _add_stack(
    found: Found, name: str, cells: dict[str, list[Any]], spec: Spec | None, version: Version
) -> None:
    """Only the configuration has the order of a stack's cells. Without it, folders name them."""
    if spec and spec["class_name"] == "RNN":
        folders = _by_folder(cells_of(spec))
        add_keras_layer(found, name, [[cells.get(folder, []) for folder in folders]], spec, version)
    else:
        for folder, weights in cells.items():
            add_keras_layer(found, f"{name}/{folder}", [[weights]], spec, version)


def _variables_by_layer(store: Hdf5) -> dict[str, tuple[str, Variables]]:
    """For each layer's path, its group in the file and its cells' variables."""

    def counters_in_order(key: str) -> tuple[str, int]:
        group, _, index = key.rpartition("/vars/")
        return re.sub(r"\d+", lambda n: n[0].zfill(9), group).replace("/", "\0"), len(index)

    layers: dict[str, tuple[str, Variables]] = {}
    for key in sorted(store.arrays, key=counters_in_order):
        group, side, cell = key.rpartition("/vars/")[0], "", ""
        if match := _CELL_VARIABLE.fullmatch(key):
            group, side, cell = match["layer"], match["side"] or "", match["cell"] or ""
        elif not any(map(_BARE_CELL_NAME.search, (group, store.text(f"{group}/vars", "name")))):
            continue
        path = group.replace("_layer_checkpoint_dependencies", "layers")  # Before Keras 2.14.
        sides = layers.setdefault(path, (group, {}))[1]
        sides.setdefault(side, {}).setdefault(cell, []).append(store.arrays[key])
    return layers


def _find_by_name(store: Hdf5, root: str, model: Spec | None, version: Version) -> Found:
    specs = {_name_of(spec): spec for path, spec in _walk(model) if path.count("/") == 1}
    found: Found = {}
    for name in [*store.texts(root, "layer_names"), "top_level_model_weights"]:
        group = f"{root}/{name}".lstrip("/")
        keys = store.texts(group, "weight_names")
        if absent := [key for key in keys if f"{group}/{key}" not in store.arrays]:
            raise Damaged(f"it lists the weight {absent[0]} of {name}, but does not hold it")
        cells = group_cells({key: store.arrays[f"{group}/{key}"] for key in keys})
        spec = specs.get(name)
        inner = [one for _, one in _walk(spec) if _is_recurrent(one)]
        if any(map(_KERAS1_WEIGHT.search, keys)) and version.number < (2,):
            add_layer(found, name, refusal("the weights of Keras 1 are unsupported"))
        elif spec and (_is_recurrent(spec) or (cells and "units" in spec["config"] and not inner)):
            add_keras_layer(found, name, _by_direction(cells, spec), spec, version)
        else:
            _add_nested(found, name, cells, inner, version)
    return found


def _add_nested(
    found: Found, group: str, cells: dict[str, list[Any]], specs: list[Spec], version: Version
) -> None:
    """The layers within a nested model or a wrapper, or those of a file with no configuration."""
    for spec in specs:
        name = _name_of(spec)
        own = {scope: cells[scope] for scope in cells if name in layer_scope(scope).split("/")}
        # A scope may have been renamed, or be a wrapper's: a lone layer needs no name to match.
        own = own or (cells if len(specs) == 1 else {})
        cells = {scope: cells[scope] for scope in cells if scope not in own}
        if own:
            add_keras_layer(found, name, _by_direction(own, spec), spec, version)
        elif not any(cells.values()):  # Otherwise its weights may be among those that are left.
            add_keras_layer(found, name, [], spec, version)
    layers = group_layers(cells)
    for scope, weights in layers.items():
        alone = len(layers) == 1 and not specs
        add_keras_layer(found, group if alone else scope, weights, None, version)


def _by_direction(cells: dict[str, list[Any]], spec: Spec) -> list[list[list[Any]]]:
    if spec["class_name"] != "Bidirectional":
        return [list(cells.values())]
    # Keras lists frozen weights last, so the order alone does not tell the directions apart.
    stack = [
        cells[s] for s in sorted(cells, key=lambda s: s.rfind("backward_") > s.rfind("forward_"))
    ]
    return [stack[: len(stack) // 2], stack[len(stack) // 2 :]] if len(stack) > 1 else [stack]
