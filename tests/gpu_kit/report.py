"""Defines the result of a part, and formats it as a table."""

from dataclasses import dataclass
from typing import Any

Row = dict[str, Any]


@dataclass(frozen=True)
class PartResult:
    name: str
    seconds: float
    rows: list[Row]
    error: str | None  # Why the part did not finish.
    log: str

    @property
    def passed(self) -> bool:
        return self.error is None and all(row.get("passed", True) for row in self.rows)


def _describe(row: Row, judge_targets: bool) -> str:
    if "passed" in row:
        return "ok" if row["passed"] else "FAILED"
    if "text" in row:
        return str(row["text"])
    value, at_least, at_most = row["value"], row["at_least"], row["at_most"]
    text = f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"
    text = f"{text} {row['unit']}".rstrip()
    if not judge_targets or (at_least is None and at_most is None):
        return text
    target = f"at most {at_most:g}" if at_least is None else f"at least {at_least:g}"
    is_met = value <= at_most if at_least is None else value >= at_least
    return f"{text:14} target {target}: {'met' if is_met else 'MISSED'}"


def table(result: PartResult, judge_targets: bool) -> str:
    lines = [f"{result.name}: {'passed' if result.passed else 'FAILED'} in {result.seconds:.0f} s"]
    width = max((len(row["name"]) for row in result.rows), default=0)
    lines += [f"  {row['name']:{width}}  {_describe(row, judge_targets)}" for row in result.rows]
    if result.error is not None:
        lines += [f"  {result.error}", *(f"  | {line}" for line in result.log.splitlines()[-25:])]
    return "\n".join(lines)
