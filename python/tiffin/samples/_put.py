"""Defines `Put`, the handle that `Writer.put` returns."""

import os
import threading

from tiffin._options import Key
from tiffin.errors import Error, InvalidArgument, Timeout
from tiffin.samples._arguments import seconds


class Put:
    """Tracks a sample that a writer has accepted. Dropping the handle does not cancel the put."""

    def __init__(self, key: Key) -> None:
        self.key = key
        self._process = os.getpid()
        self._ended = threading.Event()
        self._error: Error | None = None
        self._is_reported = False  # Whether the error has been raised to the caller.

    def done(self) -> bool:
        """Return whether the sample is stored or has failed, without blocking."""
        return self._ended.is_set()

    def wait(self, timeout: float | None = None) -> bool:
        """Wait up to `timeout` seconds for the put to end. Returns `done()`."""
        limit = None if timeout is None else seconds(timeout)
        if self.done():
            return True
        if self._process != os.getpid():
            raise InvalidArgument("this put belongs to the parent process; wait for it there")
        return self._ended.wait(limit)

    def result(self, timeout: float | None = None) -> None:
        """Wait until the sample is stored. Raises the put's error if it failed."""
        if not self.wait(timeout):
            raise Timeout(f"sample {self.key!r} is still pending after {timeout:g} s")
        if self._error is not None:
            self._is_reported = True
            raise type(self._error)(f"sample {self.key!r} was not stored: {self._error}")

    def _end(self, error: Error | None) -> None:
        self._error = error
        self._ended.set()
