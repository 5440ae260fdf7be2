"""A pickle names each class and function by its module, so those names are stored data."""

import functools
import importlib
import sys
import types
from typing import Any

# The modules that pickles from earlier releases name, and the public one that has their names now.
MOVED = {
    "jseq._src.init": "jseq",
    "jseq._src.linear": "jseq",
    "jseq._src.params": "jseq",
    "jseq._src.prepared": "jseq",
    "jseq._src.recurrent": "jseq",
    "jseq._src.sequence": "jseq",
    "jseq._src.steps": "jseq",
    "jseq._src.unroll": "jseq",
    "jseq.convert._activations": "jseq.convert",
    "jseq.convert._imported": "jseq.convert",
}


def publish(module: str, *held: Any) -> None:
    """Has new pickles name `module` for its `__all__`, and for the `held` parts of its objects."""
    names = vars(sys.modules[module])
    for value in (*map(names.__getitem__, names["__all__"]), *held):
        value.__module__ = module


def forward_moved_modules() -> None:
    """Imports nothing until a pickle asks for a name."""
    for old, home in MOVED.items():
        module = sys.modules.setdefault(old, types.ModuleType(old))
        vars(module)["__getattr__"] = functools.partial(_look_up, home)


def _look_up(home: str, name: str) -> Any:
    if name.startswith("_"):  # `inspect` and others ask every module for `__file__` and the like.
        raise AttributeError(name)
    return getattr(importlib.import_module(home), name)
