"""The settings of a run, and the servers and clients that Tiffin's cells are measured with."""

import contextlib
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tiffin.bench.compare.clients.work import MIB
from tiffin.bench.compare.processes import Team, scratch
from tiffin.bench.compare.results import Trial
from tiffin.bench.compare.rounds import Starter
from tiffin.bench.node import running_cluster, running_node

CORES = len(os.sched_getaffinity(0))
# Tiffin's arena is on huge pages, so the peers' heaps are too.
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


class Peers:
    """Other systems to measure on the same work. This base class adds none.

    Each method returns the systems for one group of rows, by their names in the results.
    """

    def local(self, size: int, clients: int) -> dict[str, Starter[Team]]:
        return {}

    def disk(self, folder: Path) -> dict[str, Starter[Team]]:
        return {}

    def remote(self, size: int) -> dict[str, Starter[Team]]:
        return {}

    def single_calls(self, size: int) -> dict[str, Starter[Team]]:
        return {}

    def further_trials(self, bench: "Bench") -> list[Trial]:
        return []


@dataclass(frozen=True)
class Bench:
    """The settings of one run."""

    program: str
    working_set: int
    rounds: int
    objects: int
    disk: Path
    rows: tuple[str, ...] = ()
    peers: Peers = Peers()  # noqa: RUF009 - it has no state

    def wants(self, work: str) -> bool:
        return not self.rows or any(text in work for text in self.rows)

    @property
    def seconds(self) -> float:
        """How long a round of single calls takes."""
        return min(0.5, self.working_set / (1 << 31))


def threads_for(clients: int) -> int:
    """For each client: all cores are used, up to Tiffin's default of 8 threads."""
    return min(8, max(1, CORES // clients))


def pool_bytes(size: int) -> int:
    """Return a memory size at which no system evicts any of `size` bytes."""
    return size * 3 // 2


def own_team(kind: str, clients: int = 1, **settings: Any) -> Team:
    return Team(sys.executable, f"clients.{kind}", clients, {}, **settings)


@contextlib.contextmanager
def tiffin_local(bench: Bench, size: int, clients: int) -> Iterator[Team]:
    with (
        running_node(bench.program, pool_bytes(size)) as node,
        own_team(
            "ours:Tiffin", clients, address=node.address, copy_threads=threads_for(clients)
        ) as team,
    ):
        yield team


@contextlib.contextmanager
def tiffin_on_disk(bench: Bench, size: int) -> Iterator[Team]:
    with scratch(bench.disk) as folder:
        flags = ("--disk", str(folder), "--disk-size", str(size + size // 8))
        with (
            running_node(bench.program, max(size // 4, 64 * MIB), *flags) as node,
            own_team("ours:Tiffin", address=node.address, on_disk=True) as team,
        ):
            yield team


@contextlib.contextmanager
def tiffin_remote(bench: Bench, size: int, streams: int) -> Iterator[Team]:
    with (
        running_cluster(bench.program, pool_bytes(size), 32 * MIB) as (holder, other),
        own_team(
            "ours:Tiffin", address=holder.address, reader=other.address, streams=streams
        ) as team,
    ):
        yield team
