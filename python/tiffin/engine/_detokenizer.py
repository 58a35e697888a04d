"""Turns tokens into text as `generate` produces them."""

from collections.abc import Callable
from typing import Any

import torch


class Detokenizer:
    """A stopping criterion that calls `emit` after each token, with the text that became final."""

    def __init__(
        self, tokenizer: Any, stops: list[str], emit: Callable[[str], None], end_tokens: Any
    ) -> None:
        self.tokens: list[int] = []
        self.has_stopped = False  # True after a stop string or end token, not at max_tokens.
        self._tokenizer = tokenizer
        self._stops = stops
        self._emit = emit
        self._end_tokens = end_tokens if isinstance(end_tokens, list) else [end_tokens]
        self._text = ""
        self._emitted = 0

    def __call__(self, input_ids: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
        if not self.has_stopped:
            self._add_token(int(input_ids[0, -1]))
        return torch.tensor([self.has_stopped], device=input_ids.device)

    def remaining_text(self) -> str:
        """Return the text that has not been emitted yet."""
        return self._text[self._emitted :]

    def _add_token(self, token: int) -> None:
        self.tokens.append(token)
        text = self._tokenizer.decode(
            self.tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        cuts = [text.find(stop) for stop in self._stops if stop in text]
        self.has_stopped = bool(cuts) or token in self._end_tokens
        self._text = text[: min(cuts, default=len(text))]
        # Hold back what may be half a character, or the start of a stop string.
        held_back = max(map(len, self._stops), default=1) - 1
        final = max(self._emitted, len(self._text.rstrip("\ufffd")) - held_back)
        self._emit(self._text[self._emitted : final])
        self._emitted = final
