"""What it costs to match and admit a long prompt, beside the hashing that any cache must do."""

import array
import contextlib
import random
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import tiffin
from tiffin import _native, kv
from tiffin.bench.figures import Figure, require, summarise
from tiffin.bench.node import running_node

TOKENS = 128 * 1024
BLOCK_TOKENS = 16
_BLOCKS = TOKENS // BLOCK_TOKENS
_BLOCK_BYTES = 4 * BLOCK_TOKENS
_PAGE_BYTES = 64  # No page is read, so their size plays no part.


def _layout(windowed: bool) -> kv.Layout:
    groups = [kv.Group("full", [0], "uint8", [_PAGE_BYTES], BLOCK_TOKENS)]
    if windowed:
        sliding: dict[str, Any] = {"attention": kv.Attention.SLIDING, "window": 1024}
        groups.append(kv.Group("window", [1], "uint8", [_PAGE_BYTES], BLOCK_TOKENS, **sliding))
    return kv.Layout("benchmark", groups)


def _pages(layout: kv.Layout, counts: list[int]) -> kv.Pages:
    views = [memoryview(bytearray(n * _PAGE_BYTES)).cast("B", (n, _PAGE_BYTES)) for n in counts]
    return kv.Pages(layout, [[view] for view in views])


def _manager_that_has(prompts: list[Any], windowed: bool) -> kv.BlockManager:
    layout = _layout(windowed)
    pools = kv.Pools(
        layout,
        2 * len(layout.groups) * len(prompts) * _BLOCKS * _PAGE_BYTES,
        max_tokens=TOKENS,
        split="equal",
    )
    counts = [pools.tensor_shape(group)[0] for group in range(len(layout.groups))]
    manager = kv.BlockManager(pools, _pages(layout, counts))
    for prompt in prompts:
        sequence = manager.add(prompt)
        if sequence is not None:
            sequence.advance()
            sequence.free()
    return manager


def _prompts() -> list["array.array[int]"]:
    """Each is last used several prompts ago, so its blocks are not all in the CPU's cache."""
    generator = random.Random(0)
    return [array.array("I", generator.choices(range(128_000), k=TOKENS)) for _ in range(8)]


@contextlib.contextmanager
def plain_chain() -> Iterator[Callable[[], list[float]]]:
    """Yield a call that gives the milliseconds for a prompt."""
    prompts = [prompt.tobytes() for prompt in _prompts()]
    yield lambda: _time_each(lambda one: _native.plain_sha256_chain(one, _BLOCK_BYTES), prompts)


@contextlib.contextmanager
def match_in_a_store(program: str) -> Iterator[Callable[[], list[float]]]:
    """The same for making its keys and finding them all."""
    with running_node(program, 64 << 20) as node, tiffin.connect(node.address) as store:
        cache, layout, prompts = kv.Cache(store), _layout(windowed=False), _prompts()
        for prompt in prompts:
            cache.save(kv.Prompt(layout, prompt), _pages(layout, [_BLOCKS]), [range(_BLOCKS)])

        def match(tokens: Any) -> None:
            require(cache.match(kv.Prompt(layout, tokens)) == TOKENS, "the prompt was not matched")

        yield lambda: _time_each(match, prompts)


def _time_each(call: Callable[[Any], object], prompts: list[Any]) -> list[float]:
    started = time.perf_counter()
    for prompt in prompts:
        call(prompt)
    return [(time.perf_counter() - started) / len(prompts) * 1e3]


def measure(rounds: int) -> list[Figure]:
    prompts = _prompts()
    full, mixed, listed = (
        _manager_that_has(prompts, windowed) for windowed in (False, True, False)
    )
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
        timed("SHA-256 chain", _native.plain_sha256_chain, prompt.tobytes(), _BLOCK_BYTES)
        admit("full attention", full, prompt)
        admit("full and sliding", mixed, prompt)
        admit("from a Python list", listed, prompt.tolist())
    baseline = times.pop("SHA-256 chain")
    return [
        summarise("SHA-256 chain over 128K tokens", "ms", baseline),
        *(summarise(name, "ms", samples, baseline) for name, samples in times.items()),
    ]
