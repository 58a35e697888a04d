"""The store's API. Each method reads its arguments and makes one native call."""

import copy
import logging
from collections.abc import Iterable
from typing import Any, TypeVar

from tiffin import _native
from tiffin._holds import Lease, Reservation, ViewContext, lease_id
from tiffin._jobs import Job, Running
from tiffin._monitor import Event, EventBatch, GpuStats, NamespaceInfo
from tiffin._nodes import NodeInfo
from tiffin._options import Key, Keys, Memory, Pin, count, put_options
from tiffin.errors import Error, InvalidArgument

T = TypeVar("T")


def _only(results: list[T | Error]) -> T:
    if isinstance(results[0], Error):
        raise type(results[0])(*results[0].args)
    return results[0]


class Store:
    """A connection to a node, from `tiffin.open` or `tiffin.connect`.

    It is safe to share between threads and across fork, and reconnects by itself. `timeout=` is in
    seconds, and defaults to the connection's. A `*_many` call returns a list with one result for
    each key, in which a key that failed has an `Error` instance; it raises only if the call as a
    whole fails. Each `submit_*` starts the same call in the background.
    """

    def __init__(
        self, client: _native.Client, address: str, node: _native.Node | None = None
    ) -> None:
        self._client = client
        self._address = address
        self._node = node
        self._namespace: Key = ""
        self._running = Running()

    @property
    def address(self) -> str:
        """What another process passes to `tiffin.connect`."""
        return self._address

    def namespace(self, name: Key) -> "Store":
        """The same connection, with the keys of another namespace. The default one is ``""``."""
        scoped = self._with_client(self._client.in_namespace(name))
        scoped._namespace = name
        return scoped

    def blocks(self) -> "Store":
        """The same connection, with this namespace's KV blocks in place of its named keys."""
        return self._with_client(self._client.for_blocks())

    def put(
        self,
        key: Key,
        value: Memory,
        pin: Pin = Pin.NONE,
        replicas: int = 1,
        overwrite: bool = False,
        *,
        pin_ttl: float | None = None,
        timeout: float | None = None,
    ) -> bool:
        """Store a value, or a list of pieces joined. False if the key had one, which stays."""
        options = put_options(pin, pin_ttl, replicas=replicas, overwrite=overwrite)
        return _only(self._client.put_many((key,), (value,), None, options).run(timeout))

    def put_many(
        self,
        keys: Keys,
        values: Iterable[Memory],
        pin: Pin = Pin.NONE,
        replicas: int = 1,
        overwrite: bool = False,
        *,
        atomic: bool = False,
        parents: Iterable[Key | None] | None = None,
        pin_ttl: float | None = None,
        timeout: float | None = None,
    ) -> list[bool | Error]:
        """With `atomic`, all keys become visible together, or the call raises and stores none.

        `parents` is for `blocks()`: each names the block that this one extends.
        """
        options = put_options(pin, pin_ttl, replicas=replicas, overwrite=overwrite, atomic=atomic)
        return self._client.put_many(keys, values, parents, options).run(timeout)

    def submit_put_many(
        self,
        keys: Keys,
        values: Iterable[Memory],
        pin: Pin = Pin.NONE,
        replicas: int = 1,
        overwrite: bool = False,
        *,
        atomic: bool = False,
        parents: Iterable[Key | None] | None = None,
        pin_ttl: float | None = None,
        timeout: float | None = None,
    ) -> Job[list[bool | Error]]:
        options = put_options(pin, pin_ttl, replicas=replicas, overwrite=overwrite, atomic=atomic)
        return self._running.submit(self._client.put_many(keys, values, parents, options), timeout)

    def reserve(
        self,
        key: Key,
        size: int,
        pin: Pin = Pin.NONE,
        overwrite: bool = False,
        *,
        pin_ttl: float | None = None,
        timeout: float | None = None,
    ) -> Reservation | None:
        """Memory to build a value in, with no copy. None if the key has a value, which stays."""
        options = put_options(pin, pin_ttl, overwrite=overwrite)
        native = self._client.reserve(key, size, options, timeout)
        return None if native is None else Reservation(native)

    def get(
        self, key: Key, *, offset: int = 0, length: int | None = None, timeout: float | None = None
    ) -> bytes | None:
        """The value, or up to `length` bytes of it from `offset`. None on a miss."""
        return self._client.get(key, offset, length, timeout)

    def get_many(self, keys: Keys, *, timeout: float | None = None) -> list[bytes | Error | None]:
        return self._client.get_many(keys).run(timeout)

    def submit_get_many(
        self, keys: Keys, *, timeout: float | None = None
    ) -> Job[list[bytes | Error | None]]:
        return self._running.submit(self._client.get_many(keys), timeout)

    def get_into(
        self,
        key: Key,
        buffer: Memory,
        *,
        offset: int | None = None,
        lease: Lease | int | None = None,
        timeout: float | None = None,
    ) -> int | None:
        """Fill a buffer, or a list of them in order. Returns the bytes written; None on a miss.

        The buffer must hold the whole value, unless `offset` asks for a part.
        """
        return self._client.get_into(key, buffer, offset, lease_id(lease) if lease else 0, timeout)

    def get_many_into(
        self,
        keys: Keys,
        buffers: Iterable[Memory],
        *,
        offsets: Iterable[int | None] | None = None,
        lease: Lease | int | None = None,
        timeout: float | None = None,
    ) -> list[int | Error | None]:
        return self._client.get_many_into(keys, buffers, offsets, lease_id(lease)).run(timeout)

    def submit_get_many_into(
        self,
        keys: Keys,
        buffers: Iterable[Memory],
        *,
        offsets: Iterable[int | None] | None = None,
        lease: Lease | int | None = None,
        timeout: float | None = None,
    ) -> Job[list[int | Error | None]]:
        task = self._client.get_many_into(keys, buffers, offsets, lease_id(lease))
        return self._running.submit(task, timeout)

    def view(self, key: Key, *, timeout: float | None = None) -> ViewContext:
        """`with store.view(key) as data:` gives the value in place, or None on a miss.

        The bytes stay unchanged inside the block, whatever happens to the key or the node.
        """
        return ViewContext(self._client.view(key, timeout))

    def exists(self, key: Key, timeout: float | None = None) -> bool:
        """Counts neither as a hit nor as a use."""
        return self._client.exists(key, timeout)

    def exists_many(self, keys: Keys, *, timeout: float | None = None) -> list[bool | Error]:
        return self._client.exists_many(keys).run(timeout)

    def submit_exists_many(
        self, keys: Keys, *, timeout: float | None = None
    ) -> Job[list[bool | Error]]:
        return self._running.submit(self._client.exists_many(keys), timeout)

    def size_many(self, keys: Keys, *, timeout: float | None = None) -> list[int | Error | None]:
        """The values' lengths; None for a miss."""
        return self._client.size_many(keys).run(timeout)

    def submit_size_many(
        self, keys: Keys, *, timeout: float | None = None
    ) -> Job[list[int | Error | None]]:
        return self._running.submit(self._client.size_many(keys), timeout)

    def locate_many(
        self, keys: Keys, *, timeout: float | None = None
    ) -> list[list[tuple[str, bool]] | Error]:
        """For each copy of each key: its node's `network_address`, and whether it is in memory."""
        return self._client.locate_many(keys).run(timeout)

    def wait(self, keys: Keys, timeout: float | None = None) -> None:
        """Block until all keys exist, or raise `Timeout`."""
        self._client.wait(keys).run(timeout)

    def submit_wait(self, keys: Keys, timeout: float | None = None) -> Job[None]:
        return self._running.submit(self._client.wait(keys), timeout)

    def lease(self, keys: Keys, ttl: float = 30.0, *, timeout: float | None = None) -> Lease:
        """Keep those of the keys that exist, until they are read or for `ttl` seconds."""
        return Lease(self._client.lease(keys, ttl).run(timeout))

    def submit_lease(
        self, keys: Keys, ttl: float = 30.0, *, timeout: float | None = None
    ) -> Job[Lease]:
        return self._running.submit(self._client.lease(keys, ttl), timeout, Lease)

    def pin_many(
        self, keys: Keys, pin: Pin, *, pin_ttl: float | None = None, timeout: float | None = None
    ) -> list[bool | Error]:
        """Replace the pins of stored keys; `Pin.NONE` unpins. False for a key that is absent."""
        return self._client.pin_many(keys, put_options(pin, pin_ttl)).run(timeout)

    def submit_pin_many(
        self, keys: Keys, pin: Pin, *, pin_ttl: float | None = None, timeout: float | None = None
    ) -> Job[list[bool | Error]]:
        return self._running.submit(self._client.pin_many(keys, put_options(pin, pin_ttl)), timeout)

    def remove(self, key: Key, force: bool = False, *, timeout: float | None = None) -> bool:
        """False if the key was absent. Raises `Leased` for a leased key, unless `force`."""
        return _only(self.remove_many((key,), force, timeout=timeout))

    def remove_many(
        self, keys: Keys, force: bool = False, *, timeout: float | None = None
    ) -> list[bool | Error]:
        return self._client.remove_many(keys, bool(force)).run(timeout)

    def submit_remove_many(
        self, keys: Keys, force: bool = False, *, timeout: float | None = None
    ) -> Job[list[bool | Error]]:
        return self._running.submit(self._client.remove_many(keys, bool(force)), timeout)

    def invalidate(self, *, timeout: float | None = None) -> int:
        """Remove all of this namespace at once, whatever pins or leases. Returns the count."""
        return self._client.invalidate().run(timeout)

    def keys(
        self, prefix: Key = "", limit: int = 10_000, *, timeout: float | None = None
    ) -> list[bytes]:
        """Up to `limit` keys, in no order."""
        return self._client.keys(prefix, count(limit, "limit")).run(timeout)

    def prefetch(self, keys: Keys, *, timeout: float | None = None) -> list[bool | Error]:
        """Start reading from disk, and return at once. False for a key that is absent."""
        return self._client.prefetch(keys).run(timeout)

    def demote(self, keys: Keys, *, timeout: float | None = None) -> list[bool | Error]:
        """Move objects to disk only. False for one that is absent, being read, or unwritable."""
        return self._client.demote(keys).run(timeout)

    def submit_demote(self, keys: Keys, *, timeout: float | None = None) -> Job[list[bool | Error]]:
        return self._running.submit(self._client.demote(keys), timeout)

    def flush(self, timeout: float | None = None) -> None:
        """Make all that was put before durable, or raise. With no disk it does nothing."""
        self._client.flush().run(timeout)

    def submit_flush(self, timeout: float | None = None) -> Job[None]:
        return self._running.submit(self._client.flush(), timeout)

    def stats(self, *, timeout: float | None = None) -> dict[str, Any]:
        """The node's counters."""
        return self._client.stats().run(timeout)

    def metrics(self, *, timeout: float | None = None) -> str:
        """The node's counters in Prometheus's text format."""
        return _native.metrics(self._client).run(timeout)

    def namespaces(self, *, timeout: float | None = None) -> list[NamespaceInfo]:
        """On this node, the fullest first: all that have a quota, and up to 1,024 others."""
        return [NamespaceInfo(*row) for row in _native.namespaces(self._client).run(timeout)]

    def events(
        self,
        cursor: str = "",
        *,
        resync: bool = False,
        wait: float = 0.0,
        timeout: float | None = None,
    ) -> EventBatch:
        """What has entered and left this node's tiers since `cursor`, in all namespaces.

        Start with none, and pass each batch's cursor to the next call. With `resync`, all that is
        stored is listed at the start and after each gap. `wait` is in seconds, for a change.
        """
        if not isinstance(cursor, str):
            raise InvalidArgument(f"the cursor is {type(cursor).__name__}; give a batch's `cursor`")
        rows, following = _native.events(self._client, cursor, bool(resync), wait).run(timeout)
        return EventBatch([Event(*row) for row in rows], following)

    def nodes(self, *, timeout: float | None = None) -> list[NodeInfo]:
        """The members of the node's cluster, by address."""
        return [NodeInfo(*row) for row in self._client.nodes().run(timeout)]

    def gpu_stats(self) -> GpuStats:
        """How far this connection has registered the node's memory with CUDA."""
        registered, staged, page_tables, failure = self._client.gpu_stats()
        return GpuStats(registered, staged, page_tables, failure or None)

    def gpu_direct_failure(self) -> Error | None:
        """Why this connection has given up on `gpu_direct` and reads through memory, if it has."""
        return self._client.gpu_direct_failure()

    def close(self) -> None:
        """Cancel jobs, disconnect all namespaces, and flush and stop an embedded node."""
        self._running.cancel_all()
        self._client.close()
        if self._node is not None and (failure := self._node.stop()) is not None:
            logging.getLogger("tiffin").warning("tiffin: the last flush failed: %s", failure)

    def __enter__(self) -> "Store":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<tiffin.Store at {self._address!r}>"

    def _with_client(self, client: _native.Client) -> "Store":
        scoped = copy.copy(self)
        scoped._client = client
        return scoped
