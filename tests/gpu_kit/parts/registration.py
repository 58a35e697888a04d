"""Registers arenas of several sizes, and transfers through the staging ring meanwhile."""

import ctypes
import os
import time
from functools import partial
from unittest import mock

import tiffin
from gpu_kit.harness import Harness
from gpu_kit.paged_cache import GIB, KIB, MIB, PagedCache, round_trips
from gpu_kit.stalls import free_gpu_bytes, longest_call_ms, report_registration

_PR_SET_THP_DISABLE = 41


def _measure(harness: Harness, size: int, kind: str = "") -> None:
    name = f"{size / GIB:.3g} GiB{kind}"
    with harness.node(size) as node, tiffin.connect(node.address, timeout=20) as store:
        huge_bytes = int(store.stats()["memory_huge_page_bytes"])
        harness.figure(f"{name}: on huge pages", 100 * huge_bytes / size, "%")
        report_registration(harness, name, store, max_seconds=10)
        harness.check(f"{name}: pages come back unchanged", round_trips(harness, store, 16 * MIB))
        store.close()
        # Unregistering takes about as long as registering, and would distort the next figures.
        until = time.monotonic() + (1 + size / (10 * GIB) if harness.is_real else 0.05)
        stall = longest_call_ms(harness, lambda: time.monotonic() > until)
        harness.figure(f"{name}: longest call while it is unregistered", stall, "ms")


def _measure_staging(harness: Harness) -> None:
    size = (512 if harness.is_real else 16) * MIB
    source, target = (PagedCache(harness, size, 8 * KIB) for _ in range(2))
    with (
        harness.node(2 * size) as node,
        tiffin.connect(node.address, timeout=20) as store,
        mock.patch.dict(os.environ, TIFFIN_GPU_PAGE_TABLE_SIZE="0"),
    ):
        prompts = [source.new_prompt() for _ in range(5)]
        saves = sorted(harness.seconds(partial(source.save, store, prompt)) for prompt in prompts)
        load = harness.seconds(partial(target.load, store, prompts[-1]), 5)
        harness.figure("save with nothing registered", size / saves[2] / 1e9, "GB/s")
        harness.figure("load with nothing registered", size / load / 1e9, "GB/s")
        stats = store.gpu_stats()
        harness.check(
            "with no room for page tables, nothing is registered", stats.registered_bytes == 0
        )
        harness.check("staged pages come back unchanged", target.equals(source))


def run(harness: Harness) -> None:
    unit = GIB if harness.is_real else 8 * MIB
    harness.random_bytes(1)
    until = time.monotonic() + (1 if harness.is_real else 0.05)
    idle = longest_call_ms(harness, lambda: time.monotonic() > until)
    harness.figure("longest call with no registration", idle, "ms")
    with tiffin.open(memory=MIB) as store:
        free_before, started = free_gpu_bytes(harness), time.perf_counter()
        harness.start_registration(store)
        harness.figure("the process's first GPU call", (time.perf_counter() - started) * 1e3, "ms")
        harness.figure(
            "GPU memory that it takes", (free_before - free_gpu_bytes(harness)) / MIB, "MiB"
        )

    _measure_staging(harness)
    with (
        harness.node(64 * MIB) as node,
        harness.connect(node.address, registration_size="2MiB") as store,
    ):
        harness.check(
            "copies across many small parts", round_trips(harness, store, 48 * MIB, 96 * KIB)
        )
    _measure(harness, 4 * unit)
    _measure(harness, 32 * unit)
    # Disable transparent huge pages. The node inherits the setting.
    ctypes.CDLL(None).prctl(_PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    _measure(harness, 4 * unit, " of small pages")
