"""Runs the experiments, and saves the rows of each as soon as they are measured."""

import json
import sys
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import tiffin
from tiffin.bench.compare import busy_node, calls, life_cycle, sustained_puts, table, transfers
from tiffin.bench.compare.clients.work import MIB
from tiffin.bench.compare.page import Page, replace_file
from tiffin.bench.compare.results import Experiment, Row
from tiffin.bench.compare.systems import BenchConfig
from tiffin.bench.figures import describe_machine


def all_experiments(config: BenchConfig) -> list[Experiment]:
    modules = (transfers, sustained_puts, busy_node, calls, life_cycle)
    return [experiment for module in modules for experiment in module.experiments(config)]


def run(config: BenchConfig, results: Path | None, markdown: Path | None, as_json: bool) -> bool:
    """Return False if a system failed. A missed target does not count as a failure."""
    experiments = all_experiments(config)
    order = [row.work for experiment in experiments for row in experiment.rows]
    for text in config.rows:
        if not any(text in work for work in order):
            raise tiffin.InvalidArgument(f"no row has {text!r}; they are:\n" + "\n".join(order))
    setting = (
        f"{describe_machine()}; passes of {config.working_set // MIB} MiB, "
        f"{config.objects:,} objects, medians of {config.rounds} rounds."
    )
    page = Page(markdown, setting, order, keep_rows=bool(config.rows)) if markdown else None
    saved = _read_results(results) if results else {}
    measured: list[Row] = []
    for experiment in experiments:
        if rows := [row for row in experiment.rows if config.selects(row.work)]:
            print(f"{rows[0].work} ({len(rows)} rows)", end=" ... ", file=sys.stderr, flush=True)
            started = time.monotonic()
            experiment.run()
            print(f"{time.monotonic() - started:.0f} s", file=sys.stderr)
            measured += rows
            saved |= {row.work: _record(row, setting) for row in rows}
            if results:
                records = [saved[work] for work in order if work in saved]
                replace_file(results, json.dumps(records, indent=2) + "\n")
    if as_json:
        print(json.dumps([saved[row.work] for row in measured], indent=2))
    else:
        print(f"{setting}\n\n{table.aligned([table.cells(row) for row in measured])}")
    failures = [(row.work, *failure) for row in measured for failure in row.failures.items()]
    for work, system, message in failures:
        print(f"tiffin: {work}: {system} failed: {message}", file=sys.stderr)
    if page:
        page.update([table.cells(row, show_targets=False) for row in measured])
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
