"""A queue for one kind of LMCache task, with its threads and its completion eventfd."""

import itertools
import os
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar

from tiffin._adapter.plugin import PluginClient

T = TypeVar("T")

_MAX_UNFINISHED = 4096
_MAX_UNCOLLECTED = 65536  # Beyond this, the oldest results are dropped.


class TaskQueue(Generic[T]):
    """Every task completes exactly once. Submitting never blocks, and never raises."""

    def __init__(self, name: str, threads: int, queue_timeout: float, client: PluginClient) -> None:
        self._name = name
        self._queue_timeout = queue_timeout
        self._client = client
        self._threads = ThreadPoolExecutor(threads, f"tiffin-{name}")
        self._lock = threading.Lock()
        self._ids = itertools.count()
        self._results: OrderedDict[int, T] = OrderedDict()
        self._is_closed = False
        self.unfinished = 0
        self.descriptor = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)

    def submit(self, work: Callable[[], T], failure: T) -> int:
        """`failure` is the result if the queue is full, or the work waits too long or raises.

        A result of None is not recorded.
        """
        with self._lock:
            task = next(self._ids)
            if not self._is_closed and self.unfinished < _MAX_UNFINISHED:
                self._threads.submit(self._run, task, work, failure, time.monotonic())
                self.unfinished += 1
                return task
            self._finish(task, failure)
        self._client.warn(
            self._name, "a %s task failed, as its queue is full or closed", self._name
        )
        return task

    def take(self, task: int) -> T | None:
        with self._lock:
            return self._results.pop(task, None)

    def take_all(self) -> dict[int, T]:
        with self._lock:
            results, self._results = self._results, OrderedDict()
        return results

    def close(self) -> None:
        """Returns once all tasks have ended."""
        with self._lock:
            self._is_closed = True
        self._threads.shutdown()
        with self._lock:
            if self.descriptor >= 0:
                os.close(self.descriptor)
                self.descriptor = -1

    def _run(self, task: int, work: Callable[[], T], result: T, submitted: float) -> None:
        try:
            if time.monotonic() - submitted <= self._queue_timeout:
                result = work()
            else:
                self._client.warn(self._name, "a %s task failed, as it waited too long", self._name)
        except Exception as error:  # Otherwise LMCache would wait for this task forever.
            self._client.warn(f"{self._name} error", "a %s task failed: %r", self._name, error)
        with self._lock:
            self.unfinished -= 1
            self._finish(task, result)

    def _finish(self, task: int, result: T) -> None:
        if result is None:
            return
        self._results[task] = result
        if len(self._results) > _MAX_UNCOLLECTED:
            self._results.popitem(last=False)
        if self.descriptor >= 0:
            os.eventfd_write(self.descriptor, 1)
