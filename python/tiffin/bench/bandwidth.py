"""Batched puts and gets, and paged saves and loads, beside memcpy of the same bytes.

Every pass walks the whole working set once, so no pass finds its data in the CPU's cache. The
passes are interleaved round by round, and what each read brings back is compared with the source.
"""

import contextlib
import ctypes
import mmap
import os
import random
import time
from collections import defaultdict
from collections.abc import Callable

import tiffin
from tiffin import kv
from tiffin.bench.figures import Figure, require, summarise
from tiffin.bench.node import running_node

MIB = 1 << 20
BATCH_BYTES = 32 * MIB
PAGE_BYTES = 16 << 10
LAYERS = 32
BLOCK_TOKENS = 16
REQUEST_BLOCKS = 128
REQUEST_BYTES = REQUEST_BLOCKS * LAYERS * PAGE_BYTES

_libc = ctypes.CDLL(None)
_libc.memcmp.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)
_libc.memcpy.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)


class Memory:
    """The caller's side: a source of random bytes, and a target of the same size."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.source, self._source_address = self._allocate()
        self.target, self._target_address = self._allocate()
        for start in range(0, size, MIB):
            self.source[start : start + MIB] = os.urandom(MIB)
        self.clear_target()

    def memcpy(self) -> None:
        for start in range(0, self.size, MIB):
            _libc.memcpy(self._target_address + start, self._source_address + start, MIB)

    def clear_target(self) -> None:
        ctypes.memset(self._target_address, 0, self.size)

    def verify(self) -> None:
        same = _libc.memcmp(self._source_address, self._target_address, self.size) == 0
        require(same, "the bytes that were read differ from those that were written")

    def _allocate(self) -> tuple[memoryview, int]:
        block = mmap.mmap(-1, self.size, flags=mmap.MAP_PRIVATE)
        # As the arena has, so that memcpy does not lose to it by page size.
        with contextlib.suppress(OSError):
            block.madvise(mmap.MADV_HUGEPAGE)
        return memoryview(block), ctypes.addressof(ctypes.c_char.from_buffer(block))


class Values:
    """Named values, in batches."""

    write_name, read_name = "put 1 MiB values", "get 1 MiB values"

    def __init__(self, memory: Memory, size: int = MIB, batch_bytes: int = BATCH_BYTES) -> None:
        starts = range(0, memory.size, size)
        count = batch_bytes // size
        self._batches = [
            (
                [f"value-{start}" for start in batch],
                [memory.source[start : start + size] for start in batch],
                [memory.target[start : start + size] for start in batch],
            )
            for batch in (starts[n : n + count] for n in range(0, len(starts), count))
        ]

    def write(self, store: tiffin.Store) -> None:
        for keys, values, _ in self._batches:
            require(all(store.put_many(keys, values)), "a put stored nothing")

    def read(self, store: tiffin.Store) -> None:
        for keys, _, buffers in self._batches:
            store.get_many_into(keys, buffers)


class PagedKv:
    """Requests of 2,048 tokens in 32 layers, on shuffled 16 KiB pages. Making keys is timed."""

    write_name, read_name = "paged save, 16 KiB pages", "paged load, 16 KiB pages"

    def __init__(self, memory: Memory) -> None:
        group = kv.Group("kv", range(LAYERS), "uint8", [PAGE_BYTES], BLOCK_TOKENS)
        self._layout = kv.Layout("bench", [group])
        self._source = self._pages(memory.source)
        self._target = self._pages(memory.target)
        generator = random.Random(0)
        order = list(range(memory.size // LAYERS // PAGE_BYTES))
        generator.shuffle(order)
        self._requests = [
            (
                generator.choices(range(50_000), k=REQUEST_BLOCKS * BLOCK_TOKENS),
                [order[start : start + REQUEST_BLOCKS]],
            )
            for start in range(0, len(order), REQUEST_BLOCKS)
        ]

    def write(self, store: tiffin.Store) -> None:
        cache = kv.Cache(store)
        for tokens, tables in self._requests:
            cache.save(kv.Prompt(self._layout, tokens), self._source, tables)

    def read(self, store: tiffin.Store) -> None:
        cache = kv.Cache(store)
        for tokens, tables in self._requests:
            cache.load(kv.Prompt(self._layout, tokens), self._target, tables)

    def _pages(self, memory: memoryview) -> kv.Pages:
        size = len(memory) // LAYERS
        layers = [memory[start : start + size] for start in range(0, len(memory), size)]
        shape = [size // PAGE_BYTES, PAGE_BYTES]
        return kv.Pages(self._layout, [[layer.cast("B", shape) for layer in layers]])


def measure(program: str, working_set: int, rounds: int) -> list[Figure]:
    size = working_set // REQUEST_BYTES * REQUEST_BYTES
    if size == 0:
        raise tiffin.InvalidArgument("the working set is too small; give at least 64MiB")
    with (
        running_node(program, size) as node,
        tiffin.connect(node.address, copy_threads=1) as one_thread,
        tiffin.connect(node.address) as all_threads,
    ):
        stores = {"1 thread": one_thread, "all threads": all_threads}
        speeds = _run_rounds(Memory(size), stores, rounds)
    baseline = speeds.pop("memcpy")
    return [
        summarise("memcpy of 1 MiB, 1 thread", "GB/s", baseline),
        *(summarise(name, "GB/s", samples, baseline) for name, samples in speeds.items()),
    ]


def _run_rounds(
    memory: Memory, stores: dict[str, tiffin.Store], rounds: int
) -> dict[str, list[float]]:
    speeds: dict[str, list[float]] = defaultdict(list)

    def record(name: str, work: Callable[..., None], *arguments: object) -> None:
        started = time.perf_counter()
        work(*arguments)
        speeds[name].append(memory.size / (time.perf_counter() - started) / 1e9)

    workloads: list[Values | PagedKv] = [Values(memory), PagedKv(memory)]
    for _ in range(rounds + 1):
        record("memcpy", memory.memcpy)
        for workload in workloads:
            for threads, store in stores.items():
                store.invalidate()
                memory.clear_target()
                record(f"{workload.write_name}, {threads}", workload.write, store)
                record(f"{workload.read_name}, {threads}", workload.read, store)
                memory.verify()
    # The first round maps the arena into this process.
    return {name: samples[1:] for name, samples in speeds.items()}
