"""Compares loads from a tcp:// node into a GPU with the same loads into host memory."""

import statistics
from collections import defaultdict
from functools import partial

import torch

import tiffin
from gpu_kit.harness import Harness
from gpu_kit.paged_cache import KIB, MIB, PagedCache
from tiffin.bench.node import free_port

_TARGET_RATIO = 0.9


def _report(
    harness: Harness, name: str, size: int, seconds: list[list[float]], target: bool
) -> None:
    """`seconds` holds the host's times, then the GPU's. The first time of each is a warm-up."""
    on_host, on_gpu = (size / statistics.median(each[1:]) for each in seconds)
    unit = f"x {on_host / 1e9:.1f} GB/s"
    harness.figure(name, on_gpu / on_host, unit, at_least=_TARGET_RATIO if target else None)


def _measure_pages(harness: Harness, store: tiffin.Store, size: int, kib: int, rounds: int) -> None:
    source = PagedCache(harness, size, kib * KIB)
    targets = [PagedCache(harness, size, kib * KIB, on_host) for on_host in (True, False)]
    seconds: dict[str, list[list[float]]] = defaultdict(lambda: [[], []])
    for _ in range(rounds):
        prompt = source.new_prompt()
        source.save(store, prompt)
        for number, target in enumerate(targets):
            seconds["load"][number].append(harness.seconds(partial(target.load, store, prompt)))
            save = partial(target.save, store, target.new_prompt())
            seconds["save"][number].append(harness.seconds(save))
    for direction, times in seconds.items():
        _report(harness, f"{direction}, {kib} KiB pages", size, times, target=direction == "load")
    harness.check(f"{kib} KiB pages arrive unchanged", all(each.equals(source) for each in targets))


def _measure_value(harness: Harness, store: tiffin.Store, size: int, rounds: int) -> None:
    value, on_gpu = harness.random_bytes(size + 1), harness.random_bytes(size + 1)
    store.put("large", harness.on_gpu(value))
    buffers = (torch.zeros(size + 1, dtype=torch.uint8), harness.on_gpu(on_gpu))
    seconds = [
        [harness.seconds(partial(store.get_into, "large", buffer)) for _ in range(rounds)]
        for buffer in buffers
    ]
    _report(harness, f"get of one value of {size // MIB} MiB", size, seconds, target=True)
    harness.check("that value arrives unchanged", torch.equal(on_gpu, value))


def run(harness: Harness) -> None:
    size, rounds = (512 * MIB, 6) if harness.is_real else (16 * MIB, 2)
    listen = f"127.0.0.1:{free_port()}"
    with (
        harness.node(4 * size, "--listen", listen),
        tiffin.connect(f"tcp://{listen}", timeout=20) as store,
    ):
        for kib in (8, 64):
            _measure_pages(harness, store, size, kib, rounds)
        _measure_value(harness, store, size // 2, rounds)
