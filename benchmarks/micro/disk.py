"""Measures the disk tier's write amplification, and the time that a node takes to start."""

import os
import re
import tempfile
import time
from pathlib import Path

import tiffin
from tiffin.bench.compare.clients.work import BATCH_BYTES, MIB
from tiffin.bench.figures import Figure, require, summarise
from tiffin.bench.node import running_node

SIZES = {"1 MiB": MIB, "64 KiB": 64 << 10}
TIMEOUT = 120.0


def _device_writes(pid: int) -> int:
    """Return the bytes that the process has written to storage, as counted by the kernel."""
    counts = Path(f"/proc/{pid}/io").read_text()
    return int(re.findall(r"^write_bytes: (\d+)", counts, re.MULTILINE)[0])


def measure_amplification(program: str, folder: str, total: int) -> list[Figure]:
    figures = []
    with tempfile.TemporaryDirectory(prefix="tiffin-bench-", dir=folder) as scratch:
        flags = ("--disk", scratch, "--disk-size", str(3 * total))
        with (
            running_node(program, total, *flags) as node,
            tiffin.connect(node.address, timeout=TIMEOUT) as store,
        ):
            pid = store.stats()["pid"]
            for name, size in SIZES.items():
                before, value = _device_writes(pid), os.urandom(size)
                for start in range(0, total, BATCH_BYTES):
                    keys = [f"{size}-{at}" for at in range(start, start + BATCH_BYTES, size)]
                    require(all(store.put_many(keys, [value] * len(keys))), "a put stored nothing")
                store.flush()
                amplified = (_device_writes(pid) - before) / total
                figures.append(summarise(f"write amplification, {name}", "x", [amplified]))
    return figures


def measure_start(program: str, folder: str, objects: int) -> list[Figure]:
    """Time a restart up to the first verified read, with the disk records not in the page cache."""
    value, seconds = os.urandom(256), []
    with tempfile.TemporaryDirectory(prefix="tiffin-bench-", dir=folder) as scratch:
        flags = ("--disk", scratch, "--disk-size", str(max(64 * MIB, 2048 * objects)))
        with (
            running_node(program, 1 << 30, *flags) as node,
            tiffin.connect(node.address, timeout=TIMEOUT) as store,
        ):
            for start in range(0, objects, 50_000):
                keys = [f"{n:016}" for n in range(start, min(objects, start + 50_000))]
                store.put_many(keys, [value] * len(keys))
            store.flush()
            for _ in range(3):
                node.kill()
                with Path(scratch, "tiffin.records").open("rb") as records:
                    os.posix_fadvise(records.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                started = time.perf_counter()
                node.start()
                require(store.get(keys[-1]) == value, "a flushed value was lost")
                seconds.append(time.perf_counter() - started)
                require(store.stats()["objects"] == objects, "flushed values were lost")
    return [summarise(f"start, {objects:,} objects on disk", "s", seconds)]
