"""Forced removal, with retry.

The caller's thread makes the first attempt, and a background thread the others. Each attempt first
reads whose value the key has, so that it spares another put's.
"""

import logging
import threading
import time
from collections import deque
from dataclasses import dataclass

from tiffin._store import Store
from tiffin.errors import Error
from tiffin.samples._arguments import shown
from tiffin.samples._fork import PerProcess
from tiffin.samples._format import IDENTITY_BYTES

DEFAULT_ATTEMPTS = 20
MAX_ATTEMPTS = 10_000
_PAUSE_SECONDS = 0.5
_MAX_WAITING = 10_000

log = logging.getLogger("tiffin")


@dataclass(eq=False)
class Removal:
    key: bytes
    identity: bytes | None  # How the value starts. None removes any.
    # Otherwise its put is in doubt. A miss may then hide an earlier sample on a node that is away.
    was_stored: bool
    attempts: int = 0


class Remover(PerProcess):
    def __init__(self, store: Store, attempts: int) -> None:
        self._store = store
        self._attempts = attempts
        super().__init__()

    def _start_afresh(self) -> None:
        self._changed = threading.Condition()  # Guards the rest.
        self._waiting: deque[Removal] = deque()
        self._given_up: deque[bytes] = deque(maxlen=_MAX_WAITING)
        self._retrier: threading.Thread | None = None

    def remove(self, removal: Removal) -> None:
        """Raises none of the store's errors."""
        try:
            failure = self._attempt(removal)
        except BaseException:
            self._retry_later(removal, "it was interrupted")
            raise
        if failure is not None:
            self._retry_later(removal, failure)

    def settle(self, timeout: float, key: bytes | None = None) -> bool:
        """Wait until no retry is left, or none for `key`."""
        with self._changed:
            return self._changed.wait_for(
                lambda: not any(key in (None, removal.key) for removal in self._waiting), timeout
            )

    def close(self, timeout: float) -> None:
        if not self.settle(timeout):
            log.warning("tiffin: closed with %d samples not removed yet", len(self.unremoved()))

    def unremoved(self) -> list[bytes]:
        with self._changed:
            return [*self._given_up, *(removal.key for removal in self._waiting)]

    def _attempt(self, removal: Removal) -> str | None:
        """Returns why it failed."""
        removal.attempts += 1
        try:
            if not removal.was_stored or removal.attempts > 1:
                # A node reads requests in order, so once it answers, the call that failed can no
                # longer take effect. A read would not do: it bypasses a local node.
                self._store.stats()
            if self._is_due(removal):
                self._store.remove(removal.key, force=True)
        except Error as error:
            return str(error)
        return None

    def _is_due(self, removal: Removal) -> bool:
        if removal.identity is None:
            return True
        start = bytearray(IDENTITY_BYTES)
        if self._store.get_into(removal.key, start, offset=0) is None:
            return removal.was_stored
        return start == removal.identity

    def _retry_later(self, removal: Removal, failure: str) -> None:
        with self._changed:
            if removal.attempts >= self._attempts or len(self._waiting) >= _MAX_WAITING:
                self._given_up.append(removal.key)
                message = (
                    "tiffin: sample %s may still be stored; attempt %d to remove it failed: %s"
                )
                log.warning(message, shown(removal.key), removal.attempts, failure)
                return
            self._waiting.append(removal)
            if self._retrier is None:
                thread = threading.Thread(target=self._retry, name="tiffin-remove", daemon=True)
                thread.start()
                self._retrier = thread

    def _retry(self) -> None:
        while True:
            time.sleep(_PAUSE_SECONDS)
            with self._changed:
                if self._retrier is not threading.current_thread():
                    return  # Ctrl-C cut its start short, so another may be running.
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
