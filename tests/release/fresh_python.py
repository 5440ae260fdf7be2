"""Runs code as a user would: in a new interpreter, away from the checkout."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run_python(*args, cwd, import_from=ROOT, **environment):
    """Runs `python *args`, which must succeed, with the jseq in the folder `import_from`."""
    path = os.pathsep.join(filter(None, [str(import_from), os.environ.get("PYTHONPATH")]))
    result = subprocess.run(
        [sys.executable, *map(str, args)],
        cwd=cwd,
        env={**os.environ, "PYTHONPATH": path, **environment},
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result
