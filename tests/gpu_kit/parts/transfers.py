"""Paged saves and loads against one pinned copy, and what they cost a matrix product."""

import statistics
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

import tiffin
from gpu_kit.paged_cache import KIB, MIB, PagedCache
from gpu_kit.rig import Rig

_TARGET_RATIO = 0.9
_TARGET_FROM_PAGE_BYTES = 8 * KIB
_TARGET_SLOWDOWN_PERCENT = 5


class _Bench:
    def __init__(self, rig: Rig) -> None:
        self.rig = rig
        self.bytes = (512 if rig.is_real else 8) * MIB
        self._pinned = torch.empty(self.bytes, dtype=torch.uint8, pin_memory=rig.is_real)
        self._on_gpu = rig.noise(self.bytes)
        side = 8192 if rig.is_real else 32
        self._matrices = torch.randn(3, side, side, dtype=torch.bfloat16, device=rig.device)

    def caches(self, page_bytes: int) -> tuple[PagedCache, PagedCache]:
        return PagedCache(self.rig, self.bytes, page_bytes), PagedCache(
            self.rig, self.bytes, page_bytes
        )

    def speeds(self, store: tiffin.Store, page_bytes: int, rounds: int) -> dict[str, float]:
        """Median bytes per second. The store is full, as a cache mostly is, so saves evict."""
        source, target = self.caches(page_bytes)
        seconds, is_exact = defaultdict(list), True
        for _ in range(rounds + 1 if self.rig.is_real else 2):
            prompt = source.new_prompt()
            target.clear()
            for name, work in {
                "pinned save": partial(self._pinned.copy_, self._on_gpu, non_blocking=True),
                "save": partial(source.save, store, prompt),
                "pinned load": partial(self._on_gpu.copy_, self._pinned, non_blocking=True),
                "load": partial(target.load, store, prompt),
            }.items():
                seconds[name].append(self.rig.seconds(work))
            is_exact &= target.equals(source)
        if not is_exact:
            raise AssertionError(f"loaded pages of {page_bytes} bytes differ from those saved")
        return {name: self.bytes / statistics.median(of[1:]) for name, of in seconds.items()}

    def beside_product(self, transfer: Callable[[], object], rounds: int) -> tuple[float, float]:
        """The product's slowdown in percent, and the transfers' bytes per second meanwhile."""
        slowdowns, speeds = [], []
        self._products()
        for _ in range(rounds if self.rig.is_real else 1):
            alone = self._products()
            stop = threading.Event()
            with ThreadPoolExecutor(1) as thread:
                speed = thread.submit(self._repeat, transfer, stop)
                beside = self._products()
                stop.set()
                speeds.append(speed.result())
            slowdowns.append(100 * (2 * beside / (alone + self._products()) - 1))
        return statistics.median(slowdowns), statistics.median(speeds)

    def _repeat(self, transfer: Callable[[], object], stop: threading.Event) -> float:
        # A stream of its own, or each transfer would wait for the products that are queued.
        with self.rig.side_stream(after_earlier_work=False):
            started, count = time.perf_counter(), 0
            while count == 0 or not stop.is_set():
                transfer()
                count += 1
        return count * self.bytes / (time.perf_counter() - started)

    def _products(self) -> float:
        left, right, result = self._matrices
        started = time.perf_counter()
        for _ in range(60):
            torch.matmul(left, right, out=result)
        if self.rig.is_real:
            torch.cuda.current_stream().synchronize()
        return time.perf_counter() - started


def _beside_product(
    bench: _Bench, store: tiffin.Store, page_bytes: int, rounds: int
) -> dict[str, tuple[float, float]]:
    source, target = bench.caches(page_bytes)
    # Hashing a prompt takes the CPU, so enough are made in advance.
    fresh = [source.new_prompt() for _ in range(20 * rounds if bench.rig.is_real else 0)]

    def save() -> None:
        source.save(store, fresh.pop() if fresh else source.new_prompt())

    prompt = source.new_prompt()
    source.save(store, prompt)
    loads = bench.beside_product(partial(target.load, store, prompt), rounds)
    if not target.equals(source):
        raise AssertionError("pages that were loaded beside a product differ from those saved")
    return {"load": loads, "save": bench.beside_product(save, rounds)}


def _report_defaults(bench: _Bench, store: tiffin.Store) -> None:
    rig = bench.rig
    for kib in (4, 8, 16, 32, 64, 256):
        speeds = bench.speeds(store, kib * KIB, 7)
        target = _TARGET_RATIO if kib * KIB >= _TARGET_FROM_PAGE_BYTES else None
        for way in ("load", "save"):
            pinned = speeds[f"pinned {way}"]
            unit = f"x {pinned / 1e9:.1f} GB/s"
            rig.figure(f"{way}, {kib} KiB pages", speeds[way] / pinned, unit, at_least=target)
    for kib in (8, 32, 256):
        for way, (slowdown, speed) in _beside_product(bench, store, kib * KIB, 5).items():
            name = f"product beside {way}s, {kib} KiB pages"
            rig.figure(f"{name}: slowed by", slowdown, "%", at_most=_TARGET_SLOWDOWN_PERCENT)
            rig.figure(f"{name}: their speed", speed / 1e9, "GB/s")


def _report_setting(bench: _Bench, address: str, kib: int, **settings: object) -> None:
    with bench.rig.connect(address, **settings) as store:
        speeds = bench.speeds(store, kib * KIB, 3)
        beside = _beside_product(bench, store, kib * KIB, 1)
    results = (
        f"{way} {speeds[way] / speeds[f'pinned {way}']:.2f}x, "
        f"product {beside[way][0]:+.1f}% at {beside[way][1] / 1e9:.0f} GB/s"
        for way in ("load", "save")
    )
    name = ", ".join(f"{name}={value}" for name, value in settings.items())
    bench.rig.note(f"{name}, {kib} KiB pages", "; ".join(results))


def run(rig: Rig) -> None:
    bench = _Bench(rig)
    with rig.node(3 * bench.bytes) as node:
        with rig.connect(node.address) as store:
            _report_defaults(bench, store)
        for method in ("engines", "buffered", "kernel"):
            for kib in (8, 64, 256):
                _report_setting(bench, node.address, kib, copy=method)
        for blocks in (4, 16, 64):
            _report_setting(bench, node.address, 8, kernel_blocks=blocks)
