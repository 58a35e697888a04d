"""How each system is set up: its servers, its settings and its clients."""

import contextlib
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from tiffin.bench.compare.clients.work import MIB
from tiffin.bench.compare.processes import Team, leave_the_network, scratch, serving
from tiffin.bench.node import free_port, running_cluster, running_node

CORES = len(os.sched_getaffinity(0))
# Tiffin's arena is on huge pages, so the peers' heaps are too.
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
_MOONCAKE = {
    **HUGE_PAGES,
    "MC_TCP_BIND_ADDRESS": "127.0.0.1",
    "MC_TCP_ENABLE_CONNECTION_POOL": "1",
    "MC_TCP_SLICE_SIZE": str(MIB),
    # A paged request has 4,096 pieces, which its default queues refuse.
    "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "8192",
    "MC_STORE_MEMCPY": "1",
    "MC_STORE_CLIENT_METRIC": "0",
}
_LMCACHE = {
    **HUGE_PAGES,
    "DO_NOT_TRACK": "1",
    "LMCACHE_TRACK_USAGE": "false",
    "LMCACHE_LOG_LEVEL": "WARNING",
}


@dataclass(frozen=True)
class Bench:
    """What the command line asked for. A peer is its virtual environment, or None."""

    program: str
    working_set: int
    rounds: int
    objects: int
    disk: Path
    rows: tuple[str, ...] = ()
    mooncake: Path | None = None
    lmcache: Path | None = None
    redis: Path | None = None

    def wants(self, work: str) -> bool:
        return not self.rows or any(text in work for text in self.rows)

    @property
    def seconds(self) -> float:
        """How long a round of single calls takes."""
        return min(0.5, self.working_set / (1 << 31))


def threads_for(clients: int) -> int:
    """For each client: all cores are used, up to Tiffin's default of 8 threads."""
    return min(8, max(1, CORES // clients))


def _room(size: int) -> int:
    """A pool in which no system starts to evict."""
    return size * 3 // 2


def own_team(kind: str, clients: int = 1, **settings: Any) -> Team:
    return Team(sys.executable, kind, clients, {}, **settings)


@contextlib.contextmanager
def tiffin_local(bench: Bench, size: int, clients: int) -> Iterator[Team]:
    with (
        running_node(bench.program, _room(size)) as node,
        own_team(
            "tiffin", clients, address=node.address, copy_threads=threads_for(clients)
        ) as team,
    ):
        yield team


@contextlib.contextmanager
def tiffin_on_disk(bench: Bench, size: int) -> Iterator[Team]:
    with scratch(bench.disk) as folder:
        flags = ("--disk", str(folder), "--disk-size", str(size + size // 8))
        with (
            running_node(bench.program, max(size // 4, 64 * MIB), *flags) as node,
            own_team("tiffin", address=node.address, on_disk=True) as team,
        ):
            yield team


@contextlib.contextmanager
def tiffin_remote(bench: Bench, size: int, streams: int) -> Iterator[Team]:
    with (
        running_cluster(bench.program, _room(size), 32 * MIB) as (holder, other),
        own_team("tiffin", address=holder.address, reader=other.address, streams=streams) as team,
    ):
        yield team


@contextlib.contextmanager
def mooncake(
    environment: Path, size: int, clients: int, pool: Literal["own", "shared", "tcp"]
) -> Iterator[Team]:
    """The pool is the client's own, or a service's that it reaches by shared memory or TCP."""
    if environment != Path(sys.prefix):
        leave_the_network()
    with contextlib.ExitStack() as stack:
        command = [environment / "bin/mooncake_master", "--rpc_address=127.0.0.1"]
        command += ["--metrics_host=127.0.0.1", f"--metrics_port={free_port()}"]
        master = f"127.0.0.1:{stack.enter_context(serving(command, '--port'))}"
        route: dict[str, Any] = {"master": master, "segment": _room(size) * (pool == "own")}
        if pool != "own":
            command = [environment / "bin/mooncake_client", "--host=127.0.0.1"]
            command += [f"--master_server_address={master}", "--metadata_server=P2PHANDSHAKE"]
            command += [f"--global_segment_size={_room(size)}", f"--threads={CORES}"]
            port = stack.enter_context(serving(command, "--port", **_MOONCAKE))
            if pool == "shared":
                route = {"service": f"127.0.0.1:{port}"}
        python = environment / "bin/python3"
        with Team(python, "mooncake", clients, _MOONCAKE, size=size // clients, **route) as team:
            yield team


@contextlib.contextmanager
def redis(environment: Path, clients: int, native: bool) -> Iterator[Team]:
    """Through redis-py, or with `native` through LMCache's C++ client, which has only TCP."""
    python = environment / "bin/python3"
    with scratch() as folder:
        path = f"{folder}/socket"
        command = ["redis-server", "--bind", "127.0.0.1", "--unixsocket", path, "--dir", folder]
        command += ["--save", "", "--appendonly", "no", "--disable-thp", "no"]
        command += ["--io-threads", str(min(8, max(1, CORES // 2))), "--io-threads-do-reads", "yes"]
        # It then keeps freed memory, as the other pools do.
        allocator = "dirty_decay_ms:-1,oversize_threshold:0,thp:always"
        with serving(command, "--port", MALLOC_CONF=allocator) as port:
            if native:
                workers = 2 * threads_for(clients)
                team = Team(python, "connector", clients, _LMCACHE, workers=workers, port=port)
            else:
                team = Team(python, "redis", clients, HUGE_PAGES, path=path)
            with team:
                yield team


@contextlib.contextmanager
def lmcache_server(
    environment: Path, size: int, clients: int, mode: Literal["engine_driven", "lmcache_driven"]
) -> Iterator[Team]:
    """The mode says which process copies: the client, or the server."""
    command = [environment / "bin/lmcache", "server", "--host", "127.0.0.1"]
    command += ["--http-host", "127.0.0.1", "--http-port", str(free_port())]
    command += ["--l1-size-gb", str(_room(size) / (1 << 30)), "--no-l1-use-lazy"]
    command += ["--eviction-policy", "LRU", "--disable-observability"]
    command += ["--max-workers", str(min(clients, CORES)), "--supported-transfer-mode", mode]
    if mode == "engine_driven":
        command += ["--shm-name", f"peersbench{os.getpid()}"]
    settings = {**_LMCACHE, "OMP_NUM_THREADS": str(threads_for(clients))}
    with (
        serving(command, "--port", **settings) as port,
        Team(
            environment / "bin/python3",
            "lmcache",
            clients,
            settings,
            url=f"tcp://127.0.0.1:{port}",
            mode=mode,
        ) as team,
    ):
        yield team


@contextlib.contextmanager
def lmcache_files(environment: Path, disk: Path) -> Iterator[Team]:
    python = environment / "bin/python3"
    with (
        scratch(disk) as folder,
        Team(python, "connector", 1, _LMCACHE, workers=16, folder=str(folder)) as team,
    ):
        yield team
