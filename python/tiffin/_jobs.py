"""Jobs: store calls that run in the background."""

import os
import threading
import weakref
from collections.abc import Callable, Generator
from typing import Any, Generic, TypeVar

from tiffin import _native

T = TypeVar("T")


class Job(Generic[T]):
    """A call that runs in the background, from one of the `submit_*` methods.

    Do not read or change the call's buffers until the job is done. A job can be awaited with
    asyncio. Dropping it does not cancel it.
    """

    def __init__(self, native: _native.Job, wrap: Callable[[Any], T] | None = None) -> None:
        self._native = native
        self._wrap = wrap

    def done(self) -> bool:
        """Return whether the call has ended, without blocking."""
        return self._native.wait(0.0)

    def wait(self, timeout: float | None = None) -> bool:
        """Wait up to `timeout` seconds for the call to end. Returns `done()`."""
        return self._native.wait(timeout)

    def result(self) -> T:
        """Wait for the call to end, then return its result or raise its error."""
        value: T = self._native.result()
        return value if self._wrap is None else self._wrap(value)

    def cancel(self) -> None:
        """Stop the call. When this returns, nothing touches its buffers any more.

        `result()` then raises `Cancelled`, unless the call had ended first.
        """
        self._native.cancel()

    def fileno(self) -> int:
        """Return a descriptor that becomes readable when the job is done, as for `select`."""
        return self._native.descriptor()

    def __await__(self) -> Generator[Any, None, T]:
        import asyncio  # Imported here because that is slow, and any caller has loaded it already.

        if not self.done():
            loop = asyncio.get_running_loop()
            ended = asyncio.Event()
            # An event loop allows one reader per descriptor, and several tasks may await this job.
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


class JobRegistry:
    """Keeps one connection's jobs alive, so that dropping a `Job` does not cancel it."""

    _jobs: list[_native.Job]
    _prune_at: int

    def __init__(self) -> None:
        self._reset()
        _REGISTRIES.add(self)

    def submit(
        self,
        task: "_native.Task[Any]",
        timeout: float | None,
        wrap: Callable[[Any], T] | None = None,
    ) -> Job[T]:
        native = task.submit(timeout)
        with self._lock:
            self._jobs.append(native)
            # Pruning only when the list has doubled keeps the amortised cost of a submit constant.
            if len(self._jobs) >= self._prune_at:
                self._jobs = [job for job in self._jobs if not job.wait(0.0)]
                self._prune_at = 2 * len(self._jobs) + 1
        return Job(native, wrap)

    def cancel_all(self) -> None:
        with self._lock:
            jobs, self._jobs = self._jobs, []
        for job in jobs:
            job.cancel()

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._jobs = []
        self._prune_at = 1


_REGISTRIES: "weakref.WeakSet[JobRegistry]" = weakref.WeakSet()


def _reset_after_fork() -> None:
    for registry in _REGISTRIES:
        registry._reset()


os.register_at_fork(after_in_child=_reset_after_fork)
