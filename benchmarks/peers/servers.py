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
from tiffin.bench.compare.processes import ChildProcess, ClientGroup, scratch
from tiffin.bench.compare.systems import CORES, HUGE_PAGES, store_bytes, threads_for
from tiffin.bench.node import free_port

_MOONCAKE = {
    **HUGE_PAGES,
    "MC_TCP_BIND_ADDRESS": "127.0.0.1",
    "MC_TCP_ENABLE_CONNECTION_POOL": "1",
    "MC_TCP_SLICE_SIZE": str(MIB),
    # A paged request has 4,096 pieces, which overflows the default queues.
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
def isolate_network() -> None:
    """Move this process and its children into a network namespace that has only loopback.

    Two of Mooncake's ports listen on every address regardless of its settings. Call this before
    starting any thread.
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
    """Start a server on a free port, given by `port_flag`, and yield the port once it listens."""
    port = free_port()
    with ChildProcess([*command, port_flag, port], environment) as server:
        server.await_port(port)
        yield port


def _start_peer_clients(
    python: Path, client: str, count: int, environment: dict[str, str], **settings: Any
) -> ClientGroup:
    environment = {**environment, "PYTHONPATH": str(Path(__file__).parent)}
    return ClientGroup(python, f"peer_clients:{client}", count, environment, **settings)


@contextlib.contextmanager
def mooncake(
    environment: Path, size: int, clients: int, memory_mode: Literal["own", "shared", "tcp"]
) -> Iterator[ClientGroup]:
    """Yield Mooncake clients.

    `memory_mode` selects where the stored values live: in the client's own memory, or in a service
    that the client reaches by shared memory or TCP.
    """
    if environment != Path(sys.prefix):
        isolate_network()
    with contextlib.ExitStack() as stack:
        command = [environment / "bin/mooncake_master", "--rpc_address=127.0.0.1"]
        command += ["--metrics_host=127.0.0.1", f"--metrics_port={free_port()}"]
        master = f"127.0.0.1:{stack.enter_context(serving(command, '--port'))}"
        route: dict[str, Any] = {
            "master": master,
            "segment": store_bytes(size) * (memory_mode == "own"),
        }
        if memory_mode != "own":
            command = [environment / "bin/mooncake_client", "--host=127.0.0.1"]
            command += [f"--master_server_address={master}", "--metadata_server=P2PHANDSHAKE"]
            command += [f"--global_segment_size={store_bytes(size)}", f"--threads={CORES}"]
            port = stack.enter_context(serving(command, "--port", **_MOONCAKE))
            if memory_mode == "shared":
                route = {"service": f"127.0.0.1:{port}"}
        python = environment / "bin/python3"
        with _start_peer_clients(
            python, "Mooncake", clients, _MOONCAKE, size=size // clients, **route
        ) as group:
            yield group


@contextlib.contextmanager
def redis(environment: Path, clients: int, native: bool) -> Iterator[ClientGroup]:
    """Yield redis-py clients, or with `native` LMCache's C++ clients, which support only TCP."""
    python = environment / "bin/python3"
    with scratch() as folder:
        path = f"{folder}/socket"
        command = ["redis-server", "--bind", "127.0.0.1", "--unixsocket", path, "--dir", folder]
        command += ["--save", "", "--appendonly", "no", "--disable-thp", "no"]
        command += ["--io-threads", str(min(8, max(1, CORES // 2))), "--io-threads-do-reads", "yes"]
        # These jemalloc settings make Redis keep freed memory, as the other systems do.
        allocator = "dirty_decay_ms:-1,oversize_threshold:0,thp:always"
        with serving(command, "--port", MALLOC_CONF=allocator) as port:
            if native:
                workers = 2 * threads_for(clients)
                group = _start_peer_clients(
                    python, "LmcacheConnector", clients, _LMCACHE, workers=workers, port=port
                )
            else:
                group = _start_peer_clients(python, "Redis", clients, HUGE_PAGES, path=path)
            with group:
                yield group


@contextlib.contextmanager
def lmcache_server(
    environment: Path, size: int, clients: int, mode: Literal["engine_driven", "lmcache_driven"]
) -> Iterator[ClientGroup]:
    """Yield clients of an LMCache server. `mode` selects which of the two sides copies."""
    command = [environment / "bin/lmcache", "server", "--host", "127.0.0.1"]
    command += ["--http-host", "127.0.0.1", "--http-port", str(free_port())]
    command += ["--l1-size-gb", str(store_bytes(size) / (1 << 30)), "--no-l1-use-lazy"]
    command += ["--eviction-policy", "LRU", "--disable-observability"]
    command += ["--max-workers", str(min(clients, CORES)), "--supported-transfer-mode", mode]
    if mode == "engine_driven":
        command += ["--shm-name", f"peersbench{os.getpid()}"]
    settings = {**_LMCACHE, "OMP_NUM_THREADS": str(threads_for(clients))}
    with (
        serving(command, "--port", **settings) as port,
        _start_peer_clients(
            environment / "bin/python3",
            "LmcacheServer",
            clients,
            settings,
            url=f"tcp://127.0.0.1:{port}",
            mode=mode,
        ) as group,
    ):
        yield group


@contextlib.contextmanager
def lmcache_files(environment: Path, disk: Path) -> Iterator[ClientGroup]:
    python = environment / "bin/python3"
    with (
        scratch(disk) as folder,
        _start_peer_clients(
            python, "LmcacheConnector", 1, _LMCACHE, workers=16, folder=str(folder)
        ) as group,
    ):
        yield group
