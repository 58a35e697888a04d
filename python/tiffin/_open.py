"""The two ways to get a `Store`: `open` starts a node in this process, and `connect` finds one."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

from tiffin import _log, _native
from tiffin._options import count, size_in_bytes
from tiffin._store import Store
from tiffin.errors import InvalidArgument

Folder: TypeAlias = str | os.PathLike[str]
Size: TypeAlias = int | str


def open(
    memory: Size = "1GiB",
    disk: Folder | Sequence[Folder] | None = None,
    disk_size: Size | Sequence[Size] | None = None,
    *,
    disk_write_budget: Size | Sequence[Size] = 0,
    disk_io: Literal["auto", "threads", "buffered"] = "auto",
    disk_admission: Literal["adaptive", "all"] = "adaptive",
    disk_compression: bool = False,
    disk_min_speed: Size = "64MiB",
    object_store: str | None = None,
    object_store_size: Size | None = None,
    object_store_connections: int = 64,
    object_store_plaintext: bool = False,
    socket: str | os.PathLike[str] | None = None,
    max_objects: int = 0,
    eviction: Literal["adaptive", "lru"] = "adaptive",
    quotas: Mapping[str, Size] | None = None,
    max_ages: Mapping[str, int] | None = None,
    numa_node: int | None = None,
    record_trace: str | os.PathLike[str] | None = None,
    timeout: float = 5.0,
    copy_threads: int = 0,
    gpu_direct: bool = False,
) -> Store:
    """Start a node inside this process, and connect to it. Closing the store stops the node.

    Other processes of the same user can use it too, with `connect(store.address)`. A size is a
    number of bytes, or text such as "4GiB".

    Args:
        memory: The size of the memory tier.
        disk: A folder that keeps the cache across restarts, or a list with one for each drive.
        disk_size: The size of every disk, or a list with one for each. Required with `disk`.
        disk_write_budget: The bytes that may be written to a disk in a day, for every disk or as a
            list. 0 means no limit.
        disk_io: "auto" uses io_uring and direct I/O where they work, "threads" uses a thread pool
            in place of io_uring, and "buffered" goes through the page cache.
        disk_admission: The KV blocks that are written to a full disk. "adaptive" picks those that
            are most likely to be read.
        disk_compression: Compress values losslessly on their way to the disks.
        disk_min_speed: Puts of named values without a hard pin do not wait for drives that write
            fewer bytes per second than this. With 0 they always wait.
        object_store: A bucket that keeps KV blocks too, as "s3://BUCKET/PREFIX". The credentials
            and the endpoint come from the usual AWS variables and files.
        object_store_size: Sets the size limit for all nodes that share that prefix.
        object_store_connections: The most parallel reads from it.
        object_store_plaintext: Allow an http:// endpoint beyond loopback.
        socket: The path of the node's socket. By default the socket has no file.
        max_objects: The most objects that the node can index. 0 chooses a limit from `memory`.
        eviction: The eviction policy.
        quotas: Size limits for namespaces, by name. Each covers the namespaces within it.
        max_ages: By namespace, the seconds after its put at which a value is removed.
        numa_node: The NUMA node to allocate the memory on.
        record_trace: A file to which up to 1 GiB of hashed requests is appended, for
            `tiffin replay`.
        timeout, copy_threads, gpu_direct: As for `connect`.
    """
    flags = {"disk_compression": disk_compression, "object_store_plaintext": object_store_plaintext}
    for name, flag in flags.items():
        if not isinstance(flag, bool):
            raise InvalidArgument(f"{name} is {flag!r}; give True or False")
    _log.start_forwarding()
    node = _native.Node(
        size_in_bytes(memory, "memory"),
        _disks(disk, disk_size, disk_write_budget),
        disk_io,
        "" if socket is None else os.fspath(socket),
        count(max_objects, "max_objects"),
        str(eviction),
        _limits(quotas or {}, "quotas", "'10GiB'", size_in_bytes),
        _limits(max_ages or {}, "max_ages", "3600", count),
        None if numa_node is None else count(numa_node, "numa_node"),
        os.fsencode(record_trace or ""),
        str(disk_admission),
        size_in_bytes(disk_min_speed, "disk_min_speed"),
        disk_compression,
        (
            "" if object_store is None else str(object_store),
            None
            if object_store_size is None
            else size_in_bytes(object_store_size, "object_store_size"),
            count(object_store_connections, "object_store_connections"),
            object_store_plaintext,
        ),
    )
    try:
        return Store(_client(node.address, timeout, copy_threads, gpu_direct), node.address, node)
    except BaseException:
        node.stop()
        raise


def connect(
    address: str | os.PathLike[str],
    timeout: float = 5.0,
    token: str | bytes | None = None,
    *,
    token_file: str | os.PathLike[str] | None = None,
    copy_threads: int = 0,
    gpu_direct: bool = False,
    streams: int = 0,
    plaintext: bool = False,
    insecure: bool = False,
) -> Store:
    """Connect to a running node. Raises `Unavailable` if there is none at the address.

    Args:
        address: The path of the node's socket, or "tcp://HOST:PORT".
        timeout: The default timeout of each call, in seconds.
        token: The node's token, or a tenant's. On loopback it defaults to the user's own token. A
            Unix socket is protected by its permissions, and needs none unless the node has tenants.
        token_file: In place of `token`, a file that is read again for each connection.
        copy_threads: The most threads that copy a large batch. 0 means one per core, up to 8.
        gpu_direct: Read KV blocks from disk to a GPU by GPUDirect Storage, where that works.
        streams: The most connections to each node that a large batch uses. 0 means half the
            cores, up to 4.
        plaintext: Allow unencrypted connections, and so UCX, to nodes that have `--plaintext`.
            Setting `TIFFIN_PLAINTEXT=1` does the same.
        insecure: Allow a node that cannot be authenticated. Setting `TIFFIN_INSECURE=1` does the
            same.
    """
    if not isinstance(address, str | os.PathLike):
        raise InvalidArgument(f"address is {address!r}; give a socket's path, or tcp://HOST:PORT")
    if not isinstance(token, str | bytes | None):
        raise InvalidArgument(f"token is a {type(token).__name__}; give the token's text")
    secret = token.encode(errors="surrogateescape") if isinstance(token, str) else token or b""
    if not isinstance(plaintext, bool) or not isinstance(insecure, bool):
        raise InvalidArgument(f"plaintext is {plaintext!r} and insecure {insecure!r}; give bools")
    if not isinstance(token_file, str | os.PathLike | None) or token_file == "":
        raise InvalidArgument(f"token_file is {token_file!r}; give a path")
    _log.start_forwarding()
    client = _client(
        address,
        timeout,
        copy_threads,
        gpu_direct,
        secret,
        streams,
        plaintext,
        insecure,
        os.fsencode(token_file or ""),
    )
    return Store(client, os.fspath(address))


def _disks(
    disk: Folder | Sequence[Folder] | None,
    size: Size | Sequence[Size] | None,
    budget: Size | Sequence[Size],
) -> list[tuple[bytes, int, int]]:
    if disk is None and size is None:
        return []
    if not disk or size is None:
        raise InvalidArgument("give disk and disk_size together, such as '/cache' and '100GiB'")
    folders = [disk] if isinstance(disk, str | os.PathLike) else list(disk)

    def for_each(value: Size | Sequence[Size], name: str) -> list[int]:
        if isinstance(value, str) or not isinstance(value, Sequence):
            return [size_in_bytes(value, name)] * len(folders)
        if len(value) != len(folders):
            raise InvalidArgument(f"give {name} once for all disks, or once for each")
        return [size_in_bytes(one, name) for one in value]

    sizes, budgets = for_each(size, "disk_size"), for_each(budget, "disk_write_budget")
    return list(zip(map(os.fsencode, folders), sizes, budgets, strict=True))


def _limits(
    limits: Mapping[str, Any], what: str, example: str, parse: Callable[[Any, str], int]
) -> list[tuple[bytes, int]]:
    if not isinstance(limits, Mapping) or not all(isinstance(name, str) for name in limits):
        raise InvalidArgument(f"{what} is {limits!r}; give them by name, as {{'team': {example}}}")
    return [
        (name.encode(errors="surrogateescape"), parse(limit, f"{what}[{name!r}]"))
        for name, limit in limits.items()
    ]


def _client(
    address: str | os.PathLike[str],
    timeout: float,
    copy_threads: int,
    gpu_direct: bool,
    token: bytes = b"",
    streams: int = 0,
    plaintext: bool = False,
    insecure: bool = False,
    token_file: bytes = b"",
) -> _native.Client:
    if not isinstance(timeout, int | float):
        raise InvalidArgument(f"timeout is {timeout!r}; every call has a deadline, so give seconds")
    return _native.Client(
        os.fsencode(address),
        timeout,
        count(copy_threads, "copy_threads"),
        bool(gpu_direct),
        token,
        count(streams, "streams"),
        plaintext,
        insecure,
        token_file,
    )
