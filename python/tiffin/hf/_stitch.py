"""Puts one prompt's KV together from an exact prefix, moved documents and computed tokens."""

from collections.abc import Callable

import torch

from tiffin._errands import Span
from tiffin.errors import Error
from tiffin.hf import _repair
from tiffin.hf._canvas import HIDDEN, Canvas
from tiffin.hf._documents import Documents, preamble_of
from tiffin.kv._shelf import Listed

Found = list[tuple[int, Listed]]  # Documents in order, each with its position.

_QUESTION_TOKENS = 64
# The later layers add nothing to the ranking of passages.
_QUESTION_DEPTH = 0.6


class Stitch:
    """One row. After an error of the store it asks no more, and computes what is left."""

    def __init__(
        self,
        documents: Documents,
        canvas: Canvas,
        exact_end: int,
        found: Found,
        on_error: Callable[[Error], None],
        stores_missing: bool,
    ) -> None:
        """The canvas is already filled up to `exact_end`."""
        self._stores_missing = stores_missing
        self.canvas = canvas
        self.reused = torch.zeros_like(canvas.tokens, dtype=torch.bool)
        self._refilled: list[Listed] = []
        self._documents = documents
        self._tokens = canvas.tokens
        self._found = found
        self._on_error = on_error
        self._has_failed = False
        self._exact_end = exact_end

    def fill(self, end: int, share: float) -> None:
        """Fill the canvas up to `end`, computing `share` of the documents' tokens in context."""
        self._load_preamble()
        stored = [item for item in self._found if self._is_needed(item) and self._refill(item[1])]
        # A document right behind its own preamble has not moved.
        moved = self._cover([item for item in stored if not self._is_at_home(item)])
        moved[: self._exact_end] = False
        spans = list(map(_span, stored))
        budget = round(share * sum(stop - start for start, stop in spans))
        choice = _repair.choose(moved, spans, budget, lambda of: self._interest(stored, of))
        filled = self._cover(self._load(stored)) & ~choice.computed
        filled[: self._exact_end], filled[end:] = True, False
        passed_over = choice.passed_over & filled
        passed_over[: self._exact_end] = False
        if len(slots := passed_over.nonzero()[:, 0]):
            slots_on = self.canvas.on_devices(slots)
            for keys in self._documents.rotary_keys(self.canvas):
                _repair.soften(keys, slots_on[keys.device])
        self.canvas.compute((~filled[:end]).nonzero()[:, 0])
        self.reused = filled & ~self._cover([item for item in stored if item[1] in self._refilled])

    def _is_needed(self, item: tuple[int, Listed]) -> bool:
        return _span(item)[1] > self._exact_end

    def _is_at_home(self, item: tuple[int, Listed]) -> bool:
        return item[0] == len(item[1].preamble) and self._starts_with_preamble(item[1])

    def _starts_with_preamble(self, document: Listed) -> bool:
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

    def _refill(self, document: Listed) -> bool:
        """Whether the store has it now."""
        if self._has_failed:
            return False
        try:
            if self._documents.is_stored(document):
                return True
            if not self._stores_missing:
                return False
            self._refilled.append(document)
            return self._documents.compute_and_save(document)
        except Error as error:
            self._fail(error)
            return False

    def _load(self, found: Found, ending_at: int | None = None) -> Found:
        """Those that were there. With `ending_at`, all are turned so as to end at that position."""
        if not found or self._has_failed:
            return []
        placements = []
        for at, document in found:
            turned_to = at if ending_at is None else ending_at - len(document.tokens)
            placements.append((self._documents.name(document), at, turned_to))
        try:
            loaded = self._documents.load(self.canvas, placements, self._exact_end)
        except Error as error:
            self._fail(error)
            return []
        return [item for item, there in zip(found, loaded, strict=True) if there]

    def _interest(self, stored: Found, passages: list[Span]) -> list[float]:
        """Runs the prompt's end with every document right before it, so that none is nearer."""
        length = len(self._tokens)
        last_stop = _span(stored[-1])[1]
        question = max(min(last_stop, length - 1), length - _QUESTION_TOKENS, self._exact_end)
        shared_end = max(question, last_stop)
        positions = torch.arange(length, device="cpu")
        positions[self._exact_end : question] = HIDDEN
        for start, stop in map(_span, self._load(stored, shared_end)):
            first = max(start, self._exact_end)
            positions[first:stop] = torch.arange(first - stop, 0, device="cpu") + shared_end
        interest = _repair.Interest(passages, length)
        slots = torch.arange(question, length, device="cpu")
        with interest:
            self.canvas.compute(slots, positions, _QUESTION_DEPTH)
        return list(interest.totals.tolist())

    def _fail(self, error: Error) -> None:
        self._has_failed = True
        self._on_error(error)


def _span(item: tuple[int, Listed]) -> Span:
    return item[0], item[0] + len(item[1].tokens)
