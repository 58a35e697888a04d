"""A cluster on loopback: beside a plain socket and a lone node, and while it loses a node."""

import contextlib
import os
import shutil
import socket
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator

import tiffin
from tiffin import _native
from tiffin.bench.bandwidth import BATCH_BYTES, MIB, REQUEST_BYTES, Memory, PagedKv, Values
from tiffin.bench.figures import Figure, require, summarise
from tiffin.bench.node import NodeProcess, running_node
from tiffin.bench.plain_socket import plain_reader

_REST_SECONDS = 0.2  # For the homes to drop the records of the pass before.
_SIMULATED_NODES = 1000
_SIMULATED_KEYS = 10_000_000
_REPLICATED_OBJECTS = 1000
_REPAIR_SECONDS = 120


def _free_url() -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"http://127.0.0.1:{probe.getsockname()[1]}"


@contextlib.contextmanager
def _running_cluster(program: str, *memories: int) -> Iterator[list[NodeProcess]]:
    if shutil.which("etcd") is None:
        raise tiffin.Unavailable("the cluster benchmark needs etcd; install Debian's etcd-server")
    url, peer = _free_url(), _free_url()
    with contextlib.ExitStack() as stack:
        command = [
            "etcd",
            f"--data-dir={stack.enter_context(tempfile.TemporaryDirectory())}",
            f"--listen-client-urls={url}",
            f"--advertise-client-urls={url}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
        ]
        etcd = stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL))
        stack.callback(etcd.kill)
        yield [stack.enter_context(running_node(program, size, "--etcd", url)) for size in memories]


def measure(program: str, working_set: int, rounds: int) -> list[Figure]:
    size = working_set // REQUEST_BYTES * REQUEST_BYTES
    if size == 0:
        raise tiffin.InvalidArgument("the working set is too small; give at least 64MiB")
    memory, room = Memory(size), size + size // 8
    with (
        running_node(program, room) as lone_node,
        _running_cluster(program, room, BATCH_BYTES, BATCH_BYTES) as nodes,
        tiffin.connect(lone_node.address) as lone,
        tiffin.connect(nodes[0].address) as holder,
    ):
        figures = []
        for label, workload in _workloads(memory).items():
            figures += _measure_puts(label, workload, size, (lone, holder), rounds)
        for streams in (1, 2):
            with tiffin.connect(nodes[1].address, streams=streams) as reader:
                figures += _measure_gets(memory, holder, reader, streams, rounds)
        with tiffin.connect(nodes[1].address) as reader:
            return figures + _single_calls(lone, holder, reader)


def _workloads(memory: Memory) -> dict[str, Values | PagedKv]:
    return {
        "1 MiB": Values(memory),
        "64 KiB": Values(memory, 64 << 10),
        "paged KV": PagedKv(memory),
    }


def _speed(size: int, work: Callable[..., None], *arguments: object) -> float:
    time.sleep(_REST_SECONDS)
    started = time.perf_counter()
    work(*arguments)
    return size / (time.perf_counter() - started) / 1e9


def _measure_puts(
    label: str,
    workload: Values | PagedKv,
    size: int,
    stores: tuple[tiffin.Store, tiffin.Store],
    rounds: int,
) -> list[Figure]:
    speeds: tuple[list[float], list[float]] = [], []
    for _ in range(rounds + 1):
        for store, samples in zip(stores, speeds, strict=True):
            samples.append(_speed(size, workload.write, store))
            store.invalidate()
    # The first round maps the arenas into this process.
    alone, pooled = (samples[1:] for samples in speeds)
    return [
        summarise(f"put on a lone node, {label}", "GB/s", alone),
        summarise(f"put in a cluster, {label}", "GB/s", pooled, alone),
    ]


def _measure_gets(
    memory: Memory, holder: tiffin.Store, reader: tiffin.Store, streams: int, rounds: int
) -> list[Figure]:
    workloads = {**_workloads(memory), "1 MiB, one call": Values(memory, MIB, memory.size)}
    plain: dict[str, list[float]] = defaultdict(list)
    ours: dict[str, list[float]] = defaultdict(list)

    def read(work: Callable[..., None], *arguments: object) -> float:
        memory.clear_target()
        speed = _speed(memory.size, work, *arguments)
        memory.verify()
        return speed

    with plain_reader(memory, streams) as read_plainly:
        for number in range(rounds):
            for label, workload in workloads.items():
                # A new namespace each time, so that no block counts as hot.
                space = f"{streams}-{number}-{label}"
                workload.write(holder.namespace(space))
                plain[label].append(read(read_plainly))
                ours[label].append(read(workload.read, reader.namespace(space)))
                holder.namespace(space).invalidate()
    all_plain = [speed for samples in plain.values() for speed in samples]
    return [
        summarise(f"plain socket, {streams} stream(s)", "GB/s", all_plain),
        *(summarise(f"  remote get, {label}", "GB/s", ours[label], plain[label]) for label in ours),
    ]


def _microseconds(call: Callable[[str], object], key: str) -> float:
    started = time.perf_counter()
    require(bool(call(key)), "a call missed")
    return (time.perf_counter() - started) * 1e6


def _single_calls(lone: tiffin.Store, holder: tiffin.Store, reader: tiffin.Store) -> list[Figure]:
    keys, value = [f"single-{number}" for number in range(2000)], os.urandom(4096)
    calls: dict[str, Callable[[str], object]] = {
        "one put on a lone node, 4 KiB": lambda key: lone.put(key, value),
        "one put in a cluster, 4 KiB": lambda key: holder.put(key, value),
        "one local get in a cluster, 4 KiB": lambda key: holder.get(key) == value,
        "one remote get, 4 KiB": lambda key: reader.get(key) == value,
    }
    return [
        summarise(name, "us", [_microseconds(call, key) for key in keys])
        for name, call in calls.items()
    ]


def measure_loss(program: str, objects: int) -> list[Figure]:
    """Kill the node that has `objects` keys and some replicas, while one reads from another."""
    keys, value = [f"kept-{number}" for number in range(_REPLICATED_OBJECTS)], os.urandom(64 << 10)
    room = 64 * objects + 256 * MIB
    with (
        _running_cluster(program, room, room, room) as nodes,
        tiffin.connect(nodes[0].address) as holder,
        tiffin.connect(nodes[1].address) as reader,
        tiffin.connect(nodes[2].address, timeout=60) as victim,
    ):
        for start in range(0, objects, 1 << 16):
            lost = [b"lost-%d" % number for number in range(start, min(start + (1 << 16), objects))]
            require(all(victim.put_many(lost, [b"v"] * len(lost))), "a put stored nothing")
        holder.put_many(keys, [value[:4096]] * len(keys))
        copies = victim.namespace("copies")
        for key in keys:
            copies.put(key, value, pin=tiffin.Pin.HARD, replicas=2)

        def read_until(is_over: Callable[[], bool]) -> float:
            times: list[float] = []
            while not times or not is_over():
                times += [_microseconds(reader.get, key) for key in keys[:200]]
            return statistics.quantiles(times, n=100)[-1]

        def is_repaired() -> bool:
            require(time.monotonic() < killed + _REPAIR_SECONDS, "the copies did not return")
            return all(one.stats()["hard_pinned_objects"] == len(keys) for one in (holder, reader))

        killed = time.monotonic() + 3
        calm = read_until(lambda: time.monotonic() > killed)
        nodes[2].kill()
        killed = time.monotonic()
        troubled = read_until(is_repaired)
        repaired = time.monotonic() - killed
        require(len(reader.nodes()) == 2, "a healthy node was expelled")
    return [
        summarise("remote get p99, 4 KiB", "us", [calm]),
        summarise("the same, from a kill to the repair", "us", [troubled], [calm]),
        summarise("from a kill to the repair", "s", [repaired]),
    ]


def measure_placement() -> list[Figure]:
    busiest, moved, seconds = _native.simulate_placement(_SIMULATED_NODES, _SIMULATED_KEYS)
    return [
        summarise("1,000 nodes: the busiest home", "x mean", [busiest]),
        summarise("1,000 nodes: records that a join moves", "/ N", [moved * _SIMULATED_NODES]),
        summarise("1,000 nodes: from a key to its homes", "ns", [seconds * 1e9]),
    ]
