"""Compares paged transfers between a GPU and the store with one contiguous pinned copy."""

import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import torch

import tiffin
from tiffin import kv
from tiffin.bench.figures import Figure, require, summarise
from tiffin.bench.node import running_node

_LAYERS = 32
_BLOCK_TOKENS = 16
_REQUEST_BYTES = 512 << 20
_REGISTRATION_SECONDS = 120


def _rate(work: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    started = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return _REQUEST_BYTES / (time.perf_counter() - started) / 1e9


def await_registration(store: tiffin.Store) -> None:
    """Wait until the whole arena is registered with CUDA. The client must have made a GPU call."""
    capacity = store.stats()["memory_capacity_bytes"]
    deadline = time.monotonic() + _REGISTRATION_SECONDS
    while (stats := store.gpu_stats()).registered_bytes != capacity:
        if stats.registration_failure is not None:
            raise tiffin.Unavailable(stats.registration_failure)
        if time.monotonic() > deadline:
            raise tiffin.Timeout("the arena was not registered in time; is the host swapping?")
        time.sleep(0.01)


def _measure_pages(store: tiffin.Store, page_bytes: int, rounds: int) -> list[Figure]:
    blocks = _REQUEST_BYTES // _LAYERS // page_bytes
    layout = kv.Layout(
        "benchmark", [kv.Group("kv", range(_LAYERS), "uint8", [page_bytes], _BLOCK_TOKENS)]
    )
    source = torch.randint(256, (_LAYERS, blocks, page_bytes), dtype=torch.uint8, device="cuda")
    target, pinned = (
        torch.empty_like(source),
        torch.empty(source.shape, dtype=torch.uint8, pin_memory=True),
    )
    from_pages, to_pages = kv.Pages(layout, [list(source)]), kv.Pages(layout, [list(target)])
    cache, tables = kv.Cache(store), [torch.randperm(blocks)]
    prompt = kv.Prompt(layout, range(blocks * _BLOCK_TOKENS))
    rates: dict[str, list[float]] = defaultdict(list)
    for _ in range(rounds + 1):
        store.invalidate()
        rates["down"].append(_rate(partial(pinned.copy_, source, non_blocking=True)))
        rates["up"].append(_rate(partial(target.copy_, pinned, non_blocking=True)))
        target.zero_()
        rates["save"].append(_rate(partial(cache.save, prompt, from_pages, tables)))
        rates["load"].append(_rate(partial(cache.load, prompt, to_pages, tables)))
        require(torch.equal(source, target), "the loaded pages differ")
        await_registration(store)
    # The first round started the arena's registration.
    down, up, save, load = (rates[name][1:] for name in ("down", "up", "save", "load"))
    return [
        summarise("pinned copy from the GPU", "GB/s", down),
        summarise(f"paged save from the GPU, {page_bytes >> 10} KiB pages", "GB/s", save, down),
        summarise("pinned copy to the GPU", "GB/s", up),
        summarise(f"paged load to the GPU, {page_bytes >> 10} KiB pages", "GB/s", load, up),
    ]


def measure(program: str, rounds: int) -> list[Figure]:
    if not torch.cuda.is_available():
        raise tiffin.Unavailable("PyTorch sees no CUDA GPU; run this part on a machine with one")
    with running_node(program, 3 * _REQUEST_BYTES) as node, tiffin.connect(node.address) as store:
        return [row for size in (8 << 10, 64 << 10) for row in _measure_pages(store, size, rounds)]
