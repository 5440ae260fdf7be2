"""Where in the user's code, or in a library's, an equation was made."""

import contextlib
import os
import re
import sysconfig
from pathlib import Path
from typing import Any

import jax

OWN_FILES = str(Path(__file__).parents[2]) + os.sep
_PASSED_OVER = (OWN_FILES, jax.__path__[0] + os.sep, contextlib.__file__)
_NOTEBOOK_CELL = re.compile(r".*ipykernel_\d+.\d+\.py")  # Jupyter's name for one tells nothing.
_INSTALLED = (sysconfig.get_path("purelib") + os.sep, sysconfig.get_path("stdlib") + os.sep)


def callers_of(equation: Any) -> list[str]:
    """Each frame outside JAX and jseq as `file:line`, innermost first."""
    frames = getattr(equation.source_info.traceback, "frames", ())
    others = (frame for frame in frames if not frame.file_name.startswith(_PASSED_OVER))
    return [f"{_NOTEBOOK_CELL.sub('<cell>', one.file_name)}:{one.line_num}" for one in others]


def place_of(equations: list[Any]) -> str:
    """The innermost such frame of nested equations. The user's goes before a library's."""
    callers = [caller for one in equations for caller in callers_of(one)] or ["an unknown line"]
    own = next((caller for caller in callers if not caller.startswith(_INSTALLED)), callers[0])
    return own if own == callers[0] else f"{own}, in {callers[0].removeprefix(_INSTALLED[0])}"
