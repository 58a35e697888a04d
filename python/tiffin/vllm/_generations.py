"""Which namespace an engine's blocks belong to, as its weights are updated."""

import contextlib
import secrets
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

import tiffin
from tiffin import kv
from tiffin.vllm._link import Link
from tiffin.vllm._settings import Settings

_MAX_STALE = 64


class Generations:
    """After a reset the weights may no longer be those that the keys name.

    So each reset begins a namespace that no engine with other weights can be using. Dropping the
    one before frees its room, but no answer depends on that.
    """

    def __init__(self, layout: kv.Layout, settings: Settings, link: Link) -> None:
        self._first = self.namespace = f"{settings.namespace}/{layout.digest.hex()}"
        self._series = settings.update_series or secrets.token_hex(16)
        self._resets = 0
        self._link = link
        self._stale: deque[str] = deque(maxlen=_MAX_STALE)
        self._thread = ThreadPoolExecutor(1, "tiffin-reset")
        self._retry: Future[None] | None = None

    def begin_next(self) -> None:
        """Waits for the node, up to the timeout."""
        self._stale.append(self.namespace)
        self._resets += 1
        self.namespace = f"{self._first}/{self._series}/{self._resets}"
        self._thread.submit(self._drop_stale).result()

    def retry(self) -> None:
        """Drop, in the background, what a node that was away still has."""
        if self._stale and (self._retry is None or self._retry.done()):
            self._retry = self._thread.submit(self._drop_stale)

    def close(self) -> None:
        self._thread.shutdown(wait=False)

    def _drop_stale(self) -> None:
        with contextlib.suppress(tiffin.Error):
            while self._stale:
                with self._link.store(self._stale[0]) as store:
                    store.invalidate()
                self._stale.popleft()
