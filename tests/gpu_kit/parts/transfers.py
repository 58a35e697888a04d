"""Compares paged saves and loads with a pinned copy, and measures how much they slow a matmul."""

import statistics
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

import tiffin
from gpu_kit.harness import Harness
from gpu_kit.paged_cache import KIB, MIB, CanonicalCache, PagedCache

_TARGET_RATIO = 0.9
_TARGET_FROM_PAGE_BYTES = 8 * KIB
_TARGET_SLOWDOWN_PERCENT = 5


class _Bench:
    def __init__(self, harness: Harness) -> None:
        self.harness = harness
        self.bytes = (512 if harness.is_real else 8) * MIB
        self._pinned = torch.empty(self.bytes, dtype=torch.uint8, pin_memory=harness.is_real)
        self._on_gpu = harness.random_bytes(self.bytes)
        side = 8192 if harness.is_real else 32
        self._matrices = torch.randn(3, side, side, dtype=torch.bfloat16, device=harness.device)

    def caches(self, page_bytes: int) -> tuple[PagedCache, PagedCache]:
        return PagedCache(self.harness, self.bytes, page_bytes), PagedCache(
            self.harness, self.bytes, page_bytes
        )

    def speeds(
        self, store: tiffin.Store, source: PagedCache, target: PagedCache, rounds: int
    ) -> dict[str, float]:
        """Return median bytes per second. The store is full, like most caches, so saves evict."""
        seconds, is_exact = defaultdict(list), True
        for _ in range(rounds + 1 if self.harness.is_real else 2):
            prompt = source.new_prompt()
            target.clear()
            for name, work in {
                "pinned save": partial(self._pinned.copy_, self._on_gpu, non_blocking=True),
                "save": partial(source.save, store, prompt),
                "pinned load": partial(self._on_gpu.copy_, self._pinned, non_blocking=True),
                "load": partial(target.load, store, prompt),
            }.items():
                seconds[name].append(self.harness.seconds(work))
            is_exact &= target.equals(source)
        if not is_exact:
            raise AssertionError(f"pages of {source.layers[0][0].nbytes} bytes differ after a load")
        return {
            name: (self.bytes if "pinned" in name else source.bytes) / statistics.median(entry[1:])
            for name, entry in seconds.items()
        }

    def during_matmul(self, transfer: Callable[[], object], rounds: int) -> tuple[float, float]:
        """Return the matmul's slowdown in percent, and the transfers' bytes per second."""
        slowdowns, speeds = [], []
        self._time_matmuls()
        for _ in range(rounds if self.harness.is_real else 1):
            alone = self._time_matmuls()
            stop = threading.Event()
            with ThreadPoolExecutor(1) as thread:
                speed = thread.submit(self._repeat, transfer, stop)
                beside = self._time_matmuls()
                stop.set()
                speeds.append(speed.result())
            slowdowns.append(100 * (2 * beside / (alone + self._time_matmuls()) - 1))
        return statistics.median(slowdowns), statistics.median(speeds)

    def _repeat(self, transfer: Callable[[], object], stop: threading.Event) -> float:
        # Use a separate stream, or each transfer would wait for the queued matmuls.
        with self.harness.side_stream(after_earlier_work=False):
            started, count = time.perf_counter(), 0
            while count == 0 or not stop.is_set():
                transfer()
                count += 1
        return count * self.bytes / (time.perf_counter() - started)

    def _time_matmuls(self) -> float:
        left, right, result = self._matrices
        started = time.perf_counter()
        for _ in range(60):
            torch.matmul(left, right, out=result)
        if self.harness.is_real:
            torch.cuda.current_stream().synchronize()
        return time.perf_counter() - started


def _during_matmul(
    bench: _Bench, store: tiffin.Store, page_bytes: int, rounds: int
) -> dict[str, tuple[float, float]]:
    source, target = bench.caches(page_bytes)
    # Hashing a prompt takes the CPU, so enough are made in advance.
    fresh = [source.new_prompt() for _ in range(20 * rounds if bench.harness.is_real else 0)]

    def save() -> None:
        source.save(store, fresh.pop() if fresh else source.new_prompt())

    prompt = source.new_prompt()
    source.save(store, prompt)
    loads = bench.during_matmul(partial(target.load, store, prompt), rounds)
    if not target.equals(source):
        raise AssertionError("pages that were loaded beside a product differ from those saved")
    return {"load": loads, "save": bench.during_matmul(save, rounds)}


def _report_ratios(
    harness: Harness, name: str, speeds: dict[str, float], target: float | None
) -> None:
    for direction in ("load", "save"):
        pinned = speeds[f"pinned {direction}"]
        unit = f"x {pinned / 1e9:.1f} GB/s"
        harness.figure(f"{direction}, {name}", speeds[direction] / pinned, unit, at_least=target)


def _report_canonical(bench: _Bench, store: tiffin.Store) -> None:
    for ranks, order in ((1, "NHD"), (1, "HND"), (8, "NHD")):
        caches = (CanonicalCache(bench.harness, bench.bytes, 8 // ranks, order) for _ in range(2))
        speeds = bench.speeds(store, next(caches), next(caches), 7)
        _report_ratios(bench.harness, f"canonical, TP{ranks}, {order}", speeds, _TARGET_RATIO)


def _report_by_layer(bench: _Bench, store: tiffin.Store) -> None:
    harness = bench.harness
    for kib in (8, 64):
        source, target = bench.caches(kib * KIB)
        prompt = source.new_prompt()
        source.save(store, prompt)
        seconds = harness.seconds(partial(target.load_by_layer, store, prompt), 7)
        name = f"load layer by layer, {kib} KiB pages"
        harness.figure(name, bench.bytes / seconds / 1e9, "GB/s")
        harness.check(f"{name}: they are unchanged", target.equals(source))


def _report_two_models(bench: _Bench) -> None:
    """Save blocks of 640 and 256 KiB in turns, which leaves gaps in a full cache."""
    harness, size, prompts = bench.harness, bench.bytes // 8, 128
    caches = (
        CanonicalCache(harness, size, 8 if harness.is_real else 1, "NHD"),
        PagedCache(harness, size, 8 * KIB),
    )
    with harness.node(prompts // 2 * size) as node, harness.connect(node.address) as store:
        for _ in range(2):  # The first pass fills and fragments the cache.
            before, seconds = store.stats(), 0.0
            for cache in caches * (prompts // 2):
                seconds += harness.seconds(partial(cache.save, store, cache.new_prompt()))
        after = store.stats()
    stored, moved = (int(after[key]) - int(before[key]) for key in ("put_bytes", "compacted_bytes"))
    used = int(after["memory_used_bytes"]) / int(after["memory_capacity_bytes"])
    name = f"saves of {size // MIB} MiB by two models"
    harness.figure(name, stored / seconds / 1e9, "GB/s")
    harness.figure(f"{name}: the node moves", 100 * moved / stored, "% of their bytes")
    harness.figure(f"{name}: memory in use", 100 * used, "%")


def _report_defaults(bench: _Bench, store: tiffin.Store) -> None:
    harness = bench.harness
    for kib in (4, 8, 16, 32, 64, 256):
        speeds = bench.speeds(store, *bench.caches(kib * KIB), 7)
        target = _TARGET_RATIO if kib * KIB >= _TARGET_FROM_PAGE_BYTES else None
        _report_ratios(harness, f"{kib} KiB pages", speeds, target)
    for kib in (8, 32, 256):
        for direction, (slowdown, speed) in _during_matmul(bench, store, kib * KIB, 5).items():
            name = f"product beside {direction}s, {kib} KiB pages"
            harness.figure(f"{name}: slowed by", slowdown, "%", at_most=_TARGET_SLOWDOWN_PERCENT)
            harness.figure(f"{name}: their speed", speed / 1e9, "GB/s")


def _report_setting(bench: _Bench, address: str, kib: int, **settings: object) -> None:
    with bench.harness.connect(address, **settings) as store:
        speeds = bench.speeds(store, *bench.caches(kib * KIB), 3)
        beside = _during_matmul(bench, store, kib * KIB, 1)
    results = (
        f"{direction} {speeds[direction] / speeds[f'pinned {direction}']:.2f}x, "
        f"product {beside[direction][0]:+.1f}% at {beside[direction][1] / 1e9:.0f} GB/s"
        for direction in ("load", "save")
    )
    name = ", ".join(f"{name}={value}" for name, value in settings.items())
    bench.harness.info(f"{name}, {kib} KiB pages", "; ".join(results))


def run(harness: Harness) -> None:
    bench = _Bench(harness)
    # Each node gets blocks whose sizes divide each other, as it would from one model.
    for reports in ([_report_defaults, _report_by_layer], [_report_canonical]):
        with harness.node(3 * bench.bytes) as node, harness.connect(node.address) as store:
            for report in reports:
                report(bench, store)
    _report_two_models(bench)
    with harness.node(3 * bench.bytes) as node:
        for method in ("engines", "buffered", "kernel"):
            for kib in (8, 32, 64):
                _report_setting(bench, node.address, kib, copy=method)
        for blocks in (8, 128):
            _report_setting(bench, node.address, 8, kernel_blocks=blocks)
