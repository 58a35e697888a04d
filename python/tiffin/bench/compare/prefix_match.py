"""Times the prefix match of a long prompt, and the hashing that any cache must do for it."""

import array
import contextlib
import hashlib
import random
import time
from collections.abc import Callable, Iterator
from typing import Any

import tiffin
from tiffin import kv
from tiffin.bench.figures import require
from tiffin.bench.node import running_node

TOKENS = 128 * 1024
BLOCK_TOKENS = 16
BLOCKS = TOKENS // BLOCK_TOKENS
# A block hash covers the previous hash and 16 tokens. With padding, SHA-256 compresses 128 bytes.
_HASHED_BYTES = bytes(128 * BLOCKS)
PAGE_BYTES = 64  # No page is read, so the page size does not affect the result.


def make_layout(windowed: bool) -> kv.Layout:
    groups = [kv.Group("full", [0], "uint8", [PAGE_BYTES], BLOCK_TOKENS)]
    if windowed:
        sliding: dict[str, Any] = {"attention": kv.Attention.SLIDING, "window": 1024}
        groups.append(kv.Group("window", [1], "uint8", [PAGE_BYTES], BLOCK_TOKENS, **sliding))
    return kv.Layout("benchmark", groups)


def make_pages(layout: kv.Layout, counts: list[int]) -> kv.Pages:
    views = [memoryview(bytearray(n * PAGE_BYTES)).cast("B", (n, PAGE_BYTES)) for n in counts]
    return kv.Pages(layout, [[view] for view in views])


def make_prompts() -> list["array.array[int]"]:
    """Return enough prompts that their blocks do not all stay in the CPU's cache."""
    generator = random.Random(0)
    return [array.array("I", generator.choices(range(128_000), k=TOKENS)) for _ in range(8)]


def plain_sha256() -> bytes:
    """Do as much SHA-256 work as one prompt's block hashes need, in a single call."""
    return hashlib.sha256(_HASHED_BYTES).digest()


@contextlib.contextmanager
def hashing_alone() -> Iterator[Callable[[], list[float]]]:
    """Yield a function that returns the milliseconds of hashing for one prompt."""
    prompts = make_prompts()
    yield lambda: _time_each(lambda _: plain_sha256(), prompts)


@contextlib.contextmanager
def match_in_a_store(program: str) -> Iterator[Callable[[], list[float]]]:
    """Yield a function that returns the milliseconds to hash one prompt and find its blocks."""
    with running_node(program, 64 << 20) as node, tiffin.connect(node.address) as store:
        cache, layout, prompts = kv.Cache(store), make_layout(windowed=False), make_prompts()
        for prompt in prompts:
            cache.save(kv.Prompt(layout, prompt), make_pages(layout, [BLOCKS]), [range(BLOCKS)])

        def match(tokens: Any) -> None:
            require(cache.match(kv.Prompt(layout, tokens)) == TOKENS, "the prompt was not matched")

        yield lambda: _time_each(match, prompts)


def _time_each(call: Callable[[Any], object], prompts: list[Any]) -> list[float]:
    started = time.perf_counter()
    for prompt in prompts:
        call(prompt)
    return [(time.perf_counter() - started) / len(prompts) * 1e3]
