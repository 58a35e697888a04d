"""The two ways to get a store."""

import os

from tiffin import _native
from tiffin._options import count, size_in_bytes
from tiffin._store import Store
from tiffin.errors import InvalidArgument


def open(
    memory: int | str = "1GiB",
    disk: str | os.PathLike[str] | None = None,
    disk_size: int | str | None = None,
    *,
    socket: str | os.PathLike[str] | None = None,
    max_objects: int = 0,
    timeout: float = 5.0,
    copy_threads: int = 0,
) -> Store:
    """Start a node inside this process, and connect to it. It stops when the store is closed.

    Other processes of the same user can `connect(store.address)`; `socket` makes that a path.
    `max_objects=0` chooses the index's bound from the memory.
    """
    if disk is not None or disk_size is not None:
        raise InvalidArgument("this version has no disk tier; leave out disk and disk_size")
    node = _native.Node(
        size_in_bytes(memory, "memory"),
        "" if socket is None else os.fspath(socket),
        count(max_objects, "max_objects"),
    )
    try:
        return Store(_client(node.address, timeout, copy_threads), node.address, node)
    except BaseException:
        node.stop()
        raise


def connect(
    address: str | os.PathLike[str],
    timeout: float = 5.0,
    token: str | None = None,
    *,
    copy_threads: int = 0,
) -> Store:
    """Connect to the node at a socket's path. Raises `Unavailable` at once if none is there.

    `timeout` is each call's default deadline, in seconds. Large batches are copied on up to
    `copy_threads` threads; 0 is one for each core, up to 8. A Unix socket is guarded by its
    permissions, and needs no `token`.
    """
    del token
    if not isinstance(address, str | os.PathLike):
        raise InvalidArgument(f"address is {address!r}; give the path of a node's socket")
    return Store(_client(address, timeout, copy_threads), os.fspath(address))


def _client(address: str | os.PathLike[str], timeout: float, copy_threads: int) -> _native.Client:
    if not isinstance(timeout, int | float):
        raise InvalidArgument(f"timeout is {timeout!r}; every call has a deadline, so give seconds")
    return _native.Client(os.fsencode(address), timeout, count(copy_threads, "copy_threads"))
