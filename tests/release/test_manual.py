"""The manual's examples run, and its links lead somewhere.

A page's ```python blocks run in order, as one script. The line before a block may say
`<!-- not run -->`, or `<!-- needs MODULE -->` to leave it out where that module is missing.
"""

import importlib.util
import re

import pytest
from fresh_python import ROOT, run_python

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *ROOT.glob("bench/*.md")]
BLOCK = re.compile(r"^(?:<!-- (?P<note>.*?) -->\n+)?```python\n(?P<code>(?s:.*?))^```$", re.M)


def can_run(note):
    if note is None:
        return True
    if note == "not run":
        return False
    verb, *modules = note.replace(",", " ").split()
    assert verb == "needs" and modules, f"unknown note before an example: {note!r}"
    return all(importlib.util.find_spec(module) for module in modules)


def script_of(markdown):
    """The runnable code of a page, with each line at its own line number."""
    script = ""
    for block in BLOCK.finditer(markdown):
        if can_run(block["note"]):
            line = markdown.count("\n", 0, block.start("code"))
            script += "\n" * (line - script.count("\n")) + block["code"]
    return script


def page_name(page):
    return page.relative_to(ROOT).as_posix()


def anchors(page):
    prose = re.sub(r"(?ms)^```.*?^```$", "", page.read_text("utf-8"))
    headings = re.findall(r"(?m)^#+ (.*)$", prose)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_script_holds_the_runnable_blocks_at_their_lines():
    markdown = (
        "```python\na = 1\n```\n"
        "<!-- not run -->\n```python\nb = 2\n```\n"
        "<!-- needs no_such_module -->\n```python\nc = 3\n```\n"
        "<!-- needs json -->\n```python\nd = 4\n```\n"
        "```sh\nmake\n```\n"
    )
    lines = enumerate(script_of(markdown).splitlines(), start=1)
    assert {number: line for number, line in lines if line} == {2: "a = 1", 14: "d = 4"}


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_examples_run(page, tmp_path):
    code = script_of(page.read_text("utf-8"))
    if not code:
        pytest.skip("no example to run")
    script = tmp_path / f"{page.stem}_md.py"
    script.write_text(code, "utf-8")
    # The pages compare results in float32, which accelerators keep only when told to.
    run_python(script, cwd=tmp_path, JAX_DEFAULT_MATMUL_PRECISION="highest")


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?ms)^```.*?^```$|`[^`\n]*`", "", page.read_text("utf-8"))
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#\s]*)(?:#([^)]*))?\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), f"no file {path}"
        if anchor and target.suffix == ".md":
            assert anchor in anchors(target), f"no heading {path}#{anchor}"
