"""What a client can hold in the store: views, reservations and leases."""

import contextlib
from types import TracebackType
from typing import Any

from tiffin import _native


class Scoped:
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
    # An array made from the data keeps it, and the hold under it, until the array is deleted.
    if data is not None:
        with contextlib.suppress(BufferError):
            data.release()


class ViewContext(Scoped):
    """Gives a read-only memoryview of a value, or None on a miss."""

    def __init__(self, view: _native.View | None) -> None:
        self._data = None if view is None else memoryview(view)

    def __enter__(self) -> memoryview | None:
        return self._data

    def _end(self) -> None:
        _release(self._data)


class Reservation(Scoped):
    """Memory in the store to build a value in. Without a commit, nothing is stored."""

    def __init__(self, native: _native.Reservation) -> None:
        self._native = native
        self._data: memoryview | None = None

    @property
    def data(self) -> memoryview:
        """The memory, with whatever it held before."""
        if self._data is None:
            self._data = memoryview(self._native)
        return self._data

    def commit(self, timeout: float | None = None) -> bool:
        """Publish the value. False if another writer came first.

        Slices and arrays made from `data` must be deleted first.
        """
        self._drop_data()
        return self._native.commit(timeout)

    def abort(self) -> None:
        """Give the memory back. Does nothing after a commit."""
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
    """Keeps keys from eviction and from unforced removal.

    It ends for each key that is read with `lease=`, and for all when it is released or collected,
    its time runs out, or its process dies.
    """

    def __init__(self, native: _native.Lease) -> None:
        self._native = native

    @property
    def id(self) -> int:
        """Lets another process read under this lease."""
        return self._native.id

    @property
    def held(self) -> list[bool]:
        """For each key, whether it was there to be leased."""
        return self._native.held

    def release(self) -> None:
        """End the lease. May be repeated."""
        self._native.release()

    def __enter__(self) -> Any:
        return self

    def _end(self) -> None:
        self.release()


def lease_id(lease: Lease | int | None) -> int:
    return lease.id if isinstance(lease, Lease) else lease or 0
