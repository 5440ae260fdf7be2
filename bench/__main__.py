"""Race jseq against its peers, and write the results as Markdown and JSON."""

import argparse
import contextlib
import datetime
import fnmatch
import math
import shlex
import sys
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

from tqdm import tqdm

from bench import contenders, machine, race, report, suites
from bench.cases import WORDS, Case
from bench.pool import Pool
from bench.race import Entry, Result, Rules
from bench.suites import Suite
from bench.summary import summarise

# Eight minutes, less the time to wind up.
ACCELERATOR_DEADLINE_SECONDS = 465
# Compiled side by side. With all at once, the deadline could pass before the first result.
RACES_BUILT_AHEAD = 12


def positive_number(text: str) -> float:
    if not 0 < (value := float(text)) < math.inf:
        raise ValueError
    return value


def positive_integer(text: str) -> int:
    positive_number(text)
    return int(text)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    add = parser.add_argument
    add(
        "suites", nargs="*", metavar="SUITE", help="names or patterns such as 'gru*' (default: all)"
    )
    add("--list", action="store_true", help="list the suites and the contenders")
    add("--case", action="append", default=[], help=f"T,B,I,H,L,D then any of {', '.join(WORDS)}")
    add("--contenders", help="only these: names or patterns, joined by commas")
    add("--rounds", type=positive_integer, default=Rules.rounds, help="default: %(default)s")
    add("--budget", type=positive_number, default=Rules.budget, help="seconds of calls in a round")
    add("--deadline", type=positive_number, help="skip what is left after this many seconds")
    add("--accelerator", action="store_true", help="the accelerator's suites; on CPU, a rehearsal")
    add("--out", type=Path, help="the results' path, less .json and .md (default: in build/bench)")
    return parser


def matching(patterns: Sequence[str], names: Sequence[str], what: str) -> list[str]:
    for pattern in patterns:
        if not fnmatch.filter(names, pattern):
            raise ValueError(f"no {what} matches {pattern!r}; there are: {', '.join(names)}")
    return [name for name in names if any(fnmatch.fnmatch(name, pattern) for pattern in patterns)]


def choose(
    args: argparse.Namespace, platform: str, accelerator: bool
) -> tuple[list[Suite], dict[str, contenders.Contender]]:
    """The suites and the contenders that the arguments ask for."""
    cases = [Case.parse(text) for text in args.case]
    if accelerator:
        usual = [suites.GPU_CASES, suites.ODD_GPU_CASES]
        shapes = [cases or suites.REHEARSAL_CASES] if cases or platform == "cpu" else usual
        known, field = suites.for_accelerator(*shapes), contenders.for_accelerator(platform)
    else:
        known, field = suites.for_cpu(), contenders.for_cpu()
    named = matching(
        args.contenders.split(",") if args.contenders else [], list(field), "contender"
    )
    own = [suites.ad_hoc(cases, named)] if cases and not accelerator else []
    patterns = args.suites or ([] if own else ["*"])
    wanted = matching(patterns, [suite.name for suite in known], "suite")
    chosen = [suite for suite in known if suite.name in wanted] + own
    return chosen, {name: field[name] for name in named or field}


def progress_line(results: Mapping[Entry, Result]) -> str:
    family = next(iter(results)).case.family
    metrics = {"time": "seconds", "compile": "compile_seconds", "memory": "peak_bytes"}
    field = metrics[family.measure]
    unit, factor = report.UNITS[field]
    parts = []
    for (name, case), result in results.items():
        variant = [word for word in case.label.split() if word not in family.label.split()]
        value = getattr(result, field)
        if result.status == "failed":
            parts.append(" ".join([name, *variant, f"FAILED ({result.reason})"]))
        elif result.status == "done" and value is not None:
            parts.append(" ".join([name, *variant, report.number(value * factor)]))
    return f"{family.label} ({unit}): {', '.join(parts) or 'skipped'}"


def exit_status(results: Mapping[Entry, Result]) -> int:
    """1 if an entry failed, or if nothing was timed: of the named kernel, where that entered."""
    kernels = [result for entry, result in results.items() if entry.contender == "jseq-native"]
    if not any(result.status == "done" for result in kernels or results.values()):
        print(f"Every race{' of the kernel' * bool(kernels)} was skipped or failed.")
        return 1
    return int(any(result.status == "failed" for result in results.values()))


def main(argv: Sequence[str]) -> int:
    began, started = time.monotonic(), datetime.datetime.now(datetime.UTC)
    parser = make_parser()
    args = parser.parse_args(argv)
    # Naming a suite or a case, without --accelerator, means the CPU.
    on_any_device = args.accelerator or not (args.suites or args.case)
    try:
        platform, device = machine.jax_device() if on_any_device else ("cpu", "cpu")
        rules = Rules(args.rounds, args.budget, args.accelerator or platform != "cpu")
        chosen, field = choose(args, platform, rules.accelerator)
    except (ValueError, RuntimeError) as error:
        parser.error(str(error))
    if args.list:
        print(*(f"{suite.name:24}{suite.title}" for suite in chosen), sep="\n")
        print("\nContenders:", ", ".join(field))
        return 0
    races = suites.plan(chosen, field)
    if not races:
        parser.error("none of these contenders enters any of these suites")
    if rules.accelerator:  # each shape's training straight after its inference
        shapes = [entries[0].case.shape for entries in races]
        races.sort(key=lambda entries: shapes.index(entries[0].case.shape))

    partial = args.suites or args.case or args.contenders
    name = "partial" if partial else "accelerator" if rules.accelerator else "results"
    stem = args.out or machine.ROOT / "build/bench" / name
    stem.parent.mkdir(parents=True, exist_ok=True)
    limit = args.deadline or (ACCELERATOR_DEADLINE_SECONDS if rules.accelerator else math.inf)
    results: dict[Entry, Result] = {}

    with Pool(field, Path(f"{stem}.log"), began + limit) as pool:
        with ThreadPoolExecutor() as threads:
            described = threads.submit(machine.describe)
            built = None if rules.accelerator else threads.submit(machine.PeakProbe, stem.parent)
            race.start(pool, {entry.contender for entries in races for entry in entries})
        probe = built and built.result()
        run = {
            "command": shlex.join(["python", "-m", "bench", *argv]),
            "started": started.strftime("%Y-%m-%d %H:%M UTC"),
            "machine": described.result(),
            "device": device,
            "rules": asdict(rules),
            "races": len(races),
        }
        print("CPU kernel:", run["machine"]["kernel"])
        # With no monitor thread and no redraws of its own, the bar is still during a race.
        tqdm.monitor_interval = 0
        for done, entries in enumerate(tqdm(races, unit="race", leave=False, disable=None), 1):
            if rules.accelerator and (done - 1) % RACES_BUILT_AHEAD == 0:
                ahead = races[done - 1 :][:RACES_BUILT_AHEAD]
                race.build_ahead(pool, [entry for entries in ahead for entry in entries])
            if probe:
                probe.measure_if_due()
            finished = race.race(pool, entries, rules)
            results |= finished
            tqdm.write(f"[{done}/{len(races)}] {progress_line(finished)}")
            sys.stdout.flush()
            peak = {k: probe and getattr(probe, k) for k in ("gflops", "vector_bits", "problem")}
            run |= {"races_done": done, "elapsed_seconds": time.monotonic() - began, "peak": peak}
            run["suites"] = [summarise(suite, results, field, peak["gflops"]) for suite in chosen]
            report.write(run, stem)

    details = [report.suite_table(suite) for suite in run["suites"]] if partial else []
    ending = f"Wrote {stem}.md and .json in {run['elapsed_seconds']:.0f} s."
    sections = [*details, report.overview(run), report.problems(run), ending]
    print("", *filter(None, sections), sep="\n\n")
    return exit_status(results)


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        sys.exit(main(sys.argv[1:]))
    sys.exit("Interrupted. The results so far are written.")
