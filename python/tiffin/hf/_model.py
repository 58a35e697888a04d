"""`generate`, with the prompt's KV loaded from a store."""

import logging
import threading
import time
from dataclasses import dataclass
from typing import Any

import torch
from transformers import LogitsProcessorList

from tiffin import kv
from tiffin._store import Store
from tiffin.errors import Error, InvalidArgument
from tiffin.hf._blocks import BLOCK_TOKENS, Blocks, Snapshot
from tiffin.hf._identity import Identity
from tiffin.hf._layers import keep_all_tokens, shrink_windows
from tiffin.hf._probe import cache_argument, check_architecture, empty_cache, prefill, probe
from tiffin.hf._request import Bypass, Request, read_request
from tiffin.hf._snapshots import SnapshotTaker, prefill_stops

_log = logging.getLogger("tiffin")


@dataclass
class Reuse:
    """What the store did for one call of `generate`. Tokens are summed over a batch's rows."""

    prompt_tokens: int = 0
    reused_tokens: int = 0
    stored_tokens: int = 0  # Of prompt and answer: what the next turn can reuse.
    load_seconds: float = 0.0
    save_seconds: float = 0.0
    bypassed: str | None = None  # Why the call ran without the store.
    error: Error | None = None  # A failure of the store, which cost only recomputation.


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
        self._salt = salt
        self._snapshot_tokens = snapshot_tokens
        self._identity = Identity(model)
        self._lock = threading.Lock()
        self._warned: set[str] = set()
        self._blocks = Blocks(self._store, self._identity.current(), probe(model))

    def generate(self, input_ids: Any = None, mode: str = "exact", **kwargs: Any) -> Any:
        """Return what `model.generate` returns, and describe the reuse in `last`.

        Loads the longest stored prefix, computes the rest, and stores prompt and answer. A store
        that fails, or arguments that could change the KV, cost only the reuse.
        """
        if mode != "exact":
            raise InvalidArgument(f"mode is {mode!r}; this version has only 'exact'")
        if input_ids is None:
            input_ids = kwargs.pop("inputs", None)
        reuse = Reuse()
        try:
            request = read_request(self.model, input_ids, kwargs, self._blocks.has_state)
        except Bypass as bypass:
            reuse.bypassed = str(bypass)
            self._warn_once(reuse.bypassed, f"generating without the store: {bypass}")
            self.last = reuse
            return self.model.generate(input_ids, **kwargs)

        blocks = self._current_blocks()
        cache, start = self._load(blocks, request, reuse)
        snapshots = SnapshotTaker(cache)
        if blocks.has_state:
            start = self._prefill_with_snapshots(blocks, cache, request, start, reuse)
            if not request.has_beams:
                others = kwargs.get("logits_processor") or ()
                kwargs["logits_processor"] = LogitsProcessorList([*others, snapshots])
        if start > 0 and request.copies > 1:
            rows = torch.arange(len(request.tokens))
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
            if identity != self._blocks.identity:
                self._blocks = Blocks(self._store, identity, probe(self.model))
            return self._blocks

    def _load(self, blocks: Blocks, request: Request, reuse: Reuse) -> tuple[Any, int]:
        """A cache, and the column up to which it is filled."""
        started = time.perf_counter()
        cache, end = empty_cache(self.model), 0
        keep_all_tokens(cache)
        reuse.prompt_tokens = request.tokens.numel() - sum(request.padding)
        try:
            end = blocks.load(cache, request, self._salt)
            reuse.reused_tokens = sum(max(0, end - padding) for padding in request.padding)
        except Error as error:
            self._note_failure(error, reuse)
        reuse.load_seconds = time.perf_counter() - started
        return cache, end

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
        if reuse.error is not None or self._current_blocks() is not blocks:
            return
        reuse.stored_tokens = 0
        try:
            for (row, tokens), masked in zip(rows.items(), padding, strict=True):
                reuse.stored_tokens += blocks.save(cache, row, tokens, masked, snapshot, self._salt)
        except Error as error:
            self._note_failure(error, reuse)
        reuse.save_seconds += time.perf_counter() - started

    def _note_failure(self, error: Error, reuse: Reuse) -> None:
        # Its traceback would keep the cache's tensors alive.
        reuse.error = error.with_traceback(None)
        self._warn_once(type(error).__name__, f"the store failed, so KV is recomputed: {error}")

    def _warn_once(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            _log.warning("tiffin: %s", message)
