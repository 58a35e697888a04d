"""Compares a real model's time to first token with that of an ideal, in-process cache."""

import copy
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import transformers

import tiffin
from tiffin._checksums import pieces
from tiffin.bench.figures import Figure, require, summarise
from tiffin.bench.first_token import MODEL, timed_generate
from tiffin.bench.node import running_node
from tiffin.hf._identity import Identity
from tiffin.hf._probe import cache_argument, empty_cache

CACHED_TOKENS = 2000
NEW_TOKENS = 32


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
        checked = tiffin.hf.CachedModel(model, store)
        frozen = tiffin.hf.CachedModel(model, store, frozen_weights=True)
        checked.generate(prefix, **greedy)
        for _ in range(3 * rounds):
            for name, cached in (("checked", checked), ("frozen", frozen)):
                settings = {"input_ids": torch.cat([prefix, tokens(NEW_TOKENS)], dim=1), **greedy}
                # New layer objects over the same tensors: no KV is copied.
                own = copy.copy(held)
                own.layers = [copy.copy(layer) for layer in held.layers]
                ideal = timed_generate(model, **settings, **{cache_argument(model): own})
                del own
                ours = timed_generate(cached, **settings)
                require(cached.last.reused_tokens == CACHED_TOKENS, "the prefix was not reused")
                require(torch.equal(ideal.output, ours.output), "the outputs differ")
                times[f"held, {name}"].append(ideal.first_token_seconds * 1e3)
                times[name].append(ours.first_token_seconds * 1e3)
    recomputed = [timed_generate(model, **settings).first_token_seconds for _ in range(3)]
    held_times = times["held, checked"] + times["held, frozen"]
    return [
        summarise("first token, prefix held in the process", "ms", held_times),
        *(
            summarise(f"first token, {label}", "ms", times[name], times[f"held, {name}"])
            for name, label in (
                ("checked", "prefix loaded from Tiffin"),
                ("frozen", "the same with frozen weights"),
            )
        ),
        summarise("first token, prefix recomputed", "s", recomputed),
        *measure_check(model, 3 * rounds),
    ]


def measure_check(model: Any, rounds: int) -> list[Figure]:
    """Compare the model identity check that each call makes with a plain read of the weights."""
    words = [
        piece[: len(piece) // 8 * 8].view(torch.int64)
        for weight in model.parameters()
        for piece in pieces(weight)
    ]

    def check(frozen_weights: bool) -> Callable[[], object]:
        identity = Identity(model, frozen_weights, has_salt=False)
        return lambda: identity.digest(identity.describe())

    baseline = f"plain read of {sum(values.nbytes for values in words) / 1e6:.0f} MB of weights"
    work: dict[str, Callable[[], object]] = {
        baseline: lambda: torch.stack([values.sum().to(model.device) for values in words]).tolist(),
        "check of the model": check(frozen_weights=False),
        "check of the model, frozen weights": check(frozen_weights=True),
    }
    times: dict[str, list[float]] = defaultdict(list)
    for _ in range(1 + rounds):
        for name, run in work.items():
            started = time.perf_counter()
            run()
            times[name].append((time.perf_counter() - started) * 1e3)
    # The first round takes the SHA-256 of the weights.
    return [
        summarise(name, "ms", values[1:], times[baseline][1:]) for name, values in times.items()
    ]
