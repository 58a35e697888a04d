"""Times the first token of a Transformers `generate` call."""

import time
from dataclasses import dataclass
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # Small enough for a CPU.


@dataclass(frozen=True)
class Timed:
    output: Any
    first_token_seconds: float


class _TokenTimer:
    """A Transformers streamer that records when it receives the prompt and each new token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _tokens: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def timed_generate(model: Any, **arguments: Any) -> Timed:
    timer = _TokenTimer()
    started = time.perf_counter()
    output = model.generate(streamer=timer, **arguments)
    return Timed(output, timer.times[1] - started)
