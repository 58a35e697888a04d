"""Plots the table's throughput rows as bars with error bars."""

import re
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from tiffin.bench.compare.table import COLUMNS, HEADER

_COLOURS = dict(zip(COLUMNS, ("#0072b2", "#b0b0b0", "#e69f00", "#009e73", "#cc79a7"), strict=True))
# Maps each panel's title to a pattern for the names of its rows.
_PANELS = {
    "local reads, 1 client": r"local (?:get|load), (.*), 1 client",
    "local reads, 8 clients": r"local (?:get|load), (.*), 8 clients",
    "local writes, 1 client": r"local (?:put|save), (.*), 1 client",
    "local writes, 8 clients": r"local (?:put|save), (.*), 8 clients",
    "disk": r"disk (.*)",
    "remote reads": r"remote \w+, (.*)",
}


def draw(lines: list[list[str]], path: Path) -> None:
    figure = Figure(figsize=(9, 8), layout="constrained")
    for axes, (title, pattern) in zip(figure.subplots(3, 2).flat, _PANELS.items(), strict=True):
        named = {found[1]: line for line in lines if (found := re.fullmatch(pattern, line[0]))}
        for position, line in enumerate(named.values()):
            _draw_bars(axes, position, line)
        axes.set_xticks(range(len(named)), [name.replace(", ", "\n") for name in named], fontsize=9)
        axes.set(title=title, ylabel="GB/s", ylim=(0, None), axisbelow=True)
        axes.grid(axis="y", alpha=0.3)
    legend = [Patch(color=colour, label=column) for column, colour in _COLOURS.items()]
    figure.legend(handles=legend, loc="outside upper center", ncols=len(legend), frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tiffin"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def _draw_bars(axes: Axes, position: int, line: list[str]) -> None:
    bars = [
        (_COLOURS[column], float(found[1]), float(found[2] or 0) / 100)
        for column, cell in zip(HEADER, line, strict=True)
        if column in _COLOURS and (found := re.fullmatch(r"([\d.]+)(?: ±(\d+)%)?", cell))
    ]
    width = 0.8 / len(COLUMNS)
    for number, (colour, speed, spread) in enumerate(bars):
        middle = position + (number - (len(bars) - 1) / 2) * width
        axes.bar(middle, speed, width, color=colour, yerr=speed * spread, error_kw={"lw": 0.7})
