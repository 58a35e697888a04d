"""Estimates the prefill time that loads have saved, and reports it to the node."""

import contextlib

import tiffin
from tiffin import _native
from tiffin._adapter.client import ReconnectingClient
from tiffin.vllm._counters import Counters
from tiffin.vllm._lookups import Lookups

_REPORT_SECONDS = 0.001  # A smaller sum waits for more.


class SavedTime:
    """The loaded tokens at the engine's measured prefill rate, less the time of their loads.

    Loads that precede the first measured prefill are counted after it.
    """

    def __init__(self, lookups: Lookups, client: ReconnectingClient, counters: Counters) -> None:
        self._lookups = lookups
        self._client = client
        self._counters = counters
        self._tokens = 0
        self._load_seconds = 0.0

    def on_load(self, tokens: int, seconds: float) -> None:
        self._tokens += tokens
        self._load_seconds += seconds

    def report(self, namespace: str) -> None:
        """Does not block."""
        if not self._tokens or not (rate := self._lookups.prefill_rate.tokens_per_second):
            return
        # A slow load is made up for by later ones, since the counters cannot fall.
        if (seconds := self._tokens / rate - self._load_seconds) >= _REPORT_SECONDS:
            self._tokens, self._load_seconds = 0, 0.0
            self._counters.add(saved_prefill_seconds=seconds)
            self._lookups.submit(self._send, namespace, seconds)

    def _send(self, namespace: str, seconds: float) -> None:
        with contextlib.suppress(tiffin.Error), self._client.store(namespace) as store:
            _native.report_saved_time(store._client, seconds)
