"""Times single calls in a loopback cluster, and measures recovery from a node's loss."""

import os
import statistics
import time
from collections.abc import Callable

import tiffin
from tiffin.bench.compare.clients.work import MIB
from tiffin.bench.figures import Figure, require, summarise
from tiffin.bench.node import running_cluster, running_node

_REPLICATED_OBJECTS = 1000
_REPAIR_SECONDS = 120


def measure(program: str) -> list[Figure]:
    capacity = 32 * MIB
    with (
        running_node(program, capacity) as standalone_node,
        running_cluster(program, capacity, capacity, capacity) as nodes,
        tiffin.connect(standalone_node.address) as standalone,
        tiffin.connect(nodes[0].address) as owner,
        tiffin.connect(nodes[1].address) as reader,
    ):
        return _single_calls(standalone, owner, reader)


def _microseconds(call: Callable[[str], object], key: str) -> float:
    started = time.perf_counter()
    require(bool(call(key)), "a call missed")
    return (time.perf_counter() - started) * 1e6


def _single_calls(
    standalone: tiffin.Store, owner: tiffin.Store, reader: tiffin.Store
) -> list[Figure]:
    keys, value = [f"single-{number}" for number in range(2000)], os.urandom(4096)
    calls: dict[str, Callable[[str], object]] = {
        "one put on a lone node, 4 KiB": lambda key: standalone.put(key, value),
        "one put in a cluster, 4 KiB": lambda key: owner.put(key, value),
        "one local get in a cluster, 4 KiB": lambda key: owner.get(key) == value,
        "one remote get, 4 KiB": lambda key: reader.get(key) == value,
    }
    return [
        summarise(name, "us", [_microseconds(call, key) for key in keys])
        for name, call in calls.items()
    ]


def measure_loss(program: str, objects: int) -> list[Figure]:
    """Kill a node with `objects` keys and some replicas, while a client reads from another."""
    keys, value = [f"kept-{number}" for number in range(_REPLICATED_OBJECTS)], os.urandom(64 << 10)
    capacity = 64 * objects + 256 * MIB
    with (
        running_cluster(program, capacity, capacity, capacity) as nodes,
        tiffin.connect(nodes[0].address) as owner,
        tiffin.connect(nodes[1].address) as reader,
        tiffin.connect(nodes[2].address, timeout=60) as victim,
    ):
        for start in range(0, objects, 1 << 16):
            lost = [b"lost-%d" % number for number in range(start, min(start + (1 << 16), objects))]
            require(all(victim.put_many(lost, [b"v"] * len(lost))), "a put stored nothing")
        owner.put_many(keys, [value[:4096]] * len(keys))
        copies = victim.namespace("copies")
        for key in keys:
            copies.put(key, value, pin=tiffin.Pin.HARD, replicas=2)

        def read_until(is_over: Callable[[], bool]) -> float:
            times: list[float] = []
            while not times or not is_over():
                times += [_microseconds(reader.get, key) for key in keys[:200]]
            return statistics.quantiles(times, n=100)[-1]

        def is_repaired() -> bool:
            require(time.monotonic() < killed + _REPAIR_SECONDS, "the replicas were not restored")
            return all(one.stats()["hard_pinned_objects"] == len(keys) for one in (owner, reader))

        killed = time.monotonic() + 3
        p99_before = read_until(lambda: time.monotonic() > killed)
        nodes[2].kill()
        killed = time.monotonic()
        p99_during = read_until(is_repaired)
        repaired = time.monotonic() - killed
        require(len(reader.nodes()) == 2, "a healthy node was removed from the membership")
    return [
        summarise("remote get p99, 4 KiB", "us", [p99_before]),
        summarise("the same, from a kill to the repair", "us", [p99_during], [p99_before]),
        summarise("from a kill to the repair", "s", [repaired]),
    ]
