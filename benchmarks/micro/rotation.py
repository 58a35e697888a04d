"""Compares document loads that re-apply RoPE with plain loads of the same bytes."""

import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import torch

import tiffin
from tiffin import kv
from tiffin.bench.figures import Figure, require, summarise
from tiffin.bench.node import running_node

# These are the dimensions of Llama 3 8B.
LAYERS, HEADS, WIDTH, PAGE_TOKENS = 32, 8, 128, 16
DOCUMENT_TOKENS = 512


def _measure_dtype(store: tiffin.Store, dtype: torch.dtype, size: int, rounds: int) -> list[Figure]:
    name = str(dtype).removeprefix("torch.")
    document_bytes = 2 * LAYERS * HEADS * WIDTH * dtype.itemsize * DOCUMENT_TOKENS
    count = max(1, size // document_bytes)
    table = torch.randperm(count * DOCUMENT_TOKENS // PAGE_TOKENS)
    page = torch.randn(HEADS, PAGE_TOKENS, WIDTH, dtype=dtype)
    memory = page.repeat(2 * LAYERS, len(table), 1, 1, 1)
    rotary = kv.Rotary([500_000 ** (-pair / (WIDTH // 2)) for pair in range(WIDTH // 2)])
    tensors = [kv.TokenTensor(part, None if at % 2 else rotary) for at, part in enumerate(memory)]
    pages, cache = kv.DocumentPages("bench", tensors), kv.Cache(store)
    documents = [kv.Document([number] * DOCUMENT_TOKENS) for number in range(count)]
    for document in documents:
        require(cache.save_document(document, pages, [table]), "a document was not stored")
    group = kv.Group("kv", range(2 * LAYERS), name, tuple(page.shape), PAGE_TOKENS)
    layout = kv.Layout("bench", [group])
    prompt, blocks = (
        kv.Prompt(layout, [0] * (count * DOCUMENT_TOKENS)),
        kv.Pages(layout, [list(memory)]),
    )
    require(cache.save(prompt, blocks, [table]) == len(prompt), "a block was not stored")

    def load_moved() -> bool:
        placed = [(each, at * DOCUMENT_TOKENS, 1000 + at) for at, each in enumerate(documents)]
        return all(cache.load_documents(placed, pages, [table]))

    def timed(load: Callable[[], object], reapplies_rope: bool) -> float:
        memory[:, table[-1]] = 0
        started = time.perf_counter()
        load()
        seconds = time.perf_counter() - started
        keys, values = memory[-2:, table[-1]]
        require(
            torch.equal(values, page) and torch.equal(keys, page) != reapplies_rope, "wrong bytes"
        )
        require(
            torch.allclose(keys.float().norm(dim=-1), page.float().norm(dim=-1), 0.01), "wrong keys"
        )
        return memory.nbytes / seconds / 1e9

    rates = defaultdict(list)
    for _ in range(rounds + 1):
        rates["plain"].append(timed(partial(cache.load, prompt, blocks, [table]), False))
        rates["moved"].append(timed(load_moved, True))
    store.invalidate()
    plain, moved = rates["plain"][1:], rates["moved"][1:]
    return [
        summarise(f"{name}, plain paged load", "GB/s", plain),
        summarise(f"{name}, load with rotation", "GB/s", moved, plain),
    ]


def measure(program: str, working_set: int, rounds: int) -> list[Figure]:
    torch.set_num_threads(1)  # PyTorch's idle threads would spin and compete with the copy.
    figures = []
    # The store holds the same bytes as blocks and as documents.
    with running_node(program, 3 * working_set) as node, tiffin.connect(node.address) as store:
        for dtype in (torch.bfloat16, torch.float16, torch.float32):
            figures += _measure_dtype(store, dtype, working_set, rounds)
    return figures
