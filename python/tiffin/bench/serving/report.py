"""Computes the figures of runs from their saved outcomes, and formats them as a table or JSON."""

import json
import math
import statistics
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tiffin.bench.serving.client import Outcome
from tiffin.bench.serving.phases import Phase, printable
from tiffin.bench.serving.records import read_json
from tiffin.errors import InvalidArgument

_FORMAT = 1
_LATE_SECONDS = 0.05
# Python reads all streams on one core. Above this CPU share, the client may inflate the TTFT.
_BUSY_SHARE = 0.5
_ERRORS_SHOWN = 5
# A figure's name in JSON, its heading, and its format.
_COLUMNS = (
    ("engine", "engine", "{}"),
    ("phase", "phase", "{}"),
    ("completed", "done", "{}"),
    ("failed", "failed", "{}"),
    ("ttft_mean_ms", "TTFT mean, ms", "{:.1f}"),
    ("ttft_p50_ms", "p50", "{:.1f}"),
    ("ttft_p99_ms", "p99", "{:.1f}"),
    ("requests_per_second", "requests/s", "{:.2f}"),
    ("prompt_tokens_per_second", "in/s", "{:.0f}"),
    ("output_tokens_per_second", "out/s", "{:.1f}"),
    ("hit_ratio", "hits", "{:.1%}"),
    ("store_hit_ratio", "from store", "{:.1%}"),
    ("agreed", "agree", "{} of {compared}"),
)


@dataclass(frozen=True)
class Run:
    name: str
    model: str
    workload: str
    digest: str  # A hash of the prompts, their token limits and their arrival times.
    settings: dict[str, Any]
    phases: list[Phase]


def _reference(run: Run, runs: list[Run]) -> Phase | None:
    """Return the uncached phase to compare answers with: the run's own, or another run's."""
    phases = (phase for other in (run, *runs) for phase in other.phases)
    return next(
        (phase for phase in phases if phase.name == "uncached" and not phase.hit_ratio), None
    )


def _figures(run: Run, phase: Phase, reference: Phase | None) -> dict[str, Any]:
    done = [outcome for outcome in phase.outcomes if outcome.error is None]
    ttfts = sorted(outcome.first_token * 1000 for outcome in done)

    def percentile(percent: int) -> float | None:
        return ttfts[math.ceil(len(ttfts) * percent / 100) - 1] if ttfts else None

    def rate(counts: list[int | None]) -> float | None:
        return None if None in counts else sum(filter(None, counts)) / phase.seconds

    same = []
    if reference is not None and reference is not phase:
        pairs = zip(phase.outcomes, reference.outcomes, strict=True)
        same = [ours.text == base.text for ours, base in pairs if not (ours.error or base.error)]
    return {
        "engine": run.name,
        "phase": phase.name,
        "completed": len(done),
        "failed": len(phase.outcomes) - len(done),
        "ttft_mean_ms": statistics.fmean(ttfts) if ttfts else None,
        "ttft_p50_ms": percentile(50),
        "ttft_p99_ms": percentile(99),
        "requests_per_second": len(done) / phase.seconds,
        "prompt_tokens_per_second": rate([outcome.prompt_tokens for outcome in done]),
        "output_tokens_per_second": rate([outcome.output_tokens for outcome in done]),
        "hit_ratio": phase.hit_ratio,
        "store_hit_ratio": phase.store_hit_ratio,
        "agreed": sum(same) if same else None,
        "compared": len(same),
    }


def _remarks(phase: Phase) -> Iterator[str]:
    errors = Counter(outcome.error for outcome in phase.outcomes if outcome.error)
    for error, count in errors.most_common(_ERRORS_SHOWN):
        yield f"{count} failed: {error}"
    if len(errors) > _ERRORS_SHOWN:
        yield f"{len(errors) - _ERRORS_SHOWN} more kinds of failure are in the JSON"
    if late := [outcome.sent for outcome in phase.outcomes if outcome.sent > _LATE_SECONDS]:
        yield (
            f"{len(late)} were sent up to {max(late):.2f} s late, which counts in their times; "
            "--concurrency was reached, or this client is short of CPU"
        )
    first = phase.outcomes[0]
    if phase.name == "cold" and (first.cached_tokens or 0) * 2 > (first.prompt_tokens or math.inf):
        yield "the first prompt was cached already; empty the store, or give another --seed"
    if phase.name == "uncached" and phase.hit_ratio:
        yield "the engine ignores cache_salt, so this is no reference; --compare with another run"
    if phase.name == "uncached" and phase.hit_ratio is None:
        yield "the engine counts no hits, so nothing shows that it honoured cache_salt"
    if (share := phase.client_cpu_seconds / phase.seconds) > _BUSY_SHARE:
        yield (
            f"this client used {share:.0%} of a core, so the times may be partly its own; "
            "lower --rate or --output-tokens"
        )


def _summary(runs: list[Run]) -> tuple[list[dict[str, Any]], list[str]]:
    phases = [(run, phase) for run in runs for phase in run.phases]
    return (
        [_figures(run, phase, _reference(run, runs)) for run, phase in phases],
        [f"{run.name}, {phase.name}: {text}" for run, phase in phases for text in _remarks(phase)],
    )


def as_table(runs: list[Run]) -> str:
    """Return a Markdown table with aligned columns, followed by the remarks."""

    def cell(figures: dict[str, Any], name: str, form: str) -> str:
        if figures[name] is None:
            return "" if (name, figures["phase"]) == ("agreed", "uncached") else "unknown"
        return printable(form.format(figures[name], **figures)).replace("|", "\\|")

    figures, remarks = _summary(runs)
    rows = [[heading for _, heading, _ in _COLUMNS], ["---"] * len(_COLUMNS)]
    rows += [[cell(row, name, form) for name, _, form in _COLUMNS] for row in figures]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows]
    models = ", ".join(dict.fromkeys(run.model for run in runs))
    title = printable(f"{models}: {runs[0].workload}")
    return "\n".join([title, "", *lines, "", *map(printable, remarks)]).rstrip()


def as_json(runs: list[Run]) -> str:
    figures, remarks = _summary(runs)
    report = {"format": _FORMAT, "figures": figures, "remarks": remarks}
    return json.dumps({**report, "runs": [asdict(run) for run in runs]}, indent=1)


def read_runs(paths: list[Path]) -> list[Run]:
    runs: list[Run] = []
    for path in paths:
        saved = read_json(path)
        try:
            if saved["format"] != _FORMAT or not saved["runs"]:
                raise ValueError
            runs += map(_run_from, saved["runs"])
            same_workload = all(run.digest == runs[0].digest for run in runs)
            if same_workload:
                as_table(runs)  # This raises if any field has the wrong type.
        except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError):
            raise InvalidArgument(f"{path} is not a saved run; give a file from --save") from None
        if not same_workload:
            raise InvalidArgument(
                f"{path} has other prompts or times than {paths[0]}; "
                "run each engine with the same workload, --api, --rate and --seed"
            )
    return runs


def _run_from(saved: dict[str, Any]) -> Run:
    phases = [
        Phase(**phase | {"outcomes": [Outcome(**outcome) for outcome in phase["outcomes"]]})
        for phase in saved["phases"]
    ]
    fields: dict[str, Any] = saved | {"phases": phases}
    return Run(**fields)
