"""The examples in the manual and in docstrings run, and the manual's links lead somewhere.

A page's ```python blocks run in order, as one script. The line before a block may say
`<!-- not run -->`, or `<!-- needs MODULE -->` to leave it out where that module is missing.
"""

import importlib.util
import multiprocessing
import re

import pytest
from harness import TESTS

ROOT = TESTS.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md")), *ROOT.glob("bench/*.md")]
BLOCK = re.compile(r"^(?:<!-- (?P<note>.*?) -->\n+)?```python\n(?P<code>(?s:.*?))^```$", re.M)
RUN_IN_ITS_FOLDER = """
import jax, os, runpy, sys
for name, value in settings.items():
    jax.config.update(name, value)
sys.argv = [script]
os.chdir(os.path.dirname(script))
runpy.run_path(script, run_name="__main__")
"""
RUN_DOCSTRINGS = """
from doctest import ELLIPSIS, NORMALIZE_WHITESPACE, DocTestFinder, DocTestRunner
from importlib import import_module
found = {one.docstring: one for name in NAMES for one in DocTestFinder().find(import_module(name))}
runner = DocTestRunner(optionflags=ELLIPSIS | NORMALIZE_WHITESPACE)
assert not sum(runner.run(one).failed for one in found.values())
assert sum(docstring.count(">>> ") for docstring in found) == PROMPTS
"""


@pytest.fixture(scope="module")
def run_script(tmp_path_factory):
    """Runs code as a user's script, in a new process and an empty folder."""
    # The programs are tiny, so importing libraries and compiling are nearly all of the time.
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["jax", "flax.linen", "flax.nnx"])
    settings = {
        "jax_platforms": "cpu",
        "jax_disable_most_optimizations": True,
        "jax_compilation_cache_dir": str(tmp_path_factory.mktemp("compiled")),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }

    def run(name, code):
        script = tmp_path_factory.mktemp(name) / f"{name}.py"
        script.write_text(code, "utf-8")
        names = {"script": str(script), "settings": settings}
        process = processes.Process(target=exec, args=(RUN_IN_ITS_FOLDER, names))
        process.start()
        process.join(timeout=900)
        process.kill()
        assert process.exitcode == 0, "the traceback is in the captured stderr"

    return run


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


def prompts_by_module(folder, import_root):
    for file in sorted(folder.rglob("*.py")):
        if count := file.read_text("utf-8").count(">>> "):
            name = ".".join(file.relative_to(import_root).with_suffix("").parts)
            yield name.removesuffix(".__init__"), count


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
def test_examples_run(page, run_script):
    code = script_of(page.read_text("utf-8"))
    if not code:
        pytest.skip("no example to run")
    run_script(f"{page.stem}_md", code)


@pytest.mark.cpu
def test_the_architecture_shows_what_the_printers_print(capsys):
    page = (ROOT / "docs/architecture.md").read_text("utf-8")
    exec(script_of(page), {})
    shown = re.findall(r"(?ms)^print\(.*?^```text\n(.*?)^```$", page)
    assert len(shown) == 3 and capsys.readouterr().out == "".join(shown)


def test_a_wrong_example_fails(run_script):
    with pytest.raises(AssertionError):
        run_script("wrong", "raise KeyError")


def test_docstring_examples_print_what_they_show(run_script):
    # doctest finds a public function in the module that exports it.
    prompts = {"jseq": 0, "jseq.convert": 0} | dict(prompts_by_module(ROOT / "jseq", ROOT))
    prompts |= prompts_by_module(ROOT / "examples", ROOT / "examples")
    assert prompts["jseq.nnx"]
    setup = f"NAMES, PROMPTS = {list(prompts)}, {sum(prompts.values())}"
    run_script("docstrings", setup + RUN_DOCSTRINGS)


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?ms)^```.*?^```$|`[^`\n]*`", "", page.read_text("utf-8"))
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#\s]*)(?:#([^)]*))?\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), f"no file {path}"
        if anchor and target.suffix == ".md":
            assert anchor in anchors(target), f"no heading {path}#{anchor}"
