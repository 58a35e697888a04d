"""Checks puts, gets, pages and documents on the GPU, byte for byte."""

import os
from concurrent.futures import ThreadPoolExecutor

import torch

import tiffin
from gpu_kit.harness import Harness
from gpu_kit.paged_cache import MIB
from tiffin import kv


def _round_trips(harness: Harness, store: tiffin.Store, size: int) -> bool:
    key, value, back = os.urandom(8), harness.random_bytes(2, size), harness.random_bytes(size, 2)
    store.put(key, harness.on_gpu(value))
    store.get_into(key, harness.on_gpu(back.T))
    return store.get(key) == value.cpu().numpy().tobytes() and torch.equal(back.T, value)


def _save_follows_stream(harness: Harness, store: tiffin.Store) -> bool:
    layout = kv.Layout("ordered", [kv.Group("kv", range(3), "uint8", (2, 16, 520))])
    prompt, tables, cache = kv.Prompt(layout, range(64)), [[3, 1, 0, 2]], kv.Cache(store)
    source, target, values = (harness.random_bytes(3, 2, 4, 16, 520) for _ in range(3))
    from_pages, to_pages = (
        kv.Pages(layout, [[harness.on_gpu(layer.transpose(0, 1)) for layer in memory]])
        for memory in (source, target)
    )
    with harness.side_stream():
        harness.delay()
        source.copy_(values)
        job = cache.submit_save(prompt, from_pages, tables)
    return job.result() == cache.load(prompt, to_pages, tables) and torch.equal(target, values)


def _rotation_is_the_cpus(harness: Harness, store: tiffin.Store, dtype: torch.dtype) -> bool:
    rotary = kv.Rotary([10_000 ** (-pair / 32) for pair in range(32)])
    document, cache, tables = kv.Document(range(300), [1, 2]), kv.Cache(store), [range(64)]
    source = torch.randn(2, 64, 4, 16, 64).to(dtype)

    def pages(memory: torch.Tensor, on_gpu: bool) -> kv.DocumentPages:
        keys, values = map(harness.on_gpu, memory) if on_gpu else memory
        return kv.DocumentPages("rotated", [kv.TokenTensor(keys, rotary), kv.TokenTensor(values)])

    cache.save_document(document, pages(source.to(harness.device), True), tables)
    on_cpu, on_gpu = torch.zeros_like(source), torch.zeros_like(source, device=harness.device)
    loaded = cache.load_documents([(document, 517)], pages(on_cpu, False), tables)
    loaded += cache.load_documents([(document, 517)], pages(on_gpu, True), tables)
    return loaded == [True, True] and torch.equal(on_gpu.cpu(), on_cpu)


def run(harness: Harness) -> None:
    with harness.node(256 * MIB) as node, tiffin.connect(node.address, timeout=20) as store:
        for size in (1, 4099, 3 * MIB):
            harness.check(
                f"put and strided get of 2 x {size} bytes", _round_trips(harness, store, size)
            )
        with ThreadPoolExecutor(8) as threads:
            passed = threads.map(lambda size: _round_trips(harness, store, size), range(9000, 9064))
            harness.check("the same from 8 new threads at once", all(passed))
        harness.check(
            "a save follows a late write on a side stream", _save_follows_stream(harness, store)
        )
        for dtype in (torch.bfloat16, torch.float16, torch.float32):
            is_same = _rotation_is_the_cpus(harness, store, dtype)
            harness.check(f"rotated keys equal the CPU's in {dtype}", is_same)
