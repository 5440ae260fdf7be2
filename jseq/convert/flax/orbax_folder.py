"""Orbax checkpoints, read one array at a time and onto the host, whatever devices wrote them."""

import functools
import re
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jseq._src.core.checks import warn
from jseq.convert.common.archives import children
from jseq.convert.common.arrays import Stored
from jseq.convert.common.guards import Budget, Damaged, parsing, require

_JOB = "Reading an Orbax checkpoint"
_TREE_MARK, _STEP_MARK = "_METADATA", "_CHECKPOINT_METADATA"
_STEP = re.compile(r"(?:.*_)?(\d+)")
_UNFINISHED = ".orbax-checkpoint-tmp"
# Orbax checks little, so that a bad file fails wherever it is first used.
_ERRORS = (ValueError, TypeError, LookupError, AttributeError, AssertionError, FileNotFoundError)


def is_orbax(folder: Path) -> bool:
    return _is_checkpoint(folder) or bool(_steps(folder))


def beside_steps(folder: Path) -> list[Path]:
    """What `read_orbax` passes over in a `CheckpointManager`'s folder, apart from its steps."""
    steps = [] if _is_checkpoint(folder) else _steps(folder)
    return [p for p in children(folder) if steps and p not in steps and _UNFINISHED not in p.name]


def read_orbax(folder: Path, budget: Budget) -> dict[str, Stored]:
    """`folder` holds one tree, or a step's named items, or a `CheckpointManager`'s steps."""
    if not _is_checkpoint(folder):
        *earlier, folder = _steps(folder)
        if earlier:
            warn(f"took the latest of {len(earlier) + 1} steps: load {folder} to confirm that")
    if _UNFINISHED in folder.name:
        raise Damaged("Orbax did not finish saving it")
    trees = _trees(folder)
    if not trees:
        raise ValueError(
            f"{folder} has no {_TREE_MARK} file, so it is incomplete, holds no tree of arrays or "
            "is from a very old Orbax. If Orbax can restore it, pass the result to from_flax"
        )
    arrays: dict[str, Stored] = {}
    for tree in trees:
        # "default" is Orbax's name for the only item.
        prefix = "" if tree == folder or trees == [folder / "default"] else f"{tree.name}/"
        arrays |= {prefix + name: stored for name, stored in _read_tree(tree, budget).items()}
    return arrays


def _trees(folder: Path) -> list[Path]:
    if (folder / _TREE_MARK).is_file():
        return [folder]
    return sorted(mark.parent for mark in folder.glob(f"*/{_TREE_MARK}"))


def _is_checkpoint(folder: Path) -> bool:
    return any((folder / mark).is_file() for mark in (_TREE_MARK, _STEP_MARK, "manifest.ocdbt"))


def _steps(folder: Path) -> list[Path]:
    steps = {
        child: int(match[1])
        for child in folder.iterdir()
        if (match := _STEP.fullmatch(child.name)) and _UNFINISHED not in child.name
    }
    # Folders such as seed_0 and seed_1 are not the steps of one run.
    names = {child.name.rstrip("0123456789") for child in steps if _is_checkpoint(child)}
    if len(names) != 1 or not re.fullmatch(r"(|.*(checkpoint|ckpt|step)_)", names.pop()):
        return []
    return sorted(filter(_is_checkpoint, steps), key=steps.__getitem__)


def _read_tree(folder: Path, budget: Budget) -> dict[str, Stored]:
    ocp = require("orbax.checkpoint", _JOB, "orbax-checkpoint")
    location = require("etils.epath", _JOB, "orbax-checkpoint").Path(folder.resolve())
    handler = ocp.PyTreeCheckpointHandler()
    with parsing(*_ERRORS):
        metadata = handler.metadata(location)
    tree = metadata.tree
    on_the_host = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), tree)

    def read(name: str, wanted: Any) -> np.ndarray:
        for shape in (wanted.shape, getattr(wanted.storage, "chunk_shape", None) or ()):
            budget.spend(name, shape, np.dtype(wanted.dtype).itemsize)
        item = jax.tree.map(lambda leaf: leaf if leaf is wanted else ocp.PLACEHOLDER, tree)
        request = ocp.args.PyTreeRestore(item=item, restore_args=on_the_host)
        with parsing(*_ERRORS):
            restored = handler.restore(location, args=request)
        return next(leaf for leaf in jax.tree.leaves(restored) if leaf is not ocp.PLACEHOLDER)

    arrays = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        if getattr(leaf, "shape", None) is not None:
            arrays[name] = Stored(tuple(leaf.shape), functools.partial(read, name, leaf))
    return arrays
