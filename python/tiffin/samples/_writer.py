"""The inference worker's end."""

import contextlib
import threading
import time
from collections.abc import Mapping
from types import TracebackType
from typing import Any

from tiffin._options import Key, Pin, size_in_bytes
from tiffin._store import Store
from tiffin.errors import Error, InvalidArgument, StoreFull, Timeout, Unavailable
from tiffin.samples._arguments import (
    checked_store,
    chosen_pin,
    from_one_to,
    key_bytes,
    seconds,
)
from tiffin.samples._fork import PerProcess
from tiffin.samples._format import new_header, pieces_of
from tiffin.samples._put import Put
from tiffin.samples._removals import DEFAULT_ATTEMPTS, MAX_ATTEMPTS, Remover
from tiffin.samples._sender import Queued, Sender
from tiffin.samples._staging import Staging, staged_size
from tiffin.samples._tensors import sources_of

_MAX_PENDING = 1024
_MAX_REPLICAS = 8


class Writer(PerProcess):
    """Stores samples in the background, in the order in which they were put.

    Up to `max_pending` samples wait in `buffer_size` bytes. Once it is its turn, each waits up to
    `timeout` seconds for room in the store. `hard_pin=None` follows TIFFIN_HARD_PIN, and is on if
    that is not set.

    It is safe to share between threads. A forked child's copy starts with nothing pending.
    """

    def __init__(
        self,
        store: Store,
        *,
        hard_pin: bool | None = None,
        buffer_size: int | str = "512MiB",
        max_pending: int = 16,
        timeout: float = 60.0,
        replicas: int = 1,
        remove_attempts: int = DEFAULT_ATTEMPTS,
    ) -> None:
        self._pin = chosen_pin(hard_pin)
        self._buffer_size = size_in_bytes(buffer_size, "buffer_size")
        self._max_pending = from_one_to(_MAX_PENDING, max_pending, "max_pending")
        self._timeout = seconds(timeout)
        if timeout == 0:
            raise InvalidArgument("timeout is 0, in which no sample can be stored; give more")
        copies = from_one_to(_MAX_REPLICAS, replicas, "replicas")
        attempts = from_one_to(MAX_ATTEMPTS, remove_attempts, "remove_attempts")
        self._remover = Remover(checked_store(store), attempts)
        self._sender = Sender(store, self._remover, self._pin, copies, timeout)
        super().__init__()

    def _start_afresh(self) -> None:
        # Held from a put's wait for room until it is queued, so nobody else takes that room.
        self._turn = threading.Lock()
        self._staging = Staging(self._buffer_size)

    @property
    def hard_pin(self) -> bool:
        return self._pin is Pin.HARD

    @property
    def pending(self) -> int:
        """The number of samples that are accepted, and neither stored nor failed."""
        return len(self._sender)

    @property
    def unremoved(self) -> list[bytes]:
        """Keys under which a failed put may still have left its sample."""
        return self._remover.unremoved()

    def put(
        self,
        key: Key,
        tensors: Mapping[str, Any],
        *,
        copy: bool = True,
        timeout: float | None = None,
    ) -> Put:
        """Accept a sample of torch tensors or NumPy arrays, which are yours again on return.

        With `copy=False`, those in the host's memory must stay unchanged until the put is done.
        While the buffers are full this waits, up to `timeout`, and then raises `StoreFull`. It
        also raises for earlier puts that failed. Whenever it raises, it has not accepted this one.
        """
        patience = self._timeout if timeout is None else seconds(timeout)
        deadline = time.monotonic() + patience
        name, sources = key_bytes(key), sources_of(tensors)
        header = new_header([source.field for source in sources])
        size = staged_size(sources, copy)
        if size > self._buffer_size:
            raise InvalidArgument(
                f"sample {key!r} needs {size} bytes and the writer's buffer has "
                f"{self._buffer_size}; raise buffer_size, or put host tensors with copy=False"
            )
        if not self._remover.settle(patience, name):
            raise Unavailable(f"a failed put of {key!r} is still being undone; check the node")

        def find_room(taken: list[tuple[int, int]]) -> int | None:
            return self._staging.find_room(size, taken) if len(taken) < self._max_pending else None

        if self._turn.acquire(timeout=max(deadline - time.monotonic(), 0)):
            try:
                offset = self._sender.await_room(find_room, deadline - time.monotonic())
                if offset is not None:
                    pieces = pieces_of(header, self._staging.fill(offset, sources, copy))
                    handle = Put(key)
                    self._sender.append(Queued(handle, name, pieces, (offset, offset + size)))
                    return handle
            finally:
                self._turn.release()
        raise StoreFull(
            f"sample {key!r} was not accepted in {patience:g} s, as {self.pending} others wait for "
            "the store; check that a trainer takes them, or raise the timeout"
        )

    def flush(self, timeout: float | None = None) -> None:
        """Wait until all that was put before is stored, or raise for those that failed.

        Without `timeout`, only each sample's own deadline bounds the wait.
        """
        drained = self._sender.drain(None if timeout is None else seconds(timeout))
        self._sender.raise_failures()
        if not drained:
            raise Timeout(f"{self.pending} samples are still on their way after {timeout:g} s")

    def close(self) -> None:
        """Refuse more puts, flush, and finish undoing failed ones. The store stays open."""
        self._sender.close()
        try:
            self._sender.drain(None)
            self._remover.close(self._timeout)
        except BaseException:
            self.abort()
            raise
        self._release_buffer()
        self._sender.raise_failures()

    def abort(self) -> None:
        """Close, and cancel what is not stored yet. Raises nothing; the handles tell."""
        self._sender.abort()
        self._sender.drain(None)
        self._release_buffer()
        with contextlib.suppress(Error):
            self._sender.raise_failures()

    def __enter__(self) -> "Writer":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if isinstance(error, KeyboardInterrupt):
            self.abort()
        else:
            self.close()

    def _release_buffer(self) -> None:
        with self._turn:
            self._staging = Staging(0)
