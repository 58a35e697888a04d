"""Registers arenas of several sizes, and transfers through the staging ring meanwhile."""

import ctypes
import os
import time
from functools import partial
from unittest import mock

import tiffin
from gpu_kit.paged_cache import GIB, KIB, MIB, PagedCache, round_trips
from gpu_kit.rig import Rig
from gpu_kit.stalls import free_gpu_bytes, longest_call_ms, report_registration

_PR_SET_THP_DISABLE = 41


def _measure(rig: Rig, size: int, kind: str = "") -> None:
    name = f"{size / GIB:.3g} GiB{kind}"
    with rig.node(size) as node, tiffin.connect(node.address, timeout=20) as store:
        huge_bytes = int(store.stats()["memory_huge_page_bytes"])
        rig.figure(f"{name}: on huge pages", 100 * huge_bytes / size, "%")
        report_registration(rig, name, store, max_seconds=10)
        rig.check(f"{name}: pages come back unchanged", round_trips(rig, store, 16 * MIB))
        store.close()
        until = time.monotonic() + (1 if rig.is_real else 0.05)
        stall = longest_call_ms(rig, lambda: time.monotonic() > until)
        rig.figure(f"{name}: longest call while it is unregistered", stall, "ms")


def _measure_staging(rig: Rig) -> None:
    size = (512 if rig.is_real else 16) * MIB
    source, target = (PagedCache(rig, size, 8 * KIB) for _ in range(2))
    with (
        rig.node(2 * size) as node,
        tiffin.connect(node.address, timeout=20) as store,
        mock.patch.dict(os.environ, TIFFIN_GPU_PAGE_TABLE_SIZE="0"),
    ):
        prompts = [source.new_prompt() for _ in range(5)]
        saves = sorted(rig.seconds(partial(source.save, store, prompt)) for prompt in prompts)
        load = rig.seconds(partial(target.load, store, prompts[-1]), 5)
        rig.figure("save with nothing registered", size / saves[2] / 1e9, "GB/s")
        rig.figure("load with nothing registered", size / load / 1e9, "GB/s")
        stats = store.gpu_stats()
        rig.check(
            "with no room for page tables, nothing is registered", stats.registered_bytes == 0
        )
        rig.check("staged pages come back unchanged", target.equals(source))


def run(rig: Rig) -> None:
    unit = GIB if rig.is_real else 8 * MIB
    rig.noise(1)
    until = time.monotonic() + (1 if rig.is_real else 0.05)
    idle = longest_call_ms(rig, lambda: time.monotonic() > until)
    rig.figure("longest call with no registration", idle, "ms")
    with tiffin.open(memory=MIB) as store:
        free_before, started = free_gpu_bytes(rig), time.perf_counter()
        rig.start_registration(store)
        rig.figure("the process's first GPU call", (time.perf_counter() - started) * 1e3, "ms")
        rig.figure("GPU memory that it takes", (free_before - free_gpu_bytes(rig)) / MIB, "MiB")

    _measure_staging(rig)
    with rig.node(64 * MIB) as node, rig.connect(node.address, registration_size="2MiB") as store:
        rig.check("copies across many small parts", round_trips(rig, store, 48 * MIB, 96 * KIB))
    _measure(rig, 4 * unit)
    _measure(rig, 32 * unit)
    # The node inherits this.
    ctypes.CDLL(None).prctl(_PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    _measure(rig, 4 * unit, " of small pages")
