"""Defines `Writer`, with which an inference worker sends samples to a trainer.

A sample is one training example, such as a prompt's hidden states. It is a dict of named tensors,
stored under one key, from which the trainer's `Reader` reads it.
"""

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
    choose_pin,
    key_bytes,
    positive_int,
    seconds,
)
from tiffin.samples._fork import PerProcess
from tiffin.samples._format import new_header, pieces_of
from tiffin.samples._put import Put
from tiffin.samples._remover import DEFAULT_ATTEMPTS, MAX_ATTEMPTS, Remover
from tiffin.samples._sender import QueuedSample, Sender
from tiffin.samples._staging import Staging, staged_size
from tiffin.samples._tensors import sources_of

_MAX_PENDING = 1024
_MAX_REPLICAS = 8


class Writer(PerProcess):
    """Stores samples in the background, in the order in which they were put.

    Up to `max_pending` samples are queued, in a buffer of `buffer_size` bytes. They are sent one
    at a time. Each may wait `timeout` seconds for space in the store, counted from when it reaches
    the head of the queue. If that time runs out, it fails, and so do all samples behind it.

    Samples are hard-pinned unless `hard_pin` is False, or is None and TIFFIN_HARD_PIN=0. Each is
    stored on `replicas` nodes.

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
        self._pin = choose_pin(hard_pin)
        self._buffer_size = size_in_bytes(buffer_size, "buffer_size")
        self._max_pending = positive_int(_MAX_PENDING, max_pending, "max_pending")
        self._timeout = seconds(timeout)
        if timeout == 0:
            raise InvalidArgument("timeout is 0, in which no sample can be stored; give more")
        replica_count = positive_int(_MAX_REPLICAS, replicas, "replicas")
        attempts = positive_int(MAX_ATTEMPTS, remove_attempts, "remove_attempts")
        self._remover = Remover(checked_store(store), attempts)
        self._sender = Sender(store, self._remover, self._pin, replica_count, timeout)
        super().__init__()

    def _reset(self) -> None:
        # Held from a put's wait for space until it is queued, so no other thread takes that space.
        self._put_lock = threading.Lock()
        self._staging = Staging(self._buffer_size)

    @property
    def hard_pin(self) -> bool:
        """Whether the samples are stored with hard pins."""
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
        """Queue a dict of torch tensors or NumPy arrays. You may change them once this returns.

        With `copy=False`, tensors in host memory must stay unchanged until the put is done. If the
        queue or the buffer is full, this waits up to `timeout`, and then raises `StoreFull`. It
        also raises the failures of earlier puts. Whenever it raises, the sample was not queued.

        `timeout` defaults to the writer's. It limits only this call, not the later wait for the
        store.
        """
        wait_seconds = self._timeout if timeout is None else seconds(timeout)
        deadline = time.monotonic() + wait_seconds
        name, sources = key_bytes(key), sources_of(tensors)
        header = new_header([source.field for source in sources])
        size = staged_size(sources, copy)
        if size > self._buffer_size:
            raise InvalidArgument(
                f"sample {key!r} needs {size} bytes and the writer's buffer has "
                f"{self._buffer_size}; raise buffer_size, or put host tensors with copy=False"
            )
        if not self._remover.wait_for_retries(wait_seconds, name):
            raise Unavailable(f"a failed put of {key!r} is still being undone; check the node")

        def find_space(taken: list[tuple[int, int]]) -> int | None:
            return self._staging.find_space(size, taken) if len(taken) < self._max_pending else None

        if self._put_lock.acquire(timeout=max(deadline - time.monotonic(), 0)):
            try:
                offset = self._sender.wait_for_space(find_space, deadline - time.monotonic())
                if offset is not None:
                    pieces = pieces_of(header, self._staging.fill(offset, sources, copy))
                    handle = Put(key)
                    self._sender.append(QueuedSample(handle, name, pieces, (offset, offset + size)))
                    return handle
            finally:
                self._put_lock.release()
        raise StoreFull(
            f"sample {key!r} was not accepted in {wait_seconds:g} s, as {self.pending} others wait "
            "for the store; check that a trainer takes them, or raise the timeout"
        )

    def flush(self, timeout: float | None = None) -> None:
        """Wait until all that was put before is stored, or raise for those that failed.

        Without `timeout`, each pending sample in turn may wait for the writer's timeout, so this
        can take `pending` times as long.
        """
        drained = self._sender.drain(None if timeout is None else seconds(timeout))
        self._sender.raise_failures()
        if not drained:
            raise Timeout(f"{self.pending} samples are still pending after {timeout:g} s")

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
        """Close, and cancel the samples not yet stored. Only their `Put` handles raise errors."""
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
        with self._put_lock:
            self._staging = Staging(0)
