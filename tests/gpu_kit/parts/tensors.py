"""Puts, gets, pages and documents on the GPU, each compared byte for byte."""

import os
from concurrent.futures import ThreadPoolExecutor

import torch

import tiffin
from gpu_kit.rig import Rig
from tiffin import kv

_MIB = 1 << 20


def _round_trips(rig: Rig, store: tiffin.Store, size: int) -> bool:
    key, value, back = os.urandom(8), rig.noise(2, size), rig.noise(size, 2)
    store.put(key, rig.on_gpu(value))
    store.get_into(key, rig.on_gpu(back.T))
    return store.get(key) == value.cpu().numpy().tobytes() and torch.equal(back.T, value)


def _save_follows_stream(rig: Rig, store: tiffin.Store) -> bool:
    layout = kv.Layout("ordered", [kv.Group("kv", range(3), "uint8", (2, 16, 520))])
    prompt, tables, cache = kv.Prompt(layout, range(64)), [[3, 1, 0, 2]], kv.Cache(store)
    source, target, values = (rig.noise(3, 2, 4, 16, 520) for _ in range(3))
    from_pages, to_pages = (
        kv.Pages(layout, [[rig.on_gpu(layer.transpose(0, 1)) for layer in memory]])
        for memory in (source, target)
    )
    with rig.side_stream():
        rig.delay()
        source.copy_(values)
        job = cache.submit_save(prompt, from_pages, tables)
    return job.result() == cache.load(prompt, to_pages, tables) and torch.equal(target, values)


def _rotation_is_the_cpus(rig: Rig, store: tiffin.Store, dtype: torch.dtype) -> bool:
    rotary = kv.Rotary([10_000 ** (-pair / 32) for pair in range(32)])
    document, cache, tables = kv.Document(range(300), [1, 2]), kv.Cache(store), [range(64)]
    source = torch.randn(2, 64, 4, 16, 64).to(dtype)

    def pages(memory: torch.Tensor, on_gpu: bool) -> kv.DocumentPages:
        keys, values = map(rig.on_gpu, memory) if on_gpu else memory
        return kv.DocumentPages("rotated", [kv.TokenTensor(keys, rotary), kv.TokenTensor(values)])

    cache.save_document(document, pages(source.to(rig.device), True), tables)
    on_cpu, on_gpu = torch.zeros_like(source), torch.zeros_like(source, device=rig.device)
    loaded = cache.load_documents([(document, 517)], pages(on_cpu, False), tables)
    loaded += cache.load_documents([(document, 517)], pages(on_gpu, True), tables)
    return loaded == [True, True] and torch.equal(on_gpu.cpu(), on_cpu)


def run(rig: Rig) -> None:
    with rig.node(256 * _MIB) as node, tiffin.connect(node.address, timeout=20) as store:
        for size in (1, 4099, 3 * _MIB):
            rig.check(f"put and strided get of 2 x {size} bytes", _round_trips(rig, store, size))
        with ThreadPoolExecutor(8) as threads:
            passed = threads.map(lambda size: _round_trips(rig, store, size), range(9000, 9064))
            rig.check("the same from 8 new threads at once", all(passed))
        rig.check("a save follows a late write on a side stream", _save_follows_stream(rig, store))
        for dtype in (torch.bfloat16, torch.float16, torch.float32):
            is_same = _rotation_is_the_cpus(rig, store, dtype)
            rig.check(f"rotated keys equal the CPU's in {dtype}", is_same)
