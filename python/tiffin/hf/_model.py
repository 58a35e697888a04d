"""`generate`, with the prompt's KV loaded from a store."""

import logging
import threading
import time
from dataclasses import dataclass
from typing import Any

from tiffin import kv
from tiffin._store import Store
from tiffin.errors import Error, InvalidArgument
from tiffin.hf._blocks import Blocks
from tiffin.hf._identity import Identity
from tiffin.hf._probe import cache_argument, check_architecture, empty_cache, probe
from tiffin.hf._request import Bypass, Request, read_request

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
    Raises `UnsupportedModel` for a model that cannot be served exactly.
    """

    def __init__(self, model: Any, store: Store, *, salt: str | bytes | None = None) -> None:
        if not isinstance(store, Store):
            raise InvalidArgument(f"store is {store!r}; give tiffin.open() or tiffin.connect()")
        if not isinstance(salt, str | bytes | None):
            raise InvalidArgument(f"salt is {salt!r}; give str or bytes")
        check_architecture(model)
        self.model = model
        self.last = Reuse()
        self._store = kv.Cache(store)
        self._salt = salt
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
            request = read_request(self.model, input_ids, kwargs)
        except Bypass as bypass:
            reuse.bypassed = str(bypass)
            self._warn_once(reuse.bypassed, f"generating without the store: {bypass}")
            self.last = reuse
            return self.model.generate(input_ids, **kwargs)

        blocks = self._current_blocks()
        cache = self._load(blocks, request, reuse)
        output = self.model.generate(input_ids, **{**kwargs, cache_argument(self.model): cache})
        # A node that has just timed out would only delay the answer again.
        if reuse.error is None:
            self._save(blocks, cache, request, getattr(output, "sequences", output), reuse)
        self.last = reuse
        return output

    def _current_blocks(self) -> Blocks:
        with self._lock:
            identity = self._identity.current()
            if identity != self._blocks.identity:
                self._blocks = Blocks(self._store, identity, probe(self.model))
            return self._blocks

    def _load(self, blocks: Blocks, request: Request, reuse: Reuse) -> Any:
        started = time.perf_counter()
        cache = empty_cache(self.model)
        reuse.prompt_tokens = request.tokens.numel() - sum(request.padding)
        try:
            end = blocks.load(cache, request, self._salt)
            reuse.reused_tokens = sum(max(0, end - padding) for padding in request.padding)
        except Error as error:
            self._note_failure(error, reuse)
        reuse.load_seconds = time.perf_counter() - started
        return cache

    def _save(
        self, blocks: Blocks, cache: Any, request: Request, sequences: Any, reuse: Reuse
    ) -> None:
        started = time.perf_counter()
        # Weights that changed during the call leave KV that belongs to neither version.
        if self._current_blocks() is not blocks:
            return
        try:
            if request.has_beams:
                # The cache's beams are not those returned, but all of them start with the prompt.
                rows = {n * request.copies: tokens for n, tokens in enumerate(request.tokens)}
            else:
                rows = dict(enumerate(sequences[:, : cache.get_seq_length()].cpu()))
            for row, tokens in rows.items():
                padding = request.padding[row // request.copies]
                reuse.stored_tokens += blocks.save(cache, row, tokens, padding, self._salt)
        except Error as error:
            self._note_failure(error, reuse)
        reuse.save_seconds = time.perf_counter() - started

    def _note_failure(self, error: Error, reuse: Reuse) -> None:
        # Its traceback would keep the cache's tensors alive.
        reuse.error = error.with_traceback(None)
        self._warn_once(type(error).__name__, f"the store failed, so KV is recomputed: {error}")

    def _warn_once(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            _log.warning("tiffin: %s", message)
