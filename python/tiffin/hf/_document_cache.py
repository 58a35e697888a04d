"""Adds a model's documents, finds them in prompts, and builds a Transformers cache from them."""

import hashlib
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tiffin._document_request import MAX_SPANS, DocumentRequest, Span
from tiffin._store import Store
from tiffin.errors import Error, InvalidArgument, StoreFull
from tiffin.hf._blocks import BlockCache
from tiffin.hf._documents import DocumentKv, StoredDocument, preamble_of
from tiffin.hf._probe import UnsupportedModel, base_of, text_config
from tiffin.hf._prompt_buffer import PromptKvBuffer, as_cache, buffers_from_cache, row_of
from tiffin.hf._repair import DEFAULT_SHARE
from tiffin.hf._request import GenerateRequest
from tiffin.hf._reuse import DocumentReuse, Reuse
from tiffin.hf._stitch import Found, Stitcher
from tiffin.kv._document_registry import DocumentIds, DocumentRegistry


class DocumentCache:
    def __init__(self, model: Any, store: Store, salt: str | bytes | None) -> None:
        self._model = model
        self._store = store
        self._salt = salt
        # The registry's name omits the weights, so that documents stay registered after an update.
        config = text_config(model)
        name = f"{config.model_type} {getattr(config, 'vocab_size', 0)} ".encode() + os.fsencode(
            salt or ""
        )
        self._registry = DocumentRegistry(store, hashlib.sha256(name).hexdigest()[:32])
        self._lock = threading.Lock()
        self._latest: tuple[BlockCache, DocumentKv | str] | None = None

    def add(self, blocks: BlockCache, ids: Any, preamble: Any, findable: bool) -> StoredDocument:
        document, documents = self._checked(ids, preamble), self._document_kv(blocks)
        parts = filter(None, (document, preamble_of(document)))
        if not all(map(documents.is_stored, parts)) and not documents.compute_and_save(document):
            raise StoreFull("the store has no room for the document's KV; give it more memory")
        if findable:
            self._registry.add(document)
        keys = documents.keys(document), documents.keys(preamble_of(document))
        return StoredDocument(*keys, os.fsdecode(self._store._namespace))

    def remove(self, blocks: BlockCache, ids: Any, preamble: Any) -> bool:
        document = self._checked(ids, preamble)
        was_registered = self._registry.remove(document)
        return self._document_kv(blocks).remove(document) or was_registered

    def find(
        self, blocks: BlockCache, request: GenerateRequest, spans: Sequence[Span] | None
    ) -> list[Found]:
        """Return each row's documents. Raises `UnsupportedModel` if documents cannot be used."""
        self._document_kv(blocks)
        if any(request.variants):
            raise UnsupportedModel("documents are not stored for adapter_names or token_type_ids")
        rows = [row.tolist() for row in _unpadded(request)]
        if spans is not None:
            tokens = rows[0]
            return [
                [(at, DocumentIds.of(tokens[at:stop], tokens[: spans[0][0]])) for at, stop in spans]
            ]
        self._registry.refresh()
        return [self._registry.find(row)[:MAX_SPANS] for row in rows]

    def stitch(
        self,
        blocks: BlockCache,
        request: GenerateRequest,
        doc_request: DocumentRequest,
        found: list[Found],
        exact: tuple[Any, int],
        reuse: Reuse,
        on_error: Callable[[Error], None],
    ) -> tuple[Any, int]:
        """Extend an exact cache and its end column through the last document."""
        cache, start = exact
        stops = [
            padding + row[-1][0] + len(row[-1][1].tokens)
            for row, padding in zip(found, request.padding, strict=True)
            if row
        ]
        # The last token is always computed, because its logits are needed.
        end = max(start, min(max(stops), request.tokens.shape[1] - 1))
        share = DEFAULT_SHARE if doc_request.share is None else doc_request.share
        reuse.mode, reuse.reused_tokens, reuse.documents = doc_request.mode, 0, []
        rows, columns = request.tokens.shape
        layers = buffers_from_cache(cache, blocks.shape, rows, columns, start)
        for row_index, (tokens, padding) in enumerate(
            zip(_unpadded(request), request.padding, strict=True)
        ):
            buffer = PromptKvBuffer(self._model, row_of(layers, row_index, padding), tokens)
            exact_end = max(0, start - padding)
            # A caller that passes a namespace expects all that the call stores to be in it.
            stores_missing = reuse.prefix_namespace is None
            row = Stitcher(
                self._document_kv(blocks),
                buffer,
                exact_end,
                found[row_index],
                on_error,
                stores_missing,
            )
            row.fill(max(0, end - padding), share if doc_request.mode == "repair" else 0)
            reuse.reused_tokens += int(row.reused.sum())
            for at, document in found[row_index]:
                stop = at + len(document.tokens)
                reuse.documents.append(
                    DocumentReuse(at, stop, int(row.reused[at:stop].sum()), row_index)
                )
        return (as_cache(self._model, layers, end), end) if end else exact

    def _document_kv(self, blocks: BlockCache) -> DocumentKv:
        """Probes once for each version of the model, and caches a refusal too."""
        with self._lock:
            if self._latest is None or self._latest[0] is not blocks:
                try:
                    document_kv = DocumentKv(
                        self._model, self._store, blocks.identity, blocks.shape, self._salt
                    )
                    self._latest = blocks, document_kv
                except UnsupportedModel as refusal:
                    self._latest = blocks, str(refusal)
            if isinstance(self._latest[1], str):
                raise UnsupportedModel(self._latest[1])
            return self._latest[1]

    def _checked(self, ids: Any, preamble: Any) -> DocumentIds:
        document = DocumentIds.of(
            self._token_list(ids, "ids"), self._token_list(preamble, "preamble")
        )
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


def _unpadded(request: GenerateRequest) -> list[torch.Tensor]:
    return [row[padding:] for row, padding in zip(request.tokens, request.padding, strict=True)]
