"""Rows as text."""

import statistics

from tiffin.bench.compare.results import BASELINE, OURS, PEERS, Outcome, Row
from tiffin.bench.figures import rounded

COLUMNS = (OURS, BASELINE, *PEERS)
HEADER = ["work", "unit", *COLUMNS, "× baseline", "× peer"]


def cells(row: Row) -> list[str]:
    outcomes = row.outcomes()
    return [
        row.work,
        row.unit,
        *(_figure(row, column) for column in COLUMNS),
        "; ".join(_ratio(outcome) for outcome in outcomes if outcome.rival not in PEERS),
        "; ".join(_ratio(outcome) for outcome in outcomes if outcome.rival in PEERS),
    ]


def _figure(row: Row, column: str) -> str:
    """The median, and half of the rounds' range."""
    system = row.best(column)
    if system is None:
        return "failed" if row.has_failed(column) else ""
    samples = row.samples[system]
    median, spread = statistics.median(samples), (max(samples) - min(samples)) / 2
    return rounded(median) + (f" ±{spread / median:.0%}" if spread and median else "")


def _ratio(outcome: Outcome) -> str:
    target = outcome.target
    words = [rounded(outcome.ratio)] if outcome.rival else []
    if outcome.rival in PEERS:
        words.append(outcome.rival)
    if outcome.verdict:
        bound = f"≥ {target.at_least}" if target.under is None else f"< {target.under}"
        words.append(f"({bound}: {outcome.verdict})")
    return " ".join(words)


def markdown(lines: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(line)} |" for line in [HEADER, ["---"] * len(HEADER), *lines])


def from_markdown(text: str) -> list[list[str]]:
    lines = [line.strip()[1:-1].split("|") for line in text.splitlines() if line.startswith("|")]
    return [[cell.strip() for cell in line] for line in lines[2:]]


def aligned(lines: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(HEADER, *lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in [HEADER, *lines])
