"""Publishes vLLM KV events, so that routers can see which blocks this engine can load."""

import math
import threading
import time
from functools import partial

import tiffin
from tiffin import kv
from tiffin._adapter.client import ReconnectingClient
from tiffin.vllm._block_tracker import BlockTracker, EndedTransfer
from tiffin.vllm._internals.events import KvEventFactory
from tiffin.vllm._log import warn
from tiffin.vllm._messages import TransferSetup
from tiffin.vllm._published import PublishedBlocks
from tiffin.vllm._transfers import Transfer

_MAX_QUEUED = 4096  # Further transfers are not published.
_ROUND_SECONDS = 0.1
# A subscriber learns that it has missed events, and asks for a replay, only from a later batch.
_HEARTBEAT_SECONDS = 1.0


class KvEventPublisher:
    """The methods only leave work for a thread, which publishes also while the engine is idle.

    `republish_interval` is 0 for never. With `may_write` false, the store is only read.
    """

    def __init__(
        self,
        factory: KvEventFactory,
        setup: TransferSetup,
        client: ReconnectingClient,
        namespace: str,
        may_write: bool,
        republish_interval: float,
    ) -> None:
        self._client = client
        self._republish_interval = republish_interval or math.inf
        self._closed = threading.Event()
        # Routers drop the store's blocks too on vLLM's `AllBlocksCleared`.
        self._was_cleared = threading.Event()
        self._sink = factory.open_sink(on_cleared=self._was_cleared.set)
        # The lock guards these two, and is never held during a call.
        self._lock = threading.Lock()
        self._next_namespace: str | None = namespace
        self._transfers: list[EndedTransfer] = []
        # Only the thread uses the rest.
        self._namespace = namespace
        self._published = PublishedBlocks(factory, self._sink)
        self._new_tracker = partial(
            BlockTracker,
            factory,
            setup,
            self._published,
            is_local=client.is_local,
            may_write=may_write,
        )
        self._tracker: BlockTracker | None = None
        self._republished_at = time.monotonic()
        threading.Thread(target=self._run, name="tiffin-events", daemon=True).start()

    def publish_blocks(self, namespace: str, prompt: kv.Prompt, transfer: Transfer) -> None:
        """Publish the blocks of an ended transfer that the store holds in `namespace`."""
        state, span = transfer.state, (transfer.start, transfer.stop)
        ended = EndedTransfer(
            namespace, state.request, prompt, *span, transfer.locations, may_record=state.saves
        )
        with self._lock:
            if len(self._transfers) < _MAX_QUEUED:
                self._transfers.append(ended)

    def start_over(self, namespace: str) -> None:
        """Withdraw all blocks, and publish those that the node has in `namespace`."""
        with self._lock:
            self._next_namespace, self._transfers = namespace, []

    def close(self) -> None:
        self._closed.set()

    def _run(self) -> None:
        while not self._closed.wait(_ROUND_SECONDS):
            try:
                self._update()
                self._repeat()
            except Exception as error:
                # Nothing else would report the end of this thread.
                if not self._closed.is_set():
                    warn("events", "KV events start over after an error: %r", error)
                    with self._lock:
                        self._next_namespace = self._next_namespace or self._namespace

    def _update(self) -> None:
        with self._lock:
            namespace, self._next_namespace = self._next_namespace, None
            transfers, self._transfers = self._transfers, []
        if namespace is not None:
            self._namespace = namespace
            self._withdraw()
        try:
            with self._client.store(self._namespace) as store:
                self._tracker = self._tracker or self._new_tracker(self._namespace)
                self._tracker.update(store, transfers)
        except tiffin.Error:
            # The engine cannot load from this node now. Its records restore the blocks later.
            self._withdraw()

    def _withdraw(self) -> None:
        self._tracker = None
        self._published.remove_all()

    def _repeat(self) -> None:
        now = time.monotonic()
        if self._was_cleared.is_set() or now > self._republished_at + self._republish_interval:
            self._was_cleared.clear()
            self._published.republish()
            self._republished_at = time.monotonic()
        if now > self._sink.published_at + _HEARTBEAT_SECONDS:
            self._sink.publish([])
