"""Where in the user's code, or in a library's, an equation was made."""

import contextlib
import os
import sysconfig
from pathlib import Path
from typing import Any

import jax

OWN_FILES = str(Path(__file__).parents[2]) + os.sep
_PASSED_OVER = (OWN_FILES, jax.__path__[0] + os.sep, contextlib.__file__)
_INSTALLED = (sysconfig.get_path("purelib") + os.sep, sysconfig.get_path("stdlib") + os.sep)


def callers_of(equation: Any) -> list[str]:
    """Each frame outside JAX and jseq as `file:line`, innermost first."""
    frames = getattr(equation.source_info.traceback, "frames", ())
    return [
        f"{f.file_name}:{f.line_num}" for f in frames if not f.file_name.startswith(_PASSED_OVER)
    ]


def place_of(equations: list[Any]) -> str:
    """The innermost such frame of nested equations. The user's goes before a library's."""
    callers = [caller for one in equations for caller in callers_of(one)] or ["an unknown line"]
    own = next((caller for caller in callers if not caller.startswith(_INSTALLED)), callers[0])
    return own if own == callers[0] else f"{own}, in {callers[0].removeprefix(_INSTALLED[0])}"
