"""An adapter's connection to its node, which may be absent, stalled or restarted at any time."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

import tiffin
from tiffin._adapter.log import RateLimitedLog
from tiffin._adapter.settings import ClientSettings

_BACKOFF_SECONDS = 5.0


class ReconnectingClient:
    """Connects on first use, and is thread-safe. Its properties never block.

    A circuit breaker keeps a stalled node from costing every call a timeout. After a timeout, a
    failure that took more than half of `timeout`, or a failure to start a node, calls fail at once
    for `_BACKOFF_SECONDS`. Other failures are cheap, so the next call tries again.

    `start_node`, if given, starts a node unless one is running, and returns its address.
    """

    def __init__(
        self,
        settings: ClientSettings,
        log: RateLimitedLog,
        start_node: Callable[[], str] | None = None,
        gpu_direct: bool = False,
    ) -> None:
        self.warn = log.warn
        self._info = log.info
        self._settings = settings
        self._start_node = start_node
        self._gpu_direct = gpu_direct
        self._connect_lock = threading.Lock()
        self._address = settings.address
        self._store: tiffin.Store | None = None
        self._node_may_be_down = True
        self._was_unavailable = False
        self._is_closed = False
        self._retry_at = 0.0

    @property
    def circuit_open(self) -> bool:
        return self._is_closed or time.monotonic() < self._retry_at

    @property
    def is_local(self) -> bool:
        """Whether the node is reached through shared memory, and not over the network."""
        return "://" not in self._settings.address

    @contextlib.contextmanager
    def store(self, namespace: str) -> Iterator[tiffin.Store]:
        """Yield the store. Logs and re-raises any `tiffin.Error`, also from the `with` block."""
        if self.circuit_open:
            raise tiffin.Unavailable("the node failed a moment ago, so calls to it are suspended")
        started, store = time.monotonic(), None
        try:
            store = self._connect()
            yield store.namespace(namespace)
        except tiffin.Error as error:
            self._log_failure(error)
            now = time.monotonic()
            is_slow = now - started > self._settings.timeout / 2
            start_failed = store is None and self._start_node is not None
            if isinstance(error, tiffin.Timeout) or is_slow or start_failed:
                self._retry_at = now + _BACKOFF_SECONDS
            # The flag makes the next call run `start_node`, if there is one. The store is not
            # closed: `Unavailable` can also mean a GPU failure while the node is healthy, and after
            # a real outage the store reconnects by itself.
            self._node_may_be_down |= isinstance(error, tiffin.Unavailable)
            self._was_unavailable |= isinstance(error, tiffin.Unavailable | tiffin.Timeout)
            raise
        if self._was_unavailable:
            self._was_unavailable = False
            self._info("recovered", "the node at %s answers again", self._address)

    def close(self) -> None:
        """Cancel the calls in progress, and end all leases."""
        self._is_closed = True
        if self._store is not None:
            self._store.close()

    def _on_connect(self, store: tiffin.Store) -> None:
        """Called once, after the first connection."""

    def _log_failure(self, error: tiffin.Error) -> None:
        if not self._is_closed:
            self.warn(type(error).__name__, "the store failed, so KV is recomputed: %s", error)

    def _connect(self) -> tiffin.Store:
        settings = self._settings
        if self._store is not None and not (self._start_node and self._node_may_be_down):
            return self._store
        if not self._connect_lock.acquire(timeout=settings.timeout):
            raise tiffin.Timeout("another thread is still starting or connecting to the node")
        try:
            if self._start_node and self._node_may_be_down:
                # The address never changes, and an open store reconnects to it by itself.
                self._address = self._start_node()
                self._node_may_be_down = False
            if self._store is None and not self._is_closed:
                self._store = tiffin.connect(
                    self._address,
                    settings.timeout,
                    token_file=settings.token_file or None,
                    copy_threads=settings.copy_threads,
                    gpu_direct=self._gpu_direct,
                )
                self._on_connect(self._store)
            if self._store is None or self._is_closed:
                self.close()  # A `close` that ran during the connect did not see this store.
                raise tiffin.Cancelled("the adapter was closed")
            return self._store
        finally:
            self._connect_lock.release()
