"""Measures the disk tier's write amplification."""

import os
import re
import tempfile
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
