"""Reads a request's errand, and tells whoever sent it what was reused."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import tiffin
from tiffin._adapter.client import ReconnectingClient
from tiffin._errands import REPORTS_NAMESPACE, Errand, Report, read_errand
from tiffin.vllm._log import warn

# Beyond this many, reports are dropped.
_MAX_UNPUBLISHED = 1024


def errand_of(request: Any) -> Errand | None:
    """None for a plain request."""
    try:
        errand = read_errand(request.kv_transfer_params, request.num_prompt_tokens)
    except tiffin.InvalidArgument as error:
        warn("errand", "a request runs as a plain one: %s", error)
        return None
    return None if errand == Errand() else errand


class Reporter:
    """Publishes on a thread of its own, so that no call waits."""

    def __init__(self, client: ReconnectingClient) -> None:
        self._client = client
        self._thread = ThreadPoolExecutor(1, "tiffin-report")
        self._room = threading.BoundedSemaphore(_MAX_UNPUBLISHED)

    def publish(self, errand: Errand, report: Report) -> None:
        if report.fallback is not None and errand.store:
            warn("unstored", "a document is not stored: %s", report.fallback)
        elif report.fallback is not None:
            warn("unstitched", "a request falls back to exact prefixes: %s", report.fallback)
        if errand.report is None:
            return
        if self._room.acquire(blocking=False):
            self._thread.submit(self._put, errand, report)
        else:
            warn("reports", "reports are dropped, since %d wait for the node", _MAX_UNPUBLISHED)

    def decline(self, request: Any, reason: str) -> None:
        """For an engine that runs without the store."""
        if (errand := errand_of(request)) is not None:
            fallback = reason if errand.store or errand.mode != "exact" else None
            self.publish(errand, Report("exact", fallback, 0, errand.covered_by_prefix(0)))

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _put(self, errand: Errand, report: Report) -> None:
        try:
            with contextlib.suppress(tiffin.Error), self._client.store(REPORTS_NAMESPACE) as store:
                report.publish(store, errand)
        finally:
            self._room.release()
