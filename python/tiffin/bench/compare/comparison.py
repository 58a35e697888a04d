"""Runs the trials, and keeps their rows as soon as they are measured."""

import json
import sys
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import tiffin
from tiffin.bench.compare import calls, table, transfers
from tiffin.bench.compare.clients.work import MIB
from tiffin.bench.compare.page import Page, replace_file
from tiffin.bench.compare.results import Row
from tiffin.bench.compare.systems import Bench
from tiffin.bench.figures import describe_machine


def run(bench: Bench, results: Path | None, markdown: Path | None, as_json: bool) -> bool:
    """False if a system failed. A missed target is a result, and no failure."""
    trials = [*transfers.trials(bench), *calls.trials(bench)]
    order = [row.work for trial in trials for row in trial.rows]
    for text in bench.rows:
        if not any(text in work for work in order):
            raise tiffin.InvalidArgument(f"no row has {text!r}; they are:\n" + "\n".join(order))
    setting = (
        f"{describe_machine()}; passes of {bench.working_set // MIB} MiB, "
        f"{bench.objects:,} objects, medians of {bench.rounds} rounds."
    )
    page = Page(markdown, setting, order, keep_rows=bool(bench.rows)) if markdown else None
    kept = _read_results(results) if results else {}
    measured: list[Row] = []
    for trial in trials:
        if rows := [row for row in trial.rows if bench.wants(row.work)]:
            print(f"{rows[0].work} ({len(rows)} rows)", end=" ... ", file=sys.stderr, flush=True)
            started = time.monotonic()
            trial.run()
            print(f"{time.monotonic() - started:.0f} s", file=sys.stderr)
            measured += rows
            kept |= {row.work: _record(row, setting) for row in rows}
            if results:
                records = [kept[work] for work in order if work in kept]
                replace_file(results, json.dumps(records, indent=2) + "\n")
    if as_json:
        print(json.dumps([kept[row.work] for row in measured], indent=2))
    else:
        print(f"{setting}\n\n{table.aligned([table.cells(row) for row in measured])}")
    failures = [(row.work, *failure) for row in measured for failure in row.failures.items()]
    for work, system, message in failures:
        print(f"tiffin: {work}: {system} failed: {message}", file=sys.stderr)
    if page:
        page.update([table.cells(row) for row in measured])
    return not failures


def _record(row: Row, setting: str) -> dict[str, Any]:
    return {**asdict(row), "outcomes": list(map(asdict, row.outcomes())), "setting": setting}


def _read_results(path: Path) -> dict[str, Any]:
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        text = path.read_bytes() if path.exists() else b""
        return {record["work"]: record for record in json.loads(text or b"[]")}
    except (ValueError, TypeError, KeyError):
        raise tiffin.InvalidArgument(
            f"{path} has no results of this benchmark; remove it, or give other --results"
        ) from None
