"""Measures how fast this engine prefills, which a load from an object store has to beat."""

import time
from typing import Any, NamedTuple

# The time of a shorter prefill is mostly the fixed cost of a step.
_MIN_TOKENS = 256
_DECAY_PER_PREFILL = 0.9


class _Prefill(NamedTuple):
    request: Any
    tokens: int
    started: float


class PrefillRate:
    """A prefill is timed from its first step to its first output token.

    That includes the other requests in those steps, as a recomputation now would.
    """

    def __init__(self) -> None:
        self._running: dict[str, _Prefill] = {}
        self._tokens = 0.0
        self._seconds = 0.0

    @property
    def tokens_per_second(self) -> float:
        """0 until a prefill has been measured."""
        return self._tokens / self._seconds if self._seconds else 0.0

    def on_step(self, new_requests: list[Any]) -> None:
        """`new_requests` are those whose first step this is."""
        for request_id, prefill in list(self._running.items()):
            if prefill.request.num_output_tokens:
                self.end(request_id)
        for request in new_requests:
            tokens = request.num_prompt_tokens - request.num_computed_tokens
            if tokens >= _MIN_TOKENS and not request.num_output_tokens:
                self._running[request.request_id] = _Prefill(request, tokens, time.monotonic())

    def end(self, request_id: str) -> None:
        prefill = self._running.pop(request_id, None)
        if prefill is None or not prefill.request.num_output_tokens:
            return
        if not prefill.request.num_preemptions:
            self._tokens = self._tokens * _DECAY_PER_PREFILL + prefill.tokens
            self._seconds = self._seconds * _DECAY_PER_PREFILL + time.monotonic() - prefill.started
