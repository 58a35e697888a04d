"""Loads from a tcp:// node into a GPU, against the same read into the host's memory."""

import statistics
from collections import defaultdict
from functools import partial

import torch

import tiffin
from gpu_kit.paged_cache import KIB, MIB, PagedCache
from gpu_kit.rig import Rig
from tiffin.bench.node import free_port

_TARGET_RATIO = 0.9


def _report(rig: Rig, name: str, size: int, seconds: list[list[float]], target: bool) -> None:
    """`seconds` has the host's times and then the GPU's. The first of each warmed up."""
    on_host, on_gpu = (size / statistics.median(each[1:]) for each in seconds)
    unit = f"x {on_host / 1e9:.1f} GB/s"
    rig.figure(name, on_gpu / on_host, unit, at_least=_TARGET_RATIO if target else None)


def _measure_pages(rig: Rig, store: tiffin.Store, size: int, kib: int, rounds: int) -> None:
    source = PagedCache(rig, size, kib * KIB)
    targets = [PagedCache(rig, size, kib * KIB, on_host) for on_host in (True, False)]
    seconds: dict[str, list[list[float]]] = defaultdict(lambda: [[], []])
    for _ in range(rounds):
        prompt = source.new_prompt()
        source.save(store, prompt)
        for number, target in enumerate(targets):
            seconds["load"][number].append(rig.seconds(partial(target.load, store, prompt)))
            save = partial(target.save, store, target.new_prompt())
            seconds["save"][number].append(rig.seconds(save))
    for way, of_way in seconds.items():
        _report(rig, f"{way}, {kib} KiB pages", size, of_way, target=way == "load")
    rig.check(f"{kib} KiB pages arrive unchanged", all(each.equals(source) for each in targets))


def _measure_value(rig: Rig, store: tiffin.Store, size: int, rounds: int) -> None:
    value, on_gpu = rig.noise(size + 1), rig.noise(size + 1)
    store.put("large", rig.on_gpu(value))
    buffers = (torch.zeros(size + 1, dtype=torch.uint8), rig.on_gpu(on_gpu))
    seconds = [
        [rig.seconds(partial(store.get_into, "large", buffer)) for _ in range(rounds)]
        for buffer in buffers
    ]
    _report(rig, f"get of one value of {size // MIB} MiB", size, seconds, target=True)
    rig.check("that value arrives unchanged", torch.equal(on_gpu, value))


def run(rig: Rig) -> None:
    size, rounds = (512 * MIB, 6) if rig.is_real else (16 * MIB, 2)
    listen = f"127.0.0.1:{free_port()}"
    with (
        rig.node(4 * size, "--listen", listen),
        tiffin.connect(f"tcp://{listen}", timeout=20) as store,
    ):
        for kib in (8, 64):
            _measure_pages(rig, store, size, kib, rounds)
        _measure_value(rig, store, size // 2, rounds)
