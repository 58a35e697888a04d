"""Times how long the block manager takes to admit a long prompt whose blocks are all cached."""

import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from tiffin import kv
from tiffin.bench.compare.prefix_match import (
    BLOCKS,
    PAGE_BYTES,
    TOKENS,
    make_layout,
    make_pages,
    make_prompts,
    plain_sha256,
)
from tiffin.bench.figures import Figure, require, summarise


def _manager_with(prompts: list[Any], windowed: bool) -> kv.BlockManager:
    layout = make_layout(windowed)
    pools = kv.Pools(
        layout,
        2 * len(layout.groups) * len(prompts) * BLOCKS * PAGE_BYTES,
        max_tokens=TOKENS,
        split="equal",
    )
    counts = [pools.tensor_shape(group)[0] for group in range(len(layout.groups))]
    manager = kv.BlockManager(pools, make_pages(layout, counts))
    for prompt in prompts:
        sequence = manager.add(prompt)
        if sequence is not None:
            sequence.advance()
            sequence.free()
    return manager


def measure(rounds: int) -> list[Figure]:
    prompts = make_prompts()
    full, mixed, listed = (_manager_with(prompts, windowed) for windowed in (False, True, False))
    times: dict[str, list[float]] = defaultdict(list)

    def timed(name: str, call: Callable[..., Any], *arguments: Any) -> Any:
        started = time.perf_counter()
        result = call(*arguments)
        times[name].append((time.perf_counter() - started) * 1e3)
        return result

    def admit(name: str, manager: kv.BlockManager, tokens: Any) -> None:
        with timed(f"admit 128K tokens, {name}", manager.add, tokens) as sequence:
            require(sequence.reused_tokens == TOKENS - 1, "the prompt was not reused")

    for prompt in prompts * rounds:
        timed("SHA-256", plain_sha256)
        admit("full attention", full, prompt)
        admit("full and sliding", mixed, prompt)
        admit("from a Python list", listed, prompt.tolist())
    baseline = times.pop("SHA-256")
    return [
        summarise("SHA-256 over 128K tokens", "ms", baseline),
        *(summarise(name, "ms", samples, baseline) for name, samples in times.items()),
    ]
