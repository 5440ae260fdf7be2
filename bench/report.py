"""Writes a run as JSON and as Markdown tables."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path

# By metric, which is a field of a result: its unit, and the factor that gives that unit.
UNITS = {
    "seconds": ("ms", 1e3),
    "compile_seconds": ("s", 1),
    "peak_bytes": ("MiB", 2**-20),
}


def write(run: dict, stem: Path) -> None:
    """Replaces `stem`.json and `stem`.md whole, so that an interrupted run leaves both readable."""
    for suffix, text in ((".json", json.dumps(run, indent=1)), (".md", markdown(run))):
        draft = Path(f"{stem}{suffix}.part")
        draft.write_text(text + "\n")
        draft.replace(f"{stem}{suffix}")


def markdown(run: dict) -> str:
    sections = ["# Benchmark", _conditions(run), "## Summary", overview(run)]
    if found := problems(run):
        sections += ["## Skipped and failed", found]
    for suite in run["suites"]:
        sections += [f"## {suite['name']}", suite_table(suite)]
    return "\n\n".join(sections)


def number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.0f}" if value >= 999.5 else f"{value:#.3g}".rstrip(".")


def overview(run: dict) -> str:
    def row(suite: dict) -> list[str]:
        name = suite["name"] + ("" if suite["complete"] else " (incomplete)")
        better = "lower" if suite["lower_is_better"] else "higher"
        return [name, number(suite["geometric_mean"]), number(suite["worst"]), better]

    return _table(["suite", "geometric mean", "worst case", "better"], map(row, run["suites"]))


def problems(run: dict) -> str:
    cases: dict[str, dict[str, None]] = {}
    for suite in run["suites"]:
        for row in suite["rows"]:
            for heading, result in row["results"].items():
                if result["status"] != "done":
                    problem = f"{heading} {result['status']}: {result['reason']}"
                    cases.setdefault(problem, {})[row["case"]] = None
    return "\n".join(
        f"- {problem} ({next(iter(labels)) if len(labels) == 1 else f'{len(labels)} cases'})"
        for problem, labels in cases.items()
    )


def _conditions(run: dict) -> str:
    machine, peak, rules = run["machine"], run["peak"], run["rules"]
    lines = [
        f"`{run['command']}`, started {run['started']}, commit {machine['commit'] or 'unknown'}",
        f"{run['races_done']} of {run['races']} races in {run['elapsed_seconds']:.0f} s; "
        f"the best of {rules['rounds']} rounds of {rules['budget'] * 1e3:g} ms",
        f"{machine['cpu']}, {machine['cores']} cores, {machine['system']}",
        f"CPU kernel: {machine['kernel']}",
        ", ".join(f"{name} {version}" for name, version in machine["versions"].items()),
        *(f"{name}={value}" for name, value in machine["environment"].items()),
    ]
    if run["device"] == "cpu" and rules["accelerator"]:
        lines.append("A rehearsal on CPU: these figures say nothing about an accelerator")
    elif rules["accelerator"]:
        lines.append(f"Device: {run['device']}. Compile times were taken side by side")
    elif peak["gflops"]:
        lines.append(f"FMA peak: {peak['gflops']:.0f} GFLOP/s on {peak['vector_bits']}-bit vectors")
    elif peak["problem"]:
        lines.append(f"No FMA peak: {peak['problem']}")
    return "\n".join(f"- {line}" for line in lines)


def suite_table(suite: dict) -> str:
    field = suite["metric"]
    unit, factor = UNITS[field]
    rows = suite["rows"]
    headings = list(dict.fromkeys(heading for row in rows for heading in row["results"]))

    def cell(row: dict, heading: str) -> str:
        result = row["results"].get(heading, {"status": ""})
        if result["status"] != "done":
            return result["status"]
        text = number(result[field] * factor) if field in result else ""
        return f"**{text}**" if heading == row["best_peer"] else text

    def compile_ms(row: dict, heading: str) -> str:
        seconds = row["results"].get(heading, {}).get("compile_seconds")
        return number(seconds and seconds * 1e3)

    columns = {"T,B,I,H,layers,directions": [row["case"] for row in rows]}
    columns |= {heading: [cell(row, heading) for row in rows] for heading in headings}
    columns["ratio"] = [number(row["ratio"]) for row in rows]
    if field == "seconds":
        columns["GFLOP/s"] = [number(row["gflops"]) for row in rows]
        columns["of peak"] = [f"{r['peak_share']:.0%}" if r["peak_share"] else "" for r in rows]
        for heading in (suite["ours"], "flax"):
            columns[f"{heading} compile"] = [compile_ms(row, heading) for row in rows]
    columns = {heading: cells for heading, cells in columns.items() if any(cells)}
    table = _table(list(columns), zip(*columns.values(), strict=True))
    return f"{suite['title']}. In {unit}; the ratio is against the figure in bold.\n\n{table}"


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [headings, *rows]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
