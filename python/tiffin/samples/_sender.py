"""The queue of accepted samples, and the thread that stores them.

1. Only the first sample is ever offered to the store, so none takes room that an earlier one needs.
2. A sample stays in the queue for as long as anything may read its memory.
3. If the store fails one, those behind it fail too, and none is accepted until the caller knows.
"""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tiffin._jobs import Job
from tiffin._options import Pin
from tiffin._store import Store
from tiffin.errors import Cancelled, Error, InvalidArgument, Unavailable
from tiffin.samples._fork import PerProcess
from tiffin.samples._format import IDENTITY_BYTES
from tiffin.samples._put import Put
from tiffin.samples._removals import Removal, Remover, log

# The thread is no daemon, so that a process which ends first stores what it has accepted. It
# therefore leaves when it has been idle for so long.
_IDLE_SECONDS = 0.1


@dataclass
class Queued:
    handle: Put
    key: bytes
    pieces: list[Any]
    extent: tuple[int, int]  # Its first and its end offset in the staging buffer.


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

    def _start_afresh(self) -> None:
        self._lock = threading.RLock()  # Guards the rest, and the two flags.
        self._arrived = threading.Condition(self._lock)
        self._left = threading.Condition(self._lock)
        self._queue: deque[Queued] = deque()
        self._failed: list[tuple[Put, Error]] = []  # By 3, no more than the queue held.
        self._job: Job[list[bool | Error]] | None = None
        self._thread: threading.Thread | None = None

    def __len__(self) -> int:
        return len(self._queue)

    def await_room(
        self, find: Callable[[list[tuple[int, int]]], int | None], timeout: float
    ) -> int | None:
        """What `find` gives for the queue's extents, as soon as that is not None."""
        found = None

        def has_room() -> bool:
            nonlocal found
            self._check_accepting()
            found = find([queued.extent for queued in self._queue])
            return found is not None

        with self._lock:
            self._left.wait_for(has_room, timeout)
        return found

    def append(self, queued: Queued) -> None:
        with self._lock:
            self._check_accepting()
            if self._thread is None:
                thread = threading.Thread(target=self._run, name="tiffin-samples", daemon=False)
                thread.start()
                self._thread = thread
            self._arrived.notify_all()
            self._queue.append(queued)

    def drain(self, timeout: float | None) -> bool:
        """Wait for the end of those that are queued now."""
        with self._lock:
            last = self._queue[-1].handle if self._queue else None
        return last is None or last.wait(timeout)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._arrived.notify_all()
            self._left.notify_all()

    def abort(self) -> None:
        with self._lock:
            self._is_aborted = True
            self.close()
            job = self._job
        if job is not None:
            job.cancel()

    def raise_failures(self, consequence: str = "") -> None:
        """Raise the first failure that the caller has not been given, and name the others."""
        with self._lock:
            failed, self._failed = self._failed, []
        if unknown := [(put.key, error) for put, error in failed if not put._is_reported]:
            (key, error), *others = unknown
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
                return False  # Ctrl-C cut its start short, so another may be running.
            self._arrived.wait_for(lambda: self._queue or self._is_closed, _IDLE_SECONDS)
            if not self._queue:
                self._thread = None
            return bool(self._queue)

    def _send(self, queued: Queued) -> Error | None:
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
            return InvalidArgument("its key has a value, which stays; give each sample a new key")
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
            self._left.notify_all()
        # The process may be ending, with no call left to raise this.
        if error is not None and not self._is_aborted:
            message = "tiffin: sample %r, and %d behind it, were not stored: %s"
            log.warning(message, first.key, behind, error)

    def _end(self, handle: Put, error: Error | None) -> None:
        if error is not None:
            self._failed.append((handle, error))
        handle._end(error)
