"""Defines the rows for the p99 latency of a call while another process puts into a full node."""

import contextlib
import random
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import tiffin
from tiffin.bench.compare import metadata, systems
from tiffin.bench.compare.clients.work import MIB
from tiffin.bench.compare.results import BASELINE, TIFFIN, Experiment, Row, Target
from tiffin.bench.compare.rounds import Round, interleaved
from tiffin.bench.compare.systems import BenchConfig
from tiffin.bench.compare.transfers import KIB_64
from tiffin.bench.figures import require

_MARGIN_SECONDS = 0.1  # The load starts before the lookups, and ends after them.
_LOOKUP_KEYS = 10_000
_CALLS: dict[str, Callable[[tiffin.Store, str], Any]] = {
    "exists": tiffin.Store.exists,
    "lease": lambda store, key: store.lease([key]),
}


@dataclass(frozen=True)
class _Load:
    name: str
    calls: tuple[str, ...]
    step: str  # The writer's method that puts.
    buffer_bytes: int  # The size of the writer's buffer.
    memory: int
    disk_size: int
    seconds: float  # How long a round times each call.
    # Back-to-back calls crowd into the gaps between long stalls, which hides those from the p99.
    pause_seconds: float = 0


def experiments(config: BenchConfig) -> list[Experiment]:
    equal_sizes = _Load(
        "busy against idle",
        calls=("exists", "lease"),
        step="churn",
        buffer_bytes=8 * MIB,
        memory=64 * MIB,
        disk_size=128 * MIB,
        seconds=config.seconds,
    )
    mixed_sizes = _Load(
        "mixed sizes against idle",
        calls=("lease",),
        step="churn_mixed_sizes",
        buffer_bytes=min(64 * MIB, config.working_set // 8),
        memory=2 * config.working_set,
        disk_size=0,
        seconds=4 * config.seconds,
        pause_seconds=0.001,
    )
    return [_experiment(config, load) for load in (equal_sizes, mixed_sizes)]


def _experiment(config: BenchConfig, load: _Load) -> Experiment:
    targets = [Target((BASELINE,), under=3)]
    rows = [Row(f"p99 of {call}, {load.name}", "µs", targets) for call in load.calls]
    factories = {
        TIFFIN: partial(_lookups, config, load, is_busy=True),
        BASELINE: partial(_lookups, config, load, is_busy=False),
    }
    return interleaved(rows, factories, config.rounds)


@contextlib.contextmanager
def _lookups(config: BenchConfig, load: _Load, is_busy: bool) -> Iterator[Round]:
    """Yield a round that times the load's calls on a full node, with or without the writer."""
    keys = [f"kept-{number}" for number in range(_LOOKUP_KEYS)]
    rising_counters = ["evictions", "disk_written_bytes"] if load.disk_size else ["evictions"]
    with (
        systems.connected_node(config, load.memory, load.disk_size) as store,
        systems.start_clients(
            "tiffin_client:Tiffin", address=store.address, copy_threads=1
        ) as writer,
    ):
        store.put_many(keys, [metadata.VALUE] * len(keys), pin=tiffin.Pin.HARD)
        KIB_64.prepare(load.buffer_bytes, writer)
        writer.run("fill", 0)
        while store.stats()["evictions"] == 0:
            writer.run(load.step, 0.1)

        def percentile(call: str) -> float:
            before = store.stats()
            if is_busy:
                writer.start(load.step, load.seconds + _MARGIN_SECONDS)
            time.sleep(_MARGIN_SECONDS / 2)
            result = _p99_microseconds(partial(_CALLS[call], store), keys, load)
            if is_busy:
                writer.finish()
            store.flush()
            for counter in rising_counters if is_busy else ():
                require(store.stats()[counter] > before[counter], f"the node had no {counter}")
            return result

        store.flush()
        yield lambda: list(map(percentile, load.calls))


def _p99_microseconds(call: Callable[[str], Any], keys: list[str], load: _Load) -> float:
    times: list[float] = []
    until = time.monotonic() + load.seconds
    while len(times) < 2 or time.monotonic() < until:
        key = random.choice(keys)
        started = time.perf_counter()
        found = call(key)
        times.append(time.perf_counter() - started)
        if isinstance(found, tiffin.Lease):
            with found as lease:
                found = all(lease.held)
        require(found, "a lookup missed")
        if load.pause_seconds:
            time.sleep(load.pause_seconds)
    return statistics.quantiles(times, n=100, method="inclusive")[-1] * 1e6
