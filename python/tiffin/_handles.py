"""Handles to resources in the store: views, reservations and leases."""

import contextlib
from types import TracebackType
from typing import Any

from tiffin import _native


class Scoped:
    """A base for handles that are released at the end of a `with` block."""

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._end()

    def _end(self) -> None:
        raise NotImplementedError


def _release(data: memoryview | None) -> None:
    # This fails if an array was made from `data`. The memory then stays until the array is deleted.
    if data is not None:
        with contextlib.suppress(BufferError):
            data.release()


class ViewContext(Scoped):
    """A context manager that yields a read-only memoryview of a value, or None on a miss."""

    def __init__(self, view: _native.View | None) -> None:
        self._data = None if view is None else memoryview(view)

    def __enter__(self) -> memoryview | None:
        return self._data

    def _end(self) -> None:
        _release(self._data)


class Reservation(Scoped):
    """Memory in the store in which to build a value, from `Store.reserve`.

    Fill `data`, then call `commit`. Leaving a `with` block without a commit stores nothing.
    """

    def __init__(self, native: _native.Reservation) -> None:
        self._native = native
        self._data: memoryview | None = None

    @property
    def data(self) -> memoryview:
        """The reserved memory. It is writable, and is not zeroed."""
        if self._data is None:
            self._data = memoryview(self._native)
        return self._data

    def commit(self, timeout: float | None = None) -> bool:
        """Publish the value. Returns False if another writer stored the key first.

        Slices and arrays made from `data` must be deleted first.
        """
        self._drop_data()
        return self._native.commit(timeout)

    def abort(self) -> None:
        """Free the memory without storing a value. Does nothing after a commit."""
        self._drop_data()
        self._native.abort()

    def __enter__(self) -> "Reservation":
        return self

    def _end(self) -> None:
        self.abort()

    def _drop_data(self) -> None:
        _release(self._data)
        self._data = None


class Lease(Scoped):
    """Protects keys from eviction and from removal without `force`. `Store.lease` makes one.

    The lease ends for a key when that key is read with `lease=`. It ends for all keys when it is
    released, garbage-collected or expired, or when its process dies.
    """

    def __init__(self, native: _native.Lease) -> None:
        self._native = native

    @property
    def id(self) -> int:
        """A number that another process can pass as `lease=` to read under this lease."""
        return self._native.id

    @property
    def held(self) -> list[bool]:
        """For each key, whether it existed and so was leased."""
        return self._native.held

    def release(self) -> None:
        """End the lease. Calling this again does nothing."""
        self._native.release()

    def __enter__(self) -> Any:
        return self

    def _end(self) -> None:
        self.release()


def lease_id(lease: Lease | int | None) -> int:
    return lease.id if isinstance(lease, Lease) else lease or 0
