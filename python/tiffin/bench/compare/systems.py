"""Defines the settings of a run, and starts the servers and clients that measure Tiffin."""

import contextlib
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tiffin
from tiffin.bench.compare.clients.work import MIB
from tiffin.bench.compare.processes import ClientGroup, scratch
from tiffin.bench.compare.results import Experiment
from tiffin.bench.compare.rounds import SystemFactory
from tiffin.bench.node import running_cluster, running_node

CORES = len(os.sched_getaffinity(0))
# Tiffin's arena is on huge pages, so the peers' heaps are too.
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


class Peers:
    """Other systems to measure on the same work. This base class adds none.

    Each method returns the systems for one group of rows, by their names in the results.
    """

    def local(self, size: int, clients: int) -> dict[str, SystemFactory[ClientGroup]]:
        return {}

    def disk(self, folder: Path) -> dict[str, SystemFactory[ClientGroup]]:
        return {}

    def remote(self, size: int) -> dict[str, SystemFactory[ClientGroup]]:
        return {}

    def single_calls(self, size: int) -> dict[str, SystemFactory[ClientGroup]]:
        return {}

    def extra_experiments(self, config: "BenchConfig") -> list[Experiment]:
        return []


@dataclass(frozen=True)
class BenchConfig:
    """The settings of one run."""

    program: str
    working_set: int
    rounds: int
    objects: int
    disk: Path
    rows: tuple[str, ...] = ()
    peers: Peers = Peers()  # noqa: RUF009 - it has no state

    def selects(self, work: str) -> bool:
        return not self.rows or any(text in work for text in self.rows)

    @property
    def seconds(self) -> float:
        """The duration of one round of single calls."""
        return min(0.5, self.working_set / (1 << 31))


def threads_for(clients: int) -> int:
    """Return the threads per client that use all cores, up to Tiffin's default of 8."""
    return min(8, max(1, CORES // clients))


def store_bytes(size: int) -> int:
    """Return a memory size at which no system evicts any of `size` bytes."""
    return size * 3 // 2


def start_clients(kind: str, clients: int = 1, **settings: Any) -> ClientGroup:
    """Start clients in this Python environment. `kind` is MODULE:CLASS under `clients`."""
    return ClientGroup(sys.executable, f"clients.{kind}", clients, {}, **settings)


@contextlib.contextmanager
def connected_node(config: BenchConfig, memory: int, disk_size: int = 0) -> Iterator[tiffin.Store]:
    """Yield a client in this process of a new node, which has a disk unless `disk_size` is 0."""
    with scratch(config.disk) as folder:
        flags = ("--disk", str(folder), "--disk-size", str(disk_size)) if disk_size else ()
        with (
            running_node(config.program, memory, *flags) as node,
            tiffin.connect(node.address, timeout=120) as store,
        ):
            yield store


@contextlib.contextmanager
def tiffin_local(config: BenchConfig, size: int, clients: int) -> Iterator[ClientGroup]:
    with (
        running_node(config.program, store_bytes(size)) as node,
        start_clients(
            "tiffin_client:Tiffin", clients, address=node.address, copy_threads=threads_for(clients)
        ) as group,
    ):
        yield group


@contextlib.contextmanager
def tiffin_member(config: BenchConfig, size: int) -> Iterator[ClientGroup]:
    """Yield the client of `tiffin_local`, on one member of a cluster of three."""
    with (
        running_cluster(config.program, store_bytes(size), 32 * MIB, 32 * MIB) as nodes,
        start_clients(
            "tiffin_client:Tiffin", address=nodes[0].address, copy_threads=threads_for(1)
        ) as group,
    ):
        yield group


@contextlib.contextmanager
def tiffin_on_disk(config: BenchConfig, size: int) -> Iterator[ClientGroup]:
    with scratch(config.disk) as folder:
        flags = ("--disk", str(folder), "--disk-size", str(size + size // 8))
        with (
            running_node(config.program, max(size // 4, 64 * MIB), *flags) as node,
            start_clients("tiffin_client:Tiffin", address=node.address, on_disk=True) as group,
        ):
            yield group


@contextlib.contextmanager
def tiffin_remote(config: BenchConfig, size: int, streams: int) -> Iterator[ClientGroup]:
    with (
        running_cluster(config.program, store_bytes(size), 32 * MIB) as (owner, other),
        start_clients(
            "tiffin_client:Tiffin", address=owner.address, reader=other.address, streams=streams
        ) as group,
    ):
        yield group
