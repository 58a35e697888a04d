"""A process's way to the node, which may be absent, stalled or back again at any time."""

import contextlib
import threading
import time
from collections.abc import Iterator

import tiffin
from tiffin.vllm import _host_node
from tiffin.vllm._log import warn
from tiffin.vllm._settings import Settings

# After a timeout, calls fail at once for this long, so that they do not each wait in turn.
_REST_SECONDS = 5.0


class Link:
    """For any number of threads. Only its properties are sure not to block."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._lock = threading.Lock()
        self._address = settings.address
        self._store: tiffin.Store | None = None
        self._needs_election = not settings.address
        self._rest_until = 0.0

    @property
    def is_resting(self) -> bool:
        return time.monotonic() < self._rest_until

    @property
    def is_local(self) -> bool:
        """Whether it reaches the node through shared memory, and not over the network."""
        return "://" not in self._settings.address

    @contextlib.contextmanager
    def store(self, namespace: str) -> Iterator[tiffin.Store]:
        """Raises `tiffin.Error`, and logs any that the block raises."""
        if self.is_resting:
            raise tiffin.Unavailable("the node has just failed, and is left alone for a moment")
        store = None
        try:
            store = self._connected()
            yield store.namespace(namespace)
        except tiffin.Error as error:
            warn(type(error).__name__, "the store failed, so KV is recomputed: %s", error)
            elects = not self._settings.address
            if isinstance(error, tiffin.Timeout) or (elects and store is None):
                self._rest_until = time.monotonic() + _REST_SECONDS
            # The node may have died. The error may also be a GPU's, so the connection is kept.
            self._needs_election |= elects and isinstance(error, tiffin.Unavailable)
            raise

    def close(self) -> None:
        self._rest_until = float("inf")
        if self._store is not None:
            self._store.close()

    def _connected(self) -> tiffin.Store:
        settings = self._settings
        if (store := self._store) is not None and not self._needs_election:
            return store
        if not self._lock.acquire(timeout=settings.timeout):
            raise tiffin.Timeout("the node is still starting")
        try:
            if self._needs_election:
                # This is always the same path, to which an open connection returns by itself.
                self._address = _host_node.join_or_start(settings)
                self._needs_election = False
            if self._store is None:
                self._store = tiffin.connect(
                    self._address,
                    settings.timeout,
                    settings.token(),
                    copy_threads=settings.copy_threads,
                    gpu_direct=settings.gpu_direct,
                )
            return self._store
        finally:
            self._lock.release()
