"""Measures the drive itself, as the limit for loads from disk."""

import mmap
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_THREADS = 16
_READ_BYTES = 1 << 20


def direct_read_speed(folder: Path, size: int) -> float:
    """Write a file of `size` bytes, and return the bytes per second of reading it with O_DIRECT."""
    path, offsets = folder / "drive", range(0, size, _READ_BYTES)
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_DIRECT)
    path.unlink()

    def seconds(transfer: Callable[[int, list[mmap.mmap], int], int]) -> float:
        def share(thread: int) -> None:
            with mmap.mmap(-1, _READ_BYTES) as buffer:  # It is aligned, as O_DIRECT requires.
                buffer.write(noise)
                for offset in offsets[thread::_THREADS]:
                    transfer(descriptor, [buffer], offset)

        started = time.perf_counter()
        with ThreadPoolExecutor(_THREADS) as threads:
            list(threads.map(share, range(_THREADS)))
        return time.perf_counter() - started

    noise = os.urandom(_READ_BYTES)
    try:
        os.posix_fallocate(descriptor, 0, size)
        seconds(os.pwritev)
        os.fsync(descriptor)
        return len(offsets) * _READ_BYTES / seconds(os.preadv)
    finally:
        os.close(descriptor)
