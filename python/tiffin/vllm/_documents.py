"""The scheduler's side of documents: which requests store one, and which are stitched from them.

A request that may be stitched has a salt of its own from its arrival, so that neither vLLM nor
another connector files its KV under the prompt's true hashes. It gets back the salt that it came
with only if no load was ever started for it.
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
from tiffin._errands import Errand, Report, Span
from tiffin.vllm._engine import Engine
from tiffin.vllm._internals.requests import set_cache_salt
from tiffin.vllm._lookups import Lookups, Tracked
from tiffin.vllm._messages import DocumentMove, Setup
from tiffin.vllm._params import is_handed_off, is_pulled
from tiffin.vllm._reporter import Reporter, errand_of
from tiffin.vllm._settings import Settings
from tiffin.vllm._transfers import Transfer, Transfers

DEFAULT_SHARE = 0.3
# Further requests wait for their turn.
_MAX_SEARCHES = 64


class _Piece(NamedTuple):
    """The preamble, or a document, in one prompt."""

    document: kv.Document
    span: Span
    keys: list[str]  # Of all ranks.


@dataclass
class _Attempt:
    tracked: Tracked
    errand: Errand
    report: Report
    salt: str | None  # The one that the request came with.
    exact_salt: str | None  # The one that it has while it is not stitched.
    reach: int = 0  # Documents are loaded up to here at most.
    local_tokens: int = 0  # And from here on, which is past 0 only after a preemption.
    search: Future[list[_Piece]] | None = None
    deadline: float | None = None
    pieces: list[_Piece] | None = None  # What the search gave.
    awaits_save: bool = False
    has_loaded: bool = False  # Or has begun to.
    has_run: bool = False


class Documents:
    """For vLLM's scheduling thread. Nothing here waits for the node."""

    def __init__(
        self,
        engine: Engine,
        settings: Settings,
        setup: Setup,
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
        self._reporter = Reporter(client)
        self._attempts: dict[str, _Attempt] = {}
        self._searching: set[str] = set()

    def receive(self, tracked: Tracked) -> None:
        request = tracked.request
        if (errand := errand_of(request)) is None:
            return
        report = Report(errand.mode, document_tokens=errand.covered_by_prefix(0))
        attempt = _Attempt(tracked, errand, report, request.cache_salt, request.cache_salt)
        self._attempts[request.request_id] = attempt
        if errand.prefixes is not None:
            tracked.prefixes, tracked.saves = errand.prefixes, self._may_store
            # The epoch keeps later requests from a deleted document's blocks in vLLM's own cache.
            attempt.exact_salt = f"{attempt.salt or ''}:{errand.prefixes.epoch}"
            self._salt(tracked, attempt.exact_salt)
        if errand.mode == "exact" and not errand.store:
            return
        if obstacle := self._obstacle(tracked, errand):
            self._fall_back(attempt, obstacle)
        elif errand.store:
            attempt.awaits_save = True
        elif (reach := _reach(errand, request.num_prompt_tokens)) > errand.documents[0][0]:
            attempt.reach, tracked.is_stitched = reach, True
            self._salt(tracked, f"{attempt.salt or ''}:tiffin-{secrets.token_hex(16)}")

    def is_ready(self, request_id: str) -> bool:
        """False while the keys of a document that it is to store are being made."""
        attempt = self._attempts.get(request_id)
        return attempt is None or not attempt.awaits_save or self._has_searched(attempt, None)

    def match(self, request_id: str, local_tokens: int, namespace: str) -> int | None:
        """The tokens of a stitched request that can be loaded. None: ask again later."""
        attempt = self._attempts[request_id]
        if not attempt.tracked.loads:
            return 0
        if not self._has_searched(attempt, namespace):
            return None
        pieces = attempt.tracked.loadable_keys() and attempt.pieces
        stop = min(attempt.reach, pieces[-1].span[1]) if pieces else 0
        if attempt.has_loaded or stop > attempt.errand.documents[0][0]:
            attempt.local_tokens = local_tokens
            return max(0, stop - local_tokens)
        self._fall_back(attempt, "the first document or its preamble is not stored")
        attempt.tracked.is_stitched = False
        self._salt(attempt.tracked, attempt.exact_salt)
        return None  # So that vLLM looks in its own cache again.

    def admit(self, request_id: str, blocks: Any, tokens_to_load: int) -> None:
        attempt = self._attempts[request_id]
        # After a preemption, it looks again.
        pieces, attempt.pieces = attempt.pieces or [], None
        if tokens_to_load:
            attempt.has_loaded, start = True, attempt.local_tokens
            transfer = Transfer(attempt.tracked, start, start + tokens_to_load, is_load=True)
            transfer.on_end = partial(self._after_load, attempt)
            self._start(transfer, pieces, blocks.get_block_ids())

    def note_step(self, request_id: str, state: Any, namespace: str, may_save: bool) -> None:
        """The step being planned runs this request. `may_save`: its keys name its KV."""
        if (attempt := self._attempts.get(request_id)) is None:
            return
        tracked, errand, report = attempt.tracked, attempt.errand, attempt.report
        if not attempt.has_run:
            report.reused_tokens = tracked.request.num_computed_tokens
            report.document_tokens = errand.covered_by_prefix(report.reused_tokens)
            if tracked.is_stitched and not any(report.document_tokens):
                self._fall_back(attempt, "the documents could not be loaded")
            attempt.has_run = True
            if not attempt.awaits_save:
                self._reporter.publish(errand, report)
        if not attempt.awaits_save or tracked.computed < errand.documents[0][1]:
            return
        attempt.awaits_save = False
        if not may_save:
            self._fall_back(attempt, "the weights are unknown, or have changed under vLLM's cache")
        if report.fallback is not None or not attempt.pieces:
            self._reporter.publish(errand, report)
            return
        transfer = Transfer(tracked, 0, errand.documents[0][1])
        transfer.on_end = partial(self._after_save, attempt, attempt.pieces, namespace)
        self._start(transfer, attempt.pieces, state.get_block_ids(request_id))

    def forget_search(self, request_id: str) -> None:
        """Its keys or the namespace have changed. If it has run, what it had found is given up."""
        if (attempt := self._attempts.get(request_id)) is None:
            return
        self._end_search(attempt, [])
        if not attempt.has_run:
            attempt.pieces = None
        elif attempt.awaits_save:
            self._fall_back(attempt, "the weights changed while its prompt ran")

    def finish(self, request_id: str) -> None:
        if (attempt := self._attempts.pop(request_id, None)) is None:
            return
        self._end_search(attempt, [])
        if attempt.awaits_save or not attempt.has_run:
            if attempt.awaits_save or attempt.errand.mode != "exact":
                self._fall_back(attempt, "the request ended before its prompt had run")
            self._reporter.publish(attempt.errand, attempt.report)

    def close(self) -> None:
        self._reporter.close()

    def _obstacle(self, tracked: Tracked, errand: Errand) -> str:
        request = tracked.request
        if self._refusal:
            return self._refusal
        if request.mm_features or request.prompt_embeds is not None or request.resumable:
            return "the request has media, prompt embeddings or streaming input"
        if errand.store:
            return "" if self._may_store else "this engine is a kv_consumer"
        # The decoding engine would take the stitched KV for exact, and keep it under exact keys.
        if is_handed_off(request):
            return "the request's KV is handed to a decoding engine"
        if not tracked.loads or is_pulled(request) or request.skip_reading_external_kv:
            return "this request or engine loads no KV"
        return "" if errand.documents else "the request names no documents"

    @staticmethod
    def _fall_back(attempt: _Attempt, reason: str) -> None:
        """The first reason stands. A report that has been published is left as it is."""
        is_published = attempt.has_run and not attempt.errand.store
        if attempt.report.fallback is None and not is_published:
            attempt.report.mode, attempt.report.fallback = "exact", reason

    def _salt(self, tracked: Tracked, salt: str | None) -> None:
        set_cache_salt(tracked.request, salt)
        self._lookups.start_keys(tracked)

    def _has_searched(self, attempt: _Attempt, namespace: str | None) -> bool:
        """Moves the search for `attempt.pieces` along. With no namespace, the node is not asked."""
        tracked = attempt.tracked
        if attempt.pieces is not None:
            return True
        if attempt.deadline is None:
            if len(self._searching) >= _MAX_SEARCHES:
                return False
            self._searching.add(tracked.request.request_id)
            attempt.deadline = time.monotonic() + self._timeout
        if attempt.search is None and self._lookups.is_done(tracked.keys):
            if (keys := tracked.current_keys()) is None:
                return self._end_search(attempt, [], "the request's adapter cannot be identified")
            identified = partial(
                kv.Document, adapter=keys.adapter_digest, salt=attempt.salt or None
            )
            attempt.search = self._lookups.submit(self._search, attempt, identified, namespace)
            # A long step may have used up the time since it was first asked.
            attempt.deadline = time.monotonic() + self._timeout
        if attempt.search is not None and self._lookups.is_done(attempt.search):
            if isinstance(error := attempt.search.exception(), tiffin.Error):
                return self._end_search(attempt, [], f"the store failed: {error}")
            return self._end_search(attempt, attempt.search.result())
        is_late = time.monotonic() >= attempt.deadline
        return is_late and self._end_search(attempt, [], "the lookup took over lookup_timeout")

    def _end_search(self, attempt: _Attempt, pieces: list[_Piece], failure: str = "") -> bool:
        if attempt.search is not None:
            attempt.search.cancel()
        attempt.pieces, attempt.search, attempt.deadline = pieces, None, None
        self._searching.discard(attempt.tracked.request.request_id)
        if failure:
            self._fall_back(attempt, failure)
        return True

    def _search(
        self, attempt: _Attempt, identified: Callable[..., kv.Document], namespace: str | None
    ) -> list[_Piece]:
        """On another thread: the pieces from the prompt's start, up to a gap or one not stored."""
        spans, tokens = attempt.errand.documents, attempt.tracked.request.prompt_token_ids
        preamble = tokens[: spans[0][0]]
        pieces: list[_Piece] = []
        for start, stop in ((0, len(preamble)), *spans) if len(preamble) else spans:
            if pieces and start != pieces[-1].span[1]:
                break
            document = identified(tokens[start:stop], preamble=preamble if start else ())
            keys = [key for own in self._formats for key in document.keys(own)]
            pieces.append(_Piece(document, (start, stop), keys))
        if namespace is None:
            return pieces
        wanted = [key for piece in pieces for key in piece.keys]
        with self._client.store(namespace) as store:
            found = dict(zip(wanted, store.exists_many(wanted, timeout=self._timeout), strict=True))
        stored = [all(found[key] is True for key in piece.keys) for piece in pieces]
        return pieces[: [*stored, False].index(False)]

    def _start(
        self, transfer: Transfer, pieces: list[_Piece], block_ids: Sequence[Sequence[int]]
    ) -> None:
        start, stop = transfer.start, transfer.stop
        placed = [
            (piece.document, piece.span[0])
            for piece in pieces
            if piece.span[0] < stop and piece.span[1] > start
        ]
        blocks = [
            list(table[: math.ceil(stop / size)])
            for table, size in zip(block_ids, self._block_tokens, strict=True)
        ]
        self._transfers.start_documents(transfer, DocumentMove(placed, blocks, start, stop))

    def _after_load(self, attempt: _Attempt, ok: bool) -> None:
        if not ok:
            attempt.tracked.give_up_loading()

    def _after_save(
        self, attempt: _Attempt, pieces: list[_Piece], namespace: str, ok: bool
    ) -> None:
        report = attempt.report
        # A save that failed may have stored a part, which must go when the document is deleted.
        report.namespace, report.keys = namespace, pieces[-1].keys
        if ok:
            report.preamble_keys = pieces[0].keys if len(pieces) > 1 else []
        else:
            self._fall_back(attempt, "the store had no room, failed or was reset")
        self._reporter.publish(attempt.errand, report)


def _reach(errand: Errand, prompt_tokens: int) -> int:
    """Where loading must end: before the share that is recomputed, and before the last token."""
    share = DEFAULT_SHARE if errand.share is None else errand.share
    total = sum(stop - start for start, stop in errand.documents)
    recomputed = round(share * total) if errand.mode == "repair" else 0
    for start, stop in reversed(errand.documents):
        if recomputed < stop - start:
            return min(stop - recomputed, prompt_tokens - 1)
        recomputed -= stop - start
    return 0
