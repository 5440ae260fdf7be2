"""The `>>>` examples in the source run and print what they show."""

import doctest
import importlib

import pytest
from fresh_python import ROOT


def modules_with_examples(folder, import_root):
    for file in sorted(folder.rglob("*.py")):
        if ">>> " in file.read_text("utf-8"):
            name = ".".join(file.relative_to(import_root).with_suffix("").parts)
            yield name.removesuffix(".__init__")


MODULES = [
    *modules_with_examples(ROOT / "jseq", ROOT),
    *modules_with_examples(ROOT / "examples", ROOT / "examples"),
]


@pytest.mark.parametrize("name", MODULES)
def test_docstring_examples(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    results = doctest.testmod(importlib.import_module(name), verbose=False, optionflags=flags)
    assert results.attempted > 0
    assert results.failed == 0
