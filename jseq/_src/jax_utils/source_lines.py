"""Where in the user's code, or in a library's, an equation was made."""

import contextlib
import inspect
import itertools
import os
import re
import sysconfig
import traceback
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import jax

OWN_FILES = str(Path(__file__).parents[2]) + os.sep
_JAXS_FILES = jax.__path__[0] + os.sep
PASSED_OVER = (OWN_FILES, _JAXS_FILES, contextlib.__file__)
_CONTROL_FLOW = os.path.join("lax", "control_flow")
_NOTEBOOK_CELL = re.compile(r".*ipykernel_\d+.\d+\.py")  # Jupyter's name for one tells nothing.
_INSTALLED = (sysconfig.get_path("purelib") + os.sep, sysconfig.get_path("stdlib") + os.sep)


def callers_of(equation: Any) -> list[str]:
    """Each frame outside JAX and jseq as `file:line`, innermost first."""
    frames = getattr(equation.source_info.traceback, "frames", ())
    others = (frame for frame in frames if not frame.file_name.startswith(PASSED_OVER))
    return [f"{_NOTEBOOK_CELL.sub('<cell>', one.file_name)}:{one.line_num}" for one in others]


def is_jaxs_loop(files: Iterable[str]) -> bool:
    """Whether JAX itself called `scan` or the like, as a sampler does. The innermost is first."""
    outer = itertools.dropwhile(lambda file: _CONTROL_FLOW not in file, files)
    passed = _CONTROL_FLOW, "traceback_util", "source_info_util", OWN_FILES  # which only wrap
    callers = (file for file in outer if not any(part in file for part in passed))
    return next(callers, _JAXS_FILES).startswith(_JAXS_FILES)


def is_surely_jaxs_loop(equation: Any) -> bool:
    """One in a `custom_vjp` may have lost the frames that made it."""
    files = files_of(equation)
    return any(_CONTROL_FLOW in file for file in files) and is_jaxs_loop(files)


def calling_files() -> list[str]:
    """Of the frames on the stack, innermost first."""
    return [frame.f_code.co_filename for frame, _ in traceback.walk_stack(inspect.currentframe())]


def files_of(equation: Any) -> list[str]:
    return [frame.file_name for frame in getattr(equation.source_info.traceback, "frames", ())]


def is_users(line: str) -> bool:
    """As against a library's, which a user cannot edit."""
    return not line.startswith(_INSTALLED)


def place_of(equations: Sequence[Any]) -> str:
    """The innermost such frame of nested equations. The user's goes before a library's."""
    callers = [caller for one in equations for caller in callers_of(one)] or ["an unknown line"]
    own = next((caller for caller in callers if is_users(caller)), callers[0])
    return own if own == callers[0] else f"{own}, in {callers[0].removeprefix(_INSTALLED[0])}"
