"""Times an arena's registration, and how long it holds up the CUDA calls of another thread."""

import gc
import time
from collections.abc import Callable

import torch

import tiffin
from gpu_kit.paged_cache import GIB, MIB
from gpu_kit.rig import Rig

_TARGET_MS = 10


def longest_call_ms(rig: Rig, until: Callable[[], bool]) -> float:
    """Launch a tiny kernel and wait for it, again and again, as a decoding engine does."""
    counter, longest = torch.zeros(1, device=rig.device), 0.0
    counter += 1
    gc.disable()
    while not until():
        started = time.perf_counter()
        counter += 1
        if rig.is_real:
            torch.cuda.current_stream().synchronize()
        longest = max(longest, time.perf_counter() - started)
    gc.enable()
    return longest * 1e3


def free_gpu_bytes(rig: Rig) -> int:
    return torch.cuda.mem_get_info()[0] if rig.is_real else 0


def report_registration(rig: Rig, name: str, store: tiffin.Store, max_seconds: float) -> None:
    capacity = int(store.stats()["memory_capacity_bytes"])
    free_before, started = free_gpu_bytes(rig), time.perf_counter()
    rig.start_registration(store)
    rig.figure(f"{name}: first call", (time.perf_counter() - started) * 1e3, "ms")

    def has_ended() -> bool:
        is_late = time.perf_counter() - started > max_seconds
        stats = store.gpu_stats()
        return is_late or stats.registered_bytes == capacity or bool(stats.registration_failure)

    stall = longest_call_ms(rig, has_ended)
    seconds, stats = time.perf_counter() - started, store.gpu_stats()
    tables = (free_before - free_gpu_bytes(rig)) / MIB
    rig.note(f"{name}: registered", f"{stats.registered_bytes / GIB:.3g} GiB in {seconds:.2f} s")
    rig.figure(f"{name}: GPU memory taken", tables, "MiB")
    rig.figure(f"{name}: as the client measured it", stats.page_table_bytes / MIB, "MiB")
    rig.figure(f"{name}: longest call of another thread", stall, "ms", at_most=_TARGET_MS)
    rig.check(f"{name}: no part is refused", stats.registration_failure is None)
