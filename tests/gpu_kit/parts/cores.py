"""Runs the rows of `tiffin bench` that the number of cores may limit. They use no GPU."""

import dataclasses
import shutil
import statistics

from gpu_kit.harness import Harness
from gpu_kit.paged_cache import MIB
from tiffin.bench.compare.comparison import all_experiments
from tiffin.bench.compare.results import BASELINE, TIFFIN, Row
from tiffin.bench.compare.systems import BenchConfig
from tiffin.bench.figures import rounded

# The slowest rows come last, in case the part reaches its time limit.
_ROWS = (
    ", 4 KiB, 1 client",
    "p99 of lease, busy",
    "remote get, 1 MiB, 2 streams",
    "cluster put, 64 KiB",
    "p99 of lease, mixed",
    "first pass",
)
_NEED_ETCD = ("remote", "cluster")


def _report(harness: Harness, row: Row) -> None:
    for system, message in row.failures.items():
        harness.check(f"{row.work}: {system}: {message}", False)
    if row.failures:
        return
    ours = statistics.median(row.samples[TIFFIN])
    if (baseline := row.best(BASELINE)) is None:
        harness.figure(row.work, ours, row.unit)
        return
    (outcome,) = row.outcomes()
    unit = f"x {rounded(statistics.median(row.samples[baseline]))} {row.unit}"
    target = outcome.target
    harness.figure(row.work, outcome.ratio, unit, at_least=target.at_least, at_most=target.under)


def run(harness: Harness) -> None:
    size, rounds = (512 * MIB, 3) if harness.is_real else (32 * MIB, 1)
    base = BenchConfig(harness.program, size, rounds, objects=0, disk=harness.folder)
    for text in _ROWS:
        if text.startswith(_NEED_ETCD) and shutil.which("etcd") is None:
            harness.info(text, "not measured, because etcd is not on the PATH")
            continue
        config = dataclasses.replace(base, rows=(text,))
        (experiment,) = (
            each
            for each in all_experiments(config)
            if any(config.selects(row.work) for row in each.rows)
        )
        experiment.run()
        for row in experiment.rows:
            if config.selects(row.work):
                _report(harness, row)
