"""The disk tier beside fio on the same drive, and the time that a node takes to start."""

import json
import os
import re
import shutil
import subprocess
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import tiffin
from tiffin.bench.figures import Figure, require, summarise
from tiffin.bench.node import running_node

MIB = 1 << 20
SIZES = {"1 MiB": MIB, "64 KiB": 64 << 10}
DATA_PER_MEMORY = 4
BATCH_BYTES = 64 * MIB
TIMEOUT = 120.0


def fio(path: Path, direction: str, block_bytes: int, total_bytes: int) -> float:
    """GB/s with O_DIRECT and a queue of 32, at the better of one job and four."""
    speeds = []
    for jobs in (1, 4):
        share = total_bytes // jobs
        settings = (
            f"--name=bench --rw={direction} --bs={block_bytes} --direct=1 --ioengine=libaio "
            f"--iodepth=32 --numjobs={jobs} --size={share} --offset_increment={share} "
            "--end_fsync=1 --group_reporting --output-format=json"
        )
        command = ["fio", f"--filename={path.name}", *settings.split()]
        done = subprocess.run(command, cwd=path.parent, capture_output=True, text=True, check=False)
        require(done.returncode == 0, f"fio did not run: {done.stderr.strip()}")
        speeds.append(float(json.loads(done.stdout)["jobs"][0][direction]["bw_bytes"]) / 1e9)
    return max(speeds)


def _device_writes(pid: int) -> int:
    """Bytes that the process has caused to be written, by the kernel's count."""
    counts = Path(f"/proc/{pid}/io").read_text()
    return int(re.findall(r"^write_bytes: (\d+)", counts, re.MULTILINE)[0])


class Workload:
    """Writes all values in order and flushes; reads them in order, all from the disk."""

    def __init__(self, store: tiffin.Store, value_bytes: int, total_bytes: int) -> None:
        self._store = store
        self._source, self._target = os.urandom(BATCH_BYTES), bytearray(BATCH_BYTES)
        starts = range(0, BATCH_BYTES, value_bytes)
        self._values = [memoryview(self._source)[at : at + value_bytes] for at in starts]
        self._buffers = [memoryview(self._target)[at : at + value_bytes] for at in starts]
        self._batches = [[f"{n}-{at}" for at in starts] for n in range(total_bytes // BATCH_BYTES)]

    def write(self) -> float:
        self._store.invalidate()
        started = time.perf_counter()
        for keys in self._batches:
            require(all(self._store.put_many(keys, self._values)), "a put stored nothing")
        self._store.flush()
        return self._speed(started)

    def read(self) -> float:
        keys = [key for batch in self._batches for key in batch]
        require(all(self._store.demote(keys)), "a value is not on disk")
        self._target[:] = bytes(BATCH_BYTES)
        started = time.perf_counter()
        for batch, following in zip(self._batches, [*self._batches[1:], []], strict=True):
            self._store.prefetch(batch + following)
            require(all(self._store.get_many_into(batch, self._buffers)), "a value was missed")
        speed = self._speed(started)
        require(self._target == self._source, "the bytes that were read are not those written")
        return speed

    def _speed(self, started: float) -> float:
        return len(self._batches) * BATCH_BYTES / (time.perf_counter() - started) / 1e9


def measure(program: str, folder: str, memory_bytes: int, rounds: int) -> list[Figure]:
    if shutil.which("fio") is None:
        raise tiffin.Unavailable("the disk's benchmark needs fio; run `sudo apt-get install fio`")
    total = max(1, DATA_PER_MEMORY * memory_bytes // BATCH_BYTES) * BATCH_BYTES
    figures = []
    with tempfile.TemporaryDirectory(prefix="tiffin-bench-", dir=folder) as scratch:
        flags = ("--disk", f"{scratch}/store", "--disk-size", str(total + total // 8))
        with (
            running_node(program, memory_bytes, *flags) as node,
            tiffin.connect(node.address, timeout=TIMEOUT) as store,
        ):
            for name, size in SIZES.items():
                samples = _run_rounds(store, Path(scratch, "fio"), size, total, rounds)
                for direction in ("write", "read"):
                    limit, ours = samples[f"fio {direction}"], samples[direction]
                    figures.append(summarise(f"fio {direction}, {name}", "GB/s", limit))
                    figures.append(summarise(f"disk {direction}, {name}", "GB/s", ours, limit))
                figures.append(summarise(f"write amplification, {name}", "x", samples["amplified"]))
    return figures


def _run_rounds(
    store: tiffin.Store, fio_file: Path, size: int, total: int, rounds: int
) -> dict[str, list[float]]:
    workload, pid = Workload(store, size, total), store.stats()["pid"]
    samples: dict[str, list[float]] = defaultdict(list)
    for _ in range(rounds + 1):
        samples["fio write"].append(fio(fio_file, "write", size, total))
        before = _device_writes(pid)
        samples["write"].append(workload.write())
        samples["amplified"].append((_device_writes(pid) - before) / total)
        samples["fio read"].append(fio(fio_file, "read", size, total))
        samples["read"].append(workload.read())
    # The first round lays the files out.
    return {name: values[1:] for name, values in samples.items()}


def measure_start(program: str, folder: str, objects: int) -> list[Figure]:
    """From starting the process to its first verified read, with the records out of the cache."""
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
