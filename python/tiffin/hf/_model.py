"""`generate`, with the prompt's KV loaded from a store."""

import functools
import logging
import threading
import time
from collections.abc import Callable
from typing import Any

import torch
from transformers import LogitsProcessorList

from tiffin import kv
from tiffin._errands import Errand, checked_mode, checked_share, checked_spans
from tiffin._store import Store
from tiffin.errors import Error, InvalidArgument
from tiffin.hf._blocks import BLOCK_TOKENS, Blocks, Snapshot
from tiffin.hf._documents import StoredDocument
from tiffin.hf._identity import Identity
from tiffin.hf._layers import keep_all_tokens, shrink_windows
from tiffin.hf._library import Library
from tiffin.hf._probe import (
    UnsupportedModel,
    base_of,
    cache_argument,
    check_architecture,
    empty_cache,
    prefill,
    probe,
)
from tiffin.hf._request import Bypass, Request, read_request
from tiffin.hf._reuse import DocumentReuse, Reuse
from tiffin.hf._snapshots import SnapshotTaker, prefill_stops

_log = logging.getLogger("tiffin")


class CachedModel:
    """Wraps a decoder-only Transformers model, so that it skips the prefill of stored prefixes.

    The model is known by a digest of its weights and config, which is taken here and again after
    the weights change. `salt` keeps apart what that cannot see, such as tenants or forward hooks.
    Recurrent state is stored every `snapshot_tokens`, and near the ends of prompt and answer.
    Raises `UnsupportedModel` for a model that cannot be served exactly.
    """

    def __init__(
        self,
        model: Any,
        store: Store,
        *,
        salt: str | bytes | None = None,
        snapshot_tokens: int = 512,
    ) -> None:
        if not isinstance(store, Store):
            raise InvalidArgument(f"store is {store!r}; give tiffin.open() or tiffin.connect()")
        if not isinstance(salt, str | bytes | None):
            raise InvalidArgument(f"salt is {salt!r}; give str or bytes")
        if (
            not isinstance(snapshot_tokens, int)
            or snapshot_tokens < 1
            or snapshot_tokens % BLOCK_TOKENS
        ):
            raise InvalidArgument(
                f"snapshot_tokens is {snapshot_tokens!r}; give a multiple of {BLOCK_TOKENS}"
            )
        check_architecture(model)
        self.model = model
        self.last = Reuse()
        self._store = kv.Cache(store)
        self._namespace = store.namespace
        self._salt = salt
        self._snapshot_tokens = snapshot_tokens
        self._identity = Identity(model)
        self._lock = threading.Lock()
        self._warned: set[str] = set()
        self._blocks = Blocks(self._store, self._identity.current(), probe(model))
        self._devices = self._identity.devices
        self._library = Library(model, store, salt)

    def add_document(
        self, ids: Any, preamble: Any = (), *, findable: bool = True
    ) -> StoredDocument:
        """Store the KV of 1-D token ids, as computed right behind `preamble`.

        The modes `fast` and `repair` then find it anywhere in a prompt, in every process on this
        store. One that is not `findable` is used only where `documents=` names it. Raises
        `UnsupportedModel` if the model's KV cannot be moved, and any failure of the store.
        """
        return self._library.add(self._current_blocks(), ids, preamble, findable)

    def remove_document(self, ids: Any, preamble: Any = ()) -> bool:
        """Forget it, and remove its KV. False if there was neither to do."""
        return self._library.remove(self._current_blocks(), ids, preamble)

    def generate(
        self,
        input_ids: Any = None,
        mode: str = "exact",
        *,
        share: float | None = None,
        documents: Any = None,
        prefix_namespace: str | None = None,
        **kwargs: Any,
    ) -> Any:
        """Return what `model.generate` returns, and describe the reuse in `last`.

        Loads the longest stored prefix, computes the rest, and stores prompt and answer. A store
        that fails, or arguments that could change the KV, cost only the reuse.

        `fast` also loads documents wherever they stand, and `repair` computes `share` of their
        tokens again in context. Both are approximate, and store no prefix. `documents` gives each
        one's `(start, stop)` in a single row, in place of a search; all before the first is then
        their preamble.

        With `prefix_namespace`, prefixes are loaded from that namespace and stored in it, so that
        its `invalidate()` removes them. Documents stay where they are.
        """
        mode, share = checked_mode(mode), checked_share(share)
        if input_ids is None:
            input_ids = kwargs.pop("inputs", None)
        reuse = Reuse(prefix_namespace=prefix_namespace)
        try:
            request = read_request(self.model, input_ids, kwargs, self._blocks.has_state)
        except Bypass as bypass:
            reuse.bypassed = str(bypass)
            reuse.fallback = None if mode == "exact" else reuse.bypassed
            self._warn_once(reuse.bypassed, f"generating without the store: {bypass}")
            self.last = reuse
            return self.model.generate(input_ids, **kwargs)

        if documents is not None and request.padding != [0]:
            raise InvalidArgument("documents needs one row without padding; or leave it out")
        spans = () if documents is None else checked_spans(documents, request.tokens.shape[1])
        blocks, cache, start = self._load_current(request, reuse)
        reuse.documents = [
            DocumentReuse(*span, tokens)
            for span, tokens in zip(
                spans, Errand(documents=spans).covered_by_prefix(start), strict=True
            )
        ]
        if mode != "exact":
            errand = Errand(mode, share, spans)
            cache, start = self._stitch(
                blocks, request, errand, documents is None, cache, start, reuse
            )
        snapshots = SnapshotTaker(cache)
        if blocks.has_state:
            start = self._prefill_with_snapshots(blocks, cache, request, start, reuse)
            if not request.has_beams:
                others = kwargs.get("logits_processor") or ()
                kwargs["logits_processor"] = LogitsProcessorList([*others, snapshots])
        if start > 0 and request.copies > 1:
            rows = torch.arange(len(request.tokens), device="cpu")
            cache.reorder_cache(rows.repeat_interleave(request.copies))
        output = self.model.generate(input_ids, **{**kwargs, cache_argument(self.model): cache})

        if request.has_beams:
            # The cache's beams are not those returned, but all of them start with the prompt.
            known = {n * request.copies: tokens for n, tokens in enumerate(request.tokens)}
        else:
            sequences = getattr(output, "sequences", output)
            known = dict(enumerate(sequences[:, : int(cache.get_seq_length())].cpu()))
        padding = [request.padding[row // request.copies] for row in known]
        self._save(blocks, cache, known, padding, snapshots.latest, reuse)
        shrink_windows(cache)
        self.last = reuse
        return output

    def _current_blocks(self) -> Blocks:
        with self._lock:
            identity = self._identity.current()
            if identity != self._blocks.identity or self._identity.devices != self._devices:
                self._blocks = Blocks(self._store, identity, probe(self.model))
                self._devices = self._identity.devices
            return self._blocks

    def _load_current(self, request: Request, reuse: Reuse) -> tuple[Blocks, Any, int]:
        """The blocks of the current weights, a cache, and the column up to which it is filled.

        Checking a large model's weights takes milliseconds, so it is done during the load. If they
        have changed, what was loaded for the old ones is dropped.
        """
        started = time.perf_counter()
        current, blocks = functools.cache(self._current_blocks), self._blocks
        if base_of(self.model).device not in blocks.shape.devices.values():
            blocks = current()  # The device that the model has left may have no memory to spare.
        cache, end = self._load(blocks, request, reuse, current)
        if current() is not blocks:
            del cache
            cache, end = self._load(current(), request, reuse, current)
        reuse.prompt_tokens = request.tokens.numel() - sum(request.padding)
        reuse.reused_tokens = sum(max(0, end - padding) for padding in request.padding)
        reuse.load_seconds = time.perf_counter() - started
        return current(), cache, end

    def _load(
        self, blocks: Blocks, request: Request, reuse: Reuse, meanwhile: Callable[[], object]
    ) -> tuple[Any, int]:
        cache = empty_cache(self.model)
        keep_all_tokens(cache)
        try:
            if reuse.error is None:
                prefixes = self._prefixes(blocks, reuse)
                return cache, prefixes.load(cache, request, self._salt, meanwhile)
        except UnsupportedModel:
            raise  # It comes from `meanwhile`, and is no failure of the store.
        except Error as error:
            self._note_failure(error, reuse)
        return cache, 0

    def _stitch(
        self,
        blocks: Blocks,
        request: Request,
        errand: Errand,
        search: bool,
        cache: Any,
        start: int,
        reuse: Reuse,
    ) -> tuple[Any, int]:
        """Goes on from the exact prefix, or leaves it as it is and says why."""
        started = time.perf_counter()
        reuse.fallback = "the store failed"
        try:
            if reuse.error is None:
                found = self._library.find(blocks, request, None if search else errand.documents)
                reuse.fallback = None if any(found) else "the prompt has no known document"
                if reuse.fallback is None:
                    fail = functools.partial(self._note_failure, reuse=reuse)
                    cache, start = self._library.stitch(
                        blocks, request, errand, found, (cache, start), reuse, fail
                    )
        except UnsupportedModel as refusal:
            reuse.fallback = str(refusal)
            self._warn_once(reuse.fallback, f"only exact prefixes are reused: {refusal}")
        except Error as error:
            self._note_failure(error, reuse)
        reuse.load_seconds += time.perf_counter() - started
        return cache, start

    def _prefill_with_snapshots(
        self, blocks: Blocks, cache: Any, request: Request, start: int, reuse: Reuse
    ) -> int:
        """Compute and store most of the prompt. Returns the column at which that ends."""
        rows = dict(enumerate(request.tokens))
        columns, by_token = request.tokens.shape[1], blocks.resumes_by_token
        for stop, storing in prefill_stops(start, columns, self._snapshot_tokens, by_token):
            prefill(self.model, cache, request.tokens[:, :stop], start)
            if storing:
                self._save(blocks, cache, rows, request.padding, Snapshot.of(cache, stop), reuse)
            start = stop
        return start

    def _save(
        self,
        blocks: Blocks,
        cache: Any,
        rows: dict[int, torch.Tensor],
        padding: list[int],
        snapshot: Snapshot | None,
        reuse: Reuse,
    ) -> None:
        started = time.perf_counter()
        # A node that has just timed out would only delay the answer again. Weights that changed
        # during the call leave KV that belongs to neither version.
        # Moved KV, and all that was computed on top of it, must not get an exact key.
        if reuse.error is not None or reuse.mode != "exact" or self._current_blocks() is not blocks:
            return
        reuse.stored_tokens = 0
        try:
            prefixes = self._prefixes(blocks, reuse)
            for (row, tokens), masked in zip(rows.items(), padding, strict=True):
                reuse.stored_tokens += prefixes.save(
                    cache, row, tokens, masked, snapshot, self._salt
                )
        except Error as error:
            self._note_failure(error, reuse)
        reuse.save_seconds += time.perf_counter() - started

    def _prefixes(self, blocks: Blocks, reuse: Reuse) -> Blocks:
        if reuse.prefix_namespace is None:
            return blocks
        return blocks.in_store(kv.Cache(self._namespace(reuse.prefix_namespace)))

    def _note_failure(self, error: Error, reuse: Reuse) -> None:
        # Its traceback would keep the cache's tensors alive.
        reuse.error = error.with_traceback(None)
        self._warn_once(type(error).__name__, f"the store failed, so KV is recomputed: {error}")

    def _warn_once(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            _log.warning("tiffin: %s", message)
