"""Defines a row of the table: its samples, its targets, and whether the targets are met."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass, field

TIFFIN, BASELINE = "Tiffin", "baseline"
PEERS = ("Mooncake", "LMCache", "Redis")
SPEED = "GB/s"  # Higher is better. For every other unit, lower is better.


@dataclass(frozen=True)
class Target:
    """A ratio of Tiffin to the best of the columns `against`, with an optional bound.

    The ratio is Tiffin's speedup, or with `under` its relative cost. If `against` is empty, the
    bound applies to Tiffin's own figure.
    """

    against: tuple[str, ...]
    at_least: float | None = None
    under: float | None = None


@dataclass(frozen=True)
class Outcome:
    target: Target
    rival: str  # The column that Tiffin was compared with, or "" if there is none.
    ratio: float  # The median of the per-round ratios.
    verdict: str  # "met", "missed", "undecided" if a column is missing, or "" with no bound.


@dataclass
class Row:
    """The results of one workload.

    `samples` and `failures` are keyed by system name, which is a column's name, optionally followed
    by ": " and a variant.
    """

    work: str
    unit: str
    targets: list[Target]
    samples: dict[str, list[float]] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)

    def best(self, *columns: str) -> str | None:
        """Return the system with the best median in these columns."""
        systems = [system for system in self.samples if column_of(system) in columns]
        choose = max if self.unit == SPEED else min
        return choose(systems, key=self._median) if systems else None

    def has_failed(self, column: str) -> bool:
        return column in map(column_of, self.failures)

    def outcomes(self) -> list[Outcome]:
        return [outcome for target in self.targets if (outcome := self._evaluate(target))]

    def _median(self, system: str) -> float:
        return statistics.median(self.samples[system])

    def _evaluate(self, target: Target) -> Outcome | None:
        ours, reference = self.samples.get(TIFFIN), self.best(*target.against)
        if not ours or (target.against and not reference):
            return None
        theirs = self.samples[reference] if reference else [1.0] * len(ours)
        if (self.unit == SPEED) != (target.under is None):
            ours, theirs = theirs, ours
        ratio = statistics.median(one / other for one, other in zip(ours, theirs, strict=True))
        if target.under is not None:
            verdict = "met" if ratio < target.under else "missed"
        elif target.at_least is not None:
            verdict = "met" if ratio >= target.at_least else "missed"
        else:
            verdict = ""
        if verdict == "met" and any(self.has_failed(c) or not self.best(c) for c in target.against):
            verdict = "undecided"
        return Outcome(target, column_of(reference or ""), ratio, verdict)


def column_of(system: str) -> str:
    return system.partition(": ")[0]


@dataclass(frozen=True)
class Experiment:
    """A set of rows that share their servers, and the function that measures them."""

    rows: list[Row]
    run: Callable[[], None]
