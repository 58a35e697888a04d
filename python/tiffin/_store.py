"""Defines `Store`. Each method checks its arguments and makes one call to the extension."""

import copy
from collections.abc import Iterable
from typing import Any, TypeVar

from tiffin import _native
from tiffin._handles import Lease, Reservation, ViewContext, lease_id
from tiffin._info import Event, EventBatch, GpuStats, NamespaceInfo, NodeInfo
from tiffin._jobs import Job, JobRegistry
from tiffin._log import logger
from tiffin._options import Key, Keys, Memory, Pin, count, put_options, salt_bytes, salt_suffix
from tiffin.errors import Error, InvalidArgument

T = TypeVar("T")


def _single_result(results: list[T | Error]) -> T:
    if isinstance(results[0], Error):
        raise type(results[0])(*results[0].args)
    return results[0]


class Store:
    """A connection to a node, from `tiffin.open` or `tiffin.connect`.

    A key is a `str` or `bytes` of 1 to 1,024 bytes. A value or buffer is any object with the buffer
    protocol or DLPack, on the host or a CUDA GPU, or a list of them, which counts as their
    concatenation.

    A call that takes several keys returns a list with one result for each. A key that failed has a
    falsy `Error` instance in its place; the call raises only if it fails as a whole. Each
    `submit_*` method starts the call of the same name in the background, and returns a `Job`.

    Every `timeout` is in seconds, and defaults to the connection's. A store is safe to share
    between threads and across fork, and reconnects by itself. Use it in a `with` block, or call
    `close`.
    """

    def __init__(
        self, client: _native.Client, address: str, node: _native.Node | None = None
    ) -> None:
        self._client = client
        self._address = address
        self._node = node
        self._namespace: Key = ""
        self._running = JobRegistry()

    @property
    def address(self) -> str:
        """The address that another process can pass to `tiffin.connect`."""
        return self._address

    def namespace(self, name: Key) -> "Store":
        """Return a store for the namespace `name`, which shares this connection.

        Each namespace has its own keys. The default namespace has the empty name.
        """
        scoped = self._with_client(self._client.in_namespace(name))
        scoped._namespace = name
        return scoped

    def salted(self, salt: Key | None) -> "Store":
        """Return a store for this namespace's values of one cache salt, which `forget` removes.

        They are in a namespace within this one. Without a salt, the result is this namespace.
        """
        suffix, name = salt_suffix(salt), self._namespace
        return self.namespace(name + suffix if isinstance(name, str) else name + suffix.encode())

    def blocks(self) -> "Store":
        """Return a store for this namespace's KV blocks, which shares this connection.

        Block keys are separate from named keys. They are content-addressed, so a block's value
        cannot be overwritten.
        """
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
        """Store a value. Returns False, and changes nothing, if the key already has one.

        If the store is full, it evicts other values. If none can be evicted, it waits until the
        timeout, and then raises `StoreFull`.

        Args:
            pin: How strongly the value is protected from eviction.
            replicas: The number of nodes in a cluster that get the value before the call returns.
            overwrite: Replace the key's value if it has one.
            pin_ttl: The seconds that a soft pin lasts; 30 minutes by default.
        """
        options = put_options(pin, pin_ttl, replicas=replicas, overwrite=overwrite)
        return _single_result(self._client.put_many((key,), (value,), None, options).run(timeout))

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
        """Store one value for each key, as `put` does.

        Args:
            atomic: Make all keys visible together, or else raise and store none.
            parents: For a store from `blocks()`: the key of the block that each block extends.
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
        """Start `put_many` in the background."""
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
        """Reserve `size` bytes in the store, so that a value can be built there without a copy.

        Returns None if the key already has a value and `overwrite` is not set.
        """
        options = put_options(pin, pin_ttl, overwrite=overwrite)
        native = self._client.reserve(key, size, options, timeout)
        return None if native is None else Reservation(native)

    def get(
        self, key: Key, *, offset: int = 0, length: int | None = None, timeout: float | None = None
    ) -> bytes | None:
        """Return a copy of the value, or of up to `length` bytes from `offset`; None on a miss."""
        return self._client.get(key, offset, length, timeout)

    def get_many(self, keys: Keys, *, timeout: float | None = None) -> list[bytes | Error | None]:
        """Return a copy of each key's value, or None for a miss."""
        return self._client.get_many(keys).run(timeout)

    def submit_get_many(
        self, keys: Keys, *, timeout: float | None = None
    ) -> Job[list[bytes | Error | None]]:
        """Start `get_many` in the background."""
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
        """Copy a value into `buffer`. Returns the number of bytes written, or None on a miss.

        Args:
            offset: Read from this offset, until the value or the buffer ends. Without it, the
                buffer must be large enough for the whole value.
            lease: A `Lease` on the key, or its `id`. The read ends the lease for this key.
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
        """Copy each key's value into its buffer, as `get_into` does."""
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
        """Start `get_many_into` in the background."""
        task = self._client.get_many_into(keys, buffers, offsets, lease_id(lease))
        return self._running.submit(task, timeout)

    def view(self, key: Key, *, timeout: float | None = None) -> ViewContext:
        """Read a value without copying it: `with store.view(key) as data: ...`.

        `data` is a read-only memoryview, or None on a miss. Its bytes stay unchanged inside the
        block, even if the key is removed or the node stops.
        """
        return ViewContext(self._client.view(key, timeout))

    def exists(self, key: Key, timeout: float | None = None) -> bool:
        """Return whether the key has a value. This is not counted as a hit or as a recent use."""
        return self._client.exists(key, timeout)

    def exists_many(self, keys: Keys, *, timeout: float | None = None) -> list[bool | Error]:
        """Return whether each key has a value, as `exists` does."""
        return self._client.exists_many(keys).run(timeout)

    def submit_exists_many(
        self, keys: Keys, *, timeout: float | None = None
    ) -> Job[list[bool | Error]]:
        """Start `exists_many` in the background."""
        return self._running.submit(self._client.exists_many(keys), timeout)

    def size_many(self, keys: Keys, *, timeout: float | None = None) -> list[int | Error | None]:
        """Return the length of each key's value in bytes, or None for a miss."""
        return self._client.size_many(keys).run(timeout)

    def submit_size_many(
        self, keys: Keys, *, timeout: float | None = None
    ) -> Job[list[int | Error | None]]:
        """Start `size_many` in the background."""
        return self._running.submit(self._client.size_many(keys), timeout)

    def locate_many(
        self, keys: Keys, *, timeout: float | None = None
    ) -> list[list[tuple[str, bool]] | Error]:
        """Return each key's replicas, as pairs of (node's address, whether it is in memory)."""
        return self._client.locate_many(keys).run(timeout)

    def wait(self, keys: Keys, timeout: float | None = None) -> None:
        """Block until all keys exist, or raise `Timeout`."""
        self._client.wait(keys).run(timeout)

    def submit_wait(self, keys: Keys, timeout: float | None = None) -> Job[None]:
        """Start `wait` in the background."""
        return self._running.submit(self._client.wait(keys), timeout)

    def lease(self, keys: Keys, ttl: float = 30.0, *, timeout: float | None = None) -> Lease:
        """Protect the keys that exist from eviction, until they are read or for `ttl` seconds."""
        return Lease(self._client.lease(keys, ttl).run(timeout))

    def submit_lease(
        self, keys: Keys, ttl: float = 30.0, *, timeout: float | None = None
    ) -> Job[Lease]:
        """Start `lease` in the background."""
        return self._running.submit(self._client.lease(keys, ttl), timeout, Lease)

    def pin_many(
        self, keys: Keys, pin: Pin, *, pin_ttl: float | None = None, timeout: float | None = None
    ) -> list[bool | Error]:
        """Set the pin of each key; `Pin.NONE` unpins. The result is False for an absent key."""
        return self._client.pin_many(keys, put_options(pin, pin_ttl)).run(timeout)

    def submit_pin_many(
        self, keys: Keys, pin: Pin, *, pin_ttl: float | None = None, timeout: float | None = None
    ) -> Job[list[bool | Error]]:
        """Start `pin_many` in the background."""
        return self._running.submit(self._client.pin_many(keys, put_options(pin, pin_ttl)), timeout)

    def remove(self, key: Key, force: bool = False, *, timeout: float | None = None) -> bool:
        """Remove a key. Returns False if it was absent.

        Raises `Leased` if the key is leased, unless `force` is set.
        """
        return _single_result(self.remove_many((key,), force, timeout=timeout))

    def remove_many(
        self, keys: Keys, force: bool = False, *, timeout: float | None = None
    ) -> list[bool | Error]:
        """Remove each key, as `remove` does."""
        return self._client.remove_many(keys, bool(force)).run(timeout)

    def submit_remove_many(
        self, keys: Keys, force: bool = False, *, timeout: float | None = None
    ) -> Job[list[bool | Error]]:
        """Start `remove_many` in the background."""
        return self._running.submit(self._client.remove_many(keys, bool(force)), timeout)

    def invalidate(self, *, nested: bool = False, timeout: float | None = None) -> int:
        """Remove every key of this namespace, even pinned and leased ones. Returns their number.

        That includes its salts' keys and, with `nested`, those of all namespaces within it.
        """
        task = self._client.invalidate_nested() if nested else self._client.invalidate()
        return task.run(timeout)

    def forget(self, salt: Key, *, timeout: float | None = None) -> int:
        """Remove a cache salt's values from all namespaces that this connection can write.

        Their bytes on disk are overwritten. Returns their number.
        """
        return self._client.forget(salt_bytes(salt)).run(timeout)

    def keys(
        self, prefix: Key = "", limit: int = 10_000, *, timeout: float | None = None
    ) -> list[bytes]:
        """Return up to `limit` of the keys that start with `prefix`, in no particular order."""
        return self._client.keys(prefix, count(limit, "limit")).run(timeout)

    def prefetch(self, keys: Keys, *, timeout: float | None = None) -> list[bool | Error]:
        """Start loading values from disk, without waiting. An absent key's result is False."""
        return self._client.prefetch(keys).run(timeout)

    def demote(self, keys: Keys, *, timeout: float | None = None) -> list[bool | Error]:
        """Move values to disk, and free their memory.

        The result is False for a key that is absent, is being read, or cannot be written to disk.
        """
        return self._client.demote(keys).run(timeout)

    def submit_demote(self, keys: Keys, *, timeout: float | None = None) -> Job[list[bool | Error]]:
        """Start `demote` in the background."""
        return self._running.submit(self._client.demote(keys), timeout)

    def flush(self, timeout: float | None = None) -> None:
        """Wait until everything that was put before is on disk. With no disk, do nothing."""
        self._client.flush().run(timeout)

    def submit_flush(self, timeout: float | None = None) -> Job[None]:
        """Start `flush` in the background."""
        return self._running.submit(self._client.flush(), timeout)

    def stats(self, *, timeout: float | None = None) -> dict[str, Any]:
        """Return the node's counters by name, such as "objects" and "memory_used_bytes"."""
        return self._client.stats().run(timeout)

    def metrics(self, *, timeout: float | None = None) -> str:
        """Return the node's counters in Prometheus's text format."""
        return _native.metrics(self._client).run(timeout)

    def namespaces(self, *, timeout: float | None = None) -> list[NamespaceInfo]:
        """Return the usage of this node's namespaces, largest first.

        The list has every namespace that has a quota, and up to 1,024 others.
        """
        return [NamespaceInfo(*fields) for fields in _native.namespaces(self._client).run(timeout)]

    def events(
        self,
        cursor: str = "",
        *,
        resync: bool = False,
        wait: float = 0.0,
        timeout: float | None = None,
    ) -> EventBatch:
        """Return the changes to this node's memory and disk tiers, in all namespaces.

        Args:
            cursor: The `cursor` of the previous batch. Leave it empty in the first call.
            resync: List everything that is stored, at the start and after each gap in the events.
            wait: The most seconds to wait for a change, if there is none yet.
        """
        if not isinstance(cursor, str):
            raise InvalidArgument(f"the cursor is {type(cursor).__name__}; give a batch's `cursor`")
        events, next_cursor = _native.events(self._client, cursor, bool(resync), wait).run(timeout)
        return EventBatch([Event(*fields) for fields in events], next_cursor)

    def nodes(self, *, timeout: float | None = None) -> list[NodeInfo]:
        """Return the members of the node's cluster, sorted by address."""
        return [NodeInfo(*fields) for fields in self._client.nodes().run(timeout)]

    def gpu_stats(self) -> GpuStats:
        """Return how much of the node's memory this connection has registered with CUDA."""
        registered, staged, page_tables, failure = self._client.gpu_stats()
        return GpuStats(registered, staged, page_tables, failure or None)

    def gpu_direct_failure(self) -> Error | None:
        """Return the error that made this connection stop using `gpu_direct`, or None."""
        return self._client.gpu_direct_failure()

    def close(self) -> None:
        """Cancel all jobs and disconnect. A node from `tiffin.open` is also flushed and stopped.

        This also closes the stores that share the connection, from `namespace` and `blocks`.
        """
        self._running.cancel_all()
        self._client.close()
        if self._node is not None and (failure := self._node.stop()) is not None:
            logger.warning("tiffin: the last flush failed: %s", failure)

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
