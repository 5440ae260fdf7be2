"""What `explain` returns, and how it looks as text and in a notebook."""

import collections
import dataclasses
import html
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from jseq._src.jax_utils.source_lines import is_users
from jseq._src.rowir.obstacles import MIXES_ROWS, Obstacle

_HEADINGS = "Recurrence", "Sizes", "Forward", "Backward"
_NOTHING = "No recurrence was found."
# By a pattern in an obstacle. The first that matches is given. The kernel's obstacles are named
# only for a loop that machine code could run, but that is too wide to gain by it.
_REMEDIES = {
    "side effect": "return the value from the step, and print or store it after the loop",
    "^custom_vmap": "apply the function before or after the loop",
    "(computes in|has no) float64": "use float32",
    "(computes in|has no) int64": "use int32, with dtype= or astype",
    "^complex |(computes in|has no) complex": "hold the real and imaginary parts apart",
    "^fft ": "write a short transform as a product by its matrix",
    "key<u?rbg>": "use JAX's default keys, threefry2x32",
    "^random_(bits|fold_in|seed|split|wrap) .*kernel's": "make the keys without reading the state",
    "^while .*kernel's": "give the loop a fixed count of at most 32, with lax.fori_loop",
    "^(sort|top_k) ": "use max or argmax if only the greatest is needed",
    "^conv_general": "write a short filter as a sum of slices",
    MIXES_ROWS: "take statistics within each row, or after the loop",
    "all rows share": "broadcast it over the batch before the loop",
}


class Pass(NamedTuple):
    """What runs a forward or a backward pass."""

    runs_on: str  # "kernel", "machine code" or "scan"
    reason: str = ""  # why it is the scan
    expected_gain: float = 1.0  # over the scan, by the cost model

    def __str__(self) -> str:
        return (
            self.runs_on if self.runs_on == "scan" else f"{self.runs_on}, {self.expected_gain:.1f}x"
        )


class Recurrence(NamedTuple):
    """A row of a report."""

    where: str
    sizes: str
    forward: Pass
    backward: Pass  # what would run it, unless the function is differentiated
    obstacles: tuple[Obstacle, ...] = ()
    is_differentiated: bool = False

    def cells(self) -> list[str]:
        backward = str(self.backward) + ("" if self.is_differentiated else ", if differentiated")
        return [self.where, self.sizes, str(self.forward), backward]

    def remarks(self) -> list[str]:
        reasons = {"Forward": self.forward.reason, "Backward": self.backward.reason}
        if self.forward.reason == self.backward.reason:
            reasons = {"Why": self.forward.reason}
        lines = [f"{label}: {reason}." for label, reason in reasons.items() if reason]
        for obstacle in self.obstacles:
            text = f"{obstacle.primitive} {obstacle.problem}"
            remedies = (f" Remedy: {r}." for key, r in _REMEDIES.items() if re.search(key, text))
            remedy = next(remedies, "") if is_users(obstacle.line) else ""
            lines.append(f"Obstacle: {obstacle}.{remedy}")
        return lines

    def __str__(self) -> str:
        return "\n".join(["  ".join(self.cells()), *self.remarks()])


class ForwardOnly(Recurrence):
    """A while loop in a derivative. Any loop that goes back over it is another row."""

    def cells(self) -> list[str]:
        return [self.where, self.sizes, str(self.forward), "-"]


class BackwardOnly(Recurrence):
    """A loop of a backward pass, which is not known to go back over any one other."""

    def cells(self) -> list[str]:
        return [self.where, self.sizes, "-", str(self.backward)]


@dataclasses.dataclass(frozen=True, repr=False)
class Report(Sequence[Recurrence]):
    rows: tuple[Recurrence, ...]

    def __getitem__(self, index: Any) -> Any:
        return self.rows[index]

    def __len__(self) -> int:
        return len(self.rows)

    def _entries(self) -> list[tuple[list[str], tuple[str, ...]]]:
        """The cells and the remarks of each row, with those that are alike given once."""
        counts = collections.Counter((tuple(row.cells()), tuple(row.remarks())) for row in self)
        return [
            ([where, sizes + f", {count} times" * (count > 1), *passes], remarks)
            for ((where, sizes, *passes), remarks), count in counts.items()
        ]

    def __repr__(self) -> str:
        entries = self._entries()
        table = [_HEADINGS, *(cells for cells, _ in entries)]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        heading, *lines = ("  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table)
        parts = (
            "\n    ".join([line, *more]) for line, (_, more) in zip(lines, entries, strict=True)
        )
        return "\n".join([heading, *parts]) if self.rows else _NOTHING

    def _repr_html_(self) -> str:
        def line(tag: str, cells: Sequence[str], more: str = "") -> str:
            # The class keeps MathJax away from a path with dollar signs.
            start = f'<{tag} class="tex2jax_ignore mathjax_ignore" style="text-align: left"{more}>'
            return f"<tr>{''.join(f'{start}{html.escape(text)}</{tag}>' for text in cells)}</tr>"

        lines = [line("th", _HEADINGS)]
        for cells, remarks in self._entries():
            lines.append(line("td", cells))
            lines += [line("td", [remark], f' colspan="{len(_HEADINGS)}"') for remark in remarks]
        return f"<table>{''.join(lines)}</table>" if self.rows else f"<p>{_NOTHING}</p>"
