"""Calls that run in the background."""

import os
import threading
import weakref
from collections.abc import Callable, Generator
from typing import Any, Generic, TypeVar

from tiffin import _native

T = TypeVar("T")


class Job(Generic[T]):
    """A submitted call. Leave its buffers alone until it is done. It can also be awaited."""

    def __init__(self, native: _native.Job, wrap: Callable[[Any], T] | None = None) -> None:
        self._native = native
        self._wrap = wrap

    def done(self) -> bool:
        """Whether the call has ended. Never blocks."""
        return self._native.wait(0.0)

    def wait(self, timeout: float | None = None) -> bool:
        """Wait for the end, at most `timeout` seconds. Returns `done()`."""
        return self._native.wait(timeout)

    def result(self) -> T:
        """Wait for the end, then return or raise what the call did."""
        value: T = self._native.result()
        return value if self._wrap is None else self._wrap(value)

    def cancel(self) -> None:
        """Stop the call. When this returns, nothing touches its buffers any more.

        `result()` then raises `Cancelled`, unless the call had ended first.
        """
        self._native.cancel()

    def fileno(self) -> int:
        """A descriptor that is readable once the job is done, for `select` and event loops."""
        return self._native.descriptor()

    def __await__(self) -> Generator[Any, None, T]:
        import asyncio  # Slow to import, and loaded already wherever something is awaited.

        if not self.done():
            loop = asyncio.get_running_loop()
            ended = asyncio.Event()
            # A loop takes one reader for a descriptor, and several tasks may await this job.
            descriptor = os.dup(self.fileno())
            loop.add_reader(descriptor, ended.set)
            try:
                yield from ended.wait().__await__()
            except asyncio.CancelledError:
                self.cancel()
                raise
            finally:
                loop.remove_reader(descriptor)
                os.close(descriptor)
        return self.result()


class Running:
    """The jobs of one connection. Dropping a `Job` must not cancel it, so they are kept here."""

    _jobs: list[_native.Job]
    _prune_at: int

    def __init__(self) -> None:
        self._start_afresh()
        _ALL_RUNNING.add(self)

    def submit(
        self,
        task: "_native.Task[Any]",
        timeout: float | None,
        wrap: Callable[[Any], T] | None = None,
    ) -> Job[T]:
        native = task.submit(timeout)
        with self._lock:
            self._jobs.append(native)
            # Looking only when the list has doubled keeps each submit at constant cost.
            if len(self._jobs) >= self._prune_at:
                self._jobs = [job for job in self._jobs if not job.wait(0.0)]
                self._prune_at = 2 * len(self._jobs) + 1
        return Job(native, wrap)

    def cancel_all(self) -> None:
        with self._lock:
            jobs, self._jobs = self._jobs, []
        for job in jobs:
            job.cancel()

    def _start_afresh(self) -> None:
        self._lock = threading.RLock()
        self._jobs = []
        self._prune_at = 1


_ALL_RUNNING: "weakref.WeakSet[Running]" = weakref.WeakSet()


def _forget_parents_jobs() -> None:
    for running in _ALL_RUNNING:
        running._start_afresh()


os.register_at_fork(after_in_child=_forget_parents_jobs)
