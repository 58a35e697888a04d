"""Formats result rows as a console table or a Markdown table."""

import statistics

from tiffin.bench.compare.results import BASELINE, PEERS, TIFFIN, Outcome, Row
from tiffin.bench.figures import rounded

COLUMNS = (TIFFIN, BASELINE, *PEERS)
HEADER = ["work", "unit", *COLUMNS, "× baseline", "× peer"]


def cells(row: Row, show_targets: bool = True) -> list[str]:
    """Return a row's cells. With `show_targets`, each ratio has its target and verdict."""
    ratios = [(outcome.rival, _ratio(outcome, show_targets)) for outcome in row.outcomes()]
    return [
        row.work,
        row.unit,
        *(_figure(row, column) for column in COLUMNS),
        "; ".join(text for column, text in ratios if text and column not in PEERS),
        "; ".join(text for column, text in ratios if column in PEERS),
    ]


def _figure(row: Row, column: str) -> str:
    """Format the median, and half of the samples' range as a percentage of the median."""
    system = row.best(column)
    if system is None:
        return "failed" if row.has_failed(column) else ""
    samples = row.samples[system]
    median, spread = statistics.median(samples), (max(samples) - min(samples)) / 2
    return rounded(median) + (f" ±{spread / median:.0%}" if spread and median else "")


def _ratio(outcome: Outcome, show_target: bool) -> str:
    target = outcome.target
    parts = [rounded(outcome.ratio)] if outcome.rival else []
    if outcome.rival in PEERS:
        parts.append(outcome.rival)
    if show_target and outcome.verdict:
        bound = f"≥ {target.at_least}" if target.under is None else f"< {target.under}"
        parts.append(f"({bound}: {outcome.verdict})")
    return " ".join(parts)


def markdown(lines: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(line)} |" for line in [HEADER, ["---"] * len(HEADER), *lines])


def from_markdown(text: str) -> list[list[str]]:
    lines = [line.strip()[1:-1].split("|") for line in text.splitlines() if line.startswith("|")]
    return [[cell.strip() for cell in line] for line in lines[2:]]


def aligned(lines: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(HEADER, *lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in [HEADER, *lines])
