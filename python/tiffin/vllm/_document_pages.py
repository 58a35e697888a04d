"""Loads and saves documents in a worker's KV cache, which it addresses token by token."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import tiffin
from tiffin import kv
from tiffin.vllm._messages import DocumentTransfer


class WorkerDocuments:
    """`tables` gives each page table's KV cache group, and its kernel pages per block.

    `part` distinguishes ranks that hold different KV.
    """

    def __init__(
        self, tensors: Sequence[kv.TokenTensor], tables: Sequence[tuple[int, int]], part: str
    ) -> None:
        # The model name can be a constant, because the namespace identifies the weights.
        self.pages = kv.DocumentPages("vllm", tensors, part)
        self.has_rope = any(layer.rotary is not None for layer in tensors)
        self._tables = tables
        self._token_bytes = sum(layer.tensor[0, :, 0].nbytes for layer in tensors)

    def load(self, transfer: DocumentTransfer, store: tiffin.Store, after: object) -> kv.Moved:
        filled = kv.Cache(store).load_documents(
            transfer.placed,
            self.pages,
            self._tables_of(transfer),
            start=transfer.start,
            stop=transfer.stop,
            after=after,
        )
        return self._outcome(transfer, all(filled))

    def save(self, transfer: DocumentTransfer, store: tiffin.Store, after: object) -> kv.Moved:
        cache, tables = kv.Cache(store), self._tables_of(transfer)
        saved = (
            cache.save_document(document, self.pages, tables, after=after)
            for document, _ in transfer.placed
        )
        return self._outcome(transfer, all(saved))

    def _tables_of(self, transfer: DocumentTransfer) -> list[Any]:
        return [
            (
                np.asarray(transfer.blocks[group_id], np.int64)[:, None] * pages_per_block
                + np.arange(pages_per_block)
            ).ravel()
            for group_id, pages_per_block in self._tables
        ]

    def _outcome(self, transfer: DocumentTransfer, ok: bool) -> kv.Moved:
        if not ok:
            return kv.Moved([block for table in transfer.blocks for block in table], 0)
        return kv.Moved([], (transfer.stop - transfer.start) * self._token_bytes)
