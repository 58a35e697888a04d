"""A row of the table: its samples, its targets, and whether they are met."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass, field

OURS, BASELINE = "Tiffin", "baseline"
PEERS = ("Mooncake", "LMCache", "Redis")
SPEED = "GB/s"  # Every other unit is a cost.


@dataclass(frozen=True)
class Target:
    """A ratio to the best of the columns `against`; with none, Tiffin's own figure.

    It says how many times as fast Tiffin is, or with `under`, how many times as costly.
    """

    against: tuple[str, ...]
    at_least: float | None = None
    under: float | None = None


@dataclass(frozen=True)
class Outcome:
    target: Target
    rival: str
    ratio: float  # The median of the rounds' own ratios.
    verdict: str  # "met", "missed", "undecided" while a rival is absent, or "" with no bound.


@dataclass
class Row:
    """`samples` and `failures` are by system: a column's name, and perhaps ": " and a set-up."""

    work: str
    unit: str
    targets: list[Target]
    samples: dict[str, list[float]] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)

    def best(self, *columns: str) -> str | None:
        """The system with the best median in these columns."""
        systems = [system for system in self.samples if column_of(system) in columns]
        choose = max if self.unit == SPEED else min
        return choose(systems, key=self._median) if systems else None

    def has_failed(self, column: str) -> bool:
        return column in map(column_of, self.failures)

    def outcomes(self) -> list[Outcome]:
        return [outcome for target in self.targets if (outcome := self._judge(target))]

    def _median(self, system: str) -> float:
        return statistics.median(self.samples[system])

    def _judge(self, target: Target) -> Outcome | None:
        ours, rival = self.samples.get(OURS), self.best(*target.against)
        if not ours or (target.against and not rival):
            return None
        theirs = self.samples[rival] if rival else [1.0] * len(ours)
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
        return Outcome(target, column_of(rival or ""), ratio, verdict)


def column_of(system: str) -> str:
    return system.partition(": ")[0]


@dataclass(frozen=True)
class Trial:
    """Rows that share their servers, and the call that fills them."""

    rows: list[Row]
    run: Callable[[], None]
