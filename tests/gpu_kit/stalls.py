"""Times an arena's registration, and how long it holds up the CUDA calls of another thread."""

import gc
import time
from collections.abc import Callable
from pathlib import Path

import torch

import tiffin
from gpu_kit.harness import Harness
from gpu_kit.paged_cache import GIB, MIB

_TARGET_MS = 10


def longest_call_ms(harness: Harness, until: Callable[[], bool]) -> float:
    """Launch and await a tiny kernel repeatedly, like a decoding engine; return the worst time."""
    counter, longest = torch.zeros(1, device=harness.device), 0.0
    counter += 1
    gc.disable()
    while not until():
        started = time.perf_counter()
        counter += 1
        if harness.is_real:
            torch.cuda.current_stream().synchronize()
        longest = max(longest, time.perf_counter() - started)
    gc.enable()
    return longest * 1e3


def free_gpu_bytes(harness: Harness) -> int:
    return torch.cuda.mem_get_info()[0] if harness.is_real else 0


def _kernel_heap_bytes() -> int:
    """The host kernel's slab memory, where the driver describes each registered page."""
    fields = Path("/proc/meminfo").read_text().split()
    return int(fields[fields.index("Slab:") + 1]) << 10


def report_registration(
    harness: Harness, name: str, store: tiffin.Store, max_seconds: float
) -> None:
    capacity = int(store.stats()["memory_capacity_bytes"])
    longest_call_ms(harness, lambda: True)  # Loading its kernel takes GPU memory.
    heap_before = _kernel_heap_bytes()
    free_before, started = free_gpu_bytes(harness), time.perf_counter()
    harness.start_registration(store)
    harness.figure(f"{name}: first call", (time.perf_counter() - started) * 1e3, "ms")

    def has_ended() -> bool:
        is_late = time.perf_counter() - started > max_seconds
        stats = store.gpu_stats()
        return is_late or stats.registered_bytes == capacity or bool(stats.registration_failure)

    stall = longest_call_ms(harness, has_ended)
    seconds, stats = time.perf_counter() - started, store.gpu_stats()
    tables = (free_before - free_gpu_bytes(harness)) / MIB
    harness.info(
        f"{name}: registered", f"{stats.registered_bytes / GIB:.3g} GiB in {seconds:.2f} s"
    )
    harness.figure(f"{name}: GPU memory taken", tables, "MiB")
    harness.figure(f"{name}: as the client measured it", stats.page_table_bytes / MIB, "MiB")
    heap = (_kernel_heap_bytes() - heap_before) / MIB
    harness.figure(f"{name}: host memory taken by the kernel", heap, "MiB")
    harness.figure(f"{name}: longest call of another thread", stall, "ms", at_most=_TARGET_MS)
    harness.check(f"{name}: no part is refused", stats.registration_failure is None)
