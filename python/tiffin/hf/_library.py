"""A model's documents: adding them, finding them in prompts, and making a cache of them."""

import hashlib
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tiffin._errands import MAX_SPANS, Errand, Span
from tiffin._store import Store
from tiffin.errors import Error, InvalidArgument, StoreFull
from tiffin.hf._blocks import Blocks
from tiffin.hf._canvas import Canvas, as_cache, continued, row_of
from tiffin.hf._documents import Documents, StoredDocument, preamble_of
from tiffin.hf._probe import UnsupportedModel, base_of, text_config
from tiffin.hf._repair import DEFAULT_SHARE
from tiffin.hf._request import Request
from tiffin.hf._reuse import DocumentReuse, Reuse
from tiffin.hf._stitch import Found, Stitch
from tiffin.kv._shelf import Listed, Shelf


class Library:
    def __init__(self, model: Any, store: Store, salt: str | bytes | None) -> None:
        self._model = model
        self._store = store
        self._salt = salt
        # Not the weights: a document is still one after they change.
        config = text_config(model)
        name = f"{config.model_type} {getattr(config, 'vocab_size', 0)} ".encode() + os.fsencode(
            salt or ""
        )
        self._shelf = Shelf(store, hashlib.sha256(name).hexdigest()[:32])
        self._lock = threading.Lock()
        self._latest: tuple[Blocks, Documents | str] | None = None

    def add(self, blocks: Blocks, ids: Any, preamble: Any, findable: bool) -> StoredDocument:
        document, documents = self._checked(ids, preamble), self._documents(blocks)
        parts = filter(None, (document, preamble_of(document)))
        if not all(map(documents.is_stored, parts)) and not documents.compute_and_save(document):
            raise StoreFull("the store has no room for the document's KV; give it more memory")
        if findable:
            self._shelf.add(document)
        keys = documents.keys(document), documents.keys(preamble_of(document))
        return StoredDocument(*keys, os.fsdecode(self._store._namespace))

    def remove(self, blocks: Blocks, ids: Any, preamble: Any) -> bool:
        document = self._checked(ids, preamble)
        was_listed = self._shelf.remove(document)
        return self._documents(blocks).remove(document) or was_listed

    def find(self, blocks: Blocks, request: Request, spans: Sequence[Span] | None) -> list[Found]:
        """Each row's documents. Raises `UnsupportedModel` if none could be used."""
        self._documents(blocks)
        if any(request.variants):
            raise UnsupportedModel("documents are not stored for adapter_names or token_type_ids")
        rows = [row.tolist() for row in _unpadded(request)]
        if spans is not None:
            tokens = rows[0]
            return [[(at, Listed.of(tokens[at:stop], tokens[: spans[0][0]])) for at, stop in spans]]
        self._shelf.refresh()
        return [self._shelf.find(row)[:MAX_SPANS] for row in rows]

    def stitch(
        self,
        blocks: Blocks,
        request: Request,
        errand: Errand,
        found: list[Found],
        exact: tuple[Any, int],
        reuse: Reuse,
        on_error: Callable[[Error], None],
    ) -> tuple[Any, int]:
        """From an exact cache and its end, one that goes on through the last document."""
        cache, start = exact
        stops = [
            padding + row[-1][0] + len(row[-1][1].tokens)
            for row, padding in zip(found, request.padding, strict=True)
            if row
        ]
        # The last token is always computed, for its logits.
        end = max(start, min(max(stops), request.tokens.shape[1] - 1))
        share = DEFAULT_SHARE if errand.share is None else errand.share
        reuse.mode, reuse.reused_tokens, reuse.documents = errand.mode, 0, []
        rows, columns = request.tokens.shape
        layers = continued(cache, blocks.shape, rows, columns, start)
        for number, (tokens, padding) in enumerate(
            zip(_unpadded(request), request.padding, strict=True)
        ):
            canvas = Canvas(self._model, row_of(layers, number, padding), tokens)
            exact_end = max(0, start - padding)
            # A caller that names a namespace counts on finding there all that the call stored.
            stores_missing = reuse.prefix_namespace is None
            row = Stitch(
                self._documents(blocks), canvas, exact_end, found[number], on_error, stores_missing
            )
            row.fill(max(0, end - padding), share if errand.mode == "repair" else 0)
            reuse.reused_tokens += int(row.reused.sum())
            for at, document in found[number]:
                stop = at + len(document.tokens)
                reuse.documents.append(
                    DocumentReuse(at, stop, int(row.reused[at:stop].sum()), number)
                )
        return (as_cache(self._model, layers, end), end) if end else exact

    def _documents(self, blocks: Blocks) -> Documents:
        """Probes once for each set of weights, and remembers a refusal too."""
        with self._lock:
            if self._latest is None or self._latest[0] is not blocks:
                try:
                    made = Documents(
                        self._model, self._store, blocks.identity, blocks.shape, self._salt
                    )
                    self._latest = blocks, made
                except UnsupportedModel as refusal:
                    self._latest = blocks, str(refusal)
            if isinstance(self._latest[1], str):
                raise UnsupportedModel(self._latest[1])
            return self._latest[1]

    def _checked(self, ids: Any, preamble: Any) -> Listed:
        document = Listed.of(self._token_list(ids, "ids"), self._token_list(preamble, "preamble"))
        longest = getattr(text_config(self._model), "max_position_embeddings", float("inf"))
        if not 0 < len(document.tokens) <= longest - len(document.preamble):
            raise InvalidArgument(
                f"the document has {len(document.tokens)} tokens and its preamble "
                f"{len(document.preamble)}; give at least 1, and up to {longest} together"
            )
        return document

    def _token_list(self, ids: Any, name: str) -> list[int]:
        ids = ids.tolist() if hasattr(ids, "tolist") else () if ids is None else ids
        vocabulary = base_of(self._model).get_input_embeddings().weight.shape[0]
        if not isinstance(ids, list | tuple | range) or not all(
            type(token) is int and 0 <= token < vocabulary for token in ids
        ):
            raise InvalidArgument(f"{name} must be 1-D token ids, each from 0 to {vocabulary - 1}")
        return list(ids)


def _unpadded(request: Request) -> list[torch.Tensor]:
    return [row[padding:] for row, padding in zip(request.tokens, request.padding, strict=True)]
