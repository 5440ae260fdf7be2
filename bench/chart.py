"""Draw the dense suite's speed-ups over the fastest peer, from the JSON of a run."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bench.machine import ROOT

PANELS = {"dense": "Inference", "dense-training": "Training"}
PEER_NAMES = {
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
    "pytorch": "PyTorch",
    "flax": "Flax",
}
AHEAD, BEHIND, INK, FAINT = "#2a78b5", "#d9822b", "#222222", "#666666"


def shape_label(shape: Sequence[int]) -> str:
    steps, batch, inputs, hidden, layers, directions = shape
    extras = [f"{layers} layers"] * (layers > 1) + ["both ways"] * (directions == 2)
    return ", ".join([f"T={steps}  B={batch}  I={inputs}  H={hidden}", *extras])


def draw_panel(axes: Axes, suite: dict, title: str) -> None:
    for position, row in enumerate(suite["rows"]):
        ratio, peer = row["ratio"], PEER_NAMES[row["best_peer"].partition("-")[0]]
        bar = axes.barh(position, ratio, height=0.68, color=AHEAD if ratio >= 1 else BEHIND)
        # Past the line at 1, where it would otherwise cross the label of a case that we lose.
        end = max(bar[0].get_width(), 1), position
        place = {"textcoords": "offset points", "va": "center"}
        axes.annotate(f"{ratio:.2f}x", end, (4, 0), color=INK, weight="bold", **place)
        axes.annotate(peer, end, (46, 0), color=FAINT, fontsize=9, **place)
    axes.axvline(1, color=INK, linewidth=1, linestyle="--")
    axes.set_title(f"{title}: {suite['geometric_mean']:.2f}x (geometric mean)", loc="left")
    axes.set_xlabel("fastest peer's time / jseq's time", color=FAINT)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(axis="y", length=0)


def draw(run: dict) -> Figure:
    suites = {suite["name"]: suite for suite in run["suites"]}
    if missing := [name for name in PANELS if not suites.get(name, {}).get("complete")]:
        raise ValueError(f"the run lacks a result for some case or peer of {' and '.join(missing)}")
    figure = Figure(figsize=(11.5, 4.6), layout="constrained")
    panels = figure.subplots(1, len(PANELS), sharex=True, sharey=True)
    for axes, (name, title) in zip(panels, PANELS.items(), strict=True):
        draw_panel(axes, suites[name], title)
    rows = suites["dense"]["rows"]
    panels[0].set_yticks(range(len(rows)), [shape_label(row["shape"]) for row in rows])
    panels[0].invert_yaxis()
    longest = max(row["ratio"] for name in PANELS for row in suites[name]["rows"])
    panels[0].set_xlim(0, 1.55 * max(longest, 1))
    machine = run["machine"]
    figure.suptitle(
        "LSTM speed-up over the fastest peer on each case "
        f"(float32, {machine['cores']} cores of {machine['cpu']})",
        weight="bold",
    )
    return figure


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("python -m bench.chart", description=__doc__)
    parser.add_argument("results", nargs="?", type=Path, default=ROOT / "build/bench/results.json")
    parser.add_argument("--out", type=Path, default=ROOT / "docs/speed.png")
    args = parser.parse_args(argv)
    try:
        draw(json.loads(args.results.read_text())).savefig(args.out, dpi=130)
    except (OSError, ValueError) as error:
        parser.error(f"cannot draw {args.results}: {error}")
    print(f"Wrote {args.out}")


if __name__ == "__main__":
    main(sys.argv[1:])
