"""A real model's time to first token, beside the best that any cache could do."""

import copy
import time
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
import transformers

import tiffin
from tiffin.bench.figures import Figure, require, summarise
from tiffin.bench.node import running_node
from tiffin.hf._probe import cache_argument, empty_cache

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CACHED_TOKENS = 2000
NEW_TOKENS = 32


@dataclass(frozen=True)
class Timed:
    output: Any
    first_token_seconds: float


class _Clock:
    """A streamer. `generate` hands it the prompt, and then each new token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def timed_generate(model: Any, **arguments: Any) -> Timed:
    clock = _Clock()
    started = time.perf_counter()
    output = model.generate(streamer=clock, **arguments)
    return Timed(output, clock.times[1] - started)


def measure(program: str, rounds: int) -> list[Figure]:
    transformers.logging.disable_progress_bar()
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    generator = torch.Generator().manual_seed(0)

    def tokens(count: int) -> torch.Tensor:
        return torch.randint(100, model.config.vocab_size, (1, count), generator=generator)

    prefix, held = tokens(CACHED_TOKENS), empty_cache(model)
    greedy: dict[str, Any] = {"max_new_tokens": 1, "do_sample": False}
    model.generate(prefix, **greedy, **{cache_argument(model): held})
    times: dict[str, list[float]] = defaultdict(list)
    with running_node(program, 512 << 20) as node, tiffin.connect(node.address) as store:
        cached = tiffin.hf.CachedModel(model, store)
        cached.generate(prefix, **greedy)
        for _ in range(3 * rounds):
            settings = {"input_ids": torch.cat([prefix, tokens(NEW_TOKENS)], dim=1), **greedy}
            # New layer objects over the same tensors: no KV is copied.
            own = copy.copy(held)
            own.layers = [copy.copy(layer) for layer in held.layers]
            ideal = timed_generate(model, **settings, **{cache_argument(model): own})
            del own
            ours = timed_generate(cached, **settings)
            require(cached.last.reused_tokens == CACHED_TOKENS, "the prefix was not reused")
            require(torch.equal(ideal.output, ours.output), "the outputs differ")
            times["held"].append(ideal.first_token_seconds * 1e3)
            times["ours"].append(ours.first_token_seconds * 1e3)
    recomputed = [timed_generate(model, **settings).first_token_seconds for _ in range(3)]
    return [
        summarise("first token, prefix held in the process", "ms", times["held"]),
        summarise("first token, prefix loaded from Tiffin", "ms", times["ours"], times["held"]),
        summarise("first token, prefix recomputed", "s", recomputed),
    ]
