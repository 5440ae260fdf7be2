"""Access to the demo, whose scripts in examples/ are not a package."""

import importlib
import sys
from pathlib import Path
from types import ModuleType

from bench.contenders import Unavailable

EXAMPLES = str(Path(__file__).parents[2] / "examples")
# Repeated from examples/stress.py, which PyTorch's process cannot import without JAX.
EPOCHS = 5
LEARNING_RATE = 5e-3


def import_example(name: str) -> ModuleType:
    if EXAMPLES not in sys.path:
        sys.path.append(EXAMPLES)
    return importlib.import_module(name)


def load_words() -> tuple:
    """The training and the test set."""
    try:
        return import_example("pronouncing").load()
    except FileNotFoundError as error:
        raise Unavailable(str(error)) from error
