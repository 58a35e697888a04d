"""Removes samples by force, and retries when that fails.

The caller's thread makes the first attempt, and a background thread the others. Each attempt first
checks the value's identity, so that it does not remove a newer sample under the same key.
"""

import threading
import time
from collections import deque
from dataclasses import dataclass

from tiffin._log import logger
from tiffin._store import Store
from tiffin.errors import Error
from tiffin.samples._arguments import format_key
from tiffin.samples._fork import PerProcess
from tiffin.samples._format import IDENTITY_BYTES

DEFAULT_ATTEMPTS = 20
MAX_ATTEMPTS = 10_000
_RETRY_SECONDS = 0.5
_MAX_RETRIES_QUEUED = 10_000


@dataclass(eq=False)
class Removal:
    key: bytes
    identity: bytes | None  # The first bytes of the value to remove. None matches any value.
    # False if the put failed and may or may not have taken effect. A miss then removes nothing,
    # because an offline node may have an earlier sample under the key.
    was_stored: bool
    attempts: int = 0


class Remover(PerProcess):
    def __init__(self, store: Store, attempts: int) -> None:
        self._store = store
        self._attempts = attempts
        super().__init__()

    def _reset(self) -> None:
        self._changed = threading.Condition()  # Guards the rest.
        self._waiting: deque[Removal] = deque()
        self._given_up: deque[bytes] = deque(maxlen=_MAX_RETRIES_QUEUED)
        self._retrier: threading.Thread | None = None

    def remove(self, removal: Removal) -> None:
        """Remove a sample. An error from the store causes a retry, and is not raised."""
        try:
            failure = self._attempt(removal)
        except BaseException:
            self._retry_later(removal, "it was interrupted")
            raise
        if failure is not None:
            self._retry_later(removal, failure)

    def wait_for_retries(self, timeout: float, key: bytes | None = None) -> bool:
        """Wait until no retry is left, or none for `key`."""
        with self._changed:
            return self._changed.wait_for(
                lambda: not any(key in (None, removal.key) for removal in self._waiting), timeout
            )

    def close(self, timeout: float) -> None:
        if not self.wait_for_retries(timeout):
            logger.warning("tiffin: closed with %d samples not removed yet", len(self.unremoved()))

    def unremoved(self) -> list[bytes]:
        with self._changed:
            return [*self._given_up, *(removal.key for removal in self._waiting)]

    def _attempt(self, removal: Removal) -> str | None:
        """Try the removal once. Returns the reason if it failed."""
        removal.attempts += 1
        try:
            if not removal.was_stored or removal.attempts > 1:
                # A node reads requests in order, so once it answers, the call that failed can no
                # longer take effect. A read is no substitute: it does not reach a local node.
                self._store.stats()
            if self._should_remove(removal):
                self._store.remove(removal.key, force=True)
        except Error as error:
            return str(error)
        return None

    def _should_remove(self, removal: Removal) -> bool:
        if removal.identity is None:
            return True
        start = bytearray(IDENTITY_BYTES)
        if self._store.get_into(removal.key, start, offset=0) is None:
            return removal.was_stored
        return start == removal.identity

    def _retry_later(self, removal: Removal, failure: str) -> None:
        with self._changed:
            if removal.attempts >= self._attempts or len(self._waiting) >= _MAX_RETRIES_QUEUED:
                self._given_up.append(removal.key)
                message = (
                    "tiffin: sample %s may still be stored; attempt %d to remove it failed: %s"
                )
                logger.warning(message, format_key(removal.key), removal.attempts, failure)
                return
            self._waiting.append(removal)
            if self._retrier is None:
                thread = threading.Thread(target=self._retry, name="tiffin-remove", daemon=True)
                thread.start()
                self._retrier = thread

    def _retry(self) -> None:
        while True:
            time.sleep(_RETRY_SECONDS)
            with self._changed:
                if self._retrier is not threading.current_thread():
                    return  # Ctrl-C interrupted this thread's start, so another may be running.
                due = list(self._waiting)
            for removal in due:
                failure = self._attempt(removal)
                with self._changed:
                    self._waiting.remove(removal)
                    if failure is not None:
                        self._retry_later(removal, failure)
                    self._changed.notify_all()
            with self._changed:
                if not self._waiting:
                    self._retrier = None
                    return
