"""Starts each peer's servers and clients, with the settings that make it fastest."""

import contextlib
import ctypes
import fcntl
import functools
import os
import socket
import struct
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import tiffin
from tiffin.bench.compare.clients.work import MIB
from tiffin.bench.compare.processes import Program, Team, scratch
from tiffin.bench.compare.systems import CORES, HUGE_PAGES, pool_bytes, threads_for
from tiffin.bench.node import free_port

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


@functools.cache
def leave_the_network() -> None:
    """Give this process and its children a network of their own, which has only a loopback.

    Two of Mooncake's ports listen on every address, whatever it is told. Call before any thread.
    """
    new_network, new_user, set_flags, is_up = 0x40000000, 0x10000000, 0x8914, 1
    libc, user, group = ctypes.CDLL(None, use_errno=True), os.geteuid(), os.getegid()
    if libc.unshare(new_network) != 0:
        if libc.unshare(new_user | new_network) != 0:
            raise tiffin.Unavailable(
                f"cannot make a private network ({os.strerror(ctypes.get_errno())}), and Mooncake "
                "would listen on every address; run as root, or allow user namespaces"
            )
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    with socket.socket() as control:
        fcntl.ioctl(control, set_flags, struct.pack("16sH22x", b"lo", is_up))


@contextlib.contextmanager
def serving(command: Sequence[object], port_flag: str, **environment: str) -> Iterator[int]:
    """Yield the port of a server, once it listens. `port_flag` is how it is told."""
    port = free_port()
    with Program([*command, port_flag, port], environment) as program:
        program.await_port(port)
        yield port


def _peer_team(
    python: Path, client: str, count: int, environment: dict[str, str], **settings: Any
) -> Team:
    environment = {**environment, "PYTHONPATH": str(Path(__file__).parent)}
    return Team(python, f"peer_clients:{client}", count, environment, **settings)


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
        route: dict[str, Any] = {"master": master, "segment": pool_bytes(size) * (pool == "own")}
        if pool != "own":
            command = [environment / "bin/mooncake_client", "--host=127.0.0.1"]
            command += [f"--master_server_address={master}", "--metadata_server=P2PHANDSHAKE"]
            command += [f"--global_segment_size={pool_bytes(size)}", f"--threads={CORES}"]
            port = stack.enter_context(serving(command, "--port", **_MOONCAKE))
            if pool == "shared":
                route = {"service": f"127.0.0.1:{port}"}
        python = environment / "bin/python3"
        with _peer_team(
            python, "Mooncake", clients, _MOONCAKE, size=size // clients, **route
        ) as team:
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
                team = _peer_team(
                    python, "LmcacheConnector", clients, _LMCACHE, workers=workers, port=port
                )
            else:
                team = _peer_team(python, "Redis", clients, HUGE_PAGES, path=path)
            with team:
                yield team


@contextlib.contextmanager
def lmcache_server(
    environment: Path, size: int, clients: int, mode: Literal["engine_driven", "lmcache_driven"]
) -> Iterator[Team]:
    """The mode says which process copies: the client, or the server."""
    command = [environment / "bin/lmcache", "server", "--host", "127.0.0.1"]
    command += ["--http-host", "127.0.0.1", "--http-port", str(free_port())]
    command += ["--l1-size-gb", str(pool_bytes(size) / (1 << 30)), "--no-l1-use-lazy"]
    command += ["--eviction-policy", "LRU", "--disable-observability"]
    command += ["--max-workers", str(min(clients, CORES)), "--supported-transfer-mode", mode]
    if mode == "engine_driven":
        command += ["--shm-name", f"peersbench{os.getpid()}"]
    settings = {**_LMCACHE, "OMP_NUM_THREADS": str(threads_for(clients))}
    with (
        serving(command, "--port", **settings) as port,
        _peer_team(
            environment / "bin/python3",
            "LmcacheServer",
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
        _peer_team(python, "LmcacheConnector", 1, _LMCACHE, workers=16, folder=str(folder)) as team,
    ):
        yield team
