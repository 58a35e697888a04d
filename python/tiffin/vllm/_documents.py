"""Scheduler-side handling of requests that store a document or are stitched from documents.

A request that may be stitched gets a unique salt on arrival, so that neither vLLM nor another
connector caches its approximate KV under the prompt's real block hashes. The original salt is
restored only if no load was ever started for the request.
"""

import math
import secrets
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import tiffin
from tiffin import kv
from tiffin._adapter.client import ReconnectingClient
from tiffin._document_request import DocumentRequest, Report, Span, parse_document_request
from tiffin.vllm._engine_info import EngineInfo
from tiffin.vllm._internals.requests import set_cache_salt
from tiffin.vllm._lookups import Lookups, RequestState
from tiffin.vllm._messages import DocumentTransfer, TransferSetup
from tiffin.vllm._reporter import ReportPublisher
from tiffin.vllm._settings import Settings
from tiffin.vllm._transfer_params import is_handed_off, is_pulled
from tiffin.vllm._transfers import Transfer, Transfers

DEFAULT_SHARE = 0.3
# Further requests wait until a search ends.
_MAX_SEARCHES = 64


class _Segment(NamedTuple):
    """The preamble or one document of a prompt."""

    document: kv.Document
    span: Span
    keys: list[str]  # The keys of all ranks.


@dataclass
class _Attempt:
    state: RequestState
    doc_request: DocumentRequest
    report: Report
    salt: str | None  # The salt that the request arrived with.
    exact_salt: str | None  # The salt that it uses while it is not stitched.
    load_limit: int = 0  # Documents are loaded up to this token at most.
    local_tokens: int = 0  # The load starts here. It is nonzero only after a preemption.
    search: Future[list[_Segment]] | None = None
    deadline: float | None = None
    segments: list[_Segment] | None = None  # The result of the search.
    awaits_save: bool = False
    has_loaded: bool = False  # True as soon as a load has started.
    has_run: bool = False


class Documents:
    """Runs on vLLM's scheduler thread, and never waits for the node."""

    def __init__(
        self,
        engine: EngineInfo,
        settings: Settings,
        setup: TransferSetup,
        client: ReconnectingClient,
        lookups: Lookups,
        transfers: Transfers,
    ) -> None:
        self._may_store = engine.is_producer
        self._block_tokens = engine.block_tokens
        self._timeout = settings.lookup_timeout
        self._refusal = setup.document_refusal
        self._formats = sorted(set(setup.document_formats.values()))
        self._client = client
        self._lookups = lookups
        self._transfers = transfers
        self._publisher = ReportPublisher(client)
        self._attempts: dict[str, _Attempt] = {}
        self._searching: set[str] = set()

    def on_new_request(self, state: RequestState) -> None:
        request = state.request
        try:
            doc_request = parse_document_request(
                request.kv_transfer_params, request.num_prompt_tokens
            )
        except tiffin.InvalidArgument as error:
            state.refuse(error)
            return
        if doc_request == DocumentRequest():
            return
        report = Report(doc_request.mode, document_tokens=doc_request.covered_by_prefix(0))
        attempt = _Attempt(state, doc_request, report, request.cache_salt, request.cache_salt)
        self._attempts[request.request_id] = attempt
        if doc_request.prefixes is not None:
            state.prefixes, state.saves = (
                doc_request.prefixes,
                self._may_store and not state.must_not_save,
            )
            # The epoch keeps later requests from hitting a deleted document in vLLM's own cache.
            attempt.exact_salt = f"{attempt.salt or ''}:{doc_request.prefixes.epoch}"
            self._set_salt(state, attempt.exact_salt)
        if doc_request.mode == "exact" and not doc_request.store:
            return
        if reason := self._unsupported_reason(state, doc_request):
            self._fall_back(attempt, reason)
        elif doc_request.store:
            attempt.awaits_save = True
        elif (
            load_limit := _load_limit(doc_request, request.num_prompt_tokens)
        ) > doc_request.documents[0][0]:
            attempt.load_limit, state.is_stitched = load_limit, True
            self._set_salt(state, f"{attempt.salt or ''}:tiffin-{secrets.token_hex(16)}")

    def is_ready(self, request_id: str) -> bool:
        """False while the keys of the document that the request stores are being computed."""
        attempt = self._attempts.get(request_id)
        return attempt is None or not attempt.awaits_save or self._advance_search(attempt, None)

    def match(self, request_id: str, local_tokens: int, namespace: str) -> int | None:
        """Return how many tokens of a stitched request can be loaded, or None to retry later."""
        attempt = self._attempts[request_id]
        if not attempt.state.loads:
            return 0
        if not self._advance_search(attempt, namespace + attempt.state.salt_suffix):
            return None
        segments = attempt.state.loadable_keys() and attempt.segments
        stop = min(attempt.load_limit, segments[-1].span[1]) if segments else 0
        if attempt.has_loaded or stop > attempt.doc_request.documents[0][0]:
            attempt.local_tokens = local_tokens
            return max(0, stop - local_tokens)
        self._fall_back(attempt, "the first document or its preamble is not stored")
        attempt.state.is_stitched = False
        self._set_salt(attempt.state, attempt.exact_salt)
        return None  # The retry makes vLLM look up its own cache with the restored salt.

    def admit(self, request_id: str, blocks: Any, tokens_to_load: int) -> None:
        attempt = self._attempts[request_id]
        # Clearing the segments makes a preempted request search again.
        segments, attempt.segments = attempt.segments or [], None
        if tokens_to_load:
            attempt.has_loaded, start = True, attempt.local_tokens
            transfer = Transfer(attempt.state, start, start + tokens_to_load, is_load=True)
            transfer.on_end = partial(self._after_load, attempt)
            self._start(transfer, segments, blocks.get_block_ids())

    def on_step(self, request_id: str, block_state: Any, namespace: str, may_save: bool) -> None:
        """Called when a step runs this request. `may_save` is true if its keys match its KV."""
        if (attempt := self._attempts.get(request_id)) is None:
            return
        state, doc_request, report = attempt.state, attempt.doc_request, attempt.report
        if not attempt.has_run:
            report.reused_tokens = state.request.num_computed_tokens
            report.document_tokens = doc_request.covered_by_prefix(report.reused_tokens)
            if state.is_stitched and not any(report.document_tokens):
                self._fall_back(attempt, "the documents could not be loaded")
            attempt.has_run = True
            if not attempt.awaits_save:
                self._publisher.publish(doc_request, report)
        if not attempt.awaits_save or state.computed_tokens < doc_request.documents[0][1]:
            return
        attempt.awaits_save = False
        if not may_save:
            self._fall_back(attempt, "the weights are unknown, or have changed under vLLM's cache")
        if report.fallback is not None or not attempt.segments:
            self._publisher.publish(doc_request, report)
            return
        transfer = Transfer(state, 0, doc_request.documents[0][1])
        transfer.on_end = partial(
            self._after_save, attempt, attempt.segments, namespace + state.salt_suffix
        )
        self._start(transfer, attempt.segments, block_state.get_block_ids(request_id))

    def reset_search(self, request_id: str) -> None:
        """Called when the keys or the namespace change. A request that has run cannot retry."""
        if (attempt := self._attempts.get(request_id)) is None:
            return
        self._end_search(attempt, [])
        if not attempt.has_run:
            attempt.segments = None
        elif attempt.awaits_save:
            self._fall_back(attempt, "the weights changed while its prompt ran")

    def finish(self, request_id: str) -> None:
        if (attempt := self._attempts.pop(request_id, None)) is None:
            return
        self._end_search(attempt, [])
        if attempt.awaits_save or not attempt.has_run:
            if attempt.awaits_save or attempt.doc_request.mode != "exact":
                self._fall_back(attempt, "the request ended before its prompt had run")
            self._publisher.publish(attempt.doc_request, attempt.report)

    def close(self) -> None:
        self._publisher.close()

    def _unsupported_reason(self, state: RequestState, doc_request: DocumentRequest) -> str:
        request = state.request
        if self._refusal:
            return self._refusal
        if request.mm_features or request.prompt_embeds is not None or request.resumable:
            return "the request has media, prompt embeddings or streaming input"
        if doc_request.store:
            if state.must_not_save:
                return state.usage.error or "the request's hints forbid saving"
            return "" if self._may_store else "this engine is a kv_consumer"
        # The decoding engine would treat the stitched KV as exact, and cache it under exact keys.
        if is_handed_off(request):
            return "the request's KV is handed to a decoding engine"
        if not state.loads or is_pulled(request) or request.skip_reading_external_kv:
            return "this request or engine loads no KV"
        return "" if doc_request.documents else "the request names no documents"

    @staticmethod
    def _fall_back(attempt: _Attempt, reason: str) -> None:
        """Record the first reason for a fallback. A published report is not changed."""
        is_published = attempt.has_run and not attempt.doc_request.store
        if attempt.report.fallback is None and not is_published:
            attempt.report.mode, attempt.report.fallback = "exact", reason

    def _set_salt(self, state: RequestState, salt: str | None) -> None:
        set_cache_salt(state.request, salt)
        self._lookups.start_keys(state)

    def _advance_search(self, attempt: _Attempt, namespace: str | None) -> bool:
        """Returns whether the search is done. Without a namespace, it only computes keys."""
        state = attempt.state
        if attempt.segments is not None:
            return True
        if attempt.deadline is None:
            if len(self._searching) >= _MAX_SEARCHES:
                return False
            self._searching.add(state.request.request_id)
            attempt.deadline = time.monotonic() + self._timeout
        if attempt.search is None and self._lookups.is_done(state.keys):
            if (keys := state.current_keys()) is None:
                return self._end_search(attempt, [], "the request's adapter cannot be identified")
            make_document = partial(
                kv.Document, adapter=keys.adapter_digest, salt=attempt.salt or None
            )
            attempt.search = self._lookups.submit(self._search, attempt, make_document, namespace)
            # Restart the deadline, since a long step may have used it up before the search began.
            attempt.deadline = time.monotonic() + self._timeout
        if attempt.search is not None and self._lookups.is_done(attempt.search):
            if isinstance(error := attempt.search.exception(), tiffin.Error):
                return self._end_search(attempt, [], f"the store failed: {error}")
            return self._end_search(attempt, attempt.search.result())
        is_late = time.monotonic() >= attempt.deadline
        return is_late and self._end_search(attempt, [], "the lookup took over lookup_timeout")

    def _end_search(self, attempt: _Attempt, segments: list[_Segment], failure: str = "") -> bool:
        if attempt.search is not None:
            attempt.search.cancel()
        attempt.segments, attempt.search, attempt.deadline = segments, None, None
        self._searching.discard(attempt.state.request.request_id)
        if failure:
            self._fall_back(attempt, failure)
        return True

    def _search(
        self, attempt: _Attempt, make_document: Callable[..., kv.Document], namespace: str | None
    ) -> list[_Segment]:
        """Return the leading segments, up to a gap or a missing one. Runs on a lookup thread."""
        spans, tokens = attempt.doc_request.documents, attempt.state.request.prompt_token_ids
        preamble = tokens[: spans[0][0]]
        segments: list[_Segment] = []
        for start, stop in ((0, len(preamble)), *spans) if len(preamble) else spans:
            if segments and start != segments[-1].span[1]:
                break
            document = make_document(tokens[start:stop], preamble=preamble if start else ())
            keys = [key for page_format in self._formats for key in document.keys(page_format)]
            segments.append(_Segment(document, (start, stop), keys))
        if namespace is None:
            return segments
        wanted = [key for segment in segments for key in segment.keys]
        with self._client.store(namespace) as store:
            found = dict(zip(wanted, store.exists_many(wanted, timeout=self._timeout), strict=True))
        stored = [all(found[key] is True for key in segment.keys) for segment in segments]
        return segments[: [*stored, False].index(False)]

    def _start(
        self, transfer: Transfer, segments: list[_Segment], block_ids: Sequence[Sequence[int]]
    ) -> None:
        start, stop = transfer.start, transfer.stop
        placed = [
            (segment.document, segment.span[0])
            for segment in segments
            if segment.span[0] < stop and segment.span[1] > start
        ]
        blocks = [
            list(table[: math.ceil(stop / size)])
            for table, size in zip(block_ids, self._block_tokens, strict=True)
        ]
        self._transfers.start_documents(
            transfer, DocumentTransfer(placed, blocks, start, stop, transfer.state.salt_suffix)
        )

    def _after_load(self, attempt: _Attempt, ok: bool) -> None:
        if not ok:
            attempt.state.disable_loading()

    def _after_save(
        self, attempt: _Attempt, segments: list[_Segment], namespace: str, ok: bool
    ) -> None:
        report = attempt.report
        # A failed save may have stored some keys, which must be removed with the document.
        report.namespace, report.keys = namespace, segments[-1].keys
        if ok:
            report.preamble_keys = segments[0].keys if len(segments) > 1 else []
        else:
            self._fall_back(attempt, "the store was full, failed or was reset")
        self._publisher.publish(attempt.doc_request, report)


def _load_limit(doc_request: DocumentRequest, prompt_tokens: int) -> int:
    """The token at which loading stops: before the recomputed share and the last token."""
    share = DEFAULT_SHARE if doc_request.share is None else doc_request.share
    total = sum(stop - start for start, stop in doc_request.documents)
    recomputed = round(share * total) if doc_request.mode == "repair" else 0
    for start, stop in reversed(doc_request.documents):
        if recomputed < stop - start:
            return min(stop - recomputed, prompt_tokens - 1)
        recomputed -= stop - start
    return 0
