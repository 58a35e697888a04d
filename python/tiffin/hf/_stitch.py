"""Assembles one prompt's KV from an exact prefix, moved documents and computed tokens."""

from collections.abc import Callable

import torch

from tiffin._document_request import Span
from tiffin.errors import Error
from tiffin.hf import _repair
from tiffin.hf._documents import DocumentKv, preamble_of
from tiffin.hf._prompt_buffer import HIDDEN, PromptKvBuffer
from tiffin.kv._document_registry import DocumentIds

Found = list[tuple[int, DocumentIds]]  # A row's documents in order, with their positions.

_QUESTION_TOKENS = 64
# The fraction of the layers that ranks passages. Later layers do not improve the ranking.
_QUESTION_DEPTH = 0.6


class Stitcher:
    """Stitches one row. After an error it stops using the store, and computes the rest."""

    def __init__(
        self,
        documents: DocumentKv,
        buffer: PromptKvBuffer,
        exact_end: int,
        found: Found,
        on_error: Callable[[Error], None],
        stores_missing: bool,
    ) -> None:
        """The buffer is already filled up to `exact_end`."""
        self._stores_missing = stores_missing
        self.buffer = buffer
        self.reused = torch.zeros_like(buffer.tokens, dtype=torch.bool)
        self._recomputed: list[DocumentIds] = []
        self._documents = documents
        self._tokens = buffer.tokens
        self._found = found
        self._on_error = on_error
        self._has_failed = False
        self._exact_end = exact_end

    def fill(self, end: int, share: float) -> None:
        """Fill the buffer up to `end`, computing `share` of the documents' tokens in context."""
        self._load_preamble()
        stored = [
            item for item in self._found if self._is_needed(item) and self._ensure_stored(item[1])
        ]
        # A document that directly follows its own preamble has not moved.
        moved = self._cover([item for item in stored if not self._is_unmoved(item)])
        moved[: self._exact_end] = False
        spans = list(map(_span, stored))
        budget = round(share * sum(stop - start for start, stop in spans))
        selection = _repair.choose(
            moved, spans, budget, lambda passages: self._score_passages(stored, passages)
        )
        filled = self._cover(self._load(stored)) & ~selection.computed
        filled[: self._exact_end], filled[end:] = True, False
        skipped = selection.skipped & filled
        skipped[: self._exact_end] = False
        if len(slots := skipped.nonzero()[:, 0]):
            slots_on = self.buffer.on_devices(slots)
            for keys in self._documents.rotary_keys(self.buffer):
                _repair.soften(keys, slots_on[keys.device])
        self.buffer.compute((~filled[:end]).nonzero()[:, 0])
        self.reused = filled & ~self._cover(
            [item for item in stored if item[1] in self._recomputed]
        )

    def _is_needed(self, item: tuple[int, DocumentIds]) -> bool:
        return _span(item)[1] > self._exact_end

    def _is_unmoved(self, item: tuple[int, DocumentIds]) -> bool:
        return item[0] == len(item[1].preamble) and self._starts_with_preamble(item[1])

    def _starts_with_preamble(self, document: DocumentIds) -> bool:
        return self._tokens[: len(document.preamble)].tolist() == document.preamble.tolist()

    def _cover(self, found: Found) -> torch.Tensor:
        covered = torch.zeros_like(self._tokens, dtype=torch.bool)
        for start, stop in map(_span, found):
            covered[start:stop] = True
        return covered

    def _load_preamble(self) -> None:
        if not self._found:
            return
        position, document = self._found[0]
        preamble = preamble_of(document)
        if preamble is None or not self._exact_end < len(preamble.tokens) <= position:
            return
        if self._starts_with_preamble(document) and self._load([(0, preamble)]):
            self._exact_end = len(preamble.tokens)

    def _ensure_stored(self, document: DocumentIds) -> bool:
        """Recompute and store the document if it was evicted. Returns whether it is stored now."""
        if self._has_failed:
            return False
        try:
            if self._documents.is_stored(document):
                return True
            if not self._stores_missing:
                return False
            self._recomputed.append(document)
            return self._documents.compute_and_save(document)
        except Error as error:
            self._fail(error)
            return False

    def _load(self, found: Found, ending_at: int | None = None) -> Found:
        """Return the documents that were loaded. With `ending_at`, RoPE makes each end there."""
        if not found or self._has_failed:
            return []
        placements = []
        for at, document in found:
            rope_position = at if ending_at is None else ending_at - len(document.tokens)
            placements.append((self._documents.name(document), at, rope_position))
        try:
            loaded = self._documents.load(self.buffer, placements, self._exact_end)
        except Error as error:
            self._fail(error)
            return []
        return [item for item, exists in zip(found, loaded, strict=True) if exists]

    def _score_passages(self, stored: Found, passages: list[Span]) -> list[float]:
        """Run the prompt's end with every document just before it, so that none is favoured."""
        length = len(self._tokens)
        last_stop = _span(stored[-1])[1]
        question = max(min(last_stop, length - 1), length - _QUESTION_TOKENS, self._exact_end)
        shared_end = max(question, last_stop)
        positions = torch.arange(length, device="cpu")
        positions[self._exact_end : question] = HIDDEN
        for start, stop in map(_span, self._load(stored, shared_end)):
            first = max(start, self._exact_end)
            positions[first:stop] = torch.arange(first - stop, 0, device="cpu") + shared_end
        attention = _repair.PassageAttention(passages, length)
        slots = torch.arange(question, length, device="cpu")
        with attention:
            self.buffer.compute(slots, positions, _QUESTION_DEPTH)
        return list(attention.totals.tolist())

    def _fail(self, error: Error) -> None:
        self._has_failed = True
        self._on_error(error)


def _span(item: tuple[int, DocumentIds]) -> Span:
    return item[0], item[0] + len(item[1].tokens)
