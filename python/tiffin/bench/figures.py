"""Summarises benchmark samples as figures, and formats the figures as a table."""

import os
import platform
import statistics
from dataclasses import dataclass
from pathlib import Path

import tiffin


@dataclass(frozen=True)
class Figure:
    name: str
    unit: str
    median: float
    lowest: float
    highest: float
    ratio: float | None = None  # The median of each round's ratio to its baseline.


def summarise(
    name: str, unit: str, samples: list[float], baseline: list[float] | None = None
) -> Figure:
    ratio = None
    if baseline is not None:
        ratio = statistics.median(ours / base for ours, base in zip(samples, baseline, strict=True))
    return Figure(name, unit, statistics.median(samples), min(samples), max(samples), ratio)


def require(condition: bool, what: str) -> None:
    """Raise an error with the message `what` unless `condition` holds."""
    if not condition:
        raise tiffin.Error(f"the benchmark's check failed: {what}")


def describe_machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    cores = len(os.sched_getaffinity(0))
    return (
        f"Tiffin {tiffin.__version__} on {next(names, platform.machine())}, {cores} cores, "
        f"{tiffin.instruction_set()} kernels"
    )


def rounded(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def table(figures: list[Figure]) -> str:
    lines = [f"{'':44}{'median':>14}{'range':>18}{'ratio':>10}"]
    for row in figures:
        median = f"{rounded(row.median)} {row.unit}"
        spread = (
            "" if row.lowest == row.highest else f"{rounded(row.lowest)} to {rounded(row.highest)}"
        )
        ratio = "" if row.ratio is None else f"{row.ratio:.2f}"
        lines.append(f"{row.name:44}{median:>14}{spread:>18}{ratio:>10}".rstrip())
    return "\n".join(lines)
