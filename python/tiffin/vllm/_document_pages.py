"""A rank's cache as single tokens, so that a document can be put anywhere in it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import tiffin
from tiffin import kv
from tiffin.vllm._messages import DocumentMove


class OwnDocuments:
    """`tables` has, for each page table, vLLM's group and the kernel's pages in one block.

    `part` tells apart the ranks that hold different KV.
    """

    def __init__(
        self, tensors: Sequence[kv.TokenTensor], tables: Sequence[tuple[int, int]], part: str
    ) -> None:
        # The namespace names the weights, which a worker does not know.
        self.pages = kv.DocumentPages("vllm", tensors, part)
        self.rotates = any(layer.rotary is not None for layer in tensors)
        self._tables = tables
        self._token_bytes = sum(layer.tensor[0, :, 0].nbytes for layer in tensors)

    def load(self, move: DocumentMove, store: tiffin.Store, after: object) -> kv.Moved:
        filled = kv.Cache(store).load_documents(
            move.placed,
            self.pages,
            self._tables_of(move),
            start=move.start,
            stop=move.stop,
            after=after,
        )
        return self._outcome(move, all(filled))

    def save(self, move: DocumentMove, store: tiffin.Store, after: object) -> kv.Moved:
        cache, tables = kv.Cache(store), self._tables_of(move)
        saved = (
            cache.save_document(document, self.pages, tables, after=after)
            for document, _ in move.placed
        )
        return self._outcome(move, all(saved))

    def _tables_of(self, move: DocumentMove) -> list[Any]:
        return [
            (np.asarray(move.blocks[source], np.int64)[:, None] * ways + np.arange(ways)).ravel()
            for source, ways in self._tables
        ]

    def _outcome(self, move: DocumentMove, ok: bool) -> kv.Moved:
        if not ok:
            return kv.Moved([block for table in move.blocks for block in table], 0)
        return kv.Moved([], (move.stop - move.start) * self._token_bytes)
