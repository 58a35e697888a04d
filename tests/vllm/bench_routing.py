"""`make bench-routing` compares vllm-router's `kv_aware` and `round_robin` policies on a trace.

Two real engines run a tiny model on the CPU, each on its own node. docs/guides/routing.md has the
method.
"""

import argparse
import json
import lzma
import random
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fleet import Fleet, Router, running_fleet
from servers import fetch
from tiffin.bench.figures import describe_machine
from tiny_models import VOCABULARY, tiny

TRACE_BLOCK_TOKENS = 512
BLOCK_TOKENS = 16  # Each block of the trace becomes one block of the engines.
MAX_TOKENS = 10240
BLOCK_BYTES = 16 << 10  # The tiny model's KV for one block.
POLICIES = ("kv_aware", "round_robin")

Conversation = list[list[int]]  # The ids of the whole blocks of each request.


def read_conversations(path: Path, count: int, turns: int) -> list[Conversation]:
    """The first requests of the conversations that start first."""
    found: dict[object, Conversation] = {}
    with (lzma.open if path.suffix == ".xz" else open)(path, "rt") as lines:
        for request in map(json.loads, lines):
            blocks = request["hash_ids"][: request["input_length"] // TRACE_BLOCK_TOKENS]
            found.setdefault(request["session"], []).append(blocks)
    return [requests[:turns] for requests in list(found.values())[:count]]


def prompt_of(blocks: list[int]) -> list[int]:
    """One more token stands for the last, partial block, which no cache holds."""
    vocabulary = range(2, VOCABULARY)
    filled = (random.Random(block).choices(vocabulary, k=BLOCK_TOKENS) for block in blocks)
    return [*(token for tokens in filled for token in tokens), 2]


def best_hit_ratio(conversations: list[Conversation]) -> float:
    """That of one cache with no limit. An id stands for its block and all blocks before it."""
    requests = [blocks for conversation in conversations for blocks in conversation]
    repeats = sum(map(len, requests)) - len({block for blocks in requests for block in blocks})
    return repeats * BLOCK_TOKENS / sum(len(blocks) * BLOCK_TOKENS + 1 for blocks in requests)


def replay(
    router: Router, conversations: list[Conversation], concurrency: int, pause: float
) -> tuple[int, int]:
    """Returns the prompt tokens, and how many of them were cached."""

    def converse(conversation: Conversation) -> Iterator[tuple[int, int]]:
        for blocks in conversation:
            usage = router.complete(prompt_of(blocks))["usage"]
            details = usage["prompt_tokens_details"] or {"cached_tokens": 0}
            yield usage["prompt_tokens"], details["cached_tokens"]
            time.sleep(pause * random.Random(len(blocks)).uniform(0.5, 1.5))

    with ThreadPoolExecutor(concurrency) as pool:
        usages = [one for some in pool.map(list, map(converse, conversations)) for one in some]
    return sum(tokens for tokens, _ in usages), sum(cached for _, cached in usages)


def counters(fleet: Fleet) -> tuple[float, int]:
    loaded = sum(engine.counter("vllm:tiffin_hit_tokens_total") for engine in fleet.engines)
    return loaded, sum(fleet.cluster.counts("sent_bytes"))


def measure(
    fleet: Fleet, policy: str, conversations: list[Conversation], options: argparse.Namespace
) -> str:
    for engine in fleet.engines:
        fetch(engine.port, "/reset_prefix_cache", {})
        for namespace in engine.store.namespaces():
            engine.store.namespace(namespace.name).invalidate()
    with fleet.router(policy) as router:
        (loaded_before, sent_before), requests_before = counters(fleet), fleet.requests()
        tokens, cached = replay(router, conversations, options.concurrency, options.pause)
        loaded, sent = counters(fleet)
        split = " + ".join(
            str(now - then) for now, then in zip(fleet.requests(), requests_before, strict=True)
        )
    return (
        f"| `{policy}` | {cached / tokens:.3f} | {(loaded - loaded_before) / tokens:.3f} "
        f"| {(sent - sent_before) / (1 << 20):.1f} | {split} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    option = parser.add_argument
    option("trace", type=Path, help="JSON lines with session, input_length and hash_ids; or .xz")
    option("--conversations", type=int, default=16, help="how many to replay (16)")
    option("--turns", type=int, default=16, help="the most requests of each (16)")
    option("--concurrency", type=int, default=16, help="conversations at a time (16)")
    option("--pause", type=float, default=6, help="mean seconds between two turns (6)")
    option("--rounds", type=int, default=2, help="runs of each policy (2)")
    option("--engine-blocks", type=int, default=768, help="the size of vLLM's own cache (768)")
    option("--memory", default="16MiB", help="of each node (16MiB)")
    option("--disk", default="128MiB", help="of each node (128MiB)")
    option("--log", type=argparse.FileType("w"), help="a file for the engines' and routers' logs")
    options = parser.parse_args()
    conversations = read_conversations(options.trace, options.conversations, options.turns)
    if max(len(blocks) for one in conversations for blocks in one) >= MAX_TOKENS // BLOCK_TOKENS:
        parser.error(f"a scaled prompt has over {MAX_TOKENS} tokens; give fewer --turns")
    flags = (
        f"--max-model-len={MAX_TOKENS}",
        f"--kv-cache-memory-bytes={options.engine_blocks * BLOCK_BYTES}",
    )
    print(describe_machine())
    print(f"{sum(map(len, conversations))} requests; at best {best_hit_ratio(conversations):.3f}")
    with tempfile.TemporaryDirectory() as model:
        shape = {"hidden_size": 64, "head_dim": 32, "max_position_embeddings": MAX_TOKENS}
        tiny("llama", **shape).save_pretrained(model)
        sizes = {"memory": options.memory, "disk": options.disk}
        with running_fleet(model, engine_flags=flags, output=options.log, **sizes) as fleet:
            print("| policy | hit ratio | from Tiffin | MiB between nodes | requests by engine |")
            print("| --- | --- | --- | --- | --- |")
            for number in range(options.rounds):
                for policy in POLICIES[:: -1 if number % 2 else 1]:
                    print(measure(fleet, policy, conversations, options), flush=True)


if __name__ == "__main__":
    main()
