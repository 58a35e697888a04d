"""Defines the rows that measure a cost rather than a throughput.

They cover single calls, the prefix match of a long prompt, and a busy, a large and an idle node.
"""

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
from tiffin.bench.compare.processes import ClientGroup, scratch
from tiffin.bench.compare.results import BASELINE, TIFFIN, Experiment, Row, Target
from tiffin.bench.compare.rounds import RoundRunner, SystemFactory
from tiffin.bench.compare.systems import BenchConfig
from tiffin.bench.compare.transfers import KIB_4, KIB_64
from tiffin.bench.figures import require
from tiffin.bench.node import running_cluster, running_node

Round = Callable[[], Sequence[float]]  # Runs one round, and returns a sample for each row.
_SCALE = 10
_MARGIN_SECONDS = 0.1  # The load starts before the lookups, and ends after them.
_LOOKUP_KEYS = 10_000
_NODE_BYTES = 64 * MIB


def experiments(config: BenchConfig) -> list[Experiment]:
    return [
        _single_calls(config),
        _prefix_match(config),
        _busy_node(config),
        _large_node(config),
        *_idle_nodes(config),
    ]


def _experiment(
    config: BenchConfig, rows: list[Row], factories: Mapping[str, SystemFactory[Round]]
) -> Experiment:
    def run() -> None:
        with RoundRunner(factories, config.rounds) as runner:
            runner.measure(rows, lambda run_round, _: run_round())

    return Experiment(rows, run)


def _single_calls(config: BenchConfig) -> Experiment:
    size = config.working_set

    @contextlib.contextmanager
    def single_call_round(start: SystemFactory[ClientGroup]) -> Iterator[Round]:
        with start() as group:
            KIB_4.prepare(size, group)
            group.run("fill", 0)
            group.run("put")
            steps = ("exists", "get")
            yield lambda: [group.call("time_single_calls", step, config.seconds) for step in steps]

    groups: dict[str, SystemFactory[ClientGroup]] = {
        TIFFIN: partial(systems.tiffin_local, config, size, 1)
    }
    groups |= config.peers.single_calls(size)
    targets = [Target(("Mooncake", "Redis"), 30)]
    rows = [Row("one exists", "µs", targets), Row("one get, 4 KiB", "µs", targets)]
    return _experiment(
        config, rows, {name: partial(single_call_round, start) for name, start in groups.items()}
    )


def _prefix_match(config: BenchConfig) -> Experiment:
    row = Row("match of 128K tokens", "ms", [Target((BASELINE,), under=1.5)])
    factories: dict[str, SystemFactory[Round]] = {
        TIFFIN: partial(prefix_match.match_in_a_store, config.program),
        BASELINE: prefix_match.hashing_alone,
    }
    return _experiment(config, [row], factories)


def _busy_node(config: BenchConfig) -> Experiment:
    targets = [Target((BASELINE,), under=3)]
    rows = [Row(f"p99 of {call}, busy against idle", "µs", targets) for call in ("exists", "lease")]
    factories = {
        TIFFIN: partial(_lookups, config, True),
        BASELINE: partial(_lookups, config, False),
    }
    return _experiment(config, rows, factories)


@contextlib.contextmanager
def _node_with_a_disk(config: BenchConfig) -> Iterator[tiffin.Store]:
    with scratch(config.disk) as folder:
        flags = ("--disk", str(folder), "--disk-size", str(2 * _NODE_BYTES))
        with (
            running_node(config.program, _NODE_BYTES, *flags) as node,
            tiffin.connect(node.address, timeout=60) as store,
        ):
            yield store


@contextlib.contextmanager
def _lookups(config: BenchConfig, busy: bool) -> Iterator[Round]:
    """Yield a round that measures the p99 latency of `exists` and `lease`.

    If `busy`, another process meanwhile puts as fast as it can, with the node's memory and disk
    full.
    """
    keys = [f"kept-{number}" for number in range(_LOOKUP_KEYS)]
    with (
        _node_with_a_disk(config) as store,
        systems.start_clients(
            "tiffin_client:Tiffin", address=store.address, copy_threads=1
        ) as writer,
    ):
        store.put_many(keys, [metadata.VALUE] * len(keys), pin=tiffin.Pin.HARD)
        KIB_64.prepare(_NODE_BYTES // 8, writer)
        writer.run("fill", 0)
        while store.stats()["evictions"] == 0:
            writer.run("churn", 0.1)

        def percentile(call: Callable[[str], Any]) -> float:
            before = store.stats()
            if busy:
                writer.start("churn", config.seconds + _MARGIN_SECONDS)
            time.sleep(_MARGIN_SECONDS / 2)
            result = _p99_microseconds(call, keys, config.seconds)
            if busy:
                writer.finish()
            store.flush()
            for counter in ("evictions", "disk_written_bytes") if busy else ():
                require(store.stats()[counter] > before[counter], f"the node had no {counter}")
            return result

        store.flush()
        yield lambda: [percentile(store.exists), percentile(lambda key: store.lease([key]))]


def _p99_microseconds(call: Callable[[str], Any], keys: list[str], seconds: float) -> float:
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


def _large_node(config: BenchConfig) -> Experiment:
    sizes = f"{_SCALE}× the objects"
    per_call = [Target((BASELINE,), under=1.5)]
    rows = [Row(f"one {call}, {sizes}", "µs", per_call) for call in ("exists", "get", "put")]
    rows.append(Row(f"memory for each, {sizes}", "B", [Target((BASELINE,), under=1.1)]))
    factories = {
        TIFFIN: partial(_calls_on_filled_node, config, _SCALE * config.objects),
        BASELINE: partial(_calls_on_filled_node, config, config.objects),
    }
    return _experiment(config, rows, factories)


@contextlib.contextmanager
def _calls_on_filled_node(config: BenchConfig, objects: int) -> Iterator[Round]:
    with metadata.filled_node(config.program, objects) as (store, bytes_each):

        def microseconds(call: Callable[[bytes], object], expected: object) -> float:
            elapsed, calls = 0.0, 0
            while elapsed < config.seconds / 2:
                keys = list(map(metadata.key_of, random.choices(range(objects), k=1000)))
                started = time.perf_counter()
                results = list(map(call, keys))
                elapsed, calls = elapsed + time.perf_counter() - started, calls + len(keys)
                require(results == [expected] * len(keys), "a call gave a wrong result")
            return elapsed / calls * 1e6

        yield lambda: [
            microseconds(store.exists, True),
            microseconds(store.get, metadata.VALUE),
            microseconds(lambda key: store.put(key, metadata.VALUE, overwrite=True), True),
            bytes_each,
        ]


@contextlib.contextmanager
def _node_in_a_cluster(config: BenchConfig) -> Iterator[tiffin.Store]:
    with (
        running_cluster(config.program, *[_NODE_BYTES] * 3) as nodes,
        tiffin.connect(nodes[0].address) as store,
    ):
        yield store


def _idle_nodes(config: BenchConfig) -> list[Experiment]:
    @contextlib.contextmanager
    def idle_round(start: SystemFactory[tiffin.Store]) -> Iterator[Round]:
        with start() as store:
            keys = list(map(metadata.key_of, range(_LOOKUP_KEYS)))
            store.put_many(keys, [metadata.VALUE] * len(keys))
            store.flush()
            yield partial(_percent_of_a_core, store.stats()["pid"], 4 * config.seconds)

    nodes = {"with a disk": _node_with_a_disk, "in a cluster": _node_in_a_cluster}
    return [
        _experiment(
            config,
            [Row(f"idle node, {kind}", "% of a core", [Target((), under=1)])],
            {TIFFIN: partial(idle_round, partial(start, config))},
        )
        for kind, start in nodes.items()
    ]


def _percent_of_a_core(pid: int, seconds: float) -> list[float]:
    clock = ctypes.c_int()
    require(libc.clock_getcpuclockid(pid, ctypes.byref(clock)) == 0, "the node has exited")
    before = time.clock_gettime(clock.value)
    time.sleep(seconds)
    return [(time.clock_gettime(clock.value) - before) / seconds * 100]
