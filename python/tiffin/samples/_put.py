"""The handle of an asynchronous put."""

import os
import threading

from tiffin._options import Key
from tiffin.errors import Error, InvalidArgument, Timeout
from tiffin.samples._arguments import seconds


class Put:
    """A sample that a writer has accepted. Dropping this changes nothing."""

    def __init__(self, key: Key) -> None:
        self.key = key
        self._process = os.getpid()
        self._ended = threading.Event()
        self._error: Error | None = None
        self._is_reported = False  # Whether the caller has been given the error.

    def done(self) -> bool:
        """Whether the sample is stored, or has failed. Never blocks."""
        return self._ended.is_set()

    def wait(self, timeout: float | None = None) -> bool:
        """Wait for the end, at most `timeout` seconds. Returns `done()`."""
        limit = None if timeout is None else seconds(timeout)
        if self.done():
            return True
        if self._process != os.getpid():
            raise InvalidArgument("this put belongs to the parent process; wait for it there")
        return self._ended.wait(limit)

    def result(self, timeout: float | None = None) -> None:
        """Return once the sample is stored, or raise why it is not."""
        if not self.wait(timeout):
            raise Timeout(f"sample {self.key!r} is still on its way after {timeout:g} s")
        if self._error is not None:
            self._is_reported = True
            raise type(self._error)(f"sample {self.key!r} was not stored: {self._error}")

    def _end(self, error: Error | None) -> None:
        self._error = error
        self._ended.set()
