"""The rows that give a cost: single calls, a long prompt, a busy node, a large and an idle one."""

import contextlib
import ctypes
import random
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import tiffin
from tiffin.bench.compare import metadata, prefix_match, systems
from tiffin.bench.compare.clients.work import MIB, libc
from tiffin.bench.compare.processes import Team, scratch
from tiffin.bench.compare.results import BASELINE, OURS, Row, Target, Trial
from tiffin.bench.compare.rounds import Contest, Starter
from tiffin.bench.compare.systems import Bench
from tiffin.bench.compare.transfers import KIB_4, KIB_64
from tiffin.bench.figures import require
from tiffin.bench.node import running_cluster, running_node

Round = Callable[[], Sequence[float]]  # Gives a sample for each row.
_SCALE = 10
_MARGIN_SECONDS = 0.1  # The load starts before the lookups, and ends after them.
_LOOKUP_KEYS = 10_000
_NODE_BYTES = 64 * MIB


def trials(bench: Bench) -> list[Trial]:
    return [_single(bench), _match(bench), _busy(bench), _large(bench), *_idle(bench)]


def _trial(bench: Bench, rows: list[Row], starters: Mapping[str, Starter[Round]]) -> Trial:
    def run() -> None:
        with Contest(starters, bench.rounds) as contest:
            contest.measure(rows, lambda play, _: play())

    return Trial(rows, run)


def _single(bench: Bench) -> Trial:
    size = bench.working_set

    @contextlib.contextmanager
    def calling(start: Starter[Team]) -> Iterator[Round]:
        with start() as team:
            KIB_4.prepare(size, team)
            team.run("fill", 0)
            team.run("put")
            steps = ("exists", "get")
            yield lambda: [team.ask("time_single_calls", step, bench.seconds) for step in steps]

    teams: dict[str, Starter[Team]] = {OURS: partial(systems.tiffin_local, bench, size, 1)}
    teams |= bench.peers.single_calls(size)
    targets = [Target(("Mooncake", "Redis"), 30)]
    rows = [Row("one exists", "µs", targets), Row("one get, 4 KiB", "µs", targets)]
    return _trial(bench, rows, {name: partial(calling, start) for name, start in teams.items()})


def _match(bench: Bench) -> Trial:
    row = Row("match of 128K tokens", "ms", [Target((BASELINE,), under=1.5)])
    starters: dict[str, Starter[Round]] = {
        OURS: partial(prefix_match.match_in_a_store, bench.program),
        BASELINE: prefix_match.hashing_alone,
    }
    return _trial(bench, [row], starters)


def _busy(bench: Bench) -> Trial:
    targets = [Target((BASELINE,), under=3)]
    rows = [Row(f"p99 of {call}, busy against idle", "µs", targets) for call in ("exists", "lease")]
    starters = {OURS: partial(_lookups, bench, True), BASELINE: partial(_lookups, bench, False)}
    return _trial(bench, rows, starters)


@contextlib.contextmanager
def _node_with_a_disk(bench: Bench) -> Iterator[tiffin.Store]:
    with scratch(bench.disk) as folder:
        flags = ("--disk", str(folder), "--disk-size", str(2 * _NODE_BYTES))
        with (
            running_node(bench.program, _NODE_BYTES, *flags) as node,
            tiffin.connect(node.address, timeout=60) as store,
        ):
            yield store


@contextlib.contextmanager
def _lookups(bench: Bench, busy: bool) -> Iterator[Round]:
    """If `busy`, another process puts as fast as it can meanwhile, into a full memory and disk."""
    keys = [f"kept-{number}" for number in range(_LOOKUP_KEYS)]
    with (
        _node_with_a_disk(bench) as store,
        systems.own_team("ours:Tiffin", address=store.address, copy_threads=1) as writer,
    ):
        store.put_many(keys, [metadata.VALUE] * len(keys), pin=tiffin.Pin.HARD)
        KIB_64.prepare(_NODE_BYTES // 8, writer)
        writer.run("fill", 0)
        while store.stats()["evictions"] == 0:
            writer.run("churn", 0.1)

        def percentile(call: Callable[[str], Any]) -> float:
            before = store.stats()
            if busy:
                writer.start("churn", bench.seconds + _MARGIN_SECONDS)
            time.sleep(_MARGIN_SECONDS / 2)
            result = _percentile(call, keys, bench.seconds)
            if busy:
                writer.finish()
            store.flush()
            for counter in ("evictions", "disk_written_bytes") if busy else ():
                require(store.stats()[counter] > before[counter], f"the node had no {counter}")
            return result

        store.flush()
        yield lambda: [percentile(store.exists), percentile(lambda key: store.lease([key]))]


def _percentile(call: Callable[[str], Any], keys: list[str], seconds: float) -> float:
    times: list[float] = []
    until = time.monotonic() + seconds
    while len(times) < 2 or time.monotonic() < until:
        key = random.choice(keys)
        started = time.perf_counter()
        found = call(key)
        times.append(time.perf_counter() - started)
        if isinstance(found, tiffin.Lease):
            with found as lease:
                found = all(lease.held)
        require(found, "a lookup missed")
    return statistics.quantiles(times, n=100, method="inclusive")[-1] * 1e6


def _large(bench: Bench) -> Trial:
    sizes = f"{_SCALE}× the objects"
    per_call = [Target((BASELINE,), under=1.5)]
    rows = [Row(f"one {call}, {sizes}", "µs", per_call) for call in ("exists", "get", "put")]
    rows.append(Row(f"memory for each, {sizes}", "B", [Target((BASELINE,), under=1.1)]))
    starters = {
        OURS: partial(_calls_among, bench, _SCALE * bench.objects),
        BASELINE: partial(_calls_among, bench, bench.objects),
    }
    return _trial(bench, rows, starters)


@contextlib.contextmanager
def _calls_among(bench: Bench, objects: int) -> Iterator[Round]:
    with metadata.filled_node(bench.program, objects) as (store, bytes_each):

        def microseconds(call: Callable[[bytes], object], expected: object) -> float:
            spent, calls = 0.0, 0
            while spent < bench.seconds / 2:
                keys = list(map(metadata.key_of, random.choices(range(objects), k=1000)))
                started = time.perf_counter()
                results = list(map(call, keys))
                spent, calls = spent + time.perf_counter() - started, calls + len(keys)
                require(results == [expected] * len(keys), "a call gave a wrong result")
            return spent / calls * 1e6

        yield lambda: [
            microseconds(store.exists, True),
            microseconds(store.get, metadata.VALUE),
            microseconds(lambda key: store.put(key, metadata.VALUE, overwrite=True), True),
            bytes_each,
        ]


@contextlib.contextmanager
def _member_of_three(bench: Bench) -> Iterator[tiffin.Store]:
    with (
        running_cluster(bench.program, *[_NODE_BYTES] * 3) as nodes,
        tiffin.connect(nodes[0].address) as store,
    ):
        yield store


def _idle(bench: Bench) -> list[Trial]:
    @contextlib.contextmanager
    def resting(start: Starter[tiffin.Store]) -> Iterator[Round]:
        with start() as store:
            keys = list(map(metadata.key_of, range(_LOOKUP_KEYS)))
            store.put_many(keys, [metadata.VALUE] * len(keys))
            store.flush()
            yield partial(_percent_of_a_core, store.stats()["pid"], 4 * bench.seconds)

    nodes = {"with a disk": _node_with_a_disk, "in a cluster": _member_of_three}
    return [
        _trial(
            bench,
            [Row(f"idle node, {kind}", "% of a core", [Target((), under=1)])],
            {OURS: partial(resting, partial(start, bench))},
        )
        for kind, start in nodes.items()
    ]


def _percent_of_a_core(pid: int, seconds: float) -> list[float]:
    clock = ctypes.c_int()
    require(libc.clock_getcpuclockid(pid, ctypes.byref(clock)) == 0, "the node has ended")
    before = time.clock_gettime(clock.value)
    time.sleep(seconds)
    return [(time.clock_gettime(clock.value) - before) / seconds * 100]
