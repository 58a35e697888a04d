"""Defines the rows that measure a cost rather than a throughput.

They cover single calls, the prefix match of a long prompt, and a large and an idle node.
"""

import contextlib
import ctypes
import random
import time
from collections.abc import Callable, Iterator
from functools import partial

import tiffin
from tiffin.bench.compare import metadata, prefix_match, systems
from tiffin.bench.compare.clients.work import MIB, libc
from tiffin.bench.compare.processes import ClientGroup
from tiffin.bench.compare.results import BASELINE, TIFFIN, Experiment, Row, Target
from tiffin.bench.compare.rounds import Round, SystemFactory, interleaved
from tiffin.bench.compare.systems import BenchConfig
from tiffin.bench.compare.transfers import KIB_4
from tiffin.bench.figures import require
from tiffin.bench.node import running_cluster

_SCALE = 10
_IDLE_OBJECTS = 10_000
_NODE_BYTES = 64 * MIB


def experiments(config: BenchConfig) -> list[Experiment]:
    return [
        _single_calls(config),
        _prefix_match(config),
        _large_node(config),
        *_idle_nodes(config),
    ]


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
    factories = {name: partial(single_call_round, start) for name, start in groups.items()}
    return interleaved(rows, factories, config.rounds)


def _prefix_match(config: BenchConfig) -> Experiment:
    row = Row("match of 128K tokens", "ms", [Target((BASELINE,), under=1.5)])
    factories: dict[str, SystemFactory[Round]] = {
        TIFFIN: partial(prefix_match.match_in_a_store, config.program),
        BASELINE: prefix_match.hashing_alone,
    }
    return interleaved([row], factories, config.rounds)


def _large_node(config: BenchConfig) -> Experiment:
    sizes = f"{_SCALE}× the objects"
    per_call = [Target((BASELINE,), under=1.5)]
    rows = [Row(f"one {call}, {sizes}", "µs", per_call) for call in ("exists", "get", "put")]
    rows.append(Row(f"memory for each, {sizes}", "B", [Target((BASELINE,), under=1.1)]))
    factories = {
        TIFFIN: partial(_calls_on_filled_node, config, _SCALE * config.objects),
        BASELINE: partial(_calls_on_filled_node, config, config.objects),
    }
    return interleaved(rows, factories, config.rounds)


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
            keys = list(map(metadata.key_of, range(_IDLE_OBJECTS)))
            store.put_many(keys, [metadata.VALUE] * len(keys))
            store.flush()
            yield partial(_percent_of_a_core, store.stats()["pid"], 4 * config.seconds)

    nodes: dict[str, SystemFactory[tiffin.Store]] = {
        "with a disk": partial(systems.connected_node, config, _NODE_BYTES, 2 * _NODE_BYTES),
        "in a cluster": partial(_node_in_a_cluster, config),
    }
    return [
        interleaved(
            [Row(f"idle node, {kind}", "% of a core", [Target((), under=1)])],
            {TIFFIN: partial(idle_round, start)},
            config.rounds,
        )
        for kind, start in nodes.items()
    ]


def _percent_of_a_core(pid: int, seconds: float) -> list[float]:
    clock = ctypes.c_int()
    require(libc.clock_getcpuclockid(pid, ctypes.byref(clock)) == 0, "the node has exited")
    before = time.clock_gettime(clock.value)
    time.sleep(seconds)
    return [(time.clock_gettime(clock.value) - before) / seconds * 100]
