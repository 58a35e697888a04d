"""Takes snapshots of recurrent state at block boundaries, the only places where it is reused."""

from typing import Any

import torch
from transformers import LogitsProcessor

from tiffin.hf._blocks import BLOCK_TOKENS, Snapshot


def prefill_stops(
    start: int, columns: int, interval: int, by_token: bool
) -> list[tuple[int, bool]]:
    """Return the columns at which to interrupt a prefill, each with whether to store the state.

    State is stored at each `interval`, and at the last reusable block boundary. A model that
    resumes only `by_token` stores just the latter, and stops after every token once it has a state.
    """
    last = (columns - 1) // BLOCK_TOKENS * BLOCK_TOKENS
    if by_token:
        return [
            (stop, stop == last) for stop in range(start + 1 if start else last or columns, columns)
        ]
    stops = [*range((start // interval + 1) * interval, last, interval), last]
    return [(stop, True) for stop in stops if stop > start]


class SnapshotTaker(LogitsProcessor):
    """Keeps the state at the last block boundary that decoding passed. It changes no score."""

    def __init__(self, cache: Any, limit: int) -> None:
        self._cache = cache
        self._limit = limit
        self.latest: Snapshot | None = None

    def __call__(self, input_ids: torch.LongTensor, scores: torch.FloatTensor) -> torch.FloatTensor:
        if input_ids.shape[1] % BLOCK_TOKENS == 0 and input_ids.shape[1] <= self._limit:
            self.latest = Snapshot.of(self._cache, input_ids.shape[1])
        return scores
