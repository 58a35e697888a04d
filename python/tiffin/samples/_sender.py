"""The queue of accepted samples, and the thread that stores them.

1. Only the first sample is sent to the store, so no sample uses space that an earlier one needs.
2. A sample stays in the queue for as long as anything may read its memory.
3. If the store fails a sample, those behind it fail too. No more are accepted until the failure has
   been raised to the caller.
"""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tiffin._jobs import Job
from tiffin._log import logger
from tiffin._options import Pin
from tiffin._store import Store
from tiffin.errors import Cancelled, Error, InvalidArgument, Unavailable
from tiffin.samples._fork import PerProcess
from tiffin.samples._format import IDENTITY_BYTES
from tiffin.samples._put import Put
from tiffin.samples._remover import Removal, Remover

# The thread is not a daemon, so that an exiting process still stores the samples that it accepted.
# It must therefore end by itself, which it does after being idle for this long.
_IDLE_SECONDS = 0.1


@dataclass
class QueuedSample:
    handle: Put
    key: bytes
    pieces: list[Any]
    extent: tuple[int, int]  # The sample's start and end offsets in the staging buffer.


class Sender(PerProcess):
    def __init__(
        self, store: Store, remover: Remover, pin: Pin, replicas: int, timeout: float
    ) -> None:
        self._store = store
        self._remover = remover
        self._pin = pin
        self._replicas = replicas
        self._timeout = timeout
        self._is_closed = self._is_aborted = False
        super().__init__()

    def _reset(self) -> None:
        self._lock = threading.RLock()  # Guards the rest, and the two flags.
        self._enqueued = threading.Condition(self._lock)
        self._dequeued = threading.Condition(self._lock)
        self._queue: deque[QueuedSample] = deque()
        self._failed: list[tuple[Put, Error]] = []  # Bounded by the queue's length, by rule 3.
        self._job: Job[list[bool | Error]] | None = None
        self._thread: threading.Thread | None = None

    def __len__(self) -> int:
        return len(self._queue)

    def wait_for_space(
        self, find: Callable[[list[tuple[int, int]]], int | None], timeout: float
    ) -> int | None:
        """Wait until `find` returns an offset for the queue's extents. None on a timeout."""
        found = None

        def has_space() -> bool:
            nonlocal found
            self._check_accepting()
            found = find([queued.extent for queued in self._queue])
            return found is not None

        with self._lock:
            self._dequeued.wait_for(has_space, timeout)
        return found

    def append(self, queued: QueuedSample) -> None:
        with self._lock:
            self._check_accepting()
            if self._thread is None:
                thread = threading.Thread(target=self._run, name="tiffin-samples", daemon=False)
                thread.start()
                self._thread = thread
            self._enqueued.notify_all()
            self._queue.append(queued)

    def drain(self, timeout: float | None) -> bool:
        """Wait until the samples that are queued now are stored or have failed."""
        with self._lock:
            last = self._queue[-1].handle if self._queue else None
        return last is None or last.wait(timeout)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._enqueued.notify_all()
            self._dequeued.notify_all()

    def abort(self) -> None:
        with self._lock:
            self._is_aborted = True
            self.close()
            job = self._job
        if job is not None:
            job.cancel()

    def raise_failures(self, consequence: str = "") -> None:
        """Raise the first failure that was not raised yet, and name the other failed keys."""
        with self._lock:
            failed, self._failed = self._failed, []
        if unreported := [(put.key, error) for put, error in failed if not put._is_reported]:
            (key, error), *others = unreported
            message = f"sample {key!r} was not stored: {error}"
            if others:
                message += f". Nor were {', '.join(repr(other) for other, _ in others)}"
            raise type(error)(message + consequence)

    def _check_accepting(self) -> None:
        if self._is_closed:
            raise InvalidArgument("the writer is closed; make another")
        if self._failed:
            self.raise_failures(". This call's sample was not accepted; put it again")

    def _run(self) -> None:
        while self._await_work():
            try:
                error = self._send(self._queue[0])
            except Exception as unexpected:  # Such as MemoryError. Every handle must end.
                error = Unavailable(f"the writer failed: {unexpected!r}")
            self._finish(error)

    def _await_work(self) -> bool:
        with self._lock:
            if self._thread is not threading.current_thread():
                return False  # Ctrl-C interrupted this thread's start, so another may be running.
            self._enqueued.wait_for(lambda: self._queue or self._is_closed, _IDLE_SECONDS)
            if not self._queue:
                self._thread = None
            return bool(self._queue)

    def _send(self, queued: QueuedSample) -> Error | None:
        with self._lock:
            if self._is_aborted:
                return Cancelled("the writer was aborted")
            try:
                job = self._job = self._store.submit_put_many(
                    (queued.key,),
                    (queued.pieces,),
                    self._pin,
                    self._replicas,
                    timeout=self._timeout,
                )
            except Error as refusal:
                return refusal.with_traceback(None)
        try:
            (outcome,) = job.result()
        except Error as failure:
            outcome = failure.with_traceback(None)
        if outcome is True:
            return None
        if outcome is False:
            return InvalidArgument("its key has a value already; give each sample a new key")
        if not isinstance(outcome, InvalidArgument):
            identity = queued.pieces[0][:IDENTITY_BYTES]
            self._remover.remove(Removal(queued.key, identity, was_stored=False))
        return outcome

    def _finish(self, error: Error | None) -> None:
        with self._lock:
            first = self._queue.popleft().handle
            self._end(first, error)
            behind = 0 if error is None or isinstance(error, InvalidArgument) else len(self._queue)
            for _ in range(behind):
                reason = f"it was queued behind {first.key!r}, which failed; put both again"
                self._end(self._queue.popleft().handle, Cancelled(reason))
            self._dequeued.notify_all()
        # Log the failure too, because the process may exit before any call raises it.
        if error is not None and not self._is_aborted:
            message = "tiffin: sample %r, and %d behind it, were not stored: %s"
            logger.warning(message, first.key, behind, error)

    def _end(self, handle: Put, error: Error | None) -> None:
        if error is not None:
            self._failed.append((handle, error))
        handle._end(error)
