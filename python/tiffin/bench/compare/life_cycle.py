"""Defines the rows that fill, restart and invalidate a node with millions of objects on disk."""

import math
import os
import re
import statistics
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import tiffin
from tiffin.bench.compare.clients.work import BATCH_VALUES, MIB, split
from tiffin.bench.compare.metadata import BATCH, key_of
from tiffin.bench.compare.processes import scratch
from tiffin.bench.compare.results import BASELINE, Experiment, Row, Target
from tiffin.bench.compare.rounds import Pair, paired
from tiffin.bench.compare.systems import BenchConfig
from tiffin.bench.figures import require
from tiffin.bench.node import NodeProcess, await_stats, running_node

_SCALE = 10
_MEMORY_BYTES_EACH = 200
_DISK_BYTES_EACH = 512
_MAX_BASELINE_RUNS = 3
_PROBED_KEYS = 100
_TIMEOUT_SECONDS = 300


class _Costs(NamedTuple):
    put_microseconds: float
    ready_seconds: float
    readable_seconds: float


def experiments(config: BenchConfig) -> list[Experiment]:
    sizes = f"{_SCALE}× the objects on disk"
    rows = [
        Row(f"batched put, {sizes}", "µs", [Target((BASELINE,), under=1.5)]),
        Row(f"restart until ready, {sizes}", "s", []),
        Row(f"restart until readable, {sizes}", "s", [Target((BASELINE,), under=11)]),
        Row("private memory, invalidated against full", "MiB", [Target((BASELINE,), under=0.1)]),
    ]

    def run_rounds() -> Iterator[Sequence[Pair]]:
        """One run of the large node is long enough to average itself. The small one is repeated."""
        small = config.objects // 2
        runs = [_run(config, small)[0] for _ in range(min(config.rounds, _MAX_BASELINE_RUNS))]
        baseline = map(statistics.median, zip(*runs, strict=True))
        costs, full, invalidated = _run(config, _SCALE * small)
        yield [*zip(costs, baseline, strict=True), (invalidated, full)]

    return [paired(rows, run_rounds)]


def _run(config: BenchConfig, objects: int) -> tuple[_Costs, float, float]:
    """Return the costs, and the node's private MiB before and after the invalidation."""
    keys = list(map(key_of, range(objects)))
    memory = max(16 * MIB, _MEMORY_BYTES_EACH * objects)
    with scratch(config.disk) as folder:
        flags = ["--disk", str(folder), "--max-objects", str(objects + BATCH)]
        flags += ["--disk-size", str(max(64 * MIB, _DISK_BYTES_EACH * objects))]
        with running_node(config.program, memory, *flags) as node:
            put_microseconds = _fill(node, keys)
            costs = _Costs(put_microseconds, *_restart(node, folder, keys))
            return costs, *_invalidate(node, keys, settle_seconds=2 * config.seconds)


def _values_of(keys: list[bytes]) -> list[bytes]:
    return [key * 4 for key in keys]


def _fill(node: NodeProcess, keys: list[bytes]) -> float:
    """Return the mean microseconds for a key in the second half of the puts.

    That half shows the cost at the final size, and includes one growth of any table that doubles.
    The batches are built first, so that the node gets no pause to catch up in.
    """
    half = len(keys) // 2
    halves = [
        [(batch, _values_of(batch)) for batch in split(part, BATCH_VALUES)]
        for part in (keys[:-half], keys[-half:])
    ]
    with tiffin.connect(node.address, _TIMEOUT_SECONDS) as store:
        for batches in halves:
            started = time.perf_counter()
            for batch, values in batches:
                require(all(store.put_many(batch, values)), "a put stored nothing")
            seconds = time.perf_counter() - started
        store.flush()
    return seconds / half * 1e6


def _restart(node: NodeProcess, folder: Path, keys: list[bytes]) -> tuple[float, float]:
    """Return the seconds until the node is ready, and until it serves all its objects."""
    node.kill()
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    probed = keys[:: -max(1, len(keys) // _PROBED_KEYS)]
    started = time.perf_counter()
    node.start()
    ready = time.perf_counter()
    with tiffin.connect(node.address, _TIMEOUT_SECONDS) as store:
        await_stats(
            store,
            lambda stats: stats["objects"] == len(keys) and all(store.exists_many(probed)),
            "restore its objects",
        )
        require(store.get_many(probed) == _values_of(probed), "a flushed value was lost")
        return ready - started, time.perf_counter() - started


def _invalidate(node: NodeProcess, keys: list[bytes], settle_seconds: float) -> tuple[float, float]:
    """Return the private MiB with all objects in both tiers, and after their invalidation."""
    with tiffin.connect(node.address, _TIMEOUT_SECONDS) as store:
        for batch in split(keys, BATCH):
            require(store.get_many(batch) == _values_of(batch), "a flushed value was lost")
        pid = store.stats()["pid"]
        full = _private_mib(pid)
        require(store.invalidate() == len(keys), "the invalidation missed some objects")
        await_stats(
            store,
            lambda stats: stats["memory_used_bytes"] + stats["disk_used_bytes"] == 0,
            "free its objects",
        )
        # The node frees in the background, so wait until its memory has stopped shrinking.
        earlier, latest = math.inf, _private_mib(pid)
        while latest < earlier - 1:
            time.sleep(settle_seconds)
            earlier, latest = latest, _private_mib(pid)
    return full, latest


def _private_mib(pid: int) -> float:
    (kib,) = re.findall(r"RssAnon:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(kib) / 1024
